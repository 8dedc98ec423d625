"""A model and its options, kept within reach so that it can be sent again after a worker restarts."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vnpu.runtime import weights
from vnpu.runtime.model_file import ModelFile
from vnpu.runtime.weights import Detached, Extent
from vnpu.types.errors import BadInput
from vnpu.wire.documents import Document


class LoadOptions(NamedTuple):
    settings: Mapping[str, Any] = {}  # Fields of the request.
    initializers: Mapping[str, bytes] = {}  # TensorProtos that replace the model's own.
    files: Mapping[str, memoryview] = {}  # External data, by its location.
    folder: Path | None = None  # Of the other external data, if not the model's.


class ModelSource:
    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str], options: LoadOptions) -> None:
        self._options = options
        self._external: dict[str, ModelFile] = {}
        self._cut: Callable[[Detached], Detached] = lambda whole: whole
        self._model: bytes | ModelFile
        if isinstance(path_or_bytes, (bytes, bytearray, memoryview)):
            self._model, self._folder, name = bytes(path_or_bytes), options.folder, None
        else:
            path = Path(path_or_bytes)
            self._folder, name = (options.folder or path.parent).absolute(), path.name
            try:
                self._model = ModelFile(path)
            except OSError as error:
                raise BadInput(f"Cannot read the model {path}: {error.strerror}.").caused_by("NoSuchFile") from error
        self.request: Document = {"op": "load", "name": name, **options.settings}

    def read(self) -> Detached:
        found = {location: Extent(data) for location, data in self._options.files.items()}

        def find(location: str) -> Extent:
            if location not in found:
                file = self._external_file(location)
                found[location] = Extent(file.view(), file, is_external=True)
            return found[location]

        model = self._model
        whole = Extent(memoryview(model)) if isinstance(model, bytes) else Extent(model.view(), model)
        return self._cut(weights.detach(whole, find, self._options.initializers))

    def stage(self, cut: Callable[[Detached], Detached]) -> ModelSource:
        part = copy.copy(self)
        part._cut = cut
        return part

    def _external_file(self, location: str) -> ModelFile:
        if location not in self._external:
            if self._folder is None:
                raise _cannot_load(f"its weights are in the file '{location}'. Give the model's path, not its bytes")
            if os.path.isabs(location) or ".." in Path(location).parts or "\0" in location:  # As in ONNX Runtime.
                raise _cannot_load(f"its external data '{location}' is outside its folder. Move that there")
            if not os.path.isfile(self._folder / location):
                raise _cannot_load(f"its external data {self._folder / location} is missing. Copy that file too")
            try:
                self._external[location] = ModelFile(self._folder / location)
            except OSError as error:
                raise _cannot_load(f"{error.filename}: {error.strerror}") from error
        return self._external[location]


def _cannot_load(reason: str) -> Exception:
    return BadInput(f"The model cannot be loaded: {reason}.").caused_by("Fail")
