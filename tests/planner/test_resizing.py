"""Planning a server's resize on real cards."""

from dataclasses import replace

import pytest

from tests.support import imagined, sysfs_tree
from tests.support.rig import URI
from vnpu.manager import catalog
from vnpu.manager.target import Target
from vnpu.planner import plan_remake
from vnpu.types.catalog import Flavor
from vnpu.types.errors import BadInput
from vnpu.types.records import Slice
from vnpu.types.settings import Settings
from vnpu.types.spec import DeviceMatch, VmSpec


def remade(host, properties):
    fields = catalog.vm_fields(Flavor("f", vcpus=1, memory=1 << 28, disk=0, properties=properties))
    return imagined.carried_out(plan_remake(host, VmSpec("web", **fields)), host)


def slices(host):
    return [resource.record for resource in host.resources.values() if isinstance(resource.record, Slice)]


def test_a_server_gains_and_loses_whole_cards_and_keeps_its_first():
    host = imagined.built(sysfs_tree.gpu_server)
    vendor, product = (int(part, 16) for part in host.found_cards[0].identity.split()[0].split(":")[:2])
    host = replace(host, settings=Settings(aliases={"gpu": DeviceMatch(vendor, product)}))
    held = []
    for count in (1, 2, 1):
        host = remade(host, {"pci_passthrough:alias": f"gpu:{count}"})
        held.append([granted.card for granted in slices(host)])
    assert len(set(held[1])) == 2 and held[0] == held[2] == held[1][:1]


def test_a_slice_of_a_real_card_changes_size_only_by_way_of_none(rig):
    rig.ascend("VM")
    seen = Target.of(URI, rig.layout.state, rig.kernel.root, None).manager().observe(ask_libvirt=True)
    small = remade(replace(seen, hypervisor=imagined.HOST.hypervisor), {"vnpu:template": "vnpu-vir02"})
    with pytest.raises(BadInput, match="resize a server to a flavor without it"):
        remade(small, {"vnpu:template": "vnpu-vir04"})
    large = remade(remade(small, {}), {"vnpu:template": "vnpu-vir04"})
    assert [granted.grant.asked.template for granted in slices(large)] == ["vnpu-vir04"]
