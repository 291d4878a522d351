"""DICOM-SEG and RTSTRUCT files in `semiseg score`: naming them, and finding a grid on which to compare them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.discovery.dicom_labels import select_structures
from common.datasets.discovery.sources import classify_source, is_auxiliary
from common.datasets.index import DatasetIndex, index_dataset
from common.io.dicom_labels import CROPPED_WARNING, infer_grid, is_dicom_label, read_label_header
from common.io.image import Image
from common.io.labels import read_mask
from common.io.readers import get_suffix, read_image


def find_dicom_masks(root: Path, files: Sequence[Path], class_names: Mapping[int, str]) -> dict[Path, Case]:
    """Return a case for each DICOM label among `files` below `root`, restricted to the `class_names` if there are any.

    If `root` has DICOM scans, these are its cases. Otherwise a case is named after its label, which is also its image.
    """
    if not (paths := {file for file in files if is_dicom_label(file) and not is_auxiliary(file, set())}):
        return {}
    index = DatasetIndex("no scans", [])
    with suppress(InputError):
        index = index_dataset(root) if root.is_dir() else index
    if any(not get_suffix(case.image) for case in index.cases):
        cases = [case for case in index.cases if case.label in paths]
        errors = [error for error in index.errors if any(str(case.label) in error for case in cases)]
    else:
        cases, errors = [Case(classify_source(path, root).name, path, path) for path in sorted(paths)], []
    cases, selection_errors, _ = select_structures(cases, class_names)
    if errors := errors or selection_errors:
        raise InputError.from_messages("Some DICOM labels cannot be used", errors)
    return {case.label: case for case in cases if case.label}


def name_after_predictions(references: Mapping[str, Path], predictions: Mapping[str, Path]) -> dict[str, Path]:
    """Return `references`, in which a DICOM label has the name of the prediction that refers to the same images."""
    names_by_uid = {
        uid: name
        for name, path in predictions.items()
        if name not in references and is_dicom_label(path)
        for uid in read_label_header(path).instance_uids
    }
    renamed: dict[str, Path] = {}
    for name, path in references.items():
        uids = read_label_header(path).instance_uids if is_dicom_label(path) else ()
        name = min((names_by_uid[uid] for uid in uids if uid in names_by_uid), default=name)
        if renamed.setdefault(name, path) != path:
            raise InputError(f"{renamed[name]} and {path} are both references for {predictions[name]}. Keep one.")
    return renamed


def read_dicom_reference(case: Case, prediction: Path) -> Image:
    """Read the DICOM label of `case` on the grid of its scan if that was found, else on that of `prediction`."""
    assert case.label is not None
    if case.image != case.label:
        grid = read_image(case.image, "image")
    else:
        grid = infer_grid([prediction, case.label]) if is_dicom_label(prediction) else read_mask(prediction)
    return read_mask(case.label, grid, case.structures)


def read_prediction(path: Path, reference: Image) -> Image:
    """Read the mask `path`. A DICOM label is read on the grid of `reference`, which must contain it."""
    mask = read_mask(path, reference)
    if CROPPED_WARNING in mask.warnings:
        raise InputError(f"{path}: extends beyond the grid of its reference. Export the reference on the scan's grid")
    return mask
