"""An emulated ARM guest, on both transports, and an emulated ARM host's KVM."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support import initramfs, workloads
from tests.support.machine import card_spec
from vnpu.linux import kvm
from vnpu.linux.machine import find_layout
from vnpu.tools import images, private_qemu

pytestmark = pytest.mark.long
VM = f"vnpu-test-arm-{os.getpid()}"
PACKAGES = "python3,python3-numpy,busybox-static,qemu-guest-agent,linux-image-arm64"
MODULES = ("virtio*", "loop.ko", "squashfs.ko")
# The packages are only unpacked, since their scripts cannot run here. This does what those would have done.
INIT = """#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
cd /usr/lib/aarch64-linux-gnu && ln -s blas/* lapack/* . && cd /
echo 'root:x:0:0::/root:/bin/sh' > /etc/passwd
depmod
modprobe -a virtio_pci virtio_blk virtio_console virtio-rng loop squashfs
until port=$(grep -l org.qemu.guest_agent.0 /sys/class/virtio-ports/*/name); do sleep 1; done
qemu-ga --statedir /run --path "/dev/$(basename "$(dirname "$port")")"
"""
ASK = """#!/bin/busybox sh
/bin/busybox mount -t devtmpfs devtmpfs /dev
PYTHONPATH=/ /usr/bin/python3 -c 'import kvm; kvm.try_vm(); print("lacks:", kvm.lacks_s2fwb())'
/bin/busybox reboot -f
"""


def build(work, _):
    tree = work / "tree"
    options = ["--variant=extract", "--architectures=arm64", "--skip=check/qemu", f"--include={PACKAGES}"]
    images.unpack(tree, options, "bookworm", images.mirror())
    next(tree.glob("boot/vmlinuz-*")).rename(work / "kernel")
    for module in tree.rglob("*.ko"):
        if not any(map(module.match, MODULES)):
            module.unlink()
    for unused in (*tree.glob("usr/lib/linux-image-*"), tree / "usr/share/doc"):
        shutil.rmtree(unused, ignore_errors=True)
    for folder in ("proc", "sys", "dev", "run", "tmp", "root"):
        (tree / folder).mkdir(exist_ok=True)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    initramfs.pack(tree, work / "initrd")
    shutil.rmtree(tree)
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", work / "empty.qcow2", "1M"], check=True)


@pytest.fixture(scope="module")
def built():
    return images.cached(find_layout().cache, "arm-guest", [PACKAGES, INIT, *MODULES], build)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("cpu", "lacks"), [("cortex-a57", True), ("neoverse-n2", False)])
def test_an_arm_host_is_asked_for_s2fwb(built, tmp_path, cpu, lacks):
    """The guest plays the host here: QEMU emulates EL2, so its kernel has KVM."""
    (tmp_path / "more").mkdir()
    shutil.copy(kvm.__file__, tmp_path / "more")
    (tmp_path / "more/ask").write_text(ASK)
    (tmp_path / "more/ask").chmod(0o755)
    initramfs.pack(tmp_path / "more", tmp_path / "added")
    first = (built / "initrd").read_bytes()
    (tmp_path / "initrd").write_bytes(first + bytes(-len(first) % 4) + (tmp_path / "added").read_bytes())
    machine = f"-machine virt,virtualization=on,gic-version=3 -cpu {cpu} -m 1536 -nographic -nic none -no-reboot"
    boot = ["-kernel", built / "kernel", "-initrd", tmp_path / "initrd", "-append", "quiet rdinit=/ask panic=-1"]
    qemu = private_qemu.ensure(find_layout().cache, print, "aarch64")
    console = subprocess.check_output([qemu, *machine.split(), *boot], stdin=subprocess.DEVNULL, text=True)
    assert f"lacks: {lacks}" in console


@pytest.mark.timeout(1800)
def test_a_model_runs_in_an_arm_guest(host, built):
    cache = find_layout().cache
    workloads.write_job(host.folder / "job")
    own, lent = ({"name": name, "card": "npu0", "share": 50, "memory": "256MiB"} for name in ("own", "lent"))
    guest = {
        "name": VM,
        "arch": "aarch64",
        "memory": "1536MiB",
        "start": False,
        "files": ["./job:/job"],
        "slices": [own],
    }
    guest |= {
        key: str(built / name) for key, name in {"image": "empty.qcow2", "kernel": "kernel", "initrd": "initrd"}.items()
    }
    guest |= {
        "cmdline": "console=ttyAMA0 quiet cryptomgr.notests",
        "firmware": "efi",
        "emulator": str(private_qemu.ensure(cache, print, "aarch64")),
    }
    host.run("apply", host.spec({"cards": [card_spec()], "slices": [lent], "vms": [guest]}))
    host.run("attach-slice", VM, "lent", "--transport", "ivshmem")
    host.run("start", VM)

    def inside(*command):
        return host.run("guest-exec", VM, "--", *command).stdout

    assert inside("uname", "-m") == "aarch64\n"
    cards = json.loads(inside("vnpu", "card-list", "--json"))
    assert {card["name"]: card["transport"] for card in cards} == {"own": "vfio-user", "lent": "ivshmem"}
    for name in ("own", "lent"):
        workloads.classified(inside("env", f"VNPU_SLICE={name}", "python3", "/job/classify.py"))
        assert inside("env", f"VNPU_SLICE={name}", "python3", "/job/strain.py", "5") == workloads.STRAIN_OUTPUT
