"""The demo: three specs and the ordinary commands, run as a user would run them.

It has a state folder of its own, always the same one, so that it can clear up after a run that
was killed.
"""

import json
import os
import shlex
import shutil
import signal
import string
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vnpu.libvirt import domains
from vnpu.linux import daemons, files, program_groups, signals
from vnpu.tools import images, private_qemu, sample_model
from vnpu.types.errors import NotReady, error_for
from vnpu.types.layout import Layout
from vnpu.types.transports import VFIO_USER

_FILES = Path(__file__).with_name("demo_files")
_SPECS = ("card.yaml", "sliced.yaml", "whole.yaml")
_SETTINGS = "settings.yaml"
_WORKLOADS = {
    "vm": ["guest"],
    "container": ["batch"],
    "vm-container": ["web"],
    "passthrough-container": ["large", "small"],
}
_SEEDS = {name: seed for seed, name in enumerate(name for names in _WORKLOADS.values() for name in names)}


class _Demo:
    def __init__(self, folder: Path, uri: str, tell: Callable[[str], None]) -> None:
        self._folder, self._uri, self._tell = folder, uri, tell
        self._started = time.monotonic()
        self.transport = ""  # That was used.

    def prepare(self, built: images.Images, transport: str, emulator: Path | None) -> None:
        job = self._folder / "job"
        job.mkdir(parents=True)
        shutil.copyfile(_FILES / "infer.py", job / "infer.py")
        (job / "model.onnx").write_bytes(sample_model.model())
        for name, seed in _SEEDS.items():
            np.save(job / f"{name}.npy", sample_model.images(seed))
        values = {key: json.dumps(str(value)) for key, value in built._asdict().items()} | {"transport": transport}
        if emulator is not None:
            (self._folder / _SETTINGS).write_text(f"emulator: {json.dumps(str(emulator))}\n")
        for spec in _SPECS:
            text = string.Template((_FILES / spec).read_text()).substitute(values, cpu=max(os.sched_getaffinity(0)))
            (self._folder / spec).write_text(text)

    def outputs(self) -> dict[str, str]:
        """What each workload printed."""
        self._vnpu("apply", "card.yaml")
        try:
            program_groups.check()
        except NotReady:  # The demo's own programs are mere clients.
            self._vnpu("card-set", "npu0", "--no-hold-programs")
        self._vnpu("--verbose", "apply", "sliced.yaml")
        self.transport = json.loads(self._vnpu("slice-info", "a", "--json", quiet=True))["topology"]["attachment"]
        in_guest = ("env", "VNPU_SLICE=a", "python3", "/job/infer.py", "guest")
        printed = {"guest": self._vnpu("guest-exec", "vnpu-demo-sliced", "--", *in_guest, quiet=True)}
        printed |= self._collect("batch", "web")
        self._vnpu("delete", "--remove-all-storage", "sliced.yaml")
        self._vnpu("--verbose", "apply", "whole.yaml")
        return printed | self._collect("large", "small")

    def clean_up(self) -> None:
        if (self._folder / "state").exists():
            for spec in reversed(_SPECS):
                self._vnpu("delete", "--remove-all-storage", spec, quiet=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _collect(self, *containers: str) -> dict[str, str]:
        printed = {}
        for name in containers:
            self._vnpu("container-wait", name, quiet=True)
            printed[name] = self._vnpu("container-logs", name, quiet=True)
        self._vnpu("tree")
        return printed

    def _vnpu(self, *arguments: str, quiet: bool = False) -> str:
        self._tell(f"[{time.monotonic() - self._started:3.0f} s] $ vnpu {shlex.join(arguments)}")
        settings = ("--settings", _SETTINGS) if (self._folder / _SETTINGS).exists() else ()
        options = ("-c", self._uri, "--state-dir", "state", *settings)
        command = [*daemons.python_command("vnpu.cli.main"), *options, *arguments]
        # A session of its own, so that Ctrl-C reaches it once, from us, and never while it cleans up.
        with subprocess.Popen(
            command,
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                printed, _ = process.communicate()
            except KeyboardInterrupt:
                with signals.deferred():
                    process.send_signal(signal.SIGTERM)
                    process.communicate()
                raise
        if process.returncode != 0:
            raise error_for(process.returncode, f"The demo stopped at `vnpu {shlex.join(arguments)}`.")
        if not quiet:
            self._tell(printed.rstrip("\n"))
        return printed


def run_demo(
    layout: Layout, uri: str, transport: str, tell: Callable[[str], None]
) -> tuple[str, list[dict[str, object]]]:
    """Returns the transport that was used, and each mode's result."""
    domains.check_local(uri)
    kvm = domains.observe(uri).kvm
    built = images.ensure(layout.cache, tell)
    emulator = private_qemu.unless_system_will_do(layout.cache, tell) if transport == VFIO_USER else None
    tell("VMs use KVM." if kvm else "There is no usable KVM, so VMs are emulated. Allow about three minutes.")
    demo = _Demo(layout.cache / "demo", uri, tell)
    with files.locked(layout.cache / "demo.lock", NotReady("Another `vnpu demo` is running. Wait for it to end.")):
        try:
            with signals.deferred():
                demo.clean_up()
                demo.prepare(built, transport, emulator)
            printed = demo.outputs()
        finally:
            with signals.deferred():
                demo.clean_up()
    matching = {mode: all(matches(name, printed[name]) for name in names) for mode, names in _WORKLOADS.items()}
    rows = [{"mode": mode, "workloads": names, "matches_native": matching[mode]} for mode, names in _WORKLOADS.items()]
    return demo.transport, rows


def matches(workload: str, printed: str) -> bool:
    """Whether a workload printed, bit for bit, what ONNX Runtime gives for that workload's own input."""
    try:
        scores = np.array(json.loads(printed), np.float32)
    except ValueError:
        return False
    return np.array_equal(scores, sample_model.run_directly(sample_model.images(_SEEDS[workload])))
