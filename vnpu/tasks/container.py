"""The program of a task that is a container. It turns into podman, so the task is kept like any other.

Loading an image can take minutes, which here hold up nobody else.
"""

import json
import os
import sys

from vnpu.model.codec import from_plain
from vnpu.model.errors import VnpuError
from vnpu.model.records import Attachment
from vnpu.model.spec import ContainerSpec
from vnpu.runtimes import podman

VARIABLE = "VNPU_TASK_CONTAINER"  # JSON: its ContainerSpec, and the Attachment of each slice.
_PODMAN_FAILED = 125


def main() -> None:
    spec, attachments = json.loads(os.environ.pop(VARIABLE))
    try:
        podman.exec_in_foreground(from_plain(ContainerSpec, spec), [from_plain(Attachment, one) for one in attachments])
    except VnpuError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_PODMAN_FAILED)
