"""Reproducing the papers' preprocessing from the original LA and Pancreas-CT files."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import find_objects

from common.base.errors import InputError
from common.datasets.published.slice_order import orient_label
from common.io.image import Image
from common.io.labels import read_binary_mask
from common.io.readers import read_image

LA_SPACING_MM = 0.625  # The headers say 1.
LA_PATCH_LENGTH = 112
LA_MARGIN = 15  # The published files have a random margin from 10 to 20.
PANCREAS_MARGIN = 25

ImageAndLabel = tuple[Image, Image | None]


def preprocess_original_la(image_path: Path, label_path: Path | None) -> ImageAndLabel:
    """Z-score the whole scan at `image_path`, then crop it in plane around the label at `label_path`."""
    scan = read_image(image_path, "image").array.astype(np.float32)
    scan = (scan - np.float32(scan.mean(dtype=float))) / np.float32(scan.std(dtype=float) or 1)
    if label_path is None:
        return Image(scan, None, (LA_SPACING_MM,) * 3), None
    label = read_binary_mask(label_path).array
    if label.shape != scan.shape:
        raise InputError(f"{label_path}: its size is {label.shape}, but that of {image_path.name} is {scan.shape}")
    box = _find_label_box(label, label_path)[:2]
    margins = [LA_MARGIN + math.ceil(max(LA_PATCH_LENGTH - (axis.stop - axis.start), 0) / 2) for axis in box]
    return _crop_to_box(scan, label, box, margins, LA_SPACING_MM)


def preprocess_original_pancreas(image_path: Path, label_path: Path | None) -> ImageAndLabel:
    """Resample the scan at `image_path` to 1 mm, then crop it around the label at `label_path`.

    The plan's intensity window and normalisation are applied later.
    """
    scan = read_image(image_path, "image")
    size = [round(length * spacing) for length, spacing in zip(scan.array.shape, scan.spacing_mm or (), strict=True)]

    def resample_array(array: np.ndarray, mode: str) -> np.ndarray:
        return F.interpolate(torch.from_numpy(np.ascontiguousarray(array))[None, None], size, mode=mode)[0, 0].numpy()

    values = resample_array(scan.array.astype(np.float32), "trilinear")
    if label_path is None:
        return Image(values, None, (1.0,) * 3), None
    label = resample_array(orient_label(scan, read_binary_mask(label_path).array, label_path), "nearest-exact")
    return _crop_to_box(values, label, _find_label_box(label, label_path), [PANCREAS_MARGIN] * 3, 1.0)


def _find_label_box(label: np.ndarray, path: Path) -> tuple[slice, ...]:
    if not label.any():
        raise InputError(f"{path}: is empty, so there is nothing to crop around")
    return find_objects(label)[0]


def _crop_to_box(
    scan: np.ndarray, label: np.ndarray, box: Sequence[slice], margins: Sequence[int], spacing_mm: float
) -> ImageAndLabel:
    crop = tuple(slice(max(axis.start - pad, 0), axis.stop + pad) for axis, pad in zip(box, margins, strict=True))
    return Image(scan[crop], None, (spacing_mm,) * 3), Image(label[crop])


BENCHMARK_PREPROCESSORS = {"LA": preprocess_original_la, "Pancreas-CT": preprocess_original_pancreas}
