"""A mirrored window, whose stream breaks off at any byte."""

import contextlib
import mmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnpu.types.errors import ProtocolError
from vnpu.wire import detour
from vnpu.wire.ring import RING_SIZE, Side
from vnpu.wire.window import WINDOW_SIZE, Identity, Window


class End:
    def __init__(self, side, nonce):
        memory = memoryview(mmap.mmap(-1, WINDOW_SIZE, mmap.MAP_PRIVATE))
        window, self.mirror = Window(memory, Identity("a", 1)), detour.Mirror(memory, side, nonce)
        self.queue = window.reset_queue(3) if side == Side.CARD else window.guest_queue(3)

    def read(self):
        data = self.queue.copy(0, self.queue.unread())
        self.queue.consume(len(data))
        return data


def ends():
    nonce, greeting = detour.greeting()
    return End(Side.CARD, nonce), End(Side.CLIENT, detour.take_greeting(bytearray(greeting)))


def test_more_than_a_ring_goes_each_way():
    data = bytes(range(251)) * (3 * RING_SIZE // 251)
    for writer, reader in (ends(), ends()[::-1]):
        unsent, got = memoryview(data), bytearray()
        for _ in range(8):
            unsent = unsent[writer.queue.write(unsent[:700_001]) :]
            reader.mirror.take(writer.mirror.changes())
            got += reader.read()
            writer.mirror.take(reader.mirror.changes())
        assert got == data


@given(st.lists(st.sampled_from([b"x", bytes(9), b"\xff", detour.greeting()[1][-16:]]), min_size=1), st.data())
def test_a_guest_gets_no_wrong_byte_and_finds_the_next_host(pieces, choose):
    """Even if what it was being sent looks like a greeting."""
    (port, guest), heard, sent = ends(), bytearray(), bytearray()
    for piece in pieces:
        port.queue.write(memoryview(piece))
        sent += port.mirror.changes()
    nonce, greeting = detour.greeting()
    stream, step = sent[: choose.draw(st.integers(0, len(sent)))] + greeting, choose.draw(st.integers(7, 40000))
    found, is_broken = None, False
    for at in range(0, len(stream), step):
        heard += stream[at : at + step]
        with contextlib.suppress(ProtocolError):
            was_broken, is_broken = is_broken, True
            if not was_broken:
                guest.mirror.take(heard)
                is_broken = False
        found = found or (is_broken and detour.take_greeting(heard))
    assert (found, b"".join(pieces).startswith(guest.read())) == (nonce, True)


def test_a_port_passes_over_what_was_meant_for_the_last():
    (_, old_guest), (port, guest) = ends(), ends()
    old_guest.queue.write(memoryview(b"old"))
    guest.queue.write(memoryview(b"new"))
    port.mirror.take(old_guest.mirror.changes()[5:] + guest.mirror.changes())
    assert port.read() == b"new"


@pytest.mark.parametrize(("at", "size"), [(WINDOW_SIZE - 1, 2), (0, 1 << 20)])
def test_a_frame_stays_in_the_window(at, size):
    nonce, _ = detour.greeting()
    with pytest.raises(ProtocolError):
        End(Side.CARD, nonce).mirror.take(bytearray(nonce + at.to_bytes(4, "little") + size.to_bytes(4, "little")))
