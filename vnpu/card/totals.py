"""What each slice of a card has done so far, with all that was ever cut from it. No total goes down."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from vnpu.card.meter import COUNTERS, Counts
from vnpu.card.slice_server import SliceServer
from vnpu.types.records import LEASE_SEPARATOR
from vnpu.types.units import WHOLE
from vnpu.wire.documents import Document


class _Life(NamedTuple):
    id: str
    began: float
    of_departed: Counts


class Totals:
    def __init__(self, slices: Mapping[str, SliceServer]) -> None:
        """Parents come first in `slices`."""
        self._slices = slices
        self._lives: dict[str | None, _Life] = {}  # None is the card.
        self.begin(None)

    def begin(self, name: str | None) -> None:
        self._lives[name] = _Life(os.urandom(8).hex(), time.monotonic(), Counter())

    def retire(self, server: SliceServer) -> None:
        """After its children."""
        own = self._lives.pop(server.node.name).of_departed + server.counts()
        self._lives[server.node.parent].of_departed.update(own)

    def part_of_card(self, name: str | None) -> float:
        node = name and self._slices[name].node
        return node.share / WHOLE * self.part_of_card(node.parent) if node else 1.0

    def report(self, root: str | None) -> Document:
        """Of the whole card, or of what the guest that holds `root` may see, by that guest's names."""
        prefix = root + LEASE_SEPARATOR if root else ""
        names = [name for name in self._slices if name.startswith(prefix)]
        sums = {name: Counter(self._lives[name].of_departed) for name in (root, *names)}
        for name in filter(None, reversed(sums)):
            sums[name].update(self._slices[name].counts())
            if (parent := self._slices[name].node.parent) in sums:
                sums[parent].update(sums[name])
        slices = {name.removeprefix(prefix): self._row(name, sums[name], root) for name in names}
        return {"card": self._row(root, sums[root], root), "slices": slices}

    def _row(self, name: str | None, counts: Counts, root: str | None) -> Document:
        life = self._lives[name]
        row: Document = {"id": life.id, "age": time.monotonic() - life.began, "part": self.part_of_card(name)}
        row |= {key: counts[key] for key in (*COUNTERS, "busy_microseconds")}
        row["latencies"] = sorted((end, count) for end, count in counts.items() if isinstance(end, int))
        if name is None:
            return row
        server = self._slices[name]
        parent = server.node.parent if name != root and server.node.parent != root else None
        row |= {key: value for key, value in server.usage().items() if key not in ("worker_pid", "busy_seconds")}
        row |= {"parent": parent and parent.removeprefix(f"{root}{LEASE_SEPARATOR}" if root else "")}
        return row | {"memory": server.node.memory, "active_seconds": None if server.divided else server.active_seconds}
