"""Unmodified programs on a real OpenCL driver, PoCL."""

import contextlib
import json
import re
import subprocess
import sys

import pytest

from tests.support.machine import CHECKOUT, eventually
from tests.support.stand_ins import compile_c
from vnpu.guest import guest_package

PYTHON = "/usr/bin/python3"  # It has Debian's pyopencl.
LOAD = (PYTHON, CHECKOUT / "vnpu/tools/bench/device_load.py", "opencl", "0")
START = (
    "import pyopencl as cl, numpy as np; context = cl.create_some_context(False); queue = cl.CommandQueue(context)\n"
)


@pytest.fixture(scope="module")
def card(shared_host):
    slices = [
        {"name": name, "card": "gpu", "share": share, "memory": "256MiB"} for name, share in (("a", 30), ("b", 70))
    ]
    spec = shared_host.spec({"cards": [{"name": "gpu", "platform": "opencl:0", "memory": "1GiB"}], "slices": slices})
    shared_host.run("apply", spec)
    assert not shared_host.json("apply", spec)["changed"]
    return shared_host


def python(card, program, *prefix):
    return card.run("exec", "a", "--", *prefix, PYTHON, "-c", START + program, timeout=60).stdout.split()


def test_a_program_is_held_to_its_share_and_its_memory(card):
    orders = [{"seconds": 0.1, "size": 500, "batch": 1}, {"seconds": 4, "size": 500, "batch": 10}, {"fill": 50 << 20}]
    before = card.usage("a")["busy_seconds"]
    printed = card.run("exec", "a", "--", *LOAD, input="\n".join(map(json.dumps, orders))).stdout
    assert json.loads(printed.splitlines()[-1]) == {"held": 250 << 20}
    assert 0.6 < card.usage("a")["busy_seconds"] - before < 2.4
    eventually(lambda: card.usage("a")["memory_used"] == 0)


def test_results_and_queries_are_right_whatever_a_launch_script_sets(card):
    program = """
import pyopencl.array
print(int(cl.array.sum(cl.array.arange(queue, 1000, dtype=np.int32)).get()), context.devices[0].global_mem_size >> 20)
"""
    assert python(card, program, "env", "OPENCL_LAYERS=", "PYTHONPATH=/", "LD_LIBRARY_PATH=/") == ["499500", "256"]


def test_commands_that_await_a_user_event_do_not_fill_the_bound(card):
    program = """
buffer, user = cl.Buffer(context, 0, 4), cl.UserEvent(context)
cl.enqueue_marker(queue, [user])
for n in range(3000):
    cl.enqueue_fill_buffer(queue, buffer, np.int32(n), 0, 4)
user.set_status(0)
print(cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, 1, np.int32)[0][0])
"""
    assert python(card, program) == ["2999"]


def test_images_and_shared_memory_count_until_they_are_released(card):
    program = """
def fits(make):
    try:
        return make()
    except cl.Error:
        return None

format = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
image = cl.Image(context, cl.mem_flags.READ_WRITE, format, (4096, 2048))
shared = cl.SVMAllocation(context, 128 << 20, 64, cl.svm_mem_flags.READ_WRITE)
for held in (image, shared):
    print(bool(fits(lambda: cl.Buffer(context, 0, 1))))
    held.release()
print(bool(fits(lambda: cl.Buffer(context, 0, 256 << 20))))
"""
    assert python(card, program) == ["False", "True", "True"]


def test_a_task_gets_a_slice_of_the_device(host):
    host.run("card-create", "gpu", "--platform", "opencl:0", "--memory", "1GiB")
    program = (
        START + "import vnpu.runtime as r; print(context.devices[0].global_mem_size >> 20, r.slice_info()['name'])"
    )
    host.run("task-submit", "--name", "job", "--share", 25, "--", PYTHON, "-c", program)
    host.run("task-wait", "job")
    assert host.run("task-logs", "job").stdout.split() == ["256", "task-1-0"]


def test_the_guest_package_alone_can_share_a_device(host):
    """As in a VM that holds a real card, which has neither libvirt's bindings nor ONNX Runtime."""
    guest_package.write(host.folder / "package")
    (python := host.folder / "python").write_text(f'#!/bin/sh\nexec {PYTHON} -S "$@"\n')
    python.chmod(0o755)
    start = f"import sys; sys.executable = '{python}'; sys.path.insert(0, '{host.folder}/package/lib')"
    start += "; from vnpu.cli.main import main; main()"
    host.command[:3] = [python, "-I", "-c", start]
    host.run("card-create", "gpu", "--platform", "opencl:0", "--memory", "1GiB")
    host.run("slice-create", "a", "--share", 25)
    program = START + "print(context.devices[0].global_mem_size >> 20)"
    assert host.run("exec", "a", "--", PYTHON, "-c", program).stdout == "256\n"


def test_onnx_runtime_is_the_programs_own(card):
    program = "import onnxruntime; print(onnxruntime.__file__)"
    assert card.run("exec", "a", "--", sys.executable, "-c", program).stdout.startswith(sys.prefix)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("--platform", "opencl"), 2, "Write NAME:N"),
        (("--platform", "opencl:99"), 3, "There is no opencl:99"),
        (("--platform", "vpi:0"), 5, "is not installed"),
        (("--platform", "opencl:0", "--cpus", "0"), 2, "has no CPUs"),
        (("--memory", "1G"), 2, "needs --cpus"),
    ],
)
def test_a_card_that_cannot_be_made_is_explained(host, arguments, status, cause):
    assert cause in host.run("card-create", "gpu", *arguments, status=status).stderr


@pytest.mark.shims
def test_hashcat_finds_a_password_and_clpeak_runs(card):
    card.run("slice-resize", "b", "--memory", "768M")
    with contextlib.ExitStack() as undo:
        undo.callback(card.run, "slice-resize", "b", "--memory", "256M")
        md5_of_vnpu = subprocess.check_output("printf vnpu | md5sum", shell=True, text=True).split()[0]
        options = (
            "--quiet",
            "--force",
            "--potfile-disable",
            "--bitmap-max=16",
            "-O",
            "-m0",
            "-a3",
            md5_of_vnpu,
            "?l?l?l?l",
        )
        assert f"{md5_of_vnpu}:vnpu" in card.run("exec", "b", "--", "hashcat", *options).stdout
    assert re.search(r"latency : [0-9.]+ us", card.run("exec", "b", "--", "clpeak", "--kernel-latency").stdout)


def test_a_program_that_opens_a_loader_without_layers_is_refused(card, tmp_path):
    loader = tmp_path / "libOpenCL.so.1"
    compile_c(loader, "int clGetDeviceIDs() { return 0; }", "-shared", "-fPIC", f"-Wl,-soname,{loader.name}")
    program = f"import ctypes; print(ctypes.CDLL('{loader}').clGetDeviceIDs(None, 1, 0, None, None))"
    done = card.run("exec", "a", "--", sys.executable, "-c", program)
    assert done.stdout == "-1\n" and "has no layers" in done.stderr
