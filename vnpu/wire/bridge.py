"""Joins a socket's queue to one in the PCI device. The port and the agent each do one half."""

from __future__ import annotations

from vnpu.model.errors import ProtocolError
from vnpu.wire.channel import Channel
from vnpu.wire.ring import Queue, relay


class Bridge:
    def __init__(self, channel: Channel, device_queue: Queue) -> None:
        self.channel = channel
        self.device_queue = device_queue
        self.broken = False

    def pump(self) -> bool:
        """Move what can be moved both ways. True if anything was; garbage sets `broken`."""
        try:
            moved = relay(self.channel.queue, self.device_queue)
            moved += relay(self.device_queue, self.channel.queue)
        except ProtocolError:
            self.broken = True
            return False
        self.channel.notify()
        return moved > 0
