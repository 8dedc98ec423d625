"""One contract, for every driver and mechanism."""

import pytest

from tests.support.machine import CARD_CPU
from tests.support.rig import CARD
from vnpu.drivers.hardware import MECHANISMS
from vnpu.manager.core import ACTIONS
from vnpu.model.errors import DoesNotFit
from vnpu.model.plan import Action

NVIDIA_TYPES = {f"nvidia-{n}": (f"framebuffer={16384 // n}M, max_instance={n}", {"memory": 16 // n}) for n in (2, 4, 8)}


def nvidia_mdev(rig):
    rig.nvidia()
    rig.kernel.offer_mdevs(CARD, NVIDIA_TYPES, {"memory": 16})


# For each: how to set the card up, its mechanism, the share to ask, and how many of those fit.
CASES = {
    "emulated": (lambda rig: rig.run("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "1G"), "time-slice", 25, 4),
    "whole": (lambda rig: rig.kernel.add(CARD), "passthrough", 100, 1),
    "sriov": (lambda rig: rig.kernel.add(CARD, vfs=4, ids="8086:0001"), "sriov", 20, 4),
    "ascend-vm": (lambda rig: rig.ascend("VM"), "mdev", 50, 2),
    "ascend-container": (lambda rig: rig.ascend(), "vnpu", 25, 4),
    "nvidia-mdev": (nvidia_mdev, "mdev", 20, 4),
    "nvidia-vgpu": (lambda rig: rig.vgpu(), "vgpu", 50, 2),
    "nvidia-mig": (lambda rig: rig.nvidia("Enabled"), "mig", 40, 2),
}


@pytest.fixture(params=CASES)
def case(request, rig):
    set_up, *facts = CASES[request.param]
    set_up(rig)
    yield "npu0" if request.param == "emulated" else CARD, *facts
    if request.param == "emulated":
        for row in rig.json("slice-list"):
            rig.run("slice-delete", row["name"])
        rig.run("card-delete", "npu0")


def everything(rig):
    tools = [(dict(getattr(tool, "vnpus", {})), dict(getattr(tool, "instances", {}))) for tool in rig.programs.values()]
    return (
        rig.kernel.state(),
        tools,
        list(rig.layout.cdi.glob(f"*{rig.layout.id}*")),
        rig.json("card-list")[0]["free_share"],
    )


def test_every_mechanism_has_a_case():
    assert {via for _, via, _, _ in CASES.values()} >= set(MECHANISMS)


def test_a_card_fills_refuses_and_is_given_back_as_it_was(rig, case):
    card, via, share, count = case
    before, asked = everything(rig), rig.changes()
    rig.run("slice-create", "planned", "--card", card, "--share", share, "--dry-run")
    assert rig.changes() == asked
    rows = [rig.cut(f"s{number}", "--share", share, card=card) for number in range(count)]
    assert {(row["specification"]["via"], row["state"], row["share"] >= share) for row in rows} == {
        (via, "available", True)
    }
    assert len({row["topology"]["path"] for row in rows}) == count and all(
        row["specification"]["enforced_by"] for row in rows
    )
    with pytest.raises(DoesNotFit):
        rig.cut("extra", "--share", share, card=card)
    asked = rig.changes()
    assert not rig.json("apply", rig.spec(slices=[{"name": "s0", "card": card, "share": share}]))["changed"]
    assert not rig.json("restore")["changed"] and rig.changes() == asked
    rig.run("slice-delete", *(row["name"] for row in rows))
    assert everything(rig) == before


def test_a_failure_after_any_step_leaves_nothing(rig, case, monkeypatch):
    card, _, share, _ = case
    before, left = everything(rig), [0]

    def failing(action):
        def do(args):
            action.do(args)
            action.do(args)  # Each may be repeated.
            left[0] -= 1
            if left[0] == 0:
                raise OSError("made to fail")

        return Action(
            action.summary, do, lambda *given: [action.undo(*given), action.undo(*given)], action.observe, action.holds
        )

    for name, action in ACTIONS.items():
        monkeypatch.setitem(ACTIONS, name, failing(action))
    for point in range(1, 10):
        left[0] = point
        try:
            rig.cut("a", "--share", share, card=card)
        except OSError:
            assert everything(rig) == before and rig.json("slice-list") == []
        else:
            break
    assert 1 < point < 9


def test_restore_brings_back_the_same_slice_after_a_reboot(rig, case):
    card, _, share, _ = case
    row = rig.cut("a", "--share", share, card=card)
    before = everything(rig)
    rig.kernel.reboot()
    for tool in rig.programs.values():
        vars(tool).update(mode="docker", vnpus={}, instances={}, mig=getattr(tool, "mig", "").replace("En", "Dis"))
    rig.layout.cdi_file("a").unlink(missing_ok=True)
    rig.run("restore")
    assert everything(rig) == before and rig.json("slice-info", "a") == row
    asked = rig.changes()
    assert not rig.json("restore")["changed"] and rig.changes() == asked


def test_a_disabled_card_keeps_its_slices_and_gives_no_more(rig, case):
    card, _, share, _ = case
    rig.cut("a", "--share", share, card=card)
    rig.run("card-disable", card)
    assert (rig.json("card-info", card)["state"], rig.json("slice-info", "a")["state"]) == ("disabled", "available")
    rig.run("slice-delete", "a")
    with pytest.raises(DoesNotFit, match="card-enable"):
        rig.cut("a", "--share", share, card=card)
    rig.run("card-enable", card)
    assert rig.cut("a", "--share", share, card=card)["state"] == "available"
