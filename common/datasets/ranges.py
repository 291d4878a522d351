"""The ranges of size, spacing, intensities and class volumes that weights store about their training scans."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from common.datasets.loading import LoadedCase
from common.io.labels import encode_label
from common.schemas.plan import Plan
from common.schemas.provenance import TrainingRanges

SAMPLED_VOXELS = 50_000
INTENSITY_PERCENTILES = (1, 99)


def sample_intensities(image: np.ndarray) -> np.ndarray:
    """Return up to `SAMPLED_VOXELS` values of `image`, from fixed random positions."""
    if image.size <= SAMPLED_VOXELS:
        return image.ravel()
    return image.flat[np.sort(np.random.default_rng(0).integers(image.size, size=SAMPLED_VOXELS))]


def measure_intensities(image: np.ndarray) -> tuple[float, ...]:
    """Return an estimate of the `INTENSITY_PERCENTILES` of `image`."""
    return tuple(np.percentile(sample_intensities(image), INTENSITY_PERCENTILES).tolist())


def count_class_voxels(classes: np.ndarray, class_count: int) -> list[int]:
    """Return the voxel count of each foreground class in `classes`, which holds indices below `class_count`."""
    return np.bincount(classes[classes != 0], minlength=class_count)[1:class_count].tolist()


def create_scan_ranges(
    size: Sequence[int],
    spacing_mm: Sequence[float] | None,
    intensities: Sequence[float] = (),
    class_voxels: Sequence[int] = (),
) -> TrainingRanges:
    """Return the ranges of one scan with `size`, `spacing_mm`, `intensities` and a label of `class_voxels`."""
    values: dict[str, Sequence[float]] = {
        "size": sorted(size),
        "intensities": intensities,
        "class_voxels": class_voxels,
    }
    if spacing_mm:
        values["spacing_mm"] = sorted(spacing_mm)
        values["extent_mm"] = sorted(np.multiply(size, spacing_mm))
        values["class_volumes"] = [count * math.prod(spacing_mm) for count in class_voxels]
    return TrainingRanges.model_validate(
        {name: [(float(f"{value:.4g}"),) * 2 for value in row] for name, row in values.items()}
    )


def merge_ranges(ranges: Iterable[TrainingRanges]) -> TrainingRanges:
    """Return the smallest ranges that contain all of `ranges`."""
    entries, merged = list(ranges), {}
    for name in TrainingRanges.model_fields:
        columns = (list(filter(None, column)) for column in zip_longest(*(getattr(entry, name) for entry in entries)))
        merged[name] = [(min(low for low, _ in column), max(high for _, high in column)) for column in columns]
    return TrainingRanges.model_validate(merged)


def compute_training_ranges(cases: Iterable[LoadedCase], plan: Plan) -> TrainingRanges:
    """Return the ranges of `cases`, for the classes of `plan`. Only cases with a label contribute class volumes."""

    def measure_case(case: LoadedCase) -> TrainingRanges:
        class_voxels: list[int] = []
        if case.label is not None:
            classes = encode_label(case.label, case.names, plan.label_map, None)
            class_voxels = count_class_voxels(classes, plan.num_classes)
        return create_scan_ranges(case.image.shape[1:], case.spacing_mm, measure_intensities(case.image), class_voxels)

    return merge_ranges(map(measure_case, cases))
