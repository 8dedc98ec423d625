"""Flavors, keypairs and images, and what a host offers Placement."""

import gzip
import json
import subprocess
from dataclasses import replace

import pytest
import yaml

from tests.support.rig import CARD, URI
from vnpu.fleet import demand, inventory
from vnpu.libvirt import image_store
from vnpu.manager.target import Target
from vnpu.types.catalog import Flavor
from vnpu.types.errors import BadInput, NotFound
from vnpu.types.settings import Settings
from vnpu.types.spec import DeviceMatch

PROPERTIES = {"hw:cpu_policy": "dedicated", "pci_passthrough:alias": "a100:2, nic:1", "quota:disk_read_iops_sec": "10"}
EXPORTED = {
    "OS-FLV-DISABLED:disabled": False,
    "OS-FLV-EXT-DATA:ephemeral": 0,
    "access_project_ids": None,
    "description": None,
    "disk": 40,
    "id": "7",
    "name": "GPU large (2\N{MULTIPLICATION SIGN}A100)",
    "os-flavor-access:is_public": True,
    "properties": PROPERTIES,
    "ram": 8192,
    "rxtx_factor": 1.0,
    "swap": "",
    "vcpus": 4,
}
AS_ONE_LINE = ", ".join(f"{key}='{value}'" for key, value in PROPERTIES.items())
EXPORTS = {
    "json": json.dumps(EXPORTED, indent=2).encode(),
    "yaml": yaml.safe_dump(EXPORTED).encode(),
    "an older client's": json.dumps(EXPORTED | {"properties": AS_ONE_LINE}).encode(),
    "a newer client's": json.dumps(EXPORTED | {"swap": 0, "access_project_ids": ["p1"]}).encode(),
    "PowerShell's": json.dumps(EXPORTED, indent=2).replace("\n", "\r\n").encode("utf-16"),
}


def export(rig, **changes):
    path = rig.folder / f"flavor-{len(list(rig.folder.iterdir()))}.json"
    path.write_text(json.dumps(EXPORTED | changes))
    return path


@pytest.mark.parametrize("form", EXPORTS)
def test_an_exported_flavor_imports_as_it_is(rig, form, caplog):
    (rig.folder / "exported").write_bytes(EXPORTS[form])
    rig.run("flavor-import", rig.folder / "exported")
    sizes = {"vcpus": 4, "memory": 8 << 30, "disk": 40 << 30}
    rest = {"properties": PROPERTIES, "without_effect": ["quota:disk_read_iops_sec"], "description": None}
    assert rig.json("flavor-list") == [{"name": EXPORTED["name"], **sizes, **rest}]
    (warning,) = caplog.messages
    assert warning.endswith("have no effect: quota:disk_read_iops_sec")


def test_disks_that_vnpu_does_not_make_are_warned_of(rig, caplog):
    rig.run("flavor-import", export(rig, swap=512, properties=""))
    assert ["asks for swap" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"ram": "lots"}, "lots"),
        ({"name": "good"}, "Two of the files"),
        ({"properties": {"hw:cpu_policy": "pinned"}}, "dedicated"),
        ({"properties": {"vnpu:shares": "5"}}, "vnpu:share"),
        ({"properties": {"vnpu:memory": "1GiB"}}, "either vnpu:share or vnpu:template"),
        ({"properties": "hw:cpu_policy=shared"}, "neither a mapping"),
    ],
)
def test_one_bad_flavor_keeps_all_out(rig, changes, complaint):
    with pytest.raises(BadInput, match=complaint):
        rig.run("flavor-import", export(rig, name="good"), export(rig, **changes))
    assert rig.json("flavor-list") == []


def test_a_flavor_is_made_changed_and_removed(rig):
    create = "flavor-create", "small", "--ram", 512, "--property", "vnpu:share=25"
    assert rig.json(*create, "--dry-run")["changed"] and rig.json("flavor-list") == []
    rig.run(*create)
    with pytest.raises(BadInput, match="exists already"):
        rig.run(*create)
    with pytest.raises(BadInput, match="Give one of the two"):
        rig.run("flavor-set", "small", "--property", "vnpu:template=half")
    with pytest.raises(NotFound, match="no property 'vnpu:card'"):
        rig.run("flavor-set", "small", "--unset", "vnpu:card")
    change = "flavor-set", "small", "--property", "vnpu:template=half"
    assert [rig.json(*change, *more)["changed"] for more in (("--unset", "vnpu:share"), ())] == [True, False]
    assert rig.json("flavor-show", "small")["properties"] == {"vnpu:template": "half"}
    assert "vnpu:template=half" in rig.run("flavor-list")
    rig.run("flavor-delete", "small")
    for command in ("flavor-show", "flavor-delete"):
        with pytest.raises(NotFound, match="no flavor 'small'"):
            rig.run(command, "small")


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_keypair_has_the_fingerprint_that_ssh_keygen_gives(rig, kind):
    private, public = rig.folder / "key", rig.folder / "key.pub"
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-C", "me at my desk", "-f", private], check=True)
    with pytest.raises(BadInput, match="private key"):
        rig.run("keypair-create", "mine", "--public-key", private)
    rig.run("keypair-create", "mine", "--public-key", public)
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", public], text=True).split()[1]
    row = {"name": "mine", "fingerprint": fingerprint, "public_key": public.read_text().strip()}
    assert rig.json("keypair-list") == [row] == [rig.json("keypair-show", "mine")]
    public.write_text(public.read_text() * 2)
    with pytest.raises(BadInput, match="not one OpenSSH public key"):
        rig.run("keypair-create", "two", "--public-key", public)
    rig.run("keypair-delete", "mine")
    assert rig.json("keypair-list") == []


