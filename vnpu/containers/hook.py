"""The OCI hook in a slice's CDI file. It has a container held to that slice, whichever engine starts it."""

import json
import sys
from pathlib import Path
from typing import Any

from vnpu.linux import daemons, program_groups
from vnpu.types.errors import VnpuError


def entry(slice_folder: Path) -> dict[str, Any]:
    command = [*daemons.python_command(__name__), str(slice_folder)]
    return {"hookName": "createRuntime", "path": command[0], "args": command}


def main(slice_folder: str) -> None:
    try:
        program_groups.adopt(Path(slice_folder), json.load(sys.stdin)["pid"])
    except VnpuError as error:
        sys.exit(f"vnpu: {error}")
