"""What a port does for a guest between two resets: control requests, and queues bridged to workers."""

import functools
from typing import NamedTuple

from vnpu.card.port.background import BackgroundCalls
from vnpu.card.port.card_client import CardClient
from vnpu.card.port.guest_memory import GuestMemory
from vnpu.linux.loop import Loop
from vnpu.types.errors import BadInput, ProtocolError, VnpuError
from vnpu.wire import documents
from vnpu.wire.bridge import Bridge
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document, field, optional
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.ring import Closed, Queue, ScatteredQueue
from vnpu.wire.window import CONTROL_QUEUE, MAX_DMA_SIZE, MIN_DMA_SIZE, PAGE_SIZE, Window


class Backing(NamedTuple):
    """What stands behind a port's device, whichever QEMU has it."""

    card: CardClient
    loop: Loop
    background: BackgroundCalls
    sessions: list["GuestSession"]  # One at most, since the device and its detour have the same slice.


class _OpenQueue(NamedTuple):
    bridge: Bridge
    in_window: Queue
    address: int | None  # Where it lies in the guest's memory, if it does.


class GuestSession:
    def __init__(self, window: Window, backing: Backing, memory: GuestMemory | None) -> None:
        self._window, self._backing, self._memory = window, backing, memory
        self._control = window.reset_queue(CONTROL_QUEUE)
        self._requests, self._replies = Receiver(self._control, 0), Sender(self._control)
        self._takes_requests = True
        self._has_ended = False
        self._queues: dict[int, _OpenQueue] = {}
        self._must_interrupt = False
        backing.sessions.append(self)

    def pump(self) -> bool:
        """Do a bounded amount of work. True if there may be more."""
        progress = self._serve_control()
        for index, (bridge, in_window, address) in list(self._queues.items()):
            moved = bridge.pump()
            progress |= moved
            if bridge.device_queue.take_news():
                self._must_interrupt = True
                if address is not None:
                    in_window.signal()
            if bridge.broken and not moved:
                self._close(index, bridge.broken)
        return progress

    def take_interrupt(self) -> bool:
        due, self._must_interrupt = self._must_interrupt, False
        return self._control.take_news() or due

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended, self._takes_requests = True, False
        self._backing.sessions.remove(self)
        for index in list(self._queues):
            self._close(index)
        self._backing.background.send(self._backing.card.end)

    def _serve_control(self) -> bool:
        if not self._takes_requests:
            return False
        try:
            message = self._requests.poll() if self._replies.flush() else None
        except ProtocolError:
            self._takes_requests = False  # Until the guest asks for a new session.
            return False
        if message is None:
            return False
        request = message.document
        at_once = {"ping": lambda _: None, "close": lambda request: self._close(field(request, "queue", int))}
        if request.get("op") in tuple(at_once):
            self._replies.put(documents.answer(at_once, request))
        else:
            self._takes_requests = False
            ask = functools.partial(self._backing.card.answer, request)
            self._backing.background.send(ask, functools.partial(self._finish, request))
        return True

    def _finish(self, request: Document, reply: Document) -> None:
        channel: Channel | None = reply.pop("channel", None)
        try:
            if self._has_ended:
                raise VnpuError("The session has ended.")
            if channel is not None:
                self._open(request, channel)
            elif "memory" in reply:
                self._window.identity = self._window.identity._replace(memory=reply["memory"])
                self._window.publish_identity()
        except VnpuError as error:
            reply = documents.failure(error)
            if channel is not None:
                channel.hang_up()
        self._replies.put(reply)
        self._takes_requests = not self._has_ended

    def _open(self, request: Document, channel: Channel) -> None:
        index, dma = field(request, "queue", int), optional(request, "dma", dict)
        if not CONTROL_QUEUE < index < self._window.identity.queue_count:
            raise BadInput(f"The device has no queue {index}.")
        self._close(index)
        in_guest = None if dma is None else self._in_guest(index, field(dma, "address", int), field(dma, "size", int))
        in_window = self._window.reset_queue(index)
        bridge = Bridge(channel, in_guest or in_window)
        self._queues[index] = _OpenQueue(bridge, in_window, None if dma is None else dma["address"])
        self._backing.loop.watch(channel.socket, bridge.hear)

    def _in_guest(self, index: int, address: int, size: int) -> Queue:
        if self._memory is None:
            raise BadInput("This device, or this version of its protocol, has no DMA. Leave `dma` out.")
        if address < 0 or (address | size) % PAGE_SIZE or not MIN_DMA_SIZE <= size <= MAX_DMA_SIZE:
            raise BadInput(f"A queue in the guest's memory is whole pages, of {MIN_DMA_SIZE} to {MAX_DMA_SIZE} bytes.")
        return ScatteredQueue(self._memory.lend(address, size, lambda: self._close(index, Closed.DMA_FAULT)))

    def _close(self, index: int, reason: Closed = Closed.ENDED) -> None:
        queue = self._queues.pop(index, None)
        if queue is not None:
            self._backing.loop.forget(queue.bridge.channel.socket)
            queue.bridge.channel.hang_up()
            if self._memory is not None and queue.address is not None:
                self._memory.give_back(queue.address)
            queue.in_window.mark_closed(reason)
            self._must_interrupt = True
