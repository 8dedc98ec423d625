"""A file that a command reads whole. It is read once, since it may be a pipe, or have come from another host."""

import io
from pathlib import Path

from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.units import format_size

MAX_BYTES = 16 << 20


@frozen
class InputFile:
    path: Path
    data: bytes
    is_stream: bool = False  # Then its path will not name it again.

    @classmethod
    def read(cls, path: Path) -> "InputFile":
        try:
            with path.open("rb") as file:
                return cls(path, file.read(MAX_BYTES + 1), not path.is_file())
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}.") from error

    def content(self, limit: int) -> bytes:
        if len(self.data) > limit:
            raise BadInput(f"{self.path} is over {format_size(limit)}, the limit for such a file. Split it.")
        return self.data

    def text(self, limit: int) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self.content(limit)), "utf-8-sig").read()
        except UnicodeError as error:
            raise BadInput(f"{self.path} is not text in UTF-8. Save it as UTF-8.") from error
