"""A state folder and its daemons stay together, and stay private."""

import shutil
import subprocess
import threading

import pytest

from tests.support.machine import TestHost, card_spec
from tests.support.models import NEGATE, assert_works
from vnpu.libvirt import bounded
from vnpu.types.errors import NotReady
from vnpu.wire import sockets


@pytest.mark.parametrize("loss", ["emptied", "an old copy"])
def test_nothing_is_granted_beside_what_the_ledger_has_lost(host, loss):
    ledger = host.layout.state / "ledger.sqlite"
    host.card()
    old = ledger.read_bytes()
    host.run("slice-create", "lost", "--share", 100)
    ledger.write_bytes(b"" if loss == "emptied" else old)
    again = host.spec({"cards": [card_spec()], "slices": [{"name": "new", "share": 100}]})
    assert "which is running" in host.run("apply", again, status=5).stderr
    assert "--end-unknown" in host.run("doctor", status=5).stdout
    host.run("restore", "--end-unknown")
    host.run("apply", again)
    assert not host.socket("lost").exists()


def test_a_moved_state_folder_keeps_its_cards_and_a_copy_is_refused(host, tmp_path):
    host.card(a=(50, "64MiB"))
    elsewhere = TestHost(tmp_path)
    shutil.copytree(host.layout.state, elsewhere.layout.state, symlinks=True)
    assert "is a copy of" in elsewhere.run("slice-create", "b", "--share", 50, status=5).stderr
    shutil.rmtree(host.layout.state)
    try:
        elsewhere.run("slice-create", "b", "--share", 50)
        assert [row["state"] for row in elsewhere.json("slice-list")] == ["available"] * 2
        assert_works(host.session("b", NEGATE))
    finally:
        shutil.move(elsewhere.layout.state, host.layout.state)


def test_a_daemon_from_an_earlier_release_is_replaced_once(host):
    host.card(a=(50, "64MiB"))
    session, first = host.session("a", NEGATE), host.json("card-info", "npu0")["supervisor_pid"]
    (host.layout.card_folder("npu0") / "daemon.lock").write_bytes(b"")  # Those wrote no version.
    second, third = (host.json("card-info", "npu0")["supervisor_pid"] for _ in range(2))
    assert first != second == third
    assert_works(session)


def test_the_state_is_private_in_a_folder_that_was_there_before(host):
    state = host.layout.state
    (state / "logs").mkdir(0o755, parents=True)
    (state / "ledger.sqlite").touch(0o644)
    (state / "users-own").touch(0o644)
    host.card(a=(50, "64MiB"))
    host.run("task-submit", "--share", 10, "--", "true")
    host.run("task-wait", 1)
    shown = {path.name for path in state.iterdir() if path.stat().st_mode & 0o044}
    assert shown == {"users-own", "runtime"}  # That has only links to vnpu's own code.


def test_units_carry_the_options_that_they_were_installed_with(host):
    settings = host.folder / 'my 100% "$own".yaml'
    settings.touch()
    host.run("-c", "qemu+unix:///system", "--settings", settings, "install-units", "--folder", host.folder / "units")
    escaped = f'"--connect" "qemu+unix:///system" "--settings" "{host.folder}/my 100%% \\"$$own\\".yaml"'
    assert [escaped in unit.read_text() for unit in (host.folder / "units").iterdir()] == [True, True]


def test_a_libvirt_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(bounded, "TIMEOUT", 0.05)
    answer = threading.Event()
    with pytest.raises(NotReady, match="has not answered"):
        bounded.call(answer.wait)
    answer.set()


def test_sigterm_ends_a_command_that_waits_for_libvirt(host):
    with sockets.listen(host.folder / "silent", 0o600) as listener:
        listener.setblocking(True)
        uri = f"qemu+unix:///system?socket={host.folder}/silent"
        command = subprocess.Popen([*host.command, "-c", uri, "list"], stderr=subprocess.DEVNULL)
        with command, listener.accept()[0] as peer:
            assert peer.recv(1)
            command.terminate()
            assert command.wait(60) == 130
