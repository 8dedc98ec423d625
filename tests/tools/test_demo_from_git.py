"""The demo, installed from a git URL: whole, and interrupted."""

import os
import signal
import subprocess

import pytest

from tests.support import installed
from tests.support.machine import CHECKOUT

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def vnpu():
    with installed.installation(f"git+{CHECKOUT.as_uri()}") as command:
        yield command


def test_the_demo(vnpu):
    installed.assert_demo_passes(vnpu, cwd="/")


@pytest.mark.parametrize("moment", ["Created card", "waiting for its guest", "vnpu tree"])
def test_ctrl_c_twice_leaves_nothing(vnpu, moment):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([vnpu, "demo"], cwd="/", start_new_session=True, **streams) as demo:
        for cue in (moment, "vnpu delete"):
            assert any(cue in line for line in demo.stdout)
            os.killpg(demo.pid, signal.SIGINT)  # As a terminal sends it.
        assert "Traceback" not in demo.communicate()[0]
    assert demo.returncode == 130
    installed.assert_demo_left_nothing(vnpu, cwd="/")
