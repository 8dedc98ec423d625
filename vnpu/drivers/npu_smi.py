"""Huawei's npu-smi: running it, and reading what it prints."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, NewType

from vnpu.drivers.vendor_output import Gauges, question, unreadable
from vnpu.linux import tools
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.units import MIB, parse_address

MODES = {"container": "0", "vm": "1"}
_TIMEOUT = 120


# A chip has four numbers, which are often equal and sometimes not.
NpuId = NewType("NpuId", int)  # Of its card: what -i takes.
ChipId = NewType("ChipId", int)  # Within its card: what -c takes.
PhysicalId = NewType("PhysicalId", int)  # The N of /dev/davinciN, and its name in the table of links.
LogicId = NewType("LogicId", int)  # Its place among the chips that the driver has now.


class Chip(NamedTuple):
    npu: NpuId
    chip: ChipId
    address: str
    name: str
    health: str
    gauges: Gauges
    logic_id: LogicId | None = None  # A listing shows one of these two at most.
    physical_id: PhysicalId | None = None
    place: int = 0  # Behind its PCI function. A Duo has two chips there, where each die of an A3 has its own.


class Usage(NamedTuple):
    total: dict[str, int]  # The free figures are not kept: an idle chip shows less memory free than it can give.
    vnpus: dict[int, str]  # Each one's template, by id.
    busy: frozenset[int]  # A container is using these. The others may well have an owner.


@question
def is_installed() -> bool:
    return tools.find("npu-smi") is not None


@question
def info(*arguments: object) -> str:
    """Without the list of processes and containers' ids, which are tenants' business."""
    return re.sub(r"\b[0-9a-f]{12}\b", "0" * 12, re.split(r".*\| Process id", _run("info", *arguments))[0])


def _run(*arguments: object) -> str:
    done = tools.run("npu-smi", *map(str, arguments), timeout=_TIMEOUT, check=False)
    return done.stdout + done.stderr


def change(*arguments: object) -> None:
    check_success(_run("set", "-t", *arguments), " ".join(map(str, arguments)))


def check_success(output: str, action: str) -> None:
    """A failure is often free text on standard output, with any exit status."""
    if not re.search(r"Status\s*:\s*OK", output):
        raise VnpuError(f"`npu-smi set -t {action}` failed: {' '.join(tools.last_lines(output).split())}")


def mode() -> str:
    output = info("-t", "vnpu-mode")
    match = re.search(r"vnpu-mode\s*:\s*(docker|vm)\b", output, re.IGNORECASE)
    if not match and "cannot be executed on a VM" not in output:  # A guest can cut only for containers.
        raise unreadable("npu-smi info -t vnpu-mode", output)
    return "vm" if match and match[1].lower() == "vm" else "container"


def chips() -> list[Chip]:
    return parse_info(info())


def physical_id(chip: Chip, nodes: Sequence[PhysicalId]) -> PhysicalId:
    """Among the /dev/davinci `nodes` that exist, in order. npu-smi maps only from a physical id to a chip."""
    if chip.physical_id is not None:
        return chip.physical_id
    # Logic ids close up, so the node at that place is nearly always the one. A training chip's is its card's number.
    likely = [PhysicalId(chip.npu)] if chip.logic_id is None else nodes[chip.logic_id : chip.logic_id + 1]
    for node in sorted(nodes, key=lambda node: node not in likely):
        fields = dict(re.findall(r"(\w[\w ]*\w)\s*:\s*([0-9]+)", info("-t", "phyid-remap", "-p", node)))
        if (fields.get("NPU ID"), fields.get("Chip ID")) == (str(chip.npu), str(chip.chip)):
            return node
    # Where npu-smi lacks that question, the two ids are the same if no card is missing.
    logic_id = parse_mapping(info("-m")).get((chip.npu, chip.chip))
    if logic_id is not None and list(nodes) == list(range(len(nodes))) and logic_id < len(nodes):
        return nodes[logic_id]
    raise NotReady(
        f"`npu-smi info -t phyid-remap` does not say which /dev/davinci node the card {chip.address} has, so a "
        "tenant could get another card's. Check that its node exists, or update Huawei's driver."
    )


def usage(chip: Chip) -> Usage:
    output = info("-t", "info-vnpu", "-i", chip.npu, "-c", chip.chip)
    if "SMP mode" in output:
        raise NotReady(f"{unreadable('npu-smi', output)} Set the NPUs' work mode to AMP in the server's BMC.")
    return parse_usage(output)


def parse_info(output: str) -> list[Chip]:
    """Each chip has two lines. npu-smi leaves one out for a chip that does not answer, and that chip is passed over."""
    lines = [[cell.split() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    found = []
    for above, below in itertools.pairwise(line for line in lines if len(line) > 2):
        # A 950 has its number and its name in a column each.
        (npu, *name), ids = [*itertools.chain(*above[:-2]), ""], [*itertools.chain(*below[:-2])]
        address, health = parse_address("".join(below[-2])), " ".join(above[-2])
        if address and name[0] and "".join([npu, *ids]).isdecimal() and health and not parse_address(health):
            gauges = _gauges(above[-1], below[-1])
            chip = Chip(NpuId(int(npu)), ChipId(int(ids[0]) if ids else 0), address, name[0], health, gauges)
            if not ids:  # A 950's node has its card's number.
                chip = chip._replace(physical_id=PhysicalId(chip.npu))
            elif ids[1:] and "Phy-ID" in output:
                chip = chip._replace(physical_id=PhysicalId(int(ids[1])))
            elif ids[1:]:
                chip = chip._replace(logic_id=LogicId(int(ids[1])))
            found.append(chip)
    if not found:
        raise unreadable("npu-smi info", output)
    apart = {chip.npu for chip in found for other in found if other.npu == chip.npu and other.address != chip.address}
    return [chip if chip.npu in apart else chip._replace(place=chip.chip) for chip in found]


def _gauges(above: list[str], below: list[str]) -> Gauges:
    """Power and temperature, and under them the AI cores' load and memory. Of two memories, the last is the HBM."""
    power, temperature = map(_number_in, [*above, "", ""][:2])
    used, total = map(int, ([(0, 0), *re.findall(r"([0-9]+) ?/ ?([0-9]+)", " ".join(below))])[-1])
    load = _number_in(below[0]) if below else None
    return Gauges(load, used * MIB if total else None, total * MIB or None, temperature, power)


