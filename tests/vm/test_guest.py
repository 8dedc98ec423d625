"""One guest behind an IOMMU, shared by every test here: the `vm` and `vm-container` modes, on either transport."""

import hashlib
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from lxml import etree

from tests.support import workloads
from tests.support.hot_plug import holdings, plug_and_unplug
from tests.support.machine import CARD_CPU, card_spec, eventually, kill, processes_naming
from tests.support.monitoring import parsed
from tests.support.workloads import TRANSPORT, classified, container, output_of
from vnpu.host import daemons, machine
from vnpu.runtimes import domains
from vnpu.wire.window import WINDOW_SIZE

VM = f"vnpu-test-guest-{os.getpid()}"


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@pytest.fixture(scope="module")
def host(shared_host, images, own_image_without_usr):
    workloads.write_job(shared_host.folder / "job")
    (shared_host.folder / "data").mkdir()
    (shared_host.folder / "data/note").write_text("from the host")
    own = container(images, "own", "", {"from": "c"}, image=own_image_without_usr, command=None)
    own["env"] = {"GREETING": "hello"}
    own["volumes"].append(f"{images.container_root}/usr:/usr:ro")
    steady = container(images, "steady", "steady.py", {"from": "b", "share": 50})
    steady["volumes"].append("./data:/data")
    sizes = {"a": (40, "512MiB"), "b": (20, "128MiB"), "c": (20, "128MiB")}
    slices = [
        {"name": name, "card": "npu0", "share": share, "memory": memory} for name, (share, memory) in sizes.items()
    ]
    guest = workloads.vm(images, VM, max_vcpus=2, slices=slices, files=["./job:/job"], containers=[own, steady])
    neighbour = {"name": "neighbour", "card": "npu0", "share": 20}
    image_before = digest(images.image), images.image.stat().st_uid
    shared_host.run("apply", shared_host.spec({"cards": [card_spec()], "slices": [neighbour], "vms": [guest]}))
    yield shared_host
    shared_host.run("delete", shared_host.folder / "spec.yaml")
    assert VM not in [row["name"] for row in shared_host.json("list", "--all")]
    assert (digest(images.image), images.image.stat().st_uid) == image_before


def inside(host, *command, status=0):
    return host.run("guest-exec", VM, "--", *command, status=status)


def steady_lines(host):
    return host.run("container-logs", "steady").stdout.splitlines()


def test_vm_mode_is_woken_by_the_interrupt(host):
    classified(inside(host, "env", "VNPU_SLICE=a", "python3", "/job/classify.py").stdout)
    cards = json.loads(inside(host, "vnpu", "card-list", "--json").stdout)
    assert [(card["name"], card["memory"] >> 20, card["wakeup"]) for card in cards] == [
        ("a", 512, "interrupt"),
        ("b", 128, "interrupt"),
        ("c", 128, "interrupt"),
    ]
    (line,) = (row for row in inside(host, "cat", "/proc/interrupts").stdout.splitlines() if cards[0]["address"] in row)
    assert ("vfio-msix[" if TRANSPORT == "ivshmem" else "vfio-msi[") in line
    assert int(line.split()[1]) >= cards[0]["interrupts"] > 2


def test_the_device_has_its_transports_identity_and_dma_is_set_up_once_for_a_client(host):
    def card():
        return json.loads(inside(host, "vnpu", "card-info", "a", "--json").stdout)

    before, has_dma = card(), TRANSPORT == "vfio-user"
    listed = inside(host, "lspci", "-nnv", "-s", before["address"]).stdout
    expected = ("Processing accelerators [1200]", "[1af4:10f0]", "Express Endpoint") if has_dma else ("[1af4:1110]",)
    assert all(text in listed for text in expected), listed
    assert inside(host, "env", "VNPU_SLICE=a", "python3", "/job/strain.py", "20").stdout == workloads.STRAIN_OUTPUT
    after = card()
    assert (after["transport"], after["protocol"], after["dma"]) == (TRANSPORT, 2, has_dma)
    assert after["dma_maps"] - before["dma_maps"] == 3 * has_dma  # It opens three sessions, and makes more calls.
    assert set(holdings(host.usage("a")["worker_pid"])[1]) <= {"/memfd:vnpu-queue", "/memfd:vnpu-meter"}
    eventually(lambda: holdings(daemons.pid_of(host.layout.port_folder("a")))[1] == ["/memfd:vnpu-window"])


