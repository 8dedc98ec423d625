"""The KVM host's image: Debian 13 as a server's installer leaves it, with vnpu not yet installed. It is built once."""

import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from vnpu.linux.machine import find_layout
from vnpu.tools import images, private_qemu

ROOT = Path(__file__).parents[2]
FILES = Path(__file__).with_name("image")
SUITE, PYTHON = "trixie", "3.13"
SYSTEM = (
    "systemd-sysv,libpam-systemd,dbus,dbus-user-session,polkitd,udev,kmod,mount,login,sudo,procps,apparmor,apt,"
    "tiny-initramfs,linux-image-amd64,qemu-guest-agent,openssh-server,iproute2"
)
# Unpacking these under emulation would take half an hour. The small rest is left for set-up to install.
OF_VNPU = (
    "qemu-system-x86,qemu-utils,libvirt-daemon-system,libvirt-daemon-driver-qemu,libvirt-clients,libvirt-dev,podman,"
    "crun,netavark,iptables,uidmap,e2fsprogs,mmdebstrap,python3-venv,python3-dev,gcc,libc6-dev,pkg-config"
)


def image():
    cache = find_layout().cache
    guest, qemu = images.ensure(cache, print).image.parent, private_qemu.ensure(cache, print).parent

    def build(work, _):
        print("Building the KVM host's image (once only)", flush=True)
        files = shutil.copytree(FILES, work / "files")
        _download_python_packages(files / "wheels")
        copies = [f"copy-in {shlex.quote(str(folder))} /var/cache/vnpu" for folder in (guest, qemu)]
        hooks = ['mkdir "$1/opt/lab" "$1/var/cache/vnpu"', f"sync-in {shlex.quote(str(files))} /opt/lab", *copies]
        hooks.append(f'chroot "$1" env -i PATH=/usr/sbin:/usr/bin sh /opt/lab/finish.sh {shlex.quote(str(cache))}')
        options = [
            "--variant=essential",
            f"--include={SYSTEM},{OF_VNPU}",
            *(f"--customize-hook={hook}" for hook in hooks),
        ]
        images.unpack(work / "tree", options, SUITE, images.mirror())
        shutil.rmtree(files)
        images.make_disk(work / "tree", work, "16G")

    texts = [file.read_text() for file in (*sorted(FILES.iterdir()), ROOT / "tests/pins/dev.txt")]
    return images.cached(cache, "kvm-host", [SYSTEM, OF_VNPU, guest.name, qemu.name, *texts], build)


def _download_python_packages(folder):
    """The host has no network, so pip finds them here."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "-c", ROOT / "tests/pins/dev.txt"]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 42)] + [
        "--platform=manylinux2014_x86_64"
    ]
    wheels = [item for item in needed if not item.startswith("libvirt-python")]
    options = [f"--python-version={PYTHON}", "--only-binary=:all:", *platforms, "-r", ROOT / "tests/pins/build.in"]
    subprocess.run([*download, *options, *wheels], check=True)
    subprocess.run([*download, "--no-deps", "--no-binary=:all:", "--no-build-isolation", "libvirt-python"], check=True)
