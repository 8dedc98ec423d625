"""What a slice costs a real model: in decoding, in memory, and in loading."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx

from vnpu.linux import tools
from vnpu.tools.bench import large_models
from vnpu.tools.bench.figures import Figure, interleaved, median_of
from vnpu.tools.bench.rig import Load, Rig, Setting, rig_with, slice_of
from vnpu.types.errors import VnpuError
from vnpu.types.units import MIB

# Loads a model, calls it twice, and prints the seconds of the load and how far its resident memory rose.
_ONCE = """
import re, sys, time, numpy as np, onnxruntime as ort
def size(name): return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
ort.InferenceSession(sys.argv[2], options)
before, started = size("VmRSS"), time.monotonic()
session = ort.InferenceSession(sys.argv[1], options)
seconds, (x,) = time.monotonic() - started, session.get_inputs()
for _ in range(2): session.run(None, {x.name: np.ones(x.shape, "f")})
print(seconds, size("VmHWM") - before)
"""


def decoding(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, mebibytes=2048, slices=[slice_of("a", 100, 2048)]) as rig:
        folder = setting.language_model or rig.job / "language"
        if setting.language_model is None:
            large_models.language_model(folder)
        program = (
            sys.executable,
            str(shutil.copy(Path(__file__).with_name("decode.py"), rig.job)),
            str(folder / "model.onnx"),
        )
        loads = rig.program(program, "a"), rig.program(program)
        for context in (512, 4096):
            for way in ("run", "IOBinding"):
                on_slice, direct = (functools.partial(_rate, load, context, way == "IOBinding") for load in loads)
                ratios = interleaved(on_slice, direct, setting.rounds(15))
                yield median_of(f"tokens a second at {context} tokens of context, by {way}", "of direct", ratios)


def _rate(load: Load, context: int, is_bound: bool) -> float:
    load.start(1, context=context, bound=is_bound)
    return float(load.result()["rate"])


def loading(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, mebibytes=2200, slices=[slice_of("a", 100, 2200)]) as rig:
        large_models.layers(path := rig.job / "layers.onnx", 2048 * MIB)
        ratios = interleaved(lambda: _once(rig, path, "a")[0], lambda: _once(rig, path)[0], setting.rounds(7))
    yield median_of("loading a model of 2 GiB", "times direct", ratios)


def footprint(setting: Setting) -> Iterator[Figure]:
    with rig_with(setting, slices=[slice_of("a", 100)]) as rig:
        large_models.layers(external := rig.job / "external.onnx", 256 * MIB)
        onnx.save(onnx.load(external), whole := rig.job / "whole.onnx")
        models = {
            "ResNet-50": rig.job / "resnet50.onnx",
            "256 MiB in one file": whole,
            "256 MiB of external data": external,
        }
        for name, path in models.items():
            native, too_small, enough = _once(rig, path)[1], 16, 1024
            while enough - too_small > enough // 50:
                tried = (enough + too_small) // 2
                rig.vnpu("slice-resize", "a", "--memory", f"{tried}MiB")
                too_small, enough = (too_small, tried) if _once(rig, path, "a", may_fail=True) else (tried, enough)
            yield median_of(
                f"the smallest slice that runs {name}", "of a direct process's growth", [enough * MIB / native]
            )


def _once(rig: Rig, model: Path, slice_name: str | None = None, may_fail: bool = False) -> list[float]:
    program = sys.executable, "-c", _ONCE, str(model), str(rig.job / "empty.onnx")
    process = rig.start(program, slice_name, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    output, errors = process.communicate()
    if process.returncode and not (may_fail and "DoesNotFit" in errors):
        raise VnpuError(f"A benchmark's program failed: {tools.last_lines(errors)}")
    return list(map(float, output.split()))
