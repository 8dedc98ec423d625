"""A real port and card, with this test playing QEMU and a guest that may be hostile."""

import contextlib
import mmap
import os
import select
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.machine import eventually, kill
from tests.support.models import NEGATE, assert_works
from vnpu.guest import pci
from vnpu.guest.agent import Agent
from vnpu.guest.link import Link
from vnpu.linux import daemons, vnpu_devices
from vnpu.manager import Manager
from vnpu.planner._draft import Draft
from vnpu.planner.slices import put_slice
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError
from vnpu.types.spec import SliceSpec
from vnpu.types.units import MIB
from vnpu.wire import control, sockets
from vnpu.wire.channel import Channel
from vnpu.wire.ring import HEADER_SIZE, QUEUE_SIZE
from vnpu.wire.window import MAX_LEASES, PAGE_SIZE, Identity


class PlayedGuest:
    """Takes ivshmem's greeting as QEMU does, and offers the agent's Link what its PCI driver would."""

    recall = dma = None

    def __init__(self, path):
        self.qemu = sockets.connect(path, 10)
        greeting = [socket.recv_fds(self.qemu, 8, 1)[:2] for _ in range(5)]
        assert [struct.unpack("<q", number)[0] for number, _ in greeting] == [0, 1, -1, 0, 1]
        self._descriptors = memory, self._doorbell, self.interrupt = [passed[0] for _, passed in greeting[2:]]
        self.window = memoryview(mmap.mmap(memory, 0))
        self.link = Link(self, Identity.unpack(bytes(self.window[:PAGE_SIZE])))

    def is_present(self):
        return True

    def ring_doorbell(self):
        os.eventfd_write(self._doorbell, 1)

    def clear_interrupt(self):
        os.eventfd_read(self.interrupt)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.qemu.close()
        for descriptor in self._descriptors:
            os.close(descriptor)


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card(neighbour=(50, "256MiB"))
    manager = Manager(shared_host.layout, "qemu:///system")
    draft = Draft(manager.observe(ask_libvirt=False))
    put_slice(draft, SliceSpec("held", "npu0", share=500, memory=256 * MIB), owner="vm/played")
    manager.journal.carry_out(draft.plan)
    return shared_host


@pytest.fixture
def plug(card):
    return lambda: PlayedGuest(card.layout.port_folder("held") / "ivshmem.sock")


def lease(name, share=10, memory=MIB, parent=None, **more):
    return {"name": name, "share": share, "memory": memory, "parent": parent, **more}


def leases_on(card):
    return [(granted["name"], granted["share"]) for granted in card.json("slice-info", "held")["guest_slices"]]


def test_a_port_serves_only_the_qemu_with_its_owners_uuid(card):
    folder = card.layout.port_folder("held")
    program = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); sys.exit(any(s.recv(8)))"

    def is_served(uuid):
        return subprocess.run([sys.executable, "-c", program, folder / "ivshmem.sock", "-uuid", uuid]).returncode == 0

    (folder / "domain").write_text("1234")
    try:
        assert [is_served(uuid) for uuid in ("1234", "12345", "9")] == [True, False, False]
    finally:
        (folder / "domain").write_text("")


@pytest.mark.parametrize(
    ("policy", "terms", "breaks"),
    [("hybrid", {"share": 0}, "fixed"), ("fixed", {"priority": "high"}, "hybrid")],
)
def test_the_host_cannot_choose_a_policy_that_breaks_a_guests_slice(card, plug, policy, terms, breaks):
    card.run("card-set", "npu0", "--policy", policy)
    with plug() as guest:
        guest.link.call("set_leases", leases=[lease("x", **terms)])
        assert "held@x" in card.run("card-set", "npu0", "--policy", breaks, status=2).stderr
        assert guest.link.call("status")["policy"] == policy
        guest.link.call("set_leases", leases=[lease("x", **terms)], policy=policy)
        card.run("card-set", "npu0", "--policy", breaks)
    eventually(lambda: leases_on(card) == [])
    card.run("card-set", "npu0", "--policy", "fixed")


def test_leases_last_until_the_guest_resets_or_goes(card, plug):
    with plug() as guest:
        assert guest.link.window.identity[:2] == ("held", 256 * MIB)
        guest.link.call("set_leases", leases=[lease("x", 600, 2 * MIB), lease("y", 500, parent="x")])
        assert leases_on(card) == [("x", 60), ("y", 50)]
        assert set(guest.link.call("status")["slices"]) == {"x", "y"}
        guest.link.reset()
        assert leases_on(card) == []
        guest.link.call("set_leases", leases=[lease("z")])
    eventually(lambda: leases_on(card) == [])


