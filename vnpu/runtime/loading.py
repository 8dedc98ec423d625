"""Getting a model to a worker by the cheapest way that is open."""

from __future__ import annotations

import contextlib
import os
import sys

from vnpu.runtime.connection import Connection
from vnpu.runtime.model_file import ModelFile
from vnpu.runtime.model_source import ModelSource
from vnpu.runtime.weights import Detached, Extent
from vnpu.wire import documents
from vnpu.wire.documents import Document
from vnpu.wire.heap import MOST_DESCRIPTORS, UNMAPPED
from vnpu.wire.ring import RING_SIZE


def load(
    connection: Connection, source: ModelSource, same_as: str | None, **more: object
) -> tuple[Document, list[ModelFile]]:
    """Its description, and the files from which the worker may go on reading."""
    request = {**source.request, "program": f"{os.path.basename(sys.argv[0]) or 'python'}[{os.getpid()}]", **more}
    if same_as is not None:
        reply = connection.call({**request, "same_as": same_as})[0]
        if "error" not in reply:
            return reply, []
    model = source.read()
    if connection.is_near and sum(len(weight.data) for weight in model.weights.values()) > RING_SIZE:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            reply, files = _load_mapped(connection, request, model, cleanup)
            if reply.get("cause") != UNMAPPED:
                return documents.checked(reply), files
    parts = [memoryview(model.model), *(weight.data for weight in model.weights.values())]
    return documents.checked(connection.call({**request, "external": list(model.weights)}, parts)[0]), []


def _load_mapped(
    connection: Connection, request: Document, model: Detached, cleanup: contextlib.ExitStack
) -> tuple[Document, list[ModelFile]]:
    """Weights in files are named by their places there. The others are put into one more file."""
    files = list(dict.fromkeys(weight.file for weight in model.weights.values() if weight.file))[: MOST_DESCRIPTORS - 1]
    numbers = {file: number for number, file in enumerate(files)}
    rest = cleanup.enter_context(open(os.memfd_create("vnpu-weights"), "wb"))  # noqa: SIM115

    def place(weight: Extent) -> list[int]:
        # As in ONNX Runtime, only external data is used where it lies: people overwrite a model that is loaded.
        if weight.file in numbers:
            return [numbers[weight.file], weight.offset, len(weight.data), int(weight.is_external)]
        return [len(files), rest.tell(), rest.write(weight.data), 0]

    mapped = {location: place(weight) for location, weight in model.weights.items()}
    rest.flush()
    descriptors = [file.descriptor for file in files] + [rest.fileno()] * bool(rest.tell())
    request = {**request, "mapped": mapped, "descriptors": len(descriptors)}
    in_use = {weight.file for weight in model.weights.values() if weight.is_external}
    return connection.call(request, [memoryview(model.model)], descriptors)[0], [
        file for file in files if file in in_use
    ]
