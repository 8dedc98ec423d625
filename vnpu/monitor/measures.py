"""The measures of GB/T 45401.1, clauses 8.1 and 9.

Our copy of the standard names each formula's symbols but lacks the formula, so these are our readings.
A measure that its figures do not determine is None.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean


def deviation(baseline: float, part: float, throughput: float) -> float:
    """|P·a - p|, for a slice's `part` of the card. Formula 1 sums it over the slices; clause 8.1 calls it the offset.

    A card that does 200 a second alone, with a half that does 95, gives 5.
    """
    return abs(baseline * part - throughput)


def loss(seconds_alone: float, seconds_on_slice: float, part: float) -> float:
    """Formula 2: 1 - (Tp·cores_p) / (Tv·cores_v). A time slice's cores are its `part` of the card's.

    A task of 10 s that takes 50 s on a quarter has lost 0.2.
    """
    return 1 - seconds_alone / (seconds_on_slice * part)


def fluctuation(mean_seconds: Sequence[float]) -> float | None:
    """Formula 3: the slowest of equal slices' mean times over the fastest's."""
    return max(mean_seconds) / min(mean_seconds) if mean_seconds and min(mean_seconds) > 0 else None


def card_utilization(samples: Iterable[tuple[bool, float | None]], only_occupied: bool = False) -> float | None:
    """Formula 5, from whether the card was occupied at each sample, and its reading if it gave one."""
    kept = [(occupied, reading) for occupied, reading in samples if occupied or not only_occupied]
    counted = [float(occupied) if reading is None else reading for occupied, reading in kept]
    return fmean(counted) if counted else None


def cluster_utilization(cards: Sequence[float | None]) -> float | None:
    """Formula 4. A card with no figure has failed or was never used, and counts as idle."""
    return fmean(card or 0.0 for card in cards) if cards else None


def task_utilization(periods: Iterable[tuple[float, Sequence[float]]]) -> float | None:
    """Formula 6, from each period's seconds and the utilization of the cards that the task held in it."""
    held = [(seconds, fmean(cards)) for seconds, cards in periods if cards and seconds > 0]
    return fmean([mean for _, mean in held], [seconds for seconds, _ in held]) if held else None


def success_rate(placed: int, holdable_requests: int) -> float | None:
    """Requests for more than the hardware has do not count."""
    return placed / holdable_requests if holdable_requests else None
