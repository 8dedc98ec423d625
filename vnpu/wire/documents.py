"""The JSON objects that every vnpu protocol is made of."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from vnpu.types.errors import BadInput, ProtocolError, VnpuError, error_for

Document = dict[str, Any]
Handlers = Mapping[str, Callable[[Document], "Document | None"]]
MAX_DOCUMENT = 1 << 20
T = TypeVar("T")
_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def encode(document: Document) -> bytes:
    return _encoder.encode(document).encode()


def decode(data: bytes | bytearray) -> Document:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("The peer sent malformed JSON.") from error
    if not isinstance(document, dict):
        raise ProtocolError("The peer sent JSON that is not an object.")
    return document


def field(document: object, key: str, kind: type[T]) -> T:
    """A field of a document from a peer that is not trusted."""
    value = document.get(key) if isinstance(document, dict) else None
    if type(value) is not kind:
        raise ProtocolError(f"The field '{key}' is missing or is not of type {kind.__name__}.")
    return value


def optional(document: object, key: str, kind: type[T]) -> T | None:
    return None if isinstance(document, dict) and document.get(key) is None else field(document, key, kind)


def list_of(kind: type, document: Document, key: str) -> list[Any]:
    items = optional(document, key, list) or []
    if not {*map(type, items)} <= {kind}:
        raise BadInput(f"'{key}' must be a list of {'names' if kind is str else 'numbers'}.")
    return items


def failure(error: VnpuError) -> Document:
    return {"error": str(error), "status": error.exit_status, "cause": error.cause}


def checked(reply: Document) -> Document:
    if "error" in reply:
        raise error_for(reply.get("status"), reply["error"]).caused_by(reply.get("cause"))
    return reply


def answer(handlers: Handlers, request: Document) -> Document:
    """Pass a request to the handler that its `op` names, and turn a refusal into a reply."""
    try:
        op = field(request, "op", str)
        if op not in handlers:
            raise ProtocolError(f"The request '{op[:40]}' is unknown here. Update vnpu on both sides.")
        return handlers[op](request) or {}
    except VnpuError as error:
        return failure(error)
    except OSError as error:  # A full disk or table must not end a daemon that serves others.
        return failure(VnpuError(f"The daemon could not do that: {error.strerror}."))
