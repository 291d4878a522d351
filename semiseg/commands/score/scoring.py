"""Scoring mask files from any source against their references."""

from collections import defaultdict
from dataclasses import replace
from os import PathLike
from pathlib import Path

import nibabel
import numpy as np
import torch
from tqdm import tqdm

from common.base.errors import MAX_LISTED_MESSAGES, InputError
from common.base.output_directory import OutputDirectory
from common.datasets.case import Case
from common.datasets.discovery.datalists import read_json
from common.datasets.discovery.description import find_ignore_value, parse_class_names
from common.datasets.discovery.patients import assign_patients, collect_grouping_warnings, read_patient_groups
from common.io.alignment import AlignmentError, align_to_image
from common.io.arrays import copy_to_c_order
from common.io.image import Image
from common.io.labels import find_label_values, read_mask, read_structure_mask
from common.metrics.aggregation import (
    ClassMetrics,
    Summary,
    check_results_directory,
    choose_unit,
    score_case,
    summarize_metrics,
    write_results,
)
from common.schemas.results import VOLUMES_FILENAME, DistanceUnit
from semiseg.commands.score.dicom import name_after_predictions, read_dicom_reference, read_prediction
from semiseg.commands.score.pairing import find_masks, pair_files
from semiseg.commands.score.segment_matching import SegmentMatcher


def score(
    predictions: str | PathLike[str],
    references: str | PathLike[str],
    output_dir: str | PathLike[str] | None = None,
    unit: DistanceUnit | None = None,
    ignore: int | None = None,
    patients: str | PathLike[str] | None = None,
) -> Summary:
    """Compute Dice, Jaccard, 95HD and ASD of mask files against their references.

    Every label value except 0 is a class. Named segments are matched by name.

    Args:
        predictions: A mask file, or a directory of them.
        references: A mask file, or a directory with one of the same case name for each prediction.
        output_dir: The directory for cases.csv and summary.json. By default, no file is written.
        unit: The unit of distances, voxel or mm. The default is mm if the references have a spacing.
        ignore: The label value of the reference voxels that are excluded from scoring.
        patients: A CSV file with the columns case and patient. By default, patients are inferred from the names.

    Returns:
        The content of summary.json.
    """
    if unit not in (None, "voxel", "mm"):
        raise InputError(f"unit: expected 'voxel' or 'mm', got {unit!r}")
    if ignore is not None and ignore < 0:
        raise InputError(f"ignore: expected a label value of at least 0, got {ignore}")
    predictions, references = Path(predictions).expanduser().absolute(), Path(references).expanduser().absolute()
    class_names = _read_class_names(references)
    predicted_paths, _ = find_masks(predictions, masks_only=False, class_names={})
    reference_paths, dicom_cases = find_masks(references, masks_only=True, class_names=class_names)
    reference_paths = name_after_predictions(reference_paths, predicted_paths)
    pairs, extra_references, notes = pair_files(predictions, references, predicted_paths, reference_paths)
    patient_by_case, patient_notes = _find_patients(pairs, patients)
    output_directory = None if output_dir is None else OutputDirectory(Path(output_dir).expanduser())
    if output_directory:
        check_results_directory(output_directory)

    ignore = find_ignore_value(class_names) if ignore is None else ignore
    rows, spacings_mm, errors = [], {}, []
    names_by_warning = defaultdict(list)
    matcher = SegmentMatcher((predictions if predictions.is_dir() else predictions.parent) / VOLUMES_FILENAME)
    for name, paths in tqdm(pairs.items(), "Scoring", unit="case", leave=False, delay=2):
        try:
            if paths[1] in dicom_cases and not extra_references[name]:
                reference = read_dicom_reference(dicom_cases[paths[1]], paths[0])
            else:
                reference = _read_union(paths[1], extra_references[name])
            masks = matcher.match_masks(paths, read_prediction(paths[0], reference), reference)
            case_rows, spacings_mm[name] = _score_masks(name, paths, *masks, unit == "voxel", ignore)
            rows += [replace(row, patient=patient_by_case[name]) for row in case_rows]
        except InputError as error:
            errors.append(str(error))
            continue
        for role, mask in zip(("prediction", "reference"), masks, strict=True):
            for warning in mask.warnings:
                names_by_warning[role, warning].append(name)
    for (role, warning), names in list(names_by_warning.items())[:MAX_LISTED_MESSAGES]:
        notes.append(f"{len(names)} {role}(s), such as that of {names[0]}: {warning}.")
    if errors:
        raise InputError.from_messages(f"Scoring failed for {len(errors)} of {len(pairs)} cases", errors)
    predicted = {row.label_value for row in rows if row.status != "missed"}
    expected = {row.label_value for row in rows if row.status != "invented"}
    if predicted and expected and predicted.isdisjoint(expected):
        raise InputError(
            f"The predictions have the values {matcher.describe_values(predicted)}, and the references "
            f"{matcher.describe_values(expected)}. Give each class the same value or segment name in both."
        )
    summary = summarize_metrics(rows, len(pairs), choose_unit(unit, spacings_mm))
    summary |= {"notes": notes + patient_notes, "patients_from_names": patients is None}
    if output_directory:
        with output_directory.lock():
            write_results(output_directory, rows, summary)
    return summary