def test_vm_container_mode_with_a_users_image_carried_in(host):
    report = classified(output_of(host, "own"))
    assert (report["sockets"], report["env"]["GREETING"]) == (["/run/vnpu/devices/own/slice.sock"], "hello")
    script = "podman exec vnpu-steady sh -c 'cat /data/note; echo changed > /data/note'"
    assert inside(host, "sh", "-c", script).stdout == (host.folder / "data/note").read_text() == "from the host"


def test_the_host_sees_the_whole_tree(host):
    rows = {row["name"]: (row["vm"], row["state"]) for row in host.json("container-list")}
    assert rows["steady"] == (VM, "running")
    (branch,) = (child for child in host.json("tree")[0]["children"] if child["name"] == "b")
    path = []
    while branch["children"]:
        (branch,) = branch["children"]
        path.append((branch["kind"], branch["name"]))
    assert path == [("vm", VM), ("slice", "steady"), ("container", "steady")]


def test_a_guest_and_its_container_learn_of_their_own_slices_and_of_no_other(host):
    ask = "import json, sys, vnpu.runtime as r; print(json.dumps(r.slice_info(*sys.argv[1:])))"
    eventually(lambda: steady_lines(host), 120)
    said = inside(host, "sh", "-c", 'python3 -c "$0" a && podman exec vnpu-steady python3 -c "$0"', ask).stdout
    whole, cut = map(json.loads, said.splitlines())
    assert (whole["name"], whole["state"], whole["specification"]["memory"] >> 20) == ("a", "available", 512)
    assert (cut["name"], cut["state"], cut["usage"]["sessions"]) == ("steady", "in-use", 1)
    assert [one["specification"]["share_of_card"] for one in (whole, cut)] == [40, 10]
    assert cut["topology"].items() >= {"card": "npu0", "vnpu": "b", "transport": TRANSPORT}.items()
    assert "neighbour" not in said and '"own"' not in said


@pytest.mark.any_transport
def test_promised_and_delivered_are_seen_from_the_host_and_inside_the_guest(host):
    eventually(lambda: steady_lines(host), 120)
    said = inside(host, "vnpu", "metrics").stdout
    within, outside = parsed(said), parsed(host.run("metrics").stdout)
    assert (
        within["vnpu_slice_promised_share_ratio", "steady"],
        outside["vnpu_slice_promised_share_ratio", "b@steady"],
    ) == (0.5, 0.1)
    for name in ("vnpu_slice_calls_total", "vnpu_slice_busy_seconds_total"):
        assert 0 < within[name, "steady"] <= outside[name, "b@steady"] <= outside[name, "b"]
    assert outside["vnpu_slice_info", "npu0", f"vm/{VM}", "b", "b@steady"] == 1 and "neighbour" not in said


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_guest_runs_a_task_and_measures_a_slice_which_the_host_profiles(host):
    inside(
        host,
        *("vnpu", "task-submit", "--name", "job", "--card", "a", "--share", "50"),
        "--",
        "python3",
        "/job/classify.py",
    )
    inside(host, "vnpu", "task-wait", "job")
    classified(inside(host, "vnpu", "task-logs", "job").stdout)
    script = (
        "vnpu slice-create x --card a --share 50 >&2 && vnpu slice-info x --measure --json && vnpu slice-delete x >&2"
    )
    assert json.loads(inside(host, "sh", "-c", script).stdout)["measured"]["flops"] > 0
    eventually(lambda: steady_lines(host), 120)
    summary = host.json("profile", "b@steady", "--seconds", 10, "-o", host.folder / "trace.json")
    assert summary["calls"] > 0 and [one["type"] for one in summary["operators"]] == ["Neg"]


