"""A vfio-user server, for one QEMU. qemu-devices/SPECIFICATION.md says how it answers each message."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, ClassVar

from vnpu.card.port import config_space
from vnpu.card.port.function import Function
from vnpu.card.port.guest_memory import ADDRESS_SPACE, MAX_MAPS, GuestMemory, refusal
from vnpu.card.port.guest_session import Backing
from vnpu.types.errors import ProtocolError
from vnpu.wire import documents, pci
from vnpu.wire import vfio_user as wire
from vnpu.wire.vfio_user import Command, Message
from vnpu.wire.window import PAGE_SIZE, WINDOW_SIZE, Identity

_CAPABILITIES = {"max_msg_fds": wire.MAX_DESCRIPTORS, "max_data_xfer_size": wire.MAX_TRANSFER}
_CAPABILITIES |= {"max_dma_maps": MAX_MAPS, "pgsizes": PAGE_SIZE}
_REGION_SIZES = {pci.REGISTER_BAR: PAGE_SIZE, pci.WINDOW_BAR: WINDOW_SIZE, pci.CONFIG_REGION: config_space.SIZE}
# From <linux/vfio.h>.
_REGIONS = 9
_INTERRUPT_KINDS = 3  # Up to MSI-X. QEMU warns of a device that knows the next, for errors, and has none.
_CAN_RESET_AND_IS_PCI, _READ_WRITE, _MAPPABLE, _UNMAP_ALL = 0b11, 0b11, 0b100, 0b10
_EVENTFD_AND_NO_RESIZE = 0b1001
_DATA_NONE, _DATA_BOOL, _DATA_EVENTFD, _TRIGGER = 1, 2, 4, 32


def _fields(layout: struct.Struct, message: Message) -> tuple[Any, ...]:
    if len(message.payload) < layout.size:
        raise refusal(errno.EINVAL)
    return layout.unpack_from(message.payload)


def _sized_fields(layout: struct.Struct, message: Message) -> tuple[Any, ...]:
    """Those after argsz."""
    size, *fields = _fields(layout, message)
    if size < layout.size:
        raise refusal(errno.EINVAL)
    return tuple(fields)


class VfioUserLink:
    def __init__(self, qemu: socket.socket, identity: Identity, backing: Backing, pci_id: tuple[int, int]) -> None:
        self._stream = wire.Stream(qemu)
        self._memory = GuestMemory()
        self._config = config_space.ConfigSpace(*pci_id)
        self.function = Function(identity, backing, self._memory)
        self._interrupt: int | None = None
        self._has_version = False

    def hear(self) -> bool:
        """Answer one message, if it has all come. False if QEMU is gone, or must go."""
        try:
            message = self._stream.receive()
            if message is not None:
                try:
                    self._answer(message)
                finally:
                    wire.close_all(message.descriptors)
        except (ProtocolError, OSError):
            return False
        return True

    def interrupt(self) -> None:
        if self._interrupt is not None:
            with contextlib.suppress(OSError):
                os.eventfd_write(self._interrupt, 1)

    def close(self) -> None:
        self.function.close()
        self._memory.remove(0, ADDRESS_SPACE)
        self._set_interrupt(None)
        self._stream.close()

    def _answer(self, message: Message) -> None:
        if message.flags & wire.TYPE_MASK:
            raise ProtocolError("A reply came, and the server sends no commands.")
        try:
            if self._has_version == (message.command == Command.VERSION):
                raise refusal(errno.EINVAL)
            if message.command not in self._HANDLERS:
                raise refusal(errno.ENOTSUP)
            payload = self._HANDLERS[message.command](self, message)
        except OSError as error:
            self._stream.reply(message, error=error.errno or errno.EINVAL)
            return
        maps = message.command == Command.DEVICE_GET_REGION_INFO and wire.REGION_INFO.unpack(payload)[1] & _MAPPABLE
        self._stream.reply(message, payload, [self.function.descriptor] if maps else ())

    def _version(self, message: Message) -> bytes:
        major, minor = _fields(wire.VERSION, message)
        if major != wire.MAJOR:
            raise ProtocolError(f"QEMU speaks vfio-user {major}.")
        text = message.payload[wire.VERSION.size :].removesuffix(b"\0")
        proposed = documents.optional(documents.decode(text or b"{}"), "capabilities", dict) or {}
        ours = {"capabilities": {name: value for name, value in _CAPABILITIES.items() if name in proposed}}
        self._has_version = True
        return wire.VERSION.pack(major, min(minor, wire.MINOR)) + documents.encode(ours) + b"\0"

    def _dma_map(self, message: Message) -> bytes:
        flags, offset, address, size = _sized_fields(wire.DMA_MAP, message)
        usable = message.descriptors and flags & _READ_WRITE == _READ_WRITE
        self._memory.add(address, size, message.descriptors[0] if usable else None, offset)
        return b""

    def _dma_unmap(self, message: Message) -> bytes:
        flags, address, size = _sized_fields(wire.DMA_UNMAP, message)
        if flags & ~_UNMAP_ALL:
            raise refusal(errno.EINVAL)
        self._memory.remove(*((0, ADDRESS_SPACE) if flags else (address, size)))
        return message.payload[: wire.DMA_UNMAP.size]

    def _device_info(self, message: Message) -> bytes:
        _sized_fields(wire.DEVICE_INFO, message)
        return wire.DEVICE_INFO.pack(wire.DEVICE_INFO.size, _CAN_RESET_AND_IS_PCI, _REGIONS, _INTERRUPT_KINDS)

    def _region_info(self, message: Message) -> bytes:
        index = _sized_fields(wire.REGION_INFO, message)[1]
        if index >= _REGIONS:
            raise refusal(errno.EINVAL)
        size = _REGION_SIZES.get(index, 0)
        flags = (_READ_WRITE if size else 0) | (_MAPPABLE if index == pci.WINDOW_BAR else 0)
        return wire.REGION_INFO.pack(wire.REGION_INFO.size, flags, index, 0, size, 0)

    def _irq_info(self, message: Message) -> bytes:
        index = _sized_fields(wire.IRQ_INFO, message)[1]
        if index >= _INTERRUPT_KINDS:
            raise refusal(errno.EINVAL)
        # No MSI-X: QEMU 11.1 aborts when a device that has it is unplugged.
        flags, count = (_EVENTFD_AND_NO_RESIZE, 1) if index == pci.MSI_INDEX else (0, 0)
        return wire.IRQ_INFO.pack(wire.IRQ_INFO.size, flags, index, count)

    def _set_irqs(self, message: Message) -> bytes:
        flags, index, start, count = _sized_fields(wire.IRQ_SET, message)
        kind, choices = flags ^ _TRIGGER, message.payload[wire.IRQ_SET.size :]
        if (kind, start, count) == (_DATA_NONE, 0, 0) and index < _INTERRUPT_KINDS:
            if index == pci.MSI_INDEX:
                self._set_interrupt(None)
        elif (index, start, count) != (pci.MSI_INDEX, 0, 1):
            raise refusal(errno.EINVAL)
        elif kind == _DATA_EVENTFD:
            self._set_interrupt(message.descriptors.pop() if message.descriptors else None)
        elif kind != _DATA_NONE and (kind != _DATA_BOOL or not choices):
            raise refusal(errno.EINVAL)
        elif kind == _DATA_NONE or choices[0]:
            self.interrupt()
        return b""

    def _set_interrupt(self, descriptor: int | None) -> None:
        if self._interrupt is not None:
            os.close(self._interrupt)
        self._interrupt = descriptor
        if descriptor is not None:
            os.set_blocking(descriptor, False)

    def _access(self, message: Message) -> tuple[int, int, int]:
        offset, region, count = _fields(wire.ACCESS, message)
        if region not in _REGION_SIZES or count > wire.MAX_TRANSFER or offset + count > _REGION_SIZES[region]:
            raise refusal(errno.EINVAL)
        return offset, region, count

    def _read(self, message: Message) -> bytes:
        offset, region, count = self._access(message)
        source = self.function.bar if region == pci.WINDOW_BAR else self._config.data
        data = bytes(count) if region == pci.REGISTER_BAR else source[offset : offset + count]
        return message.payload[: wire.ACCESS.size] + data

    def _write(self, message: Message) -> bytes:
        """A doorbell needs nothing here: the port looks at every queue after each message."""
        offset, region, count = self._access(message)
        data = message.payload[wire.ACCESS.size :]
        if len(data) != count:
            raise refusal(errno.EINVAL)
        if region == pci.WINDOW_BAR:
            self.function.bar[offset : offset + count] = data
        elif region == pci.CONFIG_REGION:
            if self._config.write(offset, data):
                self._reset(message)
            self._memory.set_bus_master(self._config.is_bus_master)
        return message.payload[: wire.ACCESS.size]

    def _reset(self, _: Message) -> bytes:
        self.function.reset()
        self._config.reset()
        self._memory.set_bus_master(False)
        return b""

    _HANDLERS: ClassVar[dict[int, Callable[[Any, Message], bytes]]] = {
        Command.VERSION: _version,
        Command.DMA_MAP: _dma_map,
        Command.DMA_UNMAP: _dma_unmap,
        Command.DEVICE_GET_INFO: _device_info,
        Command.DEVICE_GET_REGION_INFO: _region_info,
        Command.DEVICE_GET_IRQ_INFO: _irq_info,
        Command.DEVICE_SET_IRQS: _set_irqs,
        Command.REGION_READ: _read,
        Command.REGION_WRITE: _write,
        Command.DEVICE_RESET: _reset,
    }
