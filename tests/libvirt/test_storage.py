"""What a user has written stays until they ask for just that to go. Real libvirt, with virsh at work beside vnpu."""

import os
import re
import shutil
from pathlib import Path

import pytest
from lxml import etree

from tests.support import disks
from tests.support.disks import definition, disk_of, exists, has_mark, mark, new_image, spec_of, virsh

pytestmark = pytest.mark.vm
ALL = "--remove-all-storage"
NIC = [{"bridge": "vnpu-none"}]


@pytest.fixture
def host():
    with disks.host_with_image() as item:
        yield item


def written(host, **vm):
    """The spec of a VM to whose disk 0x22 has been written."""
    spec = spec_of(host, **vm)
    host.run("apply", spec)
    mark(disk_of(host.vm), 0x22, 1)
    return spec


def is_whole(disk):
    return has_mark(disk, 0x11) and has_mark(disk, 0x22, 1)


@pytest.mark.parametrize("how", ["delete", "prune", "undefine", "virsh"])
def test_a_removed_vms_disk_is_kept_listed_taken_up_again_and_removed_when_asked(host, how):
    spec, disk = written(host), disk_of(host.vm)
    commands = {"delete": ("delete", spec), "undefine": ("undefine", host.vm)}
    commands["prune"] = ("apply", "--prune", host.spec({"name": "empty", "vms": []}, "empty.yaml"))
    if how == "prune":
        host.run("apply", "--adopt", spec := spec_of(host, origin="empty"))
    for _ in range(2):
        if how == "virsh":
            virsh("undefine", host.vm)
        else:
            assert f"Would remove {disk}" in host.run(*commands[how], ALL, "--dry-run").stdout
            assert f"Kept {disk}" in host.run(*commands[how]).stdout
        assert [(row["name"], row["files"]) for row in host.json("storage-list")] == [(f"vm/{host.vm}", [str(disk)])]
        assert not exists(host.vm) and is_whole(disk)
        if _ == 0:
            host.run("apply", spec)
            assert disk_of(host.vm) == disk and host.json("storage-list") == []
    assert host.json("storage-delete", f"vm/{host.vm}")["removed"] == [str(disk)]
    assert not disk.parent.exists()


def test_a_failed_apply_leaves_the_kept_disk_and_a_failed_prune_leaves_the_vm_running(host):
    spec, disk = written(host), disk_of(host.vm)
    host.run("delete", spec)
    host.run("apply", spec_of(host, start=True, networks=NIC), status=1)
    assert is_whole(disk) and host.names("storage-list") == [f"vm/{host.vm}"] and not exists(host.vm)
    host.run("apply", spec_of(host, start=True))
    host.run("apply", "--prune", ALL, spec_of(host, name=f"{host.vm}2", start=True, networks=NIC), status=1)
    assert host.json("dominfo", host.vm)["state"] == "running" and is_whole(disk) and host.json("storage-list") == []


def test_uefi_variables_are_kept_with_the_disk(host):
    spec = written(host, firmware="efi", start=False)
    host.run("start", host.vm)
    nvram = Path(etree.fromstring(virsh("dumpxml", host.vm).stdout).findtext("os/nvram"))
    host.run("destroy", host.vm)
    assert str(nvram) in host.json("undefine", host.vm)["kept"]
    kept = nvram.stat().st_ino
    host.run("apply", spec)
    host.run("start", host.vm)
    assert f">{nvram}<" in virsh("dumpxml", host.vm).stdout and nvram.stat().st_ino == kept
    assert str(nvram) in host.json("delete", spec, ALL)["removed"] and not nvram.exists()


@pytest.mark.parametrize("command", ["delete", "undefine"])
def test_a_saved_state_and_snapshots_each_take_their_own_flag(host, command):
    removal = command, written(host) if command == "delete" else written(host) and host.vm
    virsh("snapshot-create-as", host.vm, "before")
    host.run("start", host.vm)
    virsh("managedsave", host.vm)
    assert "--managed-save" in host.run(*removal, ALL, status=1).stderr
    assert "--snapshots-metadata" in host.run(*removal, "--managed-save", status=1).stderr
    planned = host.run(*removal, "--managed-save", "--snapshots-metadata", "--dry-run").stdout
    assert "remove the saved state" in planned and "remove the snapshot 'before'" in planned
    assert host.json("dominfo", host.vm)["managed_save"]
    host.run(*removal, "--managed-save", "--snapshots-metadata")
    assert not exists(host.vm)


def test_only_vnpus_own_files_go_and_none_that_another_domain_needs(host):
    spec, disk = written(host), disk_of(host.vm)
    notes, clone = disk.with_name("notes.txt"), host.folder / "clone.qcow2"
    notes.touch()
    disks.run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", disk, clone)
    disks.define(f"{host.vm}-clone", clone)
    assert host.json("delete", spec, ALL)["kept"] == [str(disk), str(notes)]
    host.run("apply", spec)
    assert disk_of(host.vm) != disk and is_whole(clone) and notes.exists()


def test_another_specs_vm_is_neither_changed_nor_deleted_nor_inherited(host):
    prod, disk = written(host, origin="prod"), disk_of(host.vm)
    staging = spec_of(host, "staging.yaml", "staging", memory="256MiB")
    for other in (staging, host.spec({"name": "prod", "vms": [{"name": host.vm, "existing": True}]}, "edit.yaml")):
        host.run("apply", other, status=2)
        assert not host.json("delete", other, ALL)["changed"] and exists(host.vm)
    host.run("delete", prod)
    assert "made by the spec 'prod'" in host.run("apply", staging, status=2).stderr
    assert not host.json("delete", staging, ALL)["changed"] and is_whole(disk)


