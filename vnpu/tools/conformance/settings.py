"""What a run is asked to do. The command line imports this, so it stays light."""

import re
import shlex
from dataclasses import field
from typing import Any

from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen
from vnpu.types.units import WHOLE, format_share, parse_share

TESTS = ("isolation", "scaling", "loss", "fluctuation", "scheduling")
PHASES = ("inference", "training")
MODES = ("host", "container", "vm", "vm-container", "passthrough-container")
ARRIVALS = ("offline", "uniform", "poisson")
LOADS = ("vision", "language", "mixed")
CLOCKS = ("simulated", "real")
VISION_MODELS = ("mobilenet", "resnet50", "vgg16", "inception-v3")
LANGUAGE_MODEL = "transformer"
TASK_COUNTS = (1, 2, 4, 8, 16)
MODEL_FOLDER, INPUTS_FILE = "{model_folder}", "{inputs_file}"  # What a workload's command may ask for.
DAY = 86400
_UNITS = {"d": DAY, "h": 3600, "m": 60, "s": 1}
_MOST_TASKS = 64
PROFILES: dict[str, dict[str, Any]] = {
    "quick": {"seconds": 2.0, "ratios": ((250, 750), (250, 500))},
    "full": {
        "seconds": 30.0,
        "ratios": ((250, 750), (500, 500), (125, 125, 250, 500), (250, 500), (125, 250, 500), (125, 750)),
    },
}


@frozen
class Settings:
    profile: str
    seconds: float  # For which each workload counts.
    ratios: tuple[tuple[int, ...], ...]  # For the isolation tests of a single model.
    tests: tuple[str, ...] = TESTS
    models: tuple[str, ...] = VISION_MODELS
    phases: tuple[str, ...] = PHASES
    task_counts: tuple[int, ...] = TASK_COUNTS
    arrivals: tuple[str, ...] = ARRIVALS
    loads: tuple[str, ...] = LOADS
    period: float = 30.0 * DAY
    clock: str = "simulated"
    card: str | None = None  # None is an emulated one, made for the run.
    memory: int | None = None  # Of that one.
    mode: str = "host"
    template: str | None = None
    workload: tuple[str, ...] | None = None  # None is the built-in one.
    baseline: tuple[str, ...] | None = None
    model_files: dict[str, str] = field(default_factory=dict)
    images: str | None = None
    timeout: float = 900

    @classmethod
    def of(cls, profile: str, **given: Any) -> "Settings":
        """What is left out comes from the profile."""
        chosen = {key: value for key, value in given.items() if value}
        for key, order in {"tests": TESTS, "models": VISION_MODELS, "phases": PHASES}.items():
            chosen[key] = tuple(choice for choice in order if choice in chosen.get(key, order))
        for key in {"ratios", "arrivals", "loads"} & set(chosen):
            chosen[key] = tuple(dict.fromkeys(chosen[key]))
        settings = cls(profile, **PROFILES[profile] | chosen)
        settings._check(period_is_given="period" in chosen)
        return settings

    def asks_for(self, placeholder: str) -> bool:
        words = (*(self.workload or ()), *(self.baseline or ()))
        return self.workload is None or any(placeholder in word for word in words)

    @property
    def in_vm(self) -> bool:
        return self.mode not in ("host", "container")

    def _check(self, period_is_given: bool) -> None:
        if self.card and self.memory:
            raise BadInput("--memory sizes the card that is made when there is no --card. Keep one of the two.")
        if self.template and self.mode == "host":
            raise BadInput("--template describes VMs and containers, and the mode `host` has none. Give --mode.")
        if self.model_files and not self.asks_for(MODEL_FOLDER):
            raise BadInput(f"The workload would not get --model-file. Put {MODEL_FOLDER} in its command.")
        if self.images and not self.asks_for(INPUTS_FILE):
            raise BadInput(f"The workload would not get --images. Put {INPUTS_FILE} in its command.")
        if self.clock == "real" and not period_is_given:
            raise BadInput("--clock real needs a --period, such as 10m or 7d. Each scenario takes that long.")
        if self.clock == "real" and self.in_vm:
            raise BadInput("The task pool starts no VMs. Use --clock simulated, or the mode `host` or `container`.")


def parse_seconds(value: object) -> float:
    if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]{1,3})?", str(value)) or not float(str(value)):
        raise BadInput(f"{value!r} is not a number of seconds above 0. Write it like 30 or 0.5.")
    return float(str(value))


def parse_period(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) *([dhms]?)", str(value).strip())
    seconds = float(match[1]) * _UNITS[match[2] or "s"] if match else 0
    if not 1 <= seconds <= 366 * DAY:
        raise BadInput(f"{value!r} is not a period from a second to a year. Write it like 90s, 10m, 12h or 7d.")
    return seconds


def format_period(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 2 * size), "s")
    return f"{seconds / _UNITS[unit]:.3g} " + {"d": "days", "h": "hours", "m": "minutes", "s": "s"}[unit]


def parse_ratio(value: str) -> tuple[int, ...]:
    shares = tuple(map(parse_share, value.split(",")))
    if sum(shares) > WHOLE:
        raise BadInput(f"The ratio {value!r} comes to {format_share(sum(shares))} of the card. Keep it within 100%.")
    return shares


def parse_counts(value: object) -> tuple[int, ...]:
    parts = [part.strip() for part in str(value).split(",")]
    if not all(re.fullmatch("[0-9]{1,2}", part) and 1 <= int(part) <= _MOST_TASKS for part in parts):
        raise BadInput(f"{value!r} is not a list of task counts from 1 to {_MOST_TASKS}. Write it like 1,2,4.")
    return tuple(sorted(set(map(int, parts))))


def parse_command(value: object) -> tuple[str, ...]:
    try:
        words = shlex.split(str(value))
    except ValueError as error:
        raise BadInput(f"Cannot split the command {value!r}: {error}. Quote it as for a shell.") from None
    if not words:
        raise BadInput("The command is empty. Name a program, or leave the option out.")
    return tuple(words)


def parse_model_file(value: str) -> tuple[str, str]:
    name, _, path = value.partition("=")
    if name not in (*VISION_MODELS, LANGUAGE_MODEL) or not path:
        names = ", ".join((*VISION_MODELS, LANGUAGE_MODEL))
        raise BadInput(f"{value!r} does not give a model's file. Write NAME=FILE, with one of {names}.")
    return name, path
