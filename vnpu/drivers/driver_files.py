"""The libraries and tools of a host's driver. A container must have these, since an image's own would not match."""

import json
import logging
import os
import re
from pathlib import Path

from vnpu.containers.cdi import DriverFiles
from vnpu.linux import sysfs, tools
from vnpu.types.errors import VnpuError

log = logging.getLogger(__name__)
ASCEND_INSTALL_INFO = Path("/etc/ascend_install.info")
_NVIDIA_FOLDER = "/usr/local/nvidia/lib64"  # CUDA's own images look there.
_NVIDIA_LIBRARY = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvidia-(?!container)[\w-]+)\.so")
_TIMEOUT = 120


def of_ascend() -> DriverFiles:
    stated = re.search(r"^Driver_Install_Path_Param=(/.*)", sysfs.text(ASCEND_INSTALL_INFO), re.MULTILINE)
    driver = Path(stated[1] if stated else "/usr/local/Ascend", "driver")
    libraries = [str(folder) for folder in (driver / "lib64/common", driver / "lib64/driver") if folder.exists()]
    others = (str(driver / "version.info"), str(ASCEND_INSTALL_INFO), "/usr/local/dcmi", tools.find("npu-smi") or "")
    return DriverFiles({path: path for path in (*libraries, *filter(os.path.exists, others))}, tuple(libraries))


def of_nvidia() -> DriverFiles:
    """By NVIDIA's own generator if it is installed. That fails when any GPU of the host has."""
    if tools.find("nvidia-ctk"):
        try:
            output = tools.run("nvidia-ctk", "cdi", "generate", "--format=json", timeout=_TIMEOUT).stdout
            shared = json.loads(output)["containerEdits"]  # Those of each GPU are its nodes, which vnpu knows.
            return DriverFiles({}, edits={key: shared[key] for key in ("mounts", "hooks", "env") if key in shared})
        except (VnpuError, ValueError, KeyError) as error:
            log.info("The driver's libraries are taken from ldconfig, since nvidia-ctk did not list them: %s", error)
    known = reversed(tools.cached_libraries())
    mounts = {f"{_NVIDIA_FOLDER}/{name}": path for name, path in known if _NVIDIA_LIBRARY.match(name)}
    program = {"/usr/bin/nvidia-smi": path} if (path := tools.find("nvidia-smi")) else {}
    return DriverFiles(mounts | program, (_NVIDIA_FOLDER,) if mounts else ())
