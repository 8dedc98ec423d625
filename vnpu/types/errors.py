"""One root error, with a subclass for each thing that the caller can do next."""

from __future__ import annotations

CANCELLED = "Exiting due to terminate flag being set to true."  # ONNX Runtime's words, which programs look for.


class VnpuError(Exception):
    """The operation failed and changed nothing. The message gives the cause and the fix."""

    exit_status = 1
    cause: str | None = None  # The name of the exception that ONNX Runtime raised, if that is where it began.

    def caused_by(self, cause: str | None) -> VnpuError:
        self.cause = cause
        return self


class BadInput(VnpuError):
    """An argument, spec, model or tensor is wrong. Correct it and try again."""

    exit_status = 2


class NotFound(VnpuError):
    """There is no card, slice, VM or container of that name."""

    exit_status = 3


class DoesNotFit(VnpuError):
    """The request is valid but larger than what is free. Ask for less, or free something."""

    exit_status = 4


class NotReady(VnpuError):
    """A tool, daemon or permission is missing, or has just gone away. Mend it and try again."""

    exit_status = 5


class ProtocolError(VnpuError):
    """A peer broke the protocol. Its connection is of no further use."""


_BY_STATUS = {error.exit_status: error for error in (BadInput, NotFound, DoesNotFit, NotReady)}


def error_for(status: object, message: object) -> VnpuError:
    """Rebuild an error that crossed a process boundary as its exit status and text."""
    kind = _BY_STATUS.get(status, VnpuError) if isinstance(status, int) else VnpuError
    return kind(str(message))
