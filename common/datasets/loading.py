"""Loading the files of a case into one image and one label on the same grid, for every command."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.mask_detection import is_mask_like
from common.io.alignment import AlignmentError, align_to_image, resample_to_image
from common.io.arrays import copy_to_c_order
from common.io.dicom_labels import is_dicom_label
from common.io.image import Image
from common.io.label_info import read_segment_names
from common.io.labels import group_by_name, merge_structures, read_mask, read_structure_mask
from common.io.readers import read_image

UNNAMED_STRUCTURE = "foreground"
# Every reader starts its warnings about a header with this.
HEADER_WARNING_PREFIX = "its header"


@dataclass(frozen=True)
class LoadedCase:
    """A case in the voxel order of its first file. Its `size` has two axes for a single slice, else three.

    Args:
        image: The intensities as float32, of shape (channels, *size).
        affine: The transform from voxel indices to RAS+ coordinates in millimetres.
        spacing_mm: The voxel spacing.
        warnings: Problems found in the headers, and conversions that were applied.
        is_reversed: Whether the file stores the three spatial axes in reverse order.
        label: The label values as stored, of shape `size`.
        names: The segment name of each label value, if the files have names.
    """

    image: np.ndarray
    affine: np.ndarray | None
    spacing_mm: tuple[float, ...] | None
    warnings: tuple[str, ...]
    is_reversed: bool
    label: np.ndarray | None = None
    names: dict[int, str] = field(default_factory=dict)

    @property
    def has_header_warning(self) -> bool:
        """Whether `warnings` has a header problem, and not only conversions."""
        return any(warning.startswith(HEADER_WARNING_PREFIX) for warning in self.warnings)


def load_case(case: Case, channels: int | None = None, decoded: Image | None = None) -> LoadedCase:
    """Read and validate the files of `case`.

    `channels` is the model's channel count, which determines whether a third axis contains slices or channels.
    `decoded` is an image in memory that replaces the file `case.image`.
    """
    mask = None
    if case.benchmark_preprocessor:
        # This imports PyTorch, which checking a directory does not need.
        from common.datasets.published.originals import BENCHMARK_PREPROCESSORS

        volume, mask = BENCHMARK_PREPROCESSORS[case.benchmark_preprocessor](case.image, case.crop_label)
    else:
        volume = _read_image(case.image, 1 if case.extra_channels else channels, decoded)
    size = volume.array.shape[: 2 if volume.array.shape[2] == 1 else 3]
    warnings = list(volume.warnings)
    images = [_convert_to_float(volume.array, case.image)]
    images += [_read_channel(path, volume, case, warnings) for path in case.extra_channels]
    image = np.concatenate(images) if len(images) > 1 else images[0]
    label, names = _read_label(case, volume, mask, warnings) if case.label else (None, {})
    label = None if label is None else copy_to_c_order(label, label.dtype).reshape(size)
    image, spacing_mm = image.reshape(-1, *size), volume.spacing_mm and volume.spacing_mm[: len(size)]
    return LoadedCase(
        image, volume.affine, spacing_mm, tuple(dict.fromkeys(warnings)), volume.is_reversed, label, names
    )


def _read_image(path: Path, channels: int | None, decoded: Image | None = None) -> Image:
    """Read `path`, or take `decoded`, as (x, y, z, channels)."""
    volume = decoded or read_image(path, "image", (channels or 1) > 1)
    array = volume.array
    if array.ndim < 2 or array.dtype.kind not in "buif":
        raise InputError(f"{path}: expected real numbers in 2D or 3D, got {array.dtype} of size {array.shape}")
    array = array[:, :, None] if array.ndim == 2 or array.shape[2:] == (channels,) else array
    return replace(volume, array=array.reshape(*array.shape[:3], -1))


def _convert_to_float(array: np.ndarray, path: Path) -> np.ndarray:
    channels = np.moveaxis(array.reshape(*array.shape[:3], -1), -1, 0)
    image = copy_to_c_order(channels[0] if len(channels) == 1 else channels, np.float32).reshape(channels.shape)
    if array.dtype.kind == "f":
        image += 0  # Converts -0.0 to 0.0, because their bytes give different fingerprints.
        is_finite = np.isfinite(image)
        if not is_finite.all():
            image[~is_finite] = image[is_finite].min() if is_finite.any() else 0
    if image.min() == image.max():
        raise InputError(f"{path}: every voxel has the value {image.flat[0]:g}, so there is nothing to segment")
    return image


def _read_channel(path: Path, image: Image, case: Case, warnings: list[str]) -> np.ndarray:
    """Read `path` as (channels, x, y, z) on the grid of `image`, and append to `warnings`."""
    channel = _read_image(path, 1)
    warnings += channel.warnings
    with suppress(AlignmentError):
        return _convert_to_float(align_to_image(channel, image, may_be_cropped=False), path)
    channel = replace(channel, array=np.moveaxis(_convert_to_float(channel.array, path), 0, -1))
    warnings.append("a channel is on another grid than the first, and was resampled onto it")
    return _convert_to_float(_align(channel, image, path, case, resample_to_image), path)


def _read_label(case: Case, image: Image, mask: Image | None, warnings: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Return the label on the grid of `image` and its names by value, and append to `warnings`."""
    assert case.label is not None
    if not all(name and is_dicom_label(path) for name, path in case.structures):
        return _read_structures(case, image, warnings)
    mask = mask or read_mask(case.label, image, case.structures)
    warnings += mask.warnings
    label = _align(mask, image, case.label, case)
    if label.max() > 200 and not is_mask_like(label):  # An 8-bit scan stays under the limit on values.
        raise InputError(f"{case.label}: its values change from voxel to voxel, as those of an intensity image do")
    return label, {value: name.strip() for (_, value), name in mask.segments.items()} or read_segment_names(case.label)


