"""VMs with a small disk and nothing to boot, and marks that stand for what a guest has written."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from lxml import etree

from tests.support.machine import sandboxed_host

_numbers = itertools.count()


def run(*command, check=True):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def virsh(*arguments, check=True):
    return run("virsh", *arguments, check=check)


def new_image(path, pattern=None):
    run("qemu-img", "create", "-f", "qcow2", path, "16M")
    if pattern:
        mark(path, pattern)
    return path


def mark(disk, pattern, block=0):
    run("qemu-io", "-c", f"write -P {pattern} {block * 64}k 64k", disk)


def has_mark(disk, pattern, block=0):
    return run("qemu-io", "-r", "-U", "-c", f"read -P {pattern} {block * 64}k 64k", disk, check=False).returncode == 0


def definition(name):
    return etree.fromstring(virsh("dumpxml", "--inactive", name).stdout)


def disk_of(name, target="vda"):
    return Path(definition(name).xpath(f"devices/disk[target/@dev='{target}']/source/@file")[0])


def exists(name):
    return virsh("domstate", name, check=False).returncode == 0


def define(name, disk):
    """A domain of the user's own."""
    source = f"<driver name='qemu' type='qcow2'/><source file='{disk}'/><target dev='vda'/>"
    body = f"<name>{name}</name><memory>65536</memory><os><type>hvm</type></os>"
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(f"<domain type='qemu'>{body}<devices><disk type='file'>{source}</disk></devices></domain>")
        file.flush()
        virsh("define", file.name)


@contextlib.contextmanager
def host_with_image():
    """Its `vm` is a name for a VM. All domains whose names begin so, and files that they added, go at the end."""
    with sandboxed_host() as host:
        host.vm = f"vnpu-test-{os.getpid()}-{next(_numbers)}x"
        host.folder.chmod(0o755)
        new_image(host.folder / "base.qcow2", 0x11)
        try:
            yield host
        finally:
            for name in virsh("list", "--all", "--name").stdout.split():
                if name.startswith(host.vm):
                    virsh("destroy", name, check=False)
                    virsh("undefine", name, "--nvram", "--managed-save", "--snapshots-metadata")
            host.delete_everything()
            for folder in host.layout.vm_files.glob(f"vnpu-{host.layout.id}*"):
                shutil.rmtree(folder)


def spec_of(host, file="spec.yaml", origin=None, **vm):
    wanted = {"name": host.vm, "image": "base.qcow2", "memory": "128MiB", "start": False} | vm
    return host.spec({"vms": [wanted]} | ({"name": origin} if origin else {}), file)
