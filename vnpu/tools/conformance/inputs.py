"""What a model is fed: a folder's images, or seeded noise and tokens."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageOps

from vnpu.tools.conformance.networks import TOKENS
from vnpu.types.errors import BadInput
from vnpu.wire.tensors import Tensor

_MOST_IMAGES = 64  # Each workload holds them all, decoded, so that only the card is measured.
_SYNTHETIC = 8
_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp")
_MEAN, _SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's.
_COMMON_TOKENS = 1000


def images_in(folder: Path) -> list[Path]:
    """Evenly from all that it has, so that every part of a sorted data set is drawn on."""
    found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    if not found:
        raise BadInput(f"There is no image in {folder}. Name a folder with files that end in {', '.join(_SUFFIXES)}.")
    count = min(len(found), _MOST_IMAGES)
    return [found[index * len(found) // count] for index in range(count)]


def write(path: Path, model: onnx.ModelProto, side: int | None, images: Sequence[Path]) -> None:
    """An array of batches for each input, in order. `side` is for open dimensions, and None for a language model."""
    stored = {tensor.name for tensor in model.graph.initializer}
    declared = [source.type.tensor_type for source in model.graph.input if source.name not in stored]
    if not declared or not all(shape.shape.dim for shape in declared):
        raise BadInput("each of its inputs must be a tensor with a batch dimension")
    shapes = [
        [d.dim_value or (side or TOKENS if at else 1) for at, d in enumerate(shape.shape.dim)] for shape in declared
    ]
    kinds = [onnx.helper.tensor_dtype_to_np_dtype(shape.elem_type) for shape in declared]
    if side is None:
        tokens = np.random.default_rng(0).integers(0, _COMMON_TOKENS, (_SYNTHETIC, *shapes[0]))
        arrays = [tokens, *(np.ones((_SYNTHETIC, *shape)) for shape in shapes[1:])]  # Masks and segments.
    elif len(shapes) == 1 and len(shapes[0]) == 4 and 3 in shapes[0][1::2] and kinds[0].kind == "f":
        arrays = [_pictures(shapes[0], images)]
    else:
        raise BadInput("it must take one batch of images as floats, NCHW or NHWC")
    np.savez(path, *(array.astype(kind) for array, kind in zip(arrays, kinds, strict=True)))


def _pictures(shape: list[int], images: Sequence[Path]) -> Tensor:
    if not images:
        return np.random.default_rng(0).standard_normal((_SYNTHETIC, *shape), np.float32)
    channels_first = shape[1] == 3
    height, width = shape[2:] if channels_first else shape[1:3]
    pixels = np.stack([_decoded(path, width, height) for path in images])
    pixels = pixels.transpose(0, 3, 1, 2) if channels_first else pixels
    return np.resize(pixels, (max(len(images) // shape[0], 1), *shape))


def _decoded(path: Path, width: int, height: int) -> Tensor:
    try:
        with Image.open(path) as image:
            fitted = ImageOps.fit(image.convert("RGB"), (width, height))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadInput(f"the image {path} is unreadable ({error})") from None
    return np.asarray((np.asarray(fitted) / 255 - _MEAN) / _SPREAD, np.float32)
