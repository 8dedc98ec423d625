"""Figures as Prometheus metrics, whose names and labels are public.

A slice's series have only its name, so that they go on when it changes hands. `vnpu_slice_info` has the rest.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from vnpu.monitor import figures
from vnpu.monitor.figures import Figures, Period
from vnpu.monitor.sampler import Sample, Sampler
from vnpu.types.errors import NotReady, VnpuError


class _Kind(NamedTuple):
    name: str
    help: str
    divisor: int = 1


# By their keys in a row. Prometheus has ratios where people have percentages.
_KINDS = {
    "promised_share": _Kind("promised_share_ratio", "The part of the card that is granted.", 100),
    "measured_share": _Kind("measured_share_ratio", "The part of the card's time that was used.", 100),
    "free_share": _Kind("free_share_ratio", "The part of the card that can still be cut.", 100),
    "utilization": _Kind("utilization_ratio", "Use, as a part of a card or of a slice's promise.", 100),
    "demand": _Kind("demand_ratio", "The part of the time in which it had work.", 100),
    "offset": _Kind("offset_ratio", "Between measured and promised share, while there is always work.", 100),
    "shortfall": _Kind("shortfall_ratio", "The part of its promise that it wanted and did not get.", 100),
    "fluctuation": _Kind("fluctuation_ratio", "The slowest mean latency of equal, busy slices over the fastest."),
    "memory": _Kind("memory_bytes", "Its memory."),
    "memory_used": _Kind("memory_used_bytes", "Its memory that is in use."),
    "sessions": _Kind("sessions", "Sessions that are open."),
    "calls_per_second": _Kind("calls_per_second", "Throughput."),
    "temperature_celsius": _Kind("temperature_celsius", "As its vendor's tool gives it."),
    "power_watts": _Kind("power_watts", "As its vendor's tool gives it."),
    "busy_seconds": _Kind("busy_seconds_total", "Seconds of the whole card that were used."),
    "run_seconds": _Kind("run_seconds_total", "Seconds in which it had work, running or waiting."),
    "bytes_in": _Kind("received_bytes_total", "Tensors that were sent to it."),
    "bytes_out": _Kind("sent_bytes_total", "Tensors that it sent back."),
    "calls": _Kind("calls_total", "Runs of a model that succeeded."),
    "failed_calls": _Kind("failed_calls_total", "Requests that were answered with an error."),
    "memory_refusals": _Kind("memory_refusals_total", "Of those, the ones that ran out of memory."),
    "worker_failures": _Kind("worker_failures_total", "Workers that crashed or were killed."),
}
_STATES = {"card": ("available", "disabled", "unavailable"), "slice": ("available", "in-use", "unavailable")}
_BUCKET_ENDS = [1 << power for power in range(6, 27)]  # Microseconds. Each is also the end of a meter's bucket.


class Metrics(Collector):
    def __init__(self, samples: tuple[Sample, Sample]) -> None:
        self.samples = samples  # Replaced whole, while other threads collect.

    def collect(self) -> Iterator[Metric]:
        before, after = self.samples
        report = figures.between(before, after)
        families = (*_of_host(report), *_of_rows("card", report.cards), *_of_rows("slice", report.slices))
        yield from (metric for metric in (*families, *_relations(report), _latencies(report, after)) if metric.samples)


def _registry(collector: Metrics) -> CollectorRegistry:
    (registry := CollectorRegistry()).register(collector)
    return registry


def as_text(samples: tuple[Sample, Sample]) -> bytes:
    return generate_latest(_registry(Metrics(samples)))


def serve(sampler: Sampler, interval: float, address: str, port: int, on_ready: Callable[[int], None]) -> None:
    """For ever. `on_ready` is given the port."""
    collector = Metrics(sampler.take())
    try:
        server, _ = start_http_server(port, address, _registry(collector))
    except OSError as error:
        raise NotReady(
            f"Cannot listen on {address}, port {port}: {error.strerror}. Choose another --listen."
        ) from error
    on_ready(server.server_port)
    while True:
        time.sleep(interval)
        try:
            collector.samples = sampler.take()
        except VnpuError as error:  # vnpu_sample_timestamp_seconds shows that the figures are old.
            logging.getLogger(__name__).warning("%s", error)


def _of_host(report: Period) -> Iterator[Metric]:
    host = report.host
    yield GaugeMetricFamily("vnpu_sample_timestamp_seconds", "When these figures were read.", report.time)
    yield GaugeMetricFamily("vnpu_host_memory_bytes", "The machine's memory.", host.memory)
    yield GaugeMetricFamily("vnpu_host_memory_used_bytes", "What of it is not available.", host.memory_used)
    if host.cpu_utilization is not None:
        yield GaugeMetricFamily("vnpu_host_cpu_utilization_ratio", "Of all its CPUs.", host.cpu_utilization / 100)


def _of_rows(kind: str, rows: Sequence[Figures]) -> Iterator[Metric]:
    states = GaugeMetricFamily(f"vnpu_{kind}_state", "1 for the state that it is in.", labels=[kind, "state"])
    recent = GaugeMetricFamily(f"vnpu_{kind}_recent_latency_seconds", "Of recent calls.", labels=[kind, "percentile"])
    for row in rows:
        for state in _STATES[kind]:
            states.add_metric([row.name, state], row.state == state)
        for rank in ("50", "95", "99"):
            if (seconds := getattr(row, f"latency_p{rank}_seconds")) is not None:
                recent.add_metric([row.name, rank], seconds)
    yield from (states, recent)
    for key, (name, help_text, divisor) in _KINDS.items():
        make = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = make(f"vnpu_{kind}_{name}", help_text, labels=[kind])
        for row in (row for row in rows if getattr(row, key, None) is not None):
            family.add_metric([row.name], getattr(row, key) / divisor)
        yield family


def _relations(report: Period) -> Iterator[Metric]:
    labels = ["slice", "card", "parent", "owner"]
    info = GaugeMetricFamily("vnpu_slice_info", "Always 1.", labels=labels)
    for row in report.slices:
        info.add_metric([row.name, row.card, row.parent or "", row.owner or ""], 1)
    counts = GaugeMetricFamily("vnpu_card_slices", "How many are in each state.", labels=["card", "state"])
    for card in report.cards:
        for state, count in card.slices.items():
            counts.add_metric([card.name, state], count)
    yield from (info, counts)


def _latencies(report: Period, sample: Sample) -> Metric:
    family = HistogramMetricFamily(
        "vnpu_slice_latency_seconds", "From a call's arrival to its reply.", labels=["slice"]
    )
    for row in (row for row in report.slices if row.calls is not None):
        totals = sample.totals[row.card].slices[row.name]
        buckets = [
            (repr(end / 1e6), sum(count for upper, count in totals.latencies if upper <= end)) for end in _BUCKET_ENDS
        ]
        family.add_metric([row.name], [*buckets, ("+Inf", row.calls or 0)], totals.call_microseconds / 1e6)
    return family
