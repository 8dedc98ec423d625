"""Faults of kernels, drivers and cards, which the lab's healthy devices never show."""

import errno
import json
import os
import threading

import pytest

from tests.support.imagined import hostdev
from tests.support.rig import CARD, URI
from vnpu.libvirt import domains
from vnpu.linux import device_use, kernel, sysfs
from vnpu.manager import Manager
from vnpu.manager.watch import Watcher
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.records import Slice
from vnpu.types.spec import SliceSpec, Spec

AUDIO, OTHER = "0000:01:00.1", "0000:02:00.0"
VF = "--via", "sriov"


def counts(rig):
    return [value for name, value in rig.kernel.writes if name == "sriov_numvfs"]


@pytest.fixture
def nic(rig):
    rig.kernel.add(CARD, vfs=8, ids="8086:1572", kind=0x020000)
    return rig


def test_the_count_goes_by_way_of_0_and_never_changes_under_a_vf(nic):
    for count in (8, 4, 4):
        nic.run("card-set", CARD, "--vfs", count)
    nic.cut("a", *VF)
    with pytest.raises(DoesNotFit, match=r"while the slice 'a' has 0000:01:01\.0"):
        nic.run("card-set", CARD, "--vfs", 2)
    nic.run("slice-delete", "a")
    with nic.holding("0000:01:01.3"), pytest.raises(VnpuError, match=r"0000:01:01\.3 is in use: process 77"):
        nic.run("card-set", CARD, "--vfs", 2)
    assert counts(nic) == ["8", "0", "4"]


def test_vfs_that_cannot_be_made_are_explained(nic):
    with pytest.raises(BadInput, match="at most 8 VFs, not 9"):
        nic.run("card-set", CARD, "--vfs", 9)
    nic.kernel.failures["sriov_numvfs"] = errno.ENOENT
    with pytest.raises(NotReady, match="its driver, host, has no SR-IOV support"):
        nic.cut("a", *VF)
    nic.kernel.bind(CARD, None)
    with pytest.raises(NotReady, match="has no driver"):
        nic.cut("a", *VF)


def test_late_vfs_are_waited_for_and_missing_ones_counted(nic):
    nic.kernel.vf_limit = 5
    with pytest.raises(NotReady, match="Only 5 of 8 VFs"):
        nic.cut("a", *VF)
    assert counts(nic) == ["8", "0"]
    nic.kernel.vf_delay, nic.kernel.vf_limit = 0.2, None
    assert nic.kernel.driver(nic.cut("a", *VF)["topology"]["path"]) == "vfio-pci"


def test_a_held_pf_blocks_its_vfs_and_a_held_vf_its_pf(nic):
    nic.cut("vf", *VF)
    with pytest.raises(DoesNotFit):
        nic.give()
    nic.run("slice-delete", "vf")
    domain = nic.give(name="b")
    with pytest.raises(VnpuError, match="has no sriov"):
        nic.cut("vf", *VF)
    domain.undefine()
    assert nic.cut("vf", *VF)["state"] == "available" and nic.kernel.driver(CARD) == "host"


def test_vfs_that_others_made_are_shared_with_them_and_kept(nic):
    nic.kernel.make_vfs(nic.kernel.folder(CARD), 2)
    nic.domain(devices=hostdev(1).replace("slot='0x00'", "slot='0x01'"))
    assert nic.cut("a", *VF)["topology"]["path"] == "0000:01:01.1"
    with pytest.raises(DoesNotFit, match="1 of VFs"):
        nic.cut("b", *VF)
    nic.run("slice-delete", "a")
    assert counts(nic) == []


def test_a_card_that_changed_while_it_was_read_is_read_again(nic):
    slow = Manager(nic.layout, URI)
    nic.kernel.make_vfs(nic.kernel.folder(CARD), 2)  # As another command's eight appear, one by one.
    assert slow.found_cards
    nic.kernel.make_vfs(nic.kernel.folder(CARD), 0)
    nic.cut("first", *VF)
    slow.apply(Spec(slices=(SliceSpec("second", CARD, via="sriov"),)))
    assert [row["share"] for row in nic.json("slice-list")] == [12.5, 12.5]


