"""VMs move between two hosts that each have their own libvirt."""

import itertools
import json
import signal
import sys

import pytest
import yaml

from tests.support import new_libvirt, workloads
from tests.support.hosts import two_hosts
from tests.support.machine import CHECKOUT, eventually

pytestmark = pytest.mark.migration


@pytest.fixture(scope="module")
def both(request):
    with two_hosts(new_libvirt.command() if getattr(request, "param", "") == "new" else "libvirtd") as hosts:
        yield hosts


@pytest.fixture
def hosts(both):
    yield both
    for host in both:
        host.plug(True)
        for row in host.json("list", "--all"):
            host.run("destroy", row["name"], status=None)
            host.run("undefine", row["name"], "--remove-all-storage")
        assert (host.names("slice-list"), host.json("storage-list"), host.vm_files()) == ([], [], [])


def apply(host, vm):
    (host.folder / "spec.yaml").write_text(yaml.safe_dump({"name": "moving", "vms": [vm]}))
    host.run("apply", host.folder / "spec.yaml")


def small_vm(host, **keys):
    """With no system to boot."""
    host.sh("qemu-img create -f qcow2 empty.qcow2 8M && qemu-io -c 'write -P 1 0 1M' empty.qcow2")
    vm = {"name": "vm", "memory": "64MiB", "image": f"{host.home}/empty.qcow2", "agent": False, "start": False}
    apply(host, vm | {"disks": [{"name": "data", "size": "4MiB"}], "slices": [{"name": "a", "share": 60}]} | keys)


def on_disks(host, *commands):
    for row in host.json("domblklist", "vm"):
        host.call("qemu-io", "--force-share", "--read-only", *commands, row["source"])


def lines_after_one_more(host):
    def lines():
        return host.run("container-logs", "steady").stdout.splitlines()

    count = len(lines())
    return eventually(lambda: (now := lines())[count:] and now, 180)


def home_of(hosts):
    """The one host that has the VM, and its slices, and its files."""
    held = [(host.names("list", "--all"), bool(host.vm_files()), host.json("storage-list")) for host in hosts]
    assert sorted(held) == [([], False, []), (["vm"], True, [])]
    home, other = sorted(hosts, key=lambda host: not host.vm_files())
    assert other.names("slice-list") == []
    return home


def test_a_stopped_vm_moves_with_its_data_and_its_edits_and_gets_an_equal_slice(hosts):
    alpha, beta = hosts
    small_vm(alpha)
    alpha.call("virsh", "desc", "vm", "--title", "--config", "mine")
    alpha.run("autostart", "vm")
    for row in alpha.json("domblklist", "vm"):
        alpha.call("qemu-io", "-c", "write -P 7 2M 4k", row["source"])
    assert "Add --copy-storage" in alpha.run("migrate", "vm", beta.uri, status=2).stderr
    for source, destination in (hosts, hosts[::-1]):
        source.run("migrate", "vm", destination.uri, "--copy-storage")
        assert home_of(hosts) is destination
        (granted,) = destination.json("slice-list")
        assert (granted["card"], granted["share"], granted["owner"]) == (f"{destination.name}0", 60, "vm/vm")
        assert destination.json("dominfo", "vm")["autostart"]
        assert "<title>mine</title>" in destination.run("dumpxml", "vm").stdout
        on_disks(destination, "-c", "read -P 7 2M 4k")
        destination.call("qemu-io", "-c", "read -P 1 0 1M", destination.json("domblklist", "vm")[0]["source"])
        destination.run("check", "vm")


def test_a_host_that_has_no_room_or_is_cut_off_refuses_and_drain_says_so(hosts):
    alpha, beta = hosts
    small_vm(alpha)
    beta.run("slice-create", "theirs", "--share", 50)
    assert "50% and" in alpha.run("migrate", "vm", beta.uri, "--copy-storage", status=4).stderr
    assert "50% and" in alpha.run("host-drain", beta.uri, "--copy-storage", status=1).stdout
    beta.run("slice-delete", "theirs")
    beta.plug(False)
    alpha.run("migrate", "vm", beta.uri, "--copy-storage", status=5)
    beta.plug(True)
    assert home_of(hosts) is alpha
    alpha.run("host-drain", beta.uri, "--copy-storage")
    assert home_of(hosts) is beta


@pytest.mark.parametrize("how", [[], ["--live"]], ids=["stopped", "live"])
def test_kill_9_at_each_step_leaves_it_on_one_host(hosts, how):
    alpha, beta = hosts
    small_vm(alpha, **({"start": True, "slices": []} if how else {}))
    homes = []
    for point in itertools.count():
        crash = (
            f"cd {CHECKOUT}; exec {sys.executable} -m tests.support.crash {point} migrate vm {beta.uri} --copy-storage"
        )
        done = alpha.sh(" ".join([crash, *how]), status=None)
        assert done.returncode in (0, -signal.SIGKILL, 128 + signal.SIGKILL), done.stderr
        alpha.run("list")
        homes.append(home_of(hosts).name)
        assert home_of(hosts).json("dominfo", "vm")["state"] == ("running" if how else "shut off")
        if done.returncode == 0:
            break
        if homes[-1] == "beta":
            beta.run("migrate", "vm", alpha.uri, "--copy-storage", *how)
    assert homes == sorted(homes) and homes.count("alpha") > 2 and homes.count("beta") > 2


def test_a_libvirt_that_is_too_old_for_its_qemu_is_found_first(hosts):
    alpha, beta = hosts
    small_vm(alpha, start=True, slices=[], emulator=alpha.run("private-qemu").stdout.strip())
    if alpha.call("virsh", "--version").stdout.split(".")[0] not in ("8", "9", "10"):
        pytest.skip("this libvirt may be new enough")
    for command in (["managedsave", "vm"], ["migrate", "vm", beta.uri, "--live", "--copy-storage"]):
        assert "Upgrade libvirt" in alpha.run(*command, status=1).stderr
    assert home_of(hosts) is alpha


@pytest.mark.parametrize(("transport", "both"), [("ivshmem", "own"), ("vfio-user", "new")], indirect=["both"])
def test_a_container_checks_each_result_while_its_vm_goes_there_and_back(hosts, images, transport):
    alpha = hosts[0]
    workloads.write_job(alpha.folder / "job")
    steady = workloads.container(images, "steady", "steady.py", {"from": "a", "share": 50})
    vm = workloads.vm(images, "vm", slices=[{"name": "a", "share": 40}], containers=[steady], transport=transport)
    apply(alpha, vm | ({"emulator": alpha.run("private-qemu").stdout.strip()} if transport == "vfio-user" else {}))
    for source, destination in [hosts, hosts[::-1]] * 5:
        source.run("migrate", "vm", destination.uri, "--live", "--copy-storage")
        assert home_of(hosts) is destination
        lines = lines_after_one_more(destination)
        assert lines == [f"ok {number}" for number in range(len(lines))]
        assert destination.json("slice-info", "a")["guest_slices"][0]["usage"]["sessions"] == 1
    card = json.loads(destination.run("guest-exec", "vm", "--", "vnpu", "card-info", "a", "--json").stdout)
    assert (card["transport"], card["dma"]) == (transport, transport == "vfio-user")
