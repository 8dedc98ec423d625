"""AMD Instinct's partitions and VFs, over a stand-in for amdgpu."""

import pytest

from tests.support.rig import CARD
from vnpu.types.errors import DoesNotFit, NotReady

SECOND = "0000:26:00.0"


def render_nodes(rig, name):
    return [int(node.removeprefix("dri/renderD")) for node in rig.nodes(name) if "render" in node]


def mode(rig, address=CARD):
    return (rig.kernel.folder(address) / "current_compute_partition").read_text().strip()


@pytest.mark.parametrize(("now", "count"), [("SPX", 1), ("CPX", 8)])
def test_a_whole_gpu_has_each_of_its_own_partitions_and_no_other(rig, now, count):
    rig.amd(mode=now), rig.amd(SECOND, number=1, mode=now)
    rig.cut("a", "--share", 100, card=SECOND)
    assert sorted(render_nodes(rig, "a")) == list(range(136, 136 + count)) and "kfd" in rig.nodes("a")
    assert rig.json("card-info", CARD)["links"] == [SECOND]


def test_the_first_slice_divides_the_gpu_and_the_last_puts_it_back(rig):
    rig.amd()
    rows = [rig.cut(name, "--memory", "40GiB", "--via", "partition") for name in "ab"]
    assert (mode(rig), [(row["share"], row["memory"]) for row in rows]) == ("QPX", [(25, 48 << 30)] * 2)
    assert (rig.nodes("a"), rig.nodes("b")) == (
        ["dri/card0", "dri/renderD128", "kfd"],
        ["dri/card1", "dri/renderD129", "kfd"],
    )
    with pytest.raises(DoesNotFit, match="no partition size above 25%"):
        rig.cut("c", "--share", 50)
    rig.run("slice-delete", "a")
    assert mode(rig) == "QPX"
    rig.run("slice-delete", "b")
    assert mode(rig) == "SPX"


def test_a_gpu_that_was_divided_by_hand_stays_so(rig):
    rig.amd(mode="DPX")
    assert rig.cut("a", "--share", 10)["specification"]["template"] == "DPX"
    rig.run("slice-delete", "a")
    assert (mode(rig), rig.kernel.writes) == ("DPX", [])


def test_unequal_parts_and_a_busy_gpu_are_refused(rig):
    gpu = rig.amd()
    with pytest.raises(DoesNotFit, match="equal parts"):
        rig.run("apply", rig.spec(slices=[{"name": f"s{share}", "card": CARD, "share": share} for share in (50, 25)]))
    gpu.is_computing = True
    with pytest.raises(NotReady, match="a program is computing"):
        rig.cut("a", "--share", 25)
    assert (mode(rig), rig.json("slice-list")) == ("SPX", [])


def test_a_slice_never_gets_a_larger_part_when_the_mode_is_changed_behind_its_back(rig):
    gpu = rig.amd()
    rig.cut("a", "--share", 12.5)
    gpu.partition("SPX")
    assert rig.json("slice-info", "a")["state"] == "unavailable"
    rig.run("restore")
    assert (mode(rig), rig.json("slice-info", "a")["state"]) == ("CPX", "available")


def test_a_vm_gets_a_vf_from_gim_and_not_from_amdgpu(rig):
    rig.amd()
    with pytest.raises(NotReady, match="GIM"):
        rig.cut("a", "--via", "sriov")
    rig.kernel.bind(CARD, "gim")
    rig.kernel.make_vfs(rig.kernel.folder(CARD), 1)
    rig.cut("a", "--via", "sriov"), rig.domain()
    rig.run("attach-slice", "vm", "a")
    assert (rig.kernel.driver(CARD), rig.kernel.driver("0000:01:01.0")) == ("gim", "vfio-pci")


def test_its_figures_come_from_sysfs(rig):
    rig.amd()
    (card,) = rig.json("top", "--interval", 0.2)["cards"]
    assert (card["utilization"], card["temperature_celsius"], card["power_watts"]) == (7, 43, 139)
