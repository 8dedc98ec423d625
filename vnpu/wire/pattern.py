"""A message that comes again with only its tensors' values changed, so that nothing is encoded or parsed anew."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from vnpu.wire import messages, tensors
from vnpu.wire.documents import Document
from vnpu.wire.heap import LARGE
from vnpu.wire.ring import Queue
from vnpu.wire.tensors import Tensor

_PLAIN = set(tensors.STANDARD.values())
_KEYS = {"op", "id", "inputs", "outputs", "keep", "parts"}


def is_plain_call(request: Document) -> bool:
    """It neither keeps a tensor nor frees one."""
    return request["op"] == "run" and not request.get("keep") and request.keys() <= _KEYS


class Pattern:
    """For use between the messages of a Sender or Receiver on the same queue."""

    def __init__(self, queue: Queue, document: Document, rows: list[Document], staging: memoryview) -> None:
        self._queue, self._heading, self.names = queue, messages.heading_of(document), [row["name"] for row in rows]
        ends = list(itertools.accumulate(document["parts"], initial=len(self._heading)))
        places = [tensors.lying_in(staging, row, [row["at"]])[0] if "at" in row else None for row in rows]
        self._size, self.tensor_bytes = ends[-1], sum(document["parts"])
        self._tensors = [
            (tuple(row["shape"]), tensors.HOLDERS[row["dtype"]], place, slice(*part))
            for row, place, part in zip(rows, places, itertools.pairwise(ends), strict=True)
        ]

    @classmethod
    def of(
        cls, queue: Queue, document: Document, side: str, staging: memoryview | None = None, bound: int = LARGE
    ) -> Pattern | None:
        """From a message that has been checked. None unless each tensor is plain, and staged or under the `bound`.

        Only `put` suits a higher bound, since `take` copies twice.
        """
        for row, size in zip(document[side], document["parts"], strict=True):
            is_near = staging is not None if "at" in row else size < bound
            if not is_near or "handle" in row or row.get("dtype") not in _PLAIN or type(row["shape"]) is int:
                return None
        return cls(queue, document, document[side], staging or memoryview(b""))

    def put(self, values: Iterable[Any]) -> bool:
        """There must be a value for each name. False if one does not match, or the ring lacks room."""
        parts: list[bytes | memoryview] = [self._heading]
        for value, (shape, dtype, place, _) in zip(values, self._tensors):  # noqa: B905  A keyword is slow.
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                return False
            if place is not None:
                place[...] = value
            else:
                parts.append(value.tobytes() if value.nbytes < LARGE else value.ravel().view(np.uint8).data)
        if self._size < LARGE:
            return self._queue.write_whole(b"".join(parts))
        if has_room := self._size <= self._queue.room():
            for part in parts:
                self._queue.write(memoryview(part))
        return has_room

    def take(self) -> list[Tensor] | None:
        """None unless the next message is one of these, and has arrived whole."""
        if (data := self._queue.take_if(self._heading, self._size)) is None:
            return None
        found = []
        for shape, dtype, place, part in self._tensors:
            found.append(np.ndarray(shape, dtype, data[part]) if place is None else place)
        return found
