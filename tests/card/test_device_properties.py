"""The device's parsers and page table under generated input, its memory ordering, and its C header."""

import contextlib
import itertools
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import fuzz_targets
from tests.support.machine import CHECKOUT
from vnpu.card.port.guest_memory import GuestMemory
from vnpu.types import errors, transports
from vnpu.wire import documents, messages, ordering, pci, ring, window
from vnpu.wire.ring import HEADER_SIZE, Closed, Queue, ScatteredQueue, Side
from vnpu.wire.window import PAGE_SIZE, Identity, Session, Window


@pytest.mark.parametrize("target", fuzz_targets.SEEDS)
@given(data=st.data())
def test_damaged_streams_are_served_or_refused(target, data):
    stream = bytearray().join(data.draw(st.lists(st.sampled_from(fuzz_targets.SEEDS[target]), min_size=1, max_size=6)))
    for place, byte in data.draw(
        st.dictionaries(st.integers(0, len(stream) - 1), st.integers(0, 255), max_size=4)
    ).items():
        stream[place] = byte
    getattr(fuzz_targets, target)(bytes(stream))


pages = st.integers(0, 11)


@given(
    st.lists(st.tuples(st.sampled_from(["add", "add", "remove", "lend"]), pages, st.integers(1, 4), pages), max_size=30)
)
def test_the_page_table_lends_exactly_what_is_mapped_for_as_long_as_it_is(actions):
    ram = os.memfd_create("ram")
    os.write(ram, b"".join(bytes([page]) * PAGE_SIZE for page in range(16)))
    memory, table, loans = GuestMemory(), {}, {}
    memory.set_bus_master(True)
    for action, first, count, target in actions:
        span, place = range(first, first + count), (first * PAGE_SIZE, count * PAGE_SIZE)

        def lose(first=first):
            del loans[first]
            memory.give_back(first * PAGE_SIZE)

        if action == "lend":
            is_free = all(page in table and not any(page in loan for loan in loans.values()) for page in span)
            with contextlib.nullcontext() if is_free else pytest.raises(errors.BadInput):
                assert list(b"".join(memory.lend(*place, lose))[::PAGE_SIZE]) == [table[page][0] for page in span]
                loans[first] = span
        elif action == "add":
            with pytest.raises(FileExistsError) if table.keys() & span else contextlib.nullcontext():
                memory.add(*place, ram, target * PAGE_SIZE)
                table |= {page: (target + page - first, span) for page in span}
        else:
            splits = any(not set(table[page][1]) <= set(span) for page in table.keys() & span)
            with pytest.raises(OSError, match="Invalid") if splits else contextlib.nullcontext():
                memory.remove(*place)
                table = {page: entry for page, entry in table.items() if page not in span}
        assert all(page in table for loan in loans.values() for page in loan)
    memory.remove(0, 1 << 64)
    os.close(ram)


@given(st.sets(st.integers(0, 39), max_size=8), st.lists(st.binary(min_size=1, max_size=20), max_size=12))
def test_a_scattered_queue_carries_the_same_bytes_as_a_whole_one(cuts, chunks):
    memory = memoryview(bytearray(HEADER_SIZE + 40))
    edges = [0, *sorted(HEADER_SIZE + cut for cut in cuts), len(memory)]
    client, card = Queue(memory, Side.CLIENT), ScatteredQueue([memory[a:b] for a, b in itertools.pairwise(edges)])
    for chunk in chunks:
        client.write(memoryview(chunk))
        assert card.copy(0, card.unread()) == chunk
        ring.relay(card, card)
        assert client.copy(0, client.unread()) == chunk
        client.consume(len(chunk))


@pytest.mark.parametrize("kind", [lambda memory: Queue(memory, Side.CARD), lambda memory: ScatteredQueue([memory])])
def test_a_fence_stands_between_every_count_and_its_bytes(monkeypatch, kind):
    """x86 cannot show a missing fence, so this looks at the memory as each one passes."""
    memory = memoryview(bytearray(HEADER_SIZE + 8))
    card, words, seen = kind(memory), memory[:HEADER_SIZE].cast("Q"), []
    monkeypatch.setattr(ring, "fence", lambda: seen.append((bytes(memory[-4:]), words[16], words[8])))
    card.write(memoryview(b"data"))
    assert (seen, words[16]) == ([(bytes(4), 0, 0), (b"data", 0, 0)], 4)

    def arrive_late():
        memory[HEADER_SIZE : HEADER_SIZE + 2], words[0] = b"ok", 4
        seen.append(words[8])

    words[0], seen[:] = 2, []
    monkeypatch.setattr(ring, "fence", arrive_late)
    assert bytes(card.peek()) == b"ok"  # The count was loaded before the fence, and the bytes after it.
    card.consume(2)
    assert (seen, words[8]) == ([0, 0], 2)
    assert (ordering.fence is ordering.lock_fence) == (os.uname().machine != "x86_64")


