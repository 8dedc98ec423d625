"""Which cases clause 9 asks for, and the trials that they need. One trial may serve several tests."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vnpu.tools.conformance.settings import LANGUAGE_MODEL, Settings
from vnpu.types.units import WHOLE, format_share, percent

Tenant = tuple[str, int]  # A model, and the share that it asks for.
# The standard's Table 8.
MIXES: tuple[tuple[Tenant, ...], ...] = (
    (("mobilenet", 250), ("resnet50", 250), ("vgg16", 500)),
    (("mobilenet", 500), ("mobilenet", 250), ("vgg16", 250)),
    (("mobilenet", 250), ("resnet50", 250), ("inception-v3", 500)),
)
EQUALS = 4  # Loss needs three slices or more, and quarters are a size that most cards have.
ROUNDS = 3  # Of a baseline. Every figure of its model rests on it, so one slow moment must not set it.


class Trial(NamedTuple):
    """Workloads that run together, each on a slice. A baseline has the whole card, without vnpu."""

    phase: str
    tenants: tuple[Tenant, ...]
    is_baseline: bool = False
    round: int = 1

    @classmethod
    def baseline(cls, phase: str, model: str) -> "Trial":
        return cls(phase, ((model, WHOLE),), True)

    @property
    def baselines(self) -> list["Trial"]:
        return [Trial.baseline(self.phase, model) for model in self.models]

    @property
    def rounds(self) -> list["Trial"]:
        return [self._replace(round=number + 1) for number in range(ROUNDS if self.is_baseline else 1)]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(model for model, _ in self.tenants))

    @property
    def layout(self) -> str:
        shares = [share for _, share in self.tenants]
        if self.is_baseline:
            return f"{self.models[0]} without vnpu"
        if len(self.models) > 1:
            return " + ".join(f"{model} {format_share(share)}" for model, share in self.tenants)
        if len(set(shares)) == 1:
            return f"{self.models[0]} {len(shares)} x {format_share(shares[0])}"
        return f"{self.models[0]} {' + '.join(str(percent(share)) for share in shares)}%"

    @property
    def name(self) -> str:
        """Unique, so results are kept under it."""
        return f"{self.phase}: {self.layout}" + f", round {self.round}" * self.is_baseline


class Case(NamedTuple):
    test: str
    kind: str
    trial: Trial


def cases_of(settings: Settings) -> list[Case]:
    wanted = [case for phase in settings.phases for case in _cases(settings, phase) if case.test in settings.tests]
    baselines = dict.fromkeys(baseline for case in wanted for baseline in case.trial.baselines)
    return [*(Case("baseline", "alone", trial) for trial in baselines), *wanted]


def trials_of(cases: Sequence[Case]) -> list[Trial]:
    """A baseline's rounds come before, amid and after the trials that need it, since a machine's speed drifts."""
    sliced = list(dict.fromkeys(case.trial for case in cases if not case.trial.is_baseline))
    ordered = list(sliced)
    for baseline in dict.fromkeys(baseline for trial in sliced for baseline in trial.baselines):
        users = [trial for trial in sliced if baseline in trial.baselines]
        before, amid, after = baseline.rounds
        ordered.insert(ordered.index(users[0]), before)
        ordered.insert(ordered.index(users[-1]) + 1, after)
        ordered.insert(ordered.index(users[(len(users) - 1) // 2]) + 1, amid)
    return ordered


def models_of(load: str, settings: Settings) -> tuple[str, ...]:
    return (*settings.models * (load != "language"), *[LANGUAGE_MODEL] * (load != "vision"))


def _cases(settings: Settings, phase: str) -> Iterator[Case]:
    def single(model: str, shares: Sequence[int]) -> Trial:
        return Trial(phase, tuple((model, share) for share in shares))

    for model in settings.models:
        for ratio in settings.ratios:
            yield Case("isolation", "full" if sum(ratio) == WHOLE else "not-full", single(model, ratio))
        for count in settings.task_counts:
            yield Case("scaling", "equal", single(model, [WHOLE // count] * count))
        yield Case("loss", "like", single(model, [WHOLE // EQUALS] * EQUALS))
        yield Case("fluctuation", "equal", single(model, [WHOLE // EQUALS] * EQUALS))
    for mix in MIXES:
        if all(model in settings.models for model, _ in mix):
            yield Case("isolation", "mixed", Trial(phase, mix))
            yield Case("loss", "unlike", Trial(phase, mix))
    for model in dict.fromkeys(model for load in settings.loads for model in models_of(load, settings)):
        for ratio in settings.ratios:
            yield Case("scheduling", "throughput", single(model, ratio))
