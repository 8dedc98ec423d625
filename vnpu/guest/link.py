"""The guest's end of the control queue."""

import logging
import os
import select
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vnpu.guest.detour import Detour
from vnpu.guest.pci import Device
from vnpu.types.errors import NotReady, ProtocolError
from vnpu.wire import documents, window
from vnpu.wire.documents import Document
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.window import CONTROL_QUEUE, Identity, Session, Window

log = logging.getLogger(__name__)
T = TypeVar("T")
_TIMEOUT = 20.0
_NAP = 0.002
_INTERRUPT_TIMEOUT = 2.0


class LinkDown(NotReady):
    """The port does not answer. Everything that was open on the device is lost."""


class Link:
    def __init__(self, device: Device | Detour, identity: Identity) -> None:
        self.version = min(identity.newest_version, window.NEWEST_VERSION)
        if self.version < max(identity.oldest_version, window.OLDEST_VERSION):
            raise NotReady(
                f"The vNPU speaks protocols {identity.oldest_version} to {identity.newest_version}, and this agent "
                f"speaks {window.OLDEST_VERSION} to {window.NEWEST_VERSION}. Install the host's guest package."
            )
        self.has_dma = self.version >= window.DMA_VERSION and bool(identity.features & window.FEATURE_DMA)
        self._device = device
        self.window = Window(device.window, identity)
        self.up = False

    def start(self) -> None:
        """Reset, and rely on the interrupt only if the grant raises it. A hypervisor can drop it without a word."""
        interrupt, self._device.interrupt = self._device.interrupt, None
        self.reset()
        if interrupt is None:
            return
        if select.select([interrupt], [], [], _INTERRUPT_TIMEOUT)[0]:
            self._device.interrupt = interrupt
        else:
            log.warning("The interrupt of the vNPU '%s' does not arrive, so it is polled.", self.window.identity.name)

    def reset(self) -> None:
        """Have the port close every queue and drop every lease, whoever made them."""
        # Twice, since a grant that was already under way may clear the version that is first asked for.
        if not any(self._start_session() for _ in range(2)):
            raise NotReady(f"The vNPU refuses protocol {self.version}. Install the host's guest package.")
        self._queue = self.window.guest_queue(CONTROL_QUEUE)
        self._sender, self._receiver = Sender(self._queue), Receiver(self._queue, 0)
        self.up = True

    def call(self, op: str, **fields: Any) -> Document:
        if not self.up:
            self.reset()
        self._sender.put({"op": op, **fields})
        return documents.checked(self._wait(self._exchange))

    def _start_session(self) -> bool:
        """Whether it has the version that was asked for."""
        session = Session(int.from_bytes(os.urandom(7)) + 1, self.version)
        self.window.ask(session)
        self._device.ring_doorbell()
        self._wait(lambda: self.window.granted().number == session.number or None)
        return self.version == 1 or self.window.granted() == session

    def _exchange(self) -> Document | None:
        self._sender.flush()
        reply = self._receiver.poll()
        if self._queue.take_news():
            self._device.ring_doorbell()
        return reply.document if reply else None

    def _wait(self, attempt: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _TIMEOUT
        try:
            while (result := attempt()) is None:
                if time.monotonic() > deadline or not self._device.is_present():
                    raise ProtocolError("no answer")
                if self._device.interrupt is None:
                    time.sleep(_NAP)
                elif select.select([self._device.interrupt], [], [], 1)[0]:
                    self._device.clear_interrupt()
        except ProtocolError as error:
            self.up = False
            raise LinkDown(
                f"The vNPU '{self.window.identity.name}' does not answer. Shut the VM down and start it again."
            ) from error
        return result
