"""Writing a domain's size, pins, NUMA cells, huge pages and PCI window."""

import math

from vnpu.libvirt.domxml import facts, xml
from vnpu.libvirt.domxml.editor import Editor
from vnpu.libvirt.domxml.pci_bus import PciBus
from vnpu.libvirt.domxml.xml import QEMU, integer
from vnpu.types.domain import DomainConfig, Facts
from vnpu.types.placement import Placement
from vnpu.types.units import MIB, WHOLE, ceil_div, format_cpus, round_up

_PERIOD = 100_000  # Microseconds: the kernel's default.
_SHORTEST_QUOTA = 1000
_OTHER_DEVICES = 1 << 30  # Room in the 64-bit window for virtio devices and vNPUs.
_ARM_WINDOW = 512 << 30
_DEFAULT_ADDRESS_BITS = 40


def tune(editor: Editor, config: DomainConfig, ours: bool) -> None:
    """In a domain that is `ours`, a setting that the config leaves out goes back to its default."""
    before = facts.of(editor.root)
    if config.description is not None:
        editor.put(editor.root, "description", config.description)
    _memory(editor, config, before, ours)
    _vcpus(editor, config, before)
    if ours:
        _iothreads(editor, config.iothreads)
    if config.placement is not None:
        _pins(editor, config.placement)
        _guest_topology(editor, config, config.placement, before, ours)
        _huge_pages(editor, config.placement, ours)
        _memory_binding(editor, config.placement, config.binds_memory, ours or before.is_auto)
    for vcpu, cpus in config.pins.items():
        editor.put(editor.section("cputune"), "vcpupin", vcpu=vcpu, cpuset=format_cpus(cpus))
    _quota(editor, config.cpu_share, ours)
    _window(editor, config.bars64)


def window_for(bars64: tuple[int, ...]) -> int:
    """Each BAR is aligned to its own size, so the largest first leave no gaps."""
    return 1 << (sum(bars64) + _OTHER_DEVICES - 1).bit_length()


def _memory(editor: Editor, config: DomainConfig, before: Facts, ours: bool) -> None:
    resized = config.memory not in (None, before.memory)
    if resized and config.memory:
        editor.put(editor.root, "memory", config.memory >> 10, unit="KiB")
    current = config.current_memory or (config.memory if resized or ours else None)
    if current and current != facts.of(editor.root).current_memory:
        editor.put(editor.root, "currentMemory", current >> 10, unit="KiB")


def _vcpus(editor: Editor, config: DomainConfig, before: Facts) -> None:
    maximum, enabled = config.max_vcpus or before.max_vcpus, config.enabled or before.enabled
    if (maximum, enabled) == (before.max_vcpus, before.enabled):
        return
    editor.put(editor.root, "vcpu", maximum)
    editor.set(editor.section("vcpu"), "current", len(enabled) if len(enabled) < maximum else None)
    editor.remove(*(f"cputune/vcpupin[@vcpu='{vcpu}']" for vcpu in before.pins if vcpu >= maximum))
    if len(enabled) < maximum or editor.root.find("vcpus") is not None:
        # Only a vCPU that is listed as hot-pluggable can be taken from a running guest.
        editor.remove("vcpus")
        for vcpu in range(maximum):
            state = {"enabled": "yes" if vcpu in enabled else "no", "hotpluggable": "yes" if vcpu else "no"}
            editor.add(editor.section("vcpus"), "vcpu", id=vcpu, **state)
    if before.topology not in (None, maximum):
        _shape(editor, 1, maximum, math.gcd(maximum, before.threads or 1))


def _iothreads(editor: Editor, count: int) -> None:
    first = editor.root.findall("devices/disk/driver")[:1]
    if any(driver not in first for driver in editor.root.findall("devices/*/driver[@iothread]")):
        return  # The user has given them other work.
    if count:
        editor.put(editor.root, "iothreads", count)
    else:
        editor.remove("iothreads", "iothreadids")
    for driver in first:
        editor.set(driver, "iothread", 1 if count else None)


def _pins(editor: Editor, placement: Placement) -> None:
    now = facts.of(editor.root)
    together = len(placement.cells) == 1 and not any(placement.pins)
    vcpu = editor.root.find("vcpu")
    vcpu = editor.add(editor.root, "vcpu", 1) if vcpu is None else vcpu
    editor.set(vcpu, "placement", "static")
    editor.set(vcpu, "cpuset", format_cpus(placement.cells[0].pool) if together else None)
    threads = [integer(pin, "iothread") for pin in editor.root.findall("cputune/iothreadpin")]
    pinned = () if together else range(len(placement.pins))
    editor.remove(*(f"cputune/vcpupin[@vcpu='{old}']" for old in now.pins if old not in pinned))
    editor.remove(*(f"cputune/iothreadpin[@iothread='{thread}']" for thread in threads if thread not in now.iothreads))
    tuning, emulator = editor.section("cputune"), format_cpus(placement.emulator)
    for number in pinned:
        editor.put(tuning, "vcpupin", vcpu=number, cpuset=format_cpus(placement.cpus_of(number)))
    editor.put(tuning, "emulatorpin", cpuset=emulator)
    for thread in now.iothreads:
        editor.put(tuning, "iothreadpin", iothread=thread, cpuset=emulator)


