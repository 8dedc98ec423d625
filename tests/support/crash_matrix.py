"""kill -9 at every boundary of an apply and of a delete."""

import itertools
import signal
import subprocess
import sys

from tests.support.machine import CHECKOUT, eventually, traces_of

ALL = "--remove-all-storage"


def crashed(host, point, *arguments):
    command = [sys.executable, "-m", "tests.support.crash", str(point), "--state-dir", str(host.layout.state)]
    done = subprocess.run([*command, *map(str, arguments)], cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


def outcomes(host, verb, spec, slices, check_whole, check_gone=lambda: None):
    """For each boundary in turn, whether the next command found the spec whole (True) or absent (False)."""
    found = []
    for point in itertools.count():
        if verb == "delete":
            host.run("apply", spec)
        if not crashed(host, point, verb, spec, *[ALL] * (verb == "delete")):
            break
        rows = host.json("slice-list")
        found.append(bool(rows))
        if rows:
            assert sorted(row["name"] for row in rows) == slices
            assert all(row["state"] != "unavailable" for row in rows)
            check_whole()
            if verb == "apply":
                host.run("delete", ALL, spec)
        else:
            check_gone()
            eventually(lambda: traces_of(host.layout) == [])
    return found