@pytest.mark.any_transport
def test_the_host_asks_about_the_vm_and_its_guest(host):
    report = host.json("guest-info", VM)
    assert (report["health"], report["problems"]) == ("ok", [])
    assert [card["name"] for card in report["cards"]] == ["a", "b", "c"]
    assert {one["name"]: (one["card"], one["share"]) for one in report["slices"]}["steady"] == ("b", 50)
    assert {one["name"]: one["state"] for one in report["containers"]} == {"own": "exited", "steady": "running"}
    info = host.json("dominfo", VM)
    assert (info["state"], info["memory"] >> 20, info["slices"]) == ("running", 1536, ["a", "b", "c"])
    inside(host, "sh", "-c", r"printf 'first\n\033[31mlast\n' > /dev/ttyS0")
    log = eventually(lambda: "last" in (text := host.run("console-log", VM).stdout) and text)
    assert "first\n" in log and "\x1b" not in log
    (line,) = host.run("console-log", VM, "--tail", 1).stdout.splitlines()
    assert line.endswith("last")


@pytest.fixture
def impostor(host):
    """Puts a script in front of the guest's own vnpu command."""
    path = "/usr/local/sbin/vnpu"
    yield lambda script: inside(host, "sh", "-c", f'printf "#!/bin/sh\\n%s" "$0" > {path}; chmod +x {path}', script)
    inside(host, "rm", path)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("head -c 1500000 /dev/zero", "over 1MiB"),
        ("""echo '[{"name": "a", "memory": "plenty"}]'""", "'memory' that cannot be right"),
    ],
)
@pytest.mark.any_transport
def test_a_lying_guest_gets_a_short_error(host, impostor, script, said):
    impostor(script)
    error = host.run("guest-info", VM, status=1).stderr
    assert said in error and len(error) < 200


@pytest.mark.any_transport
def test_a_slow_guest_costs_a_time_out_and_holds_up_no_other_command(host, impostor):
    impostor("touch /tmp/asked; sleep 100")
    with subprocess.Popen([*host.command, "guest-info", VM, "--timeout", "100"], stderr=subprocess.PIPE) as waiting:
        try:
            eventually(lambda: inside(host, "test", "-e", "/tmp/asked", status=None).returncode == 0)
            host.run("slice-resize", "a", "--share", "39")
            host.run("slice-resize", "a", "--share", "40")
            assert "answering in 1 s" in host.run("guest-info", VM, "--timeout", 1, status=5).stderr
            drawn = host.run("tree", "--timeout", 1)
            assert "slice steady" in drawn.stdout and "Cannot list the containers" in drawn.stderr
            assert waiting.poll() is None
        finally:
            waiting.terminate()


@pytest.mark.any_transport
def test_a_dead_agent_costs_a_clear_error(host):
    inside(host, "sh", "-c", "(sleep 1; kill -STOP $PPID; sleep 10; kill -CONT $PPID) > /dev/null 2>&1 &")
    time.sleep(2)
    error = host.run("guest-info", VM, "--timeout", 2, status=5).stderr
    assert f"The guest agent of '{VM}' failed" in error
    assert host.json("dominfo", VM)["state"] == "running"
    eventually(lambda: inside(host, "true", status=None).returncode == 0, 60)


def test_applying_again_changes_nothing(host):
    assert not host.json("apply", host.folder / "spec.yaml")["changed"]


