"""Distinguishing a mask from a scan by its voxel values."""

import numpy as np

from common.io.image import MAX_CHANNELS
from common.io.labels import round_to_whole_numbers

# In a mask at least this fraction of non-zero voxels equal their neighbour. In a scan, noise keeps it far lower.
MASK_FLATNESS = 0.6
MASK_PROBE_VOXELS = 1 << 20
# A flat banner raises that fraction in a screen capture, but not the fraction of its median value.
MASK_MEDIAN_FLATNESS = 0.55
# A structure borders few others, whereas an intensity borders many, even if the image was enlarged.
MASK_MAX_NEIGHBOUR_PAIRS_PER_VALUE = 8


def is_mask_like(array: np.ndarray) -> bool:
    """Return whether `array` contains few distinct integers, or integers in constant regions."""
    axis = max(range(array.ndim), key=lambda axis: (min(array.shape[axis], MAX_CHANNELS + 1), axis))
    lines = np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])[:: max(array.size // MASK_PROBE_VOXELS, 1)]
    sorted_values = np.sort(lines, axis=None)
    distinct = sorted_values[np.append(True, sorted_values[1:] != sorted_values[:-1])]
    values = round_to_whole_numbers(distinct) if len(distinct) <= 255 else None
    # The intensities of a scan can be so small that several round to zero.
    if values is None or values[0] < 0 or (values[1:] == values[:-1]).any():
        return False
    if len(values) <= 16:
        return True
    if values[-1] == 255 and not ((values >= 96) & (values < 160)).any() and _is_mostly_saturated(lines):
        return True  # Two levels with JPEG noise.
    is_flat = (lines[:, 1:] == lines[:, :-1])[lines[:, 1:] > 0.5].mean() >= MASK_FLATNESS
    return bool(is_flat) and _has_constant_regions(np.searchsorted(distinct, lines), values > 0)


def _is_mostly_saturated(lines: np.ndarray) -> bool:
    return bool(np.count_nonzero(lines >= 250) > np.count_nonzero((lines > 32) & (lines < 250)))


def _has_constant_regions(lines: np.ndarray, is_foreground: np.ndarray) -> bool:
    """Return whether the values along `lines`, which index `is_foreground`, form regions as structures do."""
    count = len(is_foreground)
    pairs = np.bincount((lines[:, 1:] * count + lines[:, :-1]).ravel(), minlength=count**2).reshape(count, count)
    repeats, totals = np.diag(pairs)[is_foreground], pairs.sum(1)[is_foreground].clip(1)
    return bool(
        np.median(repeats / totals) >= MASK_MEDIAN_FLATNESS
        and np.count_nonzero(np.triu(pairs + pairs.T, 1)) <= MASK_MAX_NEIGHBOUR_PAIRS_PER_VALUE * count
    )
