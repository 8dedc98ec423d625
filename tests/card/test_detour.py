"""A real port, agent and program, with this test playing QEMU while their VM migrates."""

import contextlib
import random
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.card.test_port import card, lease, leases_on, plug  # noqa: F401  Two are fixtures.
from tests.support import models
from tests.support.machine import eventually
from vnpu.guest import detour, pci
from vnpu.guest.agent import Agent
from vnpu.linux import vnpu_devices
from vnpu.runtime import shim
from vnpu.types.units import MIB
from vnpu.wire import control, notices, sockets


class SerialPort:
    """Passes bytes on. After `move`, it breaks off amid what it next passes, and goes on with a new connection."""

    def __init__(self, path):
        self._path, self._dice, self.moves, self.must_move = path, random.Random(1), 0, False
        self._guest, self.inside = socket.socketpair()
        self.inside.setblocking(False)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        port, for_guest = sockets.connect(self._path, 10), bytearray()
        with self._guest, contextlib.suppress(ConnectionError):
            while True:
                sources, room, _ = select.select([port, self._guest], [self._guest] * bool(for_guest), [])
                del for_guest[: self._guest.send(for_guest, socket.MSG_DONTWAIT) if room else 0]
                if not sources:
                    continue
                if not (data := sources[0].recv(1 << 16)):
                    break
                cut = self._dice.randrange(len(data)) if self.must_move and self._dice.random() < 0.2 else len(data)
                for_guest.extend(data[:cut]) if sources[0] is port else port.sendall(data[:cut])
                if cut < len(data):
                    port.close()
                    port, self.moves, self.must_move = sockets.connect(self._path, 10), self.moves + 1, False
                    port.sendall(data[cut:] * (sources[0] is self._guest))
        port.close()


class Guest:
    def __init__(self, folder, plug_in, monkeypatch):
        self.folder, self._plug_in, self.is_on = folder, plug_in, True
        self.bus = folder / "bus/pci/devices"
        self.plug("first")
        self.identity = self.device.link.window.identity
        monkeypatch.setattr(sockets, "DEVICES_FOLDER", folder / "devices")
        monkeypatch.setattr(pci, "open_device", lambda _: self.device)
        monkeypatch.setattr(vnpu_devices, "remember", lambda *_: None)
        monkeypatch.setattr(vnpu_devices, "find", lambda _: [vnpu_devices.VnpuDevice(self.at, self.identity, None)])
        self.agent = Agent(self.identity, folder, folder / "slices", self.at)

    def plug(self, address):
        self.device, self.at = self._plug_in(), self.bus / address
        self.device.close, self.device.transport, self.device.interrupts_seen = lambda: None, "ivshmem", 0
        self.at.mkdir(parents=True)

    def unplug(self):
        self.device.__exit__()
        self.at.rename(self.folder / "gone")  # Its inode must not be used again.

    def run(self):
        while self.is_on:
            self.agent.step()

    def transport(self):
        return control.call(self.folder, "status")["transport"]


@pytest.fixture
def guest(card, plug, tmp_path, monkeypatch):  # noqa: F811
    guest = Guest(tmp_path, plug, monkeypatch)
    guest.serial = SerialPort(card.layout.port_folder("held") / "detour.sock")
    monkeypatch.setattr(detour, "open_port", lambda *_: guest.serial.inside.detach())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(guest.run)
        control.call(tmp_path, "put_slice", **lease("x", 500, 128 * MIB))
        guest.socket = str(tmp_path / "slices/x" / sockets.SLICE_SOCKET)
        yield guest
        guest.is_on = False
        sockets.connect(tmp_path / control.CONTROL_SOCKET, 10).close()  # That wakes it.
        running.result()
    guest.device.__exit__()


def take_detour(guest):
    notices.pause([guest.folder], 30)
    control.call(guest.folder, "detour")
    assert guest.transport() == "detour"


def test_each_call_counts_once_wherever_the_vm_changes_hosts(guest, card):  # noqa: F811
    """By arrays, by tensors that stay on the slice, and in place there."""
    session, step, is_done = shim.InferenceSession(models.ADD, slice=guest.socket), np.float32([1]), threading.Event()
    calls = dict.fromkeys(("arrays", "kept", "in place"), 0)

    def count(way):
        value, binding = np.zeros(1 << 15, "f"), session.io_binding()
        if way == "in place":
            value = shim.OrtValue(session.upload(value))
            binding.bind_ortvalue_input("x", value)
            binding.bind_cpu_input("step", step)
            binding.bind_ortvalue_output("y", value)
        while not is_done.is_set():
            if way == "in place":
                session.run_with_iobinding(binding)
            else:
                (value,) = session.run(None, {"x": value, "step": step}, keep=["y"] * (way == "kept"))
            calls[way] += 1
        return set(value if way == "arrays" else value.numpy())

    def go_on():
        before = dict(calls)
        eventually(
            lambda: (
                any(own.done() and own.result() for own in counters)
                or all(calls[way] > before[way] + 2 for way in calls)
            )
        )

    with ThreadPoolExecutor() as pool:
        counters = [pool.submit(count, way) for way in calls]
        try:
            go_on()
            take_detour(guest)
            guest.unplug()
            for moves in range(1, 9):
                go_on()
                guest.serial.must_move = True
                eventually(lambda: guest.serial.moves == moves)  # noqa: B023
            go_on()
            guest.plug("second")
            eventually(lambda: guest.agent._search is None)
            go_on()
        finally:
            is_done.set()
    assert [counter.result() for counter in counters] == [{made} for made in calls.values()]
    assert (guest.transport(), leases_on(card)) == ("ivshmem", [("x", 50)])


def test_an_agent_goes_back_to_a_device_that_was_never_unplugged(guest):
    session = shim.InferenceSession(models.NEGATE, slice=guest.socket)
    kept = session.upload(np.float32([5]))
    take_detour(guest)
    assert session.run(None, {"x": kept})[0] == -5
    control.call(guest.folder, "resume")
    eventually(lambda: guest.agent._search is None)
    assert (session.run(None, {"x": kept})[0], guest.transport()) == (-5, "ivshmem")
