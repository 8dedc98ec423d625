"""The files that workloads are given, and their command lines. A file has the same path in containers and guests."""

import hashlib
import math
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx

from vnpu.tools import images
from vnpu.tools.conformance import graph, inputs, networks, training, workload
from vnpu.tools.conformance.settings import INPUTS_FILE, LANGUAGE_MODEL, MODEL_FOLDER, Settings
from vnpu.types.errors import BadInput
from vnpu.types.units import MIB, round_up

_INFERENCE, _TRAINING, _WEIGHTS = "inference.onnx", "training.onnx", "weights"
_COPIES, _WORKING_SPACE = 3, 256 * MIB  # What a worker holds while it loads weights from a file of their own.


class Job:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder, self._common = settings, folder, folder / "job"
        self._images = inputs.images_in(Path(settings.images)) if settings.images else []
        self._model_folders: dict[str, Path] = {}
        self.models: list[dict[str, Any]] = []  # For the report.

    def digests(self) -> dict[str, Any]:
        """Of the user's files, so that a run is not resumed with others under the same names."""
        files = self._settings.model_files
        models = {name: {"path": path, "sha256": digest([Path(path)])} for name, path in files.items()}
        images = {"path": self._settings.images, "count": len(self._images), "sha256": digest(self._images)}
        return {"model_files": models, "images": images if self._images else None}

    def prepare(self, models: Iterable[str], cache: Path, tell: Callable[[str], None]) -> None:
        self._common.mkdir(parents=True)
        shutil.copyfile(workload.__file__, self._common / "workload.py")
        for name in models:
            if self._settings.asks_for(MODEL_FOLDER) or self._settings.asks_for(INPUTS_FILE):
                tell(f"Preparing {name}")
                self._prepare(name, cache)
            if not self._settings.asks_for(MODEL_FOLDER):
                self.models.append({"name": name, "source": "workload", "parameters": None})
        for path in self._folder.rglob("*"):
            path.chmod(0o755)  # A container may have a user of its own.

    def command(self, model: str, phase: str, seconds: float, is_baseline: bool = False) -> list[str]:
        settings = self._settings
        python = sys.executable if is_baseline or settings.mode == "host" else "python3"
        built_in = (python, str(self._common / "workload.py"), MODEL_FOLDER, INPUTS_FILE)
        words = (settings.baseline if is_baseline else None) or settings.workload or built_in
        folder, file = str(self._model_folders.get(model)), str(self._common / f"{model}.npz")
        filled = [word.replace(MODEL_FOLDER, folder).replace(INPUTS_FILE, file) for word in words]
        return [*filled, model, phase, f"{seconds:.10g}"]

    def folders(self, models: Iterable[str]) -> list[Path]:
        return [self._common, *(self._model_folders[name] for name in models if self._settings.asks_for(MODEL_FOLDER))]

    def size(self, model: str) -> int:
        """Of its files, or 0 if the workload brings its own."""
        return sum(path.stat().st_size for folder in self.folders([model])[1:] for path in folder.iterdir())

    def memory(self, model: str) -> int | None:
        """What its slice of an emulated card needs, if that is known."""
        return round_up(_COPIES * size + _WORKING_SPACE, MIB) if (size := self.size(model)) else None

    def _prepare(self, name: str, cache: Path) -> None:
        supplied = self._settings.model_files.get(name)
        if supplied:
            folder = self._folder / name
            folder.mkdir()
            _write(_load(supplied), folder)
        else:
            recipe = [Path(str(module.__file__)).read_text() for module in (graph, networks, training)]
            build = networks.NETWORKS[name]
            folder = images.cached(cache, f"model-{name}", recipe, lambda work, _: _write(build().model(), work))
        self._model_folders[name] = folder
        model = onnx.load(folder / _INFERENCE, load_external_data=False)
        side = None if name == LANGUAGE_MODEL else 299 if name == "inception-v3" else 224
        try:
            inputs.write(self._common / f"{name}.npz", model, side, self._images)
        except BadInput as error:
            raise BadInput(f"Cannot feed {supplied or name}: {error}. Supply another.") from None
        if self._settings.asks_for(MODEL_FOLDER):
            stored = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
            count = stored if supplied else networks.NETWORKS[name]().parameters
            self.models.append({"name": name, "source": "supplied" if supplied else "seeded", "parameters": count})


def digest(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                while chunk := file.read(MIB):
                    whole.update(chunk)
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}. Check its path.") from None
    return whole.hexdigest()


def _load(path: str) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except Exception as error:  # Those of protobuf and of ONNX have no common base.
        raise BadInput(f"{path} is not an ONNX model ({error}). Export it as one.") from None


def _write(model: onnx.ModelProto, folder: Path) -> None:
    """Both phases read one file of weights."""
    onnx.save(model, folder / _INFERENCE, save_as_external_data=True, location=_WEIGHTS)
    if step := training.step_of(model):
        (folder / _TRAINING).write_bytes(step.SerializeToString())
    for path in folder.iterdir():
        path.chmod(0o644)