@pytest.mark.parametrize(
    ("leases", "error"),
    [
        ([lease("x", 600), lease("y", 500)], DoesNotFit),
        ([lease("x", memory=257 * MIB)], DoesNotFit),
        ([lease(f"n{n}") for n in range(MAX_LEASES + 1)], DoesNotFit),
        ([lease("x", -500), lease("y", 1500)], BadInput),
        ([lease("x", parent="neighbour")], BadInput),
        ([lease("x", parent="x")], BadInput),
        ([lease("x"), lease("x")], BadInput),
        ([lease("../neighbour")], BadInput),
        ([lease("x", policy="os:getpid")], BadInput),
        ([lease("x", priority="higher")], BadInput),
        ([lease("x", ceiling=1001)], BadInput),
    ],
)
def test_a_guest_divides_only_what_it_holds(card, plug, leases, error):
    with plug() as guest:
        with pytest.raises(error):
            guest.link.call("set_leases", leases=leases)
        assert guest.link.call("status")["slices"] == {}


def test_a_guest_chooses_its_own_policy_and_hears_of_a_resize(card, plug):
    with plug() as guest:
        with pytest.raises(BadInput, match="no policy"):
            guest.link.call("set_leases", leases=[], policy="os:getpid")
        guest.link.call("set_leases", leases=[lease("x", memory=100 * MIB)], policy="weighted")
        assert guest.link.call("status")["policy"] == "weighted"
        resize = {"name": "held", "parent": None, "share": 500}
        with pytest.raises(DoesNotFit, match="guest that has 'held' hold 100MiB"):
            control.call(card.layout.card_folder("npu0"), "put_slice", **resize, memory=64 * MIB)
        for memory in (128 * MIB, 256 * MIB):
            control.call(card.layout.card_folder("npu0"), "put_slice", **resize, memory=memory)
            assert (
                guest.link.call("status")["memory"] == Identity.unpack(bytes(guest.window[:PAGE_SIZE])).memory == memory
            )
        guest.link.reset()
        assert guest.link.call("status")["policy"] == "fixed"


def test_a_guest_opens_only_its_own_slices_and_queues(plug):
    with plug() as guest:
        with pytest.raises(NotFound):
            guest.link.call("open", queue=1, slice="neighbour")
        for queue, name in [(1, "../neighbour"), (0, None), (63, None), (-1, None)]:
            with pytest.raises(BadInput):
                guest.link.call("open", queue=queue, slice=name)
        assert guest.link.call("open", queue=62, slice=None) == {"parts": []}


@contextlib.contextmanager
def half_started(card):
    """The card as the next command has it for a moment after a crash: answering, with no slice yet."""
    supervisor, folder = card.json("card-info", "npu0")["supervisor_pid"], card.layout.card_folder("npu0")
    arguments = Path(f"/proc/{supervisor}/cmdline").read_text().split("\0")[-3:-1]
    kill(supervisor)
    eventually(lambda: daemons.pid_of(folder) is None)
    daemons.ensure(folder, "vnpu.card.supervisor", *arguments)
    try:
        yield
    finally:
        card.run("slice-list")


def test_a_card_that_is_starting_again_does_not_say_that_a_guests_slice_is_gone(card, plug):
    with plug() as guest:
        guest.link.call("set_leases", leases=[lease("x")])
        with half_started(card):
            for op in ("open", "describe", "status", "totals", "set_leases"):
                with pytest.raises(NotReady, match="starting again"):
                    guest.link.call(op, queue=1, slice="x", leases=[])
        assert guest.link.call("open", queue=1, slice="x") == {"parts": []}


def test_an_agent_asks_for_its_slices_until_the_card_takes_them(card, plug, tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "DEVICES_FOLDER", tmp_path / "devices")
    with plug() as guest, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(pci, "open_device", lambda _: guest)
        monkeypatch.setattr(vnpu_devices, "remember", lambda *_: None)
        agent = Agent(guest.link.window.identity, tmp_path, tmp_path / "slices", tmp_path)

        def served(ask):
            asked = pool.submit(ask)
            while not asked.done():
                agent._loop.step(0.01)
            return asked.result()

        def connect():
            Channel.connect(tmp_path / "slices/x" / sockets.SLICE_SOCKET, 10).hang_up()

        served(lambda: control.call(tmp_path, "put_slice", **lease("x")))
        agent._driven.link.up = False  # As when the card has kept it waiting too long.
        with half_started(card), pytest.raises(NotReady):
            served(connect)
        served(connect)
        assert leases_on(card) == [("x", 1)]


