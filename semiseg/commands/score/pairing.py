"""Finding the mask files to score, and pairing each prediction with its reference."""

import re
from collections import defaultdict
from pathlib import Path

from common.base.errors import InputError
from common.base.output_directory import PROBABILITIES_DIRECTORY, UNCERTAINTY_DIRECTORY, find_unmodified_outputs
from common.datasets.case import Case, get_case_name, list_files
from common.datasets.discovery.sources import PairingKey, SourceFile, find_sources, get_pairing_key
from common.io.dicom_labels import is_dicom_label
from common.io.image import MASK_WORD_PATTERN
from common.io.readers import FORMATS, get_suffix
from semiseg.commands.score.dicom import find_dicom_masks


def find_masks(path: Path, masks_only: bool, class_names: dict[int, str]) -> tuple[dict[str, Path], dict[Path, Case]]:
    """Return the files at or below `path` by case name, and the result of `find_dicom_masks` for `class_names`.

    `masks_only` skips the scans in a directory with both.
    """
    if path.is_file():
        return {get_case_name(path): path}, find_dicom_masks(path, [path], class_names)
    if not path.is_dir():
        raise InputError(f"There is no file or directory {path}.")
    files = list_files(path, skip=path / UNCERTAINTY_DIRECTORY)
    files = [file for file in files if not file.is_relative_to(path / PROBABILITIES_DIRECTORY)]
    files = [file for file in files if get_suffix(file) or is_dicom_label(file)]
    if masks_only:  # Predictions that were written among the labels are not references.
        files = sorted(set(files) - find_unmodified_outputs(path, files)) or files
    dicom_cases = find_dicom_masks(path, files, class_names)
    sources = find_sources(path, files) + [
        SourceFile(file, case.name, case.name, True) for file, case in dicom_cases.items()
    ]
    is_mixed = masks_only and {source.is_mask for source in sources} == {True, False}
    matches: dict[str, Path] = {}
    for source in sources:
        if (source.is_mask or not is_mixed) and matches.setdefault(source.name, source.path) != source.path:
            raise InputError(
                f"{matches[source.name]} and {source.path} would both be the case '{source.name}'. Rename or move one."
            )
    if not matches:
        raise InputError(f"{path} contains no file in a supported format ({FORMATS}).")
    return matches, dicom_cases


def pair_files(
    predictions: Path, references: Path, predicted: dict[str, Path], expected: dict[str, Path]
) -> tuple[dict[str, tuple[Path, Path]], dict[str, list[Path]], list[str]]:
    """Return the prediction and the reference of each case, its further numbered reference masks, and notes."""
    if predictions.is_file() and references.is_file():
        return dict.fromkeys(predicted, (predictions, references)), {name: [] for name in predicted}, []
    if predictions.samefile(references):
        raise InputError(f"{references} cannot be both the predictions and their references.")
    by_key = defaultdict(set)  # x_seg and data/x match x, if the match is unique.
    for name, path in expected.items():
        for key in (get_pairing_key(name), get_pairing_key(name.rpartition("/")[2])):
            by_key[key].add(path)
    unique = {key: min(paths) for key, paths in by_key.items() if len(paths) == 1}
    matches = {name: expected.get(name) or unique.get(get_pairing_key(name)) for name in predicted}
    numbered = _group_numbered_masks(expected, set(filter(None, matches.values())))
    files = {name: [*filter(None, [matches[name]]), *numbered.get(get_pairing_key(name), [])] for name in predicted}
    if unmatched := [str(predicted[name]) for name in predicted if not files[name]]:
        raise InputError.from_messages(
            f"These predictions have no reference of the same name in {references}", unmatched
        )
    name_by_reference: dict[Path, str] = {}
    for name, (reference, *_) in files.items():
        if (other := name_by_reference.setdefault(reference, name)) != name:
            raise InputError(
                f"{predicted[other]} and {predicted[name]} are both predictions for {reference}. Keep one."
            )
    unscored_count = len(expected) - len(set().union(*files.values()))
    notes = (
        [f"{unscored_count} of the {len(expected)} references have no prediction, and are excluded."]
        if unscored_count
        else []
    )
    pairs = {name: (predicted[name], paths[0]) for name, paths in files.items()}
    return pairs, {name: paths[1:] for name, paths in files.items()}, notes


def _group_numbered_masks(references: dict[str, Path], matched: set[Path]) -> dict[PairingKey, list[Path]]:
    """Group the `references` such as x_mask_1 that are not `matched` to a prediction, by the pairing key of x."""
    groups = defaultdict(list)
    for name, path in references.items():
        match = re.fullmatch(rf"(.+)[_\-. ](?:{MASK_WORD_PATTERN})[_\-. ]*\(?\d+\)?", name, re.IGNORECASE)
        if match and path not in matched:
            groups[get_pairing_key(match[1])].append(path)
    return groups
