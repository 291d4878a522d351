"""Warnings about a predicted mask that is empty, or unlike the labels that the model was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from common.schemas.plan import Plan, format_default_class_name
from common.schemas.provenance import Provenance, TrainingRanges

# A volume is implausible beyond this ratio to the range of many labels. The margin is divided by the label count.
MAX_VOLUME_RATIO, FEW_LABELS_MARGIN = 2, 6
MAX_REMOVED_FRACTION = 0.25


@dataclass(frozen=True)
class VolumeRange:
    """The `predicted` volume of a class, and its range from `low` to `high` in `label_count` training labels."""

    predicted: float
    low: float
    high: float
    unit: str
    label_count: int

    @property
    def nearest_plausible(self) -> float:
        ratio = _compute_max_ratio(self.high / self.low if self.low else 1, max(self.label_count, 1))
        return min(max(self.predicted, self.low / ratio), self.high * ratio)


def find_mask_warnings(
    class_voxels: Sequence[int],
    removed_voxels: int,
    spacing_mm: Sequence[float] | None,
    plan: Plan,
    provenance: Provenance | None,
) -> list[str]:
    """Return the reasons to distrust a mask.

    Args:
        class_voxels: The voxel count of each foreground class in the mask.
        removed_voxels: The voxel count that post-processing removed.
        spacing_mm: The spacing of the scan, if it has one.
        plan: The class names.
        provenance: The class volumes of the training labels, if there are weights.
    """
    if not any(class_voxels):
        return ["the mask is empty"]
    warnings = []
    if (removed_fraction := removed_voxels / (removed_voxels + sum(class_voxels))) > MAX_REMOVED_FRACTION:
        warnings.append(f"largest_component removed {removed_fraction:.0%} of the predicted voxels")
    if provenance:
        warnings += find_volume_warnings(class_voxels, spacing_mm, plan, provenance.ranges, len(provenance.learnt_from))
    return warnings


def find_volume_warnings(
    class_voxels: Sequence[int],
    spacing_mm: Sequence[float] | None,
    plan: Plan,
    ranges: TrainingRanges,
    label_count: int,
) -> list[str]:
    """Return a warning for each class of `plan` with an implausible volume.

    `class_voxels` at `spacing_mm` are compared with `ranges`, which come from `label_count` labels.
    """
    names = plan.class_names or map(format_default_class_name, plan.label_values[1:])
    warnings = []
    for name, volume in zip(names, compare_volumes(class_voxels, spacing_mm, ranges, label_count), strict=False):
        if volume.predicted != volume.nearest_plausible:
            actual = f"has {_format_volume(volume.predicted)} {volume.unit}" if volume.predicted else "is missing"
            expected = f"{_format_volume(volume.low)} to {_format_volume(volume.high)} {volume.unit}"
            warnings.append(f"{name} {actual}, but the training labels have {expected}")
    return warnings


def compare_volumes(
    class_voxels: Sequence[int], spacing_mm: Sequence[float] | None, ranges: TrainingRanges, label_count: int
) -> list[VolumeRange]:
    """Return the volumes of `class_voxels` at `spacing_mm` with `ranges`, which come from `label_count` labels."""
    unit, voxel_volume, limits = "voxels", 1.0, ranges.class_voxels
    if spacing_mm and ranges.class_volumes and len(spacing_mm) == len(ranges.spacing_mm):
        unit, scale = ("ml", 1000) if len(spacing_mm) == 3 else ("mm²", 1)
        voxel_volume = math.prod(spacing_mm) / scale
        limits = tuple((low / scale, high / scale) for low, high in ranges.class_volumes)
    return [
        VolumeRange(count * voxel_volume, low, high, unit, label_count)
        for count, (low, high) in zip(class_voxels, limits, strict=False)
    ]


def _compute_max_ratio(spread: float, label_count: int) -> float:
    """The range of few labels is too narrow, and more so if its ends differ by a large ratio, `spread`."""
    return (MAX_VOLUME_RATIO + FEW_LABELS_MARGIN / label_count) * spread ** (1 / label_count)


def _format_volume(volume: float) -> str:
    return f"{volume:.3g}" if volume < 100 else f"{volume:.0f}"
