"""VMs move between two hosts that each have their own libvirt."""

import contextlib
import itertools
import json
import signal
import sys

import pytest

from tests.support import new_libvirt
from tests.support.ansible_runs import VNPU, Ansible, task, thrice
from tests.support.hosts import two_hosts
from tests.support.machine import eventually
from tests.support.moves import apply, assert_at_work, assert_counts_on, busy_guest, home_of, runs_on

pytestmark = pytest.mark.migration
THEIRS = """<domain type='qemu'><name>theirs</name><memory unit='MiB'>512</memory><features><acpi/></features>
<os><type arch='x86_64' machine='q35'>hvm</type>
<kernel>{images.kernel}</kernel><initrd>{images.initrd}</initrd><cmdline>{images.cmdline}</cmdline></os><devices>
<disk type='file'><driver name='qemu' type='qcow2'/><source file='{disk}'/><target dev='vda' bus='virtio'/></disk>
<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel><serial type='pty'/>
</devices></domain>"""


@pytest.fixture(scope="module")
def both(request):
    kind = getattr(request, "param", "own")
    with two_hosts("libvirtd" if kind == "own" else new_libvirt.command(), kind == "shared") as hosts:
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


def small_vm(host, **keys):
    """With no system to boot."""
    host.sh("qemu-img create -f qcow2 empty.qcow2 8M && qemu-io -c 'write -P 1 0 1M' empty.qcow2")
    vm = {"name": "vm", "memory": "64MiB", "image": f"{host.home}/empty.qcow2", "agent": False, "start": False}
    apply(host, vm | {"disks": [{"name": "data", "size": "4MiB"}], "slices": [{"name": "a", "share": 60}]} | keys)


def on_disks(host, *commands):
    for row in host.json("domblklist", "vm"):
        host.call("qemu-io", "--force-share", "--read-only", *commands, row["source"])


@contextlib.contextmanager
def moving(source, destination, *how):
    """Yields the command, and its process's number on that host. A slow migration must not outlast a failed test."""
    script = f"echo $$; exec vnpu --verbose migrate vm {destination.uri} --copy-storage {' '.join(how)}"
    with source.start("sh", "-c", script) as command:
        pid = command.stdout.readline().strip()
        try:
            yield command, pid
        finally:
            if command.poll() is None:
                source.sh(f"kill -9 {pid}", status=None)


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


def test_its_tpm_and_its_uefi_variables_go_along_live_and_stopped(hosts):
    def kept_by(host):
        files = (host.folder / "own/var/lib/libvirt").glob
        return [path.read_bytes() for pattern in ("swtpm/*/tpm2/*.permall", "qemu/nvram/*") for path in files(pattern)]

    alpha, beta = hosts
    small_vm(alpha, start=True, slices=[], tpm=True, firmware="efi", graphics="vnc", memory="256MiB")
    alpha.run("migrate", "vm", beta.uri, "--live", "--copy-storage")
    assert runs_on(hosts) == [home_of(hosts)] == [beta]
    beta.run("destroy", "vm")
    assert (kept_by(alpha), len(state := kept_by(beta))) == ([], 2)
    beta.run("migrate", "vm", alpha.uri, "--copy-storage")
    assert (kept_by(alpha), kept_by(beta)) == (state, [])
    alpha.run("start", "vm")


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


def killed_at_each_step(hosts, *how, step=1):
    """Yields the host that has the VM after each. Nothing is run to settle the move."""
    moves = []
    for point in itertools.count(step=step):
        source, there = sorted(hosts, key=lambda host: not host.vm_files())
        status = source.crash(point, "migrate", "vm", there.uri, "--copy-storage", *how)
        assert status in (0, -signal.SIGKILL, 128 + signal.SIGKILL)
        source.settle()
        moves.append(home_of(hosts) is there)
        yield home_of(hosts)
        if status == 0:
            break
    assert moves == sorted(moves) and min(moves.count(False), moves.count(True)) > 2


def test_kill_9_at_each_step_leaves_a_stopped_vm_on_one_host(hosts):
    small_vm(hosts[0])
    for home in killed_at_each_step(hosts):
        assert (runs_on(hosts), home.names("slice-list")) == ([], ["a"])
        home.call("qemu-io", "-c", "read -P 1 0 1M", home.json("domblklist", "vm")[0]["source"])


def test_kill_9_at_each_step_never_starts_a_running_vm_afresh(hosts):
    small_vm(hosts[0], start=True, slices=[])
    hosts[0].call("virsh", "desc", "vm", "--live", "the first start")
    for home in killed_at_each_step(hosts, "--live", step=2):
        assert (runs_on(hosts), home.call("virsh", "desc", "vm").stdout.strip()) == ([home], "the first start")


