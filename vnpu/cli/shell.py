"""The shell that `vnpu` alone opens. Each command is a process, so that it behaves just as it does outside."""

import contextlib
import glob
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.core import ParameterSource
from click.shell_completion import ShellComplete, split_arg_string

from vnpu.libvirt import domains
from vnpu.linux import daemons, signals
from vnpu.types.errors import BadInput

_OWN_COMMANDS = ("connect", "exit", "quit")
_HISTORY_LINES = 1000
_WELCOME = "Type 'help' for the commands, 'connect URI' for another host, and 'quit' to leave."


class Shell:
    def __init__(self, context: click.Context) -> None:
        self._cli, source = context.command, context.get_parameter_source
        # What came from the environment is inherited, and must not be sent to another host as if it were typed.
        self._given = {
            name: value for name, value in context.params.items() if source(name) != ParameterSource.ENVIRONMENT
        }
        self._is_interactive = sys.stdin.isatty()
        self._offers: list[str] = []

    def run(self) -> int:
        """A script goes on after a failure, as in virsh, and then ends with the status of the last one."""
        failure = 0
        for line in self._typed_lines() if self._is_interactive else sys.stdin:
            try:
                words = _words(line)
                if words[:1] in (["quit"], ["exit"]):
                    break
                failure = (self._carry_out(words) if words else 0) or failure
            except BadInput as error:
                click.echo(f"error: {error}", err=True)
                failure = error.exit_status
        return 0 if self._is_interactive else failure

    def _options(self) -> list[str]:
        given = [(option.opts[-1], self._given.get(str(option.name))) for option in self._cli.params]
        return [word for flag, value in given if value for word in ([flag] if value is True else [flag, str(value)])]

    def _carry_out(self, words: list[str]) -> int:
        if words[0] == "connect":
            if len(words) > 2:
                raise BadInput("connect takes one URI, or none for the default.")
            self._given["uri"] = words[1] if words[1:] else None
            return 0
        command = [*daemons.python_command("vnpu.cli.main"), *self._options(), *words]
        # Ctrl-C reaches both of us, and the command must be left the time to roll back.
        interrupts: list[int] = []
        before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        try:
            # Else a program under `exec` would read the rest of the script.
            status = subprocess.call(command, stdin=None if self._is_interactive else subprocess.DEVNULL)
        finally:
            signal.signal(signal.SIGINT, before)
        if interrupts and not self._is_interactive:
            sys.exit(128 + signal.SIGINT)
        return status if status >= 0 else 128 - status

    def _typed_lines(self) -> Iterator[str]:
        import readline

        for number in (signal.SIGTERM, signal.SIGHUP):  # Unlike Ctrl-C, these end the shell.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        history = _history_file()
        with contextlib.suppress(OSError):
            history.parent.mkdir(parents=True, exist_ok=True)
            history.touch(0o600)
            readline.read_history_file(history)
        readline.set_history_length(_HISTORY_LINES)
        readline.set_completer_delims(" \t=")
        readline.set_completer(lambda _, n: self._offer(readline.get_line_buffer()[: readline.get_endidx()], n))
        readline.parse_and_bind("bind ^I rl_complete" if "libedit" in str(readline.__doc__) else "tab: complete")
        click.echo(_WELCOME)
        while True:
            known = readline.get_current_history_length()
            try:
                line = input("vnpu # ")
            except (KeyboardInterrupt, EOFError) as ended:
                signals.heed()
                click.echo()
                if isinstance(ended, EOFError):
                    return
                continue
            with contextlib.suppress(OSError):  # Line by line, so that shells side by side lose nothing.
                readline.append_history_file(readline.get_current_history_length() - known, history)
            yield line

    def _offer(self, line: str, number: int) -> str | None:
        """readline asks for one after the other."""
        if number == 0:
            self._offers = self.completions(line)
            domains.connection.cache_clear()  # libvirt may be restarted before the next line.
        return self._offers[number] if number < len(self._offers) else None

    def completions(self, line: str) -> list[str]:
        words = split_arg_string(line)
        begun = words.pop() if words and not line[-1].isspace() else ""
        words = words[words[:1] == ["vnpu"] :]
        offers = [] if words else [f"{name} " for name in _OWN_COMMANDS if name.startswith(begun)]
        for item in ShellComplete(self._cli, {}, "vnpu", "").get_completions([*self._options(), *words], begun):
            if item.type == "plain":
                offers.append(f"{shlex.quote(item.value)} ")
            else:
                paths = glob.glob(f"{glob.escape(os.path.expanduser(item.value))}*")
                offers += [f"{path}/" if Path(path).is_dir() else f"{shlex.quote(path)} " for path in paths]
        return offers


def _words(line: str) -> list[str]:
    """A leading `vnpu` is passed over, so that examples can be pasted."""
    try:
        words = [] if line.lstrip().startswith("#") else shlex.split(line.removeprefix("\ufeff"))
    except ValueError as error:
        raise BadInput(f"Cannot split this line into words ({error}): {line.strip()}") from error
    if "\0" in line:
        raise BadInput("A command cannot hold a NUL character. Save the script as UTF-8.")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words[words[:1] == ["vnpu"] :]]


def _history_file() -> Path:
    """The user's own, even for root, whose cache everyone can read."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vnpu", "history")