def test_real_cards_are_claimed_in_one_ledger(nic):
    second = "--state-dir", nic.folder / "second"
    nic.cut("a", *VF)
    with pytest.raises(NotReady, match=f"claimed in {nic.layout.state}"):
        nic.run(*second, "slice-create", "b", "--card", CARD, *VF)
    nic.run("slice-delete", "a")
    assert nic.json(*second, "slice-create", "b", "--card", CARD, *VF)["changed"]


def test_an_alias_for_vfs_gets_them_made(nic):
    (nic.folder / "settings").write_text("aliases: [{name: vf, vendor_id: 8086, product_id: aa, device_type: type-VF}]")
    spec = nic.spec(
        vms=[{"name": nic.domain().name(), "existing": True, "properties": {"pci_passthrough:alias": "vf:2"}}]
    )
    nic.run("--settings", nic.folder / "settings", "apply", spec)
    assert [row["topology"]["path"] for row in nic.json("slice-list")] == ["0000:01:01.0", "0000:01:01.1"]
    assert not nic.json("--settings", nic.folder / "settings", "apply", spec)["changed"]


def test_the_group_is_bound_override_first_reset_and_given_back(rig):
    rig.kernel.add(CARD, "nvidia", group=1, ids="1002:740f")
    rig.kernel.add(AUDIO, "snd_hda_intel", group=1, kind=0x040300)
    rig.kernel.add("0000:00:01.0", "pcieport", group=1, kind=0x060400)
    before = rig.kernel.state()
    assert rig.give().XMLDesc().count("managed='no'") == 2
    assert rig.kernel.writes[:3] == [("driver_override", "vfio-pci"), ("unbind", CARD), ("drivers_probe", CARD)]
    assert [rig.kernel.driver(address) for address in (CARD, AUDIO, "0000:00:01.0")] == [
        "vfio-pci",
        "vfio-pci",
        "pcieport",
    ]
    rig.run("delete", rig.folder / "spec.yaml")
    assert rig.kernel.writes.count(("reset", "1")) == 2 and rig.kernel.state() == before


def test_a_detached_slice_is_taken_back_by_its_spec_or_deleted_with_it(rig):
    rig.kernel.add(CARD)
    rig.give()
    for verb, slices, driver in (("apply", ["a"], "vfio-pci"), ("delete", [], "host")):
        rig.run("detach-slice", "vm-a", "a")
        assert rig.kernel.driver(CARD) == "host"
        rig.run(verb, rig.folder / "spec.yaml")
        assert ([row["name"] for row in rig.json("slice-list")], rig.kernel.driver(CARD)) == (slices, driver)


def test_a_failed_bind_puts_the_old_driver_back(rig):
    rig.kernel.add(CARD)
    before, rig.kernel._drivers_probe = rig.kernel.state(), lambda *_: None
    with pytest.raises(VnpuError, match="vfio-pci did not take"):
        rig.give()
    assert rig.kernel.state() == before and rig.json("slice-list") == []


@pytest.mark.parametrize("driver", ["vfio-pci", "nvgrace_gpu_vfio_pci"])
def test_a_device_that_vfio_has_already_is_never_rebound(rig, driver):
    rig.kernel.add(CARD, driver)
    rig.give()
    rig.run("delete", rig.folder / "spec.yaml")
    assert (rig.kernel.writes, rig.kernel.driver(CARD)) == ([("reset", "1")], driver)


def test_an_open_device_is_refused_before_any_write(rig):
    rig.kernel.add(CARD)
    with rig.holding(CARD), pytest.raises(VnpuError, match=r"process 77 \(.+\) has /dev/accel0 open"):
        rig.give()
    assert rig.kernel.writes == []


def test_the_hosts_disks_and_routes_are_traced_to_their_devices(rig):
    for address in (CARD, OTHER):
        rig.kernel.add(address)
    first, second = (rig.kernel.folder(address).relative_to(rig.kernel.root) for address in (CARD, OTHER))
    rig.kernel.link("class/block/nvme0n1p2", "devices/virtual/nvme-subsystem/nvme-subsys0/nvme0n1/nvme0n1p2")
    rig.kernel.link("devices/virtual/nvme-subsystem/nvme-subsys0/nvme0", first / "nvme/nvme0")
    rig.kernel.link("class/net/bond0/lower_eth0", second / "net/eth0")
    rig.kernel.write(rig.proc / "self", mountinfo="30 1 0:26 / /data rw shared:1 - btrfs /dev/nvme0n1p2 rw")
    rig.kernel.write(rig.proc / "net", route="Iface\nbond0 00000000 0100A8C0 0003 0 0 0 00000000 0 0 0")
    assert device_use.used_by_host(rig.kernel.root) == {
        CARD: "it holds the disk mounted at /data",
        OTHER: "it carries the default route of the host, through bond0",
    }
    with pytest.raises(VnpuError, match="mounted at /data"):
        rig.give()


