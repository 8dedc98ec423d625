"""The tutorial's commands, as they are printed."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.machine import CHECKOUT

pytestmark = pytest.mark.vm
STEPS = re.findall(r"```sh\n(.*?)```\s+```text\n(.*?)```", (CHECKOUT / "docs/tutorial.md").read_text(), re.DOTALL)


def test_each_step_prints_what_the_page_shows(host, images):
    assert len(STEPS) == (CHECKOUT / "docs/tutorial.md").read_text().count("```sh")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    environment = os.environ | {"VNPU_STATE_DIR": str(host.layout.state), "PATH": path}
    for commands, shown in STEPS:
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=host.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, commands + done.stderr
        assert set(shown.splitlines()) <= set(done.stdout.splitlines()), commands + done.stdout
    assert host.records() == {}
