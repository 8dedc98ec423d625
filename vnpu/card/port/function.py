"""The device model: one PCI function's window and sessions, whichever transport presents it to QEMU."""

import mmap
import os

from vnpu.card.port.guest_memory import GuestMemory
from vnpu.card.port.guest_session import Backing, GuestSession
from vnpu.wire.channel import sealed_memory
from vnpu.wire.window import DMA_VERSION, FEATURE_DMA, PAGE_SIZE, WINDOW_SIZE, Identity, Session, Window


class Function:
    def __init__(self, identity: Identity, backing: Backing, memory: GuestMemory | None = None) -> None:
        self.descriptor = sealed_memory("vnpu-window", WINDOW_SIZE)
        self.bar = mmap.mmap(self.descriptor, 0)
        self._window = Window(memoryview(self.bar), identity._replace(features=0 if memory is None else FEATURE_DMA))
        self._window.publish_identity()
        self._backing, self._memory = backing, memory
        self._session: GuestSession | None = None
        self._session_number = 0
        self._must_interrupt = False

    def pump(self) -> bool:
        """Do a bounded amount of work. True if there may be more."""
        asked = self._window.asked()
        if asked.number != self._session_number:
            for session in list(self._backing.sessions):
                session.end()
            self._session = None
            if self._backing.background.are_done:  # The last session's leases are gone.
                self._grant(asked)
        return self._session is not None and self._session.pump()

    def take_interrupt(self) -> bool:
        due, self._must_interrupt = self._must_interrupt, False
        return (self._session is not None and self._session.take_interrupt()) or due

    def reset(self) -> None:
        self._end_session()
        self._session_number = 0
        self.bar.madvise(mmap.MADV_REMOVE)
        self._window.publish_identity()

    def close(self) -> None:
        self._end_session()
        os.close(self.descriptor)

    def _grant(self, asked: Session) -> None:
        identity, version = self._window.identity, asked.version or 1
        self.bar.madvise(mmap.MADV_REMOVE, PAGE_SIZE)
        if identity.oldest_version <= version <= identity.newest_version:
            self._session = GuestSession(self._window, self._backing, self._memory if version >= DMA_VERSION else None)
        self._session_number, self._must_interrupt = asked.number, True
        self._window.publish_identity()
        self._window.grant(Session(asked.number, version if self._session else 0))

    def _end_session(self) -> None:
        if self._session is not None:
            self._session.end()
        self._session = None
