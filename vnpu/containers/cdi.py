"""A slice as a Container Device Interface device."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vnpu.wire.sockets import DEVICES_FOLDER

RUNTIME_FOLDER = "/opt/vnpu/runtime"
_VERSION = "0.5.0"  # Older engines refuse a version that they do not know.


def importable(package_folder: Path) -> dict[str, Path]:
    """What a workload is given to import, by its name on the path."""
    runtime = package_folder / "runtime"
    return {"vnpu": package_folder, "onnxruntime": runtime / "shim", "sitecustomize.py": runtime / "sitecustomize.py"}


def mounts(socket_folder: Path, package_folder: Path) -> dict[str, str]:
    """Host paths by their place in the container. All are read-only.

    The socket's folder is mounted, since a mounted socket goes dead when its server starts again.
    """
    runtime = {f"{RUNTIME_FOLDER}/{name}": str(folder) for name, folder in importable(package_folder).items()}
    return {str(DEVICES_FOLDER / socket_folder.name): str(socket_folder), **runtime}


def device_file(cdi_name: str, socket_folder: Path, package_folder: Path, hook: object = None) -> dict[str, Any]:
    edits = {"env": [f"PYTHONPATH={RUNTIME_FOLDER}"], "mounts": _read_only(mounts(socket_folder, package_folder))}
    return _file(cdi_name, edits | ({"hooks": [hook]} if hook else {}))


class DriverFiles(NamedTuple):
    mounts: dict[str, str]  # Host paths by their place in the container.
    library_path: tuple[str, ...] = ()
    edits: Mapping[str, list[Any]] = {}  # From a vendor's own generator.


def nodes_file(cdi_name: str, folder: Path, nodes: dict[str, str], driver: DriverFiles) -> dict[str, Any]:
    """For a real card: its device nodes, its driver's files, and the folder where its state is told."""
    edits: dict[str, list[Any]] = {
        "deviceNodes": [{"path": path, "hostPath": source} for path, source in nodes.items()],
        "mounts": _read_only({str(DEVICES_FOLDER / folder.name): str(folder), **driver.mounts}),
    }
    if driver.library_path:
        edits["env"] = [f"LD_LIBRARY_PATH={':'.join(driver.library_path)}"]
    return _file(cdi_name, edits | {key: edits.get(key, []) + more for key, more in driver.edits.items()})


def _read_only(sources: dict[str, str]) -> list[dict[str, Any]]:
    options = ["bind", "ro", "nosuid", "nodev"]
    return [{"hostPath": source, "containerPath": target, "options": options} for target, source in sources.items()]


def _file(cdi_name: str, edits: dict[str, Any]) -> dict[str, Any]:
    kind, _, name = cdi_name.partition("=")
    return {"cdiVersion": _VERSION, "kind": kind, "devices": [{"name": name, "containerEdits": edits}]}


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def put(path: Path, content: object) -> None:
    """None removes the file."""
    if content is None:
        for file in (path, *path.parent.glob(f"{path.name}+*")):
            file.unlink(missing_ok=True)
    elif read(path) != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Container engines read the folder at any time, and must never find half a file.
        new = path.with_name(f"{path.name}+{os.getpid()}")
        new.write_text(json.dumps(content, indent=2) + "\n")
        new.replace(path)
