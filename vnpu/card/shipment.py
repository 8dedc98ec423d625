"""A model as it reaches a worker: its graph, its weights by value or in mapped files, and its options."""

import hashlib
import mmap
import os
import stat

from vnpu.types import session_settings
from vnpu.types.errors import BadInput, ProtocolError
from vnpu.wire import documents
from vnpu.wire.documents import Document, list_of, optional
from vnpu.wire.heap import UNMAPPED, bytes_at, libc, map_file

_SETTINGS = ("optimization", "attributes", "entries", "dimensions", "denotations", "disabled_optimizers")


class _MappedFile:
    """Read-only, and so not counted by RLIMIT_DATA."""

    start = 0

    def __init__(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is not a file")
        self.size = status.st_size
        self.identity = (status.st_dev, status.st_ino, self.size, status.st_ctime_ns) if status.st_nlink else None
        self.start = map_file(self.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)

    def __del__(self) -> None:
        if self.start:
            libc.munmap(self.start, self.size)


class Shipment:
    def __init__(self, request: Document, parts: list[bytearray], descriptors: list[int]) -> None:
        names = list_of(str, request, "external")
        if len(parts) != 1 + len(names):
            raise ProtocolError("A load request has one part for the model and one for each external file.")
        self.model = bytes(parts.pop(0))
        self.settings = {key: request[key] for key in _SETTINGS if request.get(key) is not None}
        _check(self.settings)
        self.weights: dict[str, memoryview] = {name: memoryview(part) for name, part in zip(names, parts, strict=True)}
        self._in_place: set[str] = set()
        self._places: dict[str, object] = {}
        try:
            self._files = [_MappedFile(descriptor) for descriptor in descriptors]
        except OSError as error:
            raise BadInput(f"The weights cannot be mapped: {error.strerror}.").caused_by(UNMAPPED) from None
        for name, place in (optional(request, "mapped", dict) or {}).items():
            self._map(name, place)
        self.size = len(self.model) + sum(map(len, self.weights.values()))

    def key(self, *more: object) -> str:
        """Equal for equal models. A file is known by its identity, so that it need not be read."""
        sizes = [len(self.model), *((name, len(data)) for name, data in self.weights.items())]
        digest = hashlib.sha256(documents.encode({"": [self.settings, sizes, self._places, more]}))
        digest.update(self.model)
        for name in (name for name in self.weights if name not in self._places):
            digest.update(self.weights[name])
        return digest.hexdigest()

    def settle(self) -> bool:
        """Whether the engine may go on using the weights where they lie. If so, those that may not are copied now."""
        if not self._in_place:
            return False
        for name, data in self.weights.items():
            if name not in self._in_place and not isinstance(data.obj, bytearray):
                self.weights[name] = memoryview(bytearray(data))
        return True

    def drop_pages(self) -> None:
        """The engine has repacked most weights, and will not read those again."""
        for file in self._files:
            libc.madvise(file.start, file.size, mmap.MADV_DONTNEED)

    def _map(self, name: str, place: object) -> None:
        if not isinstance(place, list) or [type(number) for number in place] != [int] * 4 or min(place) < 0:
            raise ProtocolError("A mapped weight's place is four numbers.")
        number, offset, size, is_in_place = place
        if number >= len(self._files) or offset + size > self._files[number].size:
            raise BadInput("A weight does not lie within its file, which may have just changed.")
        file = self._files[number]
        self.weights[name] = bytes_at(file.start + offset, size, file)
        if file.identity:
            self._places[name] = file.identity, offset, is_in_place
        if is_in_place and not offset % 4:
            self._in_place.add(name)


def _check(settings: Document) -> None:
    optional(settings, "optimization", int)
    list_of(str, settings, "disabled_optimizers")
    attributes, entries, *_ = (optional(settings, key, dict) or {} for key in _SETTINGS[1:5])
    refused = [name for name in attributes if name not in session_settings.ATTRIBUTES]
    refused += [key for key in entries if not session_settings.is_tenants(key)]
    if refused:
        raise BadInput(f"The option '{refused[0][:80]}' cannot be set on a slice. Leave it out.")
