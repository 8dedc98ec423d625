"""Commands about real cards, and about keeping a host as its ledger says."""

import json
from pathlib import Path
from typing import IO

import click

from vnpu.cli import common
from vnpu.cli.printing import print_change
from vnpu.manager import Manager, hardware, reports
from vnpu.manager.target import Target
from vnpu.manager.watch import SliceEvent
from vnpu.types.errors import NotReady
from vnpu.types.plan import Plan
from vnpu.types.records import describe


@common.reporting("template-list", "name", "via", "share", "memory", "fits", "label", "video", "problem")
@click.argument("card")
def template_list(manager: Manager, card: str) -> object:
    """List a card's named sizes, with how many more of each would fit.

    vnpu template-list npu0
    vnpu template-list 0000:81:00.0
    """
    return reports.templates(manager, card)


@common.changing("slice-load")
@click.argument("name", metavar="SLICE")
@click.argument("bitstream", type=click.Path(path_type=Path, readable=False))
def slice_load(manager: Manager, name: str, bitstream: Path) -> Plan:
    """Load a bitstream into a slice's FPGA region. The card's other regions go on working.

    vnpu slice-load a resnet.gbs
    """
    return hardware.load_region(manager, name, bitstream)


@click.command("report")
@click.argument("file", type=click.File("w", atomic=True, lazy=True), default="-")
@click.pass_obj
def report(target: Target, file: IO[str]) -> None:
    """Write all that vnpu reads of this host's cards into one file, without serial numbers or names.

    With the option --report, vnpu then plans for that host on any other.

    vnpu report host.json
    vnpu --report host.json template-list 0000:81:00.0
    """
    from vnpu.tools import host_report

    text = json.dumps(host_report.record(target), indent=1, sort_keys=True)
    click.echo(text, file)


@click.command("host-mode")
@click.argument("mode", required=False, type=click.Choice(["container", "vm"], case_sensitive=False))
@common.dry_run
@common.as_json
@click.pass_obj
def host_mode(target: Target, mode: str | None, dry_run: bool, as_json: bool) -> None:
    """Show or set whom this host's Ascend cards are cut for. `restore` brings it back after a reboot.

    vnpu host-mode vm
    """
    if mode is not None:
        print_change(hardware.set_host_mode(target.manager(dry_run), mode), as_json, dry_run)
    else:
        mode = hardware.host_mode(target.manager())
        click.echo(json.dumps({"mode": mode}) if as_json else mode)


@common.changing("card-disable")
@click.argument("card")
def disable(manager: Manager, card: str) -> Plan:
    """Take a card out of the pool. Its slices go on working, and it gets no new one.

    vnpu card-disable 0000:81:00.0
    """
    return hardware.disable(manager, card)


@common.changing("card-enable")
@click.argument("card")
def enable(manager: Manager, card: str) -> Plan:
    """Put a card back into the pool, first rescanning the bus if it is missing or has failed.

    vnpu card-enable 0000:81:00.0
    """
    return hardware.enable(manager, card)


@click.command("restore")
@click.option("--wait", type=common.Number(0), default=0, metavar="SECONDS", help="For drivers that are still loading.")
@click.option("--end-unknown", is_flag=True, help="End the emulated cards and slices that the ledger has lost.")
@common.dry_run
@common.as_json
@click.pass_obj
def restore(target: Target, wait: float, end_unknown: bool, dry_run: bool, as_json: bool) -> None:
    """After a reboot, bring back the vendor's mode, VFs, bindings, mdevs and emulated cards. It never calls libvirt.

    vnpu restore --wait 60
    """
    from vnpu.tools.restore import restore

    plan, failed = restore(target, wait, end_unknown, dry_run)
    print_change(plan, as_json, dry_run)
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

    vnpu watch --json
    """
    from vnpu.tools.watch import follow

    def tell(event: SliceEvent) -> None:
        click.echo(
            json.dumps(event._asdict()) if as_json else f"slice '{event.slice}' is {event.state}. {event.problem or ''}"
        )

    follow(target, interval, tell)
