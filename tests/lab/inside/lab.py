"""The lab's devices, and running vnpu in it."""

import faulthandler
import importlib
import itertools
import json
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import vnpu as package
from vnpu.cli.main import main
from vnpu.ledger.journal import Journal
from vnpu.types.plan import STEP_TYPES

DISK, CONSOLE = "0000:00:02.0", "0000:00:06.0"
EDU, EDU_1, IGB, E1000 = "0000:41:00.0", "0000:41:00.1", "0000:42:00.0", "0000:43:00.0"
NVME = "0000:81:00.0"
DEVICES = Path("/sys/bus/pci/devices")
COMMAND_TIMEOUT = 300
GUEST = {"kernel": "/opt/lab/probe", "memory": "64MiB", "spare_ports": 0}

# Starting Python takes seconds here, so each command is a fork of this process, with everything imported.
for found in pkgutil.walk_packages(package.__path__, "vnpu."):
    if found.name.split(".")[1] in ("cli", "manager", "planner", "runtimes", "host"):
        importlib.import_module(found.name)
for library in ("libvirt", "tenacity", "pyroute2"):
    importlib.import_module(library)


def die_at(point):
    """kill -9 at that boundary: they lie before and after each step's do or undo, and around each commit."""
    passed = itertools.count()

    def between_boundaries(function):
        def wrapped(*arguments):
            for act in (None, function, None):
                if act is not None:
                    act(*arguments)
                elif next(passed) == point:
                    os.kill(os.getpid(), signal.SIGKILL)

        return wrapped

    methods = [(kind, name, getattr(kind, name)) for kind in STEP_TYPES.values() for name in ("do", "undo")]
    for kind, name, method in methods:
        setattr(kind, name, between_boundaries(method))
    Journal._commit = between_boundaries(Journal._commit)


def start(*arguments, prepare=lambda: None):
    """Returns a function that waits for the command."""
    files = [tempfile.TemporaryFile("w+", buffering=1) for _ in range(2)]  # noqa: SIM115
    child = os.fork()
    if child == 0:
        status = 70
        try:
            sys.stdout, sys.stderr = files
            importlib.import_module("logging").root.handlers.clear()
            faulthandler.register(signal.SIGUSR1, chain=True)
            prepare()
            main(*map(str, arguments))
        except SystemExit as leaving:
            status = leaving.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def wait():
        ended = ends_within(child, COMMAND_TIMEOUT)
        if not ended:
            kernel_stack = Path(f"/proc/{child}/stack").read_text()
            os.kill(child, signal.SIGUSR1)  # It prints Python's stack, and ends.
            ends_within(child, 10)
        out, err = (os.pread(file.fileno(), 1 << 20, 0).decode() for file in files)
        for file in files:
            file.close()
        assert ended, f"`vnpu {arguments[0]}` does not end.\n{out}{err}In the kernel:\n{kernel_stack}"
        return SimpleNamespace(status=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), stdout=out, stderr=err)

    wait.pid = child
    return wait


def ends_within(pid, seconds):
    with open(os.pidfd_open(pid), "rb", buffering=0) as process:
        return bool(select.select([process], [], [], seconds)[0])


def vnpu(*arguments, status=0, **options):
    done = start(*arguments, **options)()
    assert status in (None, done.status), done.stderr + done.stdout
    return done


def report(*arguments):
    return json.loads(vnpu(*arguments, "--json").stdout)


def shell(script):
    done = subprocess.run(script, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def spec(content, name="spec"):
    Path(f"/root/{name}.json").write_text(json.dumps(content))
    return f"/root/{name}.json"


def eventually(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.5)
    return result


def driver_of(address):
    return (DEVICES / address / "driver").resolve().name if (DEVICES / address / "driver").exists() else None


def snapshot():
    """All that vnpu may change."""
    files = ("driver_override", "sriov_numvfs", "sriov_drivers_autoprobe")
    state = {
        device.name: [driver_of(device.name), *((device / f).read_text() for f in files if (device / f).exists())]
        for device in DEVICES.iterdir()
    }
    listed = {"mdevs": "/sys/bus/mdev/devices", "cdi": "/run/cdi"}
    return state | {key: sorted(path.name for path in Path(folder).glob("*")) for key, folder in listed.items()}


def interface_of(address):
    return eventually(lambda: next((DEVICES / address).glob("net/en*"), None)).name


def vf_settings(address):
    (link,) = json.loads(shell(f"ip -json link show {interface_of(address)}"))
    return link["vfinfo_list"]


def probed(name):
    """What the probe in that VM has printed, once it is done."""
    (folder,) = Path("/var/lib/libvirt/images").glob(f"vnpu-*-{name}")
    log = folder / "console.log"
    eventually(lambda: "probe done" in log.read_text(errors="replace"))
    return log.read_text(errors="replace")
