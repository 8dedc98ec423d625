"""Protobuf's wire format, by which models are read and written where they lie.

A workload has no `onnx` package, and importing it would cost every worker 30 MiB and a copy of each weight.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _NESTED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Malformed(ValueError):
    """The bytes are not protobuf."""


class Field(NamedTuple):
    number: int
    whole: memoryview  # With its tag.
    content: memoryview  # For an integer, its encoding.
    end: int  # Within the message.

    @property
    def text(self) -> str:
        return str(self.content, errors="surrogateescape")

    @property
    def integers(self) -> list[int]:
        """One, or several that are packed."""
        found, at = [], 0
        while at < len(self.content):
            value, at = _read_varint(self.content, at)
            found.append(value)
        return found


def fields(message: memoryview) -> Iterator[Field]:
    end = 0
    while end < len(message):
        start = end
        tag, body = _read_varint(message, start)
        if tag & 7 == _VARINT:
            end = _read_varint(message, body)[1]
        elif tag & 7 == _NESTED:
            length, body = _read_varint(message, body)
            end = body + length
        else:
            end = body + _FIXED_SIZES.get(tag & 7, len(message) + 1)
        if end > len(message) or not tag >> 3:
            raise Malformed
        yield Field(tag >> 3, message[start:end], message[body:end], end)


def having(message: memoryview, number: int) -> list[Field]:
    return [field for field in fields(message) if field.number == number]


def text_of(message: memoryview, number: int) -> str:
    return next((field.text for field in reversed(having(message, number))), "")


def integer(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def nested(number: int, *content: bytes | memoryview) -> bytes:
    return b"".join((_varint(number << 3 | _NESTED), _varint(sum(map(len, content))), *content))


def text(number: int, value: str) -> bytes:
    return nested(number, value.encode(errors="surrogateescape"))


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise Malformed
