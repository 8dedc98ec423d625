"""The optional parts of a skeleton: more disks, a CD, a screen, a TPM, and the spec's own XML.

Each device has an alias, by which it is found again once libvirt has rewritten it.
"""

import hashlib
import string
from pathlib import Path

from lxml import etree

from vnpu.libvirt.domxml import xml
from vnpu.libvirt.domxml.editor import append, detach
from vnpu.libvirt.domxml.xml import Element
from vnpu.types import vm_files
from vnpu.types.errors import BadInput
from vnpu.types.spec import DiskSpec, VmSpec

ALIAS = "ua-spec-"
MERGED = ("features", "os", "cpu")  # Of these, a fragment gives single children.
# What has a key of its own, or is the planner's.
_NOT_IN_A_FRAGMENT = (
    *("name", "uuid", "description", "metadata", "memory", "currentMemory", "vcpu", "vcpus", "iothreads", "cputune"),
    *("numatune", "memoryBacking", "os/type", "cpu/topology", "cpu/numa", "devices/hostdev", "devices/emulator"),
    "devices/graphics",
)


def add_disks(devices: Element, spec: VmSpec, folder: Path) -> list[Element]:
    """Returns those that need a PCI address. The first three names are for the disks that vnpu makes."""
    letters = string.ascii_lowercase[3:]
    added = [_disk(devices, disk, f"vd{letter}", folder) for disk, letter in zip(spec.disks, letters, strict=False)]
    if spec.cdrom:
        drive = append(devices, "disk", type="file", device="cdrom")
        append(drive, "driver", name="qemu", type="raw")
        append(append(drive, "source", file=spec.cdrom), "seclabel", model="dac", relabel="no")
        append(drive, "target", dev="sda", bus="sata" if spec.arch == "x86_64" else "scsi")
        append(drive, "readonly")
        _name(drive, "cdrom")
    return added


def add_peripherals(devices: Element, spec: VmSpec) -> list[Element]:
    added = []
    if spec.graphics:  # With no TCP port, only those who may use libvirt reach the screen.
        append(append(devices, "graphics", type=spec.graphics), "listen", type="socket")
        video = _name(append(devices, "video"), "video")
        append(video, "model", type="vga" if spec.arch == "x86_64" else "virtio")
        inputs = ("tablet", "keyboard")[: 1 if spec.arch == "x86_64" else 2]
        added += [_name(append(devices, "input", type=kind, bus="virtio"), kind) for kind in inputs]
    if spec.tpm:
        tpm = _name(append(devices, "tpm", model="tpm-crb" if spec.arch == "x86_64" else "tpm-tis"), "tpm")
        append(tpm, "backend", type="emulator", version="2.0")
    return added


def merge(domain: Element, fragment: str) -> None:
    """A device is added. Any other element takes the place of the one of its name."""
    root = _fragment(fragment)
    for child in root.findall("devices/*"):
        digest = hashlib.sha256(etree.tostring(child, method="c14n")).hexdigest()[:12]
        etree.strip_elements(child, "alias")
        domain.findall("devices")[0].append(_name(child, digest))
    for path in setting_paths(root):
        parent = path.rpartition("/")[0]
        _replace(domain.findall(parent)[0] if parent else domain, root.findall(path))


def setting_paths(root: Element) -> list[str]:
    """Of all that is no device."""
    paths = [
        str(element.tag) for element in root.iterchildren(etree.Element) if element.tag not in ("devices", *MERGED)
    ]
    paths += [f"{parent}/{element.tag!s}" for parent in MERGED for element in root.findall(f"{parent}/*")]
    return list(dict.fromkeys(paths))


def _fragment(text: str) -> Element:
    root = xml.parse(text if text.lstrip().startswith(("<domain", "<?xml")) else f"<domain>{text}</domain>", "domain")
    etree.strip_elements(root, etree.Comment, etree.ProcessingInstruction, with_tail=False)
    for element in root.iter():
        element.tail, element.text = None, None if len(element) else element.text
    for path in _NOT_IN_A_FRAGMENT:
        if root.find(path) is not None:
            raise BadInput(f"`xml` cannot set <{path}>, which vnpu manages. Use the spec's own keys for that.")
    if foreign := [element for element in root if str(element.tag).startswith("{")]:
        raise BadInput(f"`xml` cannot hold <{etree.QName(foreign[0]).localname}>. Add that with `vnpu edit`.")
    return root


def _replace(parent: Element, new: list[Element]) -> None:
    """Several may have one name, as <boot> or a CPU's <feature> do."""
    for old in parent.findall(str(new[0].tag)):
        detach(old)
    parent.extend(new)


def _disk(devices: Element, disk: DiskSpec, target: str, folder: Path) -> Element:
    is_block = (disk.path or "").startswith("/dev/")
    element = append(devices, "disk", type="volume" if disk.pool else "block" if is_block else "file", device="disk")
    append(element, "driver", name="qemu", type=disk.format, discard="unmap")
    if disk.pool:
        append(element, "source", pool=disk.pool, volume=vm_files.volume_name(folder, disk.name))
    else:
        append(
            element, "source", **{"dev" if is_block else "file": disk.path or folder / vm_files.data_disk(disk.name)}
        )
    append(element, "target", dev=target, bus="virtio")
    append(element, "serial", disk.name)  # The guest finds it as /dev/disk/by-id/virtio-NAME.
    if disk.read_only:
        append(element, "readonly")
    return _name(element, f"disk-{disk.name}")


def _name(device: Element, name: str) -> Element:
    append(device, "alias", name=ALIAS + name)
    return device
