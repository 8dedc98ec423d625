"""The API's operations. Arguments are read as a spec's keys are, so both have the same rules and errors."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from vnpu.api.vms import PathLike, VmCalls
from vnpu.config import spec_file, spec_values
from vnpu.config.value import Value
from vnpu.libvirt import domains
from vnpu.manager import Manager, changes, hardware, parking, reports, vm_tuning
from vnpu.manager.target import Target
from vnpu.planner import vm_changes
from vnpu.types.errors import BadInput
from vnpu.types.plan import Plan
from vnpu.types.records import key_of
from vnpu.types.reports import CardReport, Outcome, SliceReport, TemplateReport
from vnpu.types.spec import Spec
from vnpu.types.storage import Discard

Size = int | str  # Bytes, or as in "512MiB".
Priority = Literal["normal", "high"]
Mode = Literal["container", "vm"]


class Host(VmCalls):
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

    def cards(self) -> list[CardReport]:
        with self._manager() as manager:
            return reports.cards(manager)

    def card(self, name: str) -> CardReport:
        """By its name or PCI address: its limit of slices, how many are in use, and what is taken and free."""
        with self._manager() as manager:
            return reports.card(manager, name)

    def templates(self, card: str) -> list[TemplateReport]:
        """A real card's own sizes. For any other: whole, half, quarter, eighth, and those in the host's settings."""
        with self._manager() as manager:
            return reports.templates(manager, card)

    def slices(self) -> list[SliceReport]:
        with self._manager() as manager:
            return reports.slices(manager)

    def slice(self, name: str) -> SliceReport:
        """Its specification, topology, state and use."""
        with self._manager() as manager:
            return reports.slice(manager, name)

    def mode(self) -> Mode:
        """Whom this host's Ascend cards are cut for."""
        with self._manager() as manager:
            return "vm" if hardware.host_mode(manager) == "vm" else "container"

    def set_mode(self, mode: Mode) -> Outcome:
        """Only Ascend's driver has to be told. Any other card serves containers and VMs side by side."""
        chosen = spec_values.one_of("container", "vm")(Value.of(mode, "set_mode"))
        return self._change(lambda manager: hardware.set_host_mode(manager, chosen))

    def create_card(
        self,
        name: str,
        *,
        cpus: str | Iterable[int] | None = None,
        memory: Size | None = None,
        platform: str | None = None,
        policy: str | None = None,
        max_instances: int | None = None,
    ) -> Outcome:
        """An emulated card, or with `platform` a real device. `apply` takes its other settings."""
        emulated = {"cpus": cpus if isinstance(cpus, str | int | None) else list(cpus), "memory": memory}
        card: dict[str, object] = {"name": name, "platform": platform, "policy": policy, "max_instances": max_instances}
        card |= {"memory": memory} if platform and cpus is None else {"emulated": emulated}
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
        policy: str | None = None,
        decoders: int | None = None,
        encoders: int | None = None,
        bitstream: PathLike | None = None,
    ) -> Outcome:
        """From a `template`, or to a `share` and `memory`. With no `card` or `parent`, the host's strategy chooses."""
        wanted = {"name": name, "card": card, "from": parent, "template": template, "share": share, "memory": memory}
        terms = {"priority": priority, "ceiling": ceiling, "via": via, "policy": policy}
        engines = {"decoders": decoders, "encoders": encoders, "bitstream": bitstream and os.fspath(bitstream)}
        return self._create({"slices": [{**wanted, **terms, **engines}]}, "create_slice")

    def resize_slice(
        self,
        name: str,
        *,
        share: float | None = None,
        memory: Size | None = None,
        priority: Priority | None = None,
        ceiling: float | Literal["none"] | None = None,
        policy: str | None = None,
    ) -> Outcome:
        """While it works. What is left out stays as it is."""
        given = {"share": share, "memory": memory, "priority": priority, "ceiling": ceiling, "policy": policy}
        change = spec_values.slice_change(Value.of(given, "resize_slice"))
        return self._change(lambda manager: manager.resize_slice(name, change))

    def move_slice(self, name: str, card: str) -> Outcome:
        """To another emulated card, while it works."""
        return self._change(lambda manager: parking.move_slice(manager, name, card))

    def delete_slices(self, *names: str) -> Outcome:
        return self._change(lambda manager: manager.delete(key_of("slice", name) for name in names))

    def attach_slice(self, vm: str, name: str) -> Outcome:
        """To any libvirt domain, running or not."""
        return self._change(lambda manager: vm_tuning.attach(manager, vm, name))

    def detach_slice(self, vm: str, name: str) -> Outcome:
        return self._change(lambda manager: vm_tuning.change(manager, vm_changes.detach, vm, name))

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
            return changes.report(change(manager))

    def _manager(self) -> contextlib.AbstractContextManager[Manager]:
        return self._target.session(self._dry_run)


def _spec(spec: PathLike | Mapping[str, Any], subject: str) -> Spec:
    if isinstance(spec, str | os.PathLike):
        return spec_file.load_spec(Path(spec))
    return spec_file.read_spec(Value.of(spec, subject))
