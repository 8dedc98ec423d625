"""Other people's programs, unmodified, in an environment of their own that `scripts/test libraries` makes."""

import subprocess

import pytest

from tests.support.machine import CHECKOUT

PYTHON = CHECKOUT / ".venv/libraries/bin/python"


@pytest.fixture(scope="module")
def card(shared_host):
    shared_host.card("4GiB", a=(100, "3GiB"))
    return shared_host


@pytest.fixture
def both_ways(card):
    """What Python prints with these arguments: directly, and on the slice."""

    def run(*arguments, folder=card.folder, status=0):
        direct = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, cwd=folder)
        assert status in (None, direct.returncode), direct.stderr
        return direct.stdout, card.run("exec", "a", "--", PYTHON, *arguments, cwd=folder, status=status).stdout

    return run
