"""The lab: a VM that plays a two-node host with an IOMMU, SR-IOV, a shared IOMMU group, mdevs and an FPGA.

It has no network. Run this module for a root shell in it, or with `test` to run the tests in tests/lab/inside.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.lab import build, fpga_card
from tests.support import bitstreams
from tests.support.emulated_host import EmulatedHost
from vnpu.guest import guest_package

FOUR_VFS = "sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4,max_ioqpairs=12,msix_qsize=10"
HARDWARE = f"""
    -machine q35,kernel-irqchip=split -accel tcg,thread=multi -cpu Nehalem -smp 8,sockets=2,cores=2,threads=2 -m 4G
    -object memory-backend-ram,id=m0,size=2G -numa node,memdev=m0,cpus=0-3
    -object memory-backend-ram,id=m1,size=2G -numa node,memdev=m1,cpus=4-7
    -device intel-iommu,intremap=on,caching-mode=on,aw-bits=48
    -device VGA,addr=6,romfile=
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


class Lab(EmulatedHost):
    hardware, kernel_options = HARDWARE, "intel_iommu=on"
    image = staticmethod(build.image)

    def prepare(self):
        super().prepare()
        fpga_card.serve(self.folder / "fpga")

    def command(self, console):
        socket = {"type": "unix", "path": str(self.folder / "fpga")}
        card = {"driver": "vfio-user-pci", "socket": socket, "bus": "pcie.0", "addr": "9"}
        return [*super().command(console), "-device", json.dumps(card)]

    def install(self):
        """This checkout's vnpu, as a guest gets it, and the tests."""
        package = self.folder / "package"
        shutil.rmtree(package, ignore_errors=True)
        guest_package.write(package)
        shutil.copytree(Path(__file__).with_name("inside"), package / "tests")
        shutil.copy(bitstreams.__file__, package / "tests")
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
