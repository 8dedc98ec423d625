"""A port: the PCI device of one slice in one VM.

QEMU never reconnects, so this is a process of its own that outlives the card's others. It alone
maps the window and the guest's RAM, and reaches workers as an ordinary client.
"""

import contextlib
import functools
import logging
import os
import select
import socket
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

from vnpu.card.port.background import BackgroundCalls
from vnpu.card.port.card_client import CardClient
from vnpu.card.port.detour import DetourLink
from vnpu.card.port.guest_session import Backing
from vnpu.card.port.ivshmem import IvshmemLink, turn_away
from vnpu.card.port.vfio_user import VfioUserLink
from vnpu.linux import daemons
from vnpu.linux.loop import Loop
from vnpu.types import transports
from vnpu.wire import sockets
from vnpu.wire.window import Identity

log = logging.getLogger(__name__)
_CREDENTIALS = struct.Struct("iII")
_Link = IvshmemLink | VfioUserLink | DetourLink


class Port:
    def __init__(
        self,
        listeners: Mapping[str, socket.socket],
        identity: Identity,
        card: CardClient,
        pci_id: str,
        admits: Callable[[socket.socket], bool] = lambda _: True,
    ) -> None:
        """`listeners` are by transport. Each serves one QEMU at a time."""
        self._identity, self._admits, self._pci_id = identity, admits, transports.parse_pci_id(pci_id)
        self._connected: dict[str, tuple[socket.socket, _Link]] = {}
        self._unfinished = False
        self._loop = Loop()
        self._backing = Backing(card, self._loop, BackgroundCalls(self._loop), [])
        for transport, listener in listeners.items():
            self._loop.watch(listener, functools.partial(self._accept, transport, listener))

    def step(self) -> None:
        self._loop.step(0 if self._unfinished else None)
        self._unfinished = False
        for _, link in self._connected.values():
            self._unfinished |= link.function.pump()
            if link.function.take_interrupt():
                link.interrupt()

    def disconnect(self, *only: str) -> None:
        for transport in self._connected.keys() & (only or self._connected):
            qemu, link = self._connected.pop(transport)
            link.close()
            self._loop.forget(qemu)
            qemu.close()

    def _accept(self, transport: str, listener: socket.socket) -> None:
        try:
            qemu, _ = listener.accept()
        except OSError:
            return
        qemu.setblocking(False)
        if not self._admits(qemu) or (transport in self._connected and not _has_hung_up(self._connected[transport][0])):
            log.warning("The slice '%s' turned away a QEMU that is not its own VM's.", self._identity.name)
            if transport == transports.IVSHMEM:
                turn_away(qemu)
            qemu.close()
            return
        self.disconnect(transport)
        link: _Link
        if transport == transports.VFIO_USER:
            link = VfioUserLink(qemu, self._identity, self._backing, self._pci_id)
        elif transport == transports.IVSHMEM:
            link = IvshmemLink(qemu, self._identity, self._backing)
        else:
            link = DetourLink(qemu, self._identity, self._backing)
        self._connected[transport] = qemu, link
        self._loop.watch(qemu, lambda: None if link.hear() else self.disconnect(transport))
        self._loop.await_room(qemu, isinstance(link, DetourLink))  # For its greeting.


def _has_hung_up(qemu: socket.socket) -> bool:
    hang_up = select.poll()
    hang_up.register(qemu, select.POLLRDHUP)
    return bool(hang_up.poll(0))


def _is_owner(folder: Path, qemu: socket.socket) -> bool:
    """A stale or cloned domain names this socket too, and runs as the same user. libvirt gives each QEMU its UUID."""
    pid, _, _ = _CREDENTIALS.unpack(qemu.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    try:
        owner = (folder / transports.OWNER_FILE).read_bytes()
        return not owner or b"\0-uuid\0%s\0" % owner in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def main(folder: str, owner: str, card_folder: str, slices: str, memory: str, transport: str, pci_id: str) -> None:
    def prepare(cleanup: contextlib.ExitStack) -> Callable[[], None]:
        name, listeners = Path(folder).name, {}
        for kind, file in ((transport, transports.SOCKETS[transport]), (transports.DETOUR, transports.DETOUR_SOCKET)):
            listeners[kind] = sockets.listen(Path(folder, file), 0o600)
            os.chown(Path(folder, file), int(owner), -1)
        card = CardClient(name, Path(card_folder), Path(slices))
        admits = functools.partial(_is_owner, Path(folder))
        port = Port(listeners, Identity(name, int(memory)), card, pci_id, admits)
        cleanup.callback(port.disconnect)
        return port.step

    daemons.run(Path(folder), prepare)
