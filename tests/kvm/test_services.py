"""Cards live as systemd services do. Between the harm and the check, no vnpu command runs that could mend it."""

import json

import pytest

from tests.kvm.machine import CHECKOUT, VNPU
from tests.support.machine import eventually
from tests.support.workloads import classified

pytestmark = pytest.mark.kvm
PYTHON = f"{CHECKOUT}/.venv/bin/python"
SPIN = """
import time
began, used = time.monotonic(), time.process_time()
while time.monotonic() < began + 10:
    pass
print((time.process_time() - used) / 10)
"""
AGENT_CALL = """
import base64, json, sys, time, libvirt, libvirt_qemu
domain = libvirt.open("qemu:///system").lookupByName(sys.argv[1])
def ask(command, **arguments):
    request = json.dumps({"execute": command, "arguments": arguments})
    return json.loads(libvirt_qemu.qemuAgentCommand(domain, request, 60, 0))["return"]
pid = ask("guest-exec", **{"path": "/usr/bin/env", "arg": sys.argv[2:], "capture-output": True})["pid"]
while not (state := ask("guest-exec-status", pid=pid))["exited"]:
    time.sleep(1)
print(base64.b64decode(state.get("out-data", "")).decode(), end="")
"""


def classify_in(host, vm, name):
    """What it printed, which is nothing if the guest or its slice is not up."""
    (host.share / "agent_call.py").write_text(AGENT_CALL)
    return host.root(f"{PYTHON} /share/agent_call.py {vm} VNPU_SLICE={name} python3 /job/classify.py", status=None)


def classify_at(host, socket):
    return host.root(f"sed s,/job/,/srv/job/,g /srv/job/classify.py | VNPU_SLICE={socket} {PYTHON} -", status=None)


def property_of(host, unit, name):
    return host.root(f"systemctl show --value --property={name} {unit}").strip()


@pytest.fixture
def users_slice(host):
    """Its socket. The card was made in a login that has ended, and logind kills what a login leaves."""
    host.user(f"{VNPU} card-create own --cpus 2 --memory 1GiB && {VNPU} slice-create mine --share 50")
    socket = host.root("ls /run/user/*/vnpu/*/slices/mine/slice.sock").strip()
    eventually(lambda: " user " not in host.root("loginctl --no-legend list-sessions"), 120)
    yield socket
    host.user(f"{VNPU} slice-delete mine && {VNPU} card-delete own")
    assert host.root("find /home/tester/.config/systemd /sys/fs/cgroup -name 'vnpu-card-own*'") == ""


def test_a_card_and_its_ports_outlive_the_unit_that_made_them(vms):
    assert vms == dict.fromkeys(("vnpu-card-npu0", "vnpu-port-a", "vnpu-port-b", "vnpu-port-c"), "running")


def test_a_users_card_outlives_the_login_and_caps_memory(host, users_slice):
    classified(classify_at(host, users_slice))
    worker = json.loads(host.user(f"{VNPU} slice-info mine --json"))["usage"]["worker_pid"]
    assert "/user@" in assert_capped(host, worker, "own", 512 << 20)


@pytest.mark.parametrize("who", ["root", "user"])
def test_a_program_is_held_in_a_slice_unit_that_outlives_its_cards_service(host, who):
    run, vnpu = getattr(host, who), f"{VNPU} --state-dir /var/tmp/held-{who}"
    systemctl = "systemctl" + " --user" * (who == "user")
    run(f"{vnpu} card-create held --cpus 2 --memory 1GiB && {vnpu} slice-create held --share 50 --memory 128MiB")
    try:
        unit = json.loads(run(f"{vnpu} card-info held --json"))["unit"]
        limit = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/../memory.max"
        script = f"{systemctl} restart {unit}; {systemctl} daemon-reload; cat {limit}"
        assert run(f"{vnpu} exec held -- sh -c '{script}'") == f"{128 << 20}\n"
        assert run(f"{vnpu} exec held -- python3 -c 'b\"1\" * (200 << 20)'; echo $?") == "137\n"
        run(f"{vnpu} exec held -- {vnpu} task-submit --name job --share 25 -- sh -c 'cat /proc/$PPID/cgroup'")
        keepers = run(f"{vnpu} task-wait job > /dev/null && {vnpu} task-logs job")
        assert keepers.endswith(".scope\n") and "vnpu_" not in keepers
    finally:
        run(f"{vnpu} slice-delete held && {vnpu} card-delete held")
    assert host.root("find /sys/fs/cgroup /run/systemd /run/user -name 'vnpu_*held*'") == ""


