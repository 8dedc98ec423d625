"""Completing names. A parameter's metavar says what it takes, so no command has to ask for this."""

import contextlib
import re
from collections.abc import Callable, Iterable
from functools import partial

import click
from click.shell_completion import CompletionItem

from vnpu.cli.index import MODULE_OF
from vnpu.libvirt import domains
from vnpu.manager import Manager
from vnpu.manager.target import Target
from vnpu.types.errors import VnpuError
from vnpu.types.records import Vm

# Anything else may reach another machine: a host, a transport that runs a program, or an alias from libvirt.conf.
_LOCAL_URI = re.compile(r"\w+(\+unix)?:///")


def _recorded(kind: str, manager: Manager) -> list[str]:
    return [resource.record.name for resource in manager.ledger.resources().values() if resource.record.kind == kind]


def _vms(manager: Manager) -> list[str]:
    if domains.is_running(manager.uri):
        return [domain.name for domain in domains.list_all(manager.uri)]
    return _recorded("vm", manager)


def _cards(manager: Manager) -> list[str]:
    """Real cards come straight from sysfs, since the vendors' tools take seconds."""
    from vnpu.drivers import guest

    vnpus = {card.address: card.name for card in guest.cards(manager.layout)}
    real = [
        at for at, function in manager.topology.functions.items() if function.is_accelerator and function.parent is None
    ]
    return [*_recorded("card", manager), *vnpus.values(), *(address for address in real if address not in vnpus)]


def _containers(manager: Manager) -> list[str]:
    in_vms = [container.name for vm in manager.records(Vm) for container in vm.spec.containers]
    return [*_recorded("container", manager), *in_vms]


def _tasks(manager: Manager) -> list[str]:
    from vnpu.tasks.store import Store

    with contextlib.closing(Store(manager.layout.state)) as store:
        return [task.name for task in store.tasks()]


SOURCES: dict[str, Callable[[Manager], Iterable[str]]] = {
    "VM": _vms,
    "CARD": _cards,
    "CONTAINER": _containers,
    "TASK": _tasks,
    "SERVER": lambda manager: [vm.name for vm in manager.records(Vm) if vm.spec.server],
    **{kind.upper(): partial(_recorded, kind) for kind in ("slice", "flavor", "image", "keypair", "storage")},
}


def offer_names(command: click.Command) -> None:
    for parameter in command.params:
        implied = str(parameter.name).upper() if isinstance(parameter, click.Argument) else ""
        kind = (parameter.metavar or implied).strip("[].")
        if kind in SOURCES:
            vars(parameter)["shell_complete"] = partial(_complete, kind)
        elif kind == "TOPIC":
            vars(parameter)["shell_complete"] = _complete_command


def _complete_command(context: click.Context, begun: str) -> list[CompletionItem]:
    root = context.find_root()
    return [item for item in root.command.shell_complete(root, begun) if item.value in MODULE_OF]


def _complete(kind: str, context: click.Context, begun: str) -> list[CompletionItem]:
    given = context.find_root().params
    target = Target.of(*(given.get(name) for name in ("uri", "state_dir", "sysfs_root", "settings")))
    names: Iterable[str] = ()
    if _LOCAL_URI.match(target.uri):
        with contextlib.suppress(VnpuError, OSError):
            manager = target.manager(dry_run=True, recover=False)
            with contextlib.closing(manager.ledger):
                names = SOURCES[kind](manager)
    return [CompletionItem(name) for name in sorted(set(names)) if name.startswith(begun) and name.isprintable()]
