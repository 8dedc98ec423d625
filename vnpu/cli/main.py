"""The `vnpu` command."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from vnpu import __version__
from vnpu.cli.index import MODULE_OF, unknown_command
from vnpu.linux import signals
from vnpu.logs import writing
from vnpu.logs.events import EVENT
from vnpu.types.errors import BadInput, NotReady, VnpuError

if TYPE_CHECKING:
    from vnpu.config.input_file import InputFile
    from vnpu.manager.target import Target


_FOR_A_REPORT = ("nodeinfo", "card-list", "card-info", "template-list", "slice-create", "apply", "domxml")


def _lacking(error: ModuleNotFoundError) -> str:
    return f"This needs the Python package {error.name}. Run it on the host, or install vnpu here with pip."


def _refusing(name: str, error: ModuleNotFoundError) -> click.Command:
    def refuse() -> None:
        raise NotReady(_lacking(error))

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, anything, refuse, help=f"Not here: it needs {error.name}.")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULE_OF:
            return None
        try:
            members = vars(importlib.import_module(f"vnpu.cli.{MODULE_OF[cmd_name]}")).values()
        except ModuleNotFoundError as error:  # So that `vnpu --help` works in a guest, which has only some libraries.
            return _refusing(cmd_name, error)
        command = next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)
        # Examples are not rewrapped.
        command.help = re.sub(r"\n\n( *)vnpu ", "\n\n\\1\b\n\\1vnpu ", command.help or "")
        if ctx and ctx.resilient_parsing:  # A line is being completed.
            from vnpu.cli.names import offer_names

            offer_names(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in MODULE_OF and not args[0].startswith("-") and not ctx.resilient_parsing:
            raise unknown_command(args[0])
        name, command, arguments = super().resolve_command(ctx, args)
        uri = ctx.params.get("uri") or os.environ.get("LIBVIRT_DEFAULT_URI", "")
        if command and uri.startswith("qemu+ssh:") and not ctx.params.get("report") and not ctx.resilient_parsing:
            from vnpu.cli.forwarding import forward

            _set_up_logging(ctx.params["verbose"])
            forward(ctx, command, arguments)
        return name, command, arguments

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from vnpu.cli.manual import sections

        for title, commands in sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(
                    [(str(command.name), command.get_short_help_str(sys.maxsize)) for command in commands]
                )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _is_for_the_terminal(record: logging.LogRecord) -> bool:
    """The log's file takes more. A command prints its own outcome and its own error."""
    return logging.getLogger().level <= record.levelno < logging.ERROR and record.levelno != EVENT


def _set_up_logging(verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    handler.addFilter(_is_for_the_terminal)
    logging.basicConfig(handlers=[handler])
    logging.getLogger().setLevel(logging.INFO if verbose else logging.WARNING)


def _settle_moves(target: "Target") -> None:
    """The manager recovers all else, but cannot reach other hosts."""
    from vnpu.manager import journeys

    if journeys.unsettled(target.layout):
        from vnpu.fleet import migration

        with contextlib.suppress(VnpuError):  # The command itself says so, if it too needs what is missing.
            migration.settle_all(target.manager())


def _path_option(name: str, meaning: str, **checks: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable, kind = f"VNPU_{name.upper().replace('-', '_')}", click.Path(path_type=Path, **checks)
    return click.option(f"--{name}", type=kind, envvar=variable, help=f"{meaning}  [env: {variable}]")


@click.group(cls=_LazyGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-c", "--connect", "uri", metavar="URI", help="libvirt's URI.  [env: LIBVIRT_DEFAULT_URI]")
@_path_option("state-dir", "The ledger's folder.", file_okay=False)
@_path_option("sysfs-root", "The folder that holds devices/ and bus/.", exists=True, file_okay=False)
@_path_option("settings", "The host's settings file.", exists=True, dir_okay=False)
@click.option("--report", type=click.Path(path_type=Path), help="Plan for the host that `vnpu report` has described.")
@click.option("-v", "--verbose", is_flag=True, help="Name each step as it starts.")
@click.version_option(__version__, prog_name="vnpu")
@click.pass_context
def cli(context: click.Context, /, uri: str | None, verbose: bool, report: Path | None, **paths: Path | None) -> None:
    """Split accelerators, and hand the slices to VMs and containers.

    With no command it opens a shell, which keeps these options.

    \b
    vnpu help slice-create
    vnpu -c qemu:///system list --all
    """
    from vnpu.cli.common import FILES
    from vnpu.manager.target import Target

    _set_up_logging(verbose)
    context.meta.setdefault(FILES, context.obj or {})
    context.obj = Target.of(uri, **paths)
    if report:
        from vnpu.tools.host_report import played

        if uri or context.invoked_subcommand not in _FOR_A_REPORT:
            raise BadInput(f"A report answers only these, without -c: {', '.join(_FOR_A_REPORT)}.")
        context.obj = context.with_resource(played(report, context.obj))
        return
    writing.keep_in(context.obj.layout.state, f"vnpu-{context.invoked_subcommand or 'shell'}")
    if context.invoked_subcommand != "server-call" and not {"--dry-run", "--help", "-h"} & set(sys.argv):
        _settle_moves(context.obj)
    if context.invoked_subcommand is None:
        from vnpu.cli.shell import Shell

        context.exit(Shell(context).run())


@click.command("remote-command", hidden=True)
def remote_command() -> None:
    """The far end of a command over SSH."""
    from vnpu.fleet.remote_request import serve

    serve(main)


def _fail(message: str, status: int) -> NoReturn:
    if logging.getLogger("vnpu").handlers:
        logging.getLogger(__name__).error("%s", message)
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def main(*arguments: str, files: "dict[str, InputFile] | None" = None) -> None:
    # Most of a command's life is imports, and collecting during them and at exit finds nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Under nohup, SIGHUP stays ignored.
    signals.interrupt_on(*(number for number in signals.STOPPING if signal.getsignal(number) != signal.SIG_IGN))
    try:
        sys.exit(cli.main(arguments or None, prog_name="vnpu", standalone_mode=False, obj=files))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("Interrupted. Any unfinished change was undone.", 128 + signal.SIGINT)
    except VnpuError as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        if os.environ.get("VNPU_DEBUG"):
            raise
        if isinstance(error, ModuleNotFoundError):
            _fail(_lacking(error), NotReady.exit_status)
        if isinstance(error, OSError):
            _fail(f"{error.filename or 'A system call failed'}: {error.strerror or error}.", 1)
        _fail(f"vnpu has a fault ({error!r}). Run it with VNPU_DEBUG=1, and report the traceback.", 1)
    finally:
        signals.heed()