def test_kill_9_at_each_step_leaves_a_guest_at_work_on_one_host(hosts, images):
    busy_guest(hosts[0], images)
    for home in killed_at_each_step(hosts, "--live", step=2):  # What follows one step comes before the next.
        assert runs_on(hosts) == [home]
        assert_at_work(home)


def test_a_cut_link_at_each_step_never_has_it_run_on_both_hosts(hosts):
    small_vm(hosts[0], start=True, slices=[])
    statuses = []
    for point in itertools.count(step=2):
        (source,) = runs_on(hosts)
        there, mark = hosts[source is hosts[0]], source.home / "cut"
        mark.unlink(missing_ok=True)
        cut = f"ip link set eth0 down; touch {mark}"
        statuses.append(source.crash(point, "migrate", "vm", there.uri, "--copy-storage", "--live", instead=cut))
        running = runs_on(hosts)
        source.sh("ip link set eth0 up")
        source.run("migrate", "none", there.uri, status=3)  # It tries that host again at once.
        source.settle()
        assert runs_on(hosts) == [home_of(hosts)]
        # Cut off just after the source has stored that it has gone, it is paused there until the link is back.
        assert running == runs_on(hosts) or (running, runs_on(hosts)) == ([], [there])
        if not mark.exists():
            break
    assert statuses[0] == 5 and statuses[-1] == 0


@pytest.mark.parametrize("mishap", ["kill", "cut"])
def test_programs_work_while_memory_is_copied_and_after_that_is_broken_off(hosts, images, mishap):
    alpha, beta = hosts
    busy_guest(alpha, images)
    plain = alpha.call("virsh", "migrate", "--live", "--copy-storage-all", "vm", beta.uri, status=1)
    assert "shmem" in plain.stderr and beta.names("list", "--all") == []
    alpha.call("virsh", "migrate-setspeed", "vm", 2)
    with moving(alpha, beta, "--live") as (command, pid):
        eventually(lambda: "Memory processed" in alpha.call("virsh", "domjobinfo", "vm").stdout, 180)
        assert_counts_on(alpha)
        assert "<shmem" not in alpha.call("virsh", "dumpxml", "vm").stdout
        alpha.run("guest-exec", "vm", "--", "vnpu", "slice-create", "late", "--card", "a", "--share", 10, status=3)
        for host, refused in itertools.product(hosts, (["suspend", "vm"], ["slice-resize", "a", "--share", 30])):
            assert "is moving" in host.run(*refused, status=5).stderr
        alpha.sh(f"kill -9 {pid}") if mishap == "kill" else beta.plug(False)
        errors = command.communicate()[1]
    if mishap == "cut":  # It is free again, though the other host has not been told.
        assert "stays here" in errors
        assert_at_work(alpha)
        assert alpha.json("suspend", "vm")["changed"] and alpha.json("resume", "vm")["changed"]
        beta.plug(True)
    alpha.settle()
    assert runs_on(hosts) == [home_of(hosts)] == [alpha]
    assert_at_work(alpha)


def test_a_vm_that_dies_amid_its_migration_keeps_its_disks(hosts):
    """As when its host loses power: the other's QEMU hears nothing of that, and waits."""
    alpha, beta = hosts
    small_vm(alpha, start=True, slices=[], memory="256MiB", firmware="efi")
    alpha.call("virsh", "migrate-setspeed", "vm", 1)
    with moving(alpha, beta, "--live") as (_, pid):
        eventually(lambda: "Memory processed" in alpha.call("virsh", "domjobinfo", "vm").stdout, 60)
        (tunnel,) = alpha.call("pgrep", "--parent", pid, "--exact", "ssh").stdout.split()
        alpha.sh(f"kill -STOP {tunnel}; virsh destroy vm; kill -9 {pid}")
    alpha.settle()
    alpha.sh(f"kill -9 {tunnel}")
    assert runs_on(hosts) == [home_of(hosts)] == [alpha]


def test_a_guest_that_is_stopped_for_the_move_starts_there_and_its_clone_works_too(hosts, images):
    alpha, beta = hosts
    busy_guest(alpha, images)
    first_start = alpha.json("dominfo", "vm")["id"]
    assert "Add --live, or --stop" in alpha.run("migrate", "vm", beta.uri, "--copy-storage", status=2).stderr
    with moving(alpha, beta, "--stop") as (command, pid):
        assert any("shutting it down" in line for line in command.stderr)
        alpha.sh(f"sleep 0.5; kill -9 {pid}")
    alpha.settle()
    assert runs_on(hosts) == [home_of(hosts)] == [alpha] and alpha.json("dominfo", "vm")["id"] > first_start
    alpha.run("migrate", "vm", beta.uri, "--stop", "--copy-storage")
    assert runs_on(hosts) == [home_of(hosts)] == [beta]
    eventually(lambda: beta.json("slice-info", "a")["guest_slices"][0]["usage"]["sessions"], 120)
    beta.run("shutdown", "vm")
    eventually(lambda: not runs_on(hosts), 180)
    beta.run("clone", "vm", "copy")
    beta.run("start", "copy")
    eventually(lambda: beta.json("slice-info", "copy-a")["guest_slices"][0]["usage"]["sessions"], 120)


