"""A card in a state folder of its own, and loads that wait for orders."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import onnx
import onnx.parser

from vnpu.card import small_models
from vnpu.linux import daemons, signals, tools
from vnpu.linux.machine import find_layout
from vnpu.types.errors import VnpuError, error_for
from vnpu.types.units import MIB, format_cpus
from vnpu.wire import control

CARD = "npu0"
_MODELS = Path(onnx.__file__).parent / "backend/test/data/light"
_IMAGE_SIZE = '<ir_version: 8, opset_import: ["" : 17]> g (float[1, 3, 224, 224] x) => (int64 y) { y = Size(x) }'


class Setting(NamedTuple):
    cpu: int  # The card's. Clients run on the others.
    uri: str
    model: str = "resnet50"  # For the measures of sharing.
    effort: float = 1.0
    platform: str = "opencl:0"  # For the measures of shims.
    language_model: Path | None = None

    def rounds(self, usual: int) -> int:
        return max(round(usual * self.effort), 1)

    @property
    def other_cpus(self) -> set[int]:
        return os.sched_getaffinity(0) - {self.cpu} or {self.cpu}


class Load:
    def __init__(self, orders: IO[str], answers: IO[str], pid: int = 0) -> None:
        self._orders, self._answers, self.pid = orders, answers, pid

    def start(self, seconds: float, **order: object) -> None:
        print(json.dumps({"seconds": seconds, **order}), file=self._orders, flush=True)

    def result(self) -> Any:
        line = self._answers.readline()
        if not line:
            raise VnpuError("A benchmark's load has ended, with the error above. The host may be short of memory.")
        return json.loads(line)

    def rate(self, seconds: float) -> float:
        self.start(seconds)
        return float(self.result()["rate"])


class Rig:
    def __init__(self, setting: Setting, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.setting, self.job, self.cleanup = setting, folder / "job", cleanup
        self.layout = find_layout(folder / "state")
        self.command = [*daemons.python_command("vnpu.cli.main"), "-c", setting.uri, f"--state-dir={folder / 'state'}"]
        self.job.mkdir()
        shutil.copy(Path(__file__).with_name("load.py"), self.job)
        (self.job / "empty.onnx").write_bytes(small_models.unary("Neg", "float32", 1))
        (self.job / "large.onnx").write_bytes(small_models.unary("Neg", "float32", 4 * MIB))
        (self.job / "image.onnx").write_bytes(onnx.parser.parse_model(_IMAGE_SIZE).SerializeToString())
        for name in ("resnet50", "shufflenet", "vgg19"):
            shutil.copy(_MODELS / f"light_{name}.onnx", self.job / f"{name}.onnx")

    def vnpu(self, *arguments: str) -> str:
        # A session of its own, so that Ctrl-C never cuts the clean-up short.
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True, start_new_session=True)
        if done.returncode != 0:
            raise error_for(done.returncode, f"`vnpu {arguments[0]}` says: {done.stderr.strip()}")
        return done.stdout

    def status(self) -> Any:
        return control.call(self.layout.card_folder(CARD), "status")

    def on_slice(self, name: str, model: str) -> Load:
        return self.program(self._calling(model), name)

    def direct(self, model: str) -> Load:
        return self.program(self._calling(model))

    def spawn(self, cpus: set[int], *command: str, **how: Any) -> "subprocess.Popen[str]":
        environment = {key: value for key, value in os.environ.items() if key not in ("VNPU_SHIM", "PYTHONPATH")}
        environment |= {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        pinned = ["taskset", "--cpu-list", format_cpus(cpus), *command]
        process = subprocess.Popen(pinned, text=True, env=environment, start_new_session=True, **how)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def start(self, command: Sequence[str], slice_name: str | None, **how: Any) -> "subprocess.Popen[str]":
        """On that slice, or else directly on the card's CPU."""
        if slice_name is None:
            return self.spawn({self.setting.cpu}, *command, **how)
        return self.spawn(self.setting.other_cpus, *self.command, "exec", slice_name, "--", *command, **how)

    def _calling(self, model: str) -> list[str]:
        return [sys.executable, str(self.job / "load.py"), str(self.job / f"{model}.onnx")]

    def program(self, command: Sequence[str], slice_name: str | None = None) -> Load:
        """Returns once its model is loaded."""
        process = self.start(command, slice_name, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin is not None and process.stdout is not None
        load = Load(process.stdin, process.stdout, process.pid)
        load.rate(0.01)
        return load


def own_command(*arguments: str) -> str:
    return tools.run(*daemons.python_command("vnpu.cli.main"), *arguments).stdout


@functools.cache
def guest_images() -> dict[str, str]:
    built: dict[str, str] = json.loads(own_command("guest-image", "--json"))
    return built


def slice_of(name: str, share: float, mebibytes: int = 400, **more: object) -> dict[str, object]:
    return {"name": name, "card": CARD, "share": share, "memory": mebibytes * MIB, **more}


@contextlib.contextmanager
def rig_with(setting: Setting, policy: str = "fixed", mebibytes: int = 1024, **spec: object) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="vnpu-bench-") as folder:
        cleanup = contextlib.ExitStack()
        rig, path = Rig(setting, Path(folder), cleanup), Path(folder, "spec.json")
        card = {"name": CARD, "policy": policy, "emulated": {"cpus": setting.cpu, "memory": mebibytes * MIB}}
        path.write_text(json.dumps({"cards": [card], **spec}))
        try:
            cleanup.callback(rig.vnpu, "delete", "--remove-all-storage", str(path))
            with signals.deferred():
                rig.vnpu("apply", str(path))
            yield rig
        finally:
            with signals.deferred():
                cleanup.close()
