"""The files that a spec names: whether they are there, and whether they are the ones that its VMs were made from."""

import filecmp
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vnpu.config import user_code
from vnpu.drivers import shimmed
from vnpu.libvirt import base_images
from vnpu.manager import vm_storage
from vnpu.planner import ownership
from vnpu.types import vm_files
from vnpu.types.errors import BadInput, VnpuError
from vnpu.types.plan import Resource
from vnpu.types.records import Card, key_of
from vnpu.types.spec import CardSpec, Spec, VmSpec

_BOOT_FILES = ("image", vm_files.KERNEL, vm_files.INITRD)


def with_former_origins(spec: Spec, resources: Mapping[str, Resource]) -> Spec:
    """A spec without a name is known by its path. One of the same file name that is no longer there was moved."""
    paths = [Path(origin) for origin in spec.origins if origin and os.path.isabs(origin)]
    names = {
        path.name for path in paths if path.exists()
    }  # Else it came from another host, whose files cannot be seen.
    keys = [key for named in ownership.keys_named(spec) for key in (named, key_of("storage", named))]
    origins = {resources[key].origin or "" for key in keys if key in resources}
    absolute = [origin for origin in origins if os.path.isabs(origin)]
    moved = (path for path in absolute if Path(path).name in names and not os.path.lexists(path))
    return replace(spec, former_origins=(*spec.former_origins, *moved))


def with_devices(spec: Spec, cards: list[Card]) -> Spec:
    """With what each platform's driver says of its device. It is asked once, when the card is made."""
    known = {(card.name, str(card.platform)): card.platform for card in cards}

    def probed(card: CardSpec) -> CardSpec:
        device = card.platform and (known.get((card.name, str(card.platform))) or shimmed.probe(card.platform))
        return replace(card, platform=device)

    return replace(spec, cards=tuple(map(probed, spec.cards)))


def check(spec: Spec, earlier: Mapping[str, Resource]) -> None:
    """Refuse a missing file before anything is started. `earlier` has the VMs that exist, by the spec's names."""
    containers = [*spec.containers, *(container for vm in spec.vms for container in vm.containers)]
    volumes = [*(file for vm in spec.vms for file in vm.files), *(v for c in containers for v in c.volumes)]
    paths = [path for vm in spec.vms for path in _new_boot_files(vm, earlier.get(vm.name)).values()]
    paths += [path for vm in spec.vms for path in (vm.emulator, vm.cdrom, *(disk.path for disk in vm.disks)) if path]
    paths += [container.image.source for container in containers if container.image.kind != "name"]
    paths += [card.engine.path for card in spec.cards if card.engine.path]
    policies = [card.policy for card in spec.cards] + [own.policy or "" for own, _ in ownership.slices_named(spec)]
    for policy in filter(user_code.is_reference, policies):
        user_code.load(policy)
    for path in (*paths, *(volume.source for volume in volumes if volume.is_path)):
        if not os.access(path, os.R_OK):
            raise BadInput(f"The spec names {path}, which is missing or unreadable. Paths are relative to the spec.")


def follow_moved(spec: Spec, earlier: Mapping[str, Resource], dry_run: bool) -> None:
    """A boot file may move, and may not become another. A disk that has lost its image takes the one now named."""
    for wanted in spec.vms:
        old = earlier.get(wanted.name)
        vm, folder = (ownership.vm_of(old), vm_storage.folder_of(old)) if old else (None, None)
        if old is None or vm is None or folder is None:
            continue
        for role, path in _new_boot_files(wanted, old).items():
            if role == "image" and base_images.trouble(folder):
                from vnpu.libvirt import storage

                base_images.check_could_be(Path(path), folder, has_grown=bool(vm.spec.disk))
                if not dry_run:
                    storage.secure_base(vm.uri, vm.uuid, folder, Path(path))
            elif (was := getattr(vm.spec, role)) and not _is_same(role, Path(path), Path(was), folder):
                raise VnpuError(
                    f"The VM '{wanted.name}' was made with another {role} than {path}, and keeps its disk. Name {was} "
                    "again, or give the new VM another name."
                )


def _new_boot_files(wanted: VmSpec, old: Resource | None) -> dict[str, str]:
    """By role. A VM has its own copies of the others, so those may be gone."""
    vm = ownership.vm_of(old) if old else None
    paths = {role: getattr(wanted, role) for role in _BOOT_FILES}
    return {role: path for role, path in paths.items() if path and path != getattr(vm and vm.spec, role, None)}


def _is_same(role: str, path: Path, was: Path, folder: Path) -> bool:
    if role != "image":
        return not (folder / role).exists() or filecmp.cmp(path, folder / role, shallow=False)
    if copy := base_images.copy_in(folder):
        return copy.name.endswith(base_images.digest_of(path))
    return not was.exists() or base_images.digest_of(was) == base_images.digest_of(path)
