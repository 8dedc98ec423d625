"""Measuring what a slice can do, as an ordinary client of it, and remembering that."""

import contextlib
import json
import os
import site
import sys
import time
from collections.abc import Callable
from pathlib import Path

from vnpu.manager.core import Manager
from vnpu.manager.reports import Row
from vnpu.model.errors import BadInput, NotReady
from vnpu.model.records import Card
from vnpu.model.transports import TRANSPORTS
from vnpu.model.units import MIB
from vnpu.wire.sockets import SLICE_SOCKET

_OPERATORS = {"float32": "MatMul", "float16": "MatMul", "float64": "MatMul", "int8": "MatMulInteger"}
_SECONDS = 1.0
_MOST_KEPT = 256


def remembered(manager: Manager, row: Row) -> Row | None:
    """The last measurement of a slice of this size, on the card as it is now."""
    return _kept(_file(manager, row)).get(_key(manager, row))


def measure(manager: Manager, row: Row) -> Row:
    """`row` is the slice's, from `reports`. The result's keys are public JSON fields."""
    if sys.flags.no_site:  # A guest's command starts without the system's packages, and numpy is one of those.
        site.main()
    import numpy as np

    from vnpu.device import small_models
    from vnpu.runtime import InferenceSession

    if row["topology"]["attachment"] not in ("socket", *TRANSPORTS):
        raise BadInput(f"'{row['name']}' is a slice of a real card, which only its vendor's tools can measure.")
    if row["problem"]:
        raise NotReady(f"The slice '{row['name']}' is unavailable. {row['problem']}")
    socket = str(manager.layout.slices / row["name"] / SLICE_SOCKET)
    on_device = any(card.engine.device for card in manager.records(Card) if card.name == row["card"])
    side, rates = min(4096 if on_device else 512, int((row["memory"] / 64) ** 0.5)), {}
    with contextlib.closing(InferenceSession(small_models.unary("Relu", "float32"), slice=socket)) as session:
        data = np.ones(min(16 * MIB, row["memory"] // 8), np.uint8)
        upload, kept = _rate(lambda: session.upload(data)) * data.size, session.upload(data)
        download = _rate(kept.numpy) * data.size
        for dtype, operator in _OPERATORS.items():
            with contextlib.suppress(BadInput):  # The engine has no kernel for it.
                session.swap(small_models.square(operator, dtype))
                feed = {"x": session.upload(np.ones((side, side), dtype))}
                rates[dtype] = round(_rate(lambda: session.run(None, feed, keep=["y"])) * 2 * side**3)  # noqa: B023
    found = {"flops": rates.get("float32"), "precisions": list(rates), "operations_per_second": rates}
    found |= {"upload_bytes_per_second": round(upload), "download_bytes_per_second": round(download)}
    _remember(_file(manager, row), _key(manager, row), found)
    return found


def _rate(call: Callable[[], object]) -> float:
    for seconds in (_SECONDS / 4, _SECONDS):  # The first round spends the burst that an idle slice has saved.
        started, count = time.monotonic(), 0
        while time.monotonic() - started < seconds:
            call()
            count += 1
    return count / (time.monotonic() - started)


def _file(manager: Manager, row: Row) -> Path:
    return manager.layout.card_folder(row["card"]) / "measured.json"


def _key(manager: Manager, row: Row) -> str:
    cards = [(one.cpus, one.engine, one.policy) for one in manager.records(Card) if one.name == row["card"]]
    return repr((row["specification"]["share_of_card"], row["ceiling"], row["parent"], cards))


def _kept(file: Path) -> dict[str, Row]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return {}


def _remember(file: Path, key: str, found: Row) -> None:
    new = file.with_suffix(f".{os.getpid()}")
    new.write_text(json.dumps(dict([*_kept(file).items(), (key, found)][-_MOST_KEPT:])))
    new.replace(file)
