"""Which CPUs cards and VMs get."""

from vnpu.model.errors import DoesNotFit
from vnpu.model.records import Card, Vm, describe, key_of
from vnpu.model.spec import VmSpec
from vnpu.model.units import format_cpus
from vnpu.planner.draft import Draft


def owners(draft: Draft, but: str) -> dict[int, str]:
    """The key of the card or VM that has each CPU to itself."""
    dedicated = [vm for vm in draft.records(Vm) if vm.spec.cpu_policy == "dedicated"]
    holders: list[Card | Vm] = [*draft.records(Card), *dedicated]
    owned = {cpu: key_of(holder.kind, holder.name) for holder in holders for cpu in holder.cpus}
    return {cpu: key for cpu, key in owned.items() if key != but}


def claim(draft: Draft, key: str, cpus: tuple[int, ...]) -> None:
    owned = owners(draft, key)
    free = format_cpus(cpu for cpu in draft.host.cpus if cpu not in owned) or "none"
    for cpu in cpus:
        if cpu not in draft.host.cpus or cpu in owned:
            reason = f"belongs to the {describe(owned[cpu])}" if cpu in owned else "is not online"
            raise DoesNotFit(f"CPU {cpu} {reason}. Free CPUs: {free}.")
    for vm in draft.records(Vm):
        if key_of("vm", vm.name) != key and set(vm.cpus) & set(cpus):
            draft.warnings.append(
                f"The VM '{vm.name}' can run on the CPUs of the {describe(key)}. Apply its spec again to move it."
            )


def for_vm(draft: Draft, spec: VmSpec, old: Vm | None) -> tuple[int, ...]:
    key = key_of("vm", spec.name)
    owned = owners(draft, key)
    free = tuple(cpu for cpu in draft.host.cpus if cpu not in owned)
    if spec.cpu_policy == "dedicated":
        if old and old.spec.cpu_policy == "dedicated" and len(old.cpus) == spec.vcpus:
            return old.cpus
        if len(free) < spec.vcpus:
            raise DoesNotFit(
                f"The VM '{spec.name}' needs {spec.vcpus} dedicated CPUs, and {len(free)} are free. "
                "Ask for fewer, or use `cpu_policy: shared`."
            )
        claim(draft, key, free[-spec.vcpus :])  # The host's own work gathers on the first CPUs.
        return free[-spec.vcpus :]
    if not free:
        draft.warnings.append(
            f"Cards and dedicated VMs own every CPU, so the VM '{spec.name}' overlaps them and can slow them down."
        )
    return free or draft.host.cpus
