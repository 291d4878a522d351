"""The mapping between the native voxel grid of a scan and the input grid of a network."""

from dataclasses import dataclass
from typing import Self

import nibabel
import numpy as np

from common.schemas.plan import Plan

# An axis this much coarser than both others is the slice axis.
SLICE_ANISOTROPY_RATIO = 1.5
# The identity in nibabel's coordinates (RAS+) and in ITK's (LPS+).
IDENTITY_AFFINES = (np.eye(4), np.diag([-1.0, -1.0, 1.0, 1.0]))


def get_effective_geometry(
    plan: Plan, affine: np.ndarray | None, spacing_mm: tuple[float, ...] | None
) -> tuple[np.ndarray | None, tuple[float, ...] | None]:
    """Return the `affine` and `spacing_mm` of a scan, or None for both if `plan` ignores them as an identity affine.

    Libraries write that default, with 1 mm and a zero origin, for an array that has no geometry.
    """
    has_unit_spacing = spacing_mm is not None and np.allclose(spacing_mm, 1)
    has_default_affine = affine is None or any(np.allclose(affine, identity) for identity in IDENTITY_AFFINES)
    is_ignored = plan.ignore_identity_affine and has_unit_spacing and has_default_affine
    return (None, None) if is_ignored else (affine, spacing_mm)


@dataclass(frozen=True)
class ResamplingGeometry:
    """A permutation, flip and scaling of axes. An oblique scan stays oblique, and loses no voxel.

    Args:
        axes: The scan's axis for each network axis.
        flips: The network axes that are reversed.
        reoriented_size: The size after permutation.
        size: The size after resampling.
        spacing_mm: The spacing after resampling.
    """

    axes: tuple[int, ...]
    flips: tuple[int, ...]
    reoriented_size: tuple[int, ...]
    size: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None = None

    @classmethod
    def create_identity(cls, size: tuple[int, ...]) -> Self:
        return cls(tuple(range(len(size))), (), tuple(size), tuple(size))

    @classmethod
    def create_for_plan(
        cls,
        size: tuple[int, ...],
        affine: np.ndarray | None,
        spacing_mm: tuple[float, ...] | None,
        orientation: str | None,
        target_mm: tuple[float, ...] | None = None,
        by_slices: bool = False,
        coarsening: float = 1,
    ) -> Self:
        """Map a scan of `size`, `affine` and `spacing_mm` to the planned `orientation`, `target_mm` and `coarsening`.

        With `by_slices` the slice axis is not resampled. Missing geometry is assumed to match the plan.
        """
        axes, reversed_axes = list(range(len(size))), set()
        if orientation and affine is not None:
            ornt = nibabel.orientations
            transform = ornt.ornt_transform(nibabel.io_orientation(affine), ornt.axcodes2ornt(tuple(orientation)))
            axes.sort(key=lambda axis: transform[axis, 0])
            reversed_axes = {axis for axis in axes if transform[axis, 1] < 0}
        if orientation and by_slices and spacing_mm and len(size) == 3:
            # Oblique stacks, as of the heart, lean towards a different anatomical axis in each patient.
            is_thick = [length >= SLICE_ANISOTROPY_RATIO * sorted(spacing_mm)[1] for length in spacing_mm]
            axes.sort(key=is_thick.__getitem__)
        reoriented_size = tuple(int(size[axis]) for axis in axes)
        flips = tuple(index for index, axis in enumerate(axes) if axis in reversed_axes)
        lengths: list[float] = list(reoriented_size)
        for index, axis in enumerate(axes[: 2 if by_slices else None]):
            lengths[index] *= (spacing_mm[axis] / target_mm[index] if spacing_mm and target_mm else 1) / coarsening
        new_size = tuple(max(round(length), 1) for length in lengths)
        if spacing_mm is not None:
            spacing_mm = tuple(np.divide([size[axis] * spacing_mm[axis] for axis in axes], new_size).tolist())
        return cls(tuple(axes), flips, reoriented_size, new_size, spacing_mm)

    def reorient_array(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array`, which has the scan's size, in the network's axes."""
        return np.flip(array.transpose(self.axes), self.flips)
