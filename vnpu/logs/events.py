"""Key events: log records that also say, for programs, what happened and to what."""

import logging

EVENT = 25  # Between a step's progress and a warning.


def announce(log: logging.Logger, event: str, message: str, *, level: int = EVENT, **subject: object) -> None:
    """`event` is NOUN-VERB, as in slice-created. `subject` is plain data, such as card="npu0"."""
    log.log(level, "%s", message, extra={"event": event, "subject": subject})
