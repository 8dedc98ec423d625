"""A VM that plays a user's server: Debian 13 with KVM, systemd, cgroup v2 and enforcing AppArmor."""

import contextlib
import json
import shlex
import subprocess
import tarfile
import time

import pytest

from tests.kvm import build
from tests.support.emulated_host import EmulatedHost
from tests.support.machine import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
CHECKOUT = "/home/tester/vnpu"
VNPU = f"{CHECKOUT}/.venv/bin/vnpu"


class KvmHost(EmulatedHost):
    # QEMU emulates AMD's SVM, which is what gives this host a /dev/kvm.
    hardware = "-machine q35 -accel tcg,thread=multi -cpu EPYC,+svm,+npt,check=off -smp 3 -m 6G"
    kernel_options = "apparmor=1"
    image = staticmethod(build.image)
    command_timeout = 3000

    def ask(self, *arguments, **options):
        try:
            return super().ask(*arguments, **options)
        except OSError:
            if b"Kernel panic" in (self.folder / "console").read_bytes():
                pytest.exit(f"The KVM host's kernel has crashed. {self.last_words()}", 1)
            raise

    def keep_guests_off_cpu_0(self):
        """QEMU's cpu_clear_ignne() lets any CPU rewrite CPU 0's SVM flags without a lock, which crashes the host."""
        self.root("for name in machine user; do systemctl set-property $name.slice AllowedCPUs=1-2 || exit; done")

    def copy_checkout(self):
        listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.run(listed, cwd=build.ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
        with tarfile.open(self.share / "vnpu.tar", "w") as archive:
            for name in names:
                if name and (build.ROOT / name).exists():
                    archive.add(build.ROOT / name, name)
        self.root(f"runuser -u tester -- sh -c 'mkdir -p {CHECKOUT} && tar -xC {CHECKOUT}' < /share/vnpu.tar")

    def reboot(self):
        def boot():
            with contextlib.suppress(OSError, ValueError, KeyError):
                if self.ask("guest-sync", 5, id=1) == 1 and self.run("mountpoint -q /share", log=False) == 0:
                    return self.root(BOOT_ID)
            return before

        before = self.root(BOOT_ID)
        self.root("systemd-run --on-active=3 --timer-property=AccuracySec=1 systemctl reboot")
        time.sleep(10)
        eventually(lambda: boot() != before, 900)
        self.root("systemctl is-system-running --wait", status=None)

    def denials(self):
        """All that AppArmor has refused, on every boot."""
        return self.root("journalctl --quiet _TRANSPORT=kernel _TRANSPORT=audit | grep 'apparmor=.DENIED'", status=None)

    def root(self, script, status=0):
        """What a script prints. It is run by the guest agent, and so outside any login."""
        ended = self.run(f"({script}\n) > /share/stdout")
        printed = (self.share / "stdout").read_text(errors="replace")
        assert status in (None, ended), f"{script}\n{printed}"
        return printed

    def user(self, script, status=0):
        """The same in a login of the ordinary user's own, which ends with the script."""
        return self.root(f"runuser --login tester --command {shlex.quote(script)}", status)

    def vnpu(self, *arguments, status=0):
        """The user's installation, under sudo."""
        return self.user(shlex.join(["sudo", VNPU, *map(str, arguments)]), status)

    def json(self, *arguments):
        return json.loads(self.vnpu(*arguments, "--json"))

    def guest(self, vm, script):
        return self.vnpu("guest-exec", vm, "--", "sh", "-ec", script)
