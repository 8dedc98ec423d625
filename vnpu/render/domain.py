"""The libvirt XML of a VM that vnpu creates."""

from collections.abc import Sequence
from pathlib import Path

from lxml import etree

from vnpu.model import vm_files
from vnpu.model.host import Host
from vnpu.model.records import Slice, Vm
from vnpu.model.units import format_cpus

_NAMESPACE = "urn:vnpu:domain:1"
Element = etree._Element


def _add(parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
    element = etree.SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})
    element.text = None if text is None else str(text)
    return element


def domain_xml(host: Host, vm: Vm, slices: Sequence[Slice]) -> str:
    folder = host.layout.vm_folder(vm.name)
    # Behind an IOMMU the guest can use vfio-pci, which gives it the vNPU's interrupt.
    iommu = vm.spec.iommu and bool(slices) and host.arch == "x86_64"
    domain = etree.Element("domain", type="kvm" if host.hypervisor.kvm else "qemu")
    _add(domain, "name", vm.name)
    _add(domain, "uuid", vm.uuid)
    marker = etree.SubElement(_add(domain, "metadata"), f"{{{_NAMESPACE}}}vm", nsmap={"vnpu": _NAMESPACE})
    for granted in slices:
        _add(marker, f"{{{_NAMESPACE}}}slice", name=granted.name, card=granted.card)
    _add(domain, "memory", vm.spec.memory // 1024, unit="KiB")
    _pinning(domain, vm)
    _boot(domain, host.arch, vm, folder, iommu)
    _processor(domain, host, iommu)
    _add(domain, "clock", offset="utc")
    devices = _add(domain, "devices")
    _disks(devices, vm, folder)
    _add(devices, "controller", type="usb", model="none")
    _add(devices, "controller", type="pci", index=0, model="pcie-root")
    for bus, granted in enumerate(slices, 1):
        _vnpu(devices, bus, granted)
    _add(_add(devices, "serial", type="pty"), "log", file=folder / vm_files.CONSOLE_LOG, append="off")
    _add(_add(devices, "channel", type="unix"), "target", type="virtio", name="org.qemu.guest_agent.0")
    _add(_add(devices, "rng", model="virtio"), "backend", "/dev/urandom", model="random")
    if iommu:
        _add(_add(devices, "iommu", model="intel"), "driver", intremap="on", caching_mode="on")
    return etree.tostring(domain, encoding="unicode", pretty_print=True)


def _pinning(domain: Element, vm: Vm) -> None:
    _add(domain, "vcpu", vm.spec.vcpus, placement="static", cpuset=format_cpus(vm.cpus))
    tuning = _add(domain, "cputune")
    if vm.spec.cpu_policy == "dedicated":
        for vcpu, cpu in enumerate(vm.cpus):
            _add(tuning, "vcpupin", vcpu=vcpu, cpuset=cpu)
    _add(tuning, "emulatorpin", cpuset=format_cpus(vm.cpus))


def _boot(domain: Element, arch: str, vm: Vm, folder: Path, iommu: bool) -> None:
    spec = vm.spec
    system = _add(domain, "os")
    if spec.firmware == "efi" or (arch == "aarch64" and not spec.kernel):
        system.set("firmware", "efi")
    _add(system, "type", "hvm", arch=arch, machine="q35" if arch == "x86_64" else "virt")
    if spec.kernel:
        _add(system, "kernel", folder / vm_files.KERNEL)
        if spec.initrd:
            _add(system, "initrd", folder / vm_files.INITRD)
        _add(system, "cmdline", f"{spec.cmdline}{' intel_iommu=on' if iommu else ''}".strip())


def _processor(domain: Element, host: Host, iommu: bool) -> None:
    features = _add(domain, "features")
    if host.arch == "x86_64":
        _add(features, "acpi")
        _add(features, "apic")
    if iommu:
        _add(features, "ioapic", driver="qemu")  # Interrupt remapping needs it.
    if host.hypervisor.kvm:
        _add(domain, "cpu", mode="host-passthrough")
    else:
        # The oldest models that current numpy runs on: newer ones are slower to emulate.
        model = "Nehalem" if host.arch == "x86_64" else "cortex-a57"
        _add(_add(domain, "cpu", mode="custom", check="none"), "model", model, fallback="allow")


def _disks(devices: Element, vm: Vm, folder: Path) -> None:
    def disk(name: str, disk_format: str, target: str) -> Element:
        element = _add(devices, "disk", type="file", device="disk")
        _add(element, "driver", name="qemu", type=disk_format)
        # vnpu has set the owners. libvirt would also take over the user's image beneath the overlay.
        _add(_add(element, "source", file=folder / name), "seclabel", model="dac", relabel="no")
        _add(element, "target", dev=target, bus="virtio")
        return element

    if vm.spec.image:
        disk(vm_files.DISK, "qcow2", "vda")
    if vm.spec.has_guest_side:
        payload = disk(vm_files.PAYLOAD, "raw", "vdb")
        _add(payload, "readonly")
        _add(payload, "serial", vm_files.PAYLOAD_SERIAL)


def _vnpu(devices: Element, bus: int, granted: Slice) -> None:
    # Left alone, libvirt would put it behind a PCI bridge, in an IOMMU group with others.
    _add(devices, "controller", type="pci", index=bus, model="pcie-root-port")
    device = _add(devices, "shmem", name=f"vnpu-{granted.name}")
    _add(device, "model", type="ivshmem-doorbell")
    _add(device, "server", path=granted.attachment.path)
    _add(device, "msi", vectors=1, ioeventfd="off")
    _add(device, "address", type="pci", domain="0x0000", bus=f"{bus:#04x}", slot="0x00", function="0x0")
