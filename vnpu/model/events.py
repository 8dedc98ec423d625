"""Key events: log records that also say, for programs, what happened and to what."""

import logging

EVENT = 25  # Between a step's progress and a warning.
logging.addLevelName(EVENT, "EVENT")


def announce(log: logging.Logger, event: str, message: str, **subject: object) -> None:
    """`event` is NOUN-VERB, as in slice-created. `subject` is plain data, such as card="npu0"."""
    log.log(EVENT, "%s", message, extra={"event": event, "subject": subject})
