"""Splitting cases into the labelled, unlabelled, validation and test subsets."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from typing import Annotated, Literal

from pydantic import BeforeValidator

from common.base.errors import InputError
from common.base.validation import Names, NonNegativeInt, PositiveInt, StrictModel, UserPath
from common.datasets.case import Case, Split, find_patient_overlaps, group_by_patient, require_labels
from common.datasets.discovery.patients import collect_grouping_warnings, find_case
from common.datasets.index import DatasetIndex
from common.datasets.published.lists import LIST_NAMES, read_benchmark_split
from common.datasets.time_series import exclude_time_series

FOLD_COUNT = 5
MIN_PATIENTS_TO_HOLD_OUT = 8


class Exposure(IntEnum):
    """How much of a scan the initial weights have seen."""

    NONE = 0
    IMAGE = 1
    LABEL = 2


FindExposures = Callable[[Sequence[Case]], Mapping[str, Exposure]]  # By case name. A missing name means NONE.


class HoldoutOptions(StrictModel):
    """The settings that select the held-out cases."""

    split: Literal["standard", "folds", "coranet", "patients", "studies"] = "standard"
    fold: NonNegativeInt | Literal["all"] | None = None
    test_cases: Names = ()
    validation_cases: Names = ()
    patients: tuple[Names, ...] = ()

    def uses_benchmark_lists(self, index: DatasetIndex) -> bool:
        """Return whether the dataset `index` is split by a published dataset's lists, and not by patient."""
        return index.benchmark_dataset is not None and self.split != "patients" and self.fold != "all"


class SplitOptions(HoldoutOptions):
    """The settings that assign every case to a subset."""

    num_labeled: Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == "all" else value)] = None
    num_validation: NonNegativeInt = 0
    corrections_dir: UserPath | None = None


def split_cases(index: DatasetIndex, options: SplitOptions, find_exposures: FindExposures | None = None) -> Split:
    """Assign the cases of `index` to subsets according to `options`. The automatic hold-out calls `find_exposures`.

    Unlabelled time series are in no subset.
    """
    if not options.uses_benchmark_lists(index):
        return _select_labeled(*_split_by_patient(exclude_time_series(index), options, find_exposures), options)
    listed = _split_by_lists(index, options, LIST_NAMES)
    _require_disjoint_patients({"training": listed.labeled, "validation": listed.validation, "test": listed.test})
    split = _select_labeled(list(group_by_patient(listed.labeled).values()), listed, options)
    require_labels(split.labeled + split.validation + split.test)
    return replace(split, benchmark=None) if options.num_validation else split


def select_test_cases(index: DatasetIndex, options: HoldoutOptions) -> Split:
    """Select the test cases. If neither `index` nor `options` names any, use all labelled cases, as unlisted."""
    if options.uses_benchmark_lists(index):
        split = _split_by_lists(index, options, ("test",))
    elif isinstance(options.fold, int) or options.test_cases or index.declared.get("test"):
        split = replace(_split_by_patient(index, options)[1], unlabeled=[], is_listed=True)
    else:
        split = Split([], [], [], [case for case in index.cases if case.label], errors=index.errors, is_listed=False)
    if not split.test:
        raise InputError("dataset_dir: there is no labelled test case to score.")
    require_labels(split.test)
    return split


def _split_by_lists(index: DatasetIndex, options: HoldoutOptions, list_names: Sequence[str]) -> Split:
    assert index.benchmark_dataset is not None
    assert options.fold != "all"
    if options.test_cases or options.validation_cases:
        raise InputError("test_cases, validation_cases: this dataset has lists. Edit those, or add --split patients.")
    split = read_benchmark_split(index.benchmark_dataset, options.split, options.fold, list_names)
    patients = {case.name: case.patient for case in index.cases}
    for cases in split.subsets.values():
        cases[:] = [replace(case, patient=patients[case.name]) for case in cases]
    return split


