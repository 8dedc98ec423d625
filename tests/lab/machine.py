"""The lab: a VM that plays a two-node host with an IOMMU, SR-IOV, a shared IOMMU group and an mdev parent.

It has no network. Run this module for a root shell in it, or with `test` to run the tests in tests/lab/inside.
"""

import contextlib
import json
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from tests.lab import build
from vnpu.provision.images import KERNEL_OPTIONS
from vnpu.runtimes import guest_package

BOOT_TIMEOUT, COMMAND_TIMEOUT = 180, 1500
FOUR_VFS = "sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4,max_ioqpairs=12,msix_qsize=10"
HARDWARE = f"""
    -machine q35,kernel-irqchip=split -accel tcg,thread=multi -cpu Nehalem -smp 8,sockets=2,cores=2,threads=2 -m 4G
    -object memory-backend-ram,id=m0,size=2G -numa node,memdev=m0,cpus=0-3
    -object memory-backend-ram,id=m1,size=2G -numa node,memdev=m1,cpus=4-7
    -nodefaults -display none -device intel-iommu,intremap=on,caching-mode=on,aw-bits=48
    -device virtio-blk-pci,drive=root,addr=2 -device virtio-9p-pci,fsdev=share,mount_tag=share,addr=3
    -device virtio-serial-pci,addr=4 -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0
    -device virtio-rng-pci,addr=5 -device VGA,addr=6,romfile=
    -device pxb-pcie,id=node0,bus_nr=0x40,numa_node=0,bus=pcie.0,addr=7
    -device pxb-pcie,id=node1,bus_nr=0x80,numa_node=1,bus=pcie.0,addr=8
    -device pcie-root-port,id=p1,bus=node0,chassis=1,addr=0 -device pcie-root-port,id=p2,bus=node0,chassis=2,addr=1
    -device pcie-root-port,id=p3,bus=node0,chassis=3,addr=2 -device pcie-root-port,id=p4,bus=node1,chassis=4,addr=0
    -device edu,bus=p1,addr=0.0,multifunction=on -device edu,bus=p1,addr=0.1
    -netdev hubport,id=n0,hubid=0 -netdev hubport,id=n1,hubid=0
    -device igb,bus=p2,netdev=n0,romfile= -device e1000e,bus=p3,netdev=n1,romfile=
    -device nvme-subsys,id=subsystem
    -device nvme,bus=p4,serial=lab,subsys=subsystem,{FOUR_VFS}
"""
INSTALL = "rm -rf /opt/vnpu && mkdir /opt/vnpu && tar -xf /share/vnpu.tar -C /opt/vnpu && sync"


class Lab:
    def __init__(self, folder):
        self.folder, self.share = folder, folder / "share"

    def prepare(self):
        self.share.mkdir()
        disk = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "qcow2", "-b", build.image() / "guest.qcow2"]
        subprocess.run([*disk, self.folder / "disk"], check=True)

    def command(self, console):
        image = build.image()
        return [
            *build.qemu(),
            *HARDWARE.split(),
            *("-kernel", image / "kernel", "-initrd", image / "initrd", "-serial", console),
            *("-append", f"console=ttyS0 rw intel_iommu=on {KERNEL_OPTIONS} loglevel=6"),
            *("-drive", f"if=none,id=root,file={self.folder}/disk,cache=unsafe"),
            *("-fsdev", f"local,id=share,path={self.share},security_model=none"),
            *("-chardev", f"socket,id=agent,path={self.folder}/agent,server=on,wait=off"),
        ]

    @contextlib.contextmanager
    def powered(self):
        """An emulated boot hangs now and then, so it is tried again."""
        for _ in range(3):
            with subprocess.Popen(self.command(f"file:{self.folder}/console"), stdin=subprocess.DEVNULL) as qemu:
                try:
                    if self.wait_for_boot(qemu):
                        yield
                        return
                finally:
                    qemu.terminate()
        sys.exit(f"The lab did not boot. {self.last_words()}")

    def last_words(self):
        """The console has the kernel's reports of tasks that are stuck in it."""
        return f"Its console ended:\n{(self.folder / 'console').read_text(errors='replace')[-6000:]}"

    def wait_for_boot(self, qemu):
        deadline = time.monotonic() + BOOT_TIMEOUT
        while time.monotonic() < deadline and qemu.poll() is None:
            with contextlib.suppress(OSError, ValueError, KeyError):
                if self.ask("guest-sync", 5, id=1) == 1:
                    return self.run("until mountpoint -q /share; do sleep 1; done", log=False) == 0
            time.sleep(1)
        return False

    def ask(self, command, timeout=120, **arguments):
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(timeout)
            agent.connect(str(self.folder / "agent"))
            agent.sendall(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
            with agent.makefile() as replies:
                # Answers to pings that timed out during the boot may come first.
                while (reply := json.loads(replies.readline())["return"]) == 1 and command != "guest-sync":
                    pass
                return reply

    def run(self, script, log=True):
        """Passes its output on as it comes, and returns its exit status."""
        (self.share / "output").write_bytes(b"")
        redirected = f"exec >> /share/output 2>&1; {script}" if log else script
        pid = self.ask("guest-exec", path="/bin/sh", arg=["-lc", redirected])["pid"]
        deadline = time.monotonic() + COMMAND_TIMEOUT
        with (self.share / "output").open(errors="replace") as output:
            while time.monotonic() < deadline:
                time.sleep(1)
                state = self.ask("guest-exec-status", pid=pid)
                print(output.read(), end="", flush=True)
                if state["exited"]:
                    return state.get("exitcode", 1)
        sys.exit(f"The lab is still running `{script}` after {COMMAND_TIMEOUT} s. {self.last_words()}")

    def install(self):
        """This checkout's vnpu, as a guest gets it, and the tests."""
        package = self.folder / "package"
        shutil.rmtree(package, ignore_errors=True)
        guest_package.write(package)
        shutil.copytree(Path(__file__).with_name("inside"), package / "tests")
        with tarfile.open(self.share / "vnpu.tar", "w") as archive:
            archive.add(package, ".")
        assert self.run(INSTALL) == 0

    def pytest(self, *arguments):
        """Shuffled, as outside, but by the plugin that Debian has."""
        options = "-v -o markers=long --random-order-seed=1"
        return self.run(f"cd /opt/vnpu/tests && python3 -m pytest {options} {shlex.join(arguments)}")


def run_tests(lab, arguments):
    with lab.powered():
        lab.install()
        status = lab.pytest("--ignore=test_after_reboot.py", "-m", "not long", *arguments)
        if status or arguments:
            return status
        if status := lab.run("python3 /opt/vnpu/tests/before_reboot.py && sync"):
            return status
    with lab.powered():
        return lab.pytest("test_after_reboot.py")


def open_shell(lab):
    with lab.powered():
        print("Installing vnpu. In the shell, `poweroff` leaves; nothing is kept.", flush=True)
        lab.install()
    return subprocess.run(lab.command("mon:stdio")).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="vnpu-lab-") as scratch:
        the_lab = Lab(Path(scratch))
        the_lab.prepare()
        sys.exit(run_tests(the_lab, sys.argv[2:]) if sys.argv[1:2] == ["test"] else open_shell(the_lab))
