"""What a port does for a guest between two resets: control requests, leases and bridged queues."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vnpu.device.tree import lease_name
from vnpu.host.loop import Loop
from vnpu.model.errors import BadInput, NotFound, NotReady, ProtocolError, VnpuError
from vnpu.sched.policies import POLICIES
from vnpu.wire import control, documents
from vnpu.wire.bridge import Bridge
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document, field, optional
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.sockets import SLICE_SOCKET
from vnpu.wire.window import CONTROL_QUEUE, Window

_CONNECT_TIMEOUT = 10.0
_LEASE_NEEDS: dict[str, type] = {"name": str, "share": int, "memory": int}
_LEASE_MAY_HAVE: dict[str, type] = {"parent": str, "priority": str, "ceiling": int, "policy": str}
_GUEST_MAY_SEE = ("sessions", "busy_seconds", "memory_used", "worker_failures", "last_failure")


class HeldSlice(NamedTuple):
    name: str
    card_folder: Path
    slices_folder: Path


class GuestSession:
    def __init__(self, window: Window, held: HeldSlice, loop: Loop) -> None:
        self._window, self._held, self._loop = window, held, loop
        self._control = window.reset_queue(CONTROL_QUEUE)
        self._requests, self._replies = Receiver(self._control, 0), Sender(self._control)
        self._control_broken = False
        self._bridges: dict[int, Bridge] = {}
        self._leases: list[Document] = []
        self._policy: str | None = None
        self._must_interrupt = False
        self._handlers = {
            "ping": lambda request: None,
            "open": self._open,
            "close": lambda request: self._close(field(request, "queue", int)),
            "set_leases": lambda request: self._set_leases(
                field(request, "leases", list), optional(request, "policy", str)
            ),
            "status": self._status,
        }

    def pump(self) -> bool:
        """Do a bounded amount of work. True if there may be more."""
        progress = self._serve_control()
        for index, bridge in list(self._bridges.items()):
            progress |= bridge.pump()
            self._must_interrupt |= bridge.device_queue.take_news()
            if bridge.broken:
                self._close(index)
        return progress

    def take_interrupt(self) -> bool:
        due, self._must_interrupt = self._must_interrupt, False
        return self._control.take_news() or due

    def end(self) -> None:
        for index in list(self._bridges):
            self._close(index)
        self._handlers.clear()  # They refer back to this object, and would keep its window mapped.
        with contextlib.suppress(VnpuError):  # A card that is gone holds no leases.
            self._set_leases([], None)

    def _serve_control(self) -> bool:
        if self._control_broken:
            return False
        try:
            request = self._requests.poll() if self._replies.flush() else None
            if request is not None:
                self._replies.put(documents.answer(self._handlers, request.document))
                self._replies.flush()
        except ProtocolError:
            self._control_broken = True  # Until the guest asks for a reset.
            return False
        return request is not None

    def _open(self, request: Document) -> None:
        index = field(request, "queue", int)
        if not CONTROL_QUEUE < index < self._window.identity.queue_count:
            raise BadInput(f"The device has no queue {index}.")
        name = lease_name(self._held.name, request.get("slice"))
        self._close(index)
        self._set_leases(self._leases, self._policy)  # A supervisor that started again has forgotten them.
        try:
            channel = Channel.connect(self._held.slices_folder / name / SLICE_SOCKET, _CONNECT_TIMEOUT)
        except FileNotFoundError as error:
            raise NotFound(f"The device has no slice '{request.get('slice')}'.") from error
        except OSError as error:
            raise NotReady("The card does not answer. Any vnpu command on the host starts it.") from error
        bridge = self._bridges[index] = Bridge(channel, self._window.reset_queue(index))

        def hear_worker() -> None:
            bridge.broken |= not channel.listen()

        self._loop.watch(channel.socket, hear_worker)

    def _close(self, index: int) -> None:
        bridge = self._bridges.pop(index, None)
        if bridge is not None:
            self._loop.forget(bridge.channel.socket)
            bridge.channel.hang_up()
            bridge.device_queue.mark_closed()
            self._must_interrupt = True

    def _set_leases(self, asked: Sequence[object], policy: str | None) -> None:
        leases = [
            {key: field(entry, key, kind) for key, kind in _LEASE_NEEDS.items()}
            | {key: optional(entry, key, kind) for key, kind in _LEASE_MAY_HAVE.items()}
            for entry in asked
        ]
        control.call(self._held.card_folder, "set_leases", root=self._held.name, leases=leases, policy=policy)
        self._leases, self._policy = leases, policy

    def _status(self, _: Document) -> Document:
        """The guest's own device and slices, and nothing of the card's other tenants."""
        self._set_leases(self._leases, self._policy)
        card = control.call(self._held.card_folder, "status")
        device = card["slices"].get(self._held.name)
        if device is None:
            raise NotFound("The device's slice is gone from its card.")
        self._window.identity = self._window.identity._replace(memory=device["memory"])
        self._window.publish_identity()
        own = {one["name"]: card["slices"].get(lease_name(self._held.name, one["name"]), {}) for one in self._leases}
        return {
            "memory": device["memory"],
            "policy": device["policy"] if device["policy"] in POLICIES else "custom",
            "preemption_level": card["preemption_level"],
            "slices": {name: {key: use.get(key) for key in _GUEST_MAY_SEE} for name, use in own.items()},
        }
