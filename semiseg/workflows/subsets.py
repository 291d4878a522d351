"""Loading, leakage checks and provenance of a run's subsets: labeled, unlabeled, validation and test."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from common.base.errors import InputError
from common.data.cache import CachedDataset, PreprocessedCase
from common.data.leakage import (
    DatasetSubsets,
    check_held_out,
    check_initial_weights,
    describe_unknown_cases,
    measure_exposures,
    remove_held_out_duplicates,
)
from common.datasets.case import Case, Split
from common.datasets.corrections import add_corrections, find_corrections
from common.datasets.index import DatasetIndex
from common.datasets.ranges import count_class_voxels, create_scan_ranges, merge_ranges
from common.datasets.splitting import Exposure, split_cases
from common.datasets.time_series import exclude_time_series
from common.metrics.aggregation import choose_unit
from common.schemas.provenance import ConnectedStructure, Provenance, TrainingRanges
from common.settings import TrainingSettings

logger = logging.getLogger("semiseg")


def split_dataset(index: DatasetIndex, dataset: CachedDataset, settings: TrainingSettings) -> Split:
    """Split the cases of `index`. The automatic hold-out takes no correction and no label that was trained on."""
    directory = settings.corrections_dir
    if directory and not directory.is_dir():
        raise InputError(f"corrections_dir: there is no directory {directory}.")
    corrections, warnings = find_corrections(directory, index.cases) if directory else ({}, [])

    def find_exposures(cases: Sequence[Case]) -> dict[str, Exposure]:
        model = settings.model
        exposures = measure_exposures(dataset.load(cases, index.errors), model.provenance) if model else {}
        return exposures | dict.fromkeys(corrections, Exposure.LABEL)

    index = exclude_time_series(index)
    for warning in [*index.warnings, *warnings]:
        logger.info("Note: %s.", warning)
    return add_corrections(split_cases(index, settings, find_exposures), corrections)


def load_subsets(dataset: CachedDataset, split: Split, settings: TrainingSettings) -> DatasetSubsets:
    """Load the cases of `split` through `dataset`. Unlabelled cases are skipped unless `settings` needs them."""
    cases_by_subset = (split if settings.needs_unlabeled else replace(split, unlabeled=[])).subsets
    scans = iter(dataset.load([case for cases in cases_by_subset.values() for case in cases], split.errors))
    subsets = {name: [next(scans) for _ in cases] for name, cases in cases_by_subset.items()}
    return subsets if split.is_listed else remove_held_out_duplicates(subsets)


def check_subsets(subsets: DatasetSubsets, settings: TrainingSettings) -> list[str]:
    """Raise `InputError` before training if `subsets` cannot be scored validly, and return notes for the summary."""

    def describe_fingerprints(subset: str, role: str) -> dict[str, str]:
        return {key: f"is the {role} scan {scan.name}" for scan in subsets[subset] for key in scan.fingerprints}

    if settings.model:
        check_initial_weights(subsets, settings.model.provenance, settings.fold)
    training = describe_fingerprints("unlabeled", "training") | describe_fingerprints("labeled", "training")
    validation = describe_fingerprints("validation", "validation")
    check_held_out(subsets["validation"], training, fold=None)
    choose_unit(settings.unit, {scan.name: scan.spacing_mm for scan in subsets["test"]})
    notes = describe_unknown_cases(settings.model.provenance) if settings.model else []
    return notes + check_held_out(subsets["test"], validation | training, settings.fold)


def measure_ranges(subsets: DatasetSubsets, settings: TrainingSettings) -> TrainingRanges:
    """Return the ranges of the training scans in `subsets`, merged with those of the initial weights in `settings`."""

    def measure_scan(scan: PreprocessedCase, has_label: bool) -> TrainingRanges:
        grid, label = scan.grid, scan.native_label
        size = [grid.reoriented_size[grid.axes.index(axis)] for axis in range(len(grid.axes))]
        voxels = count_class_voxels(label.numpy(), settings.plan.num_classes) if has_label and label is not None else []
        is_spacing_ignored = settings.plan.ignore_identity_affine and grid.spacing_mm is None
        return create_scan_ranges(size, None if is_spacing_ignored else scan.spacing_mm, scan.intensities, voxels)

    ranges = [measure_scan(scan, name == "labeled") for name in ("labeled", "unlabeled") for scan in subsets[name]]
    return merge_ranges([*ranges, settings.model.provenance.ranges] if settings.model else ranges)


def create_provenance(
    subsets: DatasetSubsets,
    settings: TrainingSettings,
    iteration: int,
    ranges: TrainingRanges,
    connected_structures: tuple[ConnectedStructure, ...],
) -> Provenance:
    """Return the provenance of weights trained on `subsets` up to `iteration`, with that of the initial weights.

    `ranges` is from `measure_ranges`, and `connected_structures` from `ConnectivityEvidence`.
    """
    initial = settings.model
    # A labelled patient's unlabelled scans must not be scored later either.
    patients = {scan.patient for scan in subsets["labeled"]} - {None}
    related = [scan for scan in subsets["unlabeled"] if scan.patient in patients]
    subsets = subsets | {"labeled": subsets["labeled"] + related}

    def collect_fingerprints(subset: str, field: str) -> tuple[str, ...]:
        inherited = getattr(initial.provenance, field) if initial else ()
        return tuple(sorted({*inherited, *(key for scan in subsets[subset] for key in scan.fingerprints)}))

    return Provenance(
        protocol=settings.protocol,
        largest_component=settings.largest_component,
        iteration=iteration,
        learnt_from=collect_fingerprints("labeled", "learnt_from"),
        seen_unlabeled=collect_fingerprints("unlabeled", "seen_unlabeled"),
        chosen_on=collect_fingerprints("validation", "chosen_on"),
        started_from=initial.compute_digest() if initial else None,
        custom_preprocessing=settings.custom_preprocessing,
        recipe=settings.recipe,
        ranges=ranges,
        connected_structures=connected_structures,
        has_unknown_cases=initial is not None and initial.provenance.has_unknown_cases,
    )
