"""One contract, for every driver and mechanism."""

import copy

import pytest

from tests.support.rig import CARD, CASES
from vnpu.drivers.hardware import MECHANISMS
from vnpu.ledger.journal import Journal
from vnpu.types.errors import DoesNotFit
from vnpu.types.plan import STEP_TYPES


@pytest.fixture(params=CASES)
def case(request, rig):
    set_up, *facts = CASES[request.param]
    set_up(rig)
    if request.param == "fpga-vf":  # A slice that has no owner is otherwise cut for a container, or goes whole.
        rig.cut = lambda name, *how, card, cut=rig.cut: cut(name, *how, "--via", "fpga-vf", card=card)
    yield "npu0" if request.param == "emulated" else CARD, *facts
    if request.param == "emulated":
        for row in rig.json("slice-list"):
            rig.run("slice-delete", row["name"])
        rig.run("card-delete", "npu0")


def everything(rig):
    tools = [copy.deepcopy([vars(tool).get(key) for key in ("chips", "afus")]) for tool in rig.programs.values()]
    tools += [dict(vars(tool).get("instances", {})) for tool in rig.programs.values()]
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
    how = {"via": via} if via == "fpga-vf" else {}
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
    assert not rig.json("apply", rig.spec(slices=[{"name": "s0", "card": card, "share": share, **how}]))["changed"]
    assert not rig.json("restore")["changed"] and rig.changes() == asked
    rig.run("slice-delete", *(row["name"] for row in rows))
    assert everything(rig) == before


def test_a_failure_after_any_step_leaves_nothing(rig, case, monkeypatch):
    card, _, share, _ = case
    before, left = everything(rig), [0]

    def failing(journal, key, step, repair=False):
        for _ in range(2):  # Each may be repeated.
            do(journal, key, step, repair)
        left[0] -= 1
        if left[0] == 0:
            raise OSError("made to fail")

    do = Journal.do
    monkeypatch.setattr(Journal, "do", failing)
    for kind, undo in [(kind, kind.undo) for kind in STEP_TYPES.values()]:
        monkeypatch.setattr(kind, "undo", lambda *given, undo=undo: [undo(*given), undo(*given)])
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
    rig.reboot()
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
