"""What any spec must obey, whatever the host and whichever front end made it."""

import re

from vnpu.types.engines import Engine
from vnpu.types.errors import BadInput
from vnpu.types.spec import ContainerSpec, SliceSpec, Spec, VmSpec
from vnpu.types.units import WHOLE, format_share


def check_spec(spec: Spec) -> None:
    for card in spec.cards:
        card.engine.check()
        if card.platform and (card.cpus, card.engine, card.sandbox, card.hold_programs) != ((), Engine(), True, True):
            raise BadInput(
                f"The card '{card.name}' is {card.platform}, which has no CPUs or engine to set. Leave that out."
            )
    for wanted in spec.slices:
        check_slice(wanted)
    for vm in spec.vms:
        check_vm(vm)
    for container in spec.containers:
        check_container(container)


def check_slice(spec: SliceSpec) -> None:
    share = WHOLE if spec.share is None and not spec.template else spec.share
    if spec.card and spec.parent:
        raise BadInput("A slice is cut from a `card` or `from` another slice. Keep one of the two.")
    if share == 0 and not spec.memory:
        raise BadInput("A slice with a share of 0 needs a memory size. Give one.")
    if share and spec.ceiling and spec.ceiling < share:
        raise BadInput(
            f"A ceiling of {format_share(spec.ceiling)} is below the slice's share of {format_share(share)}. "
            "Raise the ceiling, or take it away."
        )


def check_container(spec: ContainerSpec) -> None:
    if spec.image.kind == "folder" and not spec.command:
        raise BadInput("A root folder has no command of its own. Add `command`.")
    if spec.slice:
        check_slice(spec.slice)


def check_vm(vm: VmSpec) -> None:
    if vm.tuning.counted_vcpus not in (None, vm.vcpus):
        raise BadInput(f"resources:VCPU and resources:PCPU add up to {vm.tuning.counted_vcpus}. Give so many `vcpus`.")
    if (vm.initrd or vm.cmdline) and not vm.kernel:
        raise BadInput("`initrd` and `cmdline` go with `kernel`. Add it, or remove them.")
    if (vm.files or vm.containers) and (vm.image is None or vm.agent is False):
        raise BadInput("`files` and `containers` need an `image`, and `agent` left on.")
    if (vm.disk or vm.cloud_init) and vm.image is None:
        raise BadInput("`disk` and `cloud_init` need an `image`. Add it, or remove them.")
    if not "".join(filter(None, (vm.name, vm.cmdline, vm.image, vm.kernel, vm.initrd, vm.emulator))).isprintable():
        raise BadInput("`name`, `cmdline` and the boot files must each be one line of printable text.")
    if not all(network.name and network.name.isprintable() for network in vm.networks):
        raise BadInput("A network's or bridge's name is one line of printable text. See `virsh net-list`.")
    places = (text for disk in vm.disks for text in (disk.pool, disk.path))
    if not "".join(filter(None, (vm.cdrom, vm.cpu_model, vm.machine, *places))).isprintable():
        raise BadInput("`cdrom`, `cpu_model`, `machine`, and a disk's `pool` and `path` must each be printable text.")
    if vm.secure_boot and vm.firmware == "bios":
        raise BadInput("`secure_boot` needs UEFI. Remove `firmware: bios`.")
    if vm.machine and not re.search("q35|^virt", vm.machine):
        raise BadInput(f"The machine '{vm.machine}' has no PCI Express. Name a version of q35, or on ARM of virt.")
    if len({disk.name for disk in vm.disks}) < len(vm.disks):
        raise BadInput(f"The VM '{vm.name}' names one of its disks twice. Give each its own name.")
    slices = [wanted.name for wanted in vm.slices if wanted.name]
    for kind, names in (("slices", slices), ("containers", [container.name for container in vm.containers])):
        if len(set(names)) < len(names):
            raise BadInput(f"The VM '{vm.name}' names one of its {kind} twice. Give each its own name.")
    check_spec(Spec(slices=vm.slices, containers=vm.containers))
