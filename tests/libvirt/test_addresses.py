"""libvirt does not see a vfio-user device, and must still never give its place to another."""

import os
import subprocess

import pytest
from lxml import etree

from tests.support import workloads
from tests.support.machine import card_spec
from vnpu.libvirt.domxml import qemu_devices

pytestmark = pytest.mark.vfio_user
VM = f"vnpu-test-addresses-{os.getpid()}"


def test_libvirt_fills_the_bus_around_vnpus_ports_and_the_vm_starts(host, images):
    vm = workloads.vm(images, VM, "vfio-user", start=False, slices=[{"name": "a", "card": "npu0", "share": 10}])
    host.run("apply", host.spec({"cards": [card_spec()], "vms": [vm]}))
    domain = etree.fromstring(host.run("dumpxml", VM).stdout)
    for _ in range(100):
        etree.SubElement(domain.find("devices"), "controller", type="pci", model="pcie-root-port")
    subprocess.run(["virsh", "define", "/dev/stdin"], input=etree.tostring(domain), check=True)

    domain = etree.fromstring(host.run("dumpxml", VM).stdout)
    addresses = domain.xpath("devices/controller[@model='pcie-root-port']/address")
    libvirts = {int(address.get("slot"), 16) for address in addresses}
    ports = qemu_devices.listed(domain, qemu_devices.PORT_DRIVER).values()
    (ours,) = {int(port.properties["addr"].partition(".")[0], 16) for port in ports}
    assert min(libvirts) < ours < max(libvirts) and ours not in libvirts
    subprocess.run(["virsh", "start", "--paused", VM], check=True)
