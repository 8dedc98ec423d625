"""A model's bytes, kept within reach so that they can be sent again after a worker restarts."""

from __future__ import annotations

import os
import re
from pathlib import Path

from vnpu.types.errors import BadInput
from vnpu.wire.documents import Document

# How protobuf writes the entry that names a tensor's external file: the key, then the value's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x00-\x7f])")


class _OpenFile:
    """Held open, so that the file may be deleted or replaced while the session lives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("rb", buffering=0)
        self._stamp = self._current_stamp()

    def read(self) -> bytes:
        if self._current_stamp() != self._stamp:
            raise BadInput(f"{self._path} has changed since it was loaded. Make a new InferenceSession.")
        # A descriptor of its own, since forked processes share the position of the first.
        return Path(f"/proc/self/fd/{self._file.fileno()}").read_bytes()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class ModelSource:
    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str], optimization: int | None) -> None:
        self._optimization = optimization
        self._model: bytes | _OpenFile
        self._external: dict[str, _OpenFile] = {}
        if isinstance(path_or_bytes, (bytes, bytearray, memoryview)):
            self._model = bytes(path_or_bytes)
            return
        path = Path(path_or_bytes)
        try:
            self._model = _OpenFile(path)
            for name in _external_names(self._model.read()):
                # As in ONNX Runtime, a model may name only files within its own folder.
                inside = not os.path.isabs(name) and ".." not in Path(name).parts
                if inside and os.path.isfile(path.parent / name):
                    self._external[name] = _OpenFile(path.parent / name)
        except OSError as error:
            raise BadInput(f"Cannot read the model {error.filename}: {error.strerror}.").caused_by(
                "NoSuchFile"
            ) from error

    @property
    def request(self) -> Document:
        return {"op": "load", "external": list(self._external), "optimization": self._optimization}

    def read(self) -> list[memoryview]:
        """The model, then each of its external files."""
        model = self._model if isinstance(self._model, bytes) else self._model.read()
        return [memoryview(model), *(memoryview(file.read()) for file in self._external.values())]


def _external_names(model: bytes) -> set[str]:
    names = set()
    for match in _LOCATION.finditer(model):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        names.add(model[match.end() : match.end() + length].decode(errors="replace"))
    return names
