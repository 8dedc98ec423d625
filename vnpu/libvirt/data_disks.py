"""The disks that vnpu makes for a VM beside its first: files in its folder, or volumes in one of libvirt's pools."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vnpu.libvirt import disks, domains
from vnpu.linux import tools
from vnpu.types import vm_files
from vnpu.types.errors import NotFound, VnpuError
from vnpu.types.spec import DiskSpec


def make(uri: str, folder: Path, disk: DiskSpec) -> Path | None:
    """Or grow it. It never shrinks. Returns a file that is new."""
    assert disk.size is not None
    if disk.pool:
        with domains.explained(f"make the disk '{disk.name}' in the pool '{disk.pool}'"):
            _make_volume(_pool(uri, disk.pool), folder, disk)
        return None
    path = folder / vm_files.data_disk(disk.name)
    if not path.exists():
        tools.run("qemu-img", "create", "-f", disk.format, path, str(disk.size))
        return path
    if disk.size > disks.info(path, disk.format)["virtual-size"]:
        tools.run("qemu-img", "resize", "-f", disk.format, path, str(disk.size))
    return None


def volumes_of(uri: str, folder: Path) -> Iterator[Any]:
    """Also those that the VM's spec no longer names. Only pools that the folder lists are asked."""
    listed = folder / vm_files.POOLS
    with domains.explained("read its storage pools"):
        for name in listed.read_text().splitlines() if listed.exists() else ():
            prefix = vm_files.volume_name(folder, "")
            yield from (volume for volume in _pool(uri, name).listAllVolumes() if volume.name().startswith(prefix))


def remove_volumes(uri: str, folder: Path, but: set[Path]) -> None:
    for volume in list(volumes_of(uri, folder)):
        with domains.explained(f"delete the volume {volume.name()}"):
            if Path(volume.path()).resolve() not in but:
                volume.delete()


def _make_volume(pool: Any, folder: Path, disk: DiskSpec) -> None:
    from lxml import etree

    from vnpu.libvirt.domxml.editor import append

    name, listed = vm_files.volume_name(folder, disk.name), folder / vm_files.POOLS
    pools = listed.read_text().splitlines() if listed.exists() else []
    if pool.name() not in pools:
        if any(other.startswith(vm_files.volume_name(folder, "")) for other in pool.listVolumes()):
            raise VnpuError(f"The pool '{disk.pool}' has a volume like {name}, which is not this VM's. Move it away.")
        listed.write_text("".join(f"{own}\n" for own in (*pools, pool.name())))
    if name in pool.listVolumes():
        if (disk.size or 0) > (volume := pool.storageVolLookupByName(name)).info()[1]:
            volume.resize(disk.size)
        return
    root = etree.Element("volume")
    for tag, text in (("name", name), ("capacity", disk.size), ("allocation", 0)):
        append(root, tag, str(text))
    append(append(root, "target"), "format", type=disk.format)
    pool.createXML(etree.tostring(root, encoding="unicode"))


def _pool(uri: str, name: str) -> Any:
    for pool in domains.connection(uri).listAllStoragePools():
        if pool.name() == name and pool.isActive():
            return pool
    raise NotFound(f"libvirt has no active storage pool '{name}'. See `virsh pool-list --all`.")
