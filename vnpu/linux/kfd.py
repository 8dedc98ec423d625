"""The compute partitions of an AMD GPU. Only KFD's topology says which GPU a partition's render node belongs to."""

from pathlib import Path
from typing import NamedTuple

from vnpu.linux import sysfs


class Partition(NamedTuple):
    nodes: tuple[str, ...]  # Under /dev.
    dies: int  # XCCs.


def partitions(function: Path) -> list[Partition]:
    """In their order. `function` is a folder in bus/pci/devices."""
    root, (domain, bus, slot) = function.parents[3], (int(part, 16) for part in function.name[:-2].split(":"))
    folder, found = root / "class/kfd/kfd/topology/nodes", {}
    for node in sysfs.numbered(folder, ""):
        rows = (line.split() for line in sysfs.text(folder / f"{node}/properties").splitlines())
        facts = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        # A partition's number stands where the function's would.
        place, number = divmod(facts.get("location_id", 0), 8)
        if facts.get("drm_render_minor") and (facts.get("domain", 0), place) == (domain, bus << 5 | slot):
            render = f"renderD{facts['drm_render_minor']}"
            cards = [f"card{card}" for card in sysfs.numbered(root / f"class/drm/{render}/device/drm", "card")]
            found[number] = Partition(tuple(f"dri/{name}" for name in (*cards, render)), facts.get("num_xcc", 1))
    return [found[number] for number in sorted(found)]