def test_qemu_keeps_off_the_cards_cpu_and_has_no_network(host):
    domain = etree.fromstring(host.run("dumpxml", VM).stdout)
    assert domain.find("devices/interface") is None
    (qemu,) = processes_naming(f"guest={VM},")
    assert not any(CARD_CPU in os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{qemu}/task"))


def test_a_tensor_larger_than_the_window_and_clear_errors(host):
    assert inside(host, "vnpu", "exec", "a", "--", "python3", "/job/strain.py", "130").stdout == workloads.STRAIN_OUTPUT


def test_a_guest_cuts_its_own_slice_and_the_host_enforces_it(host):
    inside(host, "vnpu", "slice-create", "half", "--card", "a", "--share", "50", "--memory", "64M")
    refusal = inside(host, "vnpu", "slice-create", "more", "--card", "a", "--share", "60", status=4).stderr
    assert "50% and 448MiB free" in refusal
    inside(host, "sh", "-c", "vnpu exec half -- python3 /job/spin.py > /tmp/spin.log 2>&1 &")

    def used():
        return host.json("slice-info", "a")["guest_slices"][0]["usage"]["busy_seconds"], time.monotonic()

    eventually(lambda: used()[0] > 0.3, 120)
    first = used()
    time.sleep(4)
    second = used()
    assert 0.2 / 3 < (second[0] - first[0]) / (second[1] - first[1]) < 0.2 * 1.25
    inside(host, "vnpu", "slice-delete", "half")
    assert host.json("slice-info", "a")["guest_slices"] == []
    eventually(lambda: "ended during this call" in inside(host, "cat", "/tmp/spin.log").stdout)


def test_slices_are_resized_from_the_host_and_within_the_guest_without_losing_a_call(host):
    def in_guest(*arguments):
        return json.loads(inside(host, "vnpu", *arguments, "--json").stdout)

    failures = sum(line.startswith("failed") for line in steady_lines(host))
    host.run("slice-resize", "b", "--share", "10", "--memory", "256M")
    in_guest("slice-resize", "steady", "--share", "80", "--memory", "200M", "--priority", "high")
    assert "would never run" in inside(host, "vnpu", "slice-resize", "steady", "--share", "0", status=2).stderr
    in_guest("card-set", "b", "--policy", "weighted")
    (lease,) = host.json("slice-info", "b")["guest_slices"]
    assert (lease["share"], lease["memory"] >> 20, lease["priority"]) == (80, 200, "high")
    assert "guest has cut 200MiB" in host.run("slice-resize", "b", "--memory", "128M", status=4).stderr
    assert "no high priority" in inside(host, "vnpu", "card-set", "b", "--policy", "hybrid", status=2).stderr
    in_guest("slice-resize", "steady", "--share", "50", "--memory", "64M", "--priority", "normal")
    host.run("slice-resize", "b", "--share", "20", "--memory", "128M")
    assert sum(line.startswith("failed") for line in steady_lines(host)) == failures
    assert not host.json("apply", host.folder / "spec.yaml")["changed"]
    classified(inside(host, "vnpu", "exec", "a", "--", "python3", "/job/unmodified.py").stdout)


@pytest.mark.parametrize("role", ["worker_pid", "scheduler_pid", "supervisor_pid", "agent_pid"])
def test_a_container_in_the_guest_carries_on_after_kill_9(host, role):
    failures = sum(line.startswith("failed") for line in steady_lines(host))
    if role == "agent_pid":
        agent = json.loads(inside(host, "vnpu", "card-info", "b", "--json").stdout)[role]
        inside(host, "sh", "-c", f"kill -9 {agent}; vnpu agent-start")
    else:
        worker = host.json("slice-info", "b")["guest_slices"][0]["usage"]
        kill((worker | host.json("card-info", "npu0"))[role])
    count = len(steady_lines(host))
    eventually(lambda: any(line.startswith("ok") for line in steady_lines(host)[count + 1 :]), 120)
    lines = steady_lines(host)
    assert [int(line.split()[1]) for line in lines] == list(range(len(lines)))
    if role == "agent_pid":
        assert json.loads(inside(host, "vnpu", "card-info", "b", "--json").stdout)["policy"] == "weighted"
    assert sum(line.startswith("failed") for line in lines) - failures <= (role != "scheduler_pid")


def test_a_slice_is_plugged_in_and_out_while_the_guest_runs(host):
    plug_and_unplug(host, VM, "neighbour", rounds=2)
    cards = json.loads(inside(host, "vnpu", "card-list", "--json").stdout)
    assert [card["name"] for card in cards] == ["a", "b", "c"]
    assert not host.json("apply", host.folder / "spec.yaml")["changed"]


@pytest.mark.skipif(TRANSPORT == "ivshmem", reason="QEMU tells an ivshmem server nothing of a reset")
def test_a_reboot_finds_a_clean_device(host):
    port = daemons.pid_of(host.layout.port_folder("b"))
    window = next(link for link in Path(f"/proc/{port}/fd").iterdir() if "vnpu-window" in os.readlink(link))
    assert host.json("slice-info", "b")["guest_slices"]
    domain = domains.connection(machine.default_uri()).lookupByName(VM)
    inside(host, "sync")
    domain.suspend()
    domain.reset()
    eventually(lambda: host.json("slice-info", "b")["guest_slices"] == [])
    assert window.read_bytes()[128:].count(0) == WINDOW_SIZE - 128
    domain.resume()
    classify = ("env", "VNPU_SLICE=a", "python3", "/job/classify.py")
    classified(eventually(lambda: inside(host, *classify, status=None).stdout, 300))


@pytest.mark.long
def test_reboot_brings_the_containers_back(host):
    boot_id = ("cat", "/proc/sys/kernel/random/boot_id")
    before = inside(host, *boot_id).stdout
    host.run("reboot", VM)
    assert inside(host, *boot_id).stdout != before
    eventually(lambda: host.json("slice-info", "b")["state"] == "in-use", 120)


def test_vcpus_balloon_and_quota_change_while_the_guest_runs(host):
    def memory():
        return int(inside(host, "grep", "MemTotal", "/proc/meminfo").stdout.split()[1]) >> 10

    host.run("setvcpus", VM, 2)
    online = "echo 1 > /sys/devices/system/cpu/cpu1/online; nproc --all; cat /sys/devices/system/cpu/online"
    eventually(lambda: inside(host, "sh", "-c", online).stdout.endswith("0-1\n"), 60)
    test_qemu_keeps_off_the_cards_cpu_and_has_no_network(host)
    before = memory()
    host.run("setmem", VM, "1280MiB")
    eventually(lambda: memory() == before - 256, 60)
    host.run("setcpushare", VM, 80)
    assert "<quota>80000</quota>" in host.run("dumpxml", VM).stdout
    assert "apply at its next start" in host.run("apply", host.folder / "spec.yaml").stderr or machine.has_kvm()
    eventually(lambda: memory() == before, 60)
    assert "<quota>80000</quota>" not in host.run("dumpxml", VM).stdout


def test_shutdown_then_start_brings_the_containers_back(host):
    assert "nothing to start" in host.run("start", VM, status=1).stderr
    host.run("shutdown", VM)
    eventually(lambda: VM not in host.names("list"), 120)
    assert eventually(lambda: host.json("slice-info", "b")["guest_slices"] == [])
    host.run("start", VM)
    eventually(lambda: host.json("slice-info", "b")["state"] == "in-use", 120)
    host.run("container-stop", "--time=0", "steady")
    assert {row["name"]: row["state"] for row in host.json("container-list")}["steady"] == "exited"
    host.run("destroy", VM)
    assert "vnpu start" in inside(host, "true", status=1).stderr


def test_undefine_frees_the_slices_and_keeps_the_disk_until_told(host):
    disk = host.layout.vm_folder(VM) / "disk.qcow2"
    host.run("undefine", VM)
    assert VM not in [row["name"] for row in host.json("list", "--all")]
    assert host.names("slice-list") == ["neighbour"] and disk.exists()
    host.run("undefine", VM, "--remove-all-storage")
    assert not disk.parent.exists()
    host.run("undefine", VM, "--remove-all-storage", status=3)
