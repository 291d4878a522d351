"""Reading an image file or a DICOM directory into an `Image`, with the reader chosen by suffix."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import h5py
import numpy as np

from common.base.errors import InputError, create_corrupt_file_error, summarize_error
from common.base.hashing import compute_file_digest
from common.io.backgrounds import collect_background_evidence
from common.io.declared_size import SMALL_ARRAY_BYTES, check_declared_size
from common.io.dicom import is_dicom, read_dicom
from common.io.image import MASK_WORD_PATTERN, Image, check_voxel_count
from common.io.itk_formats import read_with_itk
from common.io.nibabel_formats import read_with_nibabel
from common.io.palettes import has_label_indices, has_palette
from common.io.raster_formats import find_spacing_sidecar, read_raster

HDF5_SUFFIXES = (".h5", ".hdf5")
NIFTI_SUFFIXES = (".nii.gz", ".nii")
NIBABEL_SUFFIXES = (*NIFTI_SUFFIXES, ".hdr", ".mgz", ".mgh")
ITK_SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
TIFF_SUFFIXES = (".tif", ".tiff")
RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", *TIFF_SUFFIXES)
SUFFIXES_WITH_DATA_FILE = (".nhdr", ".mhd", ".hdr")
STACK_RATIO = 4


def get_suffix(path: Path) -> str | None:
    """Return the suffix of `path` if it has a reader, else None."""
    return next(filter(path.name.lower().endswith, READERS), None)


def read_image(path: Path, key: Literal["image", "label", "series"], has_channels: bool = False) -> Image:
    """Read the file or DICOM directory `path`.

    `key` selects the dataset of an HDF5 file, and `has_channels` says that its first axis is the channel axis.
    With the `key` "series", a file that otherwise raises `TimeSeriesError` is read with its frames on the fourth axis.
    """
    if not path.exists():
        raise InputError(f"{path}: there is no such file")
    try:
        if path.is_file() and (suffix := get_suffix(path)):
            return move_single_slice_last(READERS[suffix](path, key, has_channels))
        if path.is_dir() or is_dicom(path):
            return read_dicom(path)
    except InputError:
        raise
    except Exception as error:  # Each library raises different exceptions for a corrupt file.
        raise create_corrupt_file_error(path, summarize_error(error, -1)) from error
    raise InputError(f"{path}: is in none of the supported formats ({FORMATS})")


def has_embedded_label(path: Path) -> bool:
    """Return whether `path` is an HDF5 file that contains a label."""
    if get_suffix(path) not in HDF5_SUFFIXES:
        return False
    try:
        with h5py.File(path) as file:
            return any(re.fullmatch(MASK_WORD_PATTERN, key, re.IGNORECASE) for key in file)
    except OSError:  # `read_image` reports the error.
        return False


def describe_external_inputs(path: Path) -> list[str | bool]:
    """Return what the result of reading `path` depends on in other files, except its data file, for a cache key."""
    suffix, inputs = get_suffix(path), list[str | bool]()
    if suffix in TIFF_SUFFIXES and (sidecar := find_spacing_sidecar(path)):
        inputs.append(compute_file_digest(sidecar))
    if suffix == ".hdr" and (matrix_file := path.with_suffix(".mat")).is_file():
        inputs.append(compute_file_digest(matrix_file))
    if suffix in RASTER_SUFFIXES and has_palette(path):
        inputs.append(has_label_indices(path))
    is_lossless = suffix in (".png", ".bmp", *TIFF_SUFFIXES)
    if is_lossless and (evidence := collect_background_evidence(path)).white_count:
        inputs.append(repr(evidence))
    return inputs


def get_planar_axes(size: tuple[int, ...]) -> list[int]:
    """Return the axis order that makes a 2D image of `size` (1, x, y) or (x, 1, y) into (x, y, 1)."""
    is_planar = len(size) >= 3 and size[:3].count(1) == 1
    return sorted(range(3), key=lambda axis: is_planar and size[axis] == 1)


def move_single_slice_last(volume: Image) -> Image:
    """Return `volume` with its axes in the order that `get_planar_axes` gives."""
    axes = get_planar_axes(volume.array.shape)
    if axes[2] == 2 or volume.is_reversed:
        return volume
    matrices = (volume.affine, volume.itk_affine)
    affine, itk_affine = (None if matrix is None else matrix[:, [*axes, 3]] for matrix in matrices)
    array = volume.array.transpose(*axes, *range(3, volume.array.ndim))
    spacing_mm = volume.spacing_mm and tuple(volume.spacing_mm[axis] for axis in axes)
    return replace(volume, array=array, affine=affine, itk_affine=itk_affine, spacing_mm=spacing_mm)


def _check_hdf5_storage(path: Path, dataset: h5py.Dataset) -> None:
    """Raise `InputError` if a large `dataset` is not fully written, since HDF5 would allocate and fill all of it."""
    if dataset.nbytes <= SMALL_ARRAY_BYTES or dataset.is_virtual:
        return
    stored_bytes = dataset.id.get_storage_size()
    if dataset.chunks:
        stored_bytes = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * dataset.dtype.itemsize
    # A label can leave its background chunks unwritten.
    if dataset.nbytes > 1000 * stored_bytes or dataset.name != "/label":
        check_declared_size(path, dataset.nbytes, stored_bytes)


def _read_hdf5(path: Path, key: str, has_channels: bool) -> Image:
    with h5py.File(path) as file:
        if key not in file:
            raise InputError(f"{path}: has no dataset '{key}' (it has {', '.join(file) or 'none'})")
        check_voxel_count(path, file[key].shape)
        _check_hdf5_storage(path, file[key])
        array = file[key][()]
    has_channels = has_channels or array.ndim == 4 or len(array) == 1
    size = array.shape[1:] if has_channels else array.shape
    array = np.moveaxis(array, 0, -1) if has_channels else array
    # A stack with its few or square slices first, as ACDC's, has the axes of its NIfTI file reversed.
    is_stack = len(size) == 3 and (STACK_RATIO * size[0] <= min(size[1:]) or size[0] != size[1] == size[2])
    return Image(array.swapaxes(0, 2) if is_stack else array, is_reversed=is_stack)


# Each takes the arguments of `read_image`. The first match is used, so .seg.nrrd precedes .nrrd.
# An Analyze pair is listed by its .hdr file only. Its .img or .img.gz file, and a TIFF's .json file, are not sources.
READERS: dict[str, Callable[[Path, str, bool], Image]] = {
    **dict.fromkeys(HDF5_SUFFIXES, _read_hdf5),
    **dict.fromkeys(NIBABEL_SUFFIXES, read_with_nibabel),
    **dict.fromkeys(ITK_SUFFIXES, read_with_itk),
    **dict.fromkeys(RASTER_SUFFIXES, read_raster),
}
FORMATS = f"{', '.join(READERS)} and DICOM"
