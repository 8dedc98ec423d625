"""Picking the best of the placements that fit, and saying why it won or why none did."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from vnpu.types.errors import BadInput, DoesNotFit
from vnpu.types.settings import Candidate, Rule

T = TypeVar("T")
_MOST_LINES = 40


class Criterion(NamedTuple, Generic[T]):
    name: str
    figure: Callable[[T], float]
    sign: int = 1  # 1 if less is better.
    show: Callable[[float], str] = "{:g}".format


@dataclass
class Notes:
    """What a choice has to tell its user."""

    warnings: list[str] = field(default_factory=list)
    explanation: list[str] | None = None  # None unless it is asked for, since it takes time.
    refused: dict[str, str] = field(default_factory=dict)  # Why each candidate of the present choice is ruled out.


class Ranking(Generic[T]):
    def __init__(self, rule: Rule | None, view: Callable[[T], Candidate], notes: Notes) -> None:
        self._rule, self._view, self._notes = rule, view, notes
        self._scores: dict[int, float] = {}

    def allowed(self, fits: Iterable[T]) -> list[T]:
        """Those that the user's rule gives a score."""
        kept = []
        for fit in fits:
            verdict = _ask(self._rule, self._view(fit)) if self._rule else 0.0
            if isinstance(verdict, str):
                self._notes.refused[label(self._view(fit))] = f"your rule says: {verdict}"
            else:
                self._scores[id(fit)] = verdict
                kept.append(fit)
        return kept

    def best(self, subject: str, fits: Sequence[T], criteria: Sequence[Criterion[T]]) -> T:
        """The user's score and then each criterion keep the fits that they like most. The first of those left wins."""
        lines: list[str] = []
        explanation, view = self._notes.explanation, self._view
        for criterion in (Criterion[T]("your rule's score", lambda fit: self._scores[id(fit)], -1), *criteria):
            figures = [criterion.figure(fit) * criterion.sign for fit in fits]
            least = min(figures)
            if explanation is not None:
                lines[:0] = [
                    f"{label(view(fit))}: lost on {criterion.name}, with {criterion.show(figure * criterion.sign)} "
                    f"against {criterion.show(least * criterion.sign)}"
                    for fit, figure in zip(fits, figures, strict=True)
                    if figure != least
                ]
            fits = [fit for fit, figure in zip(fits, figures, strict=True) if figure == least]
        if explanation is not None:
            lines[:0] = [f"{label(view(fit))}: as good, but later in order" for fit in fits[1:]]
            lines += [f"{name}: ruled out, since {reason}" for name, reason in self._notes.refused.items()]
            rivals = ":" if lines else ", the only candidate."
            explanation += [f"The {subject} goes on {label(view(fits[0]))}{rivals}", *_listed(lines)]
        return fits[0]


def strategy_sign(strategy: str) -> int:
    """Packing fills what is fullest, and spreading what is emptiest."""
    return 1 if strategy == "pack" else -1


def label(candidate: Candidate) -> str:
    nodes = f"node{'s' * (len(candidate.nodes) > 1)} {', '.join(map(str, candidate.nodes))}"
    parts = [nodes if candidate.nodes else "", ", ".join(dict.fromkeys(candidate.cards))]
    return " with ".join(filter(None, parts)) or "the whole host"


def refusal(subject: str, refused: Mapping[str, str], fix: str) -> DoesNotFit:
    lines = _listed([f"{name}: {reason}" for name, reason in refused.items()])
    return DoesNotFit("\n".join((f"The {subject} does not fit.", *lines, fix)))


def _listed(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return [f"  {line}" for line in (*lines[:_MOST_LINES], *more)]


def _ask(rule: Rule, candidate: Candidate) -> float | str:
    try:
        verdict = rule(candidate)
    except Exception as error:
        raise BadInput(f"The placement rule failed on {label(candidate)}: {error!r}. Mend it, or unset it.") from error
    if not isinstance(verdict, str | int | float) or verdict != verdict:
        raise BadInput(f"The placement rule returned {verdict!r}. Return a number, or a reason to refuse.")
    return verdict
