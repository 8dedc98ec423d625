"""Finding a slice, and making calls to it."""

from __future__ import annotations

import os
import select
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from vnpu.types.errors import BadInput, NotFound, NotReady, VnpuError
from vnpu.wire.channel import Channel
from vnpu.wire.documents import Document
from vnpu.wire.messages import Receiver, Sender
from vnpu.wire.sockets import DEVICES_FOLDER, SLICE_SOCKET

_TIMEOUT = 10.0  # Seconds to wait for a card's daemon that is starting again.
_HELLO_TIMEOUT = 60.0
_SPIN = 0.0003


def find_slices(choice: str | Sequence[str] | None) -> list[Path]:
    """The sockets named by `choice` or VNPU_SLICE, else that of the only slice on offer."""
    choice = choice or os.environ.get("VNPU_SLICE") or ""
    if isinstance(choice, str):
        choice = [choice] if os.path.exists(choice) else choice.split(",")
    return list(dict.fromkeys(map(_find_slice, choice)))


def _find_slice(choice: str) -> Path:
    if choice and "/" in choice:
        return Path(choice).absolute()
    offered = sorted(path.parent.name for path in DEVICES_FOLDER.glob(f"*/{SLICE_SOCKET}"))
    if not offered:
        raise NotFound(
            "This program has no slice. Run it with `vnpu exec SLICE -- COMMAND`, "
            "or in a container or VM that was given one."
        )
    if choice and choice not in offered:
        raise NotFound(f"There is no slice '{choice}' here. Choose one of: {', '.join(offered)}.")
    if not choice and len(offered) > 1:
        raise BadInput(f"There are several slices here. Set VNPU_SLICE to one or more of: {', '.join(offered)}.")
    return DEVICES_FOLDER / (choice or offered[0]) / SLICE_SOCKET


def _connect(path: Path) -> Channel:
    deadline = time.monotonic() + _TIMEOUT
    while True:
        try:
            return Channel.connect(path, _HELLO_TIMEOUT)
        except FileNotFoundError as error:
            raise NotFound(f"There is no slice at {path}. It may have been deleted.") from error
        except OSError as error:
            if isinstance(error, PermissionError) or time.monotonic() > deadline:
                raise NotReady(
                    f"The slice at {path} does not answer ({error.strerror or error}). "
                    "Run `vnpu slice-list` as its owner, which starts its card again."
                ) from error
        except NotReady:  # A guest's agent answers so for a card that is starting again.
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


class Connection:
    def __init__(self, path: Path) -> None:
        self._channel = _connect(path)
        self._sender = Sender(self._channel.queue)
        self._receiver = Receiver(self._channel.queue, sys.maxsize)
        self._doorbell = select.poll()
        self._doorbell.register(self._channel.socket, select.POLLIN)
        self._answers_come_soon = False
        self.unwanted: list[int] = []  # Handles of tensors to free, with the next request.
        self._hang_up = select.poll()
        self._hang_up.register(self._channel.socket, select.POLLRDHUP)

    def alive(self) -> bool:
        return not self._hang_up.poll(0)

    def call(self, request: Document, parts: Sequence[memoryview]) -> tuple[Document, list[bytearray]]:
        """Send one message and wait for the reply. After an exception the connection is unusable."""
        self._sender.put(request, parts)
        self._sender.flush()
        self._channel.notify()
        while True:
            connected = self._await_doorbell()
            self._sender.flush()
            reply = self._receiver.poll()
            self._channel.notify()
            if reply is not None:
                if reply.parts is None:
                    raise VnpuError("This process has too little memory for the outputs.")
                return reply.document, reply.parts
            if not connected:
                raise NotReady(
                    "The slice's worker ended during this call. Call again: the session reconnects "
                    "and reloads its model. `vnpu slice-info` shows how the worker ended."
                )

    def _await_doorbell(self) -> bool:
        """False if the worker has hung up. While answers come sooner than a core wakes, it does not sleep."""
        deadline = time.monotonic() + _SPIN
        while self._answers_come_soon and not self._doorbell.poll(0) and time.monotonic() < deadline:
            os.sched_yield()
        self._doorbell.poll()
        self._answers_come_soon = time.monotonic() < deadline
        return self._channel.listen()

    def close(self) -> None:
        # Not a shutdown: after a fork, that would cut off the other process too.
        self._channel.socket.close()
