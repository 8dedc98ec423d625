"""Where the host has left what a spec says, though the ledger has not. The planner finds that of domains' XML."""

import contextlib
from collections.abc import Iterator

from vnpu.manager import belongings, guest_reports
from vnpu.model import vm_files
from vnpu.model.errors import VnpuError
from vnpu.model.host import Host
from vnpu.model.plan import Lapse, Resource
from vnpu.model.records import Container, Vm, key_of
from vnpu.model.spec import Spec, VmSpec
from vnpu.runtimes import podman
from vnpu.runtimes.guest import Guest


def of(host: Host, spec: Spec) -> dict[str, list[Lapse]]:
    found: dict[str, list[Lapse]] = {}
    for vm in spec.vms:
        if (old := host.resources.get(key_of("vm", vm.name))) and not vm.existing:
            found[old.key] = list(_of_vm(host, vm, old))
    known = [(one, host.resources.get(key_of("container", one.name))) for one in spec.containers]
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
        found[old.key] = [Lapse(f"The container '{wanted.name}' {problem}.", ("container.run",))]
    return found


def _of_vm(host: Host, wanted: VmSpec, old: Resource) -> Iterator[Lapse]:
    vm, folder = old.record, belongings.folder_of(old)
    if not isinstance(vm, Vm) or folder is None:
        return
    from vnpu.runtimes import payload

    domain = host.hypervisor.domain(vm.uuid)
    is_running = domain is not None and domain.running
    if wanted.start and not is_running:
        yield Lapse(f"The VM '{vm.name}' is shut off.", ("vm.start", "vm.guest"))
    if followed := vm_files.followed_cargo(wanted):
        changed = payload.changed_since_packed(folder, followed)
        if changed or (changed is None and not is_running):
            what = f"{changed[0]} has" if changed else "Its files may have"
            yield Lapse(f"{what} changed since the VM '{vm.name}' was given a copy.", ("vm.payload",))
    if domain is not None and domain.state == "running" and (names := {one.name for one in vm.spec.containers}):
        with contextlib.suppress(VnpuError):  # Then it is set up again, which says what is wrong.
            rows = guest_reports.containers(Guest(vm.uri, vm.uuid, guest_reports.PATIENCE))
            names -= {row["name"] for row in rows if row["state"] == "running" or row["finished"] is not False}
        if names:
            yield Lapse(f"The container '{min(names)}' is not running in the VM '{vm.name}'.", ("vm.guest",))
