"""The shell, and completion in it and in bash."""

import os
import pty
import select
import shlex
import socket
import sys
from pathlib import Path

import click
import pytest

from tests.support.machine import traces_of
from tests.support.rig import CARD, URI
from vnpu.cli.main import cli
from vnpu.cli.names import offer_names
from vnpu.cli.shell import Shell
from vnpu.ledger.store import Ledger
from vnpu.types.catalog import DiskImage, Flavor, Keypair
from vnpu.types.plan import Resource
from vnpu.types.records import Container, Vm
from vnpu.types.spec import ContainerSpec, Image, ServerOrigin, VmSpec


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(alpha=(25, "64MiB"), beta=(25, "64MiB"))
    return shared_host


class Terminal:
    def __init__(self, command, **environment):
        self.pid, self._master = pty.fork()
        if not self.pid:
            os.execvpe(command[0], command, os.environ | {"TERM": "dumb", "INPUTRC": os.devnull} | environment)
        self._unread = ""

    def type(self, keys, *expected):
        os.write(self._master, keys.encode())
        for text in expected:
            while text not in self._unread:
                assert select.select([self._master], [], [], 30)[0], self._unread
                self._unread += os.read(self._master, 4096).decode()
            self._unread = self._unread.partition(text)[2]

    def leave(self):
        os.write(self._master, b"\x04")
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self._master)
        return status


def test_a_script_keeps_the_options_goes_on_after_a_failure_and_reports_it(card):
    script = f"""
        # A comment, with an apostrophe's trap.
        exec alpha -- cat
        slice-info 'unclosed
        vnpu slice-info "no such"
        connect {URI}
        dominfo test
        quit
        slice-delete alpha
    """
    done = card.run(input=script, status=3)
    assert "No closing quotation" in done.stderr and "no slice 'no such'" in done.stderr
    assert done.stdout.split()[:2] == ["Name:", "test"]
    assert (card.layout.slices / "alpha").exists()


def test_at_a_terminal_it_completes_survives_ctrl_c_and_remembers(card, tmp_path):
    shell = Terminal(card.command, XDG_CACHE_HOME=str(tmp_path))
    shell.type("", "vnpu # ")
    shell.type("exec alpha -- sh -c 'echo run$?; exec sleep 100'\n", "run0")
    shell.type("\x03", "vnpu # ")
    shell.type("slice-in\tal\t\n", "Name:                 alpha", "vnpu # ")
    assert shell.leave() == 0
    assert (tmp_path / "vnpu/history").stat().st_mode & 0o077 == 0
    shell = Terminal(card.command, XDG_CACHE_HOME=str(tmp_path))
    shell.type("", "vnpu # ")
    shell.type("\x10\n", "Name:                 alpha", "vnpu # ")  # Ctrl-P.
    assert shell.leave() == 0


def test_bash_completes_names_and_files_around_colons(card, rig, tmp_path):
    rig.kernel.add(CARD)
    (tmp_path / "unique.yaml").touch()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    bash = Terminal(
        ["bash", "--norc"], PATH=path, PS1="ready> ", HISTFILE=os.devnull, VNPU_STATE_DIR=str(card.layout.state)
    )
    bash.type("source <(vnpu completion bash)\n", "ready> ", "ready> ")
    for typed, completed in {
        f"vnpu -c {URI} dominfo t": "est ",
        "vnpu slice-create c --from=b": "eta ",
        f"vnpu --sysfs-root {rig.kernel.root} card-info 0000:0": "1:00.0 ",
        f"vnpu apply {tmp_path}/uni": "que.yaml ",
    }.items():
        bash.type(f"\x15{typed}\t", completed)
    bash.type("\x15true\n", "true", "ready> ")
    assert bash.leave() == 0


def offers(line, state, *options):
    context = cli.make_context("vnpu", ["--state-dir", str(state), *options])
    return [shlex.split(offer)[0] for offer in Shell(context).completions(line)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("slice-delete alpha ", ["alpha", "beta"]),
        ("attach-slice test b", ["beta"]),
        ("attach-slice ", ["test"]),
        ("check t", ["test"]),
        ("slice-create c --card n", ["npu0"]),
        ("template-list n", ["npu0"]),
        ("slice-create ", []),
        ("slice-create c --prio", ["--priority"]),
        ("help guest-i", ["guest-image", "guest-info"]),
        ("q", ["quit"]),
        ("slice-info 'al", ["alpha"]),
    ],
)
def test_what_is_offered(card, line, expected):
    assert offers(line, card.layout.state, "-c", URI) == expected


def test_a_metavar_alone_decides_which_names_are_offered(tmp_path):
    inner, outer = (ContainerSpec(name, Image("name", "app")) for name in ("inner", "outer"))
    records = [
        *(Flavor("m1 small", 1, 1 << 30), DiskImage("debian", "/disk", 1), Keypair("mine", "", "")),
        Vm("plain", VmSpec("plain", containers=(inner,)), URI, "1"),
        Vm("web", VmSpec("web", server=ServerOrigin("m1 small", "debian")), URI, "2"),
        Container("outer", outer, "vnpu-outer"),
    ]
    ledger = Ledger(tmp_path)
    for record in records:
        ledger.begin_create(Resource(record, ()), plan=1)  # Its command has died, and completing must not tidy up.
    ledger.close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    root = cli.make_context("vnpu", ["--state-dir", str(tmp_path), "-c", "qemu+unix:///system?socket=/no/such/socket"])
    expected = {"FLAVOR": ["m1 small"], "IMAGE": ["debian"], "[KEYPAIR]": ["mine"], "SERVER...": ["web"]}
    for metavar, names in (expected | {"CONTAINER": ["inner", "outer"], "VM": ["plain", "web"], "NAME": []}).items():
        command = click.Command("any", params=[click.Option(["--of"], metavar=metavar)])
        offer_names(command)
        assert [item.value for item in command.params[0].shell_complete(click.Context(command, root), "")] == names
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_completing_creates_nothing_and_calls_no_other_host(host):
    def complete(*words):
        asked = {"_VNPU_COMPLETE": "bash_complete", "COMP_WORDS": shlex.join(words), "COMP_CWORD": str(len(words))}
        return host.run(env=os.environ | asked | {"VNPU_STATE_DIR": str(host.layout.state)}, timeout=30).stdout.strip()

    assert complete("vnpu", "-c", URI, "start") == "plain,test"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for scheme in ("qemu+tcp", "qemu+ssh"):
            assert complete("vnpu", "-c", f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/system", "start") == ""
        assert not select.select([listener], [], [], 0)[0]
    assert not host.layout.state.exists() and traces_of(host.layout) == []
