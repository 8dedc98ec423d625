"""A VM that plays a host. It has no network, and is driven through its guest agent and a shared folder."""

import contextlib
import json
import socket
import subprocess
import sys
import time

from vnpu.linux.machine import find_layout
from vnpu.tools import private_qemu
from vnpu.tools.images import KERNEL_OPTIONS

BOOT_TIMEOUT = 180
DEVICES = """
    -nodefaults -display none -device virtio-rng-pci,bus=pcie.0,addr=5
    -device virtio-blk-pci,drive=root,bus=pcie.0,addr=2
    -device virtio-9p-pci,fsdev=share,mount_tag=share,bus=pcie.0,addr=3
    -device virtio-serial-pci,bus=pcie.0,addr=4 -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0
"""


def _qemu():
    """Not 10.0: without KVM it can lose one vCPU's write to its APIC while another probes PCI, and the boot hangs."""
    return private_qemu.ensure(find_layout().cache, print, "x86_64")


class EmulatedHost:
    """A subclass gives `hardware`, `kernel_options` and `image`."""

    command_timeout = 1500

    def __init__(self, folder):
        self.folder, self.share = folder, folder / "share"

    def prepare(self):
        self.share.mkdir()
        disk = ["qemu-img", "create", "-q", "-f", "qcow2", "-F", "qcow2", "-b", self.image() / "guest.qcow2"]
        subprocess.run([*disk, self.folder / "disk"], check=True)

    def command(self, console):
        image = self.image()
        return [
            _qemu(),
            *(self.hardware + DEVICES).split(),
            *("-kernel", image / "kernel", "-initrd", image / "initrd", "-serial", console),
            *("-append", f"console=ttyS0 rw {self.kernel_options} {KERNEL_OPTIONS} loglevel=6"),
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
        deadline = time.monotonic() + self.command_timeout
        with (self.share / "output").open(errors="replace") as output:
            while time.monotonic() < deadline:
                time.sleep(1)
                state = self.ask("guest-exec-status", pid=pid)
                print(output.read(), end="", flush=True)
                if state["exited"]:
                    return state.get("exitcode", 1)
        sys.exit(f"The lab is still running `{script}` after {self.command_timeout} s. {self.last_words()}")
