"""Plugging in the vNPUs of VMs that run without them: after plain virsh has woken one, or a command has died."""

import contextlib
import logging
from collections.abc import Iterable

from vnpu.libvirt import domains, parked
from vnpu.linux import files
from vnpu.manager import journeys
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.layout import Layout
from vnpu.types.plan import Resource, State
from vnpu.types.records import Vm

log = logging.getLogger(__name__)


class Held(NotReady):
    """Another command is at work on the VM."""


def parking_lock(layout: Layout, vm: Vm) -> contextlib.AbstractContextManager[int]:
    """Held for as long as its vNPUs must stay out."""
    busy = Held(f"Another command is saving or moving the VM '{vm.name}'. Wait for that.")
    return files.locked(layout.state / f"parking-{vm.uuid}.lock", busy)


def moving_lock(layout: Layout, vm: Vm, wait: bool = False) -> contextlib.AbstractContextManager[int]:
    busy = None if wait else Held(f"Another command is moving the VM '{vm.name}'. Wait for that.")
    return files.locked(layout.state / f"moving-{vm.uuid}.lock", busy)


def wake_parked(layout: Layout, resources: Iterable[Resource]) -> None:
    for resource in resources:
        vm = resource.record
        if not isinstance(vm, Vm) or resource.state != State.READY or not domains.is_running(vm.uri):
            continue
        if not parked.vnpus_of(parked.edit_step(resource)):
            continue
        if (journey := journeys.binding(layout, vm.uuid)) and journey.destination is None:
            continue  # It may yet stay where it was.
        try:
            if (domain := domains.find(vm.uri, vm.uuid)) is not None and parked.stage_of(domain):
                with parking_lock(layout, vm):
                    parked.wake(parked.edit_step(resource))
        except Held:
            continue
        except VnpuError as error:
            log.warning("The programs in the VM '%s' wait for its vNPUs: %s", vm.name, error)
