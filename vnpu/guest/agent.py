"""The agent of one vNPU. To the guest's commands and workloads it looks like a card's supervisor."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from vnpu.guest import pci
from vnpu.guest.link import Link
from vnpu.guest.relay import Relay
from vnpu.linux import daemons, vnpu_devices
from vnpu.linux.loop import Loop
from vnpu.types.errors import NotReady, VnpuError
from vnpu.wire import channel, control, sockets
from vnpu.wire.documents import Document
from vnpu.wire.window import Identity


class Agent:
    def __init__(
        self, device: pci.Device, identity: Identity, folder: Path, slices_folder: Path, device_folder: Path
    ) -> None:
        self._device, self._slices_folder = device, slices_folder
        self._identity, self._folder, self._device_folder = identity, folder, device_folder
        self._loop = Loop()
        self._link = Link(device, identity)
        self._link.start()
        self._relay = Relay(device, self._link, self._loop)
        self._leases: dict[str, Document] = {}
        self._policy: str | None = None
        self._listeners: dict[str | None, tuple[socket.socket, socket.socket]] = {}
        self._pause: float | None = None
        if device.interrupt is not None:
            self._loop.watch(device.interrupt, device.clear_interrupt)
        if device.recall is not None:
            self._loop.watch(device.recall, sys.exit)
        self._serve(None, sockets.DEVICES_FOLDER / identity.name)
        listener = sockets.listen(folder / control.CONTROL_SOCKET, 0o600)
        handlers = {
            "put_slice": self._put_slice,
            "drop_slice": self._drop_slice,
            "set_policy": lambda request: self._set_leases(self._leases, request["policy"]),
            "status": self.status,
            "totals": self._totals,
        }
        self._loop.watch(listener, lambda: control.serve_one(listener, handlers))

    def step(self) -> None:
        self._loop.step(self._pause)
        self._pause = self._relay.pump()

    def _serve(self, name: str | None, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        work, info = (sockets.listen(folder / name, 0o666) for name in (sockets.SLICE_SOCKET, sockets.INFO_SOCKET))
        self._listeners[name] = work, info
        self._loop.watch(work, lambda: self._accept(name))
        self._loop.watch(info, lambda: control.tell_one(info, lambda: self._describe(name)))

    def _describe(self, name: str | None) -> Document:
        self._restore_link()
        about = {key: value for key, value in self._link.call("describe", slice=name).items() if key != "parts"}
        inside = {"vnpu": self._identity.name, "address": self._device_folder.name, "transport": self._device.transport}
        return about | {"topology": about["topology"] | inside}

    def _accept(self, name: str | None) -> None:
        try:
            client, _ = self._listeners[name][0].accept()
        except OSError:
            return
        try:
            self._restore_link()
            self._relay.admit(client, name)
        except VnpuError as error:
            channel.refuse(client, error)

    def _restore_link(self) -> None:
        """After a reset the host has forgotten the guest's slices, so ask for them again."""
        if not self._device.is_present():
            sys.exit()  # Without vfio-pci, nothing tells the agent of an unplug.
        if not self._link.up:
            self._relay.drop_all()
            try:
                self._link.call("set_leases", leases=list(self._leases.values()), policy=self._policy)
            except NotReady:
                self._link.up = False  # So that it asks again when the card is back.
                raise

    def _set_leases(self, leases: dict[str, Document], policy: str | None) -> None:
        self._restore_link()
        self._relay.pump()  # A program that has just ended must not count as still using the device.
        self._link.call("set_leases", leases=list(leases.values()), policy=policy)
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
        return self._link.call("totals")

    def status(self, _: Document) -> Document:
        self._restore_link()
        status = self._link.call("status")
        if status["memory"] != self._identity.memory:  # The host has resized the slice.
            self._identity = self._identity._replace(memory=status["memory"])
            vnpu_devices.remember(self._device_folder, self._identity)
        vnpu_devices.remember_policy(self._folder, status["policy"])
        return {
            "agent_pid": os.getpid(),
            "unit": daemons.own_unit(),
            "transport": self._device.transport,
            "protocol": self._link.version,
            **self._relay.report(),
            "wakeup": "polling" if self._device.interrupt is None else "interrupt",
            "interrupts": self._device.interrupts_seen,
        } | {key: status[key] for key in ("policy", "preemption_level", "slices")}


def main(folder: str, slices_folder: str, device_folder: str) -> None:
    def prepare(clean_up: contextlib.ExitStack) -> Callable[[], None]:
        identity = vnpu_devices.read_identity(Path(device_folder))
        if identity is None:
            raise NotReady(f"{device_folder} is not a vNPU.")
        vnpu_devices.remember(Path(device_folder), identity)
        device = pci.open_device(Path(device_folder))
        clean_up.callback(shutil.rmtree, sockets.DEVICES_FOLDER / identity.name, ignore_errors=True)
        agent = Agent(device, identity, Path(folder), Path(slices_folder), Path(device_folder))
        with contextlib.suppress(VnpuError):  # The card may be starting again. Each command asks anew.
            agent.status({})
        return agent.step

    daemons.run(Path(folder), prepare)
