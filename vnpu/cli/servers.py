"""Commands about servers, as in OpenStack. With `fleet` in the settings they span the hosts in Placement."""

import logging
from typing import Any

import click

from vnpu.cli import common, migration
from vnpu.cli.printing import print_rows
from vnpu.config import cloud_files
from vnpu.config.input_file import InputFile
from vnpu.fleet.calls import Call
from vnpu.fleet.servers import servers_of
from vnpu.manager import servers
from vnpu.manager.core import Manager
from vnpu.manager.target import Target
from vnpu.types.catalog import Flavor, Keypair
from vnpu.types.reports import Outcome
from vnpu.types.spec import Network

log = logging.getLogger(__name__)
_MOST_SERVERS = 256
_flavor = click.option("--flavor", required=True, metavar="FLAVOR", help="Its size.")
_wait = click.option("--wait", is_flag=True, help="Return only once the guest is up, with its slices ready.")
_here = click.option("--here", is_flag=True, envvar="VNPU_HERE", help="Only this host, of a fleet.  [env: VNPU_HERE]")


@common.changing("server-create", slow=True)
@common.new_name
@_flavor
@click.option("--image", required=True, metavar="IMAGE", help="What its disk starts as.")
@click.option("--key-name", metavar="KEYPAIR", help="Let this key log in.")
@click.option("--user-data", type=common.FileArgument(), help="For cloud-init.")
@click.option("--network", "networks", multiple=True, metavar="NAME", help="Join this network of libvirt's.")
@click.option("--bridge", "bridges", multiple=True, metavar="NAME", help="Join this bridge of the host's.")
@click.option("--count", type=click.IntRange(1, _MOST_SERVERS), default=1, help="Make NAME-1 to NAME-N: all, or none.")
@_wait
@_here
def server_create(
    manager: Manager,
    name: str,
    flavor: str,
    image: str,
    key_name: str | None,
    user_data: InputFile | None,
    networks: tuple[str, ...],
    bridges: tuple[str, ...],
    count: int,
    wait: bool,
    here: bool,
) -> Outcome:
    """Make and start a VM from a flavor and an image. cloud-init installs the guest side in it.

    vnpu server-create web --flavor npu.small --image debian --key-name mine --network default --count 3 --wait
    """
    joined = (*(Network("network", net) for net in networks), *(Network("bridge", bridge) for bridge in bridges))
    if key_name and not joined:
        log.warning("With no --network or --bridge, nobody can reach the server to log in with that key.")
    keypair = manager.record(Keypair, key_name) if key_name else None
    data, size = cloud_files.user_data(user_data) if user_data else "", manager.record(Flavor, flavor)
    order = servers.ServerOrder(servers.numbered(name, count), size, image, keypair, data, joined, wait)
    return servers_of(manager, here).create(order)


@click.command("server-list")
@_here
@common.as_json
@click.pass_obj
def server_list(target: Target, here: bool, as_json: bool) -> None:
    """List the servers.

    vnpu server-list
    """
    rows = servers_of(target.manager(), here).reports()
    hosts = ["host"] * any(row.host for row in rows)
    print_rows(rows, as_json, "name", "status", "flavor", "image", "addresses", *hosts)


@common.reporting("server-show")
@click.argument("name", metavar="SERVER")
@_here
def server_show(manager: Manager, name: str, here: bool) -> object:
    """Show a server's status, size, slices and addresses.

    vnpu server-show web-1
    """
    return servers_of(manager, here).report(name)


@common.changing("server-resize", slow=True)
@click.argument("name", metavar="SERVER")
@_flavor
@_wait
@_here
def server_resize(manager: Manager, name: str, flavor: str, wait: bool, here: bool) -> Outcome:
    """Give a server another flavor, on the same host. If it is running, it is shut down and started again.

    vnpu server-resize web-1 --flavor npu.large --wait
    """
    return servers_of(manager, here).resize(name, manager.record(Flavor, flavor), wait)


@common.changing("server-migrate", slow=True)
@click.argument("name", metavar="SERVER")
@click.option("--host", "hosts", multiple=True, metavar="URI", help="Where to.  [default: any other of the fleet]")
@migration.how
@_here
def server_migrate(manager: Manager, name: str, hosts: tuple[str, ...], here: bool, **how: Any) -> Outcome:
    """Move a server to another host.

    vnpu server-migrate web-1 --live --copy-storage
    """
    return servers_of(manager, here).migrate(Call("migrate", (name,), destinations=hosts, **how))


@common.changing("server-delete", slow=True)
@click.argument("names", metavar="SERVER...", nargs=-1, required=True)
@_here
def server_delete(manager: Manager, names: tuple[str, ...], here: bool) -> Outcome:
    """Remove servers, with their disks and slices.

    vnpu server-delete web-1 web-2
    """
    return servers_of(manager, here).delete(names)
