"""The four modes under KVM, as an ordinary user whose home folder is closed to others."""

import json

import pytest

from tests.kvm.machine import VNPU
from tests.support.installed import MODES

pytestmark = pytest.mark.kvm
DEMO_VMS = ("sliced", "whole")


def test_the_host_is_what_it_is_meant_to_be(host):
    assert (
        host.root("stat --format=%a /home/tester; stat --file-system --format=%T /sys/fs/cgroup") == "750\ncgroup2fs\n"
    )
    assert "libvirtd (enforce)" in host.root("cat /sys/kernel/security/apparmor/profiles")


def test_quickstart_runs_the_four_modes_without_root(host, quickstart):
    rows = [line.split() for line in quickstart.splitlines()[-len(MODES) :]]
    assert [(row[0], row[-1]) for row in rows] == [(mode, "yes") for mode in MODES]
    for name in DEMO_VMS:
        command_line = host.user(f"cat .cache/libvirt/qemu/log/vnpu-demo-{name}.log")
        assert "-accel kvm" in command_line and "ivshmem-doorbell" in command_line


def test_the_four_modes_by_vfio_user_under_sudo_and_confined(host):
    report = host.json("demo", "--transport", "vfio-user")
    assert [(row["mode"], row["matches_native"]) for row in report["modes"]] == [(mode, True) for mode in MODES]
    for name in DEMO_VMS:
        command_line = host.root(f"cat /var/log/libvirt/qemu/vnpu-demo-{name}.log")
        assert "-accel kvm" in command_line and "vfio-user-pci" in command_line


def test_doctor_finds_nothing_for_root_or_the_user(host):
    for findings in (host.json("doctor"), json.loads(host.user(f"{VNPU} doctor --json"))):
        assert [finding for finding in findings if finding["status"] != "ok"] == []


def test_an_engine_that_cannot_be_imported_fails_doctor_and_card_create(host):
    library = host.root("realpath /usr/lib/x86_64-linux-gnu/libstdc++.so.6").strip()
    host.root(f"touch /tmp/empty && mount --bind /tmp/empty {library}")
    try:
        findings = json.loads(host.root(f"{VNPU} doctor --json", status=5))
        refusal = host.root(f"{VNPU} --state-dir /srv/other card-create broken --cpus 2 --memory 1GiB 2>&1", status=5)
    finally:
        host.root(f"umount --lazy {library}")
    (engine,) = (finding for finding in findings if finding["check"] == "engine")
    assert engine["status"] == "fail" and "libstdc++" in engine["detail"] and "libstdc++" in refusal
    assert host.root("find /etc/systemd /sys/fs/cgroup -name 'vnpu-card-broken*'") == ""
