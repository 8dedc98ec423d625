"""A guest that lies, stalls or loses a daemon, and a card that loses one."""

import subprocess
import time

import pytest

from tests.support.machine import eventually, kill

pytestmark = pytest.mark.guest


@pytest.fixture
def impostor(guest):
    """Puts a script in front of the guest's own vnpu command."""
    path = "/usr/local/sbin/vnpu"
    yield lambda script: guest.sh(f'printf "#!/bin/sh\\n%s" "$0" > {path}; chmod +x {path}', script)
    guest.run("rm", path)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("head -c 1500000 /dev/zero", "over 1MiB"),
        ("""echo '[{"name": "a", "memory": "plenty"}]'""", "'memory' that cannot be right"),
    ],
)
@pytest.mark.any_transport
def test_a_lying_guest_gets_a_short_error(host, guest, impostor, script, said):
    impostor(script)
    error = host.run("guest-info", guest.name, status=1).stderr
    assert said in error and len(error) < 200


@pytest.mark.any_transport
def test_a_slow_guest_costs_a_time_out_and_holds_up_no_other_command(host, guest, impostor):
    impostor("touch /tmp/asked; sleep 100")
    command = [*host.command, "guest-info", guest.name, "--timeout", "100"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as waiting:
        try:
            eventually(lambda: guest.run("test", "-e", "/tmp/asked", status=None).returncode == 0)
            host.run("slice-resize", "a", "--share", "39")
            host.run("slice-resize", "a", "--share", "40")
            assert "answering in 1 s" in host.run("guest-info", guest.name, "--timeout", 1, status=5).stderr
            drawn = host.run("tree", "--timeout", 1)
            assert "slice steady" in drawn.stdout and "Cannot list the containers" in drawn.stderr
            assert waiting.poll() is None
        finally:
            waiting.terminate()


@pytest.mark.any_transport
def test_a_dead_agent_costs_a_clear_error(host, guest):
    guest.sh("(sleep 1; kill -STOP $PPID; sleep 10; kill -CONT $PPID) > /dev/null 2>&1 &")
    try:
        time.sleep(2)
        error = host.run("guest-info", guest.name, "--timeout", 2, status=5).stderr
        assert f"The guest agent of '{guest.name}' failed" in error
        assert host.json("dominfo", guest.name)["state"] == "running"
    finally:
        eventually(lambda: guest.run("true", status=None).returncode == 0, 60)


def failed_calls_around(guest, mishap):
    """Of the container `steady`, once it has carried on with no call left out."""
    earlier = len(guest.steady_lines())
    mishap()
    time.sleep(2)  # Calls meet the gap before the next command mends it.
    count = len(guest.steady_lines())
    eventually(lambda: any(line.startswith("ok") for line in guest.steady_lines()[count + 1 :]), 120)
    lines = guest.steady_lines()
    assert [int(line.split()[1]) for line in lines] == list(range(len(lines)))
    return [line for line in lines[earlier:] if line.startswith("failed")]


@pytest.mark.parametrize("role", ["worker_pid", "scheduler_pid", "supervisor_pid"])
def test_a_container_in_the_guest_carries_on_after_kill_9(host, guest, role):
    pid = (guest.leases("b")[0]["usage"] | host.json("card-info", "npu0"))[role]
    failed = failed_calls_around(guest, lambda: kill(pid))
    assert len(failed) <= (role != "scheduler_pid") and "NotFound" not in str(failed), failed


def test_a_container_and_the_guests_policy_outlive_kill_9_of_the_agent(guest):
    guest.run("vnpu", "card-set", "b", "--policy", "weighted")
    try:
        agent = guest.json("card-info", "b")["agent_pid"]
        gaps = []

        def restart():
            began = time.monotonic()
            guest.sh(f"kill -9 {agent}; vnpu agent-start")
            gaps.append(time.monotonic() - began)

        # The call under way is lost. Each later one waits 10 s for the agent, which an emulated guest is slow to start.
        failed = failed_calls_around(guest, restart)
        assert len(failed) <= 1 + gaps[0] // 10 and "NotFound" not in str(failed), failed
        card = guest.json("card-info", "b")
        assert card["policy"] == "weighted" and card["agent_pid"] != agent
    finally:
        guest.run("vnpu", "card-set", "b", "--policy", "fixed")
