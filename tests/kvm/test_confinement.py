"""AppArmor stays on. The `host` fixture fails any test during which it denies something."""

import json

import pytest

from tests.kvm.machine import CHECKOUT
from tests.support.workloads import classified

pytestmark = pytest.mark.kvm
MAY_CONNECT = """
import json, sys
def may_connect(profile, path):
    with open("/sys/kernel/security/apparmor/.access", "r+b", buffering=0) as query:
        query.write(b"label\\0" + profile.encode() + b"\\0\\x02" + path.encode())
        query.seek(0)
        return int(query.read().split()[1], 16) & 0b110 == 0b110  # Read and write.
print(json.dumps([path.split("/")[-2] for path in sys.argv[2:] if may_connect(sys.argv[1], path)]))
"""


def sockets_open_to(host, vm):
    """By slice. The kernel is asked about the profile that this VM's QEMU really runs under."""
    profile, mode = host.root(f"cat /proc/$(cat /run/libvirt/qemu/{vm}.pid)/attr/apparmor/current").split()
    assert mode == "(enforce)"
    (host.share / "may_connect.py").write_text(MAY_CONNECT)
    ports = host.root("ls -d /run/vnpu/*/ports").strip()
    sockets = f"{ports}/{{a,b,c,spare}}/{{vfio,ivshmem}}.sock"
    return json.loads(host.root(f"bash -c 'python3 /share/may_connect.py {profile} {sockets}'"))


def test_each_qemu_may_open_its_own_sockets_only(host, vms):
    assert [sockets_open_to(host, vm) for vm in ("ivshmem", "vfio-user")] == [["a", "b"], ["c"]]


@pytest.mark.parametrize("vm", ["ivshmem", "vfio-user"])
def test_hot_plug(host, vms, vm):
    before = sockets_open_to(host, vm)
    host.vnpu("attach-slice", vm, "spare")
    try:
        assert sockets_open_to(host, vm) == [*before, "spare"]
        classified(host.guest(vm, "VNPU_SLICE=spare python3 /job/classify.py"))
        card = json.loads(host.guest(vm, "vnpu card-info spare --json"))
        assert (card["transport"], card["wakeup"]) == (vm, "interrupt")
    finally:
        host.vnpu("detach-slice", vm, "spare")
    assert sockets_open_to(host, vm) == before


def test_the_profile_for_bubblewrap_compiles(host):
    compiled = host.root(
        f"apparmor_parser --skip-kernel-load --skip-cache --names {CHECKOUT}/vnpu/tools/rules/vnpu-bwrap"
    )
    assert compiled == "vnpu-bwrap\n"
