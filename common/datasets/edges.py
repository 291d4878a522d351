"""Scores of how well the boundary of a label follows the edges in its image, with and without flips."""

from collections.abc import Sequence

import numpy as np

from common.io.arrays import find_bounding_box

BORDER_WIDTH_MM = 4
MAX_BORDER_VOXELS = 50_000
# A score is significant from this minimum, and ambiguous if that of another flip is at least this fraction of it.
MIN_EDGE_SCORE = 0.3
AMBIGUITY_RATIO = 0.6


def compute_edge_scores(
    image: np.ndarray, label: np.ndarray, spacing_mm: float, flips: Sequence[tuple[int, ...]]
) -> list[float]:
    """Score the boundary of `label` on `image` for each set of axes in `flips`: about 0 by chance, and at most 1.

    The score is the rank correlation between lying just outside the boundary and differing from the tissue inside.
    `spacing_mm` converts the border width to voxels.
    """
    radius = int(np.clip(round(BORDER_WIDTH_MM / spacing_mm), 1, 6))
    image, mask = np.atleast_3d(image, label > 0)
    box = find_bounding_box(mask, radius)
    inside = mask[box]
    outside = np.pad(~inside, ((1, 1), (1, 1), (0, 0)), constant_values=True)
    borders = (inside & _dilate_in_plane(outside, radius)[1:-1, 1:-1], _dilate_in_plane(inside, radius) & ~inside)
    samples, scores = list(map(_sample_voxels, (inside, *borders))), []
    for axes in flips:
        tissue, inner, outer = (np.flip(image, axes)[box][voxels].astype(np.float32) for voxels in samples)
        median = np.median(tissue)
        inner, outer = np.sort(np.abs(inner - median)), np.sort(np.abs(outer - median))  # Sorted keys search faster.
        twice_u_statistic = inner.searchsorted(outer, "left").sum() + inner.searchsorted(outer, "right").sum()
        scores.append(float(twice_u_statistic / (len(inner) * len(outer)) - 1) if len(outer) else 0.0)
    return scores


def _dilate_in_plane(mask: np.ndarray, steps: int) -> np.ndarray:
    """Dilate `mask` by a square, `steps` times. SciPy's `binary_dilation` is slow on a large mask."""
    dilated = mask.copy()
    for lines in (dilated, dilated.swapaxes(0, 1)) * steps:
        lines[1:] |= lines[:-1]
        lines[:-1] |= lines[1:]
    return dilated


def _sample_voxels(region: np.ndarray) -> tuple[np.ndarray, ...]:
    indices = np.flatnonzero(region)
    return np.unravel_index(indices[:: max(len(indices) // MAX_BORDER_VOXELS, 1)], region.shape)
