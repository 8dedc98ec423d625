"""The agent of one vNPU. To the guest's commands and workloads it looks like a card's supervisor."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from vnpu.guest import pci
from vnpu.guest.parking import LOOK_EVERY, Driven, Search
from vnpu.linux import daemons, vnpu_devices
from vnpu.linux.loop import Loop
from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import channel, control, sockets
from vnpu.wire.documents import Document
from vnpu.wire.notices import PAUSED, Notices
from vnpu.wire.window import Identity

_GREETING_TIMEOUT = 5.0


class Agent:
    def __init__(self, identity: Identity, folder: Path, slices_folder: Path, device_folder: Path) -> None:
        self._identity, self._folder, self._slices_folder = identity, folder, slices_folder
        self._loop, self._notices = Loop(), Notices()
        self._state: Driven | None = self._drive(device_folder)
        self._search: Search | None = None  # For as long as the device is out.
        self._leases: dict[str, Document] = {}
        self._policy: str | None = None
        self._listeners: dict[str | None, list[socket.socket]] = {}
        self._pause: float | None = None
        self._serve(None, sockets.DEVICES_FOLDER / identity.name)
        listener = sockets.listen(folder / control.CONTROL_SOCKET, 0o600)
        handlers = {
            "put_slice": self._put_slice,
            "drop_slice": self._drop_slice,
            "set_policy": lambda request: self._set_leases(self._leases, request["policy"]),
            "status": self.status,
            "totals": self._totals,
            "pause": self._pause_programs,
            "detour": self._take_detour,
            "resume": self._resume_programs,
        }
        self._loop.watch(listener, lambda: control.serve_one(listener, handlers))

    def step(self) -> None:
        self._loop.step(self._pause)
        self._pause = self._state.relay.pump() if self._state else None
        if self._search or self._notices.is_paused:
            if self._state and not self._state.device.is_present():
                self._lose_device()  # Only vfio-pci tells of that.
            if self._search:
                self._look_for_device(self._search, LOOK_EVERY)
            self._pause = min(LOOK_EVERY, LOOK_EVERY if self._pause is None else self._pause)

    @property
    def _driven(self) -> Driven:
        if self._state is None:
            raise NotReady(
                "The vNPU is unplugged while its VM is saved or migrated. Any vnpu command on the host plugs it in."
            ).caused_by(PAUSED)
        return self._state

    def _drive(self, folder: Path) -> Driven:
        vnpu_devices.remember(folder, self._identity)
        driven = Driven(pci.open_device(folder), self._identity, self._loop)
        self._device_folder = folder
        if driven.device.recall is not None:
            self._loop.watch(driven.device.recall, self._lose_device)
        return driven

    def _lose_device(self) -> None:
        """Unless it was told to pause, the slice is being taken away for good."""
        if not self._search and not self._notices.is_paused:
            sys.exit()
        self._search = self._search or Search(self._device_folder, self._identity.name)
        driven, self._state = self._state, None
        if driven:
            driven.close()

    def _look_for_device(self, search: Search, timeout: float = 0) -> None:
        """Sessions on a detour are simply cut off, since their programs are ready for that."""
        with contextlib.suppress(NotReady):
            if self._state is None and search.port and (detour := search.port.greeted(timeout)):
                self._state = Driven(detour, self._identity, self._loop)
            elif found := search.device():
                self._lose_device()
                self._identity = found.identity
                self._state, self._search = self._drive(found.folder), None
                search.close()
            else:
                return
            self._notices.resume()
            self._set_leases(self._leases, self._policy)

    def _pause_programs(self, _: Document) -> Document:
        self._notices.pause()
        return {"sessions": self._state.relay.sessions if self._state else 0}

    def _take_detour(self, _: Document) -> None:
        """If that fails, the programs wait for the new device."""
        if self._search is None and self._notices.is_paused:
            self._lose_device()
        if self._search is not None:
            self._look_for_device(self._search, _GREETING_TIMEOUT)

    def _resume_programs(self, _: Document) -> None:
        self._notices.resume()
        if self._search is not None:
            self._search.accept_old()

    def _serve(self, name: str | None, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        names = sockets.NOTICE_SOCKET, sockets.INFO_SOCKET, sockets.SLICE_SOCKET
        notice, info, work = self._listeners[name] = [sockets.listen(folder / name, 0o666) for name in names]
        self._loop.watch(notice, lambda: self._notices.accept(notice))
        self._loop.watch(info, lambda: control.tell_one(info, lambda: self._describe(name)))
        self._loop.watch(work, lambda: self._accept(work, name))

    def _describe(self, name: str | None) -> Document:
        self._restore_link()
        about = {key: value for key, value in self._driven.link.call("describe", slice=name).items() if key != "parts"}
        inside = {
            "vnpu": self._identity.name,
            "address": self._device_folder.name,
            "transport": self._driven.device.transport,
        }
        return about | {"topology": about["topology"] | inside}

    def _accept(self, listener: socket.socket, name: str | None) -> None:
        try:
            client, _ = listener.accept()
        except OSError:
            return
        try:
            self._notices.check_open()
            self._restore_link()
            self._driven.relay.admit(client, name)
        except VnpuError as error:
            channel.refuse(client, error)

    def _restore_link(self) -> None:
        """After a reset the host has forgotten the guest's slices, so ask for them again."""
        if not self._driven.device.is_present():
            self._lose_device()
        if not (link := self._driven.link).up:
            self._driven.relay.drop_all()
            try:
                link.call("set_leases", leases=list(self._leases.values()), policy=self._policy)
            except NotReady:
                link.up = False  # So that it asks again when the card is back.
                raise

    def _set_leases(self, leases: dict[str, Document], policy: str | None) -> None:
        self._restore_link()
        self._driven.relay.pump()  # A program that has just ended must not count as still using the device.
        self._driven.link.call("set_leases", leases=list(leases.values()), policy=policy)
        self._leases, self._policy = leases, policy

    def _put_slice(self, request: Document) -> None:
        name = request["name"]
        self._set_leases(
            self._leases | {name: {key: value for key, value in request.items() if key != "op"}}, self._policy
        )
        if name not in self._listeners:
            self._serve(name, self._slices_folder / name)

    def _drop_slice(self, request: Document) -> None:
        name = request["name"]
        if name in self._leases:
            self._set_leases({other: lease for other, lease in self._leases.items() if other != name}, self._policy)
            for listener in self._listeners.pop(name):
                self._loop.forget(listener)
                listener.close()
            shutil.rmtree(self._slices_folder / name, ignore_errors=True)

    def _totals(self, _: Document) -> Document:
        self._restore_link()
        return self._driven.link.call("totals")

    def status(self, _: Document) -> Document:
        self._restore_link()
        status = self._driven.link.call("status")
        if status["memory"] != self._identity.memory:  # The host has resized the slice.
            self._identity = self._identity._replace(memory=status["memory"])
            vnpu_devices.remember(self._device_folder, self._identity)
        vnpu_devices.remember_policy(self._folder, status["policy"])
        return {
            "agent_pid": os.getpid(),
            "unit": daemons.own_unit(),
            "transport": self._driven.device.transport,
            "protocol": self._driven.link.version,
            **self._driven.relay.report(),
            "wakeup": "polling" if self._driven.device.interrupt is None else "interrupt",
            "interrupts": self._driven.device.interrupts_seen,
        } | {key: status[key] for key in ("policy", "preemption_level", "slices")}


def main(folder: str, slices_folder: str, device_folder: str) -> None:
    def prepare(clean_up: contextlib.ExitStack) -> Callable[[], None]:
        identity = vnpu_devices.read_identity(Path(device_folder))
        if identity is None:
            raise NotReady(f"{device_folder} is not a vNPU.")
        clean_up.callback(shutil.rmtree, sockets.DEVICES_FOLDER / identity.name, ignore_errors=True)
        agent = Agent(identity, Path(folder), Path(slices_folder), Path(device_folder))
        with contextlib.suppress(VnpuError):  # The card may be starting again. Each command asks anew.
            agent.status({})
        return agent.step

    daemons.run(Path(folder), prepare)
