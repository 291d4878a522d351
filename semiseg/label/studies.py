"""A MONAI Label studies directory and its persistent state."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.base.errors import InputError
from common.base.output_directory import write_atomically
from common.datasets.case import Case
from common.datasets.discovery.datalists import read_json
from common.datasets.discovery.patients import assign_patients
from common.io.label_info import read_label_record

# The single-file formats that both Slicer and semiseg read.
SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha", ".png")
TRAINING, VALIDATION = "training", "validation"
PATIENTS_PER_VALIDATION = 5


def get_file_signature(*paths: Path) -> list[int]:
    """Return numbers that change when any file or directory in `paths` does."""
    statuses = [path.stat() for path in paths if path.exists()]
    return [number for status in statuses for number in (status.st_mtime_ns, status.st_size)]


def read_json_state(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`, which is empty if the file does not exist."""
    return read_json(path) if path.exists() else {}


@contextmanager
def edit_json_state(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the JSON object in `path`, then write it back. A lock serialises the server and its training process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        state = read_json_state(path)
        yield state
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(state, indent=1), encoding="utf-8")


def group_files_by_study(directory: Path) -> dict[str, list[Path]]:
    """Return the image files in `directory`, by file name without suffix."""
    files = defaultdict(list)
    for path in sorted(directory.glob("[!.]*")):
        if suffix := next(filter(path.name.endswith, SUFFIXES), None):
            files[path.name.removesuffix(suffix)].append(path)
    return dict(files)


@dataclass(frozen=True)
class Studies:
    """The scans are directly in `root`, and their labels have the same names in labels/final."""

    root: Path

    @property
    def labels(self) -> Path:
        return self.root / "labels" / "final"

    @property
    def state_directory(self) -> Path:
        """The state that belongs to the studies, whichever bundle serves them."""
        return self.root / ".semiseg"

    def list_cases(self, patient_groups: Sequence[Sequence[str]] | None = None) -> tuple[list[Case], list[str]]:
        """Return the studies, and errors for ambiguous files and for labels without a scan.

        With `patient_groups`, even if it is empty, each case is also assigned its patient.
        """
        scans, labels = group_files_by_study(self.root), group_files_by_study(self.labels)
        if not self.root.is_dir() or (not scans and any(path.name != "labels" for path in self.root.glob("[!.]*/"))):
            raise InputError(f"{self.root} should be a directory with scans ({', '.join(SUFFIXES)}) directly in it.")
        cases, errors = [], []
        for name, images in scans.items():
            label_paths = labels.get(name, [])
            if len(label_paths) > 1:  # The stock app keeps the old label if the new one has another suffix.
                label_paths = [path for path in label_paths if read_label_record(path) is not None] or label_paths
            if len(duplicates := images if len(images) > 1 else label_paths) > 1:
                errors.append(f"{' and '.join(map(str, duplicates))}: are files of one study. Keep one")
            else:
                cases.append(Case(name, images[0], label_paths[0] if label_paths else None))
        errors += [f"{paths[0]}: no scan has the name {name!r}" for name, paths in labels.items() if name not in scans]
        return cases if patient_groups is None else assign_patients(cases, patient_groups, allow_missing=True), errors

    def assign_subsets(
        self, cases: Sequence[Case], new_cases: Sequence[Case], trained_on: Container[str] = ()
    ) -> dict[str, str]:
        """Permanently assign each unassigned study in `new_cases` to a subset, and return all assignments.

        A study joins the subset of its patient, according to `cases`. Every fifth patient is assigned to validation,
        unless the study is in `trained_on`.
        """
        patients = {case.name: case.patient for case in cases}
        with edit_json_state(self.state_directory / "places.json") as assignments:
            by_patient = {patients.get(name, name): subset for name, subset in assignments.items()}
            for case in sorted(new_cases, key=lambda case: case.name not in trained_on):
                if case.name not in assignments:
                    validation_count = list(by_patient.values()).count(VALIDATION)
                    needs_validation = validation_count < (len(by_patient) + 1) // PATIENTS_PER_VALIDATION
                    subset = VALIDATION if needs_validation and case.name not in trained_on else TRAINING
                    assignments[case.name] = by_patient.setdefault(case.patient, subset)
        return assignments
