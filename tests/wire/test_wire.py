"""Rings and messages, with rings small enough to wrap many times."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vnpu.types.errors import ProtocolError
from vnpu.wire import values
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.ring import HEADER_SIZE, Queue, Side, relay


def both_ends(ring_size):
    memory = memoryview(bytearray(HEADER_SIZE + 2 * ring_size))
    return Queue(memory, Side.CLIENT), Queue(memory, Side.CARD), memory


@given(
    st.lists(st.lists(st.binary(max_size=300), max_size=3), min_size=1, max_size=4),
    st.integers(2, 64),
    st.integers(2, 64),
)
def test_messages_cross_a_relay_whole_with_no_wakeup_lost(messages, first_size, second_size):
    client, relay_in, _ = both_ends(first_size)
    relay_out, card, _ = both_ends(second_size)
    sender, receiver, received = Sender(client), Receiver(card, 1000), []
    for number, parts in enumerate(messages):
        sender.put({"n": number}, [memoryview(part) for part in parts])
    awake = {"client"}
    while awake:  # A party acts only when a neighbour's doorbell has woken it.
        party = min(awake)
        awake.remove(party)
        if party == "client":
            sender.flush()
        elif party == "relay":
            relay(relay_in, relay_out)
        else:
            received += iter(receiver.poll, None)
        bells = {client: "relay", relay_in: "client", relay_out: "card", card: "relay"}
        awake |= {peer for queue, peer in bells.items() if queue.take_news()}
    assert [(message.document["n"], message.parts) for message in received] == list(enumerate(messages))


@given(st.lists(st.tuples(st.booleans(), st.binary(min_size=5, max_size=6)), max_size=30))
def test_messages_that_repeat_a_heading_are_read_whole_round_the_rings_end(messages):
    client, card, _ = both_ends(71)
    sender, receiver = Sender(client), Receiver(card, 100)
    for flag, part in messages:
        sender.put({"flag": flag}, [memoryview(part)])
        assert sender.flush()
        assert receiver.poll() == ({"flag": flag, "parts": [len(part)]}, [part])


keys = st.sampled_from(["map", "strings", "shape", "dtype", "size"])
trees = st.recursive(
    st.none() | st.integers(-2, 4) | st.floats() | st.sampled_from(["map", "strings", "uint8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)


@given(trees, st.binary(max_size=4))
def test_a_composite_value_is_read_or_refused(tree, dense):
    text = json.dumps(tree).encode()
    try:
        value = values.unpack({"dtype": "composite"}, bytearray(len(text).to_bytes(8, "little") + text + dense))
    except ProtocolError:
        return
    assert value is None or isinstance(value, list | dict | np.ndarray)


def test_an_oversized_message_is_skipped_and_the_next_is_read():
    client, card, _ = both_ends(512)
    sender, receiver = Sender(client), Receiver(card, 10)
    for size in (11, 10):
        sender.put({}, [memoryview(bytes(size))])
    sender.flush()
    assert [receiver.poll().parts, receiver.poll().parts] == [None, [bytes(10)]]


@pytest.mark.parametrize("position", [65, 2**64 - 1])
def test_a_position_out_of_range_is_never_used(position):
    _, card, memory = both_ends(64)
    memory[0:8] = memory[192:200] = position.to_bytes(8, "little")
    with pytest.raises(ProtocolError):
        card.peek()
    with pytest.raises(ProtocolError):
        card.write(memoryview(b"x"))
