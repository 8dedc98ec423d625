"""A throwaway root for roles to change: an overlay of this machine's, with no network and none of its processes."""

import contextlib
import shlex
import shutil
import subprocess
import sys
import sysconfig

from tests.support import ansible_wheel
from tests.support.machine import CHECKOUT

# Like the real one, it reads /etc/default/grub and then grub.d. The real one would probe this machine's disks.
UPDATE_GRUB = """#!/bin/sh
for file in /etc/default/grub /etc/default/grub.d/*.cfg; do . "$file"; done
echo "$GRUB_CMDLINE_LINUX" > /boot/options
"""
# It enables units for real, but only notes which were started.
_SYSTEMCTL = """#!/bin/sh
case $1 in
    show) echo LoadState=loaded
        grep -qx "start $2" /var/log/units && echo ActiveState=active || echo ActiveState=inactive ;;
    enable | is-enabled) exec /usr/bin/systemctl --root=/ "$@" ;;
    *) echo "$@" >> /var/log/units ;;
esac
"""
# What installing files takes. Nothing in there may mount, load, reboot or reach a device of this machine.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID", "SYS_CHROOT", "KILL")
OFFLINE = {"vnpu_host_pip_arguments": ["--no-index", "--no-compile"]}
PACKAGE = "vnpu-test-package"
_CONTROL = f"Package: {PACKAGE}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: Holds no file\n"
_APT_CONFIG = 'Dir::Etc::SourceList "/srv/repository/list";\nDir::Etc::SourceParts "/srv/repository/none";\n'


class ThrowawayRoot:
    def __init__(self, folder, ansible, shared):
        """Ansible's folder and `shared` are the real ones, and can be written."""
        self.folder, self.changes, self.shared, self._ansible = folder, folder / "upper", shared, ansible
        # There is no index to get vnpu's libraries from, so its new environment borrows those of the tests.
        self.environment = {"PYTHONPATH": sysconfig.get_path("purelib")}
        for name in ("upper", "work", "root"):
            (folder / name).mkdir(parents=True)
        self.boot_with("quiet")
        layers = f"lowerdir=/,upperdir={self.changes},workdir={folder}/work"
        mount = shlex.join(["mount", "-t", "overlay", "-o", layers, "overlay", f"{folder}/root"])
        self.inside = [
            *("unshare", "--mount", "--propagation=private", "sh", "-c", f'{mount} && exec "$@"', "sh"),
            *("bwrap", "--die-with-parent", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
            *("--cap-drop", "ALL", *(word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}"))),
            *("--bind", folder / "root", "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run"),
            *("--tmpfs", "/tmp", "--ro-bind", "/sys", "/sys", "--ro-bind", folder / "cmdline", "/proc/cmdline"),
            *(word for path in (CHECKOUT, sys.prefix) for word in ("--ro-bind", path, path)),
            *(word for path in (ansible.folder, shared) for word in ("--bind", path, path)),
        ]
        self.write("/etc/default/grub", 'GRUB_CMDLINE_LINUX="quiet"\n')
        self.write("/usr/sbin/update-grub", UPDATE_GRUB).chmod(0o755)
        self._offer_package()
        # What this machine has of vnpu must not pass for the role's work.
        self.shell("rm -rf /opt/vnpu* /usr/local/bin/vnpu /etc/vnpu /etc/default/grub.d /etc/systemd/system/vnpu-*")
        self.shell("rm -rf /var/lib/vnpu")

    def apply(self, role, variables, *flags, tasks="main", status=0):
        include = {"ansible.builtin.include_role": {"name": f"vnpu.vnpu.{role}", "tasks_from": tasks}}
        facts = [{"ansible.builtin.setup": {"gather_subset": "!all"}}] * (tasks != "main")  # Only main gathers its own.
        play = {"vars": variables, "environment": self.environment, "tasks": [*facts, include]}
        return self._ansible.play(play, *flags, inside=self.inside, status=status)

    def source(self):
        """A copy of vnpu's source, which pip can build here."""
        folder = self.shared / "source"
        shutil.copytree(CHECKOUT / "vnpu", folder / "vnpu", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ansible_wheel.__file__, folder)
        (folder / "pyproject.toml").write_text(ansible_wheel.PROJECT)
        return folder

    def wheel_of(self, source):
        return str(self.shared / ansible_wheel.build_wheel(self.shared, source=source))

    def play_systemd(self):
        self.inside += ["--dir", "/run/systemd/system"]
        self.write("/usr/local/bin/systemctl", _SYSTEMCTL).chmod(0o755)
        self.write("/var/log/units", "")
        self.environment["PATH"] = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

    def boot_with(self, options):
        (self.folder / "cmdline").write_text(f"{options}\n")

    def write(self, path, text):
        file = self.changes / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def shell(self, script):
        done = subprocess.run([*self.inside, "--chdir", "/", "sh", "-ec", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def files(self):
        """Each file that differs from this machine's, with when it was written. Caches do not count."""
        paths = [path for path in self.changes.rglob("*") if path.is_symlink() or path.is_file()]
        return {path: path.lstat().st_mtime_ns for path in paths if "__pycache__" not in path.parts}

    def _offer_package(self):
        """apt gets one source, a folder with one package."""
        self.write("/srv/package/DEBIAN/control", _CONTROL)
        self.write("/srv/repository/list", "deb [trusted=yes] file:/srv/repository ./\n")
        self.write("/etc/apt/apt.conf.d/99test", _APT_CONFIG)
        self.shell(
            "chmod -R go+rX /srv/package; cd /srv/repository; mkdir none; dpkg-deb --build /srv/package one.deb\n"
            "{ cat /srv/package/DEBIAN/control; echo Filename: ./one.deb; echo Size: $(stat -c %s one.deb)\n"
            "echo SHA256: $(sha256sum one.deb | cut -d' ' -f1); } > Packages"
        )


@contextlib.contextmanager
def throwaway_root(ansible, folder):
    (folder / "shared").mkdir()
    try:
        yield ThrowawayRoot(folder / "throwaway", ansible, folder / "shared")
    finally:
        shutil.rmtree(folder / "throwaway")


def reboot_notice(outcomes):
    return next((outcome["msg"] for outcome in outcomes if outcome["task"] == "Say that a reboot is needed"), None)
