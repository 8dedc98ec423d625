"""`@frozen` classes are dataclasses, whatever is done to them first."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from vnpu.types.codec import from_plain
from vnpu.types.frozen import frozen


def new_classes():
    @frozen
    class Base:
        name: str

    @frozen
    class Sized(Base):
        sizes: tuple[int, ...] = dataclasses.field(default_factory=tuple)

    return Base, Sized


@pytest.mark.parametrize(
    "first", [lambda kind: kind("x"), dataclasses.fields, lambda kind: from_plain(kind, {"name": "x"})]
)
def test_it_is_a_frozen_dataclass(first):
    base, sized = new_classes()
    first(sized)
    value = sized("a", (1,))
    assert [field.name for field in dataclasses.fields(sized)] == ["name", "sizes"]
    assert {copy.copy(value), dataclasses.replace(sized("a"), sizes=(1,))} == {value} != {base("a")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.name = "b"


def test_threads_may_all_be_the_first():
    with ThreadPoolExecutor(8) as pool:
        for _ in range(20):
            assert len(set(pool.map(new_classes()[1], "a" * 8))) == 1