def _split_by_patient(
    index: DatasetIndex, options: HoldoutOptions, find_exposures: FindExposures | None = None
) -> tuple[list[list[Case]], Split]:
    """Return the cases of each labelled training patient, and a split with all other cases.

    Patients are ordered by the digest of their name, which is pseudo-random and identical in every run.
    """
    patients = group_by_patient(index.cases)
    labeled_cases = {name: [case for case in cases if case.label] for name, cases in patients.items()}
    labeled = [name for name in patients if labeled_cases[name]]
    labeled.sort(key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
    if not labeled:
        heading = "dataset_dir: no case has a label, and training needs one"
        raise InputError.from_messages(heading, index.errors or ["see semiseg check"])
    held_out = ([], [], []) if options.fold == "all" else _select_held_out(index, options, labeled, find_exposures)
    validation, test = ([case for name in names for case in labeled_cases[name]] for names in held_out[:2])
    unlabeled = [case for name, cases in patients.items() if not labeled_cases[name] for case in cases]
    excluded = set(chain(*held_out))
    training = [patients[name] for name in labeled if name not in excluded]
    notes = collect_grouping_warnings(index.cases)
    return training, Split([], unlabeled, validation, test, notes, index.errors, is_listed=False)


def _select_held_out(
    index: DatasetIndex, options: HoldoutOptions, labeled: list[str], find_exposures: FindExposures | None
) -> tuple[list[str], list[str], list[str]]:
    """Return the validation patients, the test patients, and the named test patients that a fold excludes."""
    _require_disjoint_patients(index.declared_subsets)
    validation, test = (_find_named_patients(index, options, subset) for subset in ("validation", "test"))
    if overlap := set(validation) & set(test):
        raise InputError(f"validation_cases: {min(overlap)} is a test patient too. Remove it from one subset.")
    named, fold = {*validation, *test}, options.fold
    if isinstance(fold, int) and index.folds:
        members = _find_fold_patients(index, fold)
        return [name for name in validation if name not in members], [name for name in labeled if name in members], test
    available = [name for name in labeled if name not in named]
    if not isinstance(fold, int):
        if not test and len(labeled) >= MIN_PATIENTS_TO_HOLD_OUT:
            test = _choose_test_patients(index, available, find_exposures)
        return validation, test, []
    if fold >= (fold_count := min(FOLD_COUNT, len(available))):
        raise InputError(f"fold: {len(available)} labelled patients give the folds 0 to {fold_count - 1} (got {fold}).")
    return validation, available[fold::FOLD_COUNT], test


def _choose_test_patients(index: DatasetIndex, available: list[str], find_exposures: FindExposures | None) -> list[str]:
    """Return a fifth of the `available` patients, or fewer if the initial weights have seen too many of them.

    Those that the weights saw without a label were labelled to improve them, so at most half of these are held out.
    """
    patients, first_fold = group_by_patient(index.cases), available[::FOLD_COUNT]
    exposures = find_exposures([case for name in available for case in patients[name]]) if find_exposures else {}
    candidates: dict[Exposure, list[str]] = {exposure: [] for exposure in Exposure}
    for name in dict.fromkeys(first_fold + available):
        candidates[max(exposures.get(case.name, Exposure.NONE) for case in patients[name])].append(name)
    seen = candidates[Exposure.IMAGE]
    return (candidates[Exposure.NONE] + seen[: len(seen) // 2])[: len(first_fold)]


def _find_fold_patients(index: DatasetIndex, fold: int) -> set[str]:
    """Return the patients that the datalist of `index` assigns to `fold`."""
    if fold not in index.folds.values():
        raise InputError(f"fold: the datalist defines the folds {sorted(set(index.folds.values()))} (got {fold}).")
    members = [case for case in index.cases if index.folds.get(case.name) == fold]
    others = [case for case in index.cases if index.folds.get(case.name, fold) != fold]
    _require_disjoint_patients({f"fold {fold}": members, "another fold": others})
    return set(group_by_patient(members))


def _find_named_patients(index: DatasetIndex, options: HoldoutOptions, subset: str) -> list[str]:
    cases = [find_case(index.cases, name, f"{subset}_cases") for name in getattr(options, f"{subset}_cases")]
    require_labels(cases)
    return list(group_by_patient(cases or index.declared_subsets.get(subset, [])))


def _select_labeled(patients: list[list[Case]], split: Split, options: SplitOptions) -> Split:
    """Add the training `patients` to `split`: the first `num_labeled` as labelled, and the last `num_validation` as
    validation cases. The others are unlabelled.
    """
    training_count = len(patients) - options.num_validation
    if training_count < (options.num_labeled or 1):
        held_out = f", of which num_validation holds out {options.num_validation}" if options.num_validation else ""
        raise InputError(
            f"num_labeled: is {options.num_labeled or 'all'}, "
            f"but there are {len(patients)} labelled training patients{held_out}."
        )
    labeled_count = options.num_labeled or training_count
    groups = patients[:labeled_count], patients[labeled_count:training_count], patients[training_count:]
    labeled, unlabeled, validation = (list(chain(*group)) for group in groups)
    if not split.is_listed:  # A labelled patient may have unlabelled scans too.
        unlabeled = [case for case in labeled if not case.label] + unlabeled
        labeled, validation = ([case for case in cases if case.label] for cases in (labeled, validation))
    unlabeled = [case.drop_label() for case in unlabeled] + split.unlabeled
    return replace(split, labeled=labeled, unlabeled=unlabeled, validation=split.validation + validation)


def _require_disjoint_patients(subsets: dict[str, list[Case]]) -> None:
    if overlaps := find_patient_overlaps(subsets):
        raise InputError.from_messages("Data leakage: some patients are in more than one subset", overlaps)
