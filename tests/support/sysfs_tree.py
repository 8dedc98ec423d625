"""Made-up hosts, written out as sysfs."""

import os
from pathlib import Path

from vnpu.types.units import format_cpus

GIB = 1 << 30


class Tree:
    def __init__(self, root, nodes=2, cores=4, threads=2, memory=32 * GIB, sockets=None, cpu="x86,ven0000", pages=()):
        """Siblings are numbered far apart, as on most x86 servers. `pages` has a (size, count) for each node."""
        self.root, per_socket = Path(root), nodes // (sockets or nodes)
        total = nodes * cores
        self.write("devices/system/cpu", online=f"0-{total * threads - 1}", modalias=f"cpu:type:{cpu}")
        (self.root / "bus/pci/devices").mkdir(parents=True)
        for node in range(nodes):
            own = [[node * cores + core + total * thread for thread in range(threads)] for core in range(cores)]
            cpus = format_cpus(cpu for core in own for cpu in core)
            row = [
                10 if other == node else 12 if other // per_socket == node // per_socket else 22
                for other in range(nodes)
            ]
            folder = f"devices/system/node/node{node}"
            meminfo = f"Node {node} MemTotal: {memory >> 10} kB"
            self.write(folder, cpulist=cpus, meminfo=meminfo, distance=" ".join(map(str, row)))
            for size, count in pages[node : node + 1]:
                self.write(f"{folder}/hugepages/hugepages-{size >> 10}kB", nr_hugepages=count, free_hugepages=count)
            for core in own:
                for cpu in core:
                    place = {"thread_siblings_list": format_cpus(core), "physical_package_id": node // per_socket}
                    self.write(f"devices/system/cpu/cpu{cpu}/topology", **place)
                    self.write(
                        f"devices/system/cpu/cpu{cpu}/cache/index3", level=3, size="32768K", shared_cpu_list=cpus
                    )

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.root / folder / name).write_text(f"{value}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(os.path.relpath(self.root / target, (self.root / path).parent))

    def device(self, address, node, ids="19e5:d500", kind=0x120000, group=None, behind=(), bars=(), **files):
        folder = "/".join(("devices", f"pci{address.partition(':')[0]}:{max(node, 0) * 0x40:02x}", *behind, address))
        vendor, device = ids.split(":")
        resource = "\n".join(f"{1 << 44:#018x} {(1 << 44) + size - 1:#018x} 0x000000000014220c" for size in bars)
        files |= {"class": f"{kind:#08x}", "vendor": f"0x{vendor}", "device": f"0x{device}", "resource": resource}
        self.write(folder, numa_node=node, **files)
        self.link(f"bus/pci/devices/{address}", folder)
        if group is not None:
            self.link(f"{folder}/iommu_group", f"kernel/iommu_groups/{group}")
            self.link(f"kernel/iommu_groups/{group}/devices/{address}", folder)
        return folder


def kunpeng(root):
    """Two Kunpeng 920 sockets of two nodes each, with four 310P cards on the first node of each socket."""
    tree = Tree(root, nodes=4, cores=24, threads=1, memory=64 * GIB, sockets=2, cpu="aarch64", pages=[(GIB, 16)] * 4)
    for number, bus in enumerate((0x01, 0x02, 0x03, 0x04, 0x81, 0x82, 0x83, 0x84)):
        port = f"0000:{bus & 0x80:02x}:{number % 4 * 4:02x}.0"
        tree.device(f"0000:{bus:02x}:00.0", 2 * (bus >> 7), group=number, behind=[port], bars=[16 * GIB, 1 << 27])
    tree.device("0000:05:00.0", 0, "19e5:1711", 0x030000, group=20)
    return tree


def gpu_server(root):
    """Two AMD nodes of eight cores. Each has two GPUs with audio behind a switch, and node 1 a two-port NIC."""
    tree = Tree(root, cores=8, memory=128 * GIB, cpu="x86,ven0002", pages=[(2 << 20, 1024), (GIB, 32)])
    for group, bus in enumerate((0x03, 0x04, 0x83, 0x84)):
        high = bus & 0x80
        behind = [f"0000:{high:02x}:01.0", f"0000:{high + 1:02x}:00.0", f"0000:{high + 2:02x}:{bus & 7:02x}.0"]
        place = {"group": group, "behind": behind}
        tree.device(
            f"0000:{bus:02x}:00.0", bus >> 7, "10de:2230", 0x030000, bars=[64 * GIB, 1 << 25], boot_vga=0, **place
        )
        tree.device(f"0000:{bus:02x}:00.1", bus >> 7, "10de:1aef", 0x040300, **place)
    for function in (0, 1):
        tree.device(f"0000:90:00.{function}", 1, "15b3:101d", 0x020000, group=10 + function, sriov_totalvfs=8)
    tree.device("0000:07:00.0", 0, "1a03:2000", 0x030000, group=20, boot_vga=1)
    return tree
