"""How a shim gets into a program: by its environment on the host, and by mounts in a container."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vnpu.containers.cdi import RUNTIME_FOLDER, DriverFiles
from vnpu.linux import files
from vnpu.linux.daemons import PACKAGE_FOLDER
from vnpu.types.errors import NotReady
from vnpu.types.platforms import PLATFORMS, PlatformDevice, shim_name

FOLDER_NAME = "vnpu-shim"
_IN_CONTAINER = f"/opt/vnpu/{FOLDER_NAME}"
_BUILT = PACKAGE_FOLDER / "shims"


def built_shim(platform: str) -> Path:
    if not (path := _BUILT / shim_name(platform)).exists():
        raise NotReady(f"This vnpu has no {path}. Install it again, or in a checkout run `python shims/build.py`.")
    return path


def libraries(device: PlatformDevice, in_container: bool = False) -> dict[str, str]:
    """What the shim's folder holds, by name. A container brings its own runtime, unless that is part of the driver."""
    platform = PLATFORMS[device.platform]
    found = {shim_name(device.platform): str(built_shim(device.platform))}
    found |= {f"handle-{name}": str(_BUILT / f"handle-{name}") for name in sorted(platform.sonames)}
    if not platform.is_layer and (platform.is_of_driver or not in_container):
        for name, real in device.libraries.items():
            found |= {name: str(_BUILT / name), f"real-{name}": real}
            found |= {name.rpartition(".")[0]: found[name]} if platform.is_of_driver else {}
    return found


def without_ours(paths: str) -> list[str]:
    """What a search path held before another `vnpu exec` added to it."""
    return [path for path in paths.split(":") if path and FOLDER_NAME not in Path(path).parts]


def environment(device: PlatformDevice, folder: Path, base: Mapping[str, str]) -> dict[str, str]:
    """The folder comes last among the libraries, so that a program keeps a runtime that it has chosen."""
    paths = {
        "LD_PRELOAD": [*_preloaded(device, str(folder)), *without_ours(base.get("LD_PRELOAD", ""))],
        "LD_LIBRARY_PATH": [*without_ours(base.get("LD_LIBRARY_PATH", "")), str(folder)],
    }
    if re.search(r"[\s:]", str(folder)):
        raise NotReady(f"A library cannot be preloaded from {folder}. Use an XDG_RUNTIME_DIR without spaces or colons.")
    variable = PLATFORMS[device.platform].visible_devices
    return {name: os.pathsep.join(own) for name, own in paths.items()} | (
        {variable: device.selector} if variable else {}
    )


def for_container(device: PlatformDevice, driver: DriverFiles, slice_folder: Path) -> DriverFiles:
    """By ld.so.preload, which holds for a login that has lost the container's environment."""
    files.replace(listing := slice_folder / "ld.so.preload", "\n".join(_preloaded(device, _IN_CONTAINER)) + "\n", 0o644)
    mounts = {f"{_IN_CONTAINER}/{name}": path for name, path in libraries(device, in_container=True).items()}
    mounts |= {"/etc/ld.so.preload": str(listing), f"{RUNTIME_FOLDER}/vnpu": str(PACKAGE_FOLDER)}
    own_path = (_IN_CONTAINER,) if PLATFORMS[device.platform].is_of_driver else ()
    edits = {**driver.edits, "env": [*driver.edits.get("env", ()), f"PYTHONPATH={RUNTIME_FOLDER}"]}
    return DriverFiles(driver.mounts | mounts, (*own_path, *driver.library_path), edits)


def _preloaded(device: PlatformDevice, folder: str) -> list[str]:
    fronts = list(device.libraries) if PLATFORMS[device.platform].is_of_driver else []
    return [f"{folder}/{name}" for name in (shim_name(device.platform), *fronts)]
