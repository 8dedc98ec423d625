"""A worker's namespaces, made by bubblewrap: no network, no other process, and only Python's files."""

import ctypes.util
import os
import re
import site
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from vnpu.linux import machine, tools
from vnpu.linux.daemons import PACKAGE_FOLDER, python_command
from vnpu.types.errors import NotReady

OUTPUT = "/output"  # Where a worker sees the one folder of the host's that it may write.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_CPU_FACTS = ("/sys/devices/system/cpu", "/proc/cpuinfo")  # ONNX Runtime picks its kernels by these.
_HUGE_PAGE_FACTS = "/sys/kernel/mm/transparent_hugepage"  # glibc asks for none unless it can read these.
_NAMESPACES = ("--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try")
_SCRATCH_SIZE = 64 << 20
_OPT_OUT = "or create the card with --no-sandbox if you trust every model that it will run"


def wrap(
    command: list[str],
    files: Iterable[str] = (),
    nodes: Mapping[str, str] | None = None,
    has_scratch: bool = False,
    output: Path | None = None,
) -> list[str]:
    """With an engine's own `files` and device `nodes`. A vendor's libraries also expect /proc and /tmp."""
    python = {sys.prefix, sys.base_prefix, site.getusersitepackages(), str(PACKAGE_FOLDER)}
    mounted = (*_SYSTEM, *_CPU_FACTS, _HUGE_PAGE_FACTS, *sorted(python), *files)
    arguments = [tools.require("bwrap"), *_NAMESPACES, "--cap-drop", "ALL"]
    # In a user namespace, root could not enter another user's home to mount what lies there.
    if not machine.is_root() or all(machine.can_enter(Path(path), 0, 0) for path in mounted):
        arguments.append("--unshare-user")
    arguments += ["--die-with-parent", "--as-pid-1", "--new-session"]
    if has_scratch:
        # Before bubblewrap 0.7, only the memory cgroup bounds it.
        size = ["--size", str(_SCRATCH_SIZE)] if "--size" in tools.run("bwrap", "--help", check=False).stdout else []
        arguments += ["--proc", "/proc", *size, "--tmpfs", "/tmp"]
    for path, source in (nodes or {}).items():
        arguments += ["--dev-bind", source, path]
    for path in mounted:
        arguments += ["--ro-bind-try", path, path]
    if output is not None:
        arguments += ["--bind", str(output), OUTPUT]
    arguments += ["--dev-bind", os.devnull, os.devnull, "--dir", "/empty", "--chdir", "/empty"]
    return [*arguments, "--remount-ro", "/", "--", *command]


def check() -> None:
    """Raise NotReady unless workers can be sandboxed here."""
    if tools.find("bwrap") is None or ctypes.util.find_library("seccomp") is None:
        raise NotReady(f"Workers need bubblewrap and libseccomp for their sandbox. Install them, {_OPT_OUT}.")
    trial = tools.run(*wrap(python_command("vnpu.linux.sandbox")), timeout=60, check=False)
    if trial.returncode != 0:
        fix = "Allow user namespaces (sysctl user.max_user_namespaces; on Ubuntu, `sudo vnpu install-rules`)"
        if re.search("execvp|source path|ModuleNotFoundError", trial.stderr):
            fix = f"Let every user read {sys.prefix} and {PACKAGE_FOLDER} (chmod -R o+rX)"
        raise NotReady(f"Workers cannot be sandboxed here ({tools.last_lines(trial.stderr, 1)}). {fix}, {_OPT_OUT}.")


def main() -> None:
    """The trial of `check`. To get here, Python and vnpu were readable."""
