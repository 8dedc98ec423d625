"""Huawei's npu-smi: running it, and reading what it prints."""

import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from vnpu.drivers.vendor_output import Gauges, unknown_layout
from vnpu.linux import tools
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.units import MIB, parse_address

MODES = {"container": "0", "vm": "1"}
_TIMEOUT = 120


class Chip(NamedTuple):
    npu: int  # With `chip`, what npu-smi's -i and -c take.
    chip: int
    device: int | None  # Its logic id, which changes as other cards leave the driver.
    address: str
    name: str
    health: str
    gauges: Gauges | None = None


class Usage(NamedTuple):
    total: dict[str, int]  # Its free figures leave out what the chip keeps for itself, and so mislead.
    vnpus: dict[int, str]  # Each one's template, by id.
    busy: frozenset[int]  # A container is using these. The others may well have an owner.


def run(*arguments: object) -> str:
    done = tools.run("npu-smi", *map(str, arguments), timeout=_TIMEOUT, check=False)
    return done.stdout + done.stderr


def change(*arguments: object) -> None:
    check_success(run("set", "-t", *arguments), " ".join(map(str, arguments)))


def check_success(output: str, action: str) -> None:
    """A failure is often free text on standard output, with any exit status."""
    if not re.search(r"Status\s*:\s*OK", output):
        raise VnpuError(f"`npu-smi set -t {action}` failed: {' '.join(tools.last_lines(output).split())}")


def mode() -> str:
    output = run("info", "-t", "vnpu-mode")
    match = re.search(r"vnpu-mode\s*:\s*(docker|vm)\b", output, re.IGNORECASE)
    if not match:
        raise unknown_layout("npu-smi info -t vnpu-mode", output)
    return "vm" if match[1].lower() == "vm" else "container"


def chips() -> list[Chip]:
    """Each with its device number."""
    found = parse_info(run("info"))
    numbers = parse_mapping(run("info", "-m")) if any(chip.device is None for chip in found) else {}
    return [chip._replace(device=numbers.get((chip.npu, chip.chip), chip.device)) for chip in found]


def physical_id(chip: Chip, nodes: Collection[int]) -> int:
    """The N of its /dev/davinciN, among the `nodes` that exist. npu-smi maps only from that to a chip."""
    # Logic ids close up, so the node at that place in the order is nearly always the one.
    for number in sorted(nodes, key=lambda node: sum(other < node for other in nodes) != chip.device):
        fields = dict(re.findall(r"(\w[\w ]*\w)\s*:\s*([0-9]+)", run("info", "-t", "phyid-remap", "-p", number)))
        if (fields.get("NPU ID"), fields.get("Chip ID")) == (str(chip.npu), str(chip.chip)):
            return number
    # Where npu-smi lacks that question, the two ids are the same if no card is missing.
    if chip.device is not None and set(nodes) == set(range(len(nodes))) and chip.device in nodes:
        return chip.device
    raise NotReady(
        f"`npu-smi info -t phyid-remap` does not say which /dev/davinci node the card {chip.address} has, so a "
        "tenant could get another card's. Check that its node exists, or update Huawei's driver."
    )


def usage(npu: int, chip: int) -> Usage:
    return parse_usage(run("info", "-t", "info-vnpu", "-i", npu, "-c", chip))


