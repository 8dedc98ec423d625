"""The journal and the store, over a toy world that can fail at any step."""

import sqlite3
from pathlib import Path

import pytest

from vnpu.ledger import plan_locks
from vnpu.ledger.journal import Journal
from vnpu.ledger.store import FILE_NAME, FORMAT_VERSION, Ledger
from vnpu.manager.core import ACTIONS
from vnpu.model.codec import from_plain
from vnpu.model.domain import Fitting
from vnpu.model.errors import NotReady, VnpuError
from vnpu.model.plan import Action, Plan, Resource, State, Step
from vnpu.model.records import Card
from vnpu.render import edit, facts


class World:
    def __init__(self, folder):
        self.values, self.refuse_do, self.refuse_undo = {"x": "found"}, set(), set()
        self.ledger = Ledger(folder)
        self.journal = Journal(
            self.ledger, {"set": Action("", self.do, self.undo, lambda a: self.values.get(a["key"]))}
        )

    def do(self, args):
        self.values[args["key"]] = args["value"]
        if args["value"] in self.refuse_do:
            raise VnpuError("do failed")

    def undo(self, args, replaced):
        if args["key"] in self.refuse_undo:
            raise VnpuError("undo failed")
        self.values[args["key"]] = replaced
        self.values = {key: value for key, value in self.values.items() if value}

    def carry_out(self, **changes):
        self.journal.carry_out(lambda: Plan(**changes))

    def states(self):
        return {resource.record.name: resource.state for resource in self.ledger.resources().values()}


def thing(name, needs=(), **values):
    steps = tuple(Step("set", {"key": key, "value": value}) for key, value in values.items())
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

    def delete_then_do(args):
        world.carry_out(delete=(resource,))
        world.do(args)

    racing = Journal(world.ledger, {"set": Action("", delete_then_do, world.undo)})
    racing.repeat(resource)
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


def released(folder, version):
    """The dump is what a release wrote. It is never made again: a new format adds a new one."""
    with sqlite3.connect(folder / FILE_NAME) as db:
        db.executescript((Path(__file__).parents[1] / f"data/ledger-format-{version}.sql").read_text())
    ledger = Ledger(folder)
    found = ledger.resources()
    assert {step.action for resource in found.values() for step in resource.steps} <= ACTIONS.keys()
    assert all(len(ledger.started_steps(key)) == len(resource.steps) for key, resource in found.items())
    return ledger, found


def test_a_store_of_format_1_opens_whole(tmp_path):
    ledger, found = released(tmp_path, 1)
    assert list(found)[:5] == ["card/npu0", "slice/a", "vm/infer", "slice/batch", "container/batch"]
    assert (len(found), found["setup/host-mode"].record.value) == (13, "vm")
    assert (found["slice/half"].record.grant.template, found["slice/vf"].record.grant.seat) == (
        "vnpu-vir04",
        "0000:02:01.0",
    )
    assert ledger.started_steps("setup/vfio-0000:03:00.0")[0][1]["driver"] == "host"
    define = found["vm/infer"].steps[2].args
    domain = facts.read(edit.fit(None, from_plain(Fitting, define["fitting"]), define["skeleton"]))
    assert (domain.cpuset, domain.marked_devices) == ((0, 1, 2), ("vnpu-a",))
    assert (found["card/npu0"].record.cpus, found["card/npu0"].record.policy) == ((3,), "fixed")
    assert (found["slice/a"].record.grant.share, found["slice/a"].record.owner) == (500, "vm/infer")
    assert found["vm/infer"].record.spec.containers[0].slice.share == 500
    assert found["container/batch"].record.spec.volumes[0].read_only


def test_a_store_of_format_2_opens_whole(tmp_path):
    _, found = released(tmp_path, 2)
    flavor, image, keypair, vm = (
        found[key].record for key in ("flavor/npu.small", "image/debian", "keypair/mine", "vm/web")
    )
    assert (len(found), flavor.disk, flavor.properties["vnpu:share"]) == (6, 10 << 30, "25")
    assert (vm.spec.image, vm.spec.cloud_init.ssh_keys) == (image.path, (keypair.public_key,))
    assert (vm.spec.server.flavor, [one.name for one in vm.spec.networks]) == (flavor.name, ["default", "br0"])
    assert found["slice/web-vnpu-0"].record.attachment.kind == "vfio-user"
    (define,) = [step.args for step in found["vm/web"].steps if "skeleton" in step.args]
    assert "vfio-user-pci" in edit.fit(None, from_plain(Fitting, define["fitting"]), define["skeleton"])


def test_an_earlier_format_learns_which_domain_each_port_is_for(tmp_path):
    _, found = released(tmp_path, 1)
    uuid = found["vm/infer"].record.uuid
    assert (found["slice/a"].record.domain, found["slice/a"].steps[2].args["domain"]) == (uuid, uuid)
    assert found["slice/batch"].record.domain is None and "domain" not in found["slice/batch"].steps[2].args
