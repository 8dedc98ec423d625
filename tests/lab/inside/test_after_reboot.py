"""The lab has lost power and booted again, with vnpu's units enabled."""

import json
from pathlib import Path

import pytest
from lab import IGB, eventually, probed, report, shell, snapshot, vf_settings, vnpu

from vnpu.libvirt import domains
from vnpu.linux import kernel


@pytest.fixture(scope="module", autouse=True)
def kept():
    """What before_reboot.py left. It must also go without a trace."""
    shell("systemctl start libvirtd")
    yield
    said = vnpu("delete", "/root/kept.json")
    state = snapshot()
    left = state.pop("mdevs") + [address for address, device in state.items() if "vfio-pci" in device]
    assert not left, f"{left}\n{said.stdout}{said.stderr}" + shell("journalctl -b -u vnpu-watch; dmesg | tail -40")


def test_the_unit_brought_everything_back_before_libvirt_started():
    def time_of(unit, event):
        return int(shell(f"systemctl show --value -p {event}TimestampMonotonic {unit}"))

    assert 0 < time_of("vnpu-restore", "ActiveEnter") <= time_of("libvirtd", "ExecMainStart")
    assert snapshot() == json.loads(Path("/root/before.json").read_text())
    assert vf_settings(IGB)[0]["address"] == "52:54:00:00:00:07"
    assert {row["state"] for row in report("slice-list")} == {"available"}
    assert eventually(lambda: shell("systemctl is-active vnpu-watch || true") == "active\n")


def test_a_second_restore_writes_nothing_and_never_calls_libvirt():
    def forbid():
        kernel.write = domains.connection = None

    assert vnpu("restore", prepare=forbid).stdout == "Nothing to change\n"
    assert list(Path("/etc/libvirt/hooks").glob("*")) == []


def test_a_plain_virsh_start_works():
    shell("virsh start kept")
    seen = probed("kept")
    assert (seen.count("dma=ok"), "loopback=ok" in seen, "1b36:0010" in seen) == (2, True, True)
    # Its cards are on both nodes, so it has two cells, and each card hangs from its cell's expander bus.
    assert seen.count("1b36:000b") == 2
    assert {line[:1] for line in seen.splitlines() if "dma=ok" in line or "1b36:0010" in line} == {"e", "d"}
