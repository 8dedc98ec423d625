"""scripts/test decides what is checked at all. Here it runs with commands that only say how they were called."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.machine import CHECKOUT

LIBRARY = """
root=$HOME venv=$HOME pins=$HOME
say() { echo "$*" >&2; }
called() { echo "$*"; [[ "$*" != ${FAILING:-} ]]; }
for name in install_packages make_pinned_venv install_once install_security_rules start_libvirt vnpu pip python \\
    pytest ruff mypy lint-imports nvidia-smi; do
    eval "$name() { called $name \\"\\$@\\"; }"
done
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(CHECKOUT / "scripts/test", tmp_path / "scripts")
    (tmp_path / "fleet.in").touch()

    def run(*arguments, failing="", more=""):
        (tmp_path / "scripts/lib.sh").write_text(LIBRARY + more)
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "FAILING": failing}
        command = [tmp_path / "scripts/test", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)

    return run


def markers_run(done):
    return set(re.findall(r"^pytest -m \(?(\w+)", done.stdout, re.MULTILINE))


def outcomes(done):
    return dict(re.findall(r"^(\S+) (passed|FAILED) in \d+ s$", done.stderr, re.MULTILINE))


def test_the_default_is_three_tiers_and_installs_no_server(run):
    done = run()
    assert (done.returncode, markers_run(done)) == (0, {"quick", "demo", "guest"})
    assert {"ruff check .", "ruff format --check .", "mypy", "lint-imports"} <= set(done.stdout.splitlines())
    assert "openssh-server" not in done.stdout


def test_all_reaches_every_test(run):
    printed = run("all").stdout
    selections = re.findall(r"^pytest -m (.*?)(?: --.*)?$", printed, re.MULTILINE)
    unreached = f"not ({' or '.join(f'({selection})' for selection in selections)})"
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", unreached]
    listed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert listed.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, listed.stdout
    assert {"python -m tests.lab.machine test", "python -m tests.lab.machine test -m long"} <= set(printed.splitlines())


def test_all_says_when_it_leaves_the_gpu_out(run):
    done = run("all", failing="nvidia-smi")
    assert (done.returncode, "gpu" in markers_run(done)) == (0, False) and "gpu is left out" in done.stderr


@pytest.mark.parametrize(
    ("failing", "tier"), [("mypy", "quick"), ("pytest -m demo", "demo"), ("start_libvirt", "guest")]
)
def test_any_failure_fails_the_run_and_the_other_tiers_still_run(run, failing, tier):
    done = run(failing=failing)
    assert done.returncode == 1
    assert outcomes(done) == dict.fromkeys(("quick", "demo", "guest"), "passed") | {tier: "FAILED"}


def test_ctrl_c_ends_the_run_although_pytest_catches_it(run):
    done = run(more="pytest() { trap : INT; kill -INT 0; exit 2; }")
    assert (done.returncode, "Tier: demo" in done.stderr) == (128 + signal.SIGINT, False)


def test_arguments_after_a_tier_reach_pytest(run):
    assert "pytest -m fleet -k a or b" in run("fleet", "-k", "a or b").stdout


@pytest.mark.parametrize("arguments", [["fast"], ["all", "-x"], ["-x"], [""]])
def test_anything_else_is_refused_before_anything_is_installed(run, arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and "Choose one of: quick demo guest vm" in done.stderr
