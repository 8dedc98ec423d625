"""Reading a text file however it was saved."""

import codecs
import io
from pathlib import Path

from vnpu.model.errors import BadInput
from vnpu.model.units import format_size

# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The files that came with a command from another host, by the paths that they have there.
carried: dict[Path, bytes] = {}
carried_from: dict[str, Path] = {}  # Those paths, by the arguments that named them.


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with io.BytesIO(carried[path]) if path in carried else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise BadInput(f"{path} is over {format_size(limit)}, the limit for such a file. Split it.")
    return data


def read(path: Path, limit: int) -> str:
    data = read_bytes(path, limit)
    # Without a mark, UTF-16 shows by the zero half of its first, ASCII, character.
    unmarked = "utf-16-be" if data[:1] == b"\0" else "utf-16-le" if data[1:2] == b"\0" else "utf-8-sig"
    try:
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), unmarked))
    except UnicodeError as error:
        raise BadInput(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
