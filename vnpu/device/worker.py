"""A slice's worker: the only process that parses a tenant's models and computes on its tensors.

The supervisor passes it each client's socket and queue. A connection holds one model, which is
freed when the client leaves.
"""

import contextlib
import os
import socket

from vnpu.device import engine, seccomp
from vnpu.device.gate import BUSY, IDLE
from vnpu.host.loop import Loop
from vnpu.model.errors import BadInput, DoesNotFit, ProtocolError, VnpuError
from vnpu.model.units import format_size
from vnpu.wire import documents, tensors
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document, field
from vnpu.wire.messages import Message, Receiver, Sender
from vnpu.wire.ring import Side

Reply = tuple[Document, list[memoryview]]


class Client:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._sender = Sender(channel.queue)
        self._receiver = Receiver(channel.queue, 0)
        self._model: engine.Model | None = None

    def serve(self, memory: int, threads: int) -> bool:
        """Answer at most one request, so that clients take turns. True if there may be more to do."""
        self._receiver.limit = memory
        request = self._receiver.poll() if self._sender.flush() else None
        if request is not None:
            self._sender.put(*self._answer(request, memory, threads))
            self._sender.flush()
        self.channel.notify()
        return request is not None and bool(self.channel.queue.peek())

    def _answer(self, request: Message, memory: int, threads: int) -> Reply:
        document, parts = request
        loading = document.get("op") == "load"
        # Loading copies the weights several times, and those copies are never needed again.
        engine.keep_freed_blocks(128 << 10 if loading else memory // 16)
        try:
            if parts is None:
                raise MemoryError
            return self._load(document, parts, threads) if loading else self._run(document, parts)
        except MemoryError:
            refusal: VnpuError = DoesNotFit(
                f"{'The model' if loading else 'This call'} needs more memory than is left of the slice's "
                f"{format_size(memory)}. Use a larger slice, or close the other sessions on this one."
            )
            return documents.failure(refusal), []
        except VnpuError as error:
            return documents.failure(error), []

    def _load(self, request: Document, parts: list[bytearray], threads: int) -> Reply:
        names = _names(request, "external")
        if len(parts) != 1 + len(names):
            raise ProtocolError("A load request has one part for the model and one for each external file.")
        self._model = None
        self._model = engine.Model(bytes(parts.pop(0)), dict(zip(names, parts, strict=True)), threads)
        return {"inputs": self._model.inputs, "outputs": self._model.outputs}, []

    def _run(self, request: Document, parts: list[bytearray]) -> Reply:
        inputs = field(request, "inputs", list) if request.get("op") == "run" else None
        if self._model is None or inputs is None or len(inputs) != len(parts):
            raise ProtocolError("Expected a load request, or after it a run request with a part per input.")
        feed = {}
        for description, part in zip(inputs, parts, strict=True):
            name = field(description, "name", str)
            feed[name] = tensors.unpack(description, part)
            dtype = description["dtype"]
            if dtype in tensors.EXTENDED and dtype != self._model.extended_type(name):
                raise BadInput(f"The model has no {dtype} input '{name[:80]}'. See get_inputs().")
        packed = [tensors.pack(*output) for output in self._model.run(_names(request, "outputs"), feed)]
        return {"outputs": [pair[0] for pair in packed]}, [pair[1] for pair in packed]


def _names(request: Document, key: str) -> list[str]:
    names = field(request, key, list)
    if not all(isinstance(name, str) for name in names):
        raise BadInput(f"'{key}' must be a list of names.")
    return names


class Worker:
    def __init__(self, supervisor: socket.socket, scheduler: socket.socket, threads: int) -> None:
        self._supervisor, self._scheduler, self._threads = supervisor, scheduler, threads
        self._memory = 0
        self._due: dict[Client, None] = {}
        self._loop = Loop()
        self._loop.watch(supervisor, self._hear_supervisor)

    def run(self) -> None:
        while True:
            events = self._loop.wait(None)
            self._tell_scheduler(BUSY)
            while events or self._due:
                while events:
                    events.pop(0)()
                self._serve_due()
                events = self._loop.wait(0)
            self._tell_scheduler(IDLE)

    def _serve_due(self) -> None:
        for client in list(self._due):
            try:
                if not client.serve(self._memory, self._threads):
                    del self._due[client]
            except (ProtocolError, MemoryError):
                self._drop(client)

    def _hear_supervisor(self) -> None:
        order, descriptors, _, _ = socket.recv_fds(self._supervisor, 1024, 2)
        if not order:
            raise SystemExit
        self._memory = documents.decode(order)["memory"]
        if descriptors:
            peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptors[0])
            client = Client(Channel(peer, descriptors[1], Side.CARD))
            os.close(descriptors[1])
            self._loop.watch(peer, lambda: self._hear_client(client))

    def _hear_client(self, client: Client) -> None:
        if client.channel.listen():
            self._due[client] = None
        else:
            self._drop(client)

    def _drop(self, client: Client) -> None:
        self._due.pop(client, None)
        self._loop.forget(client.channel.socket)
        client.channel.hang_up()

    def _tell_scheduler(self, state: bytes) -> None:
        with contextlib.suppress(OSError):
            self._scheduler.send(state, socket.MSG_DONTWAIT)


def main(supervisor_fd: str, scheduler_fd: str, threads: str, confinement: str) -> None:
    supervisor = socket.socket(fileno=int(supervisor_fd))
    scheduler = socket.socket(fileno=int(scheduler_fd))
    if confinement == "sandbox":
        seccomp.confine()
    supervisor.send(b"ready")
    Worker(supervisor, scheduler, int(threads)).run()
