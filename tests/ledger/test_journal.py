"""The journal and the store, over a toy world that can fail at any step."""

import sqlite3

import pytest

from vnpu.ledger import plan_locks
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import FILE_NAME, FORMAT_VERSION, Ledger
from vnpu.types.errors import NotReady, VnpuError
from vnpu.types.plan import Plan, Resource, State, Step
from vnpu.types.records import Card


class Set(Step, action="test.set"):
    key: str
    value: int

    def observe(self):
        return World.now.values.get(self.key)

    def do(self):
        World.now.before_each_do()
        World.now.values[self.key] = self.value
        if self.value in World.now.refuse_do:
            raise VnpuError("do failed")

    def undo(self, replaced):
        if self.key in World.now.refuse_undo:
            raise VnpuError("undo failed")
        World.now.values = {key: value for key, value in (World.now.values | {self.key: replaced}).items() if value}


class World:
    def __init__(self, folder):
        self.values, self.refuse_do, self.refuse_undo = {"x": "found"}, set(), set()
        self.ledger, self.before_each_do = Ledger(folder), lambda: None
        self.journal, World.now = Journal(self.ledger), self

    def carry_out(self, **changes):
        self.journal.carry_out(lambda: Plan(**changes))

    def states(self):
        return {resource.record.name: resource.state for resource in self.ledger.resources().values()}


def thing(name, needs=(), **values):
    steps = tuple(Set(key, value) for key, value in values.items())
    return Resource(Card(name, "toy", 0, 0), steps, tuple(f"card/{need}" for need in needs))


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_failed_create_restores_what_each_step_found(world, failing):
    world.refuse_do = {failing}
    with pytest.raises(VnpuError, match="do failed"):
        world.carry_out(create=(thing("a", x=1, y=2), thing("b", z=3)))
    assert (world.values, world.states()) == ({"x": "found"}, {})


def test_a_failed_plan_reverts_its_updates_and_deletes_nothing(world):
    old, doomed = thing("a", x=1), thing("b", y=2)
    world.carry_out(create=(old, doomed))
    world.refuse_do = {9}
    with pytest.raises(VnpuError):
        world.carry_out(update=(thing("a", x=5),), create=(thing("c", z=9),), delete=(doomed,))
    assert world.values == {"x": 1, "y": 2}
    assert list(world.ledger.resources().values()) == [old, doomed]


def test_deleting_an_updated_resource_restores_the_first_state(world):
    world.carry_out(create=(thing("a", x=1),))
    world.carry_out(update=(thing("a", x=2),))
    world.carry_out(delete=(thing("a", x=2),))
    assert world.values == {"x": "found"}


def test_a_failed_undo_quarantines_the_resource_and_what_it_needs(world):
    things = (thing("base", x=1), thing("user", ["base"], y=2), thing("other", z=3))
    world.carry_out(create=things)
    world.refuse_undo = {"y"}
    with pytest.raises(VnpuError, match="'user' is quarantined"):
        world.carry_out(delete=things)
    assert world.values == {"x": 1, "y": 2}
    assert world.states() == {"base": State.QUARANTINED, "user": State.QUARANTINED}
    world.refuse_undo = set()
    world.carry_out(delete=tuple(world.ledger.resources().values()))
    assert (world.values, world.states()) == ({"x": "found"}, {})


def test_recovery_leaves_a_running_plan_alone(world, tmp_path):
    world.ledger.begin_create(thing("a", x=1), 7)
    with plan_locks.hold(tmp_path, 7, wait=True):
        world.journal.recover()
        assert world.states() == {"a": State.CREATING}
    world.journal.recover()
    assert world.states() == {}


def test_an_unfinished_delete_rolls_forward(world):
    world.carry_out(create=(thing("a", x=1),))
    world.ledger.set_state("card/a", State.DELETING, 7)
    world.journal.recover()
    assert (world.values, world.states()) == ({"x": "found"}, {})


def test_reviving_takes_back_what_a_racing_delete_has_passed(world):
    resource = thing("a", x=1)
    world.carry_out(create=(resource,))
    world.before_each_do = lambda: world.carry_out(delete=(resource,))
    world.journal.repeat(resource)
    assert world.values == {"x": "found"}


def test_a_newer_store_is_refused_untouched(tmp_path):
    Ledger(tmp_path).close()
    with sqlite3.connect(tmp_path / FILE_NAME) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(NotReady, match="Upgrade vnpu"):
        Ledger(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_damaged_store_is_explained(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database" * 100)
    with pytest.raises(NotReady, match="restore it from a backup"):
        Ledger(tmp_path)