def _find_patients(
    pairs: dict[str, tuple[Path, Path]], table: str | PathLike[str] | None
) -> tuple[dict[str, str | None], list[str]]:
    """Return the patient of each case in `pairs`, and notes. The `table` may also list cases that are not scored."""
    cases = [Case(name, reference) for name, (_, reference) in pairs.items()]
    groups = [] if table is None else read_patient_groups(Path(table).expanduser(), cases, allow_missing=True)
    cases = assign_patients(cases, groups)
    notes = collect_grouping_warnings(cases)
    if groups and (unlisted := sorted(pairs.keys() - set().union(*groups))):
        notes.append(f"{len(unlisted)} cases are not in the patients table, such as {unlisted[0]}.")
    return {case.name: case.patient for case in cases}, notes


def _read_class_names(references: Path) -> dict[int, str]:
    """Read them from nnU-Net's dataset.json, in the directory of `references` or its parent."""
    directory = references if references.is_dir() else references.parent
    paths = [path for path in (directory / "dataset.json", directory.parent / "dataset.json") if path.is_file()]
    return parse_class_names(read_json(paths[0])) if paths else {}


def _read_union(path: Path, others: list[Path]) -> Image:
    """Read the mask `path`, and add the `others`, which outline the same class."""
    if not others:
        return read_mask(path)
    first = read_structure_mask(path)
    union, value, warnings = first.array > 0, first.array.max(), list(first.warnings)
    for other in others:
        mask = read_structure_mask(other)
        try:
            union |= align_to_image(mask, first) > 0
        except AlignmentError as error:
            raise InputError(f"{other} is not aligned with {path}: {error}") from error
        value = value or mask.array.max()
        warnings += mask.warnings
    warnings.append("several mask files were merged into one class")
    return replace(first, array=union * value, warnings=tuple(dict.fromkeys(warnings)))


def _score_masks(
    name: str, paths: tuple[Path, Path], prediction: Image, reference: Image, in_voxels: bool, ignore: int | None
) -> tuple[list[ClassMetrics], tuple[float, ...] | None]:
    try:
        predicted, expected = _align_masks(prediction, reference)
    except AlignmentError as error:
        raise InputError(f"{paths[0]} is not aligned with {paths[1]}: {error}") from error
    if ignore is not None:
        predicted, expected = predicted * (expected != ignore), expected * (expected != ignore)
    if expected.shape[2] == 1:  # A 2D image.
        predicted, expected = predicted[..., 0], expected[..., 0]
    spacing_mm = reference.spacing_mm and reference.spacing_mm[: expected.ndim]
    values = sorted({*find_label_values(predicted), *find_label_values(expected)})
    dtype = np.uint8 if max(values, default=0) < 256 else np.int32
    masks = [torch.from_numpy(copy_to_c_order(mask, dtype)) for mask in (predicted, expected)]
    return score_case(name, masks[0], masks[1], values, None if in_voxels else spacing_mm), spacing_mm


def _align_masks(prediction: Image, reference: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays in the axis order of `reference`, which may be cropped to a box of `prediction`."""
    if reference.array.size >= prediction.array.size or reference.affine is None or prediction.affine is None:
        return align_to_image(prediction, reference, may_be_cropped=False), reference.array
    orientation = nibabel.io_orientation(np.linalg.solve(reference.affine, prediction.affine))
    arrays = (prediction.array, align_to_image(reference, prediction))
    return nibabel.apply_orientation(arrays[0], orientation), nibabel.apply_orientation(arrays[1], orientation)
