"""The memory fence that shared rings need on CPUs that reorder, from the standard library alone."""

import _thread
import os


def lock_fence() -> None:
    """No earlier load or store passes a later one.

    A lock's release follows all that came before, its acquisition precedes all that comes after, and
    on one lock those two keep their order. The lock is new, so that no other thread can hold it.
    """
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def _no_fence() -> None:
    """x86 moves only a load ahead of an earlier store, and no rule of the rings forbids that."""


fence = _no_fence if os.uname().machine == "x86_64" else lock_fence
