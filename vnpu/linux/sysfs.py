"""Reading a machine's topology from sysfs, under any root. Any file may be missing."""

import os
import re
from pathlib import Path

from vnpu.types.errors import BadInput
from vnpu.types.topology import Cache, Node, PagePool, PciFunction, Topology, identity_of, pcie_path, settle_node
from vnpu.types.units import parse_address, parse_cpus

LIVE = Path("/sys")
_MEMORY_64 = 0x100000  # IORESOURCE_MEM_64
_AMD = re.compile(r"(ven|vendor:)000[29]")  # The kernel's numbers for AMD and Hygon.


def text(path: Path | str) -> str:
    """Empty if it cannot be read. A large host has thousands of these, hence the bare system calls."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16).decode(errors="replace").strip("\0\n ")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def number(path: Path | str) -> int | None:
    try:
        return int(text(path), 0)
    except ValueError:
        return None


def link_name(path: Path | str) -> str | None:
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def numbered(folder: Path | str, prefix: str, suffix: str = "") -> list[int]:
    """The numbers in names such as cpu12."""
    pattern = re.compile(f"{prefix}([0-9]+){suffix}")
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))


def online_cpus(root: Path) -> tuple[int, ...]:
    folder = root / "devices/system/cpu"
    if listed := text(folder / "online"):
        return parse_cpus(listed)
    cpus = tuple(cpu for cpu in numbered(folder, "cpu") if text(folder / f"cpu{cpu}/online") != "0")
    if not cpus:
        raise BadInput(f"{root} shows no CPUs. The sysfs root is the folder that holds devices/ and bus/.")
    return cpus


def identity_at(folder: Path) -> str | None:
    if not folder.exists():
        return None
    return identity_of(number(folder / "vendor"), number(folder / "device"), _path_to(str(folder)))


def has_failed(folder: Path) -> bool:
    """Nothing answers for a dead function. Its class is read, since a healthy VF's ids are all ones too."""
    try:
        with (folder / "config").open("rb", buffering=0) as config:
            return config.read(12)[8:] == b"\xff" * 4
    except OSError:
        return False


def read_topology(root: Path) -> Topology:
    online = frozenset(online_cpus(root))
    cores, sockets, caches = _processors(f"{root}/devices/system/cpu", online)
    found = _nodes(f"{root}/devices/system/node", online)
    has_numa = any(node.cpus for node in found)
    nodes = found if has_numa else (_only_node(root, online),)
    modalias = text(root / "devices/system/cpu/modalias")
    functions = _functions(root / "bus/pci/devices", nodes)
    mdevs = {link.name: link.resolve().parent.name for link in (root / "bus/mdev/devices").glob("*")}
    is_amd = bool(_AMD.search(modalias))
    return Topology(_arch(root, modalias), cores, nodes, sockets, caches, functions, is_amd, has_numa, mdevs)


def _arch(root: Path, modalias: str) -> str:
    # Only arm64 has 32 MiB pages, which tells its captures apart where they lack a modalias.
    if "aarch64" in modalias or (root / "kernel/mm/hugepages/hugepages-32768kB").exists():
        return "aarch64"
    return "x86_64" if "x86" in modalias else os.uname().machine


def _cpu_set(as_list: str, as_mask: str) -> frozenset[int]:
    if listed := text(as_list):
        return frozenset(parse_cpus(listed))
    mask = int(text(as_mask).replace(",", "") or "0", 16)
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _processors(
    folder: str, online: frozenset[int]
) -> tuple[tuple[tuple[int, ...], ...], dict[int, tuple[int, ...]], tuple[Cache, ...]]:
    cores, caches = [], []
    sockets: dict[int, set[int]] = {}
    left, cached = set(online), set[tuple[int, int]]()
    for cpu in sorted(online):
        if cpu not in left:
            continue
        own = f"{folder}/cpu{cpu}"
        core = _cpu_set(f"{own}/topology/thread_siblings_list", f"{own}/topology/thread_siblings") & left | {cpu}
        left -= core
        cores.append(tuple(sorted(core)))
        sockets.setdefault(max(number(f"{own}/topology/physical_package_id") or 0, 0), set()).update(core)
        for index in numbered(f"{own}/cache", "index"):
            cache = None if (index, cpu) in cached else _shared_cache(f"{own}/cache/index{index}", online, core)
            if cache is not None:
                cached.update((index, sharer) for sharer in cache.cpus)
                caches.append(cache)
    return tuple(cores), {socket: tuple(sorted(sockets[socket])) for socket in sorted(sockets)}, tuple(caches)


