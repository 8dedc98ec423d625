"""Waiting for several slow things at once."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def as_they_end(jobs: Mapping[K, Callable[[], T]]) -> Iterator[tuple[K, Future[T]]]:
    """All start at once. Unlike an executor's, these threads hold up neither Ctrl-C nor the end of the program."""
    ended: queue.SimpleQueue[tuple[K, Future[T]]] = queue.SimpleQueue()

    def run(key: K, job: Callable[[], T]) -> None:
        outcome: Future[T] = Future()
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)
        ended.put((key, outcome))

    for pair in jobs.items():
        threading.Thread(target=run, args=pair, daemon=True).start()
    return (ended.get() for _ in jobs)
