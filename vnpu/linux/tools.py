"""Running other programs."""

import contextlib
import ctypes
import logging
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from vnpu.types.errors import NotReady, VnpuError

log = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1
_GRACE = 30
_PACKAGES = {
    "bwrap": "bubblewrap",
    "mkfs.ext4": "e2fsprogs",
    "modprobe": "kmod",
    "mksquashfs": "squashfs-tools",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "qemu-img": "qemu-utils (qemu-img on Fedora)",
}


def search_path() -> str:
    """PATH, with the folders that ordinary users and guest agents often lack."""
    return os.pathsep.join(
        [os.environ.get("PATH", os.defpath), "/usr/local/bin", "/usr/local/sbin", "/usr/sbin", "/sbin"]
    )


def find(program: str) -> str | None:
    return shutil.which(program, path=search_path())


def require(program: str) -> str:
    path = find(program)
    if path is None:
        raise NotReady(f"{program} is not installed. Install the package {_PACKAGES.get(program, program)}.")
    return path


def tether() -> Callable[[], None]:
    """What a child calls just after the fork, so as to die with this process."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # It died first, so no signal will come.
            os._exit(1)

    return die_with_parent


def run(
    program: str,
    *arguments: str | Path,
    timeout: float | None = None,
    check: bool = True,
    stdin: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a program that dies with vnpu, so that it cannot go on making what recovery has undone."""
    command = [require(program), *arguments]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        env={**os.environ, **(environment or {}), "PATH": search_path()},
        start_new_session=True,
        preexec_fn=tether(),
    ) as process:
        try:
            output, errors = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired as error:
            raise VnpuError(f"{program} did not finish within {timeout:g} s.") from error
        finally:
            _end(process)
    log.debug("%s ended with status %d", program, process.returncode)  # Its arguments may hold secrets.
    result = subprocess.CompletedProcess(command, process.returncode, output, errors)
    if check and result.returncode != 0:
        raise VnpuError(f"{program} failed: {last_lines(result.stderr or result.stdout)}")
    return result


def cached_libraries() -> list[tuple[str, str]]:
    """The name and path of each 64-bit library that ldconfig knows, in the dynamic linker's order."""
    listing = run("ldconfig", "--print-cache").stdout if find("ldconfig") else ""
    return re.findall(r"\t(\S+) \(.*64.*\) => (.+)", listing)


def _end(process: subprocess.Popen[str]) -> None:
    """Interrupt it first, as a terminal would, so that it can remove its mounts and temporary files."""
    for number in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_GRACE)


def last_lines(output: str, count: int = 3) -> str:
    return " ".join(output.strip().splitlines()[-count:]) or "it gave no reason"
