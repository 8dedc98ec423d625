"""A VM of vnpu's own is edited from one spec to the next, and never written anew."""

from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from tests.support.imagined import HOST, SCHEMA, after, plan, with_domain
from tests.support.machine import card_spec

BY_HAND = (
    "<disk type='file' device='disk'><source file='/data.qcow2'/><target dev='vdb' bus='virtio'/></disk>"
    "<interface type='bridge'><mac address='52:54:00:00:00:99'/><source bridge='mine'/></interface>"
)
settings = st.fixed_dictionaries(
    {},
    optional={
        "networks": st.lists(st.sampled_from([{"bridge": "br0"}, {"network": "default"}]), max_size=2),
        "firmware": st.just("efi"),
        "virt_type": st.just("qemu"),
        "cmdline": st.sampled_from(["quiet", "debug"]),
        "cloud_init": st.just({}),
        "emulator": st.just("/opt/qemu"),
        "slices": st.just([{"name": "a", "card": "npu0", "share": 10}]),
    },
)


def spec(**vm):
    card = card_spec() | {"emulated": {"cpus": "3", "memory": "1GiB"}}
    return {"cards": [card], "vms": [{"name": "v", "image": "/i", "kernel": "/k", "start": False} | vm]}


def text_of(host):
    return host.hypervisor.domain("v").xml


def edited(host, old, new):
    assert old in text_of(host)
    return with_domain(host, text_of(host).replace(old, new))


def meaning(host):
    root = etree.fromstring(text_of(host))
    SCHEMA.assertValid(root)
    paths = ("@type", "os/@firmware", "cpu/@mode", "cpu/model/text()", "devices/emulator/text()", "sysinfo/@type")
    sources = root.xpath("devices/interface/source[not(@bridge='mine')]/@*")
    return [root.xpath(path) for path in paths], sorted(sources), root.findtext("os/cmdline").split(" intel")[0:1]


@given(settings, settings)
def test_any_change_keeps_what_was_added_by_hand_and_ends_as_a_new_vm_would(first, second):
    first, second = ({"cmdline": "ro"} | item for item in (first, second))
    host = edited(after(spec(**first)), "</devices>", BY_HAND.replace("vdb", "vdx") + "</devices>")
    host = after(spec(**second), edited(host, "disk.qcow2", "disk.nightly"))
    assert all(word in text_of(host) for word in ("/data.qcow2", "52:54:00:00:00:99", "disk.nightly"))
    assert "disk.qcow2" not in text_of(host)
    assert meaning(host) == meaning(after(spec(**second), HOST))
    assert not plan(spec(**second), host).changes


def test_a_disk_of_vnpus_takes_another_name_where_the_user_has_taken_its_own():
    host = edited(after(spec()), "</devices>", f"{BY_HAND}</devices>")
    root = etree.fromstring(text_of(after(spec(cloud_init={}), host)))
    assert len(set(root.xpath("devices/disk/target/@dev"))) == len(root.findall("devices/disk")) == 4


def test_a_part_edited_by_hand_stays_until_the_spec_changes_that_part():
    host = edited(after(spec(cmdline="quiet")), ">quiet<", ">mine<")
    assert ">mine<" in text_of(after(spec(cmdline="quiet", networks=[{"bridge": "br0"}]), host))
    assert ">debug<" in text_of(after(spec(cmdline="debug"), host))


def test_a_domain_from_the_first_release_loses_only_the_interface_that_its_spec_drops():
    host = edited(after(spec(networks=[{"bridge": "br0"}])), "</devices>", f"{BY_HAND}</devices>")
    root = etree.fromstring(text_of(after(spec(), edited(host, " parts=", " unknown="))))
    assert root.xpath("devices/interface/source/@bridge") == ["mine"]
