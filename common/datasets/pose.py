"""How the anatomy is positioned in the scans, from thumbnails: the evidence for rotation and mirroring."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from scipy import ndimage, special

from common.datasets.statistics import THUMBNAIL_SIZE, CaseStatistics

MAX_COMPARED_CASES, MIN_COMPARED_CASES = 64, 4
ANGLES = np.arange(-180, 180, 10)
ANGLE_PERCENTILE = 75
# An axis is symmetric if mirroring a scan keeps this fraction of its correlation with the other scans.
MIN_SYMMETRY = 0.8
MIN_CORRELATION = 0.1  # Below this, that fraction is noise.
# A class is lateral if less than this fraction of it lies on one side, taking its positions as Gaussian.
MIN_SIDE_FRACTION = 0.2
_OFFSETS = np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE)) - (THUMBNAIL_SIZE - 1) / 2
_DISC = np.hypot(*_OFFSETS) < THUMBNAIL_SIZE / 2


@dataclass(frozen=True)
class PoseStatistics:
    """The pose of a dataset in the plane of the network's first two axes.

    Args:
        angle_spread: In degrees, the rotation that aligns `ANGLE_PERCENTILE` percent of the scans with the others.
            A half turn counts as none, because it does not change an elongated outline.
        mirror_axes: The axes along which the scans are symmetric and no class is lateral.
    """

    angle_spread: float
    mirror_axes: tuple[int, ...]

    @classmethod
    def measure(cls, cases: Sequence[CaseStatistics], orientation: str | None, by_slices: bool) -> Self | None:
        """Compare `cases` in the planned `orientation`. Return None if too few of them have any contrast."""
        compared = [case for case in cases if np.ptp(case.thumbnail)]
        if len(compared) < MIN_COMPARED_CASES:
            return None
        compared = compared[:: -(-len(compared) // MAX_COMPARED_CASES)]
        planes = np.array([_project_thumbnail(case, orientation, by_slices) for case in compared])
        scores = [
            _correlate_with_others(ndimage.rotate(planes, angle, (1, 2), False, order=1), planes) for angle in ANGLES
        ]
        angles = np.abs(ANGLES[np.argmax(scores, axis=0)])
        correlation = _correlate_with_others(planes, planes).mean()
        is_lateral = _find_lateral_axes(cases, orientation, by_slices)
        mirror_axes = tuple(
            axis
            for axis in range(2)
            if correlation >= MIN_CORRELATION
            and not is_lateral[axis]
            and _correlate_with_others(np.flip(planes, axis + 1), planes).mean() >= MIN_SYMMETRY * correlation
        )
        return cls(float(np.percentile(np.minimum(angles, 180 - angles), ANGLE_PERCENTILE)), mirror_axes)


def _project_thumbnail(case: CaseStatistics, orientation: str | None, by_slices: bool) -> np.ndarray:
    """Return the mean of the middle third of the slices of `case`, cropped to a central square."""
    geometry = case.create_geometry(orientation, by_slices)
    plane = geometry.reorient_array(case.thumbnail).astype(float)
    if plane.ndim == 3:
        plane = plane[..., THUMBNAIL_SIZE // 3 : -THUMBNAIL_SIZE // 3].mean(axis=2)
    extent = np.multiply(geometry.size, geometry.spacing_mm or 1)[:2]
    positions = _OFFSETS * (extent.min() / extent)[:, None, None] + (THUMBNAIL_SIZE - 1) / 2
    return ndimage.gaussian_filter(ndimage.map_coordinates(plane, positions, order=1), 0.5)


def _correlate_with_others(transformed: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Return the mean correlation of each of `transformed` with all `planes` but its own, on the inscribed disc."""

    def standardize_planes(values: np.ndarray) -> np.ndarray:
        centred = values[:, _DISC] - values[:, _DISC].mean(axis=1, keepdims=True)
        return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)

    correlations = standardize_planes(transformed) @ standardize_planes(planes).T
    return (correlations.sum(axis=1) - correlations.diagonal()) / (len(planes) - 1)


def _find_lateral_axes(cases: Sequence[CaseStatistics], orientation: str | None, by_slices: bool) -> np.ndarray:
    """Return, for each network axis, whether some class keeps to one side of the scan's middle or of another class."""
    fractions: dict[tuple[str, str], list[np.ndarray]] = {}
    for case in cases:
        geometry = case.create_geometry(orientation, by_slices)
        signs = np.array([-1 if axis in geometry.flips else 1 for axis in range(len(geometry.axes))])
        moments = {"": np.zeros((2, len(signs)))} | {
            structure.name or str(value): np.take([structure.centroid, structure.deviations], geometry.axes, axis=1)
            for value, structure in case.structures.items()
        }
        for first, second in combinations(sorted(moments), 2):
            offset, deviation = moments[first][0] - moments[second][0], np.hypot(moments[first][1], moments[second][1])
            fractions.setdefault((first, second), []).append(special.ndtr(signs * offset / (deviation + 1e-6)))
    means = np.array([np.mean(values, axis=0) for values in fractions.values()])
    return (np.minimum(means, 1 - means) < MIN_SIDE_FRACTION).any(axis=0)
