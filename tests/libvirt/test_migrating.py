"""A real card on its way to another host. We have none that can migrate, so QEMU's words are from its source."""

import libvirt_qemu
import pytest
from lxml import etree

from tests.support.rig import CARD
from vnpu.libvirt import migration
from vnpu.libvirt.domxml import edit, facts
from vnpu.libvirt.steps import EditDomain
from vnpu.types.domain import Device, DomainConfig
from vnpu.types.errors import VnpuError
from vnpu.types.records import Attachment

BARE = """<domain type='kvm'><name>vm</name><memory>65536</memory><vcpu>1</vcpu>
<os><type arch='x86_64' machine='q35'>hvm</type></os><devices/></domain>"""
MDEVS = [f"{number:08}-0000-0000-0000-000000000000" for number in range(2)]


def config(vfs, mdev):
    cards = [Device(name, "card", Attachment("pci", at, functions=(at,)), at) for name, at in vfs.items()]
    return DomainConfig((*cards, Device("m", "card", Attachment("mdev", mdev), mdev)))


def test_the_guest_finds_the_other_hosts_devices_where_it_had_its_own():
    here = config({"a": "0000:81:00.1", "b": "0000:81:00.2"}, MDEVS[0])
    there = config({"b": "0000:81:00.1", "a": "0000:c1:00.4"}, MDEVS[1])
    live = edit.apply(BARE, here)
    before = etree.fromstring(live)
    after = etree.fromstring(migration.as_there(EditDomain("", "", here), live, there))
    members = {element: member for member, element in (facts.hostdevs(after) | facts.mdevs(after)).items()}
    assert [members[own] for own in after.findall("devices/hostdev")] == ["0000:c1:00.4", "0000:81:00.1", MDEVS[1]]
    for path in ("devices/hostdev/address", "devices/controller"):
        assert [own.items() for own in after.findall(path)] == [own.items() for own in before.findall(path)]


@pytest.mark.parametrize(
    ("reason", "is_refused"),
    [
        ("VFIO device doesn't support migration", True),
        (f"{CARD}: VFIO migration is not supported in kernel", True),
        ("Migration is disabled when using feature 'peer mode' in device 'ivshmem'", False),
    ],
)
def test_qemu_is_asked_whether_a_card_can_be_saved(rig, monkeypatch, reason, is_refused):
    rig.kernel.add(CARD)
    rig.give().create()
    answer = f'{{"return": {{"blocked-reasons": ["{reason}"]}}}}'
    monkeypatch.setattr(libvirt_qemu, "qemuMonitorCommand", lambda *_: answer)
    monkeypatch.setattr("vnpu.manager.parking.check_can_stream", lambda *_: None)
    if not is_refused:
        assert rig.run("managedsave", "vm-a", "--dry-run") == "Would save VM 'vm-a'\n"
        return
    with pytest.raises(VnpuError, match=r"its slice 'a' cannot save the device's state. It can move only stopped"):
        rig.run("migrate", "vm-a", "qemu+ssh://localhost/system", "--live")
    assert rig.run("domstate", "vm-a") == "running\n"