def _guest_topology(editor: Editor, config: DomainConfig, placement: Placement, before: Facts, ours: bool) -> None:
    cells, count, threads = placement.cells, len(placement.pins), placement.threads
    if ours or (before.topology is None and (threads > 1 or len(cells) > 1)):
        # No socket may straddle two cells. Where the cells are uneven, each core is a socket.
        size = count // len(cells)
        even = all(cell.vcpus == tuple(range(n * size, (n + 1) * size)) for n, cell in enumerate(cells))
        _shape(editor, config.cpu_sockets or (len(cells) if even else count // threads), count, threads)
    if config.topoext and before.takes_features and not before.has_topoext:
        editor.add(editor.section("cpu"), "feature", policy="require", name="topoext")
    if ours and len(before.cells) != len(cells):
        editor.remove("cpu/numa")
    if (len(cells) > 1 and (ours or not before.has_cells)) or (ours and editor.root.find("cpu/numa") is not None):
        for number, cell in enumerate(cells):
            size_of = {"memory": cell.memory >> 10, "unit": "KiB"}
            editor.put(editor.section("cpu/numa"), "cell", id=number, cpus=format_cpus(cell.vcpus), **size_of)
            _distances(editor, number, config.distances)


def _distances(editor: Editor, number: int, table: tuple[tuple[int, ...], ...]) -> None:
    editor.remove(f"cpu/numa/cell[@id='{number}']/distances")
    cell = editor.root.findall("cpu/numa/cell")[number]
    if len(table) > 1:
        distances = editor.add(cell, "distances")
        for other, value in enumerate(table[number]):
            editor.add(distances, "sibling", id=other, value=value)


def _shape(editor: Editor, sockets: int, count: int, threads: int) -> None:
    editor.put(editor.section("cpu"), "topology", sockets=sockets, cores=count // sockets // threads, threads=threads)
    topology = editor.section("cpu/topology")
    for level in ("dies", "clusters"):
        if topology.get(level):
            editor.set(topology, level, 1)


def _huge_pages(editor: Editor, placement: Placement, ours: bool) -> None:
    wanted, found = ({cell.page_size for cell in cells} for cells in (placement.cells, facts.of(editor.root).cells))
    if (wanted == found and not (ours and len(wanted) > 1)) or not (ours or placement.nodes):
        return
    editor.remove("memoryBacking/hugepages")
    for size in sorted(filter(None, wanted)):
        cells = format_cpus(n for n, cell in enumerate(placement.cells) if cell.page_size == size)
        where = {"nodeset": cells} if len(wanted) > 1 else {}
        editor.add(editor.section("memoryBacking/hugepages"), "page", size=size >> 10, unit="KiB", **where)


def _memory_binding(editor: Editor, placement: Placement, can_bind: bool, clear: bool) -> None:
    binds = can_bind and bool(placement.nodes)
    if not binds:
        editor.remove(*(["numatune"] if clear else []))
        return
    tuning = editor.section("numatune")
    editor.put(tuning, "memory", mode="strict", nodeset=format_cpus(placement.nodes))
    editor.set(editor.section("numatune/memory"), "placement", None)
    cells = placement.nodes if len(placement.nodes) > 1 else ()
    stale = [element.get("cellid") for element in tuning.findall("memnode") if integer(element, "cellid") >= len(cells)]
    editor.remove(*(f"numatune/memnode[@cellid='{cell}']" for cell in stale))
    for cell, node in enumerate(cells):
        editor.put(tuning, "memnode", cellid=cell, mode="strict", nodeset=node)


def _quota(editor: Editor, share: int | None, ours: bool) -> None:
    if share is not None and share < WHOLE:
        period = max(_PERIOD, ceil_div(_SHORTEST_QUOTA * WHOLE, share))
        editor.put(editor.section("cputune"), "period", period)
        editor.put(editor.section("cputune"), "quota", period * share // WHOLE)
    elif ours or share is not None:
        editor.remove("cputune/period", "cputune/quota")


def _window(editor: Editor, bars64: tuple[int, ...]) -> None:
    """Make room for large BARs. Whatever is large enough already is kept."""
    now, window = facts.of(editor.root), window_for(bars64)
    if window <= (_ARM_WINDOW if now.arch == "aarch64" else facts.DEFAULT_WINDOW):
        return
    controller = PciBus(editor).root_controller()
    if (xml.size(controller.find("pcihole64")) or 0) < window:
        editor.put(controller, "pcihole64", window >> 10, unit="KiB")
    if now.window is not None and now.window < window:
        # libvirt's own <sysinfo type='fwcfg'> refuses names under opt/ovmf/.
        value, stated = f"name={facts.OVMF_WINDOW},string={window // MIB}", facts.window_argument(editor.root)
        if stated is not None:
            editor.set(stated, "value", value)
        else:
            for argument in ("-fw_cfg", value):
                editor.add(editor.section(f"{QEMU}commandline"), f"{QEMU}arg", value=argument)
    if now.arch != "aarch64":
        # The firmware puts the window above the memory, aligned to its own size.
        window = max(window, now.window or 0)
        _address_bits(editor, (round_up(now.memory + (4 << 30), window) + window - 1).bit_length())


def _address_bits(editor: Editor, bits: int) -> None:
    cpu = editor.section("cpu")
    stated = cpu.find("maxphysaddr")
    if stated is None and cpu.get("mode") == "host-passthrough":
        editor.add(cpu, "maxphysaddr", mode="passthrough")
    elif stated is None:
        editor.add(cpu, "maxphysaddr", mode="emulate", bits=max(bits, _DEFAULT_ADDRESS_BITS))
    else:
        for attribute in ("bits", "limit"):
            if integer(stated, attribute, bits) < bits:
                editor.set(stated, attribute, bits)
