"""Commands about several hosts."""

import click

from vnpu.cli import common
from vnpu.cli.printing import Done, print_rows
from vnpu.config.input_file import InputFile
from vnpu.fleet import calls, hosts, publish
from vnpu.fleet.placement import Placement
from vnpu.libvirt import domains
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput


def _placement(manager: Manager) -> Placement:
    fleet = manager.settings().fleet
    if fleet is None:
        raise BadInput("There is no fleet. Set `placement` under `fleet` in this host's settings.")
    return Placement(fleet)


@common.changing("fleet-publish")
@click.option(
    "--grace",
    type=common.Number(0),
    default=publish.GRACE,
    show_default=True,
    metavar="SECONDS",
    help="Give back a claim that has been without its server for this long.",
)
def fleet_publish(manager: Manager, grace: float) -> Done:
    """Tell Placement this host's CPUs, memory, cards, images and servers. `watch` does so too.

    vnpu fleet-publish
    """
    domains.check_local(manager.uri)
    return Done("publish", "Published", ["this host"] * publish.publish(manager, grace))


@click.command("fleet-list")
@common.as_json
@click.pass_obj
def fleet_list(target: Target, as_json: bool) -> None:
    """List the hosts, with what Placement has free on each.

    vnpu fleet-list
    """
    rows = to_plain(hosts.rooms(_placement(target.manager(dry_run=True))))
    for row in [] if as_json else rows:
        row["free_on_cards"] = [f"{card['name']} {card['free_share']:g}%" for card in row["cards"]]
    columns = "host", "servers", "free_vcpus", "free_dedicated_cpus", "free_memory", "free_on_cards"
    print_rows(rows, as_json, *columns)


@common.changing("fleet-forget")
@click.argument("uri")
def fleet_forget(manager: Manager, uri: str) -> Done:
    """Take a host and its claims out of Placement. Its servers are untouched, and publishing brings it back.

    vnpu fleet-forget qemu+ssh://alpha/system
    """
    hosts.forget(_placement(manager), uri, manager.dry_run)
    return Done("forget", "Forgot", [uri])


@click.command(calls.COMMAND, hidden=True)
@click.argument("file", type=common.FileArgument())
@common.dry_run
@click.pass_obj
def server_call(target: Target, file: InputFile, dry_run: bool) -> None:
    """This host's part of another host's server command."""
    common.show_progress()
    calls.serve(target, file, dry_run)
