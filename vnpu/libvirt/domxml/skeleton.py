"""The fixed part of a VM that vnpu creates: how it boots, and its ordinary devices."""

from pathlib import Path

from lxml import etree

from vnpu.libvirt.domxml import equipment
from vnpu.libvirt.domxml.editor import Editor, append
from vnpu.libvirt.domxml.pci_bus import PciBus, append_address
from vnpu.libvirt.domxml.qemu_devices import share_memory
from vnpu.libvirt.domxml.xml import Element
from vnpu.types import vm_files
from vnpu.types.spec import Network, VmSpec
from vnpu.types.transports import VFIO_USER

_CPU_MODES = ("host-passthrough", "host-model", "maximum")


def skeleton(spec: VmSpec, uuid: str, folder: Path, relabels: bool) -> str:
    """The spec's `arch`, `virt_type`, `iommu` and `agent` must have been settled."""
    domain = etree.Element("domain", type=str(spec.virt_type))
    append(domain, "name", spec.name)
    append(domain, "uuid", uuid)
    _boot(domain, spec, folder)
    _processor(domain, spec)
    append(domain, "clock", offset="utc")
    devices = append(domain, "devices")
    if spec.emulator:
        append(devices, "emulator", spec.emulator)
    virtio = _disks(devices, spec, folder, relabels)
    virtio += equipment.add_disks(devices, spec, folder) + equipment.add_peripherals(devices, spec)
    append(devices, "controller", type="usb", model="none")
    virtio.append(append(devices, "controller", type="virtio-serial", index=0))
    append(append(devices, "serial", type="pty"), "log", file=folder / vm_files.CONSOLE_LOG, append="off")
    append(append(devices, "channel", type="unix"), "target", type="virtio", name="org.qemu.guest_agent.0")
    virtio += [_interface(devices, *pair) for pair in zip(spec.networks, vm_files.macs(spec, uuid), strict=True)]
    virtio.append(append(devices, "rng", model="virtio"))
    append(virtio[-1], "backend", "/dev/urandom", model="random")
    virtio.append(append(devices, "memballoon", model="virtio"))
    # Left without addresses, these would take the root ports that are meant to stay free.
    for device in virtio:
        append_address(device, *PciBus(Editor(domain)).place(None))
    if spec.iommu:
        append(append(devices, "iommu", model="intel"), "driver", intremap="on", caching_mode="on")
    if spec.transport == VFIO_USER:  # Also for the devices that are plugged in later.
        share_memory(Editor(domain))
    if spec.xml:
        equipment.merge(domain, spec.xml)
    return etree.tostring(domain, encoding="unicode") + "\n"


def folder_of(skeleton: str) -> Path:
    return Path(etree.fromstring(skeleton).findall("devices/serial/log")[0].get("file", "")).parent


def _interface(devices: Element, network: Network, mac: str) -> Element:
    element = append(devices, "interface", type=network.kind)
    append(element, "mac", address=mac)
    append(element, "source", **{network.kind: network.name})
    append(element, "model", type="virtio")
    if network.is_ovs:
        append(element, "virtualport", type="openvswitch")
    vlan = append(element, "vlan") if network.vlans else element
    for number in network.vlans:
        append(vlan, "tag", id=number)
    return element


def _boot(domain: Element, spec: VmSpec, folder: Path) -> None:
    system = append(domain, "os")
    if spec.is_efi:
        system.set("firmware", "efi")
    append(system, "type", "hvm", arch=spec.arch, machine=spec.machine or ("q35" if spec.arch == "x86_64" else "virt"))
    for device in ("hd", "cdrom") if spec.cdrom else ():  # So that it boots what the CD has installed.
        append(system, "boot", dev=device)
    if spec.secure_boot:
        wishes = append(system, "firmware")
        for name in ("enrolled-keys", "secure-boot"):
            append(wishes, "feature", enabled="yes").set("name", name)
    if spec.without_secure_boot:  # Not `enrolled-keys`: for that, Debian 12 names an ARM firmware that it lacks.
        append(append(system, "firmware"), "feature", enabled="no").set("name", "secure-boot")
    if spec.kernel:
        append(system, "kernel", folder / vm_files.KERNEL)
        if spec.initrd:
            append(system, "initrd", folder / vm_files.INITRD)
        append(system, "cmdline", f"{spec.cmdline}{' intel_iommu=on' if spec.iommu else ''}".strip())
    if spec.cloud_init:  # So that cloud-init tries no other data source, and no metadata address.
        about = append(append(domain, "sysinfo", type="smbios"), "system")
        # Without dsmode, it would read the user data, and run its first commands, before the network is up.
        append(about, "entry", "ds=nocloud;dsmode=net").set("name", "serial")
        append(system, "smbios", mode="sysinfo")


def _processor(domain: Element, spec: VmSpec) -> None:
    features = append(domain, "features")
    if spec.has_acpi:
        append(features, "acpi")
    if spec.arch == "x86_64":
        append(features, "apic")
    else:
        append(features, "gic", version="host" if spec.virt_type == "kvm" else 3)  # Version 2 stops at 8 vCPUs.
    if spec.iommu:
        append(features, "ioapic", driver="qemu")  # Interrupt remapping needs it.
    if (model := spec.cpu_model or ("host-passthrough" if spec.virt_type == "kvm" else None)) in _CPU_MODES:
        append(domain, "cpu", mode=model)
    elif model:
        append(append(domain, "cpu", mode="custom"), "model", model, fallback="forbid")
    else:
        # The oldest models that current numpy runs on: newer ones are slower to emulate.
        model = "Nehalem" if spec.arch == "x86_64" else "cortex-a57"
        append(append(domain, "cpu", mode="custom", check="none"), "model", model, fallback="allow")


def _disks(devices: Element, spec: VmSpec, folder: Path, relabels: bool) -> list[Element]:
    def disk(name: str, disk_format: str, target: str) -> Element:
        element = append(devices, "disk", type="file", device="disk")
        append(element, "driver", name="qemu", type=disk_format)
        source = append(element, "source", file=folder / name)
        if relabels:  # vnpu has set the owners. libvirt would also take over the user's image beneath the overlay.
            append(source, "seclabel", model="dac", relabel="no")
        append(element, "target", dev=target, bus="virtio")
        return element

    disks = [disk(vm_files.DISK, "qcow2", "vda")] if spec.image else []
    if spec.agent:
        disks.append(disk(vm_files.PAYLOAD, "raw", "vdb"))
        append(disks[-1], "readonly")
        append(disks[-1], "serial", vm_files.PAYLOAD_SERIAL)
    if spec.cloud_init:
        disks.append(disk(vm_files.SEED, "raw", "vdc"))
        append(disks[-1], "readonly")
    return disks
