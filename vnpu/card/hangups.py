"""Noticing that a client has left while the worker's own thread is inside that client's call."""

import os
import select
import socket
import threading
from collections.abc import Callable


class HangupWatcher:
    def __init__(self) -> None:
        self._watched: dict[socket.socket, Callable[[], None]] = {}
        self._changed = os.eventfd(0, os.EFD_CLOEXEC)
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def watch(self, client: socket.socket, on_leaving: Callable[[], None]) -> None:
        """Until either end hangs up."""
        self._watched[client] = on_leaving
        os.eventfd_write(self._changed, 1)

    def _keep_watch(self) -> None:
        while True:
            numbers = {client: client.fileno() for client in list(self._watched)}
            events = select.poll()
            events.register(self._changed, select.POLLIN)
            for number in set(numbers.values()) - {-1}:
                events.register(number, select.POLLRDHUP)
            ready = dict(events.poll())
            if self._changed in ready:
                os.eventfd_read(self._changed)
            for client, number in numbers.items():
                if number in ready or client.fileno() == -1:
                    self._watched.pop(client)()
