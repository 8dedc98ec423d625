"""What a VM's folder holds, and how a VM's spec looks from inside its guest."""

import hashlib
from dataclasses import field, replace
from pathlib import PurePath

from vnpu.types.frozen import frozen
from vnpu.types.spec import ContainerSpec, Image, Spec, VmSpec, Volume

DISK = "disk.qcow2"
PAYLOAD = "payload.squashfs"
SEED = "seed.iso"
KERNEL = "kernel"
INITRD = "initrd"
CONSOLE_LOG = "console.log"
BASE = "base-"  # With a digest: the image beneath the disk.
PACKED = "payload.json"  # A fingerprint of each thing on the payload disk.
DEFINITION = "domain.xml"  # As it was when the VM was removed.
FORMER_DEFINITION = "former.json"  # As it was before the last change of its skeleton, for a rollback.
NVRAM = "nvram.fd"  # A clone's UEFI variables.
POOLS = "pools"  # Those of libvirt's in which it has volumes.
SCRATCH = "scratch-"

PAYLOAD_SERIAL = "vnpu-payload"
PAYLOAD_MOUNT = "/run/vnpu/payload"
ITEMS_MOUNT = "/run/vnpu/cargo"  # Guests' ledgers have paths beneath it.
GUEST_VOLUMES = "/var/lib/vnpu/volumes"
GUEST_PROTOCOL = 1
MAX_USER_DATA = 1 << 20
# A shell script, run as root in the guest.
INSTALL_PACKAGE = f"""
set -e
if [ ! -d {PAYLOAD_MOUNT}/package ]; then
    disk=$(grep -lx {PAYLOAD_SERIAL} /sys/block/*/serial | cut -d/ -f4)
    mkdir -p {PAYLOAD_MOUNT}
    mount -t squashfs -o ro "/dev/$disk" {PAYLOAD_MOUNT}
fi
sh {PAYLOAD_MOUNT}/package/install.sh
"""


@frozen
class GuestOrder:
    """What the host asks of a guest. Their releases may differ, so a field may be added only with a default."""

    spec: Spec
    copies: tuple[Volume, ...]  # What it first copies off the read-only disk.
    cards: tuple[str, ...] = ()  # Its vNPUs.
    real: dict[str, str] = field(default_factory=dict)  # By slice: the host's PCI address or mdev.
    ports: dict[str, str] = field(default_factory=dict)  # The root ports behind which it finds those.
    repair: bool = False


def data_disk(name: str) -> str:
    return f"data-{name}.img"


def volume_name(folder: PurePath, name: str) -> str:
    """No VM's name holds the separator, so no VM's volumes begin as another's do."""
    return f"{folder.name}++{name}"


def macs(vm: VmSpec, uuid: str) -> tuple[str, ...]:
    """Of its interfaces. They follow from the UUID, so that the guest knows each again."""
    drawn = (hashlib.sha256(f"{uuid}/{number}".encode()).digest()[:3] for number in range(len(vm.networks)))
    return tuple(network.mac or "52:54:00:" + end.hex(":") for network, end in zip(vm.networks, drawn, strict=True))


def item_name(source: str) -> str:
    """The name on the payload disk of something that is carried into the guest."""
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def items(vm: VmSpec) -> tuple[Image, ...]:
    """What the payload disk must carry. Files and volumes travel as they are, like a root folder."""
    volumes = [*vm.files, *(volume for container in vm.containers for volume in container.volumes)]
    found = {container.image for container in vm.containers}
    found |= {Image("folder", volume.source) for volume in volumes if volume.is_path}
    return tuple(sorted(found, key=lambda item: (item.source, item.kind)))


def followed_items(vm: VmSpec) -> tuple[Image, ...]:
    """What the guest should have as the host has it. A writable volume only begins as its source."""
    containers = [
        replace(container, volumes=tuple(v for v in container.volumes if v.read_only)) for container in vm.containers
    ]
    return items(replace(vm, containers=tuple(containers)))


def inherited_volumes(new: VmSpec, old: VmSpec, names: dict[str, str]) -> dict[str, str]:
    """By source, the name in the guest of each writable volume that has another source's, as after a move.

    A source keeps the volume that it had. A new one takes over the volume at its place in its container.
    """

    def sources(vm: VmSpec) -> dict[tuple[str, str], str]:
        mounts = ((container.name, volume) for container in vm.containers for volume in container.volumes)
        return {
            (name, volume.target): volume.source for name, volume in mounts if volume.is_path and not volume.read_only
        }

    before, now = sources(old), sources(new)
    had = {source: names.get(source, item_name(source)) for source in before.values()}
    found = {source: had[source] for source in now.values() if source in had}
    for place, source in now.items():
        if source not in found and place in before and had[before[place]] not in found.values():
            found[source] = had[before[place]]
    for source in now.values():
        name = item_name(source)
        while source not in found and name in found.values():
            name = item_name(name)
        found.setdefault(source, name)
    return {source: name for source, name in found.items() if name != item_name(source)}


def guest_order(vm: VmSpec, inherited: dict[str, str]) -> GuestOrder:
    copies = [replace(file, source=_carried(file.source)) for file in vm.files]

    def inside(volume: Volume) -> Volume:
        if not volume.is_path:
            return volume
        if volume.read_only:
            return replace(volume, source=_carried(volume.source))
        name = inherited.get(volume.source, item_name(volume.source))
        copies.append(Volume(_carried(volume.source), f"{GUEST_VOLUMES}/{name}"))
        return replace(volume, source=copies[-1].target)

    def translated(container: ContainerSpec) -> ContainerSpec:
        wanted = container.slice
        return replace(
            container,
            image=Image("folder" if container.image.kind == "folder" else "archive", _carried(container.image.source)),
            # The VM's slice is the guest's card.
            slice=wanted and replace(wanted, card=wanted.parent, parent=None),
            volumes=tuple(inside(volume) for volume in container.volumes),
        )

    return GuestOrder(Spec("host", containers=tuple(map(translated, vm.containers))), tuple(copies))


def _carried(source: str) -> str:
    return f"{ITEMS_MOUNT}/{item_name(source)}/item"
