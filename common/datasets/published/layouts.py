"""Recognising a published dataset by its file names, at any depth below a directory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from common.base.errors import InputError
from common.datasets.case import LA_FILENAME, Case
from common.datasets.published.splits import (
    BUILT_IN_SPLITS,
    WITHDRAWN_CASES,
    compute_published_id,
    format_pancreas_name,
)

PANCREAS_SCAN_COUNT = 82
PANCREAS_ENTRY_PATTERN = r"[a-z_]*(00\d\d)(?:_norm)?"  # A list entry or file name in any preprocessed layout.


@dataclass(frozen=True)
class BenchmarkDataset:
    """A local copy of the published dataset named `dataset`, with its cases by name and all files below `root`."""

    dataset: str
    root: Path
    cases: dict[str, Case]
    files: list[Path]

    def has_lists(self) -> bool:
        """Return whether the standard split is available, from the built-in lists or from a train.list."""
        required = _get_published_names(self.dataset) - {*WITHDRAWN_CASES}
        return required <= self.cases.keys() or any(file.name == "train.list" for file in self.files)

    def resolve_entry(self, entry: str) -> str:
        """Return the case name for `entry`, a line of a list file."""
        name = entry.removesuffix(".h5")
        match = re.fullmatch(PANCREAS_ENTRY_PATTERN, name, re.IGNORECASE)
        return format_pancreas_name(match[1]) if match and self.dataset == "Pancreas-CT" else name


def _get_published_names(dataset: str) -> set[str]:
    return set(chain(*BUILT_IN_SPLITS[dataset]["standard"].values()))


def _match_files(files: Iterable[Path], pattern: str) -> Iterator[tuple[re.Match[str], Path]]:
    return ((match, file) for file in files if (match := re.fullmatch(pattern, file.name, re.IGNORECASE)))


def _find_sibling(file: Path, name: str) -> Path | None:
    return path if (path := file.with_name(name)).exists() else None


def _find_la(files: Sequence[Path]) -> list[Case]:
    labels = {file: _find_sibling(file, "laendo.nrrd") for file in files if file.name == "lgemri.nrrd"}
    return [Case(file.parent.name, file, file) for file in files if file.name == LA_FILENAME] or [
        Case(file.parent.name, file, label, benchmark_preprocessor="LA", crop_label=label)
        for file, label in labels.items()
    ]


def _find_acdc(files: Sequence[Path]) -> list[Case]:
    """The lists number a patient's two frames 01 and 02, whatever their file names. A single frame is ambiguous."""
    if matches := list(_match_files(files, r"(patient\d{3})_frame\d\d\.h5")):
        return [Case(file.stem, file, file, patient=match[1]) for match, file in matches]
    frames = defaultdict(list)
    for match, file in _match_files(files, r"((patient\d{3})_frame\d\d)(\.nii(?:\.gz)?)"):
        if file.parent.name == match[2]:
            frames[file.parent].append((file, _find_sibling(file, f"{match[1]}_gt{match[3]}")))
    return [
        Case(f"{directory.name}_frame{number:02d}", image, label, patient=directory.name)
        for directory, pairs in frames.items()
        if len(pairs) == 2
        for number, (image, label) in enumerate(pairs, start=1)
    ]


def _find_pancreas(files: Sequence[Path]) -> list[Case]:
    series = {}
    for directory in dict.fromkeys(file.parent for file in files if file.suffix.lower() == ".dcm"):
        if names := [name for name in directory.parts if re.fullmatch(r"PANCREAS_00\d\d", name)]:
            series[directory] = names[-1]
    labels: dict[str, Path] = {}
    for match, file in _match_files(files if series else (), r"label(00\d\d)(?:_ascending|_descending)?\.nii(?:\.gz)?"):
        if (first := labels.setdefault(format_pancreas_name(match[1]), file)) != file:
            raise InputError(f"{first} and {file} are both labels of one scan. Remove one.")
    numbers = {file: int(match[1]) for match, file in _match_files(files, r"[a-z_]*(\d{4})(?:_norm)?\.h5")}
    if numbers and all(1 <= number <= PANCREAS_SCAN_COUNT for number in numbers.values()):
        return [Case(format_pancreas_name(number), file, file) for file, number in numbers.items()]
    return [
        Case(name, directory, labels.get(name), benchmark_preprocessor="Pancreas-CT", crop_label=labels.get(name))
        for directory, name in series.items()
    ]


def find_benchmark_dataset(root: Path, files: list[Path]) -> BenchmarkDataset | None:
    """Return the published dataset that the `files` below `root` belong to, if any.

    Preprocessed files take precedence over originals, because they are the papers' input.
    """
    candidates = {"LA": _find_la(files), "ACDC": _find_acdc(files), "Pancreas-CT": _find_pancreas(files)}
    if not (datasets := [name for name, cases in candidates.items() if cases]):
        return None
    if len(datasets) > 1:
        raise InputError(f"dataset_dir: {root} holds {' and '.join(datasets)}. Pass the directory of one dataset.")
    dataset = datasets[0]
    cases: dict[str, Case] = {}
    for case in candidates[dataset]:
        if (first := cases.setdefault(case.name, case)) != case:
            raise InputError(f"dataset_dir: {first.image} and {case.image} are both {case.name}. Pass one copy.")
    for name in cases.keys() & _get_published_names(dataset):
        cases[name] = replace(cases[name], published_id=compute_published_id(dataset, cases[name].patient or name))
    return BenchmarkDataset(dataset, root, cases, files)