def offsets_written(action):
    memory = bytearray(PAGE_SIZE + 2)
    action(memoryview(memory))
    return next(at for at, byte in enumerate(memory) if byte == 0xA5)


def test_the_c_header_agrees_with_the_python_definitions(tmp_path):
    blank = Identity("", 0, 0, 0, 0, 0)

    def identity(**field):
        return lambda memory: Window(memory, blank._replace(**field)).publish_identity()

    def consumed(side):
        return lambda memory: Queue(memory, side).consume(0xA5)

    def produced(side):
        return lambda memory: Queue(memory, side)._publish(0xA5)

    def signalled(memory):
        for _ in range(0xA5):
            Queue(memory, Side.CARD).signal()

    fields = {f"window, {name}": identity(**{name: 0xA5}) for name in Identity._fields if name != "name"} | {
        "window, session_wanted": lambda memory: Window(memory, blank).ask(Session(0xA5, 0)),
        "window, version_wanted": lambda memory: Window(memory, blank).ask(Session(0, 0xA5)),
        "window, session_granted": lambda memory: Window(memory, blank).grant(Session(0xA5, 0)),
        "window, version_granted": lambda memory: Window(memory, blank).grant(Session(0, 0xA5)),
        "queue, request_produced": produced(Side.CLIENT),
        "queue, request_consumed": consumed(Side.CARD),
        "queue, reply_produced": produced(Side.CARD),
        "queue, reply_consumed": consumed(Side.CLIENT),
        "queue, closed": lambda memory: Queue(memory, Side.CARD).mark_closed(0xA5),
        "queue, signals": signalled,
    }
    facts = {f"offsetof(struct vnpu_{field})": offsets_written(action) for field, action in fields.items()}
    facts |= {"offsetof(struct vnpu_window, name)": blank._replace(name="here").pack().index(b"here")}
    sizes = {"window": PAGE_SIZE, "queue": HEADER_SIZE, "prefix": messages.PREFIX.size}
    facts |= {f"sizeof(struct vnpu_{name})": size for name, size in sizes.items()}
    numbers = {name: value for module in (pci, window) for name, value in vars(module).items() if type(value) is int}
    numbers |= {f"CLOSED_{reason.name}": reason.value for reason in Closed}
    numbers |= dict(zip(("IVSHMEM_VENDOR", "IVSHMEM_DEVICE"), pci.IVSHMEM_ID, strict=True))
    numbers |= dict(
        zip(("DEFAULT_VENDOR", "DEFAULT_DEVICE"), transports.parse_pci_id(transports.DEFAULT_PCI_ID), strict=True)
    )
    numbers |= {"MAX_JSON": documents.MAX_DOCUMENT, "MAX_PARTS": messages.MAX_PARTS, "STATUS_FAILED": 1}
    for error in (errors.BadInput, errors.NotFound, errors.DoesNotFit, errors.NotReady):
        numbers["STATUS" + re.sub("([A-Z])", r"_\1", error.__name__).upper()] = error.exit_status
    texts = {"SIGNATURE": pci.SIGNATURE, "WINDOW_MAGIC": blank.pack()[:8], "MESSAGE_MAGIC": messages.MAGIC}
    header = CHECKOUT / "qemu-devices/vnpu.h"
    for name, value in re.findall(r"#define VNPU_(\w+) (\S+)", header.read_text()):
        assert value == f'"{texts[name].decode()}"' if name in texts else int(value, 0) == numbers[name], name
    checks = "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    (tmp_path / "check.c").write_text(f'#include <stddef.h>\n#include "{header}"\n{checks}')
    strict = ["gcc", "-std=c11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only"]
    subprocess.run([*strict, tmp_path / "check.c", header.with_name("vnpu-run.c")], check=True)
