"""From two samples to what each card and slice did in between. Pure. The keys are public JSON fields.

A figure that is not known is left out. Shares are percentages of the card; in a guest, of its own vNPU.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from vnpu.manager.reports import Row
from vnpu.model import measures
from vnpu.monitor.sampler import Sample

_ALWAYS_WORKING = 90  # A demand from which a slice would have used more, had it been given more.
_RATES = {"bytes_in": "bytes_in_per_second", "bytes_out": "bytes_out_per_second"}
_INCIDENTS = ("failed_calls", "memory_refusals", "worker_failures")


def between(before: Sample, after: Sample) -> Row:
    seconds, cards, slices = after.monotonic - before.monotonic, [], []
    for card in after.cards:
        own = list(_slices_of(card["name"], before, after))
        cards.append(_card(card, own, before, after))
        slices += own
    named = {card["name"] for card in after.cards}
    slices += [_facts(row) for row in after.slices if row["card"] not in named]
    ticks, idle = (after.host[key] - before.host[key] for key in ("ticks", "idle_ticks"))
    host = {"cpu_utilization": _percent(ticks - idle, ticks)} | {
        key: after.host[key] for key in ("memory", "memory_used")
    }
    return {"time": after.time, "seconds": seconds, "host": _known(host), "cards": cards, "slices": slices}


def percentile(latencies: list[tuple[int, int]], part: float) -> float | None:
    """The upper end, in seconds, of the bucket that holds it."""
    total = sum(count for _, count in latencies)
    so_far = itertools.accumulate(count for _, count in latencies)
    return next((end / 1e6 for (end, _), seen in zip(latencies, so_far, strict=True) if seen >= part * total), None)


def _facts(row: Row) -> Row:
    return (
        {"kind": "slice"}
        | {key: row[key] for key in ("name", "card", "parent", "owner", "state", "problem")}
        | _known({"promised_share": row["specification"]["share_of_card"], "memory": row["memory"]})
    )


def _slices_of(card: str, before: Sample, after: Sample) -> Iterator[Row]:
    rows = {row["name"]: _facts(row) for row in after.slices if row["card"] == card}
    new, old = after.totals.get(card, {"slices": {}}), before.totals.get(card, {"slices": {}})
    for name, totals in new["slices"].items():
        whole, holder = new["card"]["part"], rows.get(name.partition("@")[0])
        if holder is None:  # It is being made or deleted.
            continue
        # Only the card knows the slices that a guest has cut.
        row = rows.setdefault(name, holder | {"name": name, "parent": totals["parent"], "memory": totals["memory"]})
        row |= _known({"promised_share": _percent(totals["part"], whole), "last_failure": totals["last_failure"]})
        row |= _work(old["slices"].get(name), totals, after.monotonic - before.monotonic, whole)
        row |= _known({"sessions": totals["sessions"], "memory_used": totals["memory_used"]})
    for row in reversed(rows.values()):  # Children first.
        if parent := rows.get(row["parent"]):
            parent |= {
                key: parent[key] + row[key] for key in ("sessions", "memory_used") if key in row and key in parent
            }
        if "sessions" in row and not row["problem"]:
            row["state"] = "in-use" if row["sessions"] else "available"
    for row in rows.values():
        yield row | _against_promise(row)


def _work(old: Row | None, new: Row, between_samples: float, whole: float) -> Row:
    """Totals, and if the earlier ones are known, rates."""
    row = {key: new[key] for key in (*_RATES, *_INCIDENTS) if key in new}
    row |= {"busy_seconds": new["busy_microseconds"] / 1e6, "calls": sum(count for _, count in new["latencies"])}
    row |= {"run_seconds": new.get("active_seconds")}
    if old is None or old["id"] != new["id"]:
        if new["age"] > between_samples + 1:
            return _known(row)
        old = defaultdict(int, latencies=[])  # It is new.
    seconds, earlier = new["age"] - old["age"], dict(old["latencies"])
    if seconds <= 0:
        return _known(row)
    grown = {key: max(new[key] - (old[key] or 0), 0) for key in new if isinstance(new[key], int | float)}
    latencies = [(end, count - earlier.get(end, 0)) for end, count in new["latencies"] if count > earlier.get(end, 0)]
    calls = sum(count for _, count in latencies)
    row |= {rate: grown[key] / seconds for key, rate in _RATES.items()} | {"calls_per_second": calls / seconds}
    row |= {f"new_{key}": grown.get(key) for key in _INCIDENTS}
    row |= {f"latency_p{rank}_seconds": percentile(latencies, rank / 100) for rank in (50, 95, 99)}
    row |= {"latency_mean_seconds": grown["call_microseconds"] / 1e6 / calls if calls else None}
    row |= {"measured_share": _percent(grown["busy_microseconds"] / 1e6, seconds * whole)}
    if new.get("active_seconds") is not None and old["active_seconds"] is not None:
        row["demand"] = _percent(min(grown["active_seconds"], seconds), seconds)
    return _known(row)


def _against_promise(row: Row) -> Row:
    found = {"memory_utilization": _percent(row.get("memory_used"), row.get("memory"))}
    measured, promised = row.get("measured_share"), row.get("promised_share")
    if measured is not None and promised:
        found["utilization"] = _percent(measured, promised)
        if row.get("demand", 0) >= _ALWAYS_WORKING:
            found["offset"] = round(measures.deviations(100, [(promised / 100, measured)])[0], 3)
            found["shortfall"] = _percent(max(promised - measured, 0), promised)
    return _known(found)


def _card(card: Row, slices: list[Row], before: Sample, after: Sample) -> Row:
    name, own = card["name"], [row for row in slices if row["parent"] is None]
    row = {"kind": "card", "card": name} | {key: card[key] for key in ("name", "driver", "state", "problem")}
    states = [one["state"] for one in slices]
    row["slices"] = {state: states.count(state) for state in ("available", "in-use", "unavailable")}
    row |= _known({key: card[key] for key in ("memory", "free_share")})
    row["promised_share"] = round(sum(one["promised_share"] for one in own), 3)
    if name in after.totals:
        new, old = after.totals[name]["card"], before.totals.get(name, {}).get("card")
        row |= _work(old, new, after.monotonic - before.monotonic, new["part"])
        used = [one.get("memory_used") for one in own] + [new.get("memory_used", 0)]
        row |= _known({"utilization": row.get("measured_share"), "memory_used": None if None in used else sum(used)})
    if card["address"] in after.gauges:
        row |= _known(after.gauges[card["address"]]._asdict())
    return row | _known({"memory_utilization": _percent(row.get("memory_used"), row.get("memory"))} | _evenness(slices))


def _evenness(slices: list[Row]) -> Row:
    """The worst among slices that had work throughout. Each of those is given the fluctuation among its equals."""
    equals = defaultdict(list)
    for row in slices:
        if "offset" in row and "latency_mean_seconds" in row:
            equals[row["parent"], row["promised_share"]].append(row)
    for group in (group for group in equals.values() if len(group) > 1):
        for row in group:
            row |= _known({"fluctuation": measures.fluctuation([one["latency_mean_seconds"] for one in group])})
    return {key: max((row[key] for row in slices if key in row), default=None) for key in ("offset", "fluctuation")}


def _percent(part: float | None, whole: float | None) -> float | None:
    return round(100 * part / whole, 3) if part is not None and whole else None


def _known(row: Row) -> Row:
    return {key: value for key, value in row.items() if value is not None}