def _shared_cache(folder: str, online: frozenset[int], core: frozenset[int]) -> Cache | None:
    cpus = _cpu_set(f"{folder}/shared_cpu_list", f"{folder}/shared_cpu_map") & online
    if cpus <= core or (level := number(f"{folder}/level")) is None or text(f"{folder}/type") == "Instruction":
        return None
    size = re.fullmatch(r"([0-9]+)K", text(f"{folder}/size"))
    return Cache(level, int(size[1]) << 10 if size else None, tuple(sorted(cpus)))


def _nodes(folder: str, online: frozenset[int]) -> tuple[Node, ...]:
    ids, nodes = numbered(folder, "node"), []
    for node in ids:
        own = f"{folder}/node{node}"
        total = re.search(r"MemTotal: *([0-9]+) kB", text(f"{own}/meminfo"))
        row = [int(word) for word in text(f"{own}/distance").split() if word.isdecimal()]
        # The row has an entry for each online node. One of another length can only be read by position.
        distances = dict(zip(ids, row, strict=True)) if len(row) == len(ids) else dict(enumerate(row))
        cpus = tuple(sorted(_cpu_set(f"{own}/cpulist", f"{own}/cpumap") & online))
        distances = {other: distance for other, distance in distances.items() if other in ids}
        nodes.append(
            Node(node, cpus, int(total[1]) << 10 if total else None, distances, _page_pools(f"{own}/hugepages"))
        )
    return tuple(nodes)


def _only_node(root: Path, online: frozenset[int]) -> Node:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if root == LIVE else None
    return Node(0, tuple(sorted(online)), memory, huge_pages=_page_pools(f"{root}/kernel/mm/hugepages"))


def _page_pools(folder: str) -> tuple[PagePool, ...]:
    folders = {size << 10: f"{folder}/hugepages-{size}kB" for size in numbered(folder, "hugepages-", "kB")}
    return tuple(
        PagePool(size, number(f"{own}/nr_hugepages") or 0, number(f"{own}/free_hugepages"))
        for size, own in folders.items()
    )


def _functions(folder: Path, nodes: tuple[Node, ...]) -> dict[str, PciFunction]:
    names = os.listdir(folder) if folder.is_dir() else []
    addresses = sorted((name for name in names if parse_address(name) == name), key=lambda name: (len(name), name))
    return {address: _function(f"{folder}/{address}", nodes) for address in addresses}


def _function(folder: str, nodes: tuple[Node, ...]) -> PciFunction:
    stated, group = number(f"{folder}/numa_node"), link_name(f"{folder}/iommu_group")
    boot_vga = text(f"{folder}/boot_vga")
    near = _cpu_set(f"{folder}/local_cpulist", f"{folder}/local_cpus") if stated != -1 else frozenset()
    max_vfs, resources = number(f"{folder}/sriov_totalvfs") or 0, text(f"{folder}/resource").splitlines()
    return PciFunction(
        address=os.path.basename(folder),
        class_code=number(f"{folder}/class"),
        vendor=number(f"{folder}/vendor"),
        device=number(f"{folder}/device"),
        driver=link_name(f"{folder}/driver"),
        numa_node=settle_node(stated, near, nodes),
        iommu_group=int(group) if group and group.isdecimal() else None,
        path=_path_to(folder),
        bars64=_bars64(resources[:6]),
        boot_vga=boot_vga == "1" if boot_vga else None,
        parent=link_name(f"{folder}/physfn"),
        max_vfs=max_vfs,
        vf_device=int(text(f"{folder}/sriov_vf_device") or "0", 16) or None if max_vfs else None,
        # After the ROM come the windows that hold a BAR of every VF.
        vf_bars64=tuple(size // max_vfs for size in _bars64(resources[7:13])) if max_vfs else (),
        has_mdev=os.path.isdir(f"{folder}/mdev_supported_types"),
    )


def _path_to(folder: str) -> tuple[str, ...]:
    return pcie_path(os.readlink(folder)) if os.path.islink(folder) else ()


def _bars64(rows: list[str]) -> tuple[int, ...]:
    bars = [[int(word, 16) for word in row.split()] for row in rows if re.fullmatch(r"(0x[0-9a-f]+ ?){3}", row)]
    return tuple(end - start + 1 for start, end, flags in bars if flags & _MEMORY_64 and end > start)
