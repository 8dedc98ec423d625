"""A made-up host's packages, for the real apt to plan on. It only ever simulates."""

import os
import subprocess

from tests.support.machine import CHECKOUT

# The relations are those of Docker's and Proxmox's own debian/control files.
DOCKER = {
    "containerd.io": {"Provides": "containerd, runc", "Conflicts": "containerd, runc"},
    "docker-ce": {"Depends": "containerd.io"},
}
PROXMOX = {
    "pve-qemu-kvm": {
        "Provides": "qemu-system-arm, qemu-system-x86, qemu-utils",
        "Conflicts": "kvm, qemu, qemu-kvm, qemu-system-arm, qemu-system-common, qemu-system-x86, qemu-utils",
    },
    "proxmox-ve": {"Depends": "pve-qemu-kvm"},
}


def stanzas(packages, **common):
    rows = [{"Package": name, "Version": "1", "Architecture": "all"} | common | own for name, own in packages.items()]
    return "".join("".join(f"{key}: {value}\n" for key, value in row.items()) + "\n" for row in rows)


class PackageDatabase:
    def __init__(self, folder, installed, offered=None):
        """Without `offered`, it has this machine's own sources."""
        (folder / "lists/partial").mkdir(parents=True)
        about = {"Status": "install ok installed", "Maintainer": "none", "Description": "none"}
        (folder / "status").write_text(stanzas(installed, **about))
        settings = {"Dir::State": folder, "Dir::State::status": folder / "status", "Dir::Cache": folder}
        settings |= {"APT::Get::Simulate": "true"}
        if offered is not None:
            (folder / "Packages").write_text(stanzas(offered, Filename="none.deb", Size=1))
            (folder / "list").write_text(f"deb [trusted=yes] file:{folder} ./\n")
            settings |= {"Dir::Etc::SourceList": folder / "list", "Dir::Etc::SourceParts": folder / "lists/partial"}
        (folder / "apt.conf").write_text("".join(f'{key} "{value}";\n' for key, value in settings.items()))
        self.environment = os.environ | {"APT_CONFIG": str(folder / "apt.conf"), "DPKG_ADMINDIR": str(folder)}

    def set_up(self, stand_ins=""):
        return run_set_up(stand_ins, self.environment)


def run_set_up(stand_ins, environment=None):
    """Never through sudo, which would drop the made-up database."""
    script = f'set -euo pipefail; . scripts/lib.sh; as_root() {{ "$@"; }}; {stand_ins}\ninstall_packages'
    return subprocess.run(["bash", "-c", script], cwd=CHECKOUT, env=environment, capture_output=True, text=True)


def planned(done, verb):
    """The packages that apt would `Inst` or `Remv`."""
    return {line.split()[1] for line in done.stdout.splitlines() if line.startswith(f"{verb} ")}
