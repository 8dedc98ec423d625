"""Programs that tests run in containers and guests, and the means to check what they print."""

import contextlib
import json
import os
import subprocess

import numpy as np

from tests.support import models
from vnpu.containers import podman
from vnpu.linux.machine import find_layout
from vnpu.tools import private_qemu, sample_model

TRANSPORT = os.environ.get("VNPU_TEST_TRANSPORT", "ivshmem")
PROGRAMS = {
    # Classifies once, and says what it can see.
    "classify.py": """
import json, os, numpy as np
from vnpu.runtime import InferenceSession
(scores,) = InferenceSession("/job/classifier.onnx").run(None, {"image": np.load("/job/image.npy")})
sockets = [os.path.join(at, "slice.sock") for at, _, files in os.walk("/run") if "slice.sock" in files]
print(json.dumps({"scores": scores.tolist(), "sockets": sockets, "env": dict(os.environ)}))
""",
    # Knows nothing of vnpu.
    "unmodified.py": """
import json, numpy as np, onnxruntime
(scores,) = onnxruntime.InferenceSession("/job/classifier.onnx").run(None, {"image": np.load("/job/image.npy")})
print(json.dumps({"scores": scores.tolist()}))
""",
    # Calls for ever, and prints how each call went.
    "steady.py": """
import itertools, time, numpy as np
from vnpu.runtime import InferenceSession, VnpuError
session = InferenceSession("/job/negate.onnx")
for n in itertools.count():
    try:
        assert session.run(None, {"x": np.float32([n])})[0] == -n
        print("ok", n, flush=True)
    except VnpuError as error:
        print("failed", n, repr(error), flush=True)
    time.sleep(0.5)
""",
    # Never rests. It counts in a tensor that stays on the slice, and checks each result. An error ends it.
    "tally.py": """
import itertools, numpy as np
from vnpu.runtime import InferenceSession
session, first = InferenceSession("/job/add.onnx"), np.arange(1 << 14, dtype="f")
kept = session.upload(first)
for n in itertools.count():
    (kept,) = session.run(None, {"x": kept, "step": np.float32([1])}, keep=["y"])
    assert np.array_equal(session.run(None, {"x": kept, "step": np.float32([-1])})[0], first + n)
    if n % 20 == 0:
        print("ok", n // 20, flush=True)
""",
    # Moves so many MiB each way, then makes each kind of mistake.
    "strain.py": """
import sys, numpy as np
from vnpu.runtime import *
session = InferenceSession("/job/negate.onnx")
x = np.arange(int(sys.argv[1]) << 18, dtype=np.int32).view(np.float32)
assert np.array_equal(session.run(None, {"x": x})[0].view(np.uint32) ^ np.uint32(1 << 31), x.view(np.uint32))
for mistake in (
    lambda: InferenceSession(b"corrupt"),
    lambda: session.run(None, {"x": np.ones(2, np.int8)}),
    lambda: InferenceSession("/job/filler.onnx").run(None, {"count": [1 << 29]}),
):
    try:
        mistake()
    except VnpuError as error:
        print(type(error).__name__)
print(session.run(None, {"x": [2]})[0][0])
""",
    # Prints how long each of 20 small calls took.
    "small_calls.py": """
import json, time, numpy as np
from vnpu.runtime import InferenceSession
session, seconds = InferenceSession("/job/negate.onnx"), []
for n in range(20):
    started = time.monotonic()
    assert session.run(None, {"x": np.float32([n])})[0] == -n
    seconds.append(time.monotonic() - started)
print(json.dumps(seconds))
""",
    "spin.py": """
import numpy as np
from vnpu.runtime import InferenceSession
InferenceSession("/job/spinner.onnx").run(None, {"rounds": np.array(1 << 40)})
""",
}
STRAIN_OUTPUT = "BadInput\nBadInput\nDoesNotFit\n-2.0\n"


def write_job(folder):
    folder.mkdir()
    for name, text in PROGRAMS.items():
        (folder / name).write_text(text)
    built = {"classifier": sample_model.model(), "negate": models.NEGATE, "add": models.ADD}
    for name, model in (built | {"filler": models.filler(), "spinner": models.spinner()}).items():
        (folder / f"{name}.onnx").write_bytes(model)
    np.save(folder / "image.npy", sample_model.images(7))
    return folder


def classified(printed):
    """What classify.py printed, once its scores are found equal to ONNX Runtime's own."""
    report = json.loads(printed)
    np.testing.assert_array_equal(np.float32(report["scores"]), sample_model.run_directly(sample_model.images(7)))
    return report


def run_podman(*arguments, check=True):
    command = ["podman", *podman.global_options(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def imported(images, folder, *tar_options, changes=None):
    """A user's image in podman's store, with a command, a user and a PYTHONPATH of its own."""
    name, tarball = f"localhost/vnpu-test-{os.getpid()}-{folder.name}", folder / "root.tar"
    subprocess.run(["tar", "-cf", tarball, *tar_options, "--directory", images.container_root, "."], check=True)
    changes = changes or [
        'CMD ["python3", "/job/classify.py"]',
        "ENV PYTHONPATH=/own/lib",
        "ENV PATH=/usr/bin",
        "USER 1234",
    ]
    run_podman("import", *(f"--change={change}" for change in changes), tarball, name)
    tarball.unlink()
    try:
        yield name
    finally:
        run_podman("rmi", name)


def container(images, name, program, wanted, **more):
    return {
        "name": name,
        "image": str(images.container_root),
        "command": ["python3", f"/job/{program}"],
        "volumes": ["./job:/job:ro"],
        "slice": wanted,
    } | more


def vm(images, name, transport=TRANSPORT, **more):
    if transport == "vfio-user":
        more = {"emulator": str(private_qemu.ensure(find_layout().cache, print))} | more
    boot = {key: str(getattr(images, key)) for key in ("image", "kernel", "initrd", "cmdline")}
    return {"name": name, "memory": "1536MiB", "transport": transport, **boot, **more}


def output_of(host, name):
    assert host.run("container-wait", name).stdout == "0\n", host.run("container-logs", name)
    return host.run("container-logs", name).stdout
