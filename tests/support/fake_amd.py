"""AMD Instinct GPUs in a fake kernel, laid out as in KFD's topology of an MI300X."""

import errno
import shutil

DIES, PARTS, MEMORY = 8, {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8}, 192 << 30
_NODES = "devices/virtual/kfd/kfd/topology/nodes"


class Instinct:
    """Its other partitions' render nodes always exist, and hang from platform devices."""

    def __init__(self, kernel, dev, address, number=0, mode="SPX"):
        self.kernel, self.address, self.first, self.is_computing = kernel, address, DIES * number, False
        files = {"available_compute_partition": ", ".join(PARTS), "mem_info_vram_total": MEMORY, "unique_id": "5e71a1"}
        kernel.add(address, "amdgpu", vfs=1, ids="1002:74a1", mem_info_vram_used=1 << 28, gpu_busy_percent=7, **files)
        function = kernel.folder(address).relative_to(kernel.root)
        kernel.write(function / "hwmon/hwmon3", temp2_input=43000, power1_input=139000000, power1_cap=750000000)
        kernel.write(function / "xgmi_hive_info", xgmi_hive_id=7777777777)
        kernel.write(f"{_NODES}/0", properties="simd_count 0\nlocation_id 0\ndrm_render_minor 0")
        if not number:
            kernel.link("class/kfd/kfd", "devices/virtual/kfd/kfd")
        (dev / "dri").mkdir(exist_ok=True)
        (dev / "kfd").touch()
        for minor in range(self.first, self.first + DIES):
            parent = function if minor == self.first else f"devices/platform/amdgpu_xcp_{minor}"
            for name, own in ((f"card{minor}", minor), (f"renderD{128 + minor}", 128 + minor)):
                kernel.write(f"{parent}/drm/{name}", dev=f"226:{own}", uevent=f"DEVNAME=dri/{name}")
                kernel.link(f"{parent}/drm/{name}/device", parent)
                kernel.link(f"class/drm/{name}", f"{parent}/drm/{name}")
                (dev / "dri" / name).touch()
        kernel.instincts[address] = self
        self.partition(mode)

    def partition(self, mode):
        if self.is_computing:
            raise OSError(errno.EBUSY, "Device or resource busy")
        self.kernel.write(self.kernel.folder(self.address), current_compute_partition=mode)
        for part in range(DIES):
            node = f"{_NODES}/{1 + self.first + part}"
            shutil.rmtree(self.kernel.root / node, ignore_errors=True)
            if part < PARTS[mode]:
                facts = {"location_id": int(self.address[5:7], 16) << 8 | part, "domain": 0, "unique_id": 6189473}
                facts |= {"drm_render_minor": 128 + self.first + part, "num_xcc": DIES // PARTS[mode]}
                self.kernel.write(node, properties="\n".join(f"{key} {value}" for key, value in facts.items()))
