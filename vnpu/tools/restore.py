"""What `vnpu restore` does after a reboot. It never calls libvirt."""

import logging

from vnpu.libvirt import domains
from vnpu.linux import kernel
from vnpu.manager import state_folder
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.tasks.pool import Pool
from vnpu.types.errors import VnpuError
from vnpu.types.plan import Plan
from vnpu.types.records import describe

log = logging.getLogger(__name__)


def restore(target: Target, wait: float, end_unknown: bool, dry_run: bool) -> tuple[Plan, dict[str, str]]:
    """What came back, and by key why the rest did not."""
    domains.check_local(target.uri)
    manager = target.manager(dry_run, recover=False)
    recovery, failed = manager.recovery, dict[str, str]()
    if end_unknown:
        _end_unknown(manager)
    restored = list(recovery.without_daemons())

    def attempt() -> bool:
        nonlocal failed
        back, failed = recovery.restore()
        restored.extend(back)
        return not failed

    if dry_run:
        restored += [resource for resource in recovery.on_hardware() if not recovery.holds(resource)]
    else:
        manager.journal.recover(without_libvirt=True)
        recovery.revive()
        kernel.wait_until(attempt, wait, pause=2)
        failed |= {resource.key: "See the warning above." for resource in recovery.without_daemons()}
        _revive_tasks(target)
    return Plan(update=tuple(resource for resource in restored if resource.key not in failed)), failed


def _end_unknown(manager: Manager) -> None:
    with manager.ledger.transaction():
        for key, card_folder in state_folder.unknown(manager.layout, manager.ledger.resources()).items():
            log.warning("The %s %s.", describe(key), "would be ended" if manager.dry_run else "is ended")
            if not manager.dry_run:
                state_folder.end(manager.layout, key, card_folder)


def _revive_tasks(target: Target) -> None:
    try:
        Pool(target).revive()
    except VnpuError as error:  # No card or VM depends on it.
        log.warning("Cannot bring back the task pool: %s", error)