def test_containers_are_held_whether_vnpu_starts_them_or_their_engine_does(host):
    vnpu, root = f"{VNPU} --state-dir /var/tmp/adopts", host.json("guest-image")["container_root"]
    host.root(f"{vnpu} card-create own --cpus 2 --memory 1GiB && {vnpu} slice-create own --share 25 --memory 128MiB")
    name = json.loads(host.root(f"{vnpu} slice-info own --json"))["cdi_name"]
    (host.share / "spin.py").write_text(SPIN)
    try:
        host.root(f"podman run -d --name=own --network=none --device={name} --rootfs {root}:O sleep infinity")
        host.root("systemctl daemon-reload")
        assert float(host.root("podman exec -i own python3 < /share/spin.py")) < 0.4
        assert host.root("podman exec own python3 -c 'b\"1\" * (200 << 20)'; echo $?") == "137\n"
        assert json.loads(host.root(f"{vnpu} slice-info own --json"))["usage"]["busy_seconds"] > 1
        host.root(f"{vnpu} task-submit --name job --share 25 --image {root} -- python3 -c '{SPIN}'")
        assert float(host.root(f"{vnpu} task-wait job > /dev/null && {vnpu} task-logs job")) < 0.4
    finally:
        host.root(f"podman rm --force --time=0 own; {vnpu} slice-delete own && {vnpu} card-delete own")


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_killed_supervisor_comes_back_with_its_slices(host, vms, signal):
    card = host.json("card-info", "npu0")
    restarts = int(property_of(host, card["unit"], "NRestarts"))
    host.root(f"kill -{signal} {card['supervisor_pid']}")
    eventually(lambda: int(property_of(host, card["unit"], "NRestarts")) > restarts, 120)
    eventually(lambda: property_of(host, card["unit"], "SubState") == "running", 300)
    classified(classify_in(host, "ivshmem", "a"))
    classified(host.guest("ivshmem", "podman exec vnpu-caller python3 /job/classify.py"))
    assert_capped(host, host.json("slice-info", "a")["usage"]["worker_pid"], "npu0", 256 << 20)
    assert "The slice 'a' has a worker." in host.root(f"journalctl --unit {card['unit']}")


def test_a_state_folders_name_stays_text_in_a_unit(host):
    vnpu = ("--state-dir", """/srv/a b%n$HOME'"\\x41é""")
    host.vnpu(*vnpu, "card-create", "odd", "--cpus", "2", "--memory", "1GiB")
    try:
        host.vnpu(*vnpu, "slice-create", "odd", "--share", "50")
        host.root(f"systemctl restart {host.json(*vnpu, 'card-info', 'odd')['unit']}")
        classified(classify_at(host, "$(ls /run/vnpu/*/slices/odd/slice.sock)"))
        host.vnpu(*vnpu, "slice-delete", "odd")
    finally:
        host.vnpu(*vnpu, "card-delete", "odd")


def assert_capped(host, worker, card, memory):
    group = host.root(f"cut -d: -f3 /proc/{worker}/cgroup").strip()
    assert group.split("/")[-2].startswith(f"vnpu-card-{card}-")
    assert memory < int(host.root(f"cat /sys/fs/cgroup{group}/memory.max")) < memory + (1 << 30)
    return group


@pytest.mark.last
def test_after_a_reboot_cards_are_back_before_the_vms_that_need_them(host, vms, users_slice):
    unit = host.json("card-info", "npu0")["unit"]
    for vm in ("ivshmem", "vfio-user"):
        host.vnpu("autostart", vm)
        host.guest(vm, "sync")
    host.reboot()
    card_up = int(property_of(host, unit, "ActiveEnterTimestampMonotonic"))
    assert 0 < card_up <= int(property_of(host, "libvirtd", "InactiveExitTimestampMonotonic"))
    classified(eventually(lambda: classify_in(host, "ivshmem", "a"), 900))
    classified(eventually(lambda: classify_in(host, "vfio-user", "c"), 900))
    classified(classify_at(host, users_slice))
