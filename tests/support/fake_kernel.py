"""A kernel's answers to sysfs writes, for faults and cards that the lab cannot show."""

import errno
import os
import shutil
import threading
from pathlib import Path

from tests.support.fake_nvml import VGPU_TYPES
from tests.support.sysfs_tree import Tree


class FakeKernel(Tree):
    def __init__(self, root):
        super().__init__(root)
        self.write("bus/pci/drivers/vfio-pci")
        self.behave_well()

    def behave_well(self):
        """Tests change these to bring about faults."""
        self.writes, self.defaults, self.mdev_parents, self.instincts, self.vf_rules = [], {}, {}, {}, {}
        self.vf_delay, self.vf_limit, self.failures, self.fatal_resets, self.on_vf = 0, None, {}, set(), None
        self.on_bind = {}

    def folder(self, address):
        return (self.root / "bus/pci/devices" / address).resolve()

    def add(self, address, driver="host", node=0, vfs=0, **facts):
        sriov = {
            "sriov_totalvfs": vfs,
            "sriov_numvfs": 0,
            "sriov_offset": 8,
            "sriov_stride": 1,
            "sriov_vf_device": "aa",
        }
        files = {"group": len(self.defaults), "driver_override": "(null)", "reset": ""} | (sriov if vfs else {})
        self.device(address, node, **files | facts)
        self.defaults[address] = driver
        self.bind(address, driver)

    def bind(self, address, driver):
        (self.folder(address) / "driver").unlink(missing_ok=True)
        if driver:
            self.link(self.folder(address).relative_to(self.root) / "driver", f"bus/pci/drivers/{driver}")

    def driver(self, address):
        link = self.folder(address) / "driver"
        return link.resolve().name if link.exists() else None

    def state(self):
        """Every link, and every file's text."""
        paths = [path for path in self.root.rglob("*") if path.is_symlink() or path.is_file()]
        return {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in paths}

    def reboot(self):
        for mdev in list((self.root / "bus/mdev/devices").glob("*")):
            self._remove(mdev.resolve(), "")
        for address in [address for address in self.defaults if not (self.folder(address) / "physfn").exists()]:
            if (self.folder(address) / "sriov_numvfs").exists():
                self.make_vfs(self.folder(address), 0)
            self._driver_override(self.folder(address), "")
            self.bind(address, self.defaults[address])
        for gpu in self.instincts.values():
            gpu.partition("SPX")
        self.writes.clear()

    def accept(self, path, value):
        path = Path(path)
        self.writes.append((path.name, str(value)))
        if path.name in self.failures:
            raise OSError(self.failures[path.name], os.strerror(self.failures[path.name]), str(path))
        getattr(self, f"_{path.name}")(path.parent.resolve(), str(value))

    def make_vfs(self, folder, count):
        for link in folder.glob("virtfn*"):
            vf = link.resolve()
            del self.defaults[vf.name]
            for made in (
                link,
                self.root / "bus/pci/devices" / vf.name,
                (vf / "iommu_group").resolve() / "devices" / vf.name,
            ):
                made.unlink()
            shutil.rmtree(vf)
        (folder / "sriov_numvfs").write_text(f"{count}\n")

        def appear():
            for number in range(count)[: self.vf_limit]:
                address = f"{folder.name[:8]}{1 + number // 8:02x}.{number % 8}"
                self.add(address, None, ids="19e5:00aa", group=int(address[5:7], 16) * 100 + number)
                self.link(self.folder(address).relative_to(self.root) / "physfn", folder.relative_to(self.root))
                if self.on_vf:
                    self.on_vf(address)
                self.link(
                    folder.relative_to(self.root) / f"virtfn{number}", self.folder(address).relative_to(self.root)
                )

        threading.Timer(self.vf_delay, appear).start() if self.vf_delay else appear()

    def offer_mdevs(self, address, types, totals):
        """Each type has a description, what it uses of `totals`, and perhaps a name."""
        self.mdev_parents[self.folder(address)] = types, totals
        self._count(self.folder(address))

    def _count(self, parent):
        types, totals = self.mdev_parents[parent]
        made = [path.parents[1].name for path in parent.glob("mdev_supported_types/*/devices/*")]
        left = {key: total - sum(types[name][1].get(key, 0) for name in made) for key, total in totals.items()}
        for name, (description, uses, *label) in types.items():
            room = min(left[key] // count for key, count in uses.items() if count)
            self.write(parent / "mdev_supported_types" / name, description=description, available_instances=room)
            self.write(parent / "mdev_supported_types" / name, name=label[0] if label else name)

    def _create(self, kind, uuid):
        if (kind / "available_instances").read_text() == "0\n":
            raise OSError(errno.EUSERS, "Too many users")
        mdev = kind.parents[1].relative_to(self.root) / uuid
        self.link(mdev / "mdev_type", kind.relative_to(self.root))
        for place in ("bus/mdev/devices", kind.relative_to(self.root) / "devices"):
            self.link(Path(place, uuid), mdev)
        self._count(kind.parents[1])

    def _remove(self, mdev, _):
        ((mdev / "mdev_type").resolve() / "devices" / mdev.name).unlink()
        (self.root / "bus/mdev/devices" / mdev.name).unlink()
        shutil.rmtree(mdev)
        self._count(mdev.parent)

    def _sriov_numvfs(self, folder, value):
        if int(value) and int((folder / "sriov_numvfs").read_text()):
            raise OSError(errno.EBUSY, "Device or resource busy")
        if not self.vf_rules.get(folder, lambda _: True)(int(value)):
            raise OSError(errno.EINVAL, "Invalid argument")
        self.make_vfs(folder, int(value))

    def _current_compute_partition(self, folder, mode):
        self.instincts[folder.name].partition(mode)

    def _driver_override(self, folder, value):
        (folder / "driver_override").write_text(f"{value or '(null)'}\n")

    def _unbind(self, _, address):
        self.bind(address, None)

    def _bind(self, driver, address):
        self.bind(address, driver.name)
        self.on_bind.get(address, lambda: None)()

    def _drivers_probe(self, _, address):
        override = (self.folder(address) / "driver_override").read_text().strip()
        self.bind(address, self.defaults[address] if override == "(null)" else override)

    def _reset(self, folder, _):
        if folder.name in self.fatal_resets:
            (folder / "config").write_bytes(b"\xff" * 64)

    def _current_vgpu_type(self, folder, value):
        """Once a GPU has a vGPU, its VFs list only types of that size, and none once it is full or they have one."""
        (folder / "current_vgpu_type").write_text(f"{value}\n")
        self.list_vgpu_types((folder.parent / "physfn").resolve())

    def list_vgpu_types(self, gpu):
        made = {vf: int((vf / "current_vgpu_type").read_text()) for vf in gpu.glob("virtfn*/nvidia")}
        sizes = [VGPU_TYPES[kind][1] for kind in made.values() if kind]
        fitting = {kind: name for kind, (name, size) in VGPU_TYPES.items() if {*sizes} <= {size} and sum(sizes) < 80}
        for vf, own in made.items():
            rows = [f"{kind:<6}: NVIDIA {name}" for kind, name in fitting.items() if not own]
            self.write(vf, creatable_vgpu_types="\n".join(["ID    : vGPU Name", *rows]))
