"""The keys of a production VM, against real libvirt. No guest boots."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from lxml import etree

from tests.support.machine import card_spec, eventually
from vnpu.api import Host
from vnpu.linux.machine import default_uri

pytestmark = pytest.mark.vm
NAME = f"vnpu-test-equipped-{os.getpid()}"
FRAGMENT = """
<clock offset='localtime'/>  <!-- For Windows. -->
<features><vmcoreinfo state='on'/></features>
<devices><watchdog model='i6300esb' action='reset'/></devices>
"""


def virsh(*arguments):
    return subprocess.check_output(["virsh", "-q", "-c", default_uri(), *map(str, arguments)], text=True)


@pytest.fixture
def pool(host):
    (folder := host.folder / "pool").mkdir()
    host.folder.chmod(0o711)
    virsh("pool-create-as", NAME, "dir", "--target", folder)
    yield folder
    host.delete_everything()
    virsh("pool-destroy", NAME)


def apply(host, *options, status=0, **keys):
    vm = {"name": NAME, "memory": "128MiB", "start": False, **keys}
    return host.run("apply", host.spec({"name": "equipped", "vms": [vm]}), *options, status=status)


def domain(host, name=NAME):
    return etree.fromstring(host.run("dumpxml", name, "--inactive").stdout)


def test_every_key_reaches_a_vm_that_starts_and_leaves_it_again(host, pool):
    for name in ("install.iso", "mine.raw"):
        (host.folder / name).write_bytes(bytes(1 << 20))
    disks = [{"name": "data", "size": "8MiB"}, {"name": "pooled", "size": "8MiB", "pool": NAME}]
    disks += [{"name": "mine", "path": "mine.raw", "format": "raw", "read_only": True}]
    keys = {"disks": disks, "cdrom": "install.iso", "graphics": "vnc", "tpm": True, "xml": FRAGMENT, "autostart": True}
    keys |= {"cpu_model": "Westmere", "machine": "pc-q35-6.2", "virt_type": "qemu"}
    apply(host, start=True, **keys)
    assert '"changed": false' in apply(host, "--json", start=True, **keys).stdout
    assert [row["target"] for row in host.json("domblklist", NAME)] == ["vdd", "vde", "vdf", "sda"]
    assert host.json("dominfo", NAME)["autostart"] and host.run("domstate", NAME).stdout == "running\n"
    optional = ["devices/disk", "devices/graphics", "devices/tpm", "devices/watchdog", "features/vmcoreinfo"]
    optional += ["clock[@offset='localtime']", "cpu[model='Westmere']", "os/type[@machine='pc-q35-6.2']"]
    assert [path for path in optional if domain(host).find(path) is None] == []
    host.run("destroy", NAME)
    apply(host, autostart=False, virt_type="qemu")
    assert [path for path in optional if domain(host).find(path) is not None] == []
    apply(host, **keys)
    assert [path for path in optional if domain(host).find(path) is None] == []


def test_its_disks_are_kept_until_that_is_asked_for_and_the_users_own_always(host, pool):
    (own := host.folder / "mine.raw").write_bytes(bytes(1 << 20))
    made = [{"name": "data", "size": "8MiB"}, {"name": "pooled", "size": "8MiB", "pool": NAME}]
    disks = [*made, {"name": "mine", "path": "mine.raw", "format": "raw"}]
    apply(host, disks=disks)
    files = [Path(host.json("domblklist", NAME)[0]["source"]), *pool.iterdir()]
    for file in files:
        subprocess.run(["qemu-io", "-c", "write -q -P 7 0 4k", file], check=True)
    assert "can only grow" in apply(host, disks=[made[0] | {"size": "4MiB"}], status=2).stderr
    assert set(host.json("undefine", NAME)["kept"]) == set(map(str, files))
    apply(host, disks=[disk | {"size": "16MiB"} for disk in made])
    for file in files:
        subprocess.run(["qemu-io", "-c", "read -q -P 7 0 4k", "-c", "read -q 15M 4k", file], check=True)
    apply(host)
    host.run("undefine", NAME, "--remove-all-storage")
    assert [file.exists() for file in (*files, own)] == [False, False, True]


def test_its_screen_changes_in_place_and_has_no_port(host):
    for kind in ("vnc", "spice"):
        apply(host, graphics=kind)
        assert domain(host).xpath("devices/graphics/@type | devices/graphics/listen/@type") == [kind, "socket"]


def test_vlans_change_in_place(host):
    apply(host, networks=[{"bridge": "br0", "ovs": True, "vlan": 10}])
    address = domain(host).find("devices/interface/address").items()
    apply(host, networks=[{"bridge": "br0", "ovs": True, "vlan": [20, 21]}])
    assert domain(host).xpath("devices/interface/vlan/tag/@id") == ["20", "21"]
    assert domain(host).find("devices/interface/address").items() == address


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"xml": "<vcpu>9</vcpu>"}, "cannot set <vcpu>"),
        ({"xml": "<clock>"}, "not well formed"),
        ({"disks": [{"name": "d", "path": "/etc/hostname"}]}, "Give the `format`"),
        ({"machine": "pc-i440fx-7.2"}, "no PCI Express"),
        ({"secure_boot": True, "firmware": "bios"}, "needs UEFI"),
    ],
)
def test_refusals(host, keys, said):
    assert said in apply(host, status=2, **keys).stderr


def test_a_missing_pool_leaves_nothing(host):
    assert (
        "no active storage pool 'nope'"
        in apply(host, status=3, disks=[{"name": "d", "size": "1MiB", "pool": "nope"}]).stderr
    )
    assert host.records() == {}


def test_secure_boot(host):
    apply(host, secure_boot=True)
    assert domain(host).xpath("os/firmware/feature[@enabled='yes']/@name") == ["enrolled-keys", "secure-boot"]
    assert "were made with Secure Boot" in apply(host, status=2, secure_boot=False, firmware="efi").stderr


def test_a_renamed_vm_keeps_its_slice_its_disk_and_its_spec(host):
    vm = {"name": NAME, "memory": "128MiB", "start": False, "disks": [{"name": "d", "size": "1MiB"}]}
    spec = {"name": "equipped", "cards": [card_spec()], "vms": [vm | {"slices": [{"name": "a", "share": 10}]}]}
    host.run("apply", host.spec(spec))
    disks = host.json("domblklist", NAME)
    host.run("domrename", NAME, f"{NAME}-new")
    assert (host.json("slice-info", "a")["owner"], host.json("domblklist", f"{NAME}-new")) == (f"vm/{NAME}-new", disks)
    spec["vms"][0]["name"] += "-new"
    assert not host.json("apply", host.spec(spec))["changed"]


@pytest.fixture
def original(host):
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "image.qcow2", "8M"], cwd=host.folder, check=True)
    vm = {"name": NAME, "memory": "128MiB", "start": False, "image": "image.qcow2", "agent": False, "firmware": "efi"}
    vm |= {
        "disks": [{"name": "d", "size": "1MiB"}],
        "networks": [{"bridge": "br0"}],
        "slices": [{"name": "a", "share": 10}],
    }
    host.run("apply", host.spec({"cards": [card_spec()], "vms": [vm]}))


def test_a_clone_has_the_data_and_the_edits_and_nothing_else_of_its_original(host, original):
    for row in host.json("domblklist", NAME):
        subprocess.run(["qemu-io", "-c", "write -q -P 7 0 4k", row["source"]], check=True)
    virsh("attach-interface", NAME, "bridge", "br1", "--config")
    host.run("clone", NAME, "copy")
    macs = [domain(host, name).xpath("devices/interface/mac/@address") for name in (NAME, "copy")]
    assert len({*macs[0], *macs[1]}) == len(macs[0] + macs[1]) == 4
    host.run("undefine", NAME, "--remove-all-storage")
    assert [(row["name"], row["share"], row["owner"]) for row in host.json("slice-list")] == [("copy-a", 10, "vm/copy")]
    assert NAME not in host.run("dumpxml", "copy").stdout
    for row in host.json("domblklist", "copy"):
        subprocess.run(["qemu-io", "-c", "read -q -P 7 0 4k", row["source"]], check=True)
    host.run("check", "copy")


def test_the_api_copies_renames_pauses_and_saves(host):
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "image.qcow2", "8M"], cwd=host.folder, check=True)
    apply(host, image="image.qcow2", agent=False)
    api, name, file = Host(state_dir=host.layout.state), f"{NAME}-new", host.folder / "state.saved"
    api.clone(NAME, f"{NAME}-copy")
    api.rename(f"{NAME}-copy", name)
    steps = [(api.start, "running"), (api.suspend, "paused"), (api.resume, "running"), (api.save, "shut off")]
    steps += [
        (api.start, "running"),
        (lambda vm: api.save(vm, file), "shut off"),
        (lambda _: api.wake(file), "running"),
    ]
    for step, state in steps:
        assert step(name).changed
        assert virsh("domstate", name).strip() == state
    assert not api.resume(name).changed
    api.create_snapshot(name, "then")
    api.suspend(name)
    api.revert_snapshot(name, "then")
    assert ([snapshot.name for snapshot in api.snapshots(name)], virsh("domstate", name).strip()) == (
        ["then"],
        "running",
    )
    api.delete_snapshot(name, "then")
    assert virsh("snapshot-list", name, "--name").strip() == ""


def test_a_vm_is_not_woken_onto_a_disk_that_has_changed(host):
    apply(host, disks=[{"name": "d", "size": "1MiB"}], start=True)
    file = host.folder / "state.saved"
    host.run("save", NAME, file)
    time.sleep(1.1)
    subprocess.run(["qemu-io", "-c", "write -q 0 4k", host.json("domblklist", NAME)[0]["source"]], check=True)
    assert "has changed since" in host.run("wake", file, status=1).stderr
    assert virsh("domstate", NAME).strip() == "shut off"
    host.run("wake", file, "--force")
    assert virsh("domstate", NAME).strip() == "running"


def test_the_daily_commands_of_virsh(host):
    apply(host, start=True, disks=[{"name": "d", "size": "1MiB"}])
    api = Host(state_dir=host.layout.state)
    assert (api.state(NAME), [disk.target for disk in api.disks(NAME)], api.addresses(NAME)) == ("running", ["vdd"], [])
    watch = ["virsh", "-c", default_uri(), "event", NAME, "reboot", "--timeout", "60"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as events:
        eventually(lambda: host.run("reset", NAME) and events.poll() is not None)
        assert "event 'reboot'" in events.stdout.read()
    (editor := host.folder / "editor").write_text("#!/bin/sh\nsed -i 's|</name>|&<title>mine</title>|' \"$1\"\n")
    editor.chmod(0o755)
    subprocess.run([*host.command, "edit", NAME], env=os.environ | {"VISUAL": str(editor)}, check=True)
    assert domain(host).findtext("title") == "mine"
    assert "`virsh domjobinfo` works" in host.run("domjobinfo", NAME, status=2).stderr


def test_a_copy_that_virt_clone_made_is_mended(host, original):
    copy = f"{NAME}-copy"
    subprocess.run(["virt-clone", "--connect", default_uri(), "-o", NAME, "-n", copy, "--auto-clone"], check=True)
    try:
        assert "stale-slice" in host.run("check", copy, status=1).stdout
        host.run("check", copy, "--fix")
        assert domain(host, copy).xpath("devices/shmem | metadata/*/*[@card]") == []
        assert host.json("slice-info", "a")["owner"] == f"vm/{NAME}"
    finally:
        files = domain(host, copy).xpath("devices/disk[not(readonly)]/source/@file")
        virsh("undefine", copy, "--nvram")
        for file in files:
            os.unlink(file)


@pytest.mark.parametrize("then", ["without", "with"])
def test_a_reverted_vm_gets_the_slices_that_it_has_now(host, then):
    host.card(a=(10, "64MiB"))
    apply(host, disks=[{"name": "d", "size": "1MiB"}])
    first, second = ("detach-slice", "attach-slice")[:: 1 if then == "without" else -1]
    host.run(first, NAME, "a", status=None)
    virsh("snapshot-create-as", NAME, "then")
    host.run(second, NAME, "a")
    for is_by_virsh in (True, False):
        if is_by_virsh:
            virsh("snapshot-revert", NAME, "then")
            host.run("check", NAME, status=1)
            host.run("check", NAME, "--fix")
        else:
            host.run("snapshot-revert", NAME, "then")
        assert len(domain(host).findall("devices/shmem")) == (then == "without")
        assert host.json("slice-info", "a")["owner"] == (f"vm/{NAME}" if then == "without" else None)
        host.run("check", NAME)
    host.run("snapshot-delete", NAME, "then")
