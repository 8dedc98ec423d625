"""What servers are made from. The ledger stores these, so a field may be added only with a default."""

from dataclasses import field
from typing import ClassVar

from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen


@frozen
class Flavor:
    kind: ClassVar[str] = "flavor"
    name: str
    vcpus: int
    memory: int
    disk: int = 0  # 0 is the image's own size.
    properties: dict[str, str] = field(default_factory=dict)  # As they were given, even those without effect here.
    description: str | None = None


@frozen
class DiskImage:
    kind: ClassVar[str] = "image"
    name: str
    path: str  # Of vnpu's own copy, as are the next two.
    size: int  # Of the disk that it holds.
    kernel: str | None = None
    initrd: str | None = None
    cmdline: str = ""
    firmware: str | None = None


@frozen
class Keypair:
    kind: ClassVar[str] = "keypair"
    name: str
    public_key: str
    fingerprint: str


def parse_title(value: object) -> str:
    """These names never become paths, so they may be whatever they were in OpenStack."""
    if not isinstance(value, str) or not 0 < len(value) < 256 or not value.isprintable() or value != value.strip():
        raise BadInput(f"{value!r} is not a valid name. Use up to 255 printable characters, with no space at an end.")
    return value
