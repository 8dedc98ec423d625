"""Tasks that are containers, with real podman."""

import pytest

from tests.support.machine import eventually, kill
from tests.support.task_pool import PoolRig
from tests.support.workloads import classified, write_job
from vnpu.containers import podman

pytestmark = pytest.mark.vm


@pytest.fixture
def rig(host):
    host.card()
    made = PoolRig(host, write_job(host.folder / "job"))
    yield made
    made.clean_up()
    assert not [name for name in podman.listing() if host.layout.id in name]


def test_a_container_gets_its_slices_and_leaves_nothing_however_it_ends(rig, host, images):
    def submit(name, *how, image=images.container_root, status=0):
        options = [f"--name={name}", f"--image={image}", "--volume=./job:/job:ro"]
        return host.run("task-submit", *options, *how, cwd=host.folder, status=status)

    script = "VNPU_SLICE=$VNPU_SLICE_B python3 /job/classify.py; exit 3"
    submit("two", "--slice=label=a,share=20", "--slice=label=b,share=20", "--env=GIVEN=yes", "sh", "-c", script)
    for name in ("cancelled", "lost"):
        submit(name, "--share=20", "sh", "-c", "echo up; sleep 1000")
    assert "podman pull" in submit("absent", "--share=20", image="no-such-image", status=3).stderr

    assert rig.ended("two").exit_code == 3
    report = classified(rig.output("two"))
    assert sorted(report["sockets"]) == [f"/run/vnpu/devices/task-1-{label}/slice.sock" for label in "ab"]
    assert (report["env"]["GIVEN"], report["env"]["VNPU_TASK"]) == ("yes", "two")
    assert "VNPU_SETTINGS" not in report["env"]

    eventually(lambda: rig.output("cancelled") == rig.output("lost") == "up\n", 60)
    kill(rig.keeper(rig.pool.find("lost")))
    assert (rig.pool.cancel(["cancelled"], grace=0)[0].state, rig.ended("lost").state) == ("cancelled", "failed")
