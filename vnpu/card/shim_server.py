"""A slice of a real device within the supervisor. It gives each program a slot, and clears it when the program goes."""

import contextlib
import os
import socket
import time
from collections import Counter

from vnpu.card import gate_page
from vnpu.card.gate_page import GatePage
from vnpu.card.meter import Counts
from vnpu.card.schedule import Admission
from vnpu.card.slice_server import SliceServer
from vnpu.sched.allowances import Node
from vnpu.types.engines import CardSettings
from vnpu.types.errors import BadInput, DoesNotFit, VnpuError
from vnpu.wire import channel, sockets
from vnpu.wire.documents import Document

_RECOUNT = 0.5  # Seconds in which the programs of an earlier supervisor come back, and say what they hold.


class ShimServer(SliceServer):
    def _start(self) -> None:
        self._memory = gate_page.new_memory()
        self._page = GatePage(self._memory)
        self._bell, self._ringer = socket.socketpair(type=socket.SOCK_DGRAM)
        self._programs: dict[int, socket.socket] = {}  # By slot.
        self._started_at = time.monotonic()
        words = self._page.words
        words[gate_page.MEMORY], words[gate_page.LEAST_DEPTH] = self.node.memory, 1
        words[gate_page.IS_COUNTING] = (self._folder / sockets.GATE_SOCKET).exists()
        self._listen(sockets.GATE_SOCKET, self._accept)
        self._listen(sockets.SLICE_SOCKET, self._refuse_runtime)

    def admissions(self) -> list[Admission]:
        return [Admission("shim", {}, (self._memory, self._bell.fileno()))] if self._programs else []

    def usage(self) -> Document:
        use = {"sessions": len(self._programs), "busy_seconds": self._busy_microseconds() / 1e6}
        return use | {"memory_used": self._page.memory_used()} | dict.fromkeys(("worker_failures", "last_failure"))

    def counts(self) -> Counts:
        return self._page.meter.counts() + Counter({"busy_microseconds": self._busy_microseconds()})

    @property
    def active_seconds(self) -> float:
        return self._page.meter.active_seconds()

    def check_memory(self, memory: int) -> None:
        if memory < self.node.memory:
            self._check_holds(self._page.memory_used(), memory)

    def change(self, node: Node, card: CardSettings) -> None:
        self.node, self._card = node, card
        self._page.words[gate_page.MEMORY] = node.memory

    def tend(self) -> None:
        if time.monotonic() - self._started_at > _RECOUNT:
            self._page.words[gate_page.IS_COUNTING] = False

    def close(self, keep_folder: bool = False) -> None:
        self._page.words[gate_page.IS_DELETED] = not keep_folder
        self._page.set_open(False)
        for program in self._programs.values():
            self._loop.forget(program)
            program.close()
        self._bell.close()
        self._ringer.close()
        os.close(self._memory)
        super().close(keep_folder)

    def _busy_microseconds(self) -> int:
        return max(self._page.words[gate_page.BUSY], 0) // 1000

    def _refuse_runtime(self, listener: socket.socket) -> None:
        refusal = (
            f"'{self.node.name}' is of a real device, which a program uses by itself. Use ONNX Runtime's own build."
        )
        with contextlib.suppress(OSError):
            channel.refuse(listener.accept()[0], BadInput(refusal))

    def _accept(self, listener: socket.socket) -> None:
        try:
            program, _ = listener.accept()
        except OSError:
            return
        assert self._card.platform is not None
        program.setblocking(False)
        slot = next((slot for slot in range(gate_page.SLOTS) if slot not in self._programs), None)
        try:
            self._check_whole()
            if slot is None:
                raise DoesNotFit(f"The slice has its limit of {gate_page.SLOTS} processes. End one first.")
        except VnpuError as error:
            with program:
                self._greet(program, 0, str(error))
            return
        self._page.words[gate_page.CARD_BEAT] = time.monotonic_ns()
        self._programs[slot] = program
        if len(self._programs) == 1:
            self._schedule.admit(self.node.name, *self.admissions())
        self._loop.watch(program, lambda: self._drop(slot))  # It never speaks, so this is its end.
        self._greet(program, slot, self._card.platform.selector, self._memory, self._ringer.fileno())

    def _greet(self, program: socket.socket, slot: int, text: str, *descriptors: int) -> None:
        hello = gate_page.HELLO.pack(gate_page.VERSION, slot, self._card.engine_name.encode(), text.encode())
        with contextlib.suppress(OSError):
            socket.send_fds(program, [hello], descriptors)

    def _drop(self, slot: int) -> None:
        self._loop.forget(self._programs[slot])
        self._programs.pop(slot).close()
        self._page.clear(slot)
        if not self._programs:
            self._schedule.dismiss(self.node.name, "shim")
        with contextlib.suppress(OSError):
            self._ringer.send(b"\0", socket.MSG_DONTWAIT)
