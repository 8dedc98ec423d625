"""A real vfio-user port and card, message by message against QEMU's specification, and then its DMA."""

import contextlib
import errno
import os
import select
import signal
import struct
import sys

import numpy as np
import pytest

from tests.support import played_qemu as qemus
from tests.support.hot_plug import holdings
from tests.support.machine import eventually
from tests.support.models import NEGATE
from tests.support.played_qemu import CONFIG, PAGE, PlayedQemu, framed
from vnpu.types.errors import BadInput
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.ring import Closed, Queue, Side
from vnpu.wire.window import Session

QUEUE = 8 * PAGE
FIRST, SECOND = 1 << 32, 1 << 33


@pytest.fixture(scope="module")
def port(shared_host):
    shared_host.card(held=(50, "256MiB"))
    with qemus.served(shared_host, "held", "vfio-user") as running:
        yield running


@pytest.fixture
def silent(port):
    with PlayedQemu(port[1]) as played:
        yield played


@pytest.fixture
def qemu(silent):
    return silent.start()


@contextlib.contextmanager
def refused(code):
    with pytest.raises(OSError) as refusal:
        yield
    assert refusal.value.errno == code


def test_version_comes_first_and_once_and_answers_only_what_was_proposed(silent):
    with refused(errno.EINVAL):
        silent.read(CONFIG, 0, 4)
    assert silent.hello(7, max_msg_fds=16, pgsizes=4096, write_multiple=True, migration={}) == (
        (0, 1),
        {"max_msg_fds": 1, "pgsizes": 4096},
    )
    with refused(errno.EINVAL):
        silent.hello()


def test_version_data_is_optional_and_a_lower_minor_is_kept(silent):
    assert silent.ask(qemus.VERSION, bytes(4))[:4] == bytes(4)


@pytest.mark.parametrize(
    "data",
    [
        framed(qemus.VERSION, struct.pack("=HH", 1, 0)),
        framed(qemus.VERSION, bytes(4) + b"{\0"),
        framed(qemus.DMA_READ, flags=1),
        struct.pack("=HHIII", 0, 1, 15, 0, 0),
        struct.pack("=HHIII", 0, 1, 1 << 31, 0, 0),
    ],
)
def test_it_hangs_up_on_what_it_cannot_follow(silent, data):
    silent.socket.send(data)
    assert silent.socket.recv(1) == b""


def test_it_describes_its_regions_and_interrupts(qemu):
    assert struct.unpack("=IIII", qemu.ask(qemus.GET_INFO, struct.pack("=IIII", 99, 0, 0, 0))) == (16, 3, 9, 3)

    def region(index, room=32):
        return struct.unpack(
            "=IIIIQQ", qemu.ask(qemus.GET_REGION_INFO, struct.pack("=IIIIQQ", room, 0, index, 0, 0, 0))
        )

    def interrupts(index):
        return struct.unpack("=IIII", qemu.ask(qemus.GET_IRQ_INFO, struct.pack("=IIII", 16, 0, index, 0)))

    present = {0: (3, PAGE), 2: (7, 128 << 20), 7: (3, PAGE)}
    for index in range(9):
        flags, size = present.get(index, (0, 0))
        assert region(index) == (32, flags, index, 0, size, 0)
    assert len(qemu.descriptors) == 2  # The window's, each time that it was asked for.
    assert [interrupts(index)[3] for index in range(3)] == [0, 1, 0]
    for mistake in (
        lambda: region(9),
        lambda: region(0, room=31),
        lambda: interrupts(3),
        lambda: qemu.ask(qemus.GET_INFO),
    ):
        with refused(errno.EINVAL):
            mistake()


@pytest.mark.parametrize("command", [0, qemus.GET_REGION_IO_FDS, qemus.DMA_READ, qemus.DMA_WRITE, 14, 15, 16, 17, 18])
def test_optional_and_unknown_commands_are_refused(qemu, command):
    with refused(errno.ENOTSUP):
        qemu.ask(command, bytes(32))


def test_pipelined_and_unanswered_messages_keep_their_order_however_they_are_cut(qemu):
    place = struct.pack("=QII", 5 << 20, 2, 2)
    for byte in b"".join(framed(qemus.REGION_WRITE, place + data, flags=16) for data in (b"no", b"ok")):
        qemu.socket.send(bytes([byte]))
    assert qemu.read(2, 5 << 20, 2) == qemu.window[5 << 20 :][:2] == b"ok"
    assert len(qemu.read(2, 0, 1 << 20)) == 1 << 20
    for region, offset, count in [(2, 0, (1 << 20) + 1), (CONFIG, 4095, 2), (1, 0, 1), (0, 2**64 - 1, 4)]:
        with refused(errno.EINVAL):
            qemu.read(region, offset, count)
    with refused(errno.EINVAL):
        qemu.ask(qemus.REGION_WRITE, place + b"long")


