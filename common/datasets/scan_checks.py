"""Finding the scans whose intensity scale or geometry is unlike that of the rest of their dataset."""

from collections.abc import Iterator, Sequence

import nibabel
import numpy as np

from common.datasets.statistics import CaseStatistics

MIN_SCAN_COUNT = 3
# In Hounsfield units, air and fat are below the first two values, and 90% of a scan is below the third.
AIR_HU, FAT_HU, DENSE_BONE_HU = -500, -50, 850
# MRI has arbitrary units, which normalisation removes, so a ratio is reported only if it is extreme and isolated.
MAX_RANGE_RATIO, MAX_RESCALED_COUNT = 30, 3
# The offset of both ends of the intensity range, as a fraction of the typical range.
MAX_RELATIVE_OFFSET = 0.4
MAX_GEOMETRY_RATIO = 4


def find_scan_outliers(statistics: Sequence[CaseStatistics]) -> Iterator[tuple[str, str]]:
    """Yield the case name and a warning for each outlier in `statistics`."""
    yield from _find_intensity_outliers([entry for entry in statistics if entry.intensity_percentiles])
    placeholders = _find_placeholder_geometries(statistics)
    yield from placeholders.items()
    for rank in (2, 3):
        others = [entry for entry in statistics if len(entry.size) == rank and entry.case.name not in placeholders]
        yield from _find_spacing_outliers(others)


def _find_intensity_outliers(statistics: Sequence[CaseStatistics]) -> Iterator[tuple[str, str]]:
    if len(statistics) < MIN_SCAN_COUNT:
        return
    low, tissue, high = np.transpose([entry.intensity_percentiles for entry in statistics])
    typical_low, typical_high = (np.quantile(values, 0.5, method="lower") for values in (low, high))
    is_hounsfield = (np.array([entry.min_intensity for entry in statistics]) < FAT_HU) & (tissue < DENSE_BONE_HU)
    has_air = is_hounsfield & (low < AIR_HU)
    if has_air.mean() >= 0.5:  # Padding and bone vary too much for the other criteria.
        is_outlier, scale = ~is_hounsfield, "Hounsfield units"
    else:
        ranges, typical_range = high - low, typical_high - typical_low
        offsets, limit = np.array([low - typical_low, high - typical_high]), MAX_RELATIVE_OFFSET * typical_range
        is_scaled = (ranges > MAX_RANGE_RATIO * typical_range) | (MAX_RANGE_RATIO * ranges < typical_range)
        is_shifted = (offsets > limit).all(axis=0) | (offsets < -limit).all(axis=0)
        is_outlier = np.where(is_scaled, is_scaled.sum() <= MAX_RESCALED_COUNT, is_shifted)
        is_outlier = (is_outlier & (ranges > 0) & (typical_range > 0)) | (has_air & (typical_low > FAT_HU / 2))
        scale = f"about {typical_low:.4g} to {typical_high:.4g}"
    for index in np.flatnonzero(is_outlier):
        warning = (
            f"its intensity scale ({low[index]:.4g} to {high[index]:.4g}) is unlike the rest ({scale}). "
            "Check for an offset, such as 1024, or a rescaling, and export it as the others were"
        )
        yield statistics[int(index)].case.name, warning


def _has_placeholder_geometry(entry: CaseStatistics) -> bool:
    """ITK's identity has two negative axes in RAS+ coordinates."""
    if entry.affine is None:
        return entry.spacing_mm is None or set(entry.spacing_mm) == {1}
    return np.allclose(np.abs(entry.affine), np.eye(4))


def _find_placeholder_geometries(statistics: Sequence[CaseStatistics]) -> dict[str, str]:
    """A placeholder is harmless if a scan with real geometry has the same spacing and orientation."""

    def describe_grid(entry: CaseStatistics) -> str:
        spacing = "×".join(f"{length:.2g}" for length in entry.spacing_mm or (1,) * len(entry.size))
        return f"{spacing} mm" + ("" if entry.affine is None else f", {''.join(nibabel.aff2axcodes(entry.affine))}")

    placeholders = {entry.case.name: entry for entry in statistics if _has_placeholder_geometry(entry)}
    grids = [describe_grid(entry) for entry in statistics if entry.case.name not in placeholders]
    return {
        name: f"its geometry is {'missing' if entry.affine is None else 'a placeholder (an identity affine)'}, unlike "
        f"the rest (such as {grids[0]}), so its volumes and orientation may be wrong. Restore its header"
        for name, entry in placeholders.items()
        if grids and 2 * grids.count(describe_grid(entry)) < len(grids)
    }


def _find_spacing_outliers(statistics: Sequence[CaseStatistics]) -> Iterator[tuple[str, str]]:
    """Compare the finest spacing and the largest extent, which depend least on the slice thickness and count."""
    measures = {
        entry.case.name: (min(entry.spacing_mm), np.multiply(entry.size, entry.spacing_mm).max())
        for entry in statistics
        if entry.spacing_mm and min(entry.spacing_mm) > 0
    }
    if len(measures) < MIN_SCAN_COUNT:
        return
    typical = np.median(list(measures.values()), axis=0)
    for name, (spacing, extent) in measures.items():
        if np.abs(np.log((spacing, extent) / typical)).max() > np.log(MAX_GEOMETRY_RATIO):
            warning = (
                f"its geometry (a spacing of {spacing:.4g} mm and an extent of {extent:.4g} mm) is unlike the rest "
                f"({typical[0]:.4g} and {typical[1]:.4g} mm). Check the spacing and the unit in its header"
            )
            yield name, warning
