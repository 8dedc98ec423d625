"""`vnpu bench`: measures a card of its own, with the ordinary commands. docs/benchmarks.md has the method."""

from collections.abc import Callable, Iterator

from vnpu.tools.bench import guests, latency, models, monitoring, sharing, shims, speed
from vnpu.tools.bench.figures import Figure
from vnpu.tools.bench.rig import Setting

MEASURES: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    "speed": speed.from_host,
    "call": speed.empty_call,
    "decoding": models.decoding,
    "loading": models.loading,
    "footprint": models.footprint,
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
    "shim-speed": shims.speed,
    "shim-shares": shims.shares,
    "shim-priority": shims.priority,
    "shim-memory": shims.memory,
}
# These need images, or a device.
BY_NAME_ONLY = ("container", "guest", "transports", *(name for name in MEASURES if name.startswith("shim-")))
