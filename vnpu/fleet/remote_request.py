"""The far end of a command over SSH, and what is sent to it.

Standard input carries one line of JSON, and after that only heartbeats. Their end or their silence interrupts the
command, which rolls back. Hosts may run different releases, so a field may be added only with a default.
"""

import base64
import contextlib
import json
import os
import select
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from vnpu.config import input_file
from vnpu.config.input_file import InputFile
from vnpu.linux import signals
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.errors import BadInput
from vnpu.types.frozen import frozen

COMMAND = "remote-command"
GREETING = b"\0vnpu remote 1\n"  # What comes before it is the login shell's.
HEARTBEAT = b"\n"
SSH_FAILED, OWN_STATUS = 255, b"\0"  # A command that has this status itself ends its standard error so.


@frozen
class CarriedFile:
    argument: str
    path: str  # Where the sender has it.
    data: str  # In base64.
    is_stream: bool = False

    @classmethod
    def of(cls, argument: str, file: InputFile) -> "CarriedFile":
        return cls(argument, os.path.realpath(file.path), base64.b64encode(file.data).decode(), file.is_stream)


@frozen
class Request:
    arguments: tuple[str, ...]
    files: tuple[CarriedFile, ...] = ()
    progress: bool = False
    patience: float = 60

    def encode(self) -> bytes:
        return json.dumps(to_plain(self)).encode() + b"\n"


def serve(run: Callable[..., None]) -> NoReturn:
    """`run` takes the arguments and files, and exits. It gets its own process, since it may become another program."""
    sys.stdout.buffer.write(GREETING)
    sys.stdout.flush()
    try:
        request = from_plain(Request, json.loads(sys.stdin.buffer.readline(4 * input_file.MAX_BYTES)))
        files = {
            file.argument: InputFile(Path(file.path), base64.b64decode(file.data), file.is_stream)
            for file in request.files
        }
    except (ValueError, TypeError, LookupError) as error:
        raise BadInput(f"{COMMAND} is for another vnpu to call. Use `vnpu -c qemu+ssh://HOST/system`.") from error
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ.update({"VNPU_PROGRESS": "1"} if request.progress else {})
        run(*request.arguments, files=files)
        sys.exit()
    with contextlib.suppress(OSError):  # Whichever of the two comes first.
        os.setpgid(child, child)
    if not _outlived_by_caller(child, request.patience):
        os.killpg(child, signal.SIGTERM)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(2, OWN_STATUS * (status == SSH_FAILED))
    sys.exit(status if status >= 0 else 128 - status)


def _outlived_by_caller(child: int, patience: float) -> bool:
    ended = os.pidfd_open(child)
    with signals.until_interrupted(), contextlib.suppress(OSError):
        while ready := select.select([0, ended], [], [], patience)[0]:
            if ended in ready:
                return True
            if not os.read(0, 4096):
                break
    return False
