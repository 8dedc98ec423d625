"""What a port asks of the card on its guest's behalf. All of it may wait, so it runs in the background."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from vnpu.card.leases import lease_name
from vnpu.sched.policies import POLICIES
from vnpu.types.errors import NotFound, NotReady, VnpuError
from vnpu.wire import control, documents
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document, field, optional
from vnpu.wire.sockets import SLICE_SOCKET, cards_of

_CONNECT_TIMEOUT = 10.0
_LEASE_NEEDS: dict[str, type] = {"name": str, "share": int, "memory": int}
_LEASE_MAY_HAVE: dict[str, type] = {"parent": str, "priority": str, "ceiling": int, "policy": str}
_GUEST_MAY_SEE = ("sessions", "busy_seconds", "memory_used", "peak_memory", "models", "worker_failures", "last_failure")


class CardClient:
    def __init__(self, name: str, card_folder: Path, slices_folder: Path) -> None:
        self._name, self._first_card, self._slices_folder = name, card_folder, slices_folder
        self._leases: list[Document] = []
        self._policy: str | None = None

    @property
    def _card_folder(self) -> Path:
        """The slice may have moved since the port started."""
        return self._first_card.with_name([self._first_card.name, *cards_of(self._slices_folder / self._name)][-1])

    def answer(self, request: Document) -> Document:
        """The answer to `open` is not for the guest: it holds the channel to the worker."""
        handlers = {
            "open": lambda request: {"channel": self._connect(optional(request, "slice", str))},
            "set_leases": lambda request: self._set_leases(
                field(request, "leases", list), optional(request, "policy", str)
            ),
            "status": self._status,
            "totals": self._totals,
            "describe": lambda request: self._describe(optional(request, "slice", str)),
        }
        return documents.answer(handlers, request)

    def end(self) -> None:
        self._leases, self._policy = [], None
        with contextlib.suppress(VnpuError):  # A card that is gone holds no leases.
            self._set_leases([], None)
            control.call(self._card_folder, "wipe", name=self._name)

    def _connect(self, lease: str | None) -> Channel:
        name = lease_name(self._name, lease)
        self._set_leases(self._leases, self._policy)  # A supervisor that started again has forgotten them.
        try:
            return Channel.connect(self._slices_folder / name / SLICE_SOCKET, _CONNECT_TIMEOUT)
        except FileNotFoundError as error:
            raise NotFound(f"The device has no slice '{lease}'.") from error
        except OSError as error:
            raise NotReady("The card does not answer. Any vnpu command on the host starts it.") from error

    def _describe(self, lease: str | None) -> Document:
        self._set_leases(self._leases, self._policy)
        return control.call(self._card_folder, "describe", name=lease_name(self._name, lease))

    def _totals(self, _: Document) -> Document:
        self._set_leases(self._leases, self._policy)
        return control.call(self._card_folder, "totals", root=self._name)

    def _set_leases(self, asked: Sequence[object], policy: str | None) -> None:
        leases = [
            {key: field(entry, key, kind) for key, kind in _LEASE_NEEDS.items()}
            | {key: optional(entry, key, kind) for key, kind in _LEASE_MAY_HAVE.items()}
            for entry in asked
        ]
        try:
            control.call(self._card_folder, "set_leases", root=self._name, leases=leases, policy=policy)
        except NotFound as error:  # A port ends before its slice is deleted, so the card is yet to be told of it.
            raise NotReady("The card is starting again. If that lasts, run any vnpu command on the host.") from error
        self._leases, self._policy = leases, policy

    def _status(self, _: Document) -> Document:
        """The guest's own device and slices, and nothing of the card's other tenants."""
        self._set_leases(self._leases, self._policy)
        card = control.call(self._card_folder, "status")
        device = card["slices"].get(self._name)
        if device is None:
            raise NotFound("The device's slice is gone from its card.")
        own = {lease["name"]: card["slices"].get(lease_name(self._name, lease["name"]), {}) for lease in self._leases}
        return {
            "memory": device["memory"],
            "policy": device["policy"] if device["policy"] in POLICIES else "custom",
            "preemption_level": card["preemption_level"],
            "slices": {name: {key: use[key] for key in _GUEST_MAY_SEE if key in use} for name, use in own.items()},
        }
