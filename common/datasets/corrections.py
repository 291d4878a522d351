"""Predicted masks that the user has corrected in place, and their use as labels."""

import filecmp
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from common.base.errors import InputError
from common.base.output_directory import MANIFEST_FILENAME, OutputDirectory
from common.datasets.case import Case, Split, get_case_name, list_files

logger = logging.getLogger("semiseg")


def list_masks(directory: Path) -> list[tuple[str, Path]]:
    """Return the case name and path of each image below `directory`. Slicer saves x.nii.gz as x.nii.gz.seg.nrrd."""
    return [
        (name.removesuffix(".nii.gz"), path)
        for path in list_files(directory)
        if (name := get_case_name(path, directory)) != path.relative_to(directory).as_posix()
    ]


def find_corrections(directory: Path, cases: Sequence[Case]) -> tuple[dict[str, Path], list[str]]:
    """Return the masks in `directory` that are not unedited predictions, by case name, and warnings.

    The warnings name the images that match none of `cases`.
    """
    masks, case_by_name = list_masks(directory), {case.name: case for case in cases}
    if masks and not (directory / MANIFEST_FILENAME).exists():
        raise InputError(
            f"{directory} has masks but no {MANIFEST_FILENAME}, so predictions cannot be told from corrections. "
            "Restore that hidden file, or move the masks away and add the corrected ones to the dataset's labels."
        )
    outputs, corrections, warnings, errors = OutputDirectory(directory), dict[str, Path](), [], []
    for name, path in masks:
        if outputs.owns_file(path):
            continue
        if name not in case_by_name:
            warnings.append(f"{path} is not named after a case, so it is not used as a correction")
        elif corrections.setdefault(name, path) != path:
            errors.append(f"{corrections[name]} and {path} are both corrections of {name}")
        elif (label := case_by_name[name].label) and not filecmp.cmp(label, path, shallow=False):
            errors.append(f"{path} is a correction of {name}, and differs from its label {label}")
    if errors:
        raise InputError.from_messages("Some cases have two labels. Move the outdated file of each away", errors)
    return corrections, warnings


def add_corrections(split: Split, corrections: Mapping[str, Path]) -> Split:
    """Label the unlabelled training cases of `split` that have a mask in `corrections`."""
    corrected = [replace(case, label=corrections[case.name]) for case in split.unlabeled if case.name in corrections]
    labeled = split.labeled + corrected
    if unused := sorted(corrections.keys() - {case.name for case in labeled}):
        logger.warning("Corrections of held-out patients or of time series are not trained on: %s", ", ".join(unused))
    return replace(split, labeled=labeled, unlabeled=[case for case in split.unlabeled if case.name not in corrections])