def test_a_write_that_blocks_times_out_and_errors_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel, "WRITE_TIMEOUT", 0.2)
    os.mkfifo(tmp_path / "unbind")
    with pytest.raises(NotReady, match="has not finished writing"):
        kernel.write(tmp_path / "unbind", CARD)
    with pytest.raises(FileNotFoundError):
        kernel.write(tmp_path / "absent", 1)


def test_other_commands_go_on_while_a_write_blocks(rig):
    for address in (CARD, OTHER):
        rig.kernel.add(address)
    unbind, made = rig.kernel._unbind, []

    def slow(*arguments):
        made.append(rig.cut("meanwhile", "--share", 100, card=OTHER)["state"])
        unbind(*arguments)

    rig.kernel._unbind = slow
    rig.give()
    assert made == ["available"]


def test_a_card_that_dies_in_its_reset_is_never_given_again(rig):
    rig.kernel.add(CARD, group=1)
    rig.kernel.add(AUDIO, group=1, kind=0x040300)
    (rig.kernel.folder(AUDIO) / "reset").unlink()
    rig.kernel.fatal_resets.add(CARD)
    rig.give()
    rig.run("delete", rig.folder / "spec.yaml")
    assert "reads as all ones" in rig.json("card-info", CARD)["problem"]
    with pytest.raises(DoesNotFit, match="has failed"):
        rig.give(name="b")


@pytest.mark.parametrize("fault", ["fails", "is missing"])
@pytest.mark.parametrize("how", [("--share", 100), VF], ids=["whole", "vf"])
def test_what_was_not_reset_goes_to_no_other_tenant_until_it_is(rig, how, fault):
    rig.kernel.add(CARD, vfs=1, ids="8086:0001")
    function = rig.cut("a", *how)["specification"]["instance"] or CARD
    rig.domain("first"), rig.domain("second")
    rig.run("attach-slice", "first", "a")
    if fault == "fails":
        rig.kernel.failures["reset"] = errno.EIO
    else:
        (rig.kernel.folder(function) / "reset").unlink()
    rig.run("detach-slice", "first", "a")
    with pytest.raises(DoesNotFit, match="could not be reset after the VM 'first'"):
        rig.run("attach-slice", "second", "a")
    if fault == "fails":
        with pytest.raises(NotReady, match="cannot reset"):
            rig.run("card-enable", CARD)
        rig.kernel.failures.clear()
    assert rig.json("card-enable", CARD)["changed"]
    rig.run("attach-slice", "second", "a")


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_function_whose_reset_turns_out_to_be_none_is_reset_with_its_bus(rig, is_alone):
    """As the lab's kernel answers for the first function of two."""
    rig.kernel.add("0000:00:01.0", "pcieport", kind=0x060400)
    rig.kernel.add(CARD, group=1, behind=["0000:00:01.0"])
    rig.kernel.add(
        AUDIO if is_alone else "0000:01:01.0", group=1 if is_alone else 2, kind=0x040300, behind=["0000:00:01.0"]
    )
    rig.kernel.failures["reset"] = errno.ENOTTY
    rig.give()
    rig.run("delete", rig.folder / "spec.yaml")
    assert rig.json("card-info", CARD)["state"] == ("available" if is_alone else "unavailable")


@pytest.mark.parametrize("one_group", [False, True])
def test_an_apus_usb_controller_stays_with_the_host(rig, one_group):
    usb, place = "0000:01:00.3", {"group": 1} if one_group else {}
    rig.kernel.add(CARD, "amdgpu", ids="1002:164e", kind=0x030000, boot_vga=0, **place)
    rig.kernel.add(AUDIO, "snd_hda_intel", ids="1002:1640", kind=0x040300, **place)
    rig.kernel.add(usb, "xhci_hcd", ids="1022:15b6", kind=0x0C0330, **place)
    if one_group:
        with pytest.raises(DoesNotFit, match=f"shares IOMMU group 1 with {usb}"):
            rig.give()
    else:
        assert rig.give().XMLDesc().count("<hostdev") == 2
    assert rig.kernel.driver(usb) == "xhci_hcd"


