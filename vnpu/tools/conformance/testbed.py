"""The card under test: taking it, measuring a trial on it, and leaving it as it was."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.linux import files, signals
from vnpu.manager import Manager, reports, vm_tuning
from vnpu.tasks.pool import Pool
from vnpu.tools.conformance import protocol, real_time
from vnpu.tools.conformance.cases import Trial
from vnpu.tools.conformance.mounting import ORIGIN, Mounting
from vnpu.tools.conformance.results import DONE, FAILED, NOT_RUN, Measurement, TaskCount
from vnpu.tools.conformance.settings import Settings
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.records import Card, Slice
from vnpu.types.spec import CardSpec, Spec
from vnpu.types.storage import EVERYTHING
from vnpu.types.units import MIB

_OWN_CARD = "conformance"
_IN_A_TRIAL = ("slice", "vm", "container")


@contextlib.contextmanager
def taken(manager: Manager, pool: Pool) -> Iterator[Path]:
    """Gives a folder to work in. One run at a time, so that each can clear up after one that was killed."""
    folder = manager.layout.state / "conformance"

    def clear() -> None:
        with signals.deferred():
            real_time.withdraw(pool)
            _remove(manager, *_IN_A_TRIAL, "card")
            shutil.rmtree(folder, ignore_errors=True)

    refusal = NotReady("Another `vnpu conformance` is running on this host. Wait for it to end.")
    with files.locked(folder.with_suffix(".lock"), refusal):
        try:
            clear()
            yield folder
        finally:
            clear()


def card_for(manager: Manager, settings: Settings) -> Card:
    """The one that is named, or else one that is made now."""
    if settings.card is None:
        cpu = vm_tuning.free_cpu(manager, os.sched_getaffinity(0), None)
        half = (Claims(Inventory(manager.observe(ask_libvirt=None))).host_memory or 0) // 2
        wanted = CardSpec(_OWN_CARD, (cpu,), settings.memory or half // (256 * MIB) * 256 * MIB)
        manager.apply(Spec(ORIGIN, cards=(wanted,)), only_new=True)
        return manager.record(Card, _OWN_CARD)
    found = reports.card(manager, settings.card)
    if found.state != "available":
        raise NotReady(f"The card '{found.name}' is {found.state}. {found.problem or 'See `vnpu card-enable`.'}")
    if found.slices or found.free_share != 100:
        raise _not_empty(found.name)
    card = next(card for card in manager.cards() if card.name == found.name)
    if not card.cpus and settings.workload is None:
        raise BadInput(
            f"The built-in workload cannot drive the card '{card.name}'. Give one that can, with --workload."
        )
    return card


def facts_of(card: Card) -> dict[str, Any]:
    facts = {key: getattr(card, key) for key in ("name", "address", "identity", "policy")}
    engine = {"name": card.engine.name, "device": card.engine.device, "options": card.engine.options}
    emulation = {"emulated": bool(card.cpus), "cpus": list(card.cpus), "engine": engine if card.cpus else None}
    return facts | {"memory": card.memory or None} | emulation


def measure(manager: Manager, card: Card, mounting: Mounting, settings: Settings, trial: Trial) -> Measurement:
    """A fault of the host or of the settings is raised, since every later trial would meet it too."""
    check_empty(manager, card)
    cleanup = contextlib.ExitStack()
    cleanup.callback(_remove, manager, *_IN_A_TRIAL)
    try:
        if not trial.is_baseline:
            manager.apply(mounting.spec(trial), only_new=True)
        return _count(mounting, settings, trial, cleanup)
    except DoesNotFit as error:
        return Measurement(NOT_RUN, protocol.plain(error))
    finally:
        with signals.deferred():
            cleanup.close()


def check_empty(manager: Manager, card: Card) -> None:
    """Nothing keeps others from the card between two trials."""
    if any(granted.card == card.name for granted in manager.records(Slice)):
        raise _not_empty(card.name)


def _count(mounting: Mounting, settings: Settings, trial: Trial, cleanup: contextlib.ExitStack) -> Measurement:
    try:
        shares = mounting.granted(trial)
        processes = [mounting.start(trial, index, share, cleanup) for index, share in enumerate(shares)]
        counts = protocol.run_together(processes, settings.seconds, settings.timeout)
    except protocol.Unsupported as reason:
        return Measurement(NOT_RUN, f"The workload says: {reason}")
    except VnpuError as error:
        return Measurement(FAILED, protocol.plain(error))
    tasks = tuple(TaskCount(share, count.samples, count.seconds) for share, count in zip(shares, counts, strict=True))
    return Measurement(DONE, None, tasks, together=len(counts) == 1 or all(count.waited for count in counts))


def _not_empty(name: str) -> DoesNotFit:
    return DoesNotFit(f"The card '{name}' is in use, which would spoil the figures. Empty it: see `vnpu card-info`.")


def _remove(manager: Manager, *kinds: str) -> None:
    resources = manager.ledger.resources().values()
    if keys := [resource.key for resource in resources if resource.origin == ORIGIN and resource.record.kind in kinds]:
        manager.delete(keys, missing_ok=True, discard=EVERYTHING)
