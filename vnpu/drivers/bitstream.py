"""Reading an accelerator function for an FPGA's region, in the .gbs format of OPAE's packager."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import NamedTuple

from vnpu.types.errors import BadInput

_MAGIC, _LENGTH_BYTES, _MOST_BYTES = b"XeonFPGA\xb7GBSv001", 4, 1 << 30


class Bitstream(NamedTuple):
    path: Path
    digest: str
    interface: str
    afu: str
    sets_clock: bool
    bits: bytes

    @classmethod
    def read(cls, path: Path) -> "Bitstream":
        try:
            if not path.is_file() or path.stat().st_size > _MOST_BYTES:
                raise BadInput(f"The bitstream {path} is missing, or is no file of up to 1 GiB. Check its path.")
            data = path.read_bytes()
        except OSError as error:
            raise BadInput(f"Cannot read the bitstream {path}: {error.strerror}. Check its path.") from error
        start = len(_MAGIC) + _LENGTH_BYTES
        end = start + int.from_bytes(data[len(_MAGIC) : start], "little")
        try:
            if not data.startswith(_MAGIC) or end >= len(data):
                raise ValueError
            image = json.loads(data[start:end])["afu-image"]
            ids = image["interface-uuid"], image["accelerator-clusters"][0]["accelerator-type-uuid"]
            interface, afu = (uuid.UUID(text).hex for text in ids)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BadInput(
                f"{path} is not a whole .gbs bitstream. Make one with OPAE's `packager create-gbs`."
            ) from None
        sets_clock = bool(image.get("clock-frequency-high") or image.get("clock-frequency-low"))
        return cls(path, hashlib.sha256(data).hexdigest(), interface, afu, sets_clock, data[end:])
