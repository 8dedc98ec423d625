"""`vnpu bench`: measures an emulated card of its own, with the ordinary commands. docs/benchmarks.md has the method."""

from collections.abc import Callable, Iterator

from vnpu.tools.bench import guests, latency, monitoring, sharing, speed
from vnpu.tools.bench.figures import Figure
from vnpu.tools.bench.rig import Setting

MEASURES: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    "speed": speed.from_host,
    "call": speed.empty_call,
    "shares": sharing.shares,
    "crowd": sharing.crowd,
    "neighbours": sharing.neighbours,
    "priority": latency.priority,
    "wake": latency.wake,
    "memory": speed.memory,
    "monitoring": monitoring.monitored,
    "container": speed.from_container,
    "guest": guests.from_guest,
    "transports": guests.transports,
}
NEEDING_IMAGES = ("container", "guest", "transports")
