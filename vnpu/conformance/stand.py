"""The card under test: taking it, measuring a trial on it, and leaving it as it was."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vnpu.conformance import protocol, real_time
from vnpu.conformance.cases import Trial
from vnpu.conformance.mounting import ORIGIN, Mounting
from vnpu.conformance.results import DONE, FAILED, NOT_RUN, Measurement, TaskCount
from vnpu.conformance.settings import Settings
from vnpu.manager import Manager, placement, reports
from vnpu.model import signals
from vnpu.model.belongings import EVERYTHING
from vnpu.model.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.model.records import Card, Slice
from vnpu.model.spec import CardSpec, Spec
from vnpu.model.units import MIB
from vnpu.tasks.pool import Pool

_OWN_CARD = "conformance"
_IN_A_TRIAL = ("slice", "vm", "container")
_FIX = re.compile(r"(\. |\n)[^.\n]+\.$")  # An error's last sentence, such as "Ask for less", is not for the tester.


@contextlib.contextmanager
def taken(manager: Manager, pool: Pool) -> Iterator[Path]:
    """Gives a folder to work in. One run at a time, so that each can clear up after one that was killed."""
    folder = manager.layout.state / "conformance"

    def clear() -> None:
        with signals.deferred():
            real_time.withdraw(pool)
            _remove(manager, *_IN_A_TRIAL, "card")
            shutil.rmtree(folder, ignore_errors=True)

    with (manager.layout.state / "conformance.lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise NotReady("Another `vnpu conformance` is running on this host. Wait for it to end.") from None
        try:
            clear()
            yield folder
        finally:
            clear()


def card_for(manager: Manager, settings: Settings) -> Card:
    """The one that is named, or else one that is made now."""
    if settings.card is None:
        cpu = placement.free_cpu(manager, os.sched_getaffinity(0), None)
        half_of_the_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        wanted = CardSpec(_OWN_CARD, (cpu,), settings.memory or half_of_the_host // (256 * MIB) * 256 * MIB)
        manager.apply(Spec(ORIGIN, cards=(wanted,)), only_new=True)
        return manager.record(Card, _OWN_CARD)
    row = reports.one(reports.cards(manager), "card", settings.card)
    if row["state"] != "available":
        raise NotReady(f"The card '{row['name']}' is {row['state']}. {row['problem'] or 'See `vnpu card-enable`.'}")
    if row["slices"] or row["free_share"] != 100:
        raise _not_empty(row["name"])
    card = next(card for card in manager.cards() if card.name == row["name"])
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
        return Measurement(NOT_RUN, protocol.plain(_FIX.sub(".", str(error))))
    finally:
        with signals.deferred():
            cleanup.close()


def check_empty(manager: Manager, card: Card) -> None:
    """Nothing keeps others from the card between two trials."""
    if any(one.card == card.name for one in manager.records(Slice)):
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
    tasks = tuple(TaskCount(share, one.samples, one.seconds) for share, one in zip(shares, counts, strict=True))
    return Measurement(DONE, None, tasks, together=len(counts) == 1 or all(one.waited for one in counts))


def _not_empty(name: str) -> DoesNotFit:
    return DoesNotFit(f"The card '{name}' is in use, which would spoil the figures. Empty it: see `vnpu card-info`.")


def _remove(manager: Manager, *kinds: str) -> None:
    resources = manager.ledger.resources().values()
    if keys := [one.key for one in resources if one.origin == ORIGIN and one.record.kind in kinds]:
        manager.delete(keys, missing_ok=True, discard=EVERYTHING)