def test_configuration_space_keeps_its_identity_and_sizes_its_bars(qemu):
    qemu.write(CONFIG, 0, b"\xff" * 0x60)
    config = qemu.read(CONFIG, 0, 256)
    assert (config[:4].hex(), config[9:12].hex(), config[0x44:0x48]) == ("f41af010", "000012", b"vNPU")
    assert struct.unpack_from("<IIQ", config, 0x10) == (2**32 - PAGE, 0, 2**64 - (128 << 20) | 12)
    at, kinds = config[0x34], []
    while at:
        kinds, at = [*kinds, config[at]], config[at + 1]
    assert kinds == [0x09, 0x01, 0x05, 0x10]  # The vendor's own, power, MSI, PCI Express.


def test_interrupts_are_assigned_triggered_and_removed(qemu):
    def triggered(*flags_and_more, **options):
        qemu.set_irqs(*flags_and_more, **options)
        return qemu.clear_interrupt()

    assert [triggered(1 | 32), triggered(2 | 32, data=b"\0"), triggered(2 | 32, data=b"\1")] == [1, 0, 1]
    for removal in ({"flags": 4 | 32}, {"flags": 1 | 32, "count": 0}):
        qemu.set_irqs(4 | 32, descriptors=[qemu.interrupt])
        qemu.set_irqs(**removal)
        assert triggered(1 | 32) == 0
    for flags, index, count in [(1 | 8, 1, 1), (1 | 2 | 32, 1, 1), (1 | 32, 2, 1), (1 | 32, 1, 2), (2 | 32, 1, 1)]:
        with refused(errno.EINVAL):
            qemu.set_irqs(flags, index, count)


def test_maps_may_not_overlap_or_be_split(qemu):
    qemu.map(FIRST, 2 * PAGE)
    qemu.map(FIRST + 2 * PAGE, PAGE, shared=False)
    for address in (FIRST - PAGE, FIRST, FIRST + PAGE, FIRST + 2 * PAGE):
        with refused(errno.EEXIST):
            qemu.map(address, 2 * PAGE)
    for address, size, offset in [(0, 0, 0), (1, PAGE, 0), (2**64 - PAGE, 2 * PAGE, 0), (0, PAGE, 1 << 20)]:
        with refused(errno.EINVAL):
            qemu.map(address, size, offset)
    with refused(errno.EINVAL):
        qemu.unmap(FIRST, PAGE)
    qemu.unmap(0, SECOND)
    qemu.map(FIRST, 3 * PAGE)
    qemu.unmap(0, 0, flags=2)
    qemu.map(FIRST, PAGE)