def _read_structures(case: Case, image: Image, warnings: list[str]) -> tuple[np.ndarray, dict[int, str]]:
    """Merge the mask files of `case`, taking the union of those with the same name."""
    assert case.label is not None
    groups, masks, stored_value = group_by_name(case.structures), {}, 0
    for name, paths in groups.items():
        union = np.zeros_like(image.array[..., 0] if image.array.ndim > 3 else image.array, bool)
        for path in paths:
            mask = read_structure_mask(path, image)
            union |= _align(mask, image, path, case) > 0
            stored_value = stored_value or int(mask.array.max())
            warnings += mask.warnings
        masks[name or UNNAMED_STRUCTURE] = union
        if len(paths) > 1:
            warnings.append(f"several mask files were merged into {f'the class {name!r}' if name else 'one class'}")
    if list(groups) == [""]:  # The value must match that of the cases with one mask file.
        return masks[UNNAMED_STRUCTURE] * np.uint16(stored_value), {}
    return merge_structures(masks, case.label.parent), dict(enumerate(masks, start=1))


def _align(
    volume: Image, image: Image, path: Path, case: Case, align: Callable[[Image, Image], np.ndarray] = align_to_image
) -> np.ndarray:
    try:
        return align(volume, image)
    except AlignmentError as error:
        raise InputError(f"{path}: does not overlay {case.image.name}: {error}. Export it on that grid") from error


def check_not_mask(case: Case, loaded: LoadedCase) -> None:
    """Raise `InputError` if `case` is unlabelled and the image in `loaded` looks like a mask."""
    if not case.label and is_mask_like(loaded.image):
        raise InputError(f"{case.image}: looks like a mask. Rename it to its scan's name plus _seg, or remove it")


def compute_fingerprint(image: np.ndarray) -> str:
    """Hash the sorted values of `image`, which no format or axis order changes, scaled so that ACDC's layouts agree."""
    values = np.sort(image, axis=None)
    values -= values[0]
    values /= values[-1]
    return hashlib.sha256(values.data).hexdigest()
