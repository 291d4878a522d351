"""Aligning one image to the voxel grid of another."""

from contextlib import suppress

import nibabel
import numpy as np
from scipy import ndimage

from common.base.errors import InputError
from common.io.affines import compute_max_offset, is_unsheared_copy
from common.io.image import Image

# A channel shares the first channel's field of view if it covers this fraction of it.
MIN_CHANNEL_COVERAGE = 0.75


class AlignmentError(InputError):
    """Two images are not on one voxel grid. The message gives the reason, and the caller adds the file names."""


def align_to_image(volume: Image, grid: Image, may_be_cropped: bool = True) -> np.ndarray:
    """Return the array of `volume` as (x, y, z) on the voxels of `grid`, or raise `AlignmentError`.

    With `may_be_cropped`, a smaller `volume` is zero-padded. Unless both have an affine, only sizes are compared.
    """
    array, size = np.atleast_3d(volume.array), np.atleast_3d(grid.array).shape[:3]
    if volume.affine is not None and grid.affine is not None:
        *preferred, last = _list_transforms(volume, grid)
        for transform in preferred:
            with suppress(AlignmentError):
                return _apply_transform(array, transform, size, may_be_cropped)
        return _apply_transform(array, last, size, may_be_cropped)
    if volume.is_reversed != grid.is_reversed and array.shape[:3] != size:
        array = array.swapaxes(0, 2)
    if array.shape[:3] != size:
        raise AlignmentError(f"their sizes are {np.atleast_3d(volume.array).shape[:3]} and {size}")
    return array


def _list_transforms(volume: Image, grid: Image) -> list[np.ndarray]:
    """Return the transforms from the indices of `volume` to those of `grid` that the headers allow, best first."""
    assert volume.affine is not None
    assert grid.affine is not None
    transforms = [np.linalg.solve(grid.affine, volume.affine)]
    if volume.itk_affine is not None or grid.itk_affine is not None:
        source, target = (image.affine if image.itk_affine is None else image.itk_affine for image in (volume, grid))
        transforms.append(np.linalg.solve(np.asarray(target), np.asarray(source)))
        # ITK writes a qform, so a file without one was made from the other file's sform.
        is_one_sided = volume.itk_affine is None or grid.itk_affine is None
        if is_one_sided and not (volume.is_sform_only or grid.is_sform_only):
            transforms.reverse()  # ITK's transform wins a tie.
            transforms.sort(key=_is_reorientation)
    if is_unsheared_copy(volume.affine, grid.affine) or is_unsheared_copy(grid.affine, volume.affine):
        transforms.append(np.eye(4))
    return transforms


def _is_reorientation(transform: np.ndarray) -> bool:
    return not np.array_equal(nibabel.io_orientation(transform), [[0, 1], [1, 1], [2, 1]])


def _apply_transform(
    array: np.ndarray, transform: np.ndarray, size: tuple[int, ...], may_be_cropped: bool
) -> np.ndarray:
    """Permute, flip and pad `array` to `size`, if `transform` does no more than that."""
    stored_size, orientation = array.shape[:3], nibabel.io_orientation(transform)
    transform = transform @ nibabel.orientations.inv_ornt_aff(orientation, array.shape)
    array = nibabel.apply_orientation(array, orientation)
    padding = np.subtract(size, array.shape[:3])
    start = np.rint(transform[:3, 3]).clip(0, padding.clip(0)).astype(int)
    if (max_offset := compute_max_offset(transform, array.shape, start)) > 0.5:
        raise AlignmentError(f"their grids are up to {max_offset:.1f} voxels apart")
    if may_be_cropped and padding.any() and padding.min() >= 0:
        array = np.pad(array, np.stack([start, padding - start], axis=1))
    if array.shape[:3] != size:
        raise AlignmentError(f"their sizes are {stored_size} and {size}")
    return array


def resample_to_image(volume: Image, grid: Image) -> np.ndarray:
    """Interpolate `volume`, of shape (x, y, z, channels), linearly onto `grid`, or raise `AlignmentError`.

    Voxels of `grid` outside `volume` take its minimum.
    """
    if volume.affine is None or grid.affine is None:
        raise AlignmentError(f"their sizes are {volume.array.shape[:3]} and {grid.array.shape[:3]}")
    transform, size = np.linalg.solve(volume.affine, grid.affine), grid.array.shape[:3]
    field_of_view = np.ones(volume.array.shape[:3], np.uint8)
    is_covered = ndimage.affine_transform(field_of_view, transform, output_shape=size, order=0, mode="grid-constant")
    if (coverage := is_covered.mean()) < MIN_CHANNEL_COVERAGE:
        raise AlignmentError(f"it covers only {coverage:.0%} of that field of view")
    channels = [
        ndimage.affine_transform(channel, transform, output_shape=size, order=1, mode="nearest")
        for channel in np.moveaxis(volume.array, -1, 0)
    ]
    return np.where(is_covered[..., None], np.stack(channels, -1), volume.array.min())