def make_image(path, *options):
    subprocess.run(["qemu-img", "create", "-q", *options, path, "16M"], check=True)
    return path


@pytest.mark.parametrize("kind", ["qcow2", "raw", "vmdk", "vdi", "vhdx"])
def test_an_image_is_known_by_its_content(tmp_path, kind):
    assert image_store.inspect(make_image(tmp_path / "disk.img", "-f", kind)) == (kind, 16 << 20)


def test_an_image_that_names_another_file_or_is_packed_is_refused(tmp_path):
    other = make_image(tmp_path / "other", "-f", "raw")
    (tmp_path / "packed").write_bytes(gzip.compress(other.read_bytes()))
    (tmp_path / "empty").touch()
    refused = {
        make_image(tmp_path / "overlay", "-f", "qcow2", "-b", other, "-F", "raw"): f"rests on {other}",
        make_image(tmp_path / "head", "-f", "qcow2", "-o", f"data_file={other}"): f"rests on {other}",
        make_image(tmp_path / "flat", "-f", "vmdk", "-o", "subformat=monolithicFlat"): "rests on",
        tmp_path / "packed": "Unpack it",
        tmp_path / "empty": "not a disk image",
    }
    for path, complaint in refused.items():
        with pytest.raises(BadInput, match=complaint):
            image_store.inspect(path)


def test_what_a_flavor_asks_of_placement():
    properties = {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "1-3", "hw:emulator_threads_policy": "isolate"}
    properties |= {"vnpu:template": "quarter", "vnpu:count": "2", "pci_passthrough:alias": "a100:1"}
    wanted = demand.of_flavor(Flavor("f", 4, 1 << 30, properties=properties), Settings())
    assert wanted.host == {"VCPU": 1, "PCPU": 4, "MEMORY_MB": 1024}
    assert wanted.cards == [{"CUSTOM_VNPU_SHARE": 250}] * 2 + [{"CUSTOM_VNPU_ALIAS_A100": 1}]


def test_names_that_placement_would_confuse_stay_apart():
    names = {demand.custom("IMAGE", name) for name in ("a.b", "a-b", "a_b", "A_b", "x" * 255, "x" * 254)}
    assert len(names) == 6 and all(name.isidentifier() and name.isupper() and len(name) < 256 for name in names)


def free_on_card(rig, **settings):
    target = Target.of(URI, rig.layout.state, rig.kernel.root, None)
    host = replace(target.manager().observe(ask_libvirt=True), settings=Settings(**settings))
    stocks = inventory.of_host(host, cpu_ratio=1).stocks
    (card,) = set(stocks) - {inventory.HOST}
    return {name.removeprefix("CUSTOM_VNPU_"): stock.free for name, stock in stocks[card].items() if stock.free}


def test_a_real_card_offers_the_templates_that_still_fit(rig):
    rig.ascend("VM")
    small = demand.custom("TEMPLATE", "vnpu-vir02").removeprefix("CUSTOM_VNPU_")
    offered = [free_on_card(rig)[small]]
    for name in "abc":
        rig.cut(name, "--template", "vnpu-vir02")
        offered.append(free_on_card(rig).get(small))
    assert offered == [3, 2, 1, None]


def test_a_whole_card_is_offered_under_its_alias_until_it_is_given_away(rig):
    rig.kernel.add(CARD, ids="10de:20b0")
    aliases = {"a100": DeviceMatch(0x10DE, 0x20B0)}
    assert free_on_card(rig, aliases=aliases) == {"SHARE": 1000, "ALIAS_A100": 1, "CUSTOM_PCI_10DE_20B0": 1}
    rig.give()
    assert free_on_card(rig, aliases=aliases) == {}
