"""The API's operations. Arguments are read as a spec's keys are, so both have the same rules and errors."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from vnpu.api.results import Card, Outcome, Slice, Template
from vnpu.host import spec_file, spec_values, yaml_tree
from vnpu.manager import Manager, changes, hardware, placement, reports
from vnpu.manager.target import Target
from vnpu.model.belongings import Discard
from vnpu.model.codec import from_plain
from vnpu.model.errors import BadInput
from vnpu.model.plan import Plan
from vnpu.model.records import key_of
from vnpu.model.spec import Spec
from vnpu.planner import vm_changes
from vnpu.runtimes import domains

PathLike = str | os.PathLike[str]
Size = int | str  # Bytes, or as in "512MiB".
Priority = Literal["normal", "high"]
Mode = Literal["container", "vm"]


class Host:
    """This machine. It holds nothing open, so threads and `vnpu` commands can work beside it.

    Each change is made wholly or not at all. A failure raises a `VnpuError` that gives the cause and the fix.
    """

    def __init__(
        self,
        uri: str | None = None,
        *,
        state_dir: PathLike | None = None,
        sysfs_root: PathLike | None = None,
        settings: PathLike | None = None,
        dry_run: bool = False,
    ) -> None:
        """The defaults and environment variables are the command's. With `dry_run`, changes are only planned."""
        given = {"VNPU_STATE_DIR": state_dir, "VNPU_SYSFS_ROOT": sysfs_root, "VNPU_SETTINGS": settings}
        named = (value or os.environ.get(variable) for variable, value in given.items())
        state, *existing = (Path(path).absolute() if path else None for path in named)
        for path in existing:
            if path and not path.exists():
                raise BadInput(f"{path} does not exist. Name another, or leave it out.")
        self._target, self._dry_run = Target.of(uri, state, *existing), dry_run
        if domains.is_remote(self._target.uri):
            raise BadInput(f"{self._target.uri} is another host. Run this program there, or use `vnpu -c`.")

    def cards(self) -> list[Card]:
        with self._manager() as manager:
            return _cards(manager, reports.cards(manager))

    def card(self, name: str) -> Card:
        """By its name or PCI address: its limit of slices, how many are in use, and what is taken and free."""
        with self._manager() as manager:
            return _cards(manager, [reports.one(reports.cards(manager), "card", name)])[0]

    def templates(self, card: str) -> list[Template]:
        """A real card's own sizes. For any other: whole, half, quarter, eighth, and those in the host's settings."""
        with self._manager() as manager:
            return [from_plain(Template, row) for row in hardware.templates(manager, card)]

    def slices(self) -> list[Slice]:
        with self._manager() as manager:
            return [from_plain(Slice, row) for row in reports.slices(manager)]

    def slice(self, name: str) -> Slice:
        """Its specification, topology, state and use."""
        with self._manager() as manager:
            return from_plain(Slice, reports.one(reports.slices(manager), "slice", name))

    def mode(self) -> Mode:
        """Whom this host's Ascend cards are cut for."""
        with self._manager() as manager:
            return "vm" if hardware.host_mode(manager) == "vm" else "container"

    def set_mode(self, mode: Mode) -> Outcome:
        """Only Ascend's driver has to be told. Any other card serves containers and VMs side by side."""
        chosen = spec_values.one_of("container", "vm")(yaml_tree.of(mode, "set_mode"))
        return self._change(lambda manager: hardware.set_host_mode(manager, chosen))

    def create_card(
        self,
        name: str,
        *,
        cpus: str | Iterable[int],
        memory: Size,
        policy: str | None = None,
        max_instances: int | None = None,
    ) -> Outcome:
        """An emulated card. `apply` takes its other settings."""
        emulated = {"cpus": cpus if isinstance(cpus, str | int) else list(cpus), "memory": memory}
        card = {"name": name, "emulated": emulated, "policy": policy, "max_instances": max_instances}
        return self._create({"cards": [card]}, "create_card")

    def delete_card(self, name: str) -> Outcome:
        return self._change(lambda manager: manager.delete([key_of("card", name)]))

    def create_slice(
        self,
        name: str,
        *,
        card: str | None = None,
        parent: str | None = None,
        template: str | None = None,
        share: float | None = None,
        memory: Size | None = None,
        priority: Priority | None = None,
        ceiling: float | None = None,
        via: str | None = None,
    ) -> Outcome:
        """From a `template`, or to a `share` and `memory`. With no `card` or `parent`, the host's strategy chooses."""
        wanted = {"name": name, "card": card, "from": parent, "template": template, "share": share, "memory": memory}
        return self._create(
            {"slices": [wanted | {"priority": priority, "ceiling": ceiling, "via": via}]}, "create_slice"
        )

    def resize_slice(
        self, name: str, *, share: float | None = None, memory: Size | None = None, priority: Priority | None = None
    ) -> Outcome:
        """While it works. What is left out stays as it is."""
        given = {"share": share, "memory": memory, "priority": priority}
        # With `from`, a spec's slice may leave out its share.
        read = spec_values.slice_spec(yaml_tree.of(given | {"from": name}, "resize_slice"))
        fields = {key: getattr(read, key) for key, value in given.items() if value is not None}
        if not fields:
            raise BadInput("There is nothing to change. Give a share, a memory size or a priority.")
        return self._change(lambda manager: manager.resize_slice(name, lambda old: dataclasses.replace(old, **fields)))

    def delete_slices(self, *names: str) -> Outcome:
        return self._change(lambda manager: manager.delete(key_of("slice", name) for name in names))

    def attach_slice(self, vm: str, name: str) -> Outcome:
        """To any libvirt domain, running or not."""
        return self._change(lambda manager: placement.attach(manager, vm, name, repin=False, explain=False))

    def detach_slice(self, vm: str, name: str) -> Outcome:
        return self._change(lambda manager: placement.change(manager, vm, lambda d: vm_changes.detach(d, vm, name)))

    def apply(self, spec: PathLike | Mapping[str, Any], *, prune: bool = False, adopt: bool = False) -> Outcome:
        """Make the host match a spec: its file, or its content. To be pruned, content needs a `name`."""
        wanted = _spec(spec, "apply")
        if prune and wanted.origin is None:
            raise BadInput("Pruning removes what this spec made before. Give it a `name`, by which to know that.")
        return self._change(lambda manager: manager.apply(wanted, prune, adopt=adopt))

    def delete(self, spec: PathLike | Mapping[str, Any], *, remove_all_storage: bool = False) -> Outcome:
        """Remove what a spec names and made. Disks and volumes are kept, unless `remove_all_storage`."""
        wanted = _spec(spec, "delete")
        return self._change(lambda manager: manager.delete_spec(wanted, Discard(remove_all_storage)))

    def _create(self, content: Mapping[str, Any], subject: str) -> Outcome:
        wanted = _spec(content, subject)
        return self._change(lambda manager: manager.apply(wanted, only_new=True))

    def _change(self, change: Callable[[Manager], Plan]) -> Outcome:
        with self._manager() as manager:
            return from_plain(Outcome, changes.report(change(manager)))

    @contextlib.contextmanager
    def _manager(self) -> Iterator[Manager]:
        manager = self._target.manager(self._dry_run, recover=False)
        try:
            manager.recover()
            yield manager
        finally:
            manager.ledger.close()
            domains.connection.cache_clear()  # libvirt may be restarted before the next call.


def _spec(spec: PathLike | Mapping[str, Any], subject: str) -> Spec:
    if isinstance(spec, str | os.PathLike):
        return spec_file.load_spec(Path(spec))
    return spec_file.read_spec(yaml_tree.of(dict(spec) if isinstance(spec, Mapping) else spec, subject), None)


def _cards(manager: Manager, rows: list[reports.Row]) -> list[Card]:
    busy = [one for one in reports.slices(manager) if one["state"] == "in-use"]
    found = []
    for row in rows:
        parts = [one["specification"]["share_of_card"] for one in busy if one["card"] == row["name"]]
        found.append(from_plain(Card, row | {"slices_in_use": len(parts), "share_in_use": round(sum(parts), 6)}))
    return found
