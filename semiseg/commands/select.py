"""Choosing the scans to label next, for `semiseg select`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from tqdm import tqdm

from common.base.errors import InputError
from common.datasets.case import SEGMENT_STATE_FILENAME, Case, group_by_patient
from common.datasets.corrections import find_corrections
from common.datasets.index import DatasetIndex
from common.datasets.selection import Descriptor, describe_scan, select_cases
from common.datasets.time_series import exclude_time_series
from common.io.parallel import choose_thread_count, map_in_threads
from semiseg.commands.check import index_with_patient_table

logger = logging.getLogger("semiseg")


def select(
    dataset_dir: str | PathLike[str],
    count: int,
    bundle: str | PathLike[str] | None = None,
    patients: str | PathLike[str] | None = None,
) -> list[Path]:
    """Choose which scans to label next.

    Without a model, they are representative of the dataset, and unlike each other and the labelled scans. With one,
    they are those whose masks have the lowest quality, except for near duplicates. No patient is selected twice, or
    again after being labelled, while another has no label.

    Args:
        dataset_dir: A directory of scans and any labels, or a datalist.
        count: The number of scans to select.
        bundle: A trained bundle, the output directory of `segment`, or a model.pt.
        patients: A CSV file with the columns case and patient.

    Returns:
        The path of each selected scan, the most useful first.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise InputError(f"count: expected an integer of at least 1, got {count!r}.")
    root = Path(dataset_dir).expanduser().absolute()
    index, _ = index_with_patient_table(root, patients)
    for error in index.errors:
        logger.warning("Warning: %s", error)
    cases = _exclude_held_out(exclude_time_series(index))
    if bundle and (predictions := _find_segment_predictions(Path(bundle).expanduser().absolute())):
        corrections, _ = find_corrections(predictions, index.cases)
        cases = [replace(case, label=case.label or corrections.get(case.name)) for case in cases]
    if not (unlabeled := [case for case in cases if not case.label]):
        raise InputError(f"dataset_dir: every scan in {root} is labelled or a time series, or its patient is held out.")
    quality, errors = (None, {}) if bundle is None else _estimate_quality(unlabeled, Path(bundle).expanduser())
    descriptors = _describe_scans([case for case in cases if case.name not in errors], errors)
    selected = select_cases([case for case in cases if case.name in descriptors], descriptors, count, quality)
    if not selected:
        raise InputError.from_messages("No unlabelled scan can be used", list(errors.values()))
    if errors:
        logger.warning("%s", InputError.from_messages("Warning: these scans are skipped", list(errors.values())))
    if len(selected) < count:
        logger.warning("Warning: count is %d, but only %d scan(s) can be selected.", count, len(selected))
    return [case.image for case in selected]


def _find_segment_predictions(model: Path) -> Path | None:
    """Return the directory of masks, if `model` is an output directory of `segment` or lies inside one."""
    directories = (path for path in (model, *model.parents) if (path / SEGMENT_STATE_FILENAME).exists())
    return next((path / "predictions" for path in directories), None)


def _exclude_held_out(index: DatasetIndex) -> list[Case]:
    """The label of a declared validation or test case trains nothing, and labelling its patient again would leak."""
    held_out = {name for subset, names in index.declared.items() if subset != "training" for name in names}
    groups = group_by_patient(index.cases).values()
    return [case for group in groups if held_out.isdisjoint(case.name for case in group) for case in group]


def _describe_scans(cases: Sequence[Case], errors: dict[str, str]) -> dict[str, Descriptor]:
    """Return the descriptors of `cases` by name, and add the unreadable ones to `errors`."""
    descriptors: dict[str, Descriptor] = {}

    def describe_case(case: Case) -> None:
        try:
            descriptors[case.name] = describe_scan(case)
        except InputError as error:
            errors[case.name] = str(error)

    pending = map_in_threads(describe_case, cases, choose_thread_count(case.files for case in cases))
    list(tqdm(pending, "Reading", len(cases), leave=False, delay=2))
    return descriptors


def _estimate_quality(cases: Sequence[Case], bundle: Path) -> tuple[dict[str, float], dict[str, str]]:
    """Return the quality of the mask that `bundle` predicts for each of `cases`, and the errors, both by name."""
    from semiseg.predictor import load_pipeline  # Imports PyTorch, which is not needed without a model.

    predictor = load_pipeline(bundle)
    quality, errors = {}, {}
    for case in tqdm(cases, "Predicting", leave=False, delay=2):
        try:
            item = predictor.preprocess(predictor.load(case.to_item()), case.image)
        except InputError as error:
            errors[case.name] = str(error)
            continue
        item |= predictor.infer(item.pop("image"), item["grid"])
        quality[case.name] = predictor.review_mask(item["pred"][0].cpu().numpy(), item).quality
    return quality, errors
