"""The task pool's decisions, through the real planner on a simulated clock."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import imagined, sysfs_tree
from tests.support.rig import URI
from vnpu.manager import Manager
from vnpu.tasks import queue
from vnpu.tasks.simulation import Simulation
from vnpu.tasks.task import Need, Request, Task
from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.types.records import Slice
from vnpu.types.settings import Settings
from vnpu.types.spec import Image
from vnpu.types.units import MIB, WHOLE

GIB = 1024 * MIB
IMAGE = Image("name", "app")


def host_with(count, slices=(), **settings):
    cards = [{"name": f"npu{n}", "emulated": {"cpus": n, "memory": "1GiB"}} for n in range(count)]
    return replace(imagined.after({"cards": cards, "slices": list(slices)}), settings=Settings(**settings))


ONE, TWO, FOUR = map(host_with, (1, 2, 4))


def asking(*percents, **more):
    return Request(tuple(Need(percent * 10) for percent in percents), **more)


def simulated(host, *arrivals, until=math.inf, max_wait=queue.MAX_WAIT):
    """Each arrival is (when, request, seconds)."""
    simulation = Simulation(host, max_wait)
    for when, request, seconds in sorted(arrivals, key=lambda arrival: arrival[0]):
        if when > simulation.now:
            simulation.run_until(when)
        simulation.submit(request, seconds)
    simulation.run_until(until)
    return simulation.tasks


def at_once(host, *requests):
    return simulated(host, *((0, request, 10) for request in requests), until=0)


def named(tasks, name):
    return next(task for task in tasks if task.name == name)


def test_small_tasks_fill_one_card_before_the_next():
    assert [task.cards for task in at_once(TWO, *[asking(25)] * 5)] == [["npu0"]] * 4 + [["npu1"]]


@pytest.mark.parametrize(("host", "strategy"), [(TWO, "spread"), (host_with(2, strategy="spread"), None)])
def test_spreading_levels_the_load(host, strategy):
    tasks = at_once(host, *(asking(percent, strategy=strategy) for percent in (50, 20, 20, 20, 20)))
    assert [task.cards[0] for task in tasks] == ["npu0", "npu1", "npu1", "npu1", "npu0"]


@pytest.mark.parametrize(("percent", "count"), [(100, 1), (40, 1), (100, 3), (40, 3)])
def test_a_task_takes_all_or_part_of_one_card_or_several(percent, count):
    (task,) = at_once(FOUR, asking(*[percent] * count, separate_cards=True))
    assert len(task.cards) == count
    assert [held.share for held in task.slices] == [percent * 10] * count


def test_a_task_gets_all_of_its_slices_or_none():
    simulation = Simulation(TWO)
    simulation.submit(asking(60), 10)
    simulation.submit(asking(50, 50, separate_cards=True), 10)
    simulation.run_until(9)
    assert [key for key in simulation.host.resources if key.startswith("slice/")] == ["slice/task-1-0"]
    assert simulation.tasks[1].reason == "It needs 2 separate cards, and finds room only on npu1."
    simulation.run_until(10)
    assert (simulation.tasks[1].started, sorted(simulation.tasks[1].cards)) == (10, ["npu0", "npu1"])


def test_models_share_a_card_if_they_can_and_are_split_so_that_all_fit():
    assert at_once(TWO, asking(30, 30, 40))[0].cards == ["npu0"]
    (task,) = at_once(TWO, asking(40, 40, 60, 60))  # Taking each in turn would put the first two together.
    assert sorted((held.card, held.share) for held in task.slices) == [(c, s) for c in task.cards for s in (400, 600)]
    (task,) = at_once(TWO, asking(10, 10, 10, 10, strategy="spread"))
    assert Counter(held.card for held in task.slices) == {"npu0": 2, "npu1": 2}


def test_several_cards_are_the_closest_together():
    host = imagined.built(sysfs_tree.kunpeng)
    first = Request((Need(card="0000:01:00.0"),), image=IMAGE)
    _, four, three = at_once(host, first, *(asking(*[100] * n, image=IMAGE, separate_cards=True) for n in (4, 3)))
    assert sorted(four.cards) == [f"pci_0000_8{n}_00_0" for n in (1, 2, 3, 4)]
    assert sorted(three.cards) == [f"pci_0000_0{n}_00_0" for n in (2, 3, 4)]
    with pytest.raises(DoesNotFit, match="a real card serves only a task with an --image"):
        at_once(host, asking(100))


@pytest.mark.parametrize("vendor", ["ascend", "nvidia"])
def test_a_real_cards_units_are_waited_for_and_kept(rig, vendor):
    rig.ascend() if vendor == "ascend" else rig.nvidia(mig=True)
    manager = Manager(rig.layout, URI)
    tasks = [Task(n, asking(40, image=IMAGE, priority=-n), 0) for n in (1, 2, 3)]
    decision = queue.decide(manager.observe(False), tasks, 0)
    made = [queue.held_in(manager.apply(start.spec, only_new=True), start.task) for start in decision.starts]
    assert made == [start.task.slices for start in decision.starts] and len(made) == 2
    assert made[0][0].share > 400  # The smallest template that is enough.

    manager.delete([f"slice/{made[0][0].name}"])
    whole, small = Task(4, asking(100, image=IMAGE, priority=1), 0), Task(5, asking(10, image=IMAGE), 0)
    queue.check_possible(manager.observe(False), whole)
    decision = queue.decide(manager.observe(False), [decision.starts[1].task, whole, small], 1)
    assert "kept for the task 'task-4'" in decision.waiting[1].reason
    manager.ledger.close()


def test_a_users_rule_places_tasks_and_holds_them_back():
    def rule(candidate):
        return "not before noon" if candidate.name == "late" else int(candidate.cards == ("npu1",))

    late, other = at_once(host_with(2, rule=rule), asking(25, name="late"), asking(25))
    assert other.cards == ["npu1"]
    assert "your rule says: not before noon" in late.reason
    (task,) = at_once(host_with(2, rule=lambda _: 1 / 0), asking(25))
    assert "The placement rule failed" in task.reason


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request((Need(250, 2 * GIB),)), "npu1: it has 100% and 1GiB free, and 25% and 2GiB is needed"),
        (asking(10, 10, 10, separate_cards=True), "needs 3 separate cards"),
        (asking(60, 60, 60), "do not fit together"),
        (Request((Need(card="npu7"),)), "npu7: there is no such card"),
    ],
)
def test_what_could_never_fit_is_refused(request_, cause):
    with pytest.raises(DoesNotFit, match=f"could never hold.*{cause}.*Ask for less"):
        Simulation(TWO).submit(request_, 1)


def test_what_a_cards_policy_forbids_is_refused():
    with pytest.raises(BadInput, match="would never run"):
        Simulation(ONE).submit(Request((Need(0, MIB),)), 1)


def test_a_task_that_waits_for_someones_slice_holds_nobody_up():
    host = host_with(1, [{"name": "service", "share": 50}])
    large, *small = simulated(host, (0, asking(100, priority=9), 1), *((n * 100, asking(25), 1) for n in range(3)))
    assert large.reason == "No card can give its slice (npu0: it has 50% and 512MiB free, and 100% and 1GiB is needed)."
    assert [task.started for task in small] == [0, 100, 200]


def test_a_slice_that_has_a_tasks_name_is_left_alone():
    first, second = at_once(host_with(1, [{"name": "task-1-0", "share": 10}]), asking(25), asking(25))
    assert ("'task-1-0' is taken" in first.reason, second.state) == (True, "running")


def test_a_card_that_is_being_changed_is_waited_for():
    busy = replace(ONE, resources={key: replace(item, plan=7) for key, item in ONE.resources.items()})
    assert at_once(busy, asking(25))[0].reason == "A command is changing the card 'npu0'."


def test_a_higher_priority_goes_first_and_keeps_only_the_cards_that_it_could_use():
    def on(card, percent, **more):
        return Request((Need(percent * 10, card=card),), **more)

    arrivals = [(0, on("npu0", 50), 10), (1, on("npu0", 100), 10), (2, on("npu0", 100, priority=1, name="urgent"), 10)]
    arrivals += [(3, on("npu0", 10), 10), (3, on("npu1", 10), 10)]
    assert "npu0: it is kept for the task 'urgent'" in simulated(TWO, *arrivals, until=3)[3].reason
    assert [task.started for task in simulated(TWO, *arrivals)] == [0, 20, 10, 30, 3]


def test_small_tasks_use_the_room_that_a_large_one_cannot_until_its_patience_ends():
    stream = [(second, asking(25), 15) for second in range(0, 300, 10)]
    tasks = simulated(ONE, *stream, (1, asking(100, name="large"), 5))
    assert [task.started for task in tasks if task.submitted in (10, 60, 70)] == [10, 60, 80]
    assert (named(tasks, "large").overtaken, named(tasks, "large").started) == (10, 75)


def test_owners_take_turns_whoever_submitted_more():
    backlog = [(0, asking(100, owner="alice"), 100)] * 6
    tasks = simulated(ONE, *backlog, *[(150, asking(100, owner="bob"), 100)] * 2)
    assert "".join(task.request.owner[0] for task in sorted(tasks, key=lambda task: task.started)) == "aababaaa"


OWNERS = st.sampled_from(["alice", "bob", "carol"])
NEEDS = st.builds(Need, st.integers(1, 20).map(lambda n: n * 50), st.none() | st.sampled_from([MIB, 300 * MIB, GIB]))
REQUESTS = st.builds(
    Request,
    st.lists(NEEDS, min_size=1, max_size=2).map(tuple),
    owner=OWNERS,
    priority=st.integers(0, 2),
    strategy=st.sampled_from(["pack", "spread"]),
    separate_cards=st.booleans(),
)


@given(st.lists(st.tuples(st.integers(0, 40), REQUESTS, st.integers(1, 40)), min_size=5, max_size=25))
def test_every_task_runs_and_no_card_is_ever_overcommitted(arrivals):
    tasks = simulated(TWO, *arrivals, max_wait=10)
    for task in tasks:
        assert task.state == "finished"
        assert [held.share for held in task.slices] == [need.share for need in task.request.needs]
        assert not task.request.separate_cards or len(task.cards) == len(task.slices)
        running = [held for other in tasks if other.started <= task.started < other.ended for held in other.slices]
        for card in task.cards:
            assert sum(held.share for held in running if held.card == card) <= WHOLE
            assert sum(held.memory for held in running if held.card == card) <= GIB
        # These all could use either card, so nothing may pass a higher priority.
        waiting = [other for other in tasks if other.submitted < task.started < other.started]
        assert all(other.request.priority <= task.request.priority for other in waiting)


@given(
    st.lists(st.tuples(OWNERS, st.integers(5, 40), st.integers(4, 9)), min_size=1, max_size=3), OWNERS, st.booleans()
)
def test_no_stream_of_small_tasks_starves_a_large_one(streams, owner, wants_both):
    """Each stream alone never lets the cards stand empty, and goes on long after the bound."""
    small = [(at, asking(size, owner=who), seconds) for who, size, seconds in streams for at in range(0, 90, 3)]
    large = asking(*[100] * (1 + wants_both), owner=owner, name="large")
    small = [(at, replace(request, strategy="spread"), seconds) for at, request, seconds in small]
    task = named(simulated(TWO, *small, (4, large, 1), until=90, max_wait=10), "large")
    assert task.started is not None and task.started < 4 + 10 + 5 * 9


@given(st.sampled_from([10, 20, 25, 50]), st.lists(st.integers(1, 9), min_size=20, max_size=20), st.integers(0, 9))
def test_owners_with_a_backlog_hold_equal_shares_and_the_cards_stay_full(percent, lengths, late):
    arrivals = [(0, asking(percent, owner="alice"), n) for n in lengths * 2]
    tasks = simulated(ONE, *arrivals, *((late, asking(percent, owner="bob"), n) for n in lengths), max_wait=1)
    for task in tasks:
        now = task.started
        held = Counter(other.request.owner for other in tasks if other.started <= now < other.ended)
        for owner in {other.request.owner for other in tasks if other.submitted < now < other.started}:
            assert held[task.request.owner] <= held[owner] + 1
            assert held.total() * percent == 100


def test_a_simulation_leaves_the_host_as_it_was():
    simulation = Simulation(TWO)
    simulation.submit(asking(25, 25), 3)
    simulation.run_until(1)
    assert sum(isinstance(resource.record, Slice) for resource in simulation.host.resources.values()) == 2
    simulation.run_until(math.inf)
    assert (simulation.host, simulation.now, simulation.tasks[0].ended) == (TWO, 3, 3)
