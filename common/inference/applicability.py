"""Checks that a model's plan can apply to a scan. They run before resampling, and read only a sample of the voxels."""

from collections.abc import Sequence

import numpy as np

from common.datasets.ranges import INTENSITY_PERCENTILES, sample_intensities
from common.schemas.plan import Plan
from common.schemas.provenance import TrainingRanges

# The ratios to the training scans from which a scan is rejected. Thick slices and uncropped scans stay below them.
MAX_SPACING_RATIO, MAX_EXTENT_RATIO, MAX_INTENSITY_RATIO = 5, 8, 10
# In Hounsfield units, fat and air are below this. Scans that are windowed, offset or z-scored have no such values.
NEGATIVE_HU = -15
AIR_HU, FAT_HU = -500, -100
# The values of soft tissue without the rescale intercept, and the fraction of voxels from which it is recognised.
OFFSET_TISSUE_RANGE, OFFSET_TISSUE_FRACTION = (900, 1200), 0.05
# Format 1 stores no intensities. A window like these was set for scans that were windowed already.
DISPLAY_WINDOWS = ((0, 1), (0, 255))


def format_lengths(lengths: Sequence[float]) -> str:
    """Return `lengths` as text, such as 0.7×0.7×5."""
    return "×".join(f"{length:.4g}" if length < 1000 else f"{length:.0f}" for length in lengths)


def find_geometry_error(
    size: Sequence[int], spacing_mm: Sequence[float], plan: Plan, ranges: TrainingRanges
) -> str | None:
    """Return why a scan of `size` and `spacing_mm` is too unlike `ranges`, or else `plan`. Return None if it is not."""
    spacing, extent = np.sort(spacing_mm), np.multiply(size, spacing_mm)
    if ranges.spacing_mm:
        finest, coarsest = np.transpose(ranges.spacing_mm)
        is_too_large = extent.max() >= MAX_EXTENT_RATIO * np.max(ranges.extent_mm)
        # A finer spacing alone is harmless, because it is downsampled. So is a small crop.
        is_too_small = MAX_SPACING_RATIO * spacing[0] <= finest[0] and (
            MAX_SPACING_RATIO * extent.min() <= ranges.extent_mm[0][1]
        )
        longest = format_lengths([high for _, high in ranges.extent_mm])
        expected = (
            f"the training scans have spacings from {format_lengths(finest)} to {format_lengths(coarsest)} mm "
            f"and extents of up to {longest} mm"
        )
    elif plan.spacing:
        coarsest = np.sort(plan.spacing) * plan.coarsening
        is_too_large = spacing[-1] >= MAX_SPACING_RATIO**2 * coarsest[-1]
        is_too_small = MAX_SPACING_RATIO * extent.max() <= coarsest[0] * min(plan.patch_size)
        expected = f"the model is planned for a spacing of {format_lengths(plan.spacing)} mm"
    else:
        return None
    # The slice spacing varies too much between protocols, so only the spacing within a slice is compared.
    if is_too_large or is_too_small or spacing[1] >= MAX_SPACING_RATIO * coarsest[1]:
        return (
            f"its spacing is {format_lengths(spacing_mm)} mm and its extent {format_lengths(extent.tolist())} mm, but "
            f"{expected}. Correct the spacing or the unit in its header, or use a model trained on such scans"
        )
    return None


def find_intensity_error(image: np.ndarray, plan: Plan, ranges: TrainingRanges) -> str | None:
    """Return why the values of `image` are not on the scale that `plan` and `ranges` require, or None if they are."""
    if plan.in_channels > 1 or not (plan.intensity_window or plan.normalization == "none"):
        return None
    values = sample_intensities(image)
    actual = f"its values range from {values.min():.4g} to {values.max():.4g}"
    if _expects_hounsfield_units(plan, ranges):
        if _has_hounsfield_units(values):
            return None
        return (
            f"{actual} and are not Hounsfield units, which this CT model requires. It may be windowed, normalised or "
            "offset by 1024. Export it again from the original DICOM, with the rescale slope and intercept applied"
        )
    if ranges.intensities:
        (lowest, _), (_, highest) = ranges.intensities
        low, high = np.percentile(values, INTENSITY_PERCENTILES)
        narrowest = ranges.intensities[1][0] - ranges.intensities[0][1]
        if (
            low < AIR_HU < NEGATIVE_HU < lowest
            or high - low > MAX_INTENSITY_RATIO * (highest - lowest) > 0
            or MAX_INTENSITY_RATIO * np.ptp(values) < narrowest
        ):
            return (
                f"{actual}, but most values of the training scans are from {lowest:g} to {highest:g}, and the "
                f"normalization '{plan.normalization}' does not correct that. Scale it as the training scans were"
            )
    return None


def _expects_hounsfield_units(plan: Plan, ranges: TrainingRanges) -> bool:
    if ranges.intensities:
        return plan.intensity_window is not None and ranges.intensities[0][0] < NEGATIVE_HU
    return plan.normalization == "window" and plan.intensity_window not in DISPLAY_WINDOWS


def _has_hounsfield_units(values: np.ndarray) -> bool:
    """Padding outside the field of view can stay negative in an offset scan, so its tissue is examined too."""
    tissue_count = np.count_nonzero((values > OFFSET_TISSUE_RANGE[0]) & (values < OFFSET_TISSUE_RANGE[1]))
    negative_count = np.count_nonzero((values > values.min()) & (values < FAT_HU))
    is_offset = tissue_count > OFFSET_TISSUE_FRACTION * len(values) > 10 * negative_count
    return bool(values.min() < NEGATIVE_HU and not is_offset)
