"""One guest with no IOMMU, which is given the whole card: the `passthrough-container` mode."""

import json
import os
import shutil

import pytest
import yaml

from tests.support import workloads
from tests.support.machine import card_spec, eventually, kill
from tests.support.workloads import classified, container, output_of
from vnpu.host import daemons

VM = f"vnpu-test-polling-{os.getpid()}"


@pytest.fixture(scope="module")
def host(shared_host, images):
    workloads.write_job(shared_host.folder / "job")
    shutil.copy(images.image, shared_host.folder / "private.qcow2")  # Where QEMU's user cannot go.
    cuts = {"large": 75, "small": 25}
    containers = [
        container(images, name, "classify.py", {"from": "all", "share": share}) for name, share in cuts.items()
    ]
    whole = [{"name": "all", "card": "npu0", "via": "passthrough"}]
    settings = {"image": "private.qcow2", "iommu": False, "files": ["./job:/job"]}
    guest = workloads.vm(images, VM, slices=whole, containers=containers, **settings)
    shared_host.run("apply", shared_host.spec({"cards": [card_spec("1GiB")], "vms": [guest]}))
    return shared_host


def inside(host, *command, status=0):
    return host.run("guest-exec", VM, "--", *command, status=status)


def test_two_containers_on_shares_cut_in_the_guest(host):
    for name in ("large", "small"):
        assert classified(output_of(host, name))["sockets"] == [f"/run/vnpu/devices/{name}/slice.sock"]
    cut = [(one["name"], one["share"], one["memory"] >> 20) for one in host.json("slice-info", "all")["guest_slices"]]
    assert cut == [("large", 75, 768), ("small", 25, 256)]
    (card,) = json.loads(inside(host, "vnpu", "card-list", "--json").stdout)
    assert (card["wakeup"], card["interrupts"], card["free_share"]) == ("polling", 0, 0)
    assert (card["transport"], card["dma"]) == (workloads.TRANSPORT, False)


def test_the_host_has_nothing_left_to_cut(host):
    assert "0% and 0B free" in host.run("slice-create", "more", "--share", "1", status=4).stderr


def test_containers_change_in_a_running_guest(host, images):
    spec = yaml.safe_load((host.folder / "spec.yaml").read_text())
    serve = "python3 -m http.server --directory /job 80"
    spec["vms"][0]["containers"] = [container(images, "web", "", None, command=serve, ports=["127.0.0.1:8080:80"])]
    host.run("apply", "--prune", host.spec(spec))
    assert host.names("container-list") == ["web"]
    fetch = ("timeout", "10", "busybox", "wget", "-q", "-O", "-", "http://127.0.0.1:8080/spin.py")
    eventually(lambda: inside(host, *fetch, status=None).stdout == workloads.PROGRAMS["spin.py"], 120)


def test_a_program_finds_the_only_card_by_itself(host):
    assert inside(host, "python3", "/job/strain.py", "8").stdout == workloads.STRAIN_OUTPUT


def test_a_client_does_not_wait_for_ever_on_a_dead_port(host):
    inside(host, "sh", "-c", "python3 /job/spin.py > /tmp/spin.log 2>&1 &")
    resting = host.usage("all")["busy_seconds"]
    eventually(lambda: host.usage("all")["busy_seconds"] > resting + 0.5, 120)
    kill(daemons.pid_of(host.layout.port_folder("all")))
    eventually(lambda: "NotReady" in inside(host, "cat", "/tmp/spin.log").stdout, 120)
