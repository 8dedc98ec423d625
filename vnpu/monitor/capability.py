"""Measuring what a slice can do, as an ordinary client of it, and remembering that."""

import contextlib
import json
import site
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from vnpu.linux import files
from vnpu.manager.core import Manager
from vnpu.types.errors import BadInput, NotReady
from vnpu.types.records import Card
from vnpu.types.reports import SliceReport
from vnpu.types.transports import TRANSPORTS
from vnpu.types.units import MIB
from vnpu.wire.sockets import SLICE_SOCKET

_OPERATORS = {"float32": "MatMul", "float16": "MatMul", "float64": "MatMul", "int8": "MatMulInteger"}
_SECONDS = 1.0
_MOST_KEPT = 256


class Capability(TypedDict):
    """Its keys are public."""

    flops: int | None
    precisions: list[str]
    operations_per_second: dict[str, int]
    upload_bytes_per_second: int
    download_bytes_per_second: int


def remembered(manager: Manager, granted: SliceReport) -> Capability | None:
    """The last measurement of a slice of this size, on the card as it is now."""
    return _kept(_file(manager, granted)).get(_key(manager, granted))


def measure(manager: Manager, granted: SliceReport) -> Capability:
    if sys.flags.no_site:  # A guest's command starts without the system's packages, and numpy is one of those.
        site.main()
    import numpy as np

    from vnpu.card import small_models
    from vnpu.runtime import InferenceSession

    if granted.topology.attachment not in ("socket", *TRANSPORTS):
        raise BadInput(f"'{granted.name}' is a slice of a real card, which only its vendor's tools can measure.")
    if granted.problem:
        raise NotReady(f"The slice '{granted.name}' is unavailable. {granted.problem}")
    memory = granted.memory or 0
    socket = str(manager.layout.slices / granted.name / SLICE_SOCKET)
    on_device = any(card.engine.device for card in manager.records(Card) if card.name == granted.card)
    side, rates = min(4096 if on_device else 512, int((memory / 64) ** 0.5)), {}
    with contextlib.closing(InferenceSession(small_models.unary("Relu", "float32"), slice=socket)) as session:
        data = np.ones(min(16 * MIB, memory // 8), np.uint8)
        upload, kept = _rate(lambda: session.upload(data)) * data.size, session.upload(data)
        download = _rate(kept.numpy) * data.size
        for dtype, operator in _OPERATORS.items():
            with contextlib.suppress(BadInput):  # The engine has no kernel for it.
                session.swap(small_models.square(operator, dtype))
                feed = {"x": session.upload(np.ones((side, side), dtype))}
                rates[dtype] = round(_rate(lambda: session.run(None, feed, keep=["y"])) * 2 * side**3)  # noqa: B023
    found = Capability(
        flops=rates.get("float32"),
        precisions=list(rates),
        operations_per_second=rates,
        upload_bytes_per_second=round(upload),
        download_bytes_per_second=round(download),
    )
    file = _file(manager, granted)
    files.replace(file, json.dumps(dict([*_kept(file).items(), (_key(manager, granted), found)][-_MOST_KEPT:])))
    return found


def _rate(call: Callable[[], object]) -> float:
    for seconds in (_SECONDS / 4, _SECONDS):  # The first round spends the burst that an idle slice has saved.
        started, count = time.monotonic(), 0
        while time.monotonic() - started < seconds:
            call()
            count += 1
    return count / (time.monotonic() - started)


def _file(manager: Manager, granted: SliceReport) -> Path:
    return manager.layout.card_folder(granted.card) / "measured.json"


def _key(manager: Manager, granted: SliceReport) -> str:
    cards = [(card.cpus, card.engine, card.policy) for card in manager.records(Card) if card.name == granted.card]
    return repr((granted.specification.share_of_card, granted.ceiling, granted.parent, cards))


def _kept(file: Path) -> dict[str, Capability]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return {}
