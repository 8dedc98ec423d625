"""A DFL card in a fake kernel. Its files and refusals are those of drivers/fpga."""

import ctypes
import errno
import shutil
import struct

from tests.support import bitstreams


class Fpga:
    def __init__(self, kernel, dev, address, ports=2):
        kernel.add(address, "dfl-pci", vfs=1, ids="8086:09c4")
        self.kernel, self.dev, self.function = kernel, dev, kernel.folder(address)
        self.folder = self.function / "fpga_region/region0"
        self.afus, self.changes, self.rejects = [bitstreams.BLANK] * ports, [], False
        kernel.write(self.folder / "dfl-fme.0", ports_num=ports, dev="240:0", uevent="DEVNAME=dfl-fme.0")
        (dev / "dfl-fme.0").touch()
        for port in range(ports):
            region = f"dfl-fme.0/dfl-fme-region.{port}/fpga_region/region{1 + port}"
            kernel.write(self.folder / region, compat_id=bitstreams.INTERFACE)
        self.probe()
        kernel.on_bind[address] = self.probe
        kernel.vf_rules[self.function] = lambda count: count in (0, ports - len(list(self.folder.glob("dfl-port.*"))))

    def show(self, port):
        name = f"dfl-port.{port}"
        self.kernel.write(
            self.folder / name, id=port, afu_id=self.afus[port], dev=f"241:{port}", uevent=f"DEVNAME={name}"
        )
        (self.dev / name).touch()

    def probe(self):
        for port in range(len(self.afus)):
            self.show(port)

    def reboot(self):
        self.afus = [bitstreams.BLANK] * len(self.afus)
        self.probe()

    def ioctl(self, node, request, argument):
        assert node.exists()
        if request == 0xB640:
            self.changes.append(("reset", int(node.suffix[1:])))
        elif request == 0xB680:
            _, _, port, size, address = struct.unpack("=IIIIQ", argument)
            if self.rejects or not (self.folder / f"dfl-port.{port}").exists():
                raise OSError(errno.EIO, "Input/output error")
            self.afus[port] = ctypes.string_at(address, size)[:16].hex()
            self.changes.append(("load", port))
            self.show(port)
        else:
            assert request == 0x4004B681
            shutil.rmtree(self.folder / f"dfl-port.{struct.unpack('=i', argument)[0]}")
            (self.dev / f"dfl-port.{struct.unpack('=i', argument)[0]}").unlink()
