"""Memory order and bounding boxes of whole scans, for which the NumPy and SciPy calls take several times as long."""

import numpy as np
from numpy.typing import DTypeLike

Box = tuple[slice, ...]

# A smaller array fits in the CPU cache, where its memory order costs little.
LARGE_VOXELS = 1 << 20


def copy_to_c_order(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a C-order copy of `array` as `dtype`. Files are in Fortran order, which transposes fastest by planes."""
    if array.ndim != 3 or array.size < LARGE_VOXELS or abs(array.strides[-1]) == array.itemsize:
        return array.astype(dtype, order="C")
    result = np.empty(array.shape, dtype)
    axis = 0 if abs(array.strides[1]) == array.itemsize else 1
    for target, source in zip(np.moveaxis(result, axis, 0), np.moveaxis(array, axis, 0), strict=True):
        target[...] = source.copy(order="K").copy(order="C")  # Separate gather, transpose and cast are faster.
    return result


def find_nonempty_slices(mask: np.ndarray) -> list[np.ndarray]:
    """Return, for each axis of the boolean `mask`, which slices contain a true voxel."""
    if mask.ndim == 1:
        return [mask]
    return [mask.max(tuple(range(1, mask.ndim))), *find_nonempty_slices(mask.max(0))]


def find_bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """Return the bounding box of the non-empty boolean `mask`, expanded by `margin` voxels."""
    bounds = (np.flatnonzero(slices)[[0, -1]] for slices in find_nonempty_slices(mask))
    return tuple(slice(max(first - margin, 0), last + 1 + margin) for first, last in bounds)
