"""Which file a disk is now, what it rests on, and which files other domains need."""

import contextlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vnpu.libvirt import domains
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.errors import BadInput, VnpuError

_QCOW2 = struct.Struct(">4sIQI")  # Its magic and version, and the place and length of its backing file's name.
_LONGEST_NAME = 1023


def info(path: Path, known_format: str | None = None) -> dict[str, Any]:
    """A guest can make a raw disk look like any format."""
    options = ["--force-share", "--output=json", *(["-f", known_format] if known_format else [])]
    try:
        return dict(json.loads(tools.run("qemu-img", "info", *options, path).stdout))
    except VnpuError as error:
        raise BadInput(f"{path} cannot be read as a disk image. {error}") from error


def backing_of(path: Path) -> Path | None:
    """From its header: every command asks this, and qemu-img takes far longer."""
    with contextlib.suppress(OSError, OverflowError, ValueError, struct.error):
        if path.is_file() or path.is_block_device():
            with path.open("rb") as file:
                magic, _, place, length = _QCOW2.unpack(file.read(_QCOW2.size))
                if magic == b"QFI\xfb" and place:
                    name = os.fsdecode(os.pread(file.fileno(), min(length, _LONGEST_NAME), place))
                    return (path.parent / name).resolve()
    return None


def chain_of(path: Path) -> list[Path]:
    """Itself first."""
    chain = [path.resolve()]
    while (below := backing_of(chain[-1])) and below not in chain:
        chain.append(below)
    return chain


def first_of(definition: str) -> Path | None:
    """The disk that vnpu made, or the overlay that a snapshot has put in its place."""
    from vnpu.libvirt.domxml import xml

    source = xml.parse(definition, "domain").find("devices/disk/target[@dev='vda']/../source[@file]")
    return None if source is None else Path(source.get("file", ""))


def current(uri: str, uuid: str, folder: Path) -> Path:
    """By libvirt's word. Without a domain, it is the last overlay on what the VM was last known to have."""
    domain, disk = domains.find(uri, uuid), folder / vm_files.DISK
    if domain is not None:
        with domains.explained("read the domain"):
            return first_of(domains.definition(domain)) or disk
    with contextlib.suppress(FileNotFoundError):
        known = first_of((folder / vm_files.DEFINITION).read_text())
        if known is not None:
            return known
    theirs = needed_by_others(uri, uuid)
    chains = [chain for chain in map(chain_of, folder.iterdir()) if disk.resolve() in chain and chain[0] not in theirs]
    tops = sorted({chain[0] for chain in chains}.difference(*(chain[1:] for chain in chains)))
    if len(tops) > 1:
        raise VnpuError(
            f"Both {tops[0]} and {tops[1]} rest on {disk}, so it is not known which is the VM's disk now. "
            "Move the other out of that folder."
        )
    return tops[0] if tops else disk


def needed_by_others(uri: str, uuid: str | None = None) -> set[Path]:
    """What every other domain names, now, at its next start or in a snapshot, and all that those files rest on."""
    found: set[Path] = set()
    for other in domains.list_all(uri):
        domain = None if other.uuid == uuid else domains.find(uri, other.uuid)
        with domains.explained(f"read '{other.name}'"), domains.unless_removed():
            if domain is not None:
                snapshots = [snapshot.getXMLDesc() for snapshot in domain.listAllSnapshots()]
                texts = [domain.XMLDesc(), domains.definition(domain), *snapshots]
                found.update(path for text in texts for named in _named_in(uri, text) for path in chain_of(named))
    return found


def named_by(uri: str, sources: Iterable[Any]) -> Iterator[Path]:
    from lxml import etree

    for source in sources:
        yield from (Path(name) for name in (source.get("file"), source.get("dev")) if name)
        if source.get("pool") and source.get("volume"):
            pool = etree.fromstring(domains.pool_xml(uri, source.get("pool", "")))
            yield Path(pool.findtext("target/path") or "/", source.get("volume", ""))


def _named_in(uri: str, text: str) -> Iterator[Path]:
    from lxml import etree

    root = etree.fromstring(text)
    yield from named_by(uri, root.iter("source"))
    yield from (Path(element.text) for element in root.iter("kernel", "initrd", "nvram") if element.text)
