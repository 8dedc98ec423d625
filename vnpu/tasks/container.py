"""The program of a task that is a container. It turns into podman, so the task is kept like any other.

Loading an image can take minutes, which here hold up nobody else.
"""

import json
import os
import sys

from vnpu.containers import podman
from vnpu.types.codec import from_plain
from vnpu.types.errors import VnpuError
from vnpu.types.records import Attachment
from vnpu.types.spec import ContainerSpec

VARIABLE = "VNPU_TASK_CONTAINER"  # JSON: its ContainerSpec, and the Attachment of each slice.
_PODMAN_FAILED = 125


def main() -> None:
    spec, attachments = json.loads(os.environ.pop(VARIABLE))
    try:
        podman.exec_in_foreground(
            from_plain(ContainerSpec, spec), [from_plain(Attachment, attachment) for attachment in attachments]
        )
    except VnpuError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_PODMAN_FAILED)
