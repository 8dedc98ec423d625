"""An FPGA's regions, over a stand-in for the kernel's DFL drivers. The lab runs the real ones."""

import os

import pytest

from tests.support import bitstreams, fake_vendors
from tests.support.bitstreams import BLANK
from tests.support.rig import CARD
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError

FIRST, SECOND = "1" * 32, "2" * 32


@pytest.fixture
def card(rig):
    return rig.fpga()


@pytest.fixture
def first(rig):
    return bitstreams.write(rig.folder / "first.gbs", FIRST)


def test_a_region_is_loaded_given_by_its_port_and_wiped(rig, card, first):
    rig.cut("a", "--bitstream", first)
    assert (card.afus, rig.nodes("a")) == ([BLANK, FIRST], ["dfl-port.1"])
    regions = rig.json("card-info", CARD)["regions"]
    assert [(row["id"], row["interface"], row["afu"]) for row in regions][1] == (1, bitstreams.INTERFACE, FIRST)
    rig.run("slice-delete", "a")
    assert (card.afus, card.changes) == ([BLANK, BLANK], [("load", 1), ("load", 1), ("reset", 1)])


def test_loading_one_region_leaves_the_other_alone(rig, card, first):
    rig.cut("a", "--bitstream", first), rig.cut("b", "--share", 50)
    card.changes.clear()
    assert rig.json("slice-load", "b", bitstreams.write(rig.folder / "second.gbs", SECOND))["changed"]
    assert not rig.json("slice-load", "b", rig.folder / "second.gbs")["changed"]
    assert (card.afus, card.changes) == ([SECOND, FIRST], [("load", 0)])


def test_apply_follows_the_bitstreams_name_and_content(rig, card, first):
    def applied(**more):
        return rig.json("apply", rig.spec(slices=[{"name": "a", "card": CARD, "via": "fpga", **more}]))["changed"]

    assert applied(bitstream="first.gbs") and not applied(bitstream="first.gbs")
    bitstreams.write(first, SECOND)
    assert applied(bitstream="first.gbs") and card.afus[1] == SECOND
    assert applied() and card.afus[1] == BLANK


def test_a_region_is_loaded_again_after_a_reboot_or_else_still_wiped(rig, card, first):
    rig.cut("a", "--bitstream", first)
    rig.reboot()
    rig.run("restore")
    assert card.afus[1] == FIRST
    rig.reboot()
    card.afus[1] = FIRST  # A warm reboot leaves the logic in place.
    rig.run("slice-delete", "a")
    assert card.afus[1] == BLANK


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        (lambda _, file: file.unlink(), BadInput, "is missing"),
        (lambda _, file: file.write_bytes(file.read_bytes()[:40]), BadInput, "not a whole"),
        (lambda _, file: bitstreams.write(file, FIRST, interface=SECOND), BadInput, "built for the interface 2222"),
        (lambda _, file: bitstreams.write(file, FIRST, **{"clock-frequency-high": 312}), NotReady, "fpgaconf"),
        (lambda rig, _: rig.settings(), NotReady, "blank_bitstreams"),
    ],
)
def test_what_cannot_be_loaded_or_wiped_is_refused(rig, card, first, fault, error, said):
    fault(rig, first)
    with pytest.raises(error, match=said):
        rig.cut("a", "--bitstream", first)
    assert (card.afus, rig.json("slice-list")) == ([BLANK, BLANK], [])


def test_a_bitstream_that_sets_a_clock_is_loaded_by_opae(rig, first):
    def fpgaconf(file, address):
        card.afus[0] = file.read_bytes()[-16:].hex() if address == CARD else None
        card.show(0)
        return fake_vendors.answer("")

    card, rig.programs["fpgaconf"] = rig.fpga(ports=1), fpgaconf
    rig.cut("a", "--bitstream", bitstreams.write(first, FIRST, **{"clock-frequency-high": 312}))
    assert (card.afus, card.changes) == ([FIRST], [])


def test_a_region_that_could_not_be_wiped_goes_to_nobody_else(rig, card, first):
    rig.cut("a", "--bitstream", first)
    card.rejects = True
    with pytest.raises(VnpuError, match="quarantined"):
        rig.run("slice-delete", "a")
    assert rig.cut("b", "--share", 50)["specification"]["instance"] == "0"
    card.rejects = False
    rig.run("slice-delete", "a")
    assert card.afus[1] == BLANK


def test_a_region_is_not_loaded_under_a_program(rig, card, first):
    rig.cut("a", "--share", 50)
    number = os.stat(os.devnull).st_rdev
    rig.kernel.write(card.folder / "dfl-port.1", dev=f"{os.major(number)}:{os.minor(number)}")
    (rig.proc / "77").symlink_to("/proc/self")
    with open(os.devnull), pytest.raises(VnpuError, match="in use: process 77"):
        rig.run("slice-load", "a", first)
    assert (card.afus[1], rig.json("slice-info", "a")["specification"]["bitstream"]) == (BLANK, None)


def test_a_vm_gets_a_loaded_region_by_its_vf_and_has_no_neighbour(rig, card, first):
    rig.cut("a", "--share", 50)
    vm = {"name": rig.domain().name(), "existing": True, "slices": [{"name": "v", "bitstream": str(first)}]}
    with pytest.raises(DoesNotFit):
        rig.run("apply", rig.spec(vms=[vm]))
    rig.run("slice-delete", "a")
    rig.run("apply", rig.spec(vms=[vm]))
    with pytest.raises(DoesNotFit):
        rig.cut("a", "--share", 50)
    assert (card.afus[0], rig.kernel.driver("0000:01:01.0")) == (FIRST, "vfio-pci")
    assert rig.run("dumpxml", "vm").count("<hostdev") == 1
    assert {row["state"] for row in rig.json("slice-list")} == {"available"}
    with pytest.raises(BadInput, match="cannot be loaded anew"):
        rig.run("slice-load", "v", first)
    rig.run("delete", rig.folder / "spec.yaml")
    assert (card.afus[0], rig.json("card-info", CARD)["regions"][0]["port"]) == (BLANK, "dfl-port.0")
