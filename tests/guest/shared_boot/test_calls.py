"""Programs and containers in the guest run models on its vNPUs."""

import time

import pytest
from lxml import etree

from tests.support import models, workloads
from tests.support.hot_plug import holdings
from tests.support.machine import eventually
from tests.support.workloads import TRANSPORT, classified, output_of
from vnpu.linux import daemons

pytestmark = pytest.mark.guest


def test_vm_mode_is_woken_by_the_interrupt(guest):
    before = guest.json("card-info", "a")["interrupts"]
    guest.classify("a")
    cards = guest.json("card-list")
    assert [(card["name"], card["memory"] >> 20, card["wakeup"]) for card in cards] == [
        ("a", 512, "interrupt"),
        ("b", 128, "interrupt"),
        ("c", 128, "interrupt"),
    ]
    (line,) = (row for row in guest.run("cat", "/proc/interrupts").stdout.splitlines() if cards[0]["address"] in row)
    assert ("vfio-msix[" if TRANSPORT == "ivshmem" else "vfio-msi[") in line
    assert int(line.split()[1]) >= cards[0]["interrupts"] > before + 2


def test_the_device_has_its_transports_identity_and_dma_is_set_up_once_for_a_client(host, guest):
    before, has_dma = guest.json("card-info", "a"), TRANSPORT == "vfio-user"
    listed = guest.run("lspci", "-nnv", "-s", before["address"]).stdout
    expected = ("Processing accelerators [1200]", "[1af4:10f0]", "Express Endpoint") if has_dma else ("[1af4:1110]",)
    assert all(text in listed for text in expected), listed
    assert guest.run("env", "VNPU_SLICE=a", "python3", "/job/strain.py", "20").stdout == workloads.STRAIN_OUTPUT
    after = guest.json("card-info", "a")
    assert (after["transport"], after["protocol"], after["dma"]) == (TRANSPORT, 2, has_dma)
    assert after["dma_maps"] - before["dma_maps"] == 3 * has_dma  # It opens three sessions, and makes more calls.
    assert set(holdings(host.usage("a")["worker_pid"])[1]) <= {"/memfd:vnpu-queue", "/memfd:vnpu-meter"}
    eventually(lambda: holdings(daemons.pid_of(host.layout.port_folder("a")))[1] == ["/memfd:vnpu-window"])


def test_vm_container_mode_with_a_users_image_carried_in(host, guest):
    report = classified(output_of(host, "own"))
    assert (report["sockets"], report["env"]["GREETING"]) == (["/run/vnpu/devices/own/slice.sock"], "hello")
    seen = guest.sh("podman exec vnpu-steady sh -c 'cat /data/note; echo changed > /data/note'")
    assert seen == (host.folder / "data/note").read_text() == "from the host"


def test_a_tensor_larger_than_the_window_and_clear_errors(guest):
    assert guest.run("vnpu", "exec", "a", "--", "python3", "/job/strain.py", "130").stdout == workloads.STRAIN_OUTPUT


BOUND_AND_CANCELLED = """
import sys, threading, numpy as np, onnxruntime as ort
step, endless = (ort.InferenceSession(bytes.fromhex(model)) for model in sys.argv[1:])
cache = ort.OrtValue.ortvalue_from_numpy(np.zeros(1 << 20, "f"))
for number in range(20):
    binding = step.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_cpu_input("new", np.float32([number]))
    binding.bind_output("now")
    step.run_with_iobinding(binding)
    (cache,) = binding.get_outputs()
options = ort.RunOptions()
threading.Timer(1, setattr, (options, "terminate", True)).start()
try:
    endless.run(None, {"rounds": np.array(1 << 40)}, options)
except ort.capi.onnxruntime_pybind11_state.Fail:
    print(*np.unique(cache.numpy()))
"""


def test_a_bound_cache_stays_on_the_card_and_a_call_is_cancelled(host, guest):
    step = models.parsed("g (float[n] past, float[1] new) => (float[n] now) { now = Add(past, new) }")
    program, before = ("python3", "-c", BOUND_AND_CANCELLED, step.hex(), models.spinner().hex()), host.bytes_moved("a")
    assert guest.run("vnpu", "exec", "a", "--", *program).stdout == "190.0\n"
    assert host.bytes_moved("a") - before < 9 << 20  # Once each way.


def test_a_guest_cuts_its_own_slice_and_the_host_enforces_it(guest):
    def used():
        return guest.leases("a")[0]["usage"]["busy_seconds"], time.monotonic()

    guest.run("vnpu", "slice-create", "half", "--card", "a", "--share", "50", "--memory", "64M")
    try:
        refusal = guest.run("vnpu", "slice-create", "more", "--card", "a", "--share", "60", status=4).stderr
        assert "50% and 448MiB free" in refusal
        guest.sh("vnpu exec half -- python3 /job/spin.py > /tmp/spin.log 2>&1 &")
        eventually(lambda: used()[0] > 0.3, 120)
        first = used()
        time.sleep(4)
        second = used()
        assert 0.2 / 3 < (second[0] - first[0]) / (second[1] - first[1]) < 0.2 * 1.25
    finally:
        guest.run("vnpu", "slice-delete", "half")
    assert guest.leases("a") == []
    eventually(lambda: "ended during this call" in guest.run("cat", "/tmp/spin.log").stdout)


def test_qemu_keeps_off_the_cards_cpu_and_has_no_network(host, guest):
    assert etree.fromstring(host.run("dumpxml", guest.name).stdout).find("devices/interface") is None
    guest.assert_keeps_off_the_cards_cpu()
