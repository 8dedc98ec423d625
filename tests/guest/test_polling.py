"""One guest with no IOMMU, which is given the whole card: the `passthrough-container` mode."""

import json
import shutil

import pytest
import yaml

from tests.support import stand_ins, workloads
from tests.support.guests import Guest
from tests.support.machine import CHECKOUT, card_spec, eventually, kill
from tests.support.workloads import classified, container, output_of
from vnpu.linux import daemons
from vnpu.types import vm_files

pytestmark = [pytest.mark.vm, pytest.mark.vfio_user]


@pytest.fixture(scope="module")
def host(shared_host):
    return shared_host


@pytest.fixture(scope="module", autouse=True)
def guest(host, images):
    made = Guest(host, "polling")
    workloads.write_job(host.folder / "job")
    stand_ins.build("ascend", host.folder / "job")
    shutil.copy(CHECKOUT / "tests/shims/client.py", host.folder / "job")
    shutil.copy(images.image, host.folder / "private.qcow2")  # Where QEMU's user cannot go.
    whole = [{"name": "all", "card": "npu0", "via": "passthrough"}]
    idle = container(images, "idle", "", None, command=["true"])  # No image can be carried into a running VM.
    settings = {"image": "private.qcow2", "iommu": False, "files": ["./job:/job"]}
    vm = workloads.vm(images, made.name, slices=whole, containers=[idle], **settings)
    host.run("apply", host.spec({"cards": [card_spec("1GiB")], "vms": [vm]}))
    return made


@pytest.fixture
def run_containers(host):
    """Gives the running guest just these containers, until the test ends."""
    spec = yaml.safe_load((host.folder / "spec.yaml").read_text())
    (vm,) = spec["vms"]

    def apply(*containers):
        host.run("apply", "--prune", host.spec(spec | {"vms": [vm | {"containers": list(containers)}]}))

    yield apply
    apply(*vm["containers"])


def test_two_containers_on_shares_cut_in_the_guest_give_way_to_another(host, guest, images, run_containers):
    cuts = {"large": 75, "small": 25}
    run_containers(*(container(images, name, "classify.py", {"from": "all", "share": cuts[name]}) for name in cuts))
    for name in cuts:
        assert classified(output_of(host, name))["sockets"] == [f"/run/vnpu/devices/{name}/slice.sock"]
    cut = [(lease["name"], lease["share"], lease["memory"] >> 20) for lease in guest.leases("all")]
    assert cut == [("large", 75, 768), ("small", 25, 256)]
    (card,) = guest.json("card-list")
    assert (card["wakeup"], card["interrupts"], card["free_share"]) == ("polling", 0, 0)
    assert (card["transport"], card["dma"]) == (workloads.TRANSPORT, False)

    serve = "python3 -m http.server --directory /job 80"
    run_containers(container(images, "web", "", None, command=serve, ports=["127.0.0.1:8080:80"]))
    assert (host.names("container-list"), guest.leases("all")) == (["web"], [])
    fetch = ("timeout", "10", "busybox", "wget", "-q", "-O", "-", "http://127.0.0.1:8080/spin.py")
    eventually(lambda: guest.run(*fetch, status=None).stdout == workloads.PROGRAMS["spin.py"], 120)


def test_a_tenant_shares_a_device_among_containers_by_a_shim(guest):
    """The device is a stand-in for its driver."""
    root = guest.sh(f"ls -d {vm_files.ITEMS_MOUNT}/*/item/usr").strip().removesuffix("/usr")
    script = "echo 'fill(8), work(8, 0.01, 5)' | python3 /job/client.py ascend /job libruntime.so"
    own = {"image": root, "command": ["sh", "-c", script], "volumes": ["/job:/job:ro", "/tmp/engine:/engine"]}
    own |= {"env": {"STAND_IN": "/engine", "LD_LIBRARY_PATH": "/job"}}
    wanted = {"card": "device", "share": 25, "memory": "64MiB"}
    spec = json.dumps({"containers": [{"name": "held", "slice": wanted, **own}]})
    guest.sh('head -c 8 /dev/zero > /tmp/engine; echo "$0" > /tmp/held.yaml', spec)
    guest.sh("LD_LIBRARY_PATH=/job vnpu card-create device --platform ascend:0 --memory 1GiB")
    try:
        printed = guest.sh("{ vnpu apply /tmp/held.yaml; vnpu container-wait held; } >&2; vnpu container-logs held")
        memory, part = json.loads(printed)
        assert memory == 64 and 0.1 < part < 0.35
    finally:
        guest.sh("vnpu delete /tmp/held.yaml; vnpu card-delete device")


def test_the_host_has_nothing_left_to_cut(host):
    assert "0% and 0B free" in host.run("slice-create", "more", "--share", "1", status=4).stderr


def test_a_program_finds_the_only_card_by_itself(guest):
    assert guest.run("python3", "/job/strain.py", "8").stdout == workloads.STRAIN_OUTPUT


def test_a_client_does_not_wait_for_ever_on_a_dead_port(host, guest):
    guest.sh("sync; python3 /job/spin.py > /tmp/spin.log 2>&1 &")
    resting = host.usage("all")["busy_seconds"]
    eventually(lambda: host.usage("all")["busy_seconds"] > resting + 0.5, 120)
    kill(daemons.pid_of(host.layout.port_folder("all")))
    try:
        eventually(lambda: "NotReady" in guest.run("cat", "/tmp/spin.log").stdout, 120)
    finally:  # QEMU never connects to a new port.
        host.run("destroy", guest.name)
        host.run("start", guest.name)
    guest.classify("all")
