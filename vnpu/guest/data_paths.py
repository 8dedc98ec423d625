"""The two ways from a client's memory to the device. To the client, they are the same."""

from vnpu.wire.bridge import Bridge
from vnpu.wire.channel import Channel
from vnpu.wire.ring import Closed, Queue


class CopiedPath(Bridge):
    """The agent copies each byte to or from the window."""

    def must_ring(self) -> bool:
        return self.device_queue.take_news()


class MappedPath:
    """The device reads and writes the client's memory, and the agent passes on only the doorbells."""

    def __init__(self, channel: Channel, device_queue: Queue) -> None:
        self.channel, self.device_queue = channel, device_queue
        self.broken: Closed | None = None
        self._client_rang = False
        self._signals = 0

    def hear(self) -> None:
        self._client_rang = True
        if not self.channel.listen():
            self.broken = Closed.ENDED

    def pump(self) -> bool:
        seen, self._signals = self._signals, self.device_queue.signals
        if seen != self._signals:
            self.channel.ring()
        return seen != self._signals

    def must_ring(self) -> bool:
        rang, self._client_rang = self._client_rang, False
        return rang
