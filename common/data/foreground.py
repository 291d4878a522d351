"""Foreground points and dilated masks, for patch sampling and the foreground prior of pseudo-labels."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.schemas.label_map import IGNORE_INDEX

POINTS_PER_CLASS = 64
# A dilated mask is stored in cells of this many voxels per axis, and extends this many cells beyond the foreground.
CELL_SIZE, DILATION_RADIUS = 4, 2


class ForegroundEstimate(TypedDict):
    """The foreground of one unlabelled case, as predicted at `step`. Checkpoints store these keys.

    `points` is from `sample_foreground_points`. `surroundings` is from `dilate_mask`, or None for no constraint.
    """

    points: np.ndarray
    surroundings: np.ndarray | None
    step: int


def sample_foreground_points(classes: np.ndarray, ignored: int = IGNORE_INDEX) -> np.ndarray:
    """Return (points, axes): `POINTS_PER_CLASS` evenly spaced voxels of each class in `classes` but 0 and `ignored`."""
    voxels = np.argwhere((classes != 0) & (classes != ignored))
    voxels = voxels[voxels[:, -1].argsort(stable=True)]  # Spreads the points primarily over the slices.
    values, steps = classes[tuple(voxels.T)], np.arange(POINTS_PER_CLASS)
    groups = [voxels[values == value] for value in np.unique(values)]
    return np.concatenate([voxels[:0], *(group[steps * (len(group) - 1) // steps[-1]] for group in groups)])


def choose_point(points: np.ndarray, plane: int | None, random: np.random.Generator) -> np.ndarray:
    """Sample one of `points`, of a random class. Move it to the slice `plane` if the class is within one slice of it.

    Points are densest where a structure is widest, but its end slices must be sampled equally often.
    """
    candidates = random.choice(points.reshape(-1, POINTS_PER_CLASS, points.shape[1]))
    if plane is not None and (is_adjacent := np.abs(candidates[:, -1] - plane) <= 1).any():
        return np.append(random.choice(candidates[is_adjacent])[:-1], plane)
    return random.choice(candidates)


def _get_cell_size(ndim: int, spatial_dims: int) -> list[int]:
    return [CELL_SIZE if axis < spatial_dims else 1 for axis in range(ndim)]


def dilate_mask(mask: Tensor, spatial_dims: int) -> np.ndarray:
    """Return, in cells, the neighbourhood of the foreground of `mask`. For 2 `spatial_dims` it extends one slice."""
    max_pool, cell = F.max_pool2d if mask.ndim == 2 else F.max_pool3d, _get_cell_size(mask.ndim, spatial_dims)
    radii = [DILATION_RADIUS if length > 1 else 1 for length in cell]
    cells = max_pool((mask != 0).float()[None], cell, ceil_mode=True)
    return max_pool(cells, [2 * radius + 1 for radius in radii], 1, radii)[0].to("cpu", torch.uint8).numpy()


def crop_dilated_mask(
    cells: np.ndarray, size: Sequence[int], region: Sequence[slice | int], spatial_dims: int
) -> np.ndarray:
    """Expand the result of `dilate_mask` to the voxels in `region` of an image of `size`."""
    for axis, length in reversed(list(enumerate(_get_cell_size(len(size), spatial_dims)))):
        cells = cells.take(np.arange(size[axis])[region[axis]] // length, axis)
    return cells
