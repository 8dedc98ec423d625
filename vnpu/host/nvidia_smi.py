"""NVIDIA's nvidia-smi: running it, and reading what it prints."""

import re
from typing import NamedTuple

from vnpu.host import tools
from vnpu.host.vendor_output import Gauges, linked_pairs, number_in, table_rows, unknown_layout
from vnpu.model.errors import VnpuError
from vnpu.model.units import MIB, parse_address

_TIMEOUT = 120
_QUERY = "--query-gpu=index,pci.bus_id,memory.total,mig.mode.current"
_GAUGES = "--query-gpu=pci.bus_id,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw"


class Gpu(NamedTuple):
    number: int
    memory: int
    mig: str  # "Enabled", "Disabled", or anything else where it has none.


class Profile(NamedTuple):
    name: str
    id: int
    most: int
    memory: int


class Instance(NamedTuple):
    profile: int
    id: int
    start: int


def run(*arguments: object, check: bool = False) -> str:
    done = tools.run("nvidia-smi", *map(str, arguments), timeout=_TIMEOUT, check=False)
    if check and done.returncode != 0:
        raise VnpuError(
            f"`nvidia-smi {' '.join(map(str, arguments))}` failed: {tools.last_lines(done.stdout + done.stderr)}"
        )
    return done.stdout + done.stderr


def gpus() -> dict[str, Gpu]:
    """By PCI address."""
    output = run(_QUERY, "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if line.strip()]
    if not rows or any(len(row) != 4 or not row[0].isdecimal() or not parse_address(row[1]) for row in rows):
        raise unknown_layout(f"nvidia-smi {_QUERY}", output)
    return {
        str(parse_address(at)): Gpu(int(n), int(size) * MIB if size.isdecimal() else 0, mig)
        for n, at, size, mig in rows
    }


def gauges() -> dict[str, Gauges]:
    """By PCI address. With MIG on, a GPU has no utilization."""
    output, found = run(_GAUGES, "--format=csv,noheader,nounits"), {}
    for address, *cells in (line.split(",") for line in output.splitlines() if line.strip()):
        if len(cells) != len(Gauges._fields) or not parse_address(address.strip()):
            raise unknown_layout(f"nvidia-smi {_GAUGES}", output)
        load, used, total, temperature, power = map(number_in, cells)
        sizes = [None if size is None else int(size) * MIB for size in (used, total)]
        found[str(parse_address(address.strip()))] = Gauges(load, sizes[0], sizes[1], temperature, power)
    return found


def instances(address: str) -> list[Instance]:
    return parse_instances(run("mig", "-i", address, "-lgi"))


def parse_profiles(output: str) -> list[Profile]:
    rows = [" ".join(row) for row in table_rows(output) if row[1:2] == ["MIG"]]
    found = [re.match(r"[0-9]+ MIG ([0-9]+g\.\S+) ([0-9]+) [0-9]+/([0-9]+) ([0-9.]+) ", row) for row in rows]
    if not found or not all(found):
        raise unknown_layout("nvidia-smi mig -lgip", output)
    return [Profile(one[1], int(one[2]), int(one[3]), int(float(one[4]) * 1024) * MIB) for one in filter(None, found)]


def parse_placements(output: str) -> dict[int, list[range]]:
    """For each profile's id, the runs of memory slices where it can sit."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    found = [
        re.fullmatch(r"GPU +[0-9]+ Profile ID +([0-9]+) Placements? *: *\{([0-9,]+)\}:([0-9]+)", line) for line in lines
    ]
    if not found or not all(found):
        raise unknown_layout("nvidia-smi mig -lgipp", output)
    return {
        int(one[1]): [range(start, start + int(one[3])) for start in map(int, one[2].split(","))]
        for one in filter(None, found)
    }


def parse_instances(output: str) -> list[Instance]:
    if "No GPU instances found" in output:
        return []
    rows = [" ".join(row) for row in table_rows(output) if row[1:2] == ["MIG"]]
    found = [re.fullmatch(r"[0-9]+ MIG \S+ ([0-9]+) ([0-9]+) ([0-9]+):[0-9]+", row) for row in rows]
    if not found or not all(found):
        raise unknown_layout("nvidia-smi mig -lgi", output)
    return [Instance(*map(int, one.groups())) for one in filter(None, found)]


def parse_devices(output: str) -> dict[int, list[tuple[str, str]]]:
    """For each GPU's number, the profile and UUID of each of its MIG devices."""
    devices: dict[int, list[tuple[str, str]]] = {}
    for line in filter(None, map(str.strip, output.splitlines())):
        if gpu := re.fullmatch(r"GPU ([0-9]+): .+ \(UUID: GPU-\S+\)", line):
            devices[int(gpu[1])] = []
        elif devices and (mig := re.fullmatch(r"MIG (\S+) +Device +[0-9]+: \(UUID: (MIG-\S+)\)", line)):
            devices[next(reversed(devices))].append((mig[1], mig[2]))
        else:
            raise unknown_layout("nvidia-smi -L", output)
    if not devices:
        raise unknown_layout("nvidia-smi -L", output)
    return devices


def parse_links(output: str) -> set[tuple[int, int]]:
    return linked_pairs("nvidia-smi topo -m", output, "GPU", "NV[0-9]+")


def parse_creatable(listing: str) -> dict[int, str]:
    """A VF's nvidia/creatable_vgpu_types: a heading, then each type's id and name."""
    heading, *lines = [line for line in listing.splitlines() if line.strip()] or ["ID"]
    found = [re.fullmatch(r"\s*([0-9]+)\s*:\s*(\S.*?)\s*", line) for line in lines]
    if not heading.lstrip().startswith("ID") or not all(found):
        raise unknown_layout("cat nvidia/creatable_vgpu_types", listing)
    return {int(one[1]): one[2] for one in filter(None, found)}
