"""Commands about real cards, and about keeping a host as its ledger says."""

import json
import logging

import click

from vnpu.cli import common
from vnpu.host import kernel
from vnpu.manager import Manager, hardware, home
from vnpu.manager.target import Target
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.plan import Plan, Resource
from vnpu.model.records import describe
from vnpu.runtimes import domains

log = logging.getLogger(__name__)


@click.command("template-list")
@click.argument("card")
@common.as_json
@click.pass_obj
def template_list(target: Target, card: str, as_json: bool) -> None:
    """List a card's named sizes, with how many more of each would fit.

    \b
    vnpu template-list npu0
    vnpu template-list 0000:81:00.0
    """
    rows = hardware.templates(target.manager(), card)
    common.print_rows(rows, as_json, "name", "via", "share", "memory", "fits", "problem")


@click.command("host-mode")
@click.argument("mode", required=False, type=click.Choice(["container", "vm"], case_sensitive=False))
@common.dry_run
@common.as_json
@click.pass_obj
def host_mode(target: Target, mode: str | None, dry_run: bool, as_json: bool) -> None:
    """Show or set whom this host's Ascend cards are cut for. `restore` brings it back after a reboot.

    \b
    vnpu host-mode vm
    """
    if mode is not None:
        common.print_plan(hardware.set_host_mode(target.manager(dry_run), mode), as_json, dry_run)
    else:
        mode = hardware.host_mode(target.manager())
        click.echo(json.dumps({"mode": mode}) if as_json else mode)


@click.command("card-disable")
@click.argument("card")
@common.dry_run
@common.as_json
@click.pass_obj
def disable(target: Target, card: str, dry_run: bool, as_json: bool) -> None:
    """Take a card out of the pool. Its slices go on working, and it gets no new one.

    \b
    vnpu card-disable 0000:81:00.0
    """
    common.print_plan(hardware.disable(target.manager(dry_run), card), as_json, dry_run)


@click.command("card-enable")
@click.argument("card")
@common.dry_run
@common.as_json
@click.pass_obj
def enable(target: Target, card: str, dry_run: bool, as_json: bool) -> None:
    """Put a card back into the pool, first rescanning the bus if it is missing or has failed.

    \b
    vnpu card-enable 0000:81:00.0
    """
    common.print_plan(hardware.enable(target.manager(dry_run), card), as_json, dry_run)


def _end_unknown(manager: Manager) -> None:
    with manager.ledger.transaction():
        for key, card_folder in home.unknown(manager.layout, manager.ledger.resources()).items():
            log.warning("The %s %s.", describe(key), "would be ended" if manager.dry_run else "is ended")
            if not manager.dry_run:
                home.end(manager.layout, key, card_folder)


def _revive_tasks(target: Target) -> None:
    from vnpu.tasks.pool import Pool

    try:
        Pool(target).revive()
    except VnpuError as error:  # No card or VM depends on it.
        logging.warning("Cannot bring back the task pool: %s", error)


@click.command("restore")
@click.option("--wait", type=common.Number(0), default=0, metavar="SECONDS", help="For drivers that are still loading.")
@click.option("--end-unknown", is_flag=True, help="End the emulated cards and slices that the ledger has lost.")
@common.dry_run
@common.as_json
@click.pass_obj
def restore(target: Target, wait: float, end_unknown: bool, dry_run: bool, as_json: bool) -> None:
    """After a reboot, bring back the vendor's mode, VFs, bindings, mdevs and emulated cards. It never calls libvirt.

    \b
    vnpu restore --wait 60
    """
    domains.check_local(target.uri)
    manager = target.manager(dry_run, recover=False)
    upkeep, failed = manager.upkeep, dict[str, str]()
    if end_unknown:
        _end_unknown(manager)
    restored: list[Resource] = list(upkeep.without_daemons())

    def attempt() -> bool:
        nonlocal failed
        back, failed = upkeep.restore()
        restored.extend(back)
        return not failed

    if dry_run:
        restored += [resource for resource in upkeep.on_hardware() if not upkeep.holds(resource)]
    else:
        manager.journal.recover(without_libvirt=True)
        upkeep.revive()
        kernel.wait_until(attempt, wait, pause=2)
        failed |= {resource.key: "See the warning above." for resource in upkeep.without_daemons()}
        _revive_tasks(target)
    common.print_plan(Plan(update=tuple(one for one in restored if one.key not in failed)), as_json, dry_run)
    if failed:
        raise NotReady("\n".join(f"Cannot bring back the {describe(key)}: {why}" for key, why in failed.items()))


@click.command("watch")
@click.option(
    "--interval", type=common.Number(0.1, 86400), default=30, show_default=True, help="Seconds between checks."
)
@common.as_json
@click.pass_obj
def watch(target: Target, interval: float, as_json: bool) -> None:
    """Follow cards as they come, go and fail. Tells each slice's owner, and prints a line.

    It also raises alerts, on the figures since its last check.

    \b
    vnpu watch --json
    """
    from vnpu.fleet.publish import keep_published
    from vnpu.manager.watch import Watcher, events
    from vnpu.monitor.delivery import Alerter

    def tell(event: dict[str, object]) -> None:
        click.echo(
            json.dumps(event) if as_json else f"slice '{event['slice']}' is {event['state']}. {event['problem'] or ''}"
        )

    domains.check_local(target.uri)
    watcher, alerter = Watcher(tell), Alerter(interval)
    for appeared in events(interval):
        try:
            manager = target.manager()
            try:
                watcher.look(manager, appeared)
                alerter.look(manager)
                keep_published(manager)
            finally:
                manager.ledger.close()
        except VnpuError as error:
            log.warning("%s", error)
        domains.connection.cache_clear()  # libvirt may be restarted before the next look.
