"""Commands about what removed VMs and containers have left."""

import click

from vnpu.cli import common
from vnpu.manager import vm_storage
from vnpu.manager.core import Manager
from vnpu.types.plan import Plan
from vnpu.types.records import key_of


@common.reporting("storage-list", "name", "spec", "files", "volumes")
def list_storage(manager: Manager) -> object:
    """List the disks and volumes that were kept when their VMs and containers were removed.

    vnpu storage-list
    """
    return vm_storage.report(manager.ledger.resources().values())


@common.changing("storage-delete")
@click.argument("names", metavar="STORAGE...", nargs=-1, required=True)
def delete(manager: Manager, names: tuple[str, ...]) -> Plan:
    """Remove kept storage for good, apart from files that vnpu did not make or that another domain needs.

    vnpu storage-delete vm/infer --dry-run
    """
    return manager.delete(key_of("storage", name) for name in names)
