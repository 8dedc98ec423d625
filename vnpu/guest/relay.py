"""Gives each client a queue of the device, and keeps the two in step."""

import contextlib
import os
import socket
import time

from vnpu.guest import dma
from vnpu.guest.data_paths import CopiedPath, MappedPath
from vnpu.guest.detour import Detour
from vnpu.guest.link import Link
from vnpu.guest.pci import Device
from vnpu.linux.loop import Loop
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError
from vnpu.wire import channel
from vnpu.wire.channel import Channel
from vnpu.wire.ring import Side
from vnpu.wire.window import CONTROL_QUEUE

_PING_AFTER = 5.0  # Seconds of silence before checking that the port still lives.
# Without an interrupt, look again after a thirty-second of the silence so far: a call grows by
# about 3%, and an idle session costs ten wake-ups a second.
_POLL_FRACTION, _SHORTEST_POLL, _LONGEST_POLL = 1 / 32, 0.001, 0.1


class Relay:
    def __init__(self, device: Device | Detour, link: Link, loop: Loop) -> None:
        self._device, self._link, self._loop = device, link, loop
        self._paths: dict[int, CopiedPath | MappedPath] = {}
        self._dma = device.dma if link.has_dma else None
        self._mapped_last = self._dma is not None
        self._last_moved = self._last_pinged = 0.0

    def admit(self, client: socket.socket, slice_name: str | None) -> None:
        """Give a client a queue to one of the guest's slices, or to the whole device for None."""
        queues = range(CONTROL_QUEUE + 1, self._link.window.identity.queue_count)
        index = next((index for index in queues if index not in self._paths), None)
        if index is None:
            raise DoesNotFit(f"The vNPU has its limit of {len(queues)} sessions. Close one first.")
        mapped = self._open_mapped(index, slice_name)
        self._mapped_last = mapped is not None
        if mapped is None:
            self._link.call("open", queue=index, slice=slice_name)
        memory, kind = (channel.queue_memory(), CopiedPath) if mapped is None else (mapped, MappedPath)
        data_path = self._paths[index] = kind(Channel(client, memory, Side.CARD), self._link.window.guest_queue(index))
        channel.welcome(client, memory, detour=isinstance(self._device, Detour))
        os.close(memory)
        self._loop.watch(client, data_path.hear)

    @property
    def sessions(self) -> int:
        return len(self._paths)

    def report(self) -> dict[str, object]:
        return {"dma": self._mapped_last, "dma_maps": self._dma.maps_made if self._dma else 0}

    def pump(self) -> float | None:
        """Move what can be moved, and return the longest that the loop may now wait."""
        now = time.monotonic()
        must_ring, ended = False, []
        for index, data_path in self._paths.items():
            closed = data_path.device_queue.closed  # Read first, so that the worker's last bytes are passed on.
            if data_path.pump():
                self._last_moved = now
            must_ring |= data_path.must_ring()
            if closed or data_path.broken:
                ended.append(index)
        if must_ring:
            self._device.ring_doorbell()
        if not self._paths:
            return None
        if ended or not self._link.up or now - max(self._last_moved, self._last_pinged) > _PING_AFTER:
            self._check_link(ended)
            return 0  # The control calls may have taken an interrupt that was meant for a queue.
        if self._device.interrupt is not None:
            return _PING_AFTER
        return min(max((now - self._last_moved) * _POLL_FRACTION, _SHORTEST_POLL), _LONGEST_POLL)

    def drop_all(self) -> None:
        for index in list(self._paths):
            self._hang_up(index)

    def _open_mapped(self, index: int, slice_name: str | None) -> int | None:
        """The client's memory, if the device can reach it. It cannot where QEMU does not share the guest's RAM."""
        if self._dma is None:
            return None
        with contextlib.suppress(OSError, BadInput), contextlib.ExitStack() as on_failure:
            memory = channel.sealed_memory("vnpu-queue", dma.QUEUE_SIZE)
            on_failure.callback(os.close, memory)
            place = self._dma.map(index, memory)
            on_failure.callback(self._dma.unmap, index)
            self._link.call("open", queue=index, slice=slice_name, dma=place)
            on_failure.pop_all()
            return memory
        return None

    def _check_link(self, ended: list[int]) -> None:
        with contextlib.suppress(VnpuError):
            for index in ended:
                self._hang_up(index)
                self._link.call("close", queue=index)
            if self._link.up and not ended:
                self._link.call("ping")
        self._last_pinged = time.monotonic()
        if not self._link.up:
            self.drop_all()

    def _hang_up(self, index: int) -> None:
        data_path = self._paths.pop(index)
        self._loop.forget(data_path.channel.socket)
        data_path.channel.hang_up()
        if self._dma is not None and isinstance(data_path, MappedPath):
            self._dma.unmap(index)
