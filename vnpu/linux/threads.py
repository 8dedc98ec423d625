"""Waiting on threads that hold up neither Ctrl-C nor the end of the program, and so can be left behind."""

import _thread
import functools
import queue
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn, TypeVar

from vnpu.types.errors import NotReady

K = TypeVar("K")
T = TypeVar("T")


def as_they_end(jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, Callable[[], T]]]:
    """All start at once. Each comes with a function that returns its result, or raises its error."""
    ended = _start(jobs)
    return (ended.get() for _ in jobs)


def within(seconds: float, job: Callable[[], T], complaint: str) -> T:
    """For a library that waits in C, for ever. Python handles no signal until such a call returns."""
    try:
        _, outcome = _start({None: job}).get(timeout=seconds)
    except queue.Empty:
        raise NotReady(complaint) from None
    return outcome()


def _start(jobs: Mapping[K, Callable[[], T]]) -> "queue.SimpleQueue[tuple[K, Callable[[], T]]]":
    ended: queue.SimpleQueue[tuple[K, Callable[[], T]]] = queue.SimpleQueue()

    def run(key: K, job: Callable[[], T]) -> None:
        try:
            ended.put((key, [job()].pop))
        except BaseException as error:
            ended.put((key, functools.partial(_raise, [error])))

    for pair in jobs.items():
        _thread.start_new_thread(run, pair)  # A threading.Thread has a finalizer, in which Python would lose a Ctrl-C.
    return ended


def _raise(errors: list[BaseException]) -> NoReturn:
    raise errors.pop()  # No frame keeps it, so its traceback makes no cycle that would hold a connection open.
