"""The host is never left half-changed. No test here waits for a guest."""

import functools
import itertools
import os
import signal
from pathlib import Path

import pytest
from lab import (
    CONSOLE,
    DEVICES,
    DISK,
    E1000,
    EDU,
    IGB,
    NVME,
    die_at,
    driver_of,
    eventually,
    interface_of,
    report,
    shell,
    snapshot,
    spec,
    start,
    vf_settings,
    vnpu,
)

pytestmark = pytest.mark.usefixtures("as_it_was")
DOMAIN = "<domain type='qemu'><name>theirs</name><memory>65536</memory><os><type machine='pc'>hvm</type></os></domain>"


@pytest.fixture(scope="module", autouse=True)
def theirs():
    shell(f'echo "{DOMAIN}" | virsh define /dev/stdin')
    yield
    shell("virsh undefine theirs")


def giving(*slices):
    named = [{"name": f"s{number}", **wanted} for number, wanted in enumerate(slices)]
    return spec({"vms": [{"name": "theirs", "existing": True, "pins": "keep", "slices": named}]})


def test_a_device_goes_back_to_its_own_driver():
    path = giving({"card": E1000})
    vnpu("apply", path)
    assert driver_of(E1000) == "vfio-pci"
    vnpu("detach-slice", "theirs", "s0")
    assert driver_of(E1000) == "e1000e"
    vnpu("slice-delete", "s0")
    vnpu("delete", path)


def test_what_the_host_lives_on_is_refused():
    assert "the disk mounted at /" in vnpu("apply", giving({"card": DISK}), status=2).stderr
    assert "the host's console" in vnpu("apply", giving({"card": CONSOLE}), status=2).stderr
    link = interface_of(E1000)
    shell(f"ip link add br0 type bridge && ip link set {link} master br0 up")
    shell("ip link set br0 up && ip route add default dev br0")
    try:
        assert "the default route of the host, through br0" in vnpu("apply", giving({"card": E1000}), status=2).stderr
    finally:
        shell(f"ip link delete br0; ip link set {link} down")


def test_a_device_that_a_process_has_open_is_refused_by_name():
    with open("/dev/nvme0", "rb"):
        refusal = vnpu("apply", giving({"card": NVME}), status=1).stderr
    assert f"process {os.getpid()} (python3) has /dev/nvme0 open" in refusal
    assert report("slice-list") == []


def test_the_vf_count_goes_by_way_of_0_and_comes_back():
    assert "at most 4 VFs" in vnpu("card-set", NVME, "--vfs", 5, status=2).stderr
    for count in (3, 2):
        vnpu("card-set", IGB, "--vfs", count)
        assert len(list((DEVICES / IGB).glob("virtfn*"))) == count
    assert not report("card-set", IGB, "--vfs", 2)["changed"]
    vnpu("card-set", IGB, "--vfs", "auto")


def test_a_nics_vf_gets_its_settings_and_loses_them_again():
    shell(f"echo 2 > {DEVICES / IGB}/sriov_numvfs; udevadm settle; ip link set {interface_of(IGB)} up")
    try:
        before, state = vf_settings(IGB), snapshot()
        settings = "--mac", "52:54:00:AA:BB:CC", "--vlan", 100, "--no-spoof-check", "--trust"
        vnpu("slice-create", "nic", "--card", IGB, "--via", "sriov", *settings)
        vf, other = vf_settings(IGB)
        assert (vf["address"], vf["vlan_list"][0]["vlan"], vf["spoofchk"], vf["trust"]) == (
            "52:54:00:aa:bb:cc",
            100,
            False,
            True,
        )
        assert other == before[1]
        vnpu("slice-delete", "nic")
        after = vf_settings(IGB)
        # With no address from its administrator, the VF's own driver picks a new one.
        assert after[0].pop("address") != vf["address"] and before[0].pop("address")
        assert (after, snapshot()) == (before, state)
    finally:
        shell(f"ip link set {interface_of(IGB)} down; echo 0 > {DEVICES / IGB}/sriov_numvfs")


def test_16_commands_racing_for_4_vfs_get_4():
    racers = [start("slice-create", f"r{number}", "--card", NVME, "--via", "sriov") for number in range(16)]
    outcomes = [racer() for racer in racers]
    rows = report("slice-list")
    vnpu("slice-delete", *(row["name"] for row in rows))
    assert sorted(outcome.status for outcome in outcomes) == [0] * 4 + [4] * 12, [
        outcome.stderr for outcome in outcomes
    ]
    assert sorted(row["specification"]["instance"] for row in rows) == [f"0000:81:00.{n}" for n in range(1, 5)]


@pytest.mark.parametrize("verb", ["apply", pytest.param("delete", marks=pytest.mark.long)])
def test_kill_9_around_every_step(as_it_was, verb):
    path = giving({"card": NVME, "via": "sriov"}, {"card": EDU}, {"card": "mtty", "template": "mtty-1"})
    whole = []
    for point in itertools.count():
        if verb == "delete" and whole[-1:] != [True]:
            vnpu("apply", path)
        if vnpu(verb, path, status=None, prepare=functools.partial(die_at, point)).status != -signal.SIGKILL:
            break
        rows = report("slice-list")
        whole.append(bool(rows))
        if rows:
            assert [row["state"] for row in rows] == ["available"] * 3
            if verb == "apply":
                vnpu("delete", path)
        else:
            assert snapshot() == as_it_was
            assert "hostdev" not in Path("/etc/libvirt/qemu/theirs.xml").read_text()
    vnpu("delete", path)
    assert (
        whole == ([False] * 21 + [True] if verb == "apply" else [True] + [False] * (len(whole) - 1)) and len(whole) > 20
    )


def test_a_card_that_vanishes_is_told_to_its_owner_alone_and_comes_back():
    vnpu("slice-create", "gone", "--card", NVME, "--share", 100)
    vnpu("slice-create", "other", "--card", "mtty", "--share", 1)
    (state,) = (folder / "state" for folder in Path("/run/vnpu").glob("*/slices/gone"))
    watch = start("watch", "--interval", 2)
    try:
        shell(f"echo 1 > {DEVICES / NVME}/remove")
        eventually(lambda: state.exists() and state.read_text() == "unavailable: Its card is gone.\n")
        assert [row["state"] for row in report("slice-list")] == ["unavailable", "available"]
        vnpu("card-enable", NVME)
        eventually(lambda: state.read_text() == "available\n")
    finally:
        os.kill(watch.pid, signal.SIGTERM)
        told = watch().stdout
        vnpu("slice-delete", "gone", "other")
    assert "'gone' is unavailable" in told and "other" not in told