def test_a_copy_of_a_domain_does_not_start_on_the_originals_card(rig):
    rig.kernel.add(CARD)
    rig.give()
    copy = rig.domain("copy", hostdev(1))
    with pytest.raises(VnpuError, match="slice 'a', which is not its own"):
        rig.run("start", "copy")
    assert not copy.isActive()


def test_another_card_at_the_same_address_is_left_alone(rig):
    rig.kernel.add(CARD)
    rig.give()
    rig.kernel.reboot()
    rig.kernel.write(rig.kernel.folder(CARD), device="0xd801")
    for command in (["restore"], ["start", "vm-a"], ["apply", rig.folder / "spec.yaml"]):
        with pytest.raises(NotReady, match="is now 19e5:d801"):
            rig.run(*command)
    assert "was 19e5:d500" in rig.json("slice-info", "a")["problem"]
    rig.run("delete", rig.folder / "spec.yaml")
    assert rig.kernel.writes == []


def test_a_release_that_fails_is_quarantined_until_the_card_is_enabled(rig):
    rig.kernel.add(CARD)
    rig.give()
    rig.kernel.failures["bind"] = errno.ENODEV
    with pytest.raises(VnpuError, match="card-enable pci_0000_01_00_0"):
        rig.run("delete", rig.folder / "spec.yaml")
    with pytest.raises(VnpuError, match=r"did not take 0000:01:00\.0 back"):
        rig.give(name="b")
    rig.kernel.failures.clear()
    rig.run("card-enable", CARD)
    assert rig.kernel.driver(CARD) == "host"


def test_a_libvirt_that_cannot_be_reached_frees_nothing(rig, monkeypatch):
    rig.kernel.add(CARD)
    rig.give().undefine()
    with monkeypatch.context() as patch:
        patch.setattr(domains, "is_running", lambda _: False)
        assert [row["name"] for row in rig.json("slice-list")] == ["a"]
    assert rig.json("slice-list") == [] and rig.kernel.driver(CARD) == "host"


def test_only_the_owner_hears_of_a_failure(rig):
    for address in (CARD, OTHER):
        rig.kernel.add(address)
    domains_by_slice, told = {"a": rig.give(), "b": rig.give(OTHER, "b")}, []
    for domain in domains_by_slice.values():
        domain.create()
    (rig.kernel.folder(CARD) / "config").write_bytes(b"\xff" * 64)
    watcher = Watcher(told.append)
    for _ in range(2):
        watcher.look(Manager(rig.layout, URI), appeared=False)
    assert [event[:3] for event in told] == [("a", "vm/vm-a", "unavailable")]
    assert ["It has failed" in domain.XMLDesc() for domain in domains_by_slice.values()] == [True, False]


def test_doctor_covers_the_iommu_and_its_groups(rig):
    def findings():
        return {
            load["check"]: load["detail"]
            for load in json.loads(rig.run("doctor", "--json"))
            if load["status"] == "warning"
        }

    rig.kernel.add(CARD, group=None)
    assert "intel_iommu=on" in findings()["iommu"]
    for address in ("0000:03:00.0", "0000:04:00.0"):
        rig.kernel.add(address, group=9)
    assert "shares IOMMU group 9 with 0000:04:00.0" in findings()["groups"]


def test_a_delete_ends_only_once_the_card_is_back_even_if_the_watcher_gives_it_back(rig, monkeypatch):
    rig.kernel.add(CARD)
    driver = rig.kernel.folder(CARD) / "driver"
    own_driver, tidy, unbind = sysfs.link_name(driver), Manager._tidy, rig.kernel._unbind
    rig.give()
    watcher = threading.Thread(target=lambda: Manager(rig.layout, URI).recover())
    unbinding, deleted = threading.Event(), threading.Event()

    def slow(*arguments):
        unbinding.set()
        deleted.wait(1)
        unbind(*arguments)

    def overtaken(manager, *arguments, **options):
        if watcher.ident is None and not manager.records(Slice):
            watcher.start()
            assert unbinding.wait(20)
        tidy(manager, *arguments, **options)

    rig.kernel._unbind = slow
    monkeypatch.setattr(Manager, "_tidy", overtaken)
    rig.run("delete", rig.folder / "spec.yaml")
    found = sysfs.link_name(driver)
    deleted.set()
    watcher.join()
    assert found == own_driver
