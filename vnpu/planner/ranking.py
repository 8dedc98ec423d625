"""Picking the best of the placements that fit, and saying why it won or why none did."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from vnpu.model.errors import BadInput, DoesNotFit
from vnpu.model.settings import Candidate, Rule
from vnpu.planner.draft import Draft

T = TypeVar("T")
_MOST_LINES = 40


class Criterion(NamedTuple, Generic[T]):
    name: str
    figure: Callable[[T], float]
    sign: int = 1  # 1 if less is better.
    show: Callable[[float], str] = "{:g}".format


def strategy_sign(draft: Draft) -> int:
    """Packing fills what is fullest, and spreading what is emptiest."""
    return 1 if draft.host.settings.strategy == "pack" else -1


def label(candidate: Candidate) -> str:
    nodes = f"node{'s' * (len(candidate.nodes) > 1)} {', '.join(map(str, candidate.nodes))}"
    parts = [nodes if candidate.nodes else "", ", ".join(dict.fromkeys(candidate.cards))]
    return " with ".join(filter(None, parts)) or "the whole host"


def scored(
    draft: Draft, fits: Sequence[T], view: Callable[[T], Candidate], refused: dict[str, str]
) -> dict[int, float]:
    """The user's score for each fit, by its id. One that the rule refuses gets none."""
    rule = draft.host.settings.rule
    verdicts = {id(fit): _ask(rule, view(fit)) if rule else 0.0 for fit in fits}
    refused |= {label(view(fit)): f"your rule says: {v}" for fit in fits if isinstance(v := verdicts[id(fit)], str)}
    return {key: verdict for key, verdict in verdicts.items() if not isinstance(verdict, str)}


def best(
    draft: Draft,
    subject: str,
    fits: Sequence[T],
    view: Callable[[T], Candidate],
    criteria: Sequence[Criterion[T]],
    refused: Mapping[str, str],
) -> T:
    """Each criterion in turn keeps the fits that it likes most. The first of those left wins."""
    lines: list[str] = []
    for criterion in criteria:
        figures = [criterion.figure(fit) * criterion.sign for fit in fits]
        least = min(figures)
        if draft.explain:
            lines[:0] = [
                f"{label(view(fit))}: lost on {criterion.name}, with {criterion.show(figure * criterion.sign)} "
                f"against {criterion.show(least * criterion.sign)}"
                for fit, figure in zip(fits, figures, strict=True)
                if figure != least
            ]
        fits = [fit for fit, figure in zip(fits, figures, strict=True) if figure == least]
    if draft.explain:
        lines[:0] = [f"{label(view(fit))}: as good, but later in order" for fit in fits[1:]]
        lines += [f"{name}: ruled out, since {reason}" for name, reason in refused.items()]
        rivals = ":" if lines else ", the only candidate."
        draft.explanation += [f"The {subject} goes on {label(view(fits[0]))}{rivals}", *_listed(lines)]
    return fits[0]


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
