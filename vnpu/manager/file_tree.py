"""The ledger's cards and slices as folders, files and links, for tools that read files. The names in it are public."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from vnpu.ledger.store import Ledger
from vnpu.types.layout import Layout
from vnpu.types.plan import State
from vnpu.types.records import Card, Slice
from vnpu.types.units import format_cpus, percent

FOLDER = "tree"
_LINK = "-> "
Entries = dict[str, str]  # By path: a file's text, or a link's target.


def update(layout: Layout, ledger: Ledger, cards: Callable[[], list[Card]]) -> None:
    """Cards are read only when the ledger or the PCI bus has changed. The stamp comes last, for a crash's sake."""
    root, stamp_file, listing = (layout.state / f"{FOLDER}{suffix}" for suffix in ("", ".stamp", ".json"))
    with open(stamp_file, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        seen, version = stamp.read(), " ".join([ledger.version_stamp(), *_devices(layout)])
        if seen == version and root.exists():
            return
        stamp.truncate(0)
        old: Entries = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            old = json.loads(listing.read_text()) if seen and root.exists() else {}
        if not old:
            shutil.rmtree(root, ignore_errors=True)
        slices = [
            r.record for r in ledger.resources().values() if isinstance(r.record, Slice) and r.state != State.CREATING
        ]
        new = _entries(cards(), slices)
        _write(root, old, new)
        listing.touch(0o600)
        listing.write_text(json.dumps(new))
        stamp.write(version)


def _devices(layout: Layout) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(os.listdir(layout.sysfs / "bus/pci/devices"))
    return []


def _entries(cards: list[Card], slices: list[Slice]) -> Entries:
    entries: dict[str, object] = {}
    for card in cards:
        facts = {name: getattr(card, name) for name in ("driver", "address", "numa_node", "policy", "max_instances")}
        facts |= {"memory": card.memory or None, "cpus": format_cpus(card.cpus) or None}
        entries |= {f"cards/{card.name}/{name}": value for name, value in facts.items()}
    for granted in slices:
        grant, parent = granted.grant, f"../{granted.parent}" if granted.parent else f"../../cards/{granted.card}"
        facts = {"share": f"{percent(grant.share):g}", "memory": grant.memory or None, "template": grant.template}
        facts |= {"via": grant.via, "owner": granted.owner}
        facts |= {"device_api": granted.attachment.kind, "path": granted.attachment.path}
        facts |= {"priority": grant.priority, "cdi_name": granted.attachment.cdi_name}
        facts |= {"card": f"{_LINK}../../cards/{granted.card}", "parent": _LINK + parent}
        entries |= {f"slices/{granted.name}/{name}": value for name, value in facts.items()}
        entries[f"cards/{granted.card}/slices/{granted.name}"] = f"{_LINK}../../../slices/{granted.name}"
    return {path: str(value) for path, value in entries.items() if value is not None}


def _write(root: Path, old: Entries, new: Entries) -> None:
    root.mkdir(0o700, exist_ok=True)
    for kind in ("cards", "slices"):
        (root / kind).mkdir(exist_ok=True)
    for name in old.keys() - new.keys():
        (root / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # A folder goes with its last entry.
            for folder in Path(name).parents[:-2]:
                (root / folder).rmdir()
    unfinished = root / ".part"
    unfinished.unlink(missing_ok=True)
    for name, content in new.items():
        if old.get(name) != content:
            if content.startswith(_LINK):
                unfinished.symlink_to(content.removeprefix(_LINK))
            else:
                unfinished.write_text(content + "\n")
                unfinished.chmod(0o444)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(root / name)
