"""Shims in a container of Debian 11, whose glibc still has libdl and libpthread."""

import shutil
import subprocess

import pytest

from tests.support.workloads import output_of
from vnpu.containers import podman
from vnpu.linux.machine import find_layout
from vnpu.tools import images

pytestmark = pytest.mark.shims


@pytest.fixture(scope="module")
def old_root():
    root = find_layout().cache / "tests-bullseye/root"
    if not (root / "usr/bin/python3").exists():
        shutil.rmtree(root.parent, ignore_errors=True)
        root.parent.mkdir(parents=True)
        images.unpack(root, ["--variant=essential", "--include=python3"], "bullseye", images.mirror())
    return root


def client(device, old_root, line, *prefix):
    shutil.copy(__file__.replace("test_containers", "client"), device.host.folder)
    script = 'echo "$0" | STAND_IN=/host/engine python3 /host/client.py cuda /stand-in libcuda.so.1'
    volumes = [f"{device.host.folder}:/host", f"{device.folder}:/stand-in:ro"]
    return {"image": str(old_root), "command": [*prefix, "/bin/sh", "-c", script, line], "volumes": volumes}


@pytest.mark.parametrize("prefix", [(), ("env", "-i")], ids=["as it starts", "with its environment lost"])
def test_a_container_is_held_to_its_slice(device, old_root, prefix):
    own = client(device, old_root, "fill(8), work(3) < 0.4", *prefix)
    wanted = {"card": "gpu", "share": 25, "memory": "64MiB"}
    device.host.run("apply", device.host.spec({"containers": [{"name": "old", "slice": wanted, **own}]}))
    assert output_of(device.host, "old") == "[64, true]\n"


def test_any_engine_can_ask_for_a_slice_by_its_cdi_name(device, old_root):
    device.cut(a=25)
    own, name = client(device, old_root, "fill(8)"), f"{device.host.layout.cdi_kind}=a"
    options = [f"--device={name}", "--network=none", *(f"--volume={volume}" for volume in own["volumes"])]
    run = ["podman", *podman.global_options(), "run", "--rm", *podman.limit_options(), *options]
    assert subprocess.check_output([*run, "--rootfs", f"{old_root}:O", *own["command"]], text=True) == "256\n"
