"""vnpu installed outside the checkout, for root or for an ordinary user."""

import contextlib
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.machine import eventually, processes_naming

MODES = ["vm", "container", "vm-container", "passthrough-container"]


@contextlib.contextmanager
def installation(requirement):
    """The `vnpu` command of a new virtual environment that every user can read."""
    with tempfile.TemporaryDirectory(prefix="vnpu-installed-") as folder:
        os.chmod(folder, 0o755)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([f"{folder}/bin/pip", "install", "--quiet", requirement], check=True)
        yield f"{folder}/bin/vnpu"


@contextlib.contextmanager
def ordinary_user():
    """Options for subprocess that run a command as a new user, or as this one if it is not root."""
    if os.geteuid() != 0:
        yield {"cwd": Path.home()}
        return
    name, home = f"vnpu-test-{os.getpid()}", Path(tempfile.mkdtemp(prefix="vnpu-"))
    subprocess.run(["useradd", "--home-dir", home, "--no-create-home", name], check=True)
    account = pwd.getpwnam(name)
    try:
        (home / "run").mkdir(0o700)
        for folder in (home, home / "run"):
            os.chown(folder, account.pw_uid, account.pw_gid)
        environment = {"HOME": str(home), "USER": name, "XDG_RUNTIME_DIR": str(home / "run"), "PATH": "/usr/bin:/bin"}
        yield {"user": name, "group": account.pw_gid, "extra_groups": [], "env": environment, "cwd": home}
    finally:
        # libvirt's session daemons and podman's pause process, which this test's commands started.
        for pid in processes_of(account.pw_uid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: not processes_of(account.pw_uid))
        subprocess.run(["userdel", "--force", name], check=True, capture_output=True)
        shutil.rmtree(home)


def processes_of(user):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            status = (process / "status").read_text()
            if f"\nUid:\t{user}\t" in status and "\nState:\tZ" not in status:
                found.append(int(process.name))
    return found


def assert_demo_passes(vnpu, **options):
    done = subprocess.run([vnpu, "demo", "--json"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    modes = json.loads(done.stdout)["modes"]
    assert [(mode["mode"], mode["matches_native"]) for mode in modes] == [(mode, True) for mode in MODES]
    assert "container small" in done.stderr  # The tree.
    assert_demo_left_nothing(vnpu, **options)


def assert_demo_left_nothing(vnpu, spared=(), **options):
    """`spared` are processes of this installation that ran before the demo."""

    def printed(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout

    assert "vnpu-demo" not in printed(vnpu, "list", "--all")
    assert set(processes_naming(str(Path(vnpu).parent))) <= set(spared)
    assert "-batch" not in printed("podman", "ps", "--all")
    assert not (Path(json.loads(printed(vnpu, "guest-image", "--json"))["image"]).parents[1] / "demo").exists()
