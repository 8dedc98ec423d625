"""A slice's counters, in memory that its worker writes and the supervisor reads, so that neither waits.

A worker that a model has taken over can falsify only its own slice's. Busy time is not here: the kernel counts that.
"""

import mmap
import time
from collections import Counter

from vnpu.wire.channel import sealed_memory

# What a slice has done. A number is the upper end, in microseconds, of a bucket of latencies.
Counts = Counter[str | int]
COUNTERS = ("failed_calls", "memory_refusals", "bytes_in", "bytes_out", "call_microseconds")
_FAILED, _REFUSED, _IN, _OUT, _LATENCY, _ACTIVE, _PEAK, _BUCKETS = range(8)
_LONGEST = (1 << 36) - 1  # 19 hours.


def _bucket_of(microseconds: int) -> int:
    """Sixteen to each doubling, so a bucket's upper end is within 6.25% of all that it holds."""
    shift = max(microseconds.bit_length() - 5, 0)
    return (shift << 4) + (microseconds >> shift)


def _upper_end(bucket: int) -> int:
    shift = max((bucket >> 4) - 1, 0)
    return bucket - (shift << 4) + 1 << shift


WORDS = _BUCKETS + _bucket_of(_LONGEST) + 1


def new_memory() -> int:
    return sealed_memory("vnpu-meter", 8 * WORDS)


class Meter:
    def __init__(self, memory: int) -> None:
        """The counters are at the end of that."""
        self._words = memoryview(mmap.mmap(memory, 0)).cast("q")[-WORDS:]

    def start_work(self) -> None:
        """While it works, the word is its total less the time, and so negative. One word is never read torn."""
        self._words[_ACTIVE] -= time.monotonic_ns()

    def end_work(self) -> None:
        if (active := self._words[_ACTIVE]) < 0:
            self._words[_ACTIVE] = active + time.monotonic_ns()

    def count_bytes(self, received: int, sent: int) -> None:
        self._words[_IN] += received
        self._words[_OUT] += sent

    def calls_and_bytes(self) -> tuple[int, int]:
        return sum(self._words[_BUCKETS:]), self._words[_IN] + self._words[_OUT]

    def count_call(self, nanoseconds: int) -> None:
        microseconds = min(nanoseconds // 1000, _LONGEST)
        self._words[_LATENCY] += microseconds
        self._words[_BUCKETS + _bucket_of(microseconds)] += 1

    def count_failure(self, out_of_memory: bool) -> None:
        self._words[_FAILED] += 1
        self._words[_REFUSED] += out_of_memory

    def count_peak(self, size: int) -> None:
        if size > self._words[_PEAK]:
            self._words[_PEAK] = size

    @property
    def peak(self) -> int:
        """The most memory that its models and tensors have taken."""
        return max(self._words[_PEAK], 0)

    def active_seconds(self) -> float:
        active = self._words[_ACTIVE]
        return max(active + time.monotonic_ns() if active < 0 else active, 0) / 1e9

    def counts(self) -> Counts:
        words = self._words.tolist()
        found: Counts = Counter(dict(zip(COUNTERS, words, strict=False)))
        found.update({_upper_end(bucket): count for bucket, count in enumerate(words[_BUCKETS:]) if count})
        return +found
