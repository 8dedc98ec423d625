"""Policies: what part of a card a slice may use at most."""

from collections.abc import Callable

from vnpu.model.errors import BadInput

# A rule maps a slice's part of the card to its cap; None leaves the slice to the kernel's scheduler.
POLICIES: dict[str, Callable[[float], float | None]] = {
    "native": lambda share: None,
    "fixed": lambda share: share,
}
_XGPU_NUMBERS = {"0": "native", "1": "fixed"}


def policy_named(value: object) -> str:
    name = _XGPU_NUMBERS.get(str(value), str(value).lower())
    if name not in POLICIES:
        raise BadInput(f"The emulated card has no policy {value!r}. Choose fixed (1) or native (0).")
    return name
