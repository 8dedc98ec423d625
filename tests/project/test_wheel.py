"""The wheel, in the hands of an ordinary user who has never run vnpu."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import installed
from tests.support.machine import CARD_CPU, CHECKOUT

pytestmark = pytest.mark.vm
WORKLOAD = """
from vnpu.tools import sample_model
from vnpu.runtime import InferenceSession
print(InferenceSession(sample_model.model()).run(None, {"image": sample_model.images(0)})[0].shape)
"""


@pytest.fixture(scope="module")
def vnpu(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", dist, CHECKOUT], check=True)
    with installed.installation(next(dist.glob("*.whl"))) as command:
        yield command


@pytest.fixture(scope="module")
def user():
    with installed.ordinary_user() as options:
        yield options


def test_cards_slices_and_exec_need_neither_root_nor_libvirt(vnpu, user, tmp_path):
    state = user["cwd"] / "state" if "user" in user else tmp_path

    def run(*arguments):
        options = ["--state-dir", state, "-c", "qemu+unix:///session?socket=/no/such"]
        return subprocess.run(
            [vnpu, *options, *arguments], stdout=subprocess.PIPE, text=True, check=True, **user
        ).stdout

    run("card-create", "npu0", "--cpus", str(CARD_CPU), "--memory", "1G")
    run("slice-create", "a", "--share", "50")
    assert run("exec", "a", "--", str(Path(vnpu).with_name("python")), "-c", WORKLOAD) == "(2, 10)\n"
    run("slice-delete", "a")
    run("card-delete", "npu0")


@pytest.mark.long
def test_the_demo(vnpu, user):
    installed.assert_demo_passes(vnpu, **user)
