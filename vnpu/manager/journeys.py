"""The moves of VMs that are not yet settled, each in a file beside the ledger."""

import json
from pathlib import Path

from vnpu.linux import files
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import NotReady
from vnpu.types.journeys import Journey
from vnpu.types.layout import Layout


def file_of(layout: Layout, uuid: str) -> Path:
    return layout.state / f"journey-{uuid}.json"


def store(layout: Layout, journey: Journey) -> None:
    files.replace(file_of(layout, journey.traveller.vm.uuid), json.dumps(to_plain(journey)), 0o600)


def find(layout: Layout, uuid: str) -> Journey | None:
    try:
        return from_plain(Journey, json.loads(file_of(layout, uuid).read_bytes()))
    except FileNotFoundError:
        return None


def unsettled(layout: Layout) -> list[str]:
    return [path.stem.removeprefix("journey-") for path in layout.state.glob("journey-*.json")]


def check_at_home(layout: Layout, uuid: str) -> None:
    if journey := find(layout, uuid):
        where = f"can reach {journey.destination}" if journey.destination else "runs on the host that it comes from"
        raise NotReady(
            f"The VM '{journey.traveller.vm.name}' is moving. That is settled by any vnpu command that {where}."
        )