def test_each_qemu_gets_a_clean_window_and_a_second_is_turned_away(card, plug):
    with plug() as first:
        first.link.reset()
        first.window[-6:] = b"secret"
        with sockets.connect(card.layout.port_folder("held") / "ivshmem.sock", 10) as second:
            assert struct.unpack("<q", second.recv(8)) != (0,)  # Not the version that QEMU goes on with.
        first.link.call("ping")
    with plug() as later:
        assert later.window[-6:] == bytes(6)
    port = daemons.pid_of(card.layout.port_folder("held"))
    eventually(lambda: "vnpu-window" not in Path(f"/proc/{port}/maps").read_text())
    assert (card.layout.port_folder("held") / "ivshmem.sock").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("arrives", [True, False])
def test_an_agent_relies_only_on_an_interrupt_that_has_arrived(plug, arrives):
    silent = os.eventfd(0)
    with plug() as guest:
        offered = guest.interrupt = guest.interrupt if arrives else silent
        guest.link.start()
        assert guest.interrupt == (offered if arrives else None)
        assert guest.link.call("status")["memory"] == 256 * MIB
    os.close(silent)


def test_an_agent_refuses_a_device_that_is_too_new(plug):
    with plug() as guest, pytest.raises(NotReady, match="guest package"):
        Link(guest, guest.link.window.identity._replace(oldest_version=3, newest_version=4))


def test_a_driver_of_version_1_is_still_served(plug):
    """It knows only these offsets, and writes no version."""
    with plug() as guest:
        guest.link.reset()
        words = guest.window[: 2 * PAGE_SIZE].cast("Q")
        words[128 // 8] = 77
        guest.ring_doorbell()
        eventually(lambda: words[192 // 8] == 77)
        body = b'{"op":"open","queue":1,"slice":null,"parts":[]}'
        request = b"vNPU" + struct.pack("<I", len(body)) + body
        guest.window[2 * PAGE_SIZE :][: len(request)], words[PAGE_SIZE // 8] = request, len(request)
        guest.ring_doorbell()
        eventually(lambda: words[(PAGE_SIZE + 128) // 8])
        assert guest.window[2 * PAGE_SIZE + MIB :][:20] == b'vNPU\x0c\0\0\0{"parts":[]}'
        assert struct.unpack_from("<I", guest.window, 8) == (1,)


def test_an_agent_speaks_version_1_to_an_older_host(plug):
    with plug() as guest:
        link = Link(guest, guest.link.window.identity._replace(newest_version=1, features=1))
        assert (link.call("status")["slices"], link.window.granted().version, link.has_dma) == ({}, 1, False)


def test_an_agent_that_asks_during_another_grant_still_gets_its_version(plug, monkeypatch):
    with plug() as guest:
        window = guest.link.window

        def ask_just_after_another_driver(session):
            """That one's grant falls between this one's two stores, and clears the first."""
            monkeypatch.undo()
            window.ask(session._replace(number=session.number ^ 1))
            guest.ring_doorbell()
            eventually(lambda: window.granted().number == session.number ^ 1)
            guest.window[128:136] = session.number.to_bytes(8, "little")

        monkeypatch.setattr(window, "ask", ask_just_after_another_driver)
        guest.link.reset()
        assert (guest.link.call("status")["slices"], window.granted().version) == ({}, 2)


def test_an_agent_whose_version_is_refused_says_so(plug):
    with plug() as guest:
        guest.link.version = 99
        with pytest.raises(VnpuError, match="refuses protocol 99"):
            guest.link.reset()


places = st.sampled_from([0, 128, *(PAGE_SIZE + q * QUEUE_SIZE + at for q in (0, 1) for at in (0, 192, HEADER_SIZE))])


@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(st.tuples(places, st.binary(min_size=1, max_size=40)), min_size=1, max_size=6))
def test_garbage_in_the_window_harms_only_its_guest(card, writes):
    neighbour = card.session("neighbour", NEGATE)
    with PlayedGuest(card.layout.port_folder("held") / "ivshmem.sock") as guest:
        guest.link.call("open", queue=1, slice=None)
        for offset, garbage in writes:
            guest.window[offset : offset + len(garbage)] = garbage
            guest.ring_doorbell()
            select.select([guest.interrupt], [], [], 0.002)
        guest.link.reset()
        assert guest.link.call("status")["slices"] == {}
    assert neighbour._replicas[0].connection.alive()
    assert_works(neighbour)


def test_an_unknown_request_is_refused_and_the_link_lives(plug):
    with plug() as guest:
        for request in ({"op": "format"}, {"op": "open", "queue": "1"}, {"op": "set_leases", "leases": [7]}):
            with pytest.raises(VnpuError, match=r"unknown here|missing or is not"):
                guest.link.call(**request)
        assert guest.link.up
