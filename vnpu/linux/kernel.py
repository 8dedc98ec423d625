"""Writing to sysfs, and waiting for the kernel to act on it."""

import errno
import fcntl
import os
import select
import signal
from collections.abc import Callable
from pathlib import Path

from vnpu.linux import sysfs, tools
from vnpu.types.errors import NotReady

WRITE_TIMEOUT = 120.0  # Making 160 VFs has been seen to take over 30 s.
APPEAR_TIMEOUT = 120.0


def write(path: Path, value: object) -> None:
    """Raises OSError as the kernel answers, or NotReady if it does not."""
    _in_a_child(path, lambda: os.write(os.open(path, os.O_WRONLY | os.O_TRUNC), f"{value}\n".encode()))


def ioctl(node: Path, request: int, argument: bytes | int) -> None:
    _in_a_child(node, lambda: fcntl.ioctl(os.open(node, os.O_RDWR), request, argument))


def _in_a_child(path: Path, call: Callable[[], object]) -> None:
    """A driver can block for ever, and no signal ends that. A child holds no lock of ours, and can be left behind."""
    die_with_parent = tools.tether()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            die_with_parent()
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))
            call()
            status = 0
        except OSError as error:
            status = error.errno or 1
        finally:
            os._exit(status)
    ended = os.pidfd_open(child)
    try:
        if not select.select([ended], [], [], WRITE_TIMEOUT)[0]:
            os.kill(child, signal.SIGKILL)
            raise NotReady(
                f"The kernel has not finished writing to {path} in {WRITE_TIMEOUT:g} s. Its driver is "
                "probably waiting for a user of the device; see `dmesg`."
            )
    finally:
        os.close(ended)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in (errno.EACCES, errno.EROFS):
        raise NotReady(f"Cannot write to {path}: {os.strerror(status)}. Real cards take root, outside any container.")
    if status:
        raise OSError(status, os.strerror(abs(status)), str(path))


def wait_until(condition: Callable[[], object], timeout: float | None = None, pause: float = 0.1) -> bool:
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda met: not met),
        stop=tenacity.stop_after_delay(APPEAR_TIMEOUT if timeout is None else timeout),
        wait=tenacity.wait_fixed(pause),
        retry_error_callback=lambda _: False,
    )
    return bool(retrying(condition))


def settle(root: Path) -> None:
    """Let udev finish with devices that have just come, since libvirt and podman need their nodes."""
    if root == sysfs.LIVE and os.path.exists("/run/udev/control") and tools.find("udevadm"):
        tools.run("udevadm", "settle", f"--timeout={APPEAR_TIMEOUT:.0f}", check=False)


def load_module(root: Path, name: str) -> None:
    if root == sysfs.LIVE and not (root / "module" / name).exists():
        tools.run("modprobe", name, timeout=WRITE_TIMEOUT, check=False)
