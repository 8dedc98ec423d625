"""Where the host has left what a spec says, though the ledger has not. The planner finds that of domains' XML."""

import contextlib
from collections.abc import Iterator

from vnpu.containers import podman
from vnpu.containers.steps import RunContainer
from vnpu.libvirt import payload
from vnpu.libvirt.booting import SetUpGuest
from vnpu.libvirt.guest_agent import Guest
from vnpu.libvirt.payload import PackPayload
from vnpu.libvirt.steps import StartDomain
from vnpu.manager import guest_reports, vm_storage
from vnpu.types import vm_files
from vnpu.types.errors import VnpuError
from vnpu.types.host import Host
from vnpu.types.plan import Drift, Resource
from vnpu.types.records import Container, Vm, key_of
from vnpu.types.spec import Spec, VmSpec


def drifts(host: Host, spec: Spec) -> dict[str, list[Drift]]:
    found: dict[str, list[Drift]] = {}
    for vm in spec.vms:
        if (old := host.resources.get(key_of("vm", vm.name))) and not vm.existing:
            found[old.key] = list(_of_vm(host, vm, old))
    known = [(container, host.resources.get(key_of("container", container.name))) for container in spec.containers]
    rows = podman.listing() if any(old for _, old in known) else {}
    for wanted, old in known:
        if old is None or not isinstance(old.record, Container):
            continue
        row = rows.get(old.record.podman_name)
        if row is None:
            problem = "is gone"
        elif wanted.image == old.record.spec.image and podman.has_old_image(row, wanted.image):
            problem = "was made from an earlier version of its image"
        elif row["State"] not in ("running", "paused") and not podman.has_finished(row):
            problem = "has stopped"
        else:
            continue
        found[old.key] = [Drift(f"The container '{wanted.name}' {problem}.", (RunContainer,))]
    return found


def _of_vm(host: Host, wanted: VmSpec, old: Resource) -> Iterator[Drift]:
    vm, folder = old.record, vm_storage.folder_of(old)
    if not isinstance(vm, Vm) or folder is None:
        return
    domain = host.hypervisor.domain(vm.uuid)
    is_running = domain is not None and domain.running
    if wanted.start and not is_running:
        yield Drift(f"The VM '{vm.name}' is shut off.", (StartDomain, SetUpGuest))
    if followed := vm_files.followed_items(wanted):
        changed = payload.changed_since_packed(folder, followed)
        if changed or (changed is None and not is_running):
            what = f"{changed[0]} has" if changed else "Its files may have"
            yield Drift(f"{what} changed since the VM '{vm.name}' was given a copy.", (PackPayload,))
    names = {container.name for container in vm.spec.containers}
    if names and domain is not None and domain.state == "running":
        with contextlib.suppress(VnpuError):  # Then it is set up again, which says what is wrong.
            rows = guest_reports.containers(Guest(vm.uri, vm.uuid, guest_reports.TIMEOUT))
            names -= {row.name for row in rows if row.state == "running" or row.finished is not False}
        if names:
            yield Drift(f"The container '{min(names)}' is not running in the VM '{vm.name}'.", (SetUpGuest,))
