"""A slice as a Container Device Interface device."""

from pathlib import Path
from typing import Any

from vnpu.wire.sockets import DEVICES_FOLDER

RUNTIME_FOLDER = "/opt/vnpu/runtime"
_VERSION = "0.5.0"  # Older engines refuse a version that they do not know.


def mounts(socket_folder: Path, package_folder: Path) -> dict[str, str]:
    """Host paths by their place in the container. All are read-only.

    The socket's folder is mounted, since a mounted socket goes dead when its server starts again.
    """
    return {
        str(DEVICES_FOLDER / socket_folder.name): str(socket_folder),
        f"{RUNTIME_FOLDER}/vnpu": str(package_folder),
    }


def device_file(cdi_name: str, socket_folder: Path, package_folder: Path) -> dict[str, Any]:
    kind, _, name = cdi_name.partition("=")
    edits = {
        "env": [f"PYTHONPATH={RUNTIME_FOLDER}"],
        "mounts": [
            {"hostPath": source, "containerPath": target, "options": ["bind", "ro", "nosuid", "nodev"]}
            for target, source in mounts(socket_folder, package_folder).items()
        ],
    }
    return {"cdiVersion": _VERSION, "kind": kind, "devices": [{"name": name, "containerEdits": edits}]}
