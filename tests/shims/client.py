"""A program on a stand-in device. It evaluates each line of its input, and prints the value as JSON."""

import ctypes
import json
import os
import sys
import time
from ctypes import byref, c_int64, c_uint64, c_void_p

PLATFORM, FOLDER, LIBRARY = sys.argv[1:]
trials, driver = ctypes.CDLL(f"{FOLDER}/trials.so"), ctypes.CDLL(LIBRARY)
stream, made, NULL = c_void_p(), c_void_p(), c_void_p()
if PLATFORM == "level-zero":
    driver.zeCommandListCreateImmediate(NULL, NULL, NULL, byref(stream))
else:
    driver.make_queue(byref(stream))
if PLATFORM == "cuda":
    driver.cuInit(0)

KERNEL, ALLOCATE, FREE = {
    "cuda": (
        "cuLaunchKernel",
        lambda size: driver.cuMemAlloc_v2(byref(made), size),
        lambda at: driver.cuMemFree_v2(at),
    ),
    "hip": ("hipLaunchKernel", lambda size: driver.hipMalloc(byref(made), size), lambda at: driver.hipFree(at)),
    "ascend": (
        "rtKernelLaunch",
        lambda size: driver.rtsMalloc(byref(made), size, 0, 0, NULL),
        lambda at: driver.rtFree(at),
    ),
    "level-zero": (
        "zeCommandListAppendLaunchKernel",
        lambda size: driver.zeMemAllocDevice(NULL, NULL, size, NULL, NULL, byref(made)),
        lambda at: driver.zeMemFree(NULL, at),
    ),
    "cudla": (
        "cudlaSubmitTask",
        lambda size: driver.cudlaMemRegister(NULL, NULL, size, byref(made), 0),
        lambda at: driver.cudlaMemUnregister(NULL, at),
    ),
    "vpi": (
        "vpiSubmitRescale",
        lambda size: driver.vpiArrayCreate(size.value // 4, 0, NULL, byref(made)),
        lambda at: driver.vpiArrayDestroy(at),
    ),
}[PLATFORM]


def word(name):
    return c_int64.in_dll(driver, name)


def launch(name=KERNEL):
    """False if it failed."""
    trial = trials[f"try_{name}"]
    trial.restype = c_int64
    launch.stream = trial(stream)
    return launch.stream != -1


def is_gated(name):
    """Whether an event followed it, on the stream that it ran on."""
    word("last_marked").value = 0
    launch(name)
    own = {0: "default_queue", 2: "thread_queue"}.get(launch.stream)
    return word("last_marked").value == (ctypes.addressof(word(own)) if own else launch.stream)


def work(seconds, length=0.001, batch=50, name=KERNEL):
    """The part of the device's time that it got."""
    word("command_length").value, before, began = round(length * 1e9), word("commands_run").value, time.monotonic()
    while time.monotonic() < began + seconds:
        assert all(launch(name) for _ in range(batch))
        driver.finish(c_void_p(launch.stream))
    return (word("commands_run").value - before) * length / (time.monotonic() - began)


def allocate(mebibytes):
    """Its status. `made` is then its address."""
    return ALLOCATE(c_uint64(mebibytes << 20))


def free(address=None):
    FREE(c_void_p(address or made.value))


def fill(mebibytes):
    return sum(mebibytes for _ in iter(lambda: bool(allocate(mebibytes)), True))


def in_child(call):
    """The exit status of a child of fork, which is what it returns."""
    if (pid := os.fork()) == 0:
        os._exit(call())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


for line in sys.stdin:
    *statements, expression = line.split(";")
    exec(";".join(statements))
    print(json.dumps(eval(expression), default=int), flush=True)
