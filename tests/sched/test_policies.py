"""The seven policies and the mechanism under them, on a simulated clock. Figures are percentages of the card."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulation import SimulatedCard, node
from vnpu.sched.account import BURST, QUANTUM, WINDOW, Account
from vnpu.sched.allowances import Allowance, allowances
from vnpu.sched.policies import POLICIES, built_in
from vnpu.types.errors import BadInput

CONTROLLED = [name for name in POLICIES if name != "native"]


def card(policy, *shares, **more):
    return SimulatedCard(policy, [node(name, share) for name, share in zip("abcd", shares, strict=False)], **more)


def near(*parts, within=0.3):
    return pytest.approx(dict(zip("abcd", parts, strict=False)), abs=within)


@pytest.mark.parametrize(
    ("number", "shares", "busy", "expected"),
    [
        (0, (5, 15), "ab", (50, 50)),
        (1, (5, 15), "ab", (5, 15)),
        (1, (25, 75), "a", (25, 0)),
        (1, (100,), "a", (100,)),
        (2, (5, 15, 40), "abc", (5, 5, 5)),
        (3, (5, 15, 40, 5), "abc", (33.3, 33.3, 33.3, 0)),
        (4, (5, 5, 10), "abc", (25, 25, 50)),
        (4, (5, 5, 10), "ab", (25, 25, 0)),
        (5, (5, 10, 0, 0), "abcd", (5, 10, 42.5, 42.5)),
        (5, (5, 10, 0, 0), "acd", (5, 0, 47.5, 47.5)),
        (6, (5, 5, 10), "abc", (25, 25, 50)),
        (6, (5, 5, 10), "ab", (50, 50, 0)),
    ],
)
def test_xgpus_examples(number, shares, busy, expected):
    assert card(built_in(number), *shares).keep_busy(busy).run() == near(*expected)


@settings(max_examples=settings.default.max_examples // 5)
@given(
    st.sampled_from(["fixed", "weighted-preemptive", "hybrid", "weighted"]), st.lists(st.integers(1, 124), max_size=7)
)
def test_every_slice_of_a_full_card_gets_its_share(policy, tenths):
    shares = {str(index): share / 10 for index, share in enumerate([*tenths, 1000 - sum(tenths)])}
    full = SimulatedCard(policy, [node(*pair) for pair in shares.items()]).keep_busy(shares)
    assert full.run() == pytest.approx(shares, abs=0.5)


@pytest.mark.parametrize("policy", ["fixed", "average", "weighted"])
def test_64_slices(policy):
    names = list(map(str, range(64)))
    got = SimulatedCard(policy, [node(name, 1.5) for name in names], places=64).keep_busy(names).run(12.8)
    assert got == pytest.approx(dict.fromkeys(names, 1.5 if policy == "fixed" else 100 / 64), abs=0.16)


@pytest.mark.parametrize(
    ("outer", "inner", "busy", "expected"),
    [
        ("fixed", None, "abc", (10, 20, 25)),
        ("fixed", "native", "abc", (25, 25, 25)),
        ("fixed", "average", "ac", (25, 0, 25)),
        ("fixed", "preemptive", "ac", (50, 0, 25)),
        ("fixed", "weighted-preemptive", "ac", (16.7, 0, 25)),
        ("fixed", "weighted", "abc", (16.7, 33.3, 25)),
        ("weighted", None, "ac", (66.7, 0, 33.3)),
        ("weighted", None, "ab", (33.3, 66.7, 0)),
        ("weighted", "fixed", "abc", (13.3, 26.7, 60)),
        ("preemptive", None, "abc", (25, 25, 50)),
    ],
)
def test_each_level_of_the_tree_has_a_policy(outer, inner, busy, expected):
    nodes = [node("vm", 50, policy=inner), node("a", 20, "vm"), node("b", 40, "vm"), node("c", 25)]
    assert SimulatedCard(outer, nodes).keep_busy(busy).run() == near(*expected)


def test_a_tenant_gains_nothing_by_its_own_policy_or_priorities():
    nodes = [node("vm", 25, policy="weighted"), node("a", 90, "vm", priority="high", ceiling=1000), node("b", 75)]
    assert SimulatedCard("fixed", nodes).keep_busy("a").run() == near(25, 0)


@pytest.mark.parametrize("before", POLICIES)
def test_a_switch_of_policy_holds_at_once(before):
    switched = card(before, 10, 30).keep_busy("ab")
    switched.run(5)
    switched.configure("weighted", [node("a", 10), node("b", 30)])
    assert switched.run(2) == near(25, 75, within=2)


def test_a_slice_follows_its_load_between_its_share_and_its_ceiling():
    elastic = SimulatedCard("fixed", [node("a", 20, ceiling=600), node("b", 80)])
    assert elastic.keep_busy("a").run() == near(60, 0)
    elastic.keep_busy("ab").run(2)
    assert elastic.run() == near(20, 80)


@pytest.mark.parametrize("moment", [10 + step * 0.0031 for step in range(14)])
def test_a_waking_slice_has_its_share_back_within_a_quantum_and_no_more(moment):
    weighted = card("weighted", 5, 5, 10).keep_busy("ab")
    weighted.run(moment)
    assert weighted.latency("c", 0.001) <= QUANTUM
    assert weighted.keep_busy("abc").run(2) == near(25, 25, 50, within=2)


@pytest.mark.parametrize("policy", ["fixed", "weighted"])
def test_overruns_are_paid_back(policy):
    assert card(policy, 25, 75, lateness=0.03).keep_busy("ab").run() == near(25, 75, within=0.6)


@pytest.mark.parametrize("policy", ["fixed", "weighted"])
@pytest.mark.parametrize("priority", ["normal", "high"])
def test_claiming_to_be_idle_gains_nothing(policy, priority):
    cheated = SimulatedCard(policy, [node("a", 10, priority=priority), node("b", 90)]).keep_busy("ab")
    cheated.silent = {"a"}
    assert cheated.run(60)["a"] < 11.5


def test_holding_a_turn_without_using_it_starves_nobody():
    held_up = card("fixed", 25, 75).keep_busy("ab")
    held_up.asleep = {"a"}
    assert held_up.run() == near(0, 75)


@pytest.mark.parametrize("policy", ["fixed", "weighted-preemptive", "weighted", "preemptive"])
def test_a_high_priority_within_its_share_never_waits(policy):
    latencies = {}
    for priority in ("high", "normal"):
        shared = SimulatedCard(policy, [node("a", 50, priority=priority), node("b", 50)]).keep_busy("b")
        latencies[priority] = [shared.run(0.4 + 0.003 * call) and shared.latency("a", 0.1) for call in range(20)]
    assert max(latencies["high"]) == pytest.approx(0.1)
    assert min(latencies["normal"]) > 0.12


@pytest.mark.parametrize("call", [None, 0.1])
@pytest.mark.parametrize("policy", ["fixed", "weighted"])
def test_a_high_priority_starves_nobody_past_its_share(policy, call):
    shared = SimulatedCard(policy, [node("a", 30, priority="high"), node("b", 70)], call=call).keep_busy("b")
    shared.run(60)
    assert shared.keep_busy("ab").run(WINDOW)["b"] > 35
    assert shared.run(40) == near(30, 70, within=0.6)


@pytest.mark.parametrize("policy", CONTROLLED)
def test_shares_hold_where_calls_cannot_be_interrupted(policy):
    expected = card(policy, 10, 30).keep_busy("ab").run()
    assert card(policy, 10, 30, call=0.07).keep_busy("ab").run(40) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(("priority", "in_the_way"), [("high", {"b"}), ("normal", set())])
def test_below_level_3_a_high_priority_waits_for_the_launched_call_alone(priority, in_the_way):
    nodes = [node("a", 50, priority=priority), node("b", 50)]
    shared = SimulatedCard("weighted", nodes, call=0.1).keep_busy("b")
    shared.run(1.03)
    assert shared.latency("a", 0.1) == pytest.approx(0.17)
    assert shared.in_the_way == in_the_way


@pytest.mark.parametrize("policy", ["fixed", "weighted"])
def test_calls_that_overlap_within_a_slice_do_not_hold_the_card_for_ever(policy):
    nodes = [node("vm", 25, policy="native"), node("a", 50, "vm"), node("b", 50, "vm"), node("c", 75)]
    shared = SimulatedCard(policy, nodes, call=0.01).keep_busy("abc")
    shared.stretch = {"b": 2**0.5}
    assert shared.run()["c"] == pytest.approx(75, abs=0.5)


def test_a_debt_to_a_sibling_that_has_gone_idle_is_forgiven():
    shared = card("hybrid", 40, 40, 0, call=0.3).keep_busy("c")
    shared.work |= {"a": 0.3, "b": 0.01}
    shared.run(3)
    shared.turns.accounts["a"].lead = 0.3
    shared.run(1)
    assert shared.latency("a", 0.01) < 0.5


@settings(max_examples=settings.default.max_examples // 2)
@given(
    st.sampled_from(list(POLICIES)),
    st.sampled_from(list(POLICIES)),
    st.sampled_from([None, 0.09]),
    st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from([0.001, 0.2, 1])), max_size=8),
)
def test_whatever_came_before_every_call_ends_beside_a_busy_slice(outer, inner, call, bursts):
    nodes = [node("vm", 40, policy=inner), node("a", 30, "vm", priority="high"), node("b", 60, "vm"), node("c", 30)]
    shared = SimulatedCard(outer, [*nodes, node("d", 0 if outer == "hybrid" else 10)], places=4, call=call)
    for name, seconds in bursts:
        shared.work[name] = seconds
        shared.run(0.1)
    shared.work["d"] = float("inf")
    assert max(shared.latency(name, 0.01) for name in "abc") < 3


def test_time_that_the_cpu_clock_shows_late_is_charged_once():
    account = Account("a", None, Allowance(1, cap=0.25), has_work=True)
    account.settle(0.010, 0.007, held=True, went_first=False)
    account.settle(0.030, 0.003, held=False, went_first=False)
    assert account.credit == pytest.approx(0)


def test_rest_saves_up_no_more_than_the_burst():
    account = Account("a", None, Allowance(1, cap=0.25))
    account.settle(3600, 0, held=False, went_first=False)
    assert account.credit == 0.25 * BURST


def test_a_users_own_policy(tmp_path):
    (tmp_path / "own.py").write_text(
        "from vnpu.sched import Terms\n"
        "def squared(member, family): return Terms(member.share ** 2, cap=0.7)\n"
        "def broken(one, family): return 1 / 0\n"
        "def negative(one, family): return Terms(-1)\n"
    )
    assert card(f"{tmp_path}/own.py:squared", 10, 10, 20).keep_busy("abc").run() == near(16.7, 16.7, 66.7)
    for name, said in {"broken": "ZeroDivisionError", "negative": "no negative", "absent": "Cannot load"}.items():
        with pytest.raises(BadInput, match=said):
            allowances([node("a", 10)], f"{tmp_path}/own.py:{name}", 1)