@pytest.mark.parametrize("both", ["shared"], indirect=True)
def test_on_shared_storage_nothing_is_copied_or_removed(hosts):
    alpha, beta = hosts
    small_vm(alpha, start=True, slices=[])
    disks = [row["source"] for row in alpha.json("domblklist", "vm")]
    inodes = alpha.call("stat", "--format=%i", *disks).stdout
    assert (
        "Leave out --copy-storage" in alpha.run("migrate", "vm", beta.uri, "--live", "--copy-storage", status=2).stderr
    )
    for source, destination in (hosts, hosts[::-1]):
        source.run("migrate", "vm", destination.uri, "--live")
        assert (runs_on(hosts), source.names("list", "--all"), source.json("storage-list")) == ([destination], [], [])
    alpha.run("destroy", "vm")
    alpha.run("migrate", "vm", beta.uri)
    beta.run("start", "vm")
    assert beta.call("stat", "--format=%i", *disks).stdout == inodes


@pytest.mark.parametrize("both", ["shared"], indirect=True)
def test_someone_elses_domain_moves_live_with_the_slice_that_it_was_lent(hosts, images):
    alpha, disk = hosts[0], "/var/lib/libvirt/images/theirs.qcow2"
    alpha.call("qemu-img", "convert", "-O", "qcow2", images.image, disk)
    alpha.call("virsh", "define", "/dev/stdin", input=THEIRS.format(images=images, disk=disk))
    alpha.run("slice-create", "a", "--share", 40)
    alpha.run("attach-slice", "theirs", "a")
    alpha.run("start", "theirs")
    eventually(lambda: alpha.run("guest-exec", "theirs", "--", "touch", "/run/then", status=None).returncode == 0, 180)
    for source, destination in (hosts, hosts[::-1]):
        source.run("migrate", "theirs", destination.uri, "--live")
        assert (runs_on(hosts), source.names("list", "--all"), source.names("slice-list")) == ([destination], [], [])
        assert destination.json("slice-info", "a")["owner"] == "vm/theirs"
        eventually(lambda: "1af4:1110" in destination.run("guest-exec", "theirs", "--", "lspci", "-n").stdout)  # noqa: B023
        destination.run("guest-exec", "theirs", "--", "test", "-e", "/run/then")
    alpha.run("destroy", "theirs")
    alpha.run("undefine", "theirs")
    alpha.call("rm", disk)


def test_ansible_and_the_api_drain_a_host(hosts, tmp_path):
    alpha, beta = hosts
    small_vm(alpha)
    ansible, options = Ansible(tmp_path), {"executable": str(VNPU)}
    tasks = [
        task("drain", destinations=[beta.uri], **options),
        *thrice("drain", destinations=[beta.uri], copy_storage=True, **options),
    ]
    play = {"ignore_errors": True, "environment": alpha.environment, "tasks": tasks}
    refused, *outcomes = ansible.play(play, inside=alpha.entrance)
    assert "'vm' stays: beta: It does not share" in refused["msg"]
    assert [outcome["changed"] for outcome in outcomes] == [True, True, False] and home_of(hosts) is beta
    program = f"from vnpu.api import Host; print(Host().drain({alpha.uri!r}, copy_storage=True)[0].destination)"
    assert beta.call(sys.executable, "-c", program).stdout == f"{alpha.uri}\n" and home_of(hosts) is alpha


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
    emulator = {"emulator": alpha.run("private-qemu").stdout.strip()} if transport == "vfio-user" else {}
    busy_guest(alpha, images, ("a", "b"), transport=transport, **emulator)
    for source, destination in [hosts, hosts[::-1]] * 5:
        assert "will wait" not in source.run("migrate", "vm", destination.uri, "--live", "--copy-storage").stderr
        assert runs_on(hosts) == [home_of(hosts)] == [destination]
        assert_at_work(destination, ("a", "b"))
    for command in (["managedsave"], ["start"], ["snapshot-create", "then"], ["snapshot-revert", "then"]):
        alpha.run(command[0], "vm", *command[1:])
    alpha.run("snapshot-delete", "vm", "then")
    assert_at_work(alpha, ("a", "b"))
    card = json.loads(alpha.run("guest-exec", "vm", "--", "vnpu", "card-info", "a", "--json").stdout)
    assert (card["transport"], card["dma"]) == (transport, transport == "vfio-user")
