"""Rule-based planning from dataset statistics and hardware. Every proposed value has a reason for the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.datasets.pose import PoseStatistics
from common.datasets.statistics import CaseStatistics
from common.schemas.plan import MAX_LEVELS

ANISOTROPY_FOR_2D = 3
STACK_RATIO_FOR_2D = 4
CT_MINIMUM_HU = -900  # Scans with a minimum at or below this are CT.
WINDOW_MARGIN_HU = 50
# The spacing grows until the median scan fills this many patches, or a structure is this many voxels thick.
PATCHES_PER_SCAN = {2: 1.5, 3: 2.5}
MIN_THICKNESS = 5
# Scans count as aligned up to this spread of angles, in degrees. They are then rotated this far, by dimensions.
MAX_ALIGNED_SPREAD, ALIGNED_ROTATION = 25, {2: 20, 3: 15}
# Slices are smoothed with this weight if every class has this Dice between consecutive slices.
# From a weight of 0.25, even a certain prediction would be erased if it lay in one slice.
SLICE_SMOOTHING, MIN_SLICE_OVERLAP = 0.2, 0.72
# If the foreground fills less than this fraction of a small volume, a patch has at most this fraction of the volume.
SPARSE_FRACTION, SPARSE_PATCH_FRACTION = 0.01, 0.3
SPARSE_WARP_STRENGTH = 1.7
MIN_DEEPEST_LENGTH = 4
THIN_SCAN_LEVELS = 4
MAX_WINDOW_LENGTH = 512
# A training step's memory per sample, voxel and first-level channel, with a margin; and the fraction it may use.
BYTES_PER_FEATURE = 150
MEMORY_FRACTION = 0.5
DEFAULT_MINUTES = 20
# The warm-up lasts at least this many epochs of the labelled slices or volumes, within a range of iterations.
WARMUP_EPOCHS, WARMUP_ITERATIONS_RANGE = 150, {2: (600, 2400), 3: (300, 1200)}
# By number of dimensions. Patch volume, and so also step count, grows with the square root of the compute budget.
PATCH_VOXELS = {2: 96**2, 3: 44**3}  # For DEFAULT_MINUTES on a CPU.
PATCH_VOXELS_RANGE = {2: (64**2, 256**2), 3: (32**3, 112**3)}
BATCH_SIZE = {2: 6, 3: 2}
WIDTH = 16  # Fewer channels leave half of a CPU's SIMD lanes unused.
GPU_SPEEDUP, GPU_WIDTH_FACTOR = 50, 2


@dataclass
class PlanProposal:
    """Proposed setting values, and the reasons that become their comments in the config."""

    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def propose(self, name: str, value: Any, reason: str) -> None:
        """Record `value` and `reason` for the setting `name`."""
        self.values[name], self.reasons[name] = value, reason


def create_plan(
    cases: Sequence[CaseStatistics],
    memory_bytes: int,
    has_gpu: bool,
    minutes: float = DEFAULT_MINUTES,
    is_ct: bool | None = None,
) -> PlanProposal:
    """Propose settings for training on `cases` for `minutes`, with `memory_bytes` on a CPU or, if `has_gpu`, a GPU.

    `is_ct` is the modality that the dataset declares. With None, it is inferred from the intensities.
    """
    plan, labeled = PlanProposal(), [case for case in cases if case.structures]
    dims, dims_reason = _choose_dimensions(cases)
    plan.propose("in_channels", cases[0].channels, "the channel count of the scans")
    if all(case.affine is not None for case in cases):
        plan.propose("orientation", "RAS", "every scan is reoriented to these axis codes")
    else:
        plan.propose("orientation", None, "some files have no orientation")
    if is_ct is None:
        is_ct = bool(np.median([case.min_intensity for case in cases]) <= CT_MINIMUM_HU)
    _propose_normalization(plan, cases, labeled, is_ct)

    width, batch_size = WIDTH * (GPU_WIDTH_FACTOR if has_gpu else 1), BATCH_SIZE[dims]
    compute_budget = minutes / DEFAULT_MINUTES * (GPU_SPEEDUP if has_gpu else 1)
    max_voxels = int(MEMORY_FRACTION * memory_bytes / (2 * batch_size * width * BYTES_PER_FEATURE))
    voxels = min(int(np.clip(PATCH_VOXELS[dims] * math.sqrt(compute_budget), *PATCH_VOXELS_RANGE[dims])), max_voxels)
    time_limit = f"sized for {minutes:g} minutes on a {'GPU' if has_gpu else 'CPU'}"
    limit = f"sized for {memory_bytes / 1e9:.0f} GB of memory" if voxels == max_voxels else time_limit
    size = _propose_spacing(plan, cases, dims, voxels)
    is_sparse = dims == 3 and math.prod(size) <= 2 * voxels and _compute_foreground_fraction(labeled) < SPARSE_FRACTION
    if is_sparse:
        voxels, batch_size = min(int(SPARSE_PATCH_FRACTION * math.prod(size)), voxels // 2), 2 * batch_size
    patch, levels = _choose_patch(size, voxels)
    patch_limit = "a part of a scan, since the foreground is sparse" if is_sparse else limit
    reason = f"{dims_reason}; {patch_limit}. The median resampled scan is {_format_size(size)}"
    plan.propose("patch_size", patch, reason)
    if dims == 2 or is_sparse:
        _propose_window(plan, size, patch, levels)
    if dims == 2:
        _propose_slice_smoothing(plan, labeled)
    plan.propose("levels", levels, f"the deepest level keeps {MIN_DEEPEST_LENGTH} or more voxels per axis, if possible")
    plan.propose("width", width, limit)
    for subset in ("labeled", "unlabeled"):
        plan.propose(f"{subset}_batch_size", batch_size, limit)

    has_empty_slices = dims == 2 and np.median([case.labeled_slice_fraction for case in labeled]) < 0.5
    if math.prod(size) > 2 * math.prod(patch) or is_sparse or has_empty_slices:
        plan.propose("foreground_share", 0.5, "uniformly sampled patches would often contain no foreground")
    else:
        plan.propose("foreground_share", 0, "a patch covers a large fraction of a scan")
    _propose_warmup(plan, labeled, dims)
    plan.propose("max_minutes", minutes, "the time budget of this plan")
    _propose_postprocessing(plan, labeled)
    _propose_augmentation(plan, cases, dims, is_ct)
    if is_sparse:
        plan.propose("warp_strength", SPARSE_WARP_STRENGTH, "a network soon memorises a few small structures")
    return plan


def _compute_foreground_fraction(labeled: Sequence[CaseStatistics]) -> float:
    """Return the median fraction of the voxels of a scan in `labeled` that are foreground."""
    counts = [sum(structure.voxel_count for structure in case.structures.values()) for case in labeled]
    return float(np.median(np.divide(counts, [math.prod(case.size) for case in labeled])))


def _propose_window(plan: PlanProposal, size: Sequence[float], patch: Sequence[int], levels: int) -> None:
    # A 2D window is square, because slices occur in both portrait and landscape orientation.
    extents, multiple = [max(*size, *patch)] * 2 if len(size) == 2 else size, 2 ** (levels - 1)
    lengths = [min(math.ceil(extent / multiple) * multiple, MAX_WINDOW_LENGTH) for extent in extents]
    reason = f"one inference window covers a {'slice' if len(size) == 2 else 'scan'} of the median size"
    plan.propose("window_size", list(map(max, lengths, patch, strict=True)), reason)


def _propose_warmup(plan: PlanProposal, labeled: Sequence[CaseStatistics], dims: int) -> None:
    geometries = [case.create_geometry(plan.values["orientation"], by_slices=dims == 2) for case in labeled]
    sample_count = sum(math.prod(geometry.size[dims:]) for geometry in geometries)
    iterations = int(np.clip(WARMUP_EPOCHS * sample_count // BATCH_SIZE[dims], *WARMUP_ITERATIONS_RANGE[dims]))
    samples = f"{sample_count} labelled {'slice' if dims == 2 else 'volume'}(s)"
    plan.propose("warmup_iterations", iterations, f"until then, {samples} improve a model faster than pseudo-labels")


def _propose_augmentation(plan: PlanProposal, cases: Sequence[CaseStatistics], dims: int, is_ct: bool) -> None:
    pose = PoseStatistics.measure(cases, plan.values["orientation"], dims == 2)
    if dims == 3 or is_ct:
        plan.propose("rotation", ALIGNED_ROTATION[3], "in degrees. Orientation varies little in CT and between volumes")
    elif pose and pose.angle_spread <= MAX_ALIGNED_SPREAD:
        plan.propose("rotation", ALIGNED_ROTATION[2], f"in degrees. Most scans align within {pose.angle_spread:.0f}")
    else:
        plan.propose("rotation", 180, "in degrees. The scans show no common orientation")
    if plan.values["rotation"] < 45:
        plan.propose("plain_weak_view", True, "a warped patch mostly overlaps the unwarped patch")
    if pose and pose.mirror_axes:
        plan.propose(
            "mirror", list(pose.mirror_axes), "along these axes the scans are symmetric, and no class is lateral"
        )
    if is_ct:
        plan.propose("appearance_change", 0.3, "CT intensities vary little between scanners")


def _propose_slice_smoothing(plan: PlanProposal, labeled: Sequence[CaseStatistics]) -> None:
    overlaps: dict[object, list[float]] = {}
    for case in labeled:
        for slice_axis in case.create_geometry(plan.values["orientation"], by_slices=True).axes[2:]:
            for value, structure in case.structures.items():
                overlaps.setdefault(structure.name or value, []).append(structure.slice_overlaps[slice_axis])
    if (overlap := min(map(np.median, overlaps.values()), default=0)) >= MIN_SLICE_OVERLAP:
        reason = f"every class has a Dice of {overlap:.2f} or more between consecutive slices"
        plan.propose("slice_smoothing", SLICE_SMOOTHING, reason)


def _propose_postprocessing(plan: PlanProposal, labeled: Sequence[CaseStatistics]) -> None:
    has_connected_structure = any(
        case.component_count == 1 or any(structure.component_count == 1 for structure in case.structures.values())
        for case in labeled
    )
    if has_connected_structure:
        reason = "removes small, uncertain components, but only of a structure that training finds to be connected"
        plan.propose("largest_component", "auto", reason)
    else:
        plan.propose("largest_component", False, "no labelled structure is one connected component")


def _format_size(size: Sequence[float]) -> str:
    return "×".join(f"{length:.3g}" if length < 100 else f"{length:.0f}" for length in size)


def _choose_dimensions(cases: Sequence[CaseStatistics]) -> tuple[int, str]:
    if len(cases[0].size) == 2:
        return 2, "2D, since the scans are 2D"
    if all(case.spacing_mm for case in cases):
        _, in_plane, through_plane = np.median([sorted(case.spacing_mm or ()) for case in cases], axis=0)
        if through_plane >= ANISOTROPY_FOR_2D * in_plane:
            return 2, f"2D, since the slice spacing is {through_plane / in_plane:.1f} times the in-plane spacing"
    elif np.median([min(case.size[:2]) / case.size[2] for case in cases]) >= STACK_RATIO_FOR_2D:
        return 2, "2D, since the scans have few slices"
    return 3, "3D, since the slices are thin"


def _propose_normalization(
    plan: PlanProposal, cases: Sequence[CaseStatistics], labeled: Sequence[CaseStatistics], is_ct: bool
) -> None:
    if is_ct and cases[0].channels == 1:
        low, high = np.percentile(np.concatenate([case.foreground_values for case in labeled]), (0.5, 99.5))
        plan.propose("normalization", "window", "the intensities are Hounsfield units, which are comparable in all CTs")
        window = [round(low) - WINDOW_MARGIN_HU, round(high) + WINDOW_MARGIN_HU]
        plan.propose("intensity_window", window, f"99% of the foreground voxels, with a {WINDOW_MARGIN_HU} HU margin")
    elif is_ct:
        plan.propose("normalization", "zscore", "the scans have several channels, which one window would not fit")
    else:
        plan.propose("normalization", "zscore", "the scans are not CT, so their intensity scale can vary")


def _propose_spacing(plan: PlanProposal, cases: Sequence[CaseStatistics], dims: int, voxels: int) -> list[float]:
    """Propose a spacing for patches of `voxels` voxels, and return the median scan size at that spacing."""
    geometries = [case.create_geometry(plan.values["orientation"], by_slices=dims == 2) for case in cases]
    has_spacing = all(geometry.spacing_mm for geometry in geometries)  # Otherwise lengths are in voxels.
    spacings = np.array([geometry.spacing_mm if has_spacing else [1.0] * len(geometry.size) for geometry in geometries])
    extent = np.median(spacings[:, :dims] * [geometry.size[:dims] for geometry in geometries], axis=0)
    median = np.median(spacings[:, :dims], axis=0)
    thicknesses: dict[object, list[float]] = {}
    for case, case_spacing in zip(cases, spacings, strict=True):
        for value, structure in case.structures.items():
            thicknesses.setdefault(structure.name or value, []).append(structure.thickness * case_spacing.min())
    coarsest = min(np.median(values) for values in thicknesses.values()) / MIN_THICKNESS
    finest = median.min()
    while finest * 1.02 <= coarsest and np.prod(extent / np.maximum(median, finest)) > PATCHES_PER_SCAN[dims] * voxels:
        finest *= 1.02
    spacing = [float(f"{value:.4g}") for value in np.maximum(median, finest)]
    if not has_spacing:
        plan.propose("spacing", None, "some files have no spacing")
        if finest > 1:
            plan.propose("coarsening", spacing[0], "the downsampling factor, for a larger field of view")
    elif finest > median.min():
        reason = f"coarser than the median, {_format_size(median.tolist())} mm, for a larger field of view"
        plan.propose("spacing", spacing, reason)
    else:
        plan.propose("spacing", spacing, "the median, in mm")
    return (extent / spacing).tolist()


def _choose_patch(size: Sequence[float], voxels: int) -> tuple[list[int], int]:
    """Shorten the longest axes of `size` to fit `voxels`. Return that patch size and the level count it allows."""
    longest = math.ceil(max(size))
    while math.prod(min(length, longest) for length in size) > voxels:
        longest -= 1
    lengths = [min(length, longest) for length in size]
    halvings = sorted(math.floor(math.log2(max(length, 1) / MIN_DEEPEST_LENGTH)) for length in lengths)
    # One short axis must not limit the receptive field along the others.
    levels = int(np.clip(max(halvings[0] + 1, min(halvings[1] + 1, THIN_SCAN_LEVELS)), 2, MAX_LEVELS))
    multiple = 2 ** (levels - 1)
    patch = [max(round(length / multiple), 2) * multiple for length in lengths]
    while math.prod(patch) > voxels and max(patch) > 2 * multiple:
        patch[int(np.argmax(patch))] -= multiple
    return patch, levels