class MappedClient:
    """A queue whose pages lie in the guest's RAM in the opposite order to their addresses."""

    def __init__(self, qemu, index, address):
        self._qemu, self._ram = qemu, qemu.ram[index * QUEUE :][:QUEUE]
        for page in range(0, QUEUE, PAGE):
            qemu.map(address + page, PAGE, (index + 1) * QUEUE - PAGE - page)
        qemu.link.call("open", queue=index, slice=None, dma={"address": address, "size": QUEUE})
        self.in_window, self._view = qemu.link.window.guest_queue(index), memoryview(bytearray(QUEUE))
        self._queue = Queue(self._view, Side.CLIENT)
        self._sender, self._receiver = Sender(self._queue), Receiver(self._queue, sys.maxsize)
        self.header = self._ram[-PAGE:].cast("Q")
        self._call({"op": "load"}, NEGATE)

    def works(self):
        x = np.random.default_rng().random(20_000, np.float32)
        request = {"op": "run", "inputs": [{"name": "x", "dtype": "float32", "shape": [len(x)]}]}
        return self._call(request, x.tobytes()).parts == [(-x).tobytes()]

    def _call(self, request, part):
        self._sender.put(request, [memoryview(part)])
        words, middle = self._view[:PAGE].cast("Q"), PAGE + (QUEUE - PAGE) // 2
        while True:
            signals = self.in_window.signals
            words[8], words[16] = self.header[8], self.header[16]
            self._view[middle:] = b"".join(self._ram[at : at + PAGE] for at in range(QUEUE - PAGE, -1, -PAGE))[middle:]
            self._sender.flush()
            reply = self._receiver.poll()
            for at in range(PAGE, middle, PAGE // 2):
                self._ram[QUEUE - PAGE - at // PAGE * PAGE + at % PAGE :][: PAGE // 2] = self._view[at:][: PAGE // 2]
            self.header[0], self.header[24] = words[0], words[24]
            self._qemu.ring_doorbell()
            if reply:
                return reply
            while self.in_window.signals == signals:
                assert select.select([self._qemu.interrupt], [], [], 20)[0]
                self._qemu.clear_interrupt()


def test_a_queue_in_scattered_pages_works_with_one_descriptor_and_one_mapping(shared_host, port, qemu):
    qemu.link.reset()  # It returns once the port has cleared up after the last guest.
    before = len(holdings(port[0].pid)[0])
    first, second = MappedClient(qemu, 1, FIRST), MappedClient(qemu, 2, SECOND)
    assert first.works() and second.works()
    descriptors, mappings = holdings(port[0].pid)
    assert mappings.count("/memfd:guest-ram") == 1
    assert descriptors.count("/memfd:guest-ram (deleted)") == 2  # Python keeps one beside a mapping.
    assert "/memfd:guest-ram" not in holdings(shared_host.usage("held")["worker_pid"])[1]
    qemu.unmap(0, 0, flags=2)
    assert (len(holdings(port[0].pid)[0]), holdings(port[0].pid)[1]) == (before, ["/memfd:vnpu-window"])


def test_an_unmapped_page_or_a_bad_count_is_a_fault_of_that_queue_alone(qemu):
    first, second, third = (MappedClient(qemu, index, index << 32) for index in (1, 2, 3))
    qemu.unmap(FIRST + 5 * PAGE, PAGE)
    assert first.in_window.closed == Closed.DMA_FAULT
    third.header[0] = 1 << 40
    qemu.ring_doorbell()
    assert eventually(lambda: third.in_window.closed) == Closed.BAD_COUNT
    assert second.works()
    qemu.write(CONFIG, 4, b"\2")
    assert second.in_window.closed == Closed.DMA_FAULT
    with pytest.raises(BadInput, match="bus mastering"):
        qemu.link.call("open", queue=2, dma={"address": SECOND, "size": QUEUE})


@pytest.mark.parametrize(
    ("address", "size", "cause"),
    [
        (FIRST + PAGE, 3 * PAGE, "Another queue"),
        (0, 4 * PAGE, "0x3000 is not mapped"),
        (8 * PAGE, 3 * PAGE, "0x8000 is not mapped"),
        (16 * PAGE, 3 * PAGE, "0x10000 is not mapped"),
        (1 << 70, 3 * PAGE, "is not mapped"),
        (-PAGE, 3 * PAGE, "whole pages"),
        (1, 3 * PAGE, "whole pages"),
        (0, PAGE, "whole pages"),
    ],
)
def test_a_queue_opens_only_on_memory_of_its_own(qemu, address, size, cause):
    client = MappedClient(qemu, 1, FIRST)
    qemu.map(0, 3 * PAGE)
    qemu.map(8 * PAGE, 3 * PAGE, flags=1)
    qemu.map(16 * PAGE, 3 * PAGE, shared=False)
    with pytest.raises(BadInput, match=cause):
        qemu.link.call("open", queue=2, dma={"address": address, "size": size})
    assert client.works()


@pytest.mark.parametrize(
    "reset", [lambda qemu: qemu.ask(qemus.RESET), lambda qemu: qemu.write(CONFIG, 0x68, b"\0\x80")]
)
def test_a_reset_wipes_the_tenants_state(shared_host, qemu, reset):
    MappedClient(qemu, 1, FIRST)
    qemu.window[-6:] = b"secret"
    reset(qemu)
    assert bytes(qemu.window[128:]).count(0) == len(qemu.window) - 128
    assert qemu.read(CONFIG, 4, 2) == bytes(2)
    eventually(lambda: shared_host.usage("held")["worker_pid"] is None)
    qemu.link.reset()
    qemu.link.call("set_leases", leases=[{"name": "x", "share": 10, "memory": 1 << 20}])
    reset(qemu)
    eventually(lambda: shared_host.json("slice-info", "held")["guest_slices"] == [])


def test_versions_are_negotiated(qemu):
    qemu.map(0, QUEUE)
    for number, (wanted, granted) in enumerate([(2, 2), (3, 0), (0, 1)], 1):
        qemu.link.window.ask(Session(number, wanted))
        qemu.ring_doorbell()
        eventually(lambda: qemu.link.window.granted() == (number, granted))  # noqa: B023
    qemu.link.version = 1
    with pytest.raises(BadInput, match="has no DMA"):
        qemu.link.call("open", queue=1, dma={"address": 0, "size": QUEUE})
    qemu.link.call("open", queue=1)


def test_qemu_is_answered_while_the_card_hangs(shared_host, qemu):
    qemu.link.reset()
    supervisor = shared_host.json("card-info", "npu0")["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    try:
        qemu.link._sender.put({"op": "status"})
        for _ in range(20):
            assert qemu.link._exchange() is None
            qemu.ring_doorbell()
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert eventually(qemu.link._exchange)["slices"] == {}


def test_a_slice_is_served_once_and_nothing_is_overwritten(shared_host, port):
    assert "served already" in shared_host.run("slice-serve", "held", shared_host.folder / "other", status=1).stderr
    assert "exists already" in shared_host.run("slice-serve", "held", port[1], status=2).stderr
