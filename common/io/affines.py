"""Sheared affines, as gantry tilt produces, and the comparison of two affines."""

import nibabel
import numpy as np

MILLIMETRES_PER_UNIT = {
    name: millimetres
    for millimetres, names in {
        1e-6: "nm nanometer nanometre",
        1e-3: "um µm μm micron micrometer micrometre",
        1.0: "mm millimeter millimetre",
        10.0: "cm centimeter centimetre",
        25.4: "in inch",
        1000.0: "m meter metre",
    }.items()
    for name in names.split()
}


def get_unit_scale(unit: str) -> float | None:
    """Return the millimetres in `unit`, or None if it is not a known unit of length."""
    return MILLIMETRES_PER_UNIT.get(unit.strip().lower().removesuffix("s"))


def is_sheared(affine: np.ndarray, tolerance: float = 0.01) -> bool:
    """Return whether the cosine between two axes of `affine` exceeds `tolerance`."""
    directions = affine[:3, :3] / nibabel.affines.voxel_sizes(affine)
    return bool(np.abs(directions.T @ directions - np.eye(3)).max() > tolerance)


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Return `affine` with its slice axis projected onto the slice normal, which preserves the voxel volume."""
    order = np.argsort(nibabel.affines.voxel_sizes(affine).round(4), kind="stable")
    directions, triangle = np.linalg.qr(affine[:3, order])
    result = affine.astype(float)
    result[:3, order] = directions * np.diag(triangle)
    return result


def compute_max_offset(transform: np.ndarray, size: tuple[int, ...], shift: np.ndarray | int = 0) -> float:
    """Return the largest offset in voxels, over a grid of `size`, of `transform` from a translation by `shift`."""
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array((*size, 1, 1)[:3]) - 1)
    return float(np.abs(nibabel.affines.apply_affine(transform, corners) - corners - shift).max())


def is_unsheared_copy(affine: np.ndarray, sheared: np.ndarray) -> bool:
    """Return whether `affine` is `sheared` with its axes made orthogonal, which each library does differently."""
    if is_sheared(affine, 1e-3) or not is_sheared(sheared, 1e-3):
        return False
    lengths, sheared_lengths = nibabel.affines.voxel_sizes(affine), nibabel.affines.voxel_sizes(sheared)
    directions = sheared[:3, :3] / sheared_lengths
    min_cosine = abs(np.linalg.det(directions)) - 0.01  # No axis rotates or shrinks by more than the tilt.
    cosines, ratios = (affine[:3, :3] / lengths * directions).sum(0), lengths / sheared_lengths
    has_same_origin = np.abs(np.linalg.solve(sheared, affine[:, 3])[:3]).max() <= 0.5
    return bool(has_same_origin and min(*cosines, *ratios, *1 / ratios) >= min_cosine)
