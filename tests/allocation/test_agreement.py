"""Everything that says how much fits says the same: that many can be made, and one more cannot."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import imagined
from tests.support.rig import CARD, CASES, URI
from vnpu.allocation import cards
from vnpu.allocation.claims import Claims
from vnpu.allocation.inventory import Inventory
from vnpu.card.leases import checked_leases
from vnpu.fleet import demand, inventory
from vnpu.manager import Manager
from vnpu.sched.allowances import Node
from vnpu.tasks import queue
from vnpu.tasks.task import Need, Request, Task
from vnpu.types import topology
from vnpu.types.engines import Engine
from vnpu.types.errors import DoesNotFit
from vnpu.types.settings import Settings
from vnpu.types.spec import CardSpec, SliceSpec, Spec, VmSpec
from vnpu.types.topology import Topology
from vnpu.types.units import MIB, WHOLE
from vnpu.wire.window import MAX_LEASES

GIB = 1024 * MIB
SIZES = st.tuples(st.integers(50, 700), st.none() | st.integers(1, 700).map(lambda count: count * MIB))


def grown(host, make):
    """The host with as many as can be made one by one, and their number."""
    count = 0
    with contextlib.suppress(DoesNotFit):
        while True:
            host = imagined.after(make(f"new{count}"), host)
            count += 1
    return host, count


def slice_of(name, size, **more):
    return Spec(slices=(SliceSpec(name, share=size[0], memory=size[1], **more),))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.lists(SIZES, max_size=4), SIZES, st.booleans())
def test_on_emulated_cards(limits, taken, size, spread):
    settings = Settings(strategy="spread" if spread else "pack", templates={"it": SliceSpec("", None, None, *size)})
    made = tuple(CardSpec(f"npu{n}", (n,), GIB, max_instances=most) for n, most in enumerate(limits))
    host = imagined.after(Spec(cards=made), replace(imagined.HOST, settings=settings))
    for number, other in enumerate(taken):
        with contextlib.suppress(DoesNotFit):
            host = imagined.after(slice_of(f"old{number}", other), host)
    said = sum(cards.how_many(Inventory(host), settings.templates["it"]).values())

    assert grown(host, lambda name: slice_of(name, size))[1] == said
    flavor = {"memory": 64 * MIB, "slices": (SliceSpec("", template="it"),)}
    assert grown(host, lambda name: Spec(vms=(VmSpec(name, **flavor),)))[1] == said
    tasks = [Task(number, Request((Need(*size),)), 0) for number in range(said + 1)]
    assert len(queue.decide(host, tasks, 0).starts) == said
    stocks = inventory.of_host(host, cpu_ratio=1).stocks.values()
    assert sum(stock.free for own in stocks if (stock := own.get(demand.custom("TEMPLATE", "it")))) == said


@given(st.integers(1, WHOLE), st.integers(1, WHOLE), SIZES)
def test_the_planner_and_the_card_agree_on_a_slices_children(held, inner, size):
    share, memory = size[0], size[1] or MIB
    parent = SliceSpec("p", "npu0", share=inner, memory=GIB)
    host = imagined.after(Spec(cards=(CardSpec("npu0", (0,), GIB),), slices=(parent,)))
    _, count = grown(host, lambda name: slice_of(name, (share, memory), parent="p"))

    def ask(children):
        leases = [{"name": f"c{n}", "parent": "p", "share": share, "memory": memory} for n in range(children)]
        return checked_leases(Node("held", None, held, GIB), [{"name": "p", "share": inner, "memory": GIB}, *leases])

    assert count == min(WHOLE // share, GIB // memory)
    if count + 1 < MAX_LEASES:
        assert len(ask(count)) == count + 1
        with pytest.raises(DoesNotFit, match="the slice 'p' has"):
            ask(count + 1)


@pytest.mark.parametrize("name", [name for name in CASES if name != "emulated"])
def test_on_real_cards(rig, name):
    set_up, via, share, count = CASES[name]
    set_up(rig)
    if count > 1:
        rig.cut("first", "--share", share)
    listed = [row for row in rig.json("template-list", CARD) if row["via"] == via and row["name"]]
    assert any(row["fits"] for row in listed)
    stocks = inventory.of_host(Manager(rig.layout, URI).observe(None), cpu_ratio=1).stocks["pci_0000_01_00_0"]
    for row in listed:
        if via in ("mdev", "vgpu", "sriov"):  # Those that serve VMs, and need not be named.
            assert stocks.get(demand.custom("TEMPLATE", row["name"]), (0, 0))[1] == row["fits"]
        wanted = [{"name": f"s{n}", "card": CARD, "via": via, "template": row["name"]} for n in range(row["fits"] + 1)]
        with pytest.raises(DoesNotFit):
            rig.run("apply", rig.spec(slices=wanted), "--dry-run")
        rig.run("apply", spec := rig.spec(slices=wanted[:-1]))
        assert (
            next(
                now["fits"]
                for now in rig.json("template-list", CARD)
                if now["via"] == via and now["name"] in (row["name"], None)
            )
            == 0
        )
        rig.run("delete", spec)


def test_nothing_fits_on_a_card_that_is_disabled(rig):
    rig.ascend()
    rig.run("card-disable", CARD)
    assert {(row["fits"], bool(row["problem"])) for row in rig.json("template-list", CARD)} == {(0, True)}


def large_host(**settings):
    nodes = tuple(topology.Node(n, (2 * n, 2 * n + 1), 32 * GIB) for n in range(2))
    gpu = topology.PciFunction(CARD, 0x030200, 0x10DE, 0x2330)
    return imagined.host_of(Topology("x86_64", ((0,), (1,), (2,), (3,)), nodes, functions={CARD: gpu}), **settings)


def free_in_the_fleet(host):
    return inventory.of_host(host, cpu_ratio=1).stocks[inventory.HOST][demand.MEMORY].free * MIB


@pytest.mark.parametrize("policy", ["shared", "dedicated"])
def test_a_cpu_cards_memory_is_the_hosts(policy):
    host = imagined.after(Spec(cards=(CardSpec("npu0", (0,), 60 * GIB),)), large_host())
    assert free_in_the_fleet(host) == Claims(Inventory(host)).host_memory == 4 * GIB
    with pytest.raises(DoesNotFit, match="has 4GiB that no card or VM claims"):
        imagined.plan(Spec(vms=(VmSpec("v", memory=4 * GIB + MIB, cpu_policy=policy),)), host)
    host = imagined.after(Spec(vms=(VmSpec("v", memory=4 * GIB, cpu_policy=policy),)), host)
    assert free_in_the_fleet(host) == 0
    with pytest.raises(DoesNotFit, match="has 0B"):
        imagined.plan(Spec(cards=(CardSpec("npu1", (1,), MIB),)), host)


def test_a_gpu_cards_memory_is_not():
    card = CardSpec("gpu0", (0,), 70 * GIB, engine=Engine("cuda", CARD))
    assert free_in_the_fleet(imagined.after(Spec(cards=(card,)), large_host())) == 64 * GIB


def test_someone_elses_vm_claims_its_memory_while_it_runs():
    theirs = imagined.foreign(memory=48 * 1024)
    free = [free_in_the_fleet(imagined.with_domain(large_host(), theirs, running)) for running in (False, True)]
    assert free == [64 * GIB, 16 * GIB]


def test_memory_is_overcommitted_only_on_request_and_what_exists_is_left_alone():
    spec = Spec(cards=(CardSpec("npu0", (0,), 30 * GIB),), vms=tuple(VmSpec(name, memory=30 * GIB) for name in "ab"))
    with pytest.raises(DoesNotFit, match="memory_ratio"):
        imagined.plan(spec, large_host())
    host = imagined.after(spec, large_host(memory_ratio=1.5))
    assert not imagined.plan(spec, replace(host, settings=Settings())).changes
