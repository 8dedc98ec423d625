"""The calls of `Host` that pause, save, copy and move VMs."""

import abc
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from vnpu.fleet import migration
from vnpu.fleet.migration import Drained
from vnpu.libvirt import domains
from vnpu.manager import Manager, changes, departure, lifecycle, saving, vm_reports
from vnpu.manager.saving import SnapshotReport
from vnpu.manager.vm_reports import AddressReport, DiskReport
from vnpu.types.reports import Change, Outcome
from vnpu.types.units import parse_name

PathLike = str | os.PathLike[str]


class VmCalls(abc.ABC):
    def state(self, vm: str) -> str:
        """In virsh's words."""
        with self._manager() as manager:
            return domains.named(manager.uri, vm).state

    def disks(self, vm: str) -> list[DiskReport]:
        with self._manager() as manager:
            return vm_reports.disks(manager, vm, inactive=False)

    def addresses(self, vm: str) -> list[AddressReport]:
        with self._manager() as manager:
            return vm_reports.interfaces(manager, vm, None)

    def reset(self, vm: str) -> Outcome:
        return self._to_vm(vm, lambda manager: lifecycle.reset_vm(manager, vm))

    def suspend(self, vm: str) -> Outcome:
        return self._to_vm(vm, lambda manager: lifecycle.set_paused(manager, vm, True))

    def resume(self, vm: str) -> Outcome:
        return self._to_vm(vm, lambda manager: lifecycle.set_paused(manager, vm, False))

    def start(self, vm: str) -> Outcome:
        """Also after `save` without a file."""
        return self._to_vm(vm, lambda manager: lifecycle.start_vm(manager, vm))

    def save(self, vm: str, file: PathLike | None = None) -> Outcome:
        """Without a file, libvirt keeps its state."""
        return self._to_vm(vm, lambda manager: saving.save(manager, vm, Path(file) if file else None))

    def wake(self, file: PathLike, *, force: bool = False) -> Outcome:
        with self._manager() as manager:
            return Outcome(True, (Change("update", "vm", saving.wake(manager, Path(file), force)),))

    def snapshots(self, vm: str) -> list[SnapshotReport]:
        with self._manager() as manager:
            return saving.snapshots(manager, vm)

    def create_snapshot(
        self, vm: str, name: str, *, description: str | None = None, disk_only: bool = False
    ) -> Outcome:
        return self._to_vm(vm, lambda manager: saving.create_snapshot(manager, vm, name, description, disk_only))

    def revert_snapshot(self, vm: str, name: str) -> Outcome:
        return self._to_vm(vm, lambda manager: saving.revert(manager, vm, name))

    def delete_snapshot(self, vm: str, name: str) -> Outcome:
        return self._to_vm(vm, lambda manager: saving.delete_snapshot(manager, vm, name))

    def clone(self, vm: str, name: str) -> Outcome:
        with self._manager() as manager:
            return changes.report(departure.clone(manager, vm, parse_name(name)))

    def rename(self, vm: str, name: str) -> Outcome:
        return self._to_vm(vm, lambda manager: lifecycle.rename_vm(manager, vm, parse_name(name)))

    def migrate(
        self, vm: str, destination: str, *, way: Literal["live", "stopped"] | None = None, copy_storage: bool = False
    ) -> Outcome:
        """A running VM needs a `way`."""
        return self._to_vm(vm, lambda manager: migration.migrate(manager, vm, destination, way, copy_storage))

    def drain(
        self, *destinations: str, way: Literal["live", "stopped"] = "live", copy_storage: bool = False
    ) -> list[Drained]:
        """Each VM goes to the first host that takes it. One that stays has a `reason`."""
        with self._manager() as manager:
            return migration.drain(manager, destinations, way, copy_storage)

    def _to_vm(self, name: str, act: Callable[[Manager], object]) -> Outcome:
        with self._manager() as manager:
            migration.settle_all(manager)
            return Outcome(False) if act(manager) is False else Outcome(True, (Change("update", "vm", name),))

    @abc.abstractmethod
    def _manager(self) -> contextlib.AbstractContextManager[Manager]: ...
