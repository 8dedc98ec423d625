"""The `vnpu` command over a fake kernel's tree, for modules, which run it in a process of its own."""

import shlex
import sys
from pathlib import Path

from tests.support.fake_kernel import FakeKernel
from tests.support.machine import CHECKOUT
from vnpu.cli.main import main
from vnpu.linux import kernel


class ResumedKernel(FakeKernel):
    """Takes over a tree that another process made."""

    def __init__(self, root):
        self.root = root
        self.behave_well()
        self.defaults = {device.name: self.driver(device.name) for device in (root / "bus/pci/devices").iterdir()}


def write_command(path):
    python = f"PYTHONPATH={shlex.quote(str(CHECKOUT))} exec {shlex.quote(sys.executable)}"
    path.write_text(f'#!/bin/sh\n{python} -m tests.support.ansible_fake_kernel "$@"\n')
    path.chmod(0o755)
    return path


if __name__ == "__main__":
    (root,) = [word.removeprefix("--sysfs-root=") for word in sys.argv if word.startswith("--sysfs-root=")]
    kernel.write = ResumedKernel(Path(root)).accept
    main()