def without_ports(name):
    """Any edit replaces a spare port that a hand-added device has taken."""
    return re.sub(
        r"<controller [^>]*'pcie-root-port'>.*?</controller>\s*", "", virsh("dumpxml", name).stdout, flags=re.S
    )


def test_an_edit_and_its_rollback_keep_the_snapshot_chain_and_what_was_added_by_hand(host):
    written(host, networks=[{"bridge": "first"}])
    virsh("snapshot-create-as", host.vm, "nightly", "--disk-only")
    virsh("attach-disk", host.vm, new_image(host.folder / "data.qcow2"), "vdd", "--subdriver", "qcow2", "--config")
    virsh("domiftune", host.vm, definition(host.vm).xpath("//mac/@address")[0], "--inbound", "100", "--config")
    overlay, before = disk_of(host.vm), without_ports(host.vm)
    much = {"cpu_share": 50, "emulator": "/usr/bin/qemu-system-x86_64", "firmware": "efi", "networks": NIC * 2}
    host.run("apply", spec_of(host, start=True, **much), status=1)
    assert without_ports(host.vm) == before
    spec = spec_of(host, networks=NIC * 2, disk="32MiB")
    host.run("apply", spec)
    assert disk_of(host.vm) == overlay and disk_of(host.vm, "vdd").name == "data.qcow2"
    assert '"virtual-size": 33554432' in disks.run("qemu-img", "info", "--output=json", overlay).stdout
    host.run("delete", spec, "--snapshots-metadata")
    host.run("apply", spec)
    assert disk_of(host.vm, "vdd").name == "data.qcow2"
    virsh("undefine", host.vm)
    host.run("apply", spec)
    assert disk_of(host.vm) == overlay and is_whole(overlay)


def test_a_disk_outlives_its_image_which_is_stored_once(host):
    spec, image = written(host), host.folder / "base.qcow2"
    host.run("apply", spec_of(host, "twin.yaml", name=f"{host.vm}2"))
    (first,), (second,) = (disk_of(name).parent.glob("base-*") for name in (host.vm, f"{host.vm}2"))
    assert first.samefile(second) and not first.stat().st_mode & 0o222
    image.rename(host.folder / "moved.qcow2")
    assert not host.json("apply", spec)["changed"]
    new_image(image, 0x99)
    host.run("apply", spec_of(host, image="moved.qcow2", start=True))
    assert "another image" in host.run("apply", spec_of(host), status=1).stderr
    assert is_whole(disk_of(host.vm))


def as_first_released(host):
    """Its disk rests on the user's own file."""
    disk = disk_of(host.vm)
    disks.run("qemu-img", "rebase", "-u", "-F", "qcow2", "-b", host.folder / "base.qcow2", disk)
    next(disk.parent.glob("base-*")).unlink()


@pytest.mark.parametrize("running", [False, True])
def test_a_disk_from_the_first_release_moves_off_the_users_file(host, running):
    written(host)
    as_first_released(host)
    virsh("snapshot-create-as", host.vm, "nightly", "--disk-only")
    if running:
        virsh("start", host.vm)
    host.run("list")
    new_image(host.folder / "newer.qcow2", 0x99).rename(host.folder / "base.qcow2")
    virsh("destroy", host.vm, check=running)
    host.run("start", host.vm)
    assert is_whole(disk_of(host.vm)) and "base.qcow2" not in virsh("dumpxml", host.vm).stdout


@pytest.mark.parametrize("fate", ["is gone", "has changed"])
def test_such_a_disk_is_mended_once_its_image_has_moved(host, fate):
    written(host)
    as_first_released(host)
    shutil.move(host.folder / "base.qcow2", host.folder / "moved.qcow2")
    if fate == "has changed":
        image = new_image(host.folder / "base.qcow2", 0x99)
        os.utime(image, (image.stat().st_mtime + 5,) * 2)
    assert fate in host.run("start", host.vm, status=5).stderr and fate in host.run("check", host.vm, status=1).stdout
    host.run("apply", spec_of(host, image="moved.qcow2", start=True))
    assert is_whole(disk_of(host.vm))


def test_a_renamed_domain_is_reported_and_then_followed_with_its_slices(host):
    host.card(lent=(10, "64MiB"))
    vm = {"agent": False, "slices": [{"name": "a", "share": 10}]}
    old, disk, new = written(host, **vm), disk_of(host.vm), f"{host.vm}-new"
    host.run("attach-slice", host.vm, "lent")
    assert "virsh domrename" in host.run("apply", "--prune", spec_of(host, name=new, **vm), status=2).stderr
    virsh("domrename", host.vm, new)
    assert (
        "renamed" in host.run("apply", spec_of(host, **vm), status=2).stderr + host.run("check", new, status=1).stdout
    )
    host.run("apply", "--prune", spec_of(host, name=new, start=True, **vm))
    assert {row["owner"] for row in host.json("slice-list")} == {f"vm/{new}"} and not host.json("apply", old)["changed"]
    host.run("apply", spec_of(host, "again.yaml"))
    assert disk_of(new) == disk != disk_of(host.vm) and is_whole(disk)
