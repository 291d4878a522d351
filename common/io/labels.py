"""Reading and validating labels."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from common.base.errors import InputError
from common.io.colour_masks import create_blur_error, find_flat_pixels
from common.io.dicom_labels import Structures, infer_grid, is_dicom_label, read_dicom_label
from common.io.image import Image
from common.io.readers import read_image
from common.schemas.label_map import MAX_LABEL_VALUE, LabelMap
from common.schemas.plan import format_default_class_name

MAX_CLASSES = 255
# Quantisation by `scl_slope` leaves label values this close to whole numbers.
WHOLE_NUMBER_TOLERANCE = 1e-3


def find_label_values(mask: np.ndarray) -> list[int]:
    """Return the non-zero values in `mask`."""
    voxels = mask.ravel(order="K")  # Memory order avoids a copy.
    return np.flatnonzero(np.bincount(voxels[voxels > 0])).tolist()


def round_to_whole_numbers(array: np.ndarray) -> np.ndarray | None:
    """Return `array` rounded, or None if a value is further than `WHOLE_NUMBER_TOLERANCE` from a whole number."""
    if array.dtype.kind != "f":
        return array if array.dtype.kind in "bui" else None
    rounded = np.rint(array)
    is_whole = np.array_equal(array, rounded) or np.allclose(array, rounded, rtol=0, atol=WHOLE_NUMBER_TOLERANCE)
    return rounded if is_whole else None


def encode_label(
    label: np.ndarray, segment_names: Mapping[int, str], label_map: LabelMap, source: object
) -> np.ndarray:
    """Convert `label` to class indices. Raise `InputError`, naming `source`, for a value that `label_map` lacks.

    Slicer calls the value N of an imported mask Segment_N. Such names are ignored, unless they are class names.
    """
    if all(name == f"Segment_{value}" and name not in (label_map.names or ()) for value, name in segment_names.items()):
        segment_names = {}
    if len(segment_names) > 1 and not label_map.names:
        raise InputError(f"{source}: names its structures, so set class_names from {list(segment_names.values())}")
    indices = label_map.get_class_indices(segment_names)
    if unknown := [segment_names.get(value, value) for value in find_label_values(label) if value not in indices]:
        expected = f"label_values is {list(label_map.values)}"
        if segment_names and label_map.names:
            expected = f"class_names is {list(label_map.names)}"
        raise InputError(f"{source}: the label has the values {unknown[:8]}, but {expected}")
    return label_map.to_indices(label, segment_names)


def read_mask(path: Path, grid: Image | None = None, structures: Structures = ()) -> Image:
    """Read the label `path` as (x, y, z) integers, with all its named segments in layer 0.

    `grid` and `structures` are arguments of `read_dicom_label`, and other formats ignore them. Names such as "class 2",
    which prediction writes for a model without class names, only repeat the values, so they are omitted.
    """
    if is_dicom_label(path):
        mask = read_dicom_label(path, grid or infer_grid([path]), structures)
    else:
        mask = _read_voxel_mask(path)
    has_default_names = all(name == format_default_class_name(value) for (_, value), name in mask.segments.items())
    return replace(mask, segments={}) if has_default_names else mask


def _read_voxel_mask(path: Path) -> Image:
    volume = read_image(path, "label")
    array = round_to_whole_numbers(np.atleast_3d(volume.array))
    if array is None:
        raise InputError(f"{path}: a label must contain only whole numbers. Resample labels by nearest neighbour")
    layers = array.reshape(*array.shape[:3], -1)
    if layers.shape[3] > 1 and not volume.segments:
        raise InputError(f"{path}: a label has one value per voxel, not colours or channels (got size {array.shape})")
    low, high = array.min(), array.max()
    is_in_range = low >= 0 and high <= MAX_LABEL_VALUE
    if not is_in_range or (high > MAX_CLASSES and len(find_label_values(array.astype(np.uint16))) > MAX_CLASSES):
        raise InputError(
            f"{path}: has values from {low:g} to {high:g}, as an intensity image does. A label has at most "
            f"{MAX_CLASSES} distinct values, from 0 to {MAX_LABEL_VALUE}"
        )
    groups = group_by_name((name, key) for key, name in volume.segments.items())
    if layers.shape[3] > 1:
        structures = {
            name: reduce(np.logical_or, (layers[..., layer] == value for layer, value in keys))
            for name, keys in groups.items()
        }
        segments = {(0, value): name for value, name in enumerate(structures, start=1)}
        return replace(volume, array=merge_structures(structures, path), segments=segments)
    label = layers[..., 0].astype(np.uint16)
    if high == 255 and _has_blurred_edges(label):
        raise create_blur_error(path)
    for (_, first_value), *others in groups.values():
        for _, value in others:
            label[label == value] = first_value
    return replace(volume, array=label, segments={keys[0]: name for name, keys in groups.items()})


def group_by_name[Entry](entries: Iterable[tuple[str, Entry]]) -> dict[str, list[Entry]]:
    """Group the named `entries` by class. Names that differ only in case or padding take the first spelling."""
    spellings: dict[str, str] = {}
    groups: dict[str, list[Entry]] = {}
    for name, entry in entries:
        groups.setdefault(spellings.setdefault(name.strip().casefold(), name), []).append(entry)
    return groups


def _has_blurred_edges(label: np.ndarray) -> bool:
    """Return whether `label` has several values between 0 and 255 that fill no area."""
    if len(find_label_values(label)) <= 3:
        return False
    corner = label[1:, 1:]
    return bool(find_flat_pixels(label)[(corner > 0) & (corner < 255)].mean() < 0.1)


def read_structure_mask(path: Path, grid: Image | None = None) -> Image:
    """Read the mask of one structure from `path`, with its stored value. A DICOM label is read on `grid`."""
    mask = read_mask(path, grid)
    if len(values := find_label_values(mask.array)) > 1:
        raise InputError(f"{path}: should outline one structure, but has the values {values[:8]}. Give each a file")
    return mask


def read_binary_mask(path: Path) -> Image:
    """Read the mask of one structure from `path`, as 0 and 1."""
    mask = read_structure_mask(path)
    return replace(mask, array=(mask.array > 0).astype(np.uint8))


def merge_structures(structures: dict[str, np.ndarray], source: Path) -> np.ndarray:
    """Merge the masks in `structures` into one label, numbered from 1. An overlap is an error that names `source`."""
    label = np.zeros_like(next(iter(structures.values())), np.uint16)
    for value, (name, mask) in enumerate(structures.items(), start=1):
        if (earlier := label[mask]).any():
            other = list(structures)[earlier.max() - 1]
            raise InputError(
                f"{source}: {other!r} and {name!r} overlap, but a voxel has one class. Subtract one of them"
            )
        label[mask] = value
    return label
