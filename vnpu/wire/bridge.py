"""Joins a socket's queue to one of the PCI device's, by copying."""

from __future__ import annotations

from vnpu.types.errors import ProtocolError
from vnpu.wire.channel import Channel
from vnpu.wire.ring import Closed, Queue, relay


class Bridge:
    def __init__(self, channel: Channel, device_queue: Queue) -> None:
        self.channel = channel
        self.device_queue = device_queue
        self.broken: Closed | None = None

    def hear(self) -> None:
        if not self.channel.listen():
            self.broken = Closed.ENDED

    def pump(self) -> bool:
        """Move what can be moved both ways. True if anything was; garbage sets `broken`."""
        try:
            moved = relay(self.channel.queue, self.device_queue)
            moved += relay(self.device_queue, self.channel.queue)
        except ProtocolError:
            self.broken = Closed.BAD_COUNT
            return False
        self.channel.notify()
        return moved > 0