def parse_mapping(output: str) -> dict[tuple[int, int], LogicId]:
    """By NPU id and chip id. A card's Mcu has none, and nor has a 950."""
    header, *rows = [re.split(r"\s{2,}|\t", line.strip()) for line in output.splitlines() if line.strip()] or [[]]
    if not {"NPU ID", "Chip ID"} <= set(header):
        raise unreadable("npu-smi info -m", output)
    named = [dict(zip(header, row, strict=False)) for row in rows]
    chips = [row for row in named if row.get("Chip Logic ID", "").isdecimal()]
    return {(int(row["NPU ID"]), int(row["Chip ID"])): LogicId(int(row["Chip Logic ID"])) for row in chips}


def parse_templates(output: str) -> dict[str, dict[str, float]]:
    """What each takes of every resource. Its second line of figures belongs to the second line of headings."""
    rows = _table_rows(output)
    start = next((place for place, row in enumerate(rows) if row[:2] == ["Name", "AICORE"]), len(rows))
    words = rows[start:]
    names = [name for row in words[:2] for name in row if name not in ("Name", "GB")]
    pairs = [[*first, *second] for first, second in zip(words[2::2], words[3::2], strict=False)]
    are_counts = all(len(pair) == len(names) + 1 and None not in map(_number_in, pair[1:]) for pair in pairs)
    if not pairs or len(words) % 2 or not are_counts:
        raise unreadable("npu-smi info -t template-info", output)
    return {pair[0]: dict(zip(names, map(float, pair[1:]), strict=True)) for pair in pairs}


def parse_usage(output: str) -> Usage:
    rows = _table_rows(output)
    names = next((row for row in rows if row[:1] == ["AICORE"]), [])
    figures = next((row for row in rows if all(re.fullmatch(r"([0-9]+|NA)/([0-9]+|NA)", word) for word in row)), [])
    vnpus = [row for row in rows if len(row) == 5 and row[0].isdecimal()]
    count = re.search(r"Total number of vnpu: *([0-9]+)", output)
    if not names or len(names) != len(figures) or not count or int(count[1]) != len(vnpus):
        raise unreadable("npu-smi info -t info-vnpu", output)
    totals = {name: figure.partition("/")[2] for name, figure in zip(names, figures, strict=True)}
    return Usage(
        {name: int(total) for name, total in totals.items() if total != "NA"},
        {int(row[0]): row[4] for row in vnpus},
        frozenset(int(row[0]) for row in vnpus if row[3] == "1"),
    )


def parse_links(output: str) -> set[tuple[PhysicalId, PhysicalId]]:
    """Columns and rows for NICs may follow those for chips."""
    rows = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()]
    named = filter(None, (re.fullmatch("(?:NPU|Phy-ID)([0-9]+)", word) for word in (rows or [[]])[0]))
    ids = {match[0]: PhysicalId(int(match[1])) for match in named}
    matrix = {row[0]: dict(zip(ids, row[1:], strict=False)) for row in rows[1:] if row[0] in ids}
    if not ids or any(matrix.get(name, {}).get(name) != "X" for name in ids):
        raise unreadable("npu-smi info -t topo", output)
    cells = ((near, far, link) for near, row in matrix.items() for far, link in row.items())
    return {(ids[near], ids[far]) for near, far, link in cells if re.fullmatch("HCCS.*|SIO|UB", link)}


def _number_in(cell: str) -> float | None:
    """None for NA, [N/A], [Not Supported] and the like."""
    return float(cell) if re.fullmatch(r"\s*-?[0-9]+(\.[0-9]+)?\s*", cell) else None


def _table_rows(output: str) -> list[list[str]]:
    """The words of each line of a boxed table, without its rules and bars. `1 / 2` becomes one word."""
    lines = (re.sub(r" */ *", "/", line.replace("|", " ")) for line in output.splitlines() if line.strip(" \t+-=|"))
    return [line.split() for line in lines]
