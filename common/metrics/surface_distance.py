"""Exact distances between the surfaces of two masks, in PyTorch alone, on the masks' device.

MONAI's go through SciPy on the host unless cuCIM is installed. This is the separable Euclidean
distance transform, truncated: it stays inside the target's bounding box, searches only as far as
necessary along the second axis, and evaluates the last axis only at the queried voxels.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from common.metrics.overlap import find_mask_bounds

INITIAL_RADIUS = 6
QUERY_CHUNK_ELEMENTS = 1 << 20


def extract_surface(mask: Tensor) -> Tensor:
    """Return `mask` minus its face-connected erosion. Voxels beyond the array's border count as background."""
    padded = F.pad(mask, (1, 1) * mask.ndim)
    interior = mask.clone()
    for axis in range(mask.ndim):
        for neighbours in (slice(None, -2), slice(2, None)):
            interior &= padded[tuple(neighbours if other == axis else slice(1, -1) for other in range(mask.ndim))]
    return mask ^ interior


def choose_axis_order(spacing: Sequence[float]) -> list[int]:
    """Return an axis order with the coarsest `spacing` second, where `compute_nearest_distances` iterates."""
    axes = list(range(len(spacing)))
    if len(axes) == 3 and max(spacing) > 1.5 * spacing[1]:
        coarsest = axes.pop(list(spacing).index(max(spacing)))
        axes.insert(1, coarsest)
    return axes


def compute_nearest_distances(sources: Tensor, targets: Tensor, spacing: Sequence[float]) -> Tensor:
    """Return the float64 distance from each voxel of `sources` to the nearest of `targets`, in units of `spacing`."""
    if sources.ndim == 2:
        sources, targets, spacing = sources[:, None], targets[:, None], (spacing[0], spacing[0], spacing[1])
    # In units of the first spacing, equal spacings give integers, which float32 holds exactly.
    steps = [step / spacing[0] for step in spacing]
    is_exact_in_float32 = steps == [1, 1, 1] and sum(length**2 for length in sources.shape) < 2**24
    dtype = torch.float32 if is_exact_in_float32 else torch.float64

    _, rows, columns = find_mask_bounds(targets)
    along_first = _transform_first_axis(targets[:, rows, columns], dtype)
    in_plane = along_first.new_full((*sources.shape[:2], along_first.shape[2]), torch.inf)
    in_plane[:, rows] = along_first
    positions = torch.arange(sources.shape[2], dtype=dtype, device=sources.device) * steps[2]
    column_costs = (positions[:, None] - positions[columns]).square()

    points = sources.nonzero()
    squared, shifted = in_plane.new_empty(len(points)), torch.empty_like(along_first)
    pending, radius, height = torch.arange(len(points), device=points.device), 0, sources.shape[1]
    while len(pending):
        next_radius = min(radius + max(INITIAL_RADIUS, radius // 2), height - 1)
        for shift in range(radius + 1, next_radius + 1):
            torch.add(along_first, (shift * steps[1]) ** 2, out=shifted)
            for start in (rows.start - shift, rows.start + shift):
                first, last = max(start, 0), min(start + shifted.shape[1], height)
                if first < last:
                    in_plane[:, first:last].clamp_(max=shifted[:, first - start : last - start])
        radius = next_radius
        squared[pending] = _transform_last_axis(in_plane, points[pending], column_costs)
        if radius == height - 1:
            break
        # Any target beyond the radius along the second axis is at least this far away.
        pending = pending[squared[pending] > ((radius + 1) * steps[1]) ** 2]
    return squared.double().sqrt() * spacing[0]


def _transform_first_axis(targets: Tensor, dtype: torch.dtype) -> Tensor:
    distances = torch.full(targets.shape, torch.inf, dtype=dtype, device=targets.device).masked_fill_(targets, 0)
    planes = distances.unbind()
    for sweep in (planes, planes[::-1]):
        for previous, plane in itertools.pairwise(sweep):
            torch.minimum(plane, previous + 1, out=plane)
    return distances.square_()


def _transform_last_axis(in_plane: Tensor, points: Tensor, costs: Tensor) -> Tensor:
    _, rows, length = in_plane.shape
    lines = in_plane.view(-1, length)
    return torch.cat(
        [
            lines.index_select(0, chunk[:, 0] * rows + chunk[:, 1]).add_(costs.index_select(0, chunk[:, 2])).amin(1)
            for chunk in points.split(max(QUERY_CHUNK_ELEMENTS // length, 1))
        ]
    )
