"""A card for the kernel's real DFL drivers, served to the lab's QEMU over vfio-user. It has two regions, and no SR-IOV.

The registers are those that drivers/fpga reads. A region's id becomes the first 16 bytes of what is loaded into it.
"""

import contextlib
import socket
import struct
import threading
from collections import defaultdict

from tests.support import bitstreams
from vnpu.types.errors import ProtocolError
from vnpu.wire import vfio_user as wire
from vnpu.wire.vfio_user import Command

BAR, CONFIG, BAR_SIZE = 0, 7, 1 << 16
PR, PORTS, AFU = 0x1000, (0x4000, 0x8000), 0x1000  # The last is from its port.
PR_CTRL, PR_DATA, PORT_CTRL = PR + 8, PR + 0x18, 0x38
RESET, ACK, START, COMPLETE, LAST = 1, 1 << 4, 1 << 12, 1 << 13, 1 << 40


def header(kind, number, size, flags=0):
    return kind << 60 | size << 16 | number | flags


class FpgaCard:
    def __init__(self):
        self.config, self.bits = bytearray(256), b""
        struct.pack_into("<HH4xI", self.config, 0, 0x8086, 0x09C4, 0x120000 << 8)
        self.registers = defaultdict(int, {0: header(4, 0, PR), 0x30: len(PORTS) << 17})
        self.registers |= {PR: header(3, 5, 0x1000, LAST), PR + 0x10: 0x1FF}
        self.put_id(PR + 0xA8, bitstreams.INTERFACE)
        for number, port in enumerate(PORTS):
            self.registers[0x38 + 8 * number] = 1 << 60 | port
            self.registers |= {port: header(4, 1, AFU, LAST), port + 0x18: AFU, port + 0x30: 4 << 8 | number}
            self.registers[port + AFU] = header(1, 0, 0, LAST)
            self.put_id(port + AFU + 8, bitstreams.BLANK)

    def put_id(self, offset, text):
        self.registers[offset + 8], self.registers[offset] = int(text[:16], 16), int(text[16:], 16)

    def read(self, region, offset, count):
        data = (
            self.config[offset:]
            if region == CONFIG
            else self.registers[offset & ~7].to_bytes(8, "little")[offset & 7 :]
        )
        return bytes(data[:count]).ljust(count, b"\0")

    def write(self, region, offset, data):
        value = int.from_bytes(data, "little")
        if region == CONFIG:
            if offset in (0x04, 0x10):
                self.config[offset : offset + len(data)] = (value & -BAR_SIZE if offset == 0x10 else value).to_bytes(
                    len(data), "little"
                )
        elif offset == PR_DATA:
            self.bits += data[:4]
        elif offset == PR_CTRL and value & COMPLETE:
            self.put_id(PORTS[value >> 7 & 7] + AFU + 8, self.bits[:16].hex())
            self.registers[offset], self.bits = value & ~(START | COMPLETE), b""
        elif offset in (PR_CTRL, *(port + PORT_CTRL for port in PORTS)):
            self.registers[offset] = value & ~ACK | ACK * (value & RESET)

    def answer(self, command, payload):
        index = int.from_bytes(payload[8:12], "little")
        match command:
            case Command.VERSION:
                return payload[: wire.VERSION.size] + b'{"capabilities": {}}\0'
            case Command.DEVICE_GET_INFO:
                return wire.DEVICE_INFO.pack(wire.DEVICE_INFO.size, 0b11, 9, 5)
            case Command.DEVICE_GET_REGION_INFO:
                size = {BAR: BAR_SIZE, CONFIG: len(self.config)}.get(index, 0)
                return wire.REGION_INFO.pack(wire.REGION_INFO.size, 0b11 * bool(size), index, 0, size, 0)
            case Command.DEVICE_GET_IRQ_INFO:
                return wire.IRQ_INFO.pack(wire.IRQ_INFO.size, 0, index, 0)
            case Command.DMA_UNMAP:
                return payload[: wire.DMA_UNMAP.size]
            case Command.REGION_READ:
                offset, region, count = wire.ACCESS.unpack(payload)
                return payload + self.read(region, offset, count)
            case Command.REGION_WRITE:
                offset, region, _ = wire.ACCESS.unpack_from(payload)
                self.write(region, offset, payload[wire.ACCESS.size :])
                return payload[: wire.ACCESS.size]
        return b""


def serve(path):
    """Each QEMU that connects gets a card of its own."""

    def accept_all():
        while True:
            with listener.accept()[0] as qemu, contextlib.suppress(ProtocolError, OSError):
                card, stream = FpgaCard(), wire.Stream(qemu)
                while message := stream.receive():
                    stream.reply(message, card.answer(message.command, message.payload))
                    wire.close_all(message.descriptors)

    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    threading.Thread(target=accept_all, daemon=True).start()
