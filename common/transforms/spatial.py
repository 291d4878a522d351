"""The spatial augmentation of the published recipes: flips, rotations, crops and resizing."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch.nn.functional as F
from monai.config import KeysCollection
from torch import Tensor

from common.runtime.device import to_device
from common.transforms.samples import BatchTransform, Samples

# An axis no longer than the patch is padded by this many more voxels at each end, so that crops still vary.
CROP_MARGIN = 3
# Rotations by multiples of 90° followed by one flip give these four, equally often: (flipped axes, is transposed).
REFLECTIONS = (((1,), False), ((2,), False), ((), True), ((1, 2), True))


class RandTurnedd(BatchTransform):
    """Rotate a sample in plane by a multiple of 90° and flip one of those two axes, or rotate it by a small angle.

    `RandRotate90d`, `Flipd` and `RandRotated` take longer over their metadata than a GPU takes over the step.

    Args:
        keys: The arrays to transform.
        prob: The probability of the rotation by a multiple of 90° with its flip.
        rotation: Half of the other samples are rotated by up to this many degrees, by nearest neighbour. 2D only.
    """

    def __init__(self, keys: KeysCollection, prob: float = 1.0, rotation: float = 0.0) -> None:
        super().__init__(keys)
        self.prob = prob
        self.rotation = math.radians(rotation)

    def apply_batch(self, samples: Samples) -> None:
        count = len(samples.items)
        is_reflected, reflections = self.R.random(count) < self.prob, self.R.randint(len(REFLECTIONS), size=count)
        angles = self.R.uniform(-self.rotation, self.rotation, count) * (self.R.random(count) < 0.5) * ~is_reflected
        for key in self.get_present_keys(samples):
            for index, array in samples.get_arrays(key).items():
                if is_reflected[index]:
                    samples.items[index][key] = _reflect_array(array, *REFLECTIONS[reflections[index]])
            if angles.any():
                values, indices, sizes = samples.get_stack(key)
                if len(rows := np.flatnonzero(angles[indices])):
                    selection = to_device(rows, samples.device)
                    values[selection] = rotate_nearest(values[selection], angles[indices[rows]], sizes[rows])


def _reflect_array(array: Any, axes: tuple[int, ...], is_transposed: bool) -> Any:
    flipped = array.flip(axes) if isinstance(array, Tensor) else np.flip(array, axes)
    return flipped.swapaxes(1, 2) if is_transposed else flipped


def rotate_nearest(values: Tensor, angles: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Rotate each of `values` (batch, channels, height, width) as SciPy's `rotate` of order 0 does, filling with 0.

    Each sample rotates by its entry of `angles`, in radians, about the centre of its unpadded size in `sizes`.
    """
    cosines, sines, padded = np.cos(angles), np.sin(angles), np.array(values.shape[:1:-1])
    matrices = np.stack([cosines, -sines, sines, cosines], axis=1).reshape(-1, 2, 2) * padded / padded[:, None]
    centres = (sizes[:, ::-1] / padded - 1)[..., None]
    affines = np.concatenate([matrices, centres - matrices @ centres], axis=2).astype(np.float32)
    grid = F.affine_grid(to_device(affines, values.device), list(values.shape), align_corners=False)
    return F.grid_sample(values.float(), grid, "nearest", align_corners=False).to(values.dtype)


class RandPatchd(BatchTransform):
    """Crop a patch at a uniformly random position, which contains the item's `point` if it has one.

    `SpatialPadd` and `RandSpatialCropd` would give a scan that is smaller than the patch the same crop every time.

    Args:
        keys: The arrays to crop. The first is the image.
        patch_size: The size of the patch. A scan that is no larger is padded with zeros.
    """

    def __init__(self, keys: KeysCollection, patch_size: Sequence[int]) -> None:
        super().__init__(keys)
        self.patch_size = np.array(patch_size)

    def apply_batch(self, samples: Samples) -> None:
        keys, patch = self.get_present_keys(samples), self.patch_size
        sizes = samples.get_sizes(keys[0])
        padding = np.where(sizes <= patch, (patch - sizes) // 2 + CROP_MARGIN, 0)
        first, last = -padding, sizes + padding - patch
        for index, item in enumerate(samples.items):
            if (point := item.get("point")) is not None:
                first[index], last[index] = np.maximum(first[index], point - patch + 1), np.minimum(last[index], point)
        starts = self.R.randint(first, last + 1)
        for key in keys:
            samples.set_stack(key, *samples.crop(key, starts, patch))


@lru_cache(maxsize=1024)
def _get_nearest_indices(old_length: int, new_length: int) -> np.ndarray:
    return (np.arange(new_length) * ((old_length - 1) / max(new_length - 1, 1)) + 0.5).astype(np.int64)


def resize_nearest(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resize the last axes of `values` to `size` as SciPy's `zoom` of order 0 does, with the corners aligned."""
    for axis, length in enumerate(size, start=values.ndim - len(size)):
        values = values.index_select(axis, to_device(_get_nearest_indices(values.shape[axis], length), values.device))
    return values


class ResizeToPatchd(BatchTransform):
    """Resize by nearest neighbour. `Resized` selects other voxels than the benchmarks and `WindowInferer` do.

    Args:
        keys: The arrays to resize.
        patch_size: Their size afterwards.
    """

    def __init__(self, keys: KeysCollection, patch_size: Sequence[int]) -> None:
        super().__init__(keys)
        self.patch_size = tuple(patch_size)

    def apply_batch(self, samples: Samples) -> None:
        for key in self.get_present_keys(samples):
            values, indices, sizes = samples.get_stack(key)
            for axis, length in enumerate(self.patch_size, start=2):
                sources = np.stack([_get_nearest_indices(old, length) for old in sizes[:, axis - 2].tolist()])
                sources = sources.reshape(-1, *[1] * (axis - 1), length, *[1] * (values.ndim - axis - 1))
                shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
                values = values.gather(axis, to_device(sources, samples.device).expand(shape))
            samples.set_stack(key, values, indices)
