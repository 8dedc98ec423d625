"""Commands about servers, as in OpenStack. With `fleet` in the settings they span the hosts in Placement."""

import logging
from pathlib import Path

import click

from vnpu.cli import common
from vnpu.cli.input_file import InputFile
from vnpu.fleet.servers import servers_of
from vnpu.host import cloud_files
from vnpu.manager import servers
from vnpu.manager.target import Target
from vnpu.model.catalog import Flavor, Keypair
from vnpu.model.errors import BadInput
from vnpu.model.spec import Network

log = logging.getLogger(__name__)
_MOST_SERVERS = 256
_flavor = click.option("--flavor", required=True, metavar="FLAVOR", help="Its size.")
_wait = click.option("--wait", is_flag=True, help="Return only once the guest is up, with its slices ready.")
_here = click.option("--here", is_flag=True, envvar="VNPU_HERE", help="Only this host, of a fleet.  [env: VNPU_HERE]")


@click.command("server-create")
@common.new_name
@_flavor
@click.option("--image", required=True, metavar="IMAGE", help="What its disk starts as.")
@click.option("--key-name", metavar="KEYPAIR", help="Let this key log in.")
@click.option("--user-data", type=InputFile(), help="For cloud-init.")
@click.option("--network", "networks", multiple=True, metavar="NAME", help="Join this network of libvirt's.")
@click.option("--bridge", "bridges", multiple=True, metavar="NAME", help="Join this bridge of the host's.")
@click.option("--count", type=click.IntRange(1, _MOST_SERVERS), default=1, help="Make NAME-1 to NAME-N: all, or none.")
@_wait
@_here
@common.dry_run
@common.as_json
@click.pass_obj
def server_create(
    target: Target,
    name: str,
    flavor: str,
    image: str,
    key_name: str | None,
    user_data: Path | None,
    networks: tuple[str, ...],
    bridges: tuple[str, ...],
    count: int,
    wait: bool,
    here: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Make and start a VM from a flavor and an image. cloud-init installs the guest side in it.

    \b
    vnpu server-create web --flavor npu.small --image debian --key-name mine --network default --count 3 --wait
    """
    joined = (*(Network("network", one) for one in networks), *(Network("bridge", one) for one in bridges))
    if not all(one.name and one.name.isprintable() for one in joined):
        raise BadInput("A network's or bridge's name is one line of printable text. See `virsh net-list`.")
    if key_name and not joined:
        log.warning("With no --network or --bridge, nobody can reach the server to log in with that key.")
    manager = target.manager(dry_run)
    keypair = manager.record(Keypair, key_name) if key_name else None
    data = cloud_files.user_data(user_data) if user_data else ""
    order = servers.Order(
        servers.numbered(name, count), manager.record(Flavor, flavor), image, keypair, data, joined, wait
    )
    common.show_progress()
    common.print_changes(servers_of(manager, here).create(order), as_json, dry_run)


@click.command("server-list")
@_here
@common.as_json
@click.pass_obj
def server_list(target: Target, here: bool, as_json: bool) -> None:
    """List the servers.

    \b
    vnpu server-list
    """
    rows = servers_of(target.manager(), here).rows()
    hosts = ["host"] * any(row["host"] for row in rows)
    common.print_rows(rows, as_json, "name", "status", "flavor", "image", "addresses", *hosts)


@click.command("server-show")
@click.argument("name", metavar="SERVER")
@_here
@common.as_json
@click.pass_obj
def server_show(target: Target, name: str, here: bool, as_json: bool) -> None:
    """Show a server's status, size, slices and addresses.

    \b
    vnpu server-show web-1
    """
    common.print_details(servers_of(target.manager(), here).row(name), as_json)


@click.command("server-resize")
@click.argument("name", metavar="SERVER")
@_flavor
@_wait
@_here
@common.dry_run
@common.as_json
@click.pass_obj
def server_resize(target: Target, name: str, flavor: str, wait: bool, here: bool, dry_run: bool, as_json: bool) -> None:
    """Give a server another flavor, on the same host. If it is running, it is shut down and started again.

    \b
    vnpu server-resize web-1 --flavor npu.large --wait
    """
    manager = target.manager(dry_run)
    common.show_progress()
    changes = servers_of(manager, here).resize(name, manager.record(Flavor, flavor), wait)
    common.print_changes(changes, as_json, dry_run)


@click.command("server-delete")
@click.argument("names", metavar="SERVER...", nargs=-1, required=True)
@_here
@common.dry_run
@common.as_json
@click.pass_obj
def server_delete(target: Target, names: tuple[str, ...], here: bool, dry_run: bool, as_json: bool) -> None:
    """Remove servers, with their disks and slices.

    \b
    vnpu server-delete web-1 web-2
    """
    common.show_progress()
    common.print_changes(servers_of(target.manager(dry_run), here).delete(names), as_json, dry_run)
