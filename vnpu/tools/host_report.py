"""A host's cards as one file: what vnpu reads of sysfs, /proc and /dev, and what the vendors' software answers."""

import contextlib
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from vnpu import __version__
from vnpu.config.input_file import MAX_BYTES, InputFile
from vnpu.drivers import device_nodes, hardware, vendor_output
from vnpu.drivers.vendor_output import Tape
from vnpu.libvirt import domains
from vnpu.linux import device_use, machine, sysfs
from vnpu.manager.target import Target
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput

FORMAT = 1
_PCI, _POOLS = "bus/pci/devices/*", "hugepages/hugepages-*"
_FME = f"{_PCI}/fpga_region/region*/dfl-fme.*"
# By folder, its files and links. Only what is named here is taken, so that nothing private goes along.
_READ = {
    "devices/system/cpu": "online modalias",
    "devices/system/cpu/cpu[0-9]*": "online topology/thread_siblings* topology/physical_package_id",
    "devices/system/cpu/cpu[0-9]*/cache/index*": "level type size shared_cpu_list",
    "devices/system/node/node*": f"cpulist cpumap meminfo distance {_POOLS}/nr_hugepages {_POOLS}/free_hugepages",
    "kernel/mm": f"{_POOLS}/nr_hugepages {_POOLS}/free_hugepages",
    "bus/pci/devices": "*",
    _PCI: "class vendor device driver numa_node local_cpulist iommu_group resource boot_vga physfn virtfn* sriov_*"
    " nvidia/*_vgpu_type* *_compute_partition *_memory_partition mem_info_vram_total xgmi_hive_info/xgmi_hive_id",
    f"{_PCI}/mdev_supported_types/*": "name description device_api available_instances devices/*",
    _FME: "ports_num dfl-fme-region.*/fpga_region/region*/compat_id",
    f"{_PCI}/fpga_region/region*/dfl-port.*": "id afu_id",
    "bus/mdev/devices": "*",
    "class": "mdev_bus/* kfd/kfd kfd/kfd/topology/nodes/*/properties",
    "class/mdev_bus/*/mdev_supported_types/*": "name description device_api available_instances devices/*",
}
# Of these files, only the lines that begin so.
_LINES = {"meminfo": r"Node \d+ MemTotal", "properties": "location_id|domain|drm_render_minor|num_xcc"}
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


@dataclass
class Report:
    format: int = FORMAT
    vnpu_version: str = __version__
    files: dict[str, str] = field(default_factory=dict)  # By their paths in sysfs.
    links: dict[str, str] = field(default_factory=dict)  # Each with the path that it leads to.
    nodes: list[str] = field(default_factory=list)  # In /dev.
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)


def record(target: Target) -> object:
    domains.check_local(target.uri)
    root, report = target.layout.sysfs.resolve(), Report()
    for path in (
        path for folder, names in _READ.items() for name in names.split() for path in root.glob(f"{folder}/{name}")
    ):
        own = os.path.relpath(path.parent.resolve() / path.name, root)
        if path.is_symlink():
            report.links[own] = os.path.relpath(path.resolve(), root)
        elif path.is_file():
            lines = sysfs.text(path).splitlines()
            report.files[own] = "\n".join(line for line in lines if re.match(_LINES.get(path.name, ""), line))
    # A folder for a hive may be a link to another GPU's, and the id is a serial number.
    hives: dict[str, str] = defaultdict(lambda: str(len(hives) + 1))
    for link in root.glob(f"{_PCI}/xgmi_hive_info"):
        report.files.pop(os.path.relpath(link.resolve() / "xgmi_hive_id", root), None)
        own = os.path.relpath(link.parent.resolve() / "xgmi_hive_info/xgmi_hive_id", root)
        report.files[own] = hives[sysfs.text(link / "xgmi_hive_id")]
    report.nodes = [f"davinci{number}" for number in sysfs.numbered(device_nodes.DEV, "davinci")]
    with _taped(Tape(report.answers)), target.session(dry_run=True) as manager:
        manager.readings()
        hardware.gauges(root, manager.topology, (card.address or "" for card in manager.cards()))
    for answer in report.answers.values():
        if "error" in answer:
            answer["error"] = re.sub(rf"\b{re.escape(os.uname().nodename)}\b", "host", answer["error"])
    uuids: dict[str, str] = defaultdict(lambda: f"00000000-0000-4000-8000-{len(uuids):012}")
    return json.loads(re.sub(_UUID, lambda found: uuids[found[0]], json.dumps(to_plain(report))))


@contextlib.contextmanager
def played(file: Path, target: Target) -> Iterator[Target]:
    """Meanwhile this process sees that host's cards, and an empty ledger."""
    report, real = _read(file), (device_nodes.DEV, device_use.PROC)
    with tempfile.TemporaryDirectory(prefix="vnpu-report-") as name, _taped(Tape(report.answers, is_playing=True)):
        folder = Path(name)
        try:
            _unpack(report, folder)
        except (OSError, ValueError) as error:
            raise BadInput(f"{file} is damaged: {error}. Make it anew with `vnpu report`.") from error
        settings = Path(os.devnull) if target.settings_file == machine.default_settings_file() else target.settings_file
        device_nodes.DEV, device_use.PROC = folder / "dev", folder / "proc"
        try:
            yield Target(
                replace(target.layout, state=folder / "state", run=folder / "run", sysfs=folder / "sys"),
                None,
                settings,
                True,
            )
        finally:
            device_nodes.DEV, device_use.PROC = real


def _read(file: Path) -> Report:
    text = InputFile.read(file).text(MAX_BYTES)
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise BadInput(f"{file} has format {content['format']}, and this vnpu knows up to {FORMAT}. Upgrade vnpu.")
        return from_plain(Report, content)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise BadInput(f"{file} is not a whole report. Make one with `vnpu report FILE`.") from None


def _unpack(report: Report, folder: Path) -> None:
    """Every folder is made before any link, so that no path can lead out through one."""

    def within(top: str, path: str) -> Path:
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
            raise ValueError(f"{path!r} leads out of it")
        (folder / top / path).parent.mkdir(parents=True, exist_ok=True)
        return folder / top / path

    for path, text in report.files.items():
        within("sys", path).write_text(f"{text}\n")
    for node in report.nodes:
        within("dev", node).touch()
    links = {within("sys", path): within("sys", end) for path, end in report.links.items()}
    for end in links.values():
        end.mkdir(exist_ok=True)
    for link, end in links.items():
        link.symlink_to(os.path.relpath(end, link.parent))


@contextlib.contextmanager
def _taped(tape: Tape) -> Iterator[None]:
    vendor_output.tape = tape
    try:
        yield
    finally:
        vendor_output.tape = None
