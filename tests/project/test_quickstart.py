"""The README's first command, as a newcomer runs it."""

import subprocess

import pytest

from tests.support import installed
from tests.support.machine import CHECKOUT, processes_naming

pytestmark = pytest.mark.demo
VNPU = CHECKOUT / ".venv/bin/vnpu"


def test_it_runs_the_four_modes_and_leaves_nothing():
    ours = processes_naming(str(VNPU.parent))
    done = subprocess.run([CHECKOUT / "scripts/quickstart"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[-len(installed.MODES) :]]
    assert [(row[0], row[-1]) for row in rows] == [(mode, "yes") for mode in installed.MODES]
    assert "container small" in done.stdout  # The tree.
    assert "Installing into" not in done.stderr  # That would take releases that are not pinned.
    installed.assert_demo_left_nothing(VNPU, spared=ours)
