"""What a task prints, in numbered files of which only the latest are kept."""

import contextlib
import io
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

FILE_BYTES = 1 << 20
FILES_KEPT = 2
_PAUSE = 0.1


def _path(folder: Path, number: int) -> Path:
    return folder / f"output.{number}"


def _numbers(folder: Path) -> list[int]:
    return sorted(int(path.suffix[1:]) for path in folder.glob("output.*"))


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._written = folder, 0

    def write(self, data: bytes) -> None:
        while data:
            number, used = divmod(self._written, FILE_BYTES)
            part, data = data[: FILE_BYTES - used], data[FILE_BYTES - used :]
            self._written += len(part)
            with contextlib.suppress(OSError):  # A full disk costs the output, and not the task.
                if not used:
                    _path(self._folder, number - FILES_KEPT).unlink(missing_ok=True)
                with _path(self._folder, number).open("ab") as file:
                    file.write(part)


def read(folder: Path, may_grow: Callable[[], bool], tail: int | None = None) -> Iterator[bytes]:
    """What is kept, or its last `tail` lines, and then what is added for as long as it `may_grow`."""
    place = 0, 0
    while True:
        is_last_look = not may_grow()
        data, place = _after(folder, *place)
        if tail is not None:
            data, tail = b"".join(deque(io.BytesIO(data), tail)), None
        yield data
        if is_last_look:
            return
        time.sleep(_PAUSE)


def _after(folder: Path, first: int, offset: int) -> tuple[bytes, tuple[int, int]]:
    """Also the file and the offset at which that ends."""
    data, place = b"", (first, offset)
    for number in (number for number in _numbers(folder) if number >= first):
        with contextlib.suppress(FileNotFoundError), _path(folder, number).open("rb") as file:
            file.seek(offset if number == first else 0)
            data += file.read()
            place = number, file.tell()
    return data, place
