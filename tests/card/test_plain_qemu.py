"""The command lines of qemu-devices/README.md as they are printed, with the C driver in a guest that has no vnpu."""

import hashlib
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.support import initramfs, models
from tests.support.machine import CHECKOUT
from tests.support.played_qemu import served
from vnpu.linux.machine import find_layout
from vnpu.tools import private_qemu, sample_model

pytestmark = pytest.mark.vfio_user
FOLDER = CHECKOUT / "qemu-devices"
INIT = """#!/busybox sh
/busybox mount -t sysfs sysfs /sys
run() { /vnpu-run 0000:01:00.0 "$@" > /output; echo "result $? $(/busybox sha256sum < /output)"; }
run /classifier.onnx image float32 %s < /image
run /negate.onnx x float32 786432 < /large
run /negate.onnx y float32 786432 < /large
/busybox reboot -f
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("transport", "device"), [("vfio-user", "vfio-user-pci"), ("ivshmem", "ivshmem-doorbell")])
def test_the_c_driver_runs_a_model(host, images, transport, device):
    tree, image = host.folder / "tree", sample_model.images(3)
    large = np.arange(786432, dtype="float32")
    (tree / "sys").mkdir(parents=True)
    files = {"classifier.onnx": sample_model.model(), "negate.onnx": models.NEGATE, "image": image, "large": large}
    for name, content in (files | {"init": (INIT % ",".join(map(str, image.shape))).encode()}).items():
        (tree / name).write_bytes(content)
    (tree / "init").chmod(0o755)
    shutil.copy(shutil.which("busybox"), tree)
    subprocess.run(["gcc", "-std=c11", "-O2", "-static", "-o", tree / "vnpu-run", FOLDER / "vnpu-run.c"], check=True)
    initramfs.pack(tree, host.folder / "initrd")
    shutil.copy(images.kernel, host.folder)
    (command,) = (
        block for block in re.findall(r"```sh\n(.*?)```", (FOLDER / "README.md").read_text(), re.S) if device in block
    )
    first = [str(private_qemu.ensure(find_layout().cache, print).parent)] * (transport == "vfio-user")
    environment = os.environ | {"PATH": os.pathsep.join([*first, os.environ["PATH"]])}
    host.card(a=(50, "256MiB"))
    with served(host, "a", transport):
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        done = subprocess.run(f"exec {command}", shell=True, cwd=host.folder, env=environment, timeout=300, **streams)
    expected = [("0", sample_model.run_directly(image)), ("0", -large), ("2", b"")]
    digests = [(status, hashlib.sha256(output).hexdigest()) for status, output in expected]
    assert re.findall(r"result (\d+) (\w+)", done.stdout) == digests, done.stdout[-2000:] + done.stderr
    assert not done.stderr
