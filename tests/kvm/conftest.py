"""One KVM host for this folder, on which an ordinary user has run `scripts/quickstart`.

`vms` adds root's card `npu0`, and a VM for each transport, which is also its name. `ivshmem` runs on the system's QEMU,
and has the slices `a` and `b`. The container `caller` has `b`. `vfio-user` has `c`, and no VM has `spare`.
"""

import json

import pytest
import yaml

from tests.kvm.machine import CHECKOUT, VNPU, KvmHost
from tests.support import workloads
from vnpu.tools.images import Images


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    host = KvmHost(tmp_path_factory.mktemp("kvm"))
    host.prepare()
    workloads.write_job(host.share / "job")
    with host.powered():
        host.root("cp -r /share/job /srv && chmod -R a+rX /srv/job")
        host.keep_guests_off_cpu_0()
        host.copy_checkout()
        yield host


@pytest.fixture(scope="session")
def quickstart(booted):
    return booted.user(f"cd {CHECKOUT} && scripts/quickstart")


@pytest.fixture
def host(booted, quickstart):
    before = booted.denials()
    yield booted
    assert booted.denials() == before


@pytest.fixture(scope="session")
def vms(booted, quickstart):
    def cut(name):
        return {"name": name, "card": "npu0", "share": 25, "memory": "256MiB"}

    images = Images(**booted.json("guest-image"))
    boot = {key: getattr(images, key) for key in ("image", "kernel", "initrd", "cmdline")}
    common = boot | {"memory": "1GiB", "files": ["./job:/job"]}
    caller = workloads.container(images, "caller", "", {"from": "b"}, command=["sleep", "infinity"])
    newer = {"emulator": booted.vnpu("private-qemu").strip(), "transport": "vfio-user"}
    spec = {
        "cards": [{"name": "npu0", "emulated": {"cpus": "1", "memory": "1GiB"}}],
        "slices": [cut("spare")],
        "vms": [
            {"name": "ivshmem", "slices": [cut("a"), cut("b")], "containers": [caller]} | common,
            {"name": "vfio-user", "slices": [cut("c")]} | common | newer,
        ],
    }
    (booted.share / "spec.yaml").write_text(yaml.safe_dump(spec))
    # From a unit that has ended, and whose every process has been killed, by the time that any test begins.
    booted.root(f"cp /share/spec.yaml /srv && systemd-run --wait --pipe --unit=creator {VNPU} apply /srv/spec.yaml")
    assert booted.root("systemctl is-active creator", status=None) == "inactive\n"
    units = json.loads(booted.root("systemctl list-units --output=json 'vnpu-*'"))
    yield {unit["unit"].rpartition("-")[0]: unit["sub"] for unit in units}
    booted.vnpu("delete", "--remove-all-storage", "/srv/spec.yaml")
    assert booted.root("find /etc/systemd /run/systemd/system /sys/fs/cgroup /run/vnpu -name 'vnpu-*'") == ""
    assert booted.root("find /etc/apparmor.d -name '*.vnpu'") == ""
    assert booted.denials() == ""
