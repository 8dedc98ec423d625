"""The moves of VMs that are not yet settled, each in a file beside the ledger."""

import contextlib
import json
from pathlib import Path

from vnpu.linux import files
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import NotReady
from vnpu.types.journeys import Journey, Traveller
from vnpu.types.layout import Layout
from vnpu.types.plan import Plan
from vnpu.types.records import Slice, Vm


def file_of(layout: Layout, traveller: Traveller) -> Path:
    return layout.state / f"journey-{traveller.trip}.json"


def store(layout: Layout, journey: Journey) -> None:
    files.replace(file_of(layout, journey.traveller), json.dumps(to_plain(journey)), 0o600)


def unsettled(layout: Layout) -> list[Journey]:
    found = []
    for path in layout.state.glob("journey-*.json"):
        with contextlib.suppress(FileNotFoundError):
            found.append(from_plain(Journey, json.loads(path.read_bytes())))
    return found


def of(layout: Layout, traveller: Traveller) -> Journey | None:
    return next((journey for journey in unsettled(layout) if journey.traveller.trip == traveller.trip), None)


def binding(layout: Layout, uuid: str) -> Journey | None:
    """The one that has yet to decide where this VM runs."""
    return next((own for own in unsettled(layout) if own.traveller.vm.uuid == uuid and not own.is_given_up), None)


def check_at_home(layout: Layout, uuid: str) -> None:
    if journey := binding(layout, uuid):
        where = f"can reach {journey.destination}" if journey.destination else "runs on the host that it comes from"
        raise NotReady(
            f"The VM '{journey.traveller.vm.name}' is moving. That is settled by any vnpu command that {where}. "
            f"If that host is gone for good, delete {file_of(layout, journey.traveller)}."
        )


def check_untouched(layout: Layout, plan: Plan) -> None:
    records = [resource.record for resource in (*plan.create, *plan.update, *plan.delete)]
    uuids = {own.uuid if isinstance(own, Vm) else own.domain for own in records if isinstance(own, Vm | Slice)}
    for uuid in filter(None, uuids.union(plan.direct_edits)):
        check_at_home(layout, uuid)
