"""The wheel, in the hands of an ordinary user who has never run vnpu."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import installed, stand_ins
from tests.support.machine import CARD_CPU, CHECKOUT
from vnpu.linux import systemd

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

    def run(*arguments, status=0):
        options = ["--state-dir", state, "-c", "qemu+unix:///session?socket=/no/such"]
        done = subprocess.run([vnpu, *options, *arguments], capture_output=True, text=True, **user)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    run("card-create", "npu0", "--cpus", str(CARD_CPU), "--memory", "1G")
    run("slice-create", "a", "--share", "50")
    if "user" in user or not systemd.is_running():  # The user that root adds has no session.
        assert "--no-hold-programs" in run("exec", "a", "--", "true", status=5)
        run("card-set", "npu0", "--no-hold-programs")
    assert run("exec", "a", "--", str(Path(vnpu).with_name("python")), "-c", WORKLOAD) == "(2, 10)\n"
    run("slice-delete", "a")
    run("card-delete", "npu0")


def test_a_shim_is_installed_with_it(vnpu, tmp_path):
    stand_ins.build("ascend", tmp_path)

    def run(*arguments, **options):
        return subprocess.check_output([vnpu, "--state-dir", tmp_path / "state", *arguments], text=True, **options)

    run("card-create", "npu", "--platform", "ascend:0", env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    run("slice-create", "a", "--share", "50", "--memory", "64M")
    try:
        client = sys.executable, CHECKOUT / "tests/shims/client.py", "ascend", tmp_path, "libruntime.so"
        assert run("exec", "a", "--", *client, input="fill(8)") == "64\n"
    finally:
        run("slice-delete", "a")
        run("card-delete", "npu")


@pytest.mark.long
def test_the_demo(vnpu, user):
    installed.assert_demo_passes(vnpu, **user)
