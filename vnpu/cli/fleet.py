"""Commands about several hosts."""

import json
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.input_file import InputFile
from vnpu.fleet import orders, publish, remote_request
from vnpu.fleet.demand import CARD_MEMORY, DEDICATED_CPUS, MEMORY, SHARE, SHARED_CPUS
from vnpu.fleet.placement import Placement
from vnpu.host import text_file
from vnpu.manager.target import Target
from vnpu.model.codec import from_plain
from vnpu.model.errors import BadInput, NotFound
from vnpu.model.units import MIB, percent
from vnpu.runtimes import domains


def _placement(target: Target) -> Placement:
    fleet = target.settings().fleet
    if fleet is None:
        raise BadInput(f"There is no fleet. Set `placement` under `fleet` in {target.settings_file}.")
    return Placement(fleet)


def _row(placement: Placement, root: str, uri: str) -> common.Row:
    """Its keys are public JSON fields."""
    names = placement.providers(in_tree=root)
    free = {provider: placement.free_on(provider) for provider in names}
    cards = [
        {"name": name.removeprefix(f"{uri} "), "free_share": percent(free[provider].get(SHARE, 0))}
        | {"free_memory": free[provider][CARD_MEMORY] * MIB if CARD_MEMORY in free[provider] else None}
        for provider, name in sorted(names.items(), key=lambda pair: pair[1])
        if provider != root
    ]
    own = free.get(root, {})
    cpus = {"free_vcpus": own.get(SHARED_CPUS, 0), "free_dedicated_cpus": own.get(DEDICATED_CPUS, 0)}
    rest = {"free_memory": own.get(MEMORY, 0) * MIB, "cards": cards}
    return {"host": uri, "servers": len(placement.claims_on(root)), **cpus, **rest}


@click.command("fleet-publish")
@click.option(
    "--grace",
    type=common.Number(0),
    default=publish.GRACE,
    show_default=True,
    metavar="SECONDS",
    help="Give back a claim that has been without its server for this long.",
)
@common.dry_run
@common.as_json
@click.pass_obj
def fleet_publish(target: Target, grace: float, dry_run: bool, as_json: bool) -> None:
    """Tell Placement this host's CPUs, memory, cards, images and servers. `watch` does so too.

    \b
    vnpu fleet-publish
    """
    domains.check_local(target.uri)
    if publish.publish(target.manager(dry_run), grace):
        common.print_outcome("publish", "this host", as_json, dry_run)
    elif as_json:
        common.print_json({"changed": False})
    else:
        click.echo("Nothing to change")


@click.command("fleet-list")
@common.as_json
@click.pass_obj
def fleet_list(target: Target, as_json: bool) -> None:
    """List the hosts, with what Placement has free on each.

    \b
    vnpu fleet-list
    """
    placement = _placement(target)
    rows = [_row(placement, root, uri) for root, uri in sorted(placement.hosts().items(), key=lambda pair: pair[1])]
    for row in [] if as_json else rows:
        row["free_on_cards"] = [f"{card['name']} {card['free_share']:g}%" for card in row["cards"]]
    columns = "host", "servers", "free_vcpus", "free_dedicated_cpus", "free_memory", "free_on_cards"
    common.print_rows(rows, as_json, *columns)


@click.command("fleet-forget")
@click.argument("uri")
@common.dry_run
@common.as_json
@click.pass_obj
def fleet_forget(target: Target, uri: str, dry_run: bool, as_json: bool) -> None:
    """Take a host and its claims out of Placement. Its servers are untouched, and publishing brings it back.

    \b
    vnpu fleet-forget qemu+ssh://alpha/system
    """
    placement = _placement(target)
    if uri not in placement.hosts().values():
        raise NotFound(f"There is no host {uri} in Placement. See `vnpu fleet-list`.")
    if not dry_run:
        publish.forget(placement, uri)
    common.print_outcome("forget", uri, as_json, dry_run)


@click.command(orders.COMMAND, hidden=True)
@click.argument("file", type=InputFile())
@common.dry_run
@click.pass_obj
def fleet_order(target: Target, file: Path, dry_run: bool) -> None:
    """This host's part of another host's server command."""
    errand = from_plain(orders.Errand, json.loads(text_file.read(file, remote_request.MOST_FILE_BYTES)))
    common.show_progress()
    common.print_json(orders.carry_out(target.manager(dry_run), errand))
