"""A guest's agent is woken by an interrupt where one arrives, and otherwise polls."""

import json

import pytest

pytestmark = pytest.mark.kvm
AGENT = "/opt/vnpu/lib/vnpu/guest"
TIME_OUT = 5  # What a call would wait, in seconds, for an interrupt that never comes.
ADDRESS = "_INTERRUPT_ADDRESS = 0xFEE00000"
FAULTS = {
    # QEMU then fails to route the vector, and tells the guest nothing.
    "lost": (
        f"cp -a {AGENT} /tmp/agent; rm -r {AGENT}/__pycache__; sed -i 's/^{ADDRESS}/{ADDRESS} * 0/' {AGENT}/pci.py",
        f"rm -r {AGENT}; mv /tmp/agent {AGENT}",
    ),
    "refused": ("echo 0 > $device/msi_bus", "echo 1 > $device/msi_bus"),
}


def card(host, vm, name):
    return json.loads(host.guest(vm, f"vnpu card-info {name} --json"))


def counted_by_the_kernel(host, vm, address):
    return sum(int(row.split()[1]) for row in host.guest(vm, "cat /proc/interrupts").splitlines() if address in row)


@pytest.mark.parametrize(
    ("vm", "name", "runner"), [("ivshmem", "b", "podman exec vnpu-caller"), ("vfio-user", "c", "env VNPU_SLICE=c")]
)
def test_small_calls_raise_interrupts_and_none_waits_for_a_time_out(host, vms, vm, name, runner):
    before = card(host, vm, name)
    counted = counted_by_the_kernel(host, vm, before["address"])
    assert max(json.loads(host.guest(vm, f"{runner} python3 /job/small_calls.py"))) < TIME_OUT
    assert counted_by_the_kernel(host, vm, before["address"]) >= counted + 20
    after = card(host, vm, name)
    assert after["wakeup"] == "interrupt" and after["interrupts"] > before["interrupts"]


@pytest.mark.parametrize("fault", FAULTS)
def test_without_its_interrupt_an_agent_polls_and_says_so(host, vms, fault):
    def restart_after(script):
        now = card(host, "ivshmem", "b")
        wait = f"while [ -e /proc/{now['agent_pid']} ]; do sleep 1; done"
        host.guest(
            "ivshmem", f"device=/sys/bus/pci/devices/{now['address']}; {script}; kill {now['agent_pid']}; {wait}"
        )
        return card(host, "ivshmem", "b")

    restart = restart_after(FAULTS[fault][0])
    try:
        assert (restart["wakeup"], restart["interrupts"]) == ("polling", 0)
        assert max(json.loads(host.guest("ivshmem", "podman exec vnpu-caller python3 /job/small_calls.py"))) < TIME_OUT
    finally:
        assert restart_after(FAULTS[fault][1])["wakeup"] == "interrupt"
