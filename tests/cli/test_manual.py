"""Help, examples, the reference and the man page."""

import itertools
import os
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from tests.support.machine import CHECKOUT
from vnpu.cli import manual
from vnpu.cli.common import FileArgument
from vnpu.cli.index import COMMANDS
from vnpu.cli.main import cli
from vnpu.types.errors import BadInput

VISIBLE = [command for commands in manual.sections(click.Context(cli)).values() for command in commands]


def printed(*arguments):
    return CliRunner().invoke(cli, arguments, prog_name="vnpu", standalone_mode=False, catch_exceptions=False).stdout


def parsed_command(example):
    """Parses its vnpu command as a real run would, and runs nothing."""
    words = itertools.dropwhile(lambda word: word != "vnpu", shlex.split(example, comments=True))
    _, *own = itertools.takewhile(lambda word: word not in ("|", ">", "&&", "<"), words)
    _, (name, *arguments), _ = cli.make_parser(click.Context(cli)).parse_args(own)
    command = cli.get_command(None, name)
    command.make_context(name, arguments, click.Context(cli))
    return command


@pytest.mark.parametrize("command", VISIBLE, ids=lambda command: command.name)
def test_every_command_has_an_example_that_parses(command, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: self.coerce_path_result(value))
    monkeypatch.setattr(FileArgument, "convert", lambda self, value, *_: value)
    examples = [line for line in manual.entry(command).examples if "vnpu " in line]
    assert command in [parsed_command(example) for example in examples]
    assert examples[0] in printed("help", command.name)


def test_no_option_takes_nan_for_a_number():
    kinds = [param.type for command in VISIBLE for param in command.params if "float" in param.type.name]
    assert kinds
    for kind in kinds:
        with pytest.raises(click.BadParameter, match="is not a number"):
            kind.convert("nan", None, None)


def test_the_help_lists_the_commands_and_refuses_an_unknown_one():
    assert all(parsed_command(example) for example in manual.entry(cli).examples)
    listed = printed("help")
    assert listed == printed("--help")
    assert all(f"\n  {command.name} " in listed for command in VISIBLE)
    assert "agent-set-up" not in listed
    with pytest.raises(BadInput, match=r"no command 'slice-crate'\. Did you mean 'slice-create'"):
        printed("help", "slice-crate")
    with pytest.raises(BadInput, match="Did you mean 'card-list'"):
        printed("cardlist")
    assert "..." not in listed.partition("Cards:")[2]


def test_the_reference_is_current():
    stored = (CHECKOUT / "docs/reference.md").read_text()
    assert stored == printed("manual", "--markdown"), "Run: vnpu manual --markdown > docs/reference.md"


def test_man_shows_the_page_without_a_warning():
    environment = os.environ | {"MANWIDTH": "120", "LC_ALL": "C.UTF-8"}
    command = ["man", "--warnings=w", "--local-file", "-"]
    shown = subprocess.run(command, input=printed("manual"), env=environment, capture_output=True, text=True)
    assert (shown.returncode, shown.stderr) == (0, "")
    text = " ".join(shown.stdout.split())
    assert "--remove-all-storage Also the disk" in text
    for example in (line for item in VISIBLE for line in manual.entry(item).examples):
        assert " ".join(example.split()) in text


def test_no_command_loads_a_heavy_library_to_start():
    imports = "".join(f"import vnpu.cli.{module}\n" for module in {*COMMANDS, "shell", "names"})
    check = "import sys; print(sorted({'numpy', 'onnx', 'onnxruntime', 'keystoneauth1', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", imports + check], text=True) == "[]\n"