def parse_info(output: str) -> list[Chip]:
    lines = [[cell.split() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    found = []
    for above, line in itertools.pairwise(lines):
        address = parse_address(line[1][0]) if len(line) > 2 and line[1] else None
        if address is not None:
            if len(above) < 2 or len(above[0]) < 2 or not line[0] or not "".join([above[0][0], *line[0]]).isdecimal():
                raise unknown_layout("npu-smi info", output)
            device = int(line[0][1]) if len(line[0]) > 1 else None
            chip = Chip(int(above[0][0]), int(line[0][0]), device, address, above[0][1], " ".join(above[1]))
            found.append(chip._replace(gauges=_gauges(above[2] if len(above) > 2 else [], line[2])))
    if not found:
        raise unknown_layout("npu-smi info", output)
    return found


def _gauges(above: list[str], below: list[str]) -> Gauges:
    """Power and temperature, and under them the AI cores' load and memory. Of two memories, the last is the HBM."""
    power, temperature = map(_number_in, [*above, "", ""][:2])
    used, total = map(int, ([(0, 0), *re.findall(r"([0-9]+) ?/ ?([0-9]+)", " ".join(below))])[-1])
    load = _number_in(below[0]) if below else None
    return Gauges(load, used * MIB if total else None, total * MIB or None, temperature, power)


def parse_mapping(output: str) -> dict[tuple[int, int], int]:
    """Each chip's physical id, or where there is no such column its logic id. A card's Mcu has neither."""
    header, *rows = [re.split(r"\s{2,}|\t", line.strip()) for line in output.splitlines() if line.strip()] or [[]]
    named = [dict(zip(header, row, strict=False)) for row in rows]
    column = next((name for name in header if name.startswith("Chip Phy")), "Chip Logic ID")
    try:
        found = {(int(row["NPU ID"]), int(row["Chip ID"])): int(row[column]) for row in named if row[column] != "-"}
    except (KeyError, ValueError):
        found = {}
    if not found:
        raise unknown_layout("npu-smi info -m", output)
    return found


def parse_templates(output: str) -> dict[str, dict[str, int]]:
    """What each takes of every resource. Its second line of figures belongs to the second line of headings."""
    rows = _table_rows(output)
    start = next((place for place, row in enumerate(rows) if row[:2] == ["Name", "AICORE"]), len(rows))
    words = rows[start:]
    names = [name for row in words[:2] for name in row if name not in ("Name", "GB")]
    pairs = [[*first, *second] for first, second in zip(words[2::2], words[3::2], strict=False)]
    are_counts = all(len(pair) == len(names) + 1 and "".join(pair[1:]).isdecimal() for pair in pairs)
    if not pairs or len(words) % 2 or not are_counts:
        raise unknown_layout("npu-smi info -t template-info", output)
    return {pair[0]: dict(zip(names, map(int, pair[1:]), strict=True)) for pair in pairs}


def parse_usage(output: str) -> Usage:
    rows = _table_rows(output)
    names = next((row for row in rows if row[:1] == ["AICORE"]), [])
    figures = next((row for row in rows if all(re.fullmatch(r"([0-9]+|NA)/([0-9]+|NA)", word) for word in row)), [])
    vnpus = [row for row in rows if len(row) == 5 and row[0].isdecimal()]
    count = re.search(r"Total number of vnpu: *([0-9]+)", output)
    if not names or len(names) != len(figures) or not count or int(count[1]) != len(vnpus):
        raise unknown_layout("npu-smi info -t info-vnpu", output)
    totals = {name: figure.partition("/")[2] for name, figure in zip(names, figures, strict=True)}
    return Usage(
        {name: int(total) for name, total in totals.items() if total != "NA"},
        {int(row[0]): row[4] for row in vnpus},
        frozenset(int(row[0]) for row in vnpus if row[3] == "1"),
    )


def parse_links(output: str) -> set[tuple[int, int]]:
    rows = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines() if line.strip()]
    ids = [int(match[1]) for word in (rows or [[]])[0] if (match := re.fullmatch("NPU([0-9]+)", word))]
    matrix = {row[0]: row[1 : len(ids) + 1] for row in rows[1:]}
    if not ids or any(matrix.get(f"NPU{near}", [])[place : place + 1] != ["X"] for place, near in enumerate(ids)):
        raise unknown_layout("npu-smi info -t topo", output)
    cells = ((near, other, link) for near in ids for other, link in zip(ids, matrix[f"NPU{near}"], strict=False))
    return {(near, other) for near, other, link in cells if re.fullmatch("HCCS.*|SIO", link)}


def _number_in(cell: str) -> float | None:
    """None for NA, [N/A], [Not Supported] and the like."""
    return float(cell) if re.fullmatch(r"\s*-?[0-9]+(\.[0-9]+)?\s*", cell) else None


def _table_rows(output: str) -> list[list[str]]:
    """The words of each line of a boxed table, without its rules and bars. `1 / 2` becomes one word."""
    lines = (re.sub(r" */ *", "/", line.replace("|", " ")) for line in output.splitlines() if line.strip(" \t+-=|"))
    return [line.split() for line in lines]
