"""Cases, their split into subsets, and the listing of their files."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

from common.base.errors import InputError
from common.io.readers import get_suffix
from common.schemas.bundle_paths import METADATA

# Every LA volume has this file name, so its directory names the case.
LA_FILENAME = "mri_norm2.h5"
SEGMENT_STATE_FILENAME = ".semiseg-segment"  # In the output directory of `semiseg segment`.

logger = logging.getLogger("semiseg")


@dataclass(frozen=True)
class Case:
    """The files of one scan.

    Args:
        name: The name in reports and output files.
        image: The image file or DICOM directory.
        label: The label file, if the label may be used. With `structures`, it is the first mask file.
        patient: The patient ID. Without one, the scan is its patient's only scan.
        extra_channels: The files of the channels after the first.
        structures: The name and mask file of each structure, if they are stored separately. A name repeats if its
            structure has several files, and is "" if the files name no structure.
        benchmark_preprocessor: The published dataset whose crop is computed from these files.
        crop_label: The label to crop around, which is used for nothing else.
        published_id: The patient ID in a published dataset.
    """

    name: str
    image: Path
    label: Path | None = None
    patient: str | None = None
    extra_channels: tuple[Path, ...] = ()
    structures: tuple[tuple[str, Path], ...] = ()
    benchmark_preprocessor: str | None = None
    crop_label: Path | None = None
    published_id: str | None = None

    @property
    def images(self) -> list[Path]:
        return [self.image, *self.extra_channels]

    @property
    def files(self) -> list[Path]:
        return [*self.images, *filter(None, (self.label, self.crop_label)), *(file for _, file in self.structures)]

    def drop_label(self) -> Self:
        return replace(self, label=None, structures=())

    def to_item(self) -> dict[str, Any]:
        """Return the input dictionary for MONAI's transforms."""
        masks: dict[str, list[Path]] = {}
        for name, file in self.structures:
            masks.setdefault(name, []).append(file)
        image = self.images if self.extra_channels else self.image
        label = {name: files if files[1:] else files[0] for name, files in masks.items()} or self.label
        benchmark = {"benchmark_preprocessor": self.benchmark_preprocessor, "crop_label": self.crop_label}
        return {key: value for key, value in ({"image": image, "label": label} | benchmark).items() if value}

    @classmethod
    def from_item(cls, item: Mapping[Any, Any], directory: Path = Path()) -> Self:
        """Create a case from `item`: a result of `to_item`, or a datalist entry with paths relative to `directory`."""

        def resolve_paths(value: Any) -> list[Path]:
            paths = value if isinstance(value, list) else [value]
            return [_resolve_path(directory, path) if isinstance(path, str) else directory / path for path in paths]

        image, *channels = resolve_paths(item["image"])
        entry = item.get("label") or []
        files_by_name = entry if isinstance(entry, dict) else {"": entry}
        masks = tuple((name, file) for name, files in files_by_name.items() for file in resolve_paths(files))
        label = masks[0][1] if masks else None
        masks = masks if isinstance(entry, dict) or masks[1:] else ()
        preprocessor, crop_label = item.get("benchmark_preprocessor"), item.get("crop_label")
        return cls(get_case_name(image), image, label, None, tuple(channels), masks, preprocessor, crop_label)


def _resolve_path(directory: Path, text: str) -> Path:
    """Join `directory` and `text`, which may have Windows separators or the Unicode normalisation of macOS."""
    text = text.replace("\\", "/")
    spellings = () if text.isascii() else (text, normalize("NFC", text), normalize("NFD", text))
    return directory / next((spelling for spelling in spellings if os.path.exists(directory / spelling)), text)


@dataclass(frozen=True)
class Split:
    """The subsets of a run.

    Args:
        labeled: The labelled training cases.
        unlabeled: The unlabelled training cases.
        validation: The cases for checkpoint selection.
        test: The cases for the reported scores.
        notes: Warnings to show with the scores.
        errors: Errors in the directory layout, which are reported together with those in the files.
        is_listed: Whether the user's lists fix the subsets, so that no case may be dropped from one.
        benchmark: The description of the published split, if this is one.
    """

    labeled: list[Case]
    unlabeled: list[Case]
    validation: list[Case]
    test: list[Case]
    notes: Sequence[str] = ()
    errors: Sequence[str] = ()
    is_listed: bool = True
    benchmark: Mapping[str, object] | None = None

    @property
    def subsets(self) -> dict[str, list[Case]]:
        return {subset: getattr(self, subset) for subset in ("labeled", "unlabeled", "validation", "test")}


def group_by_patient(cases: Iterable[Case]) -> dict[str, list[Case]]:
    patients: dict[str, list[Case]] = {}
    for case in cases:
        patients.setdefault(case.patient or case.name, []).append(case)
    return patients


def find_patient_overlaps(subsets: Mapping[str, Sequence[Case]]) -> list[str]:
    """Return an error message for each patient in more than one of `subsets`."""
    return [
        f"{patient} is in both {one} and {other}"
        for (one, first), (other, second) in combinations(subsets.items(), 2)
        for patient in sorted(group_by_patient(first).keys() & group_by_patient(second).keys())
    ]


def require_labels(cases: Iterable[Case]) -> None:
    """Raise `InputError` if any of `cases` has no label."""
    if paths := [str(case.image) for case in cases if not case.label]:
        heading = "These cases are needed for training or scoring, but have no label, or are listed as unlabelled"
        raise InputError.from_messages(heading, paths)


def get_case_name(path: Path, root: Path | None = None) -> str:
    """Return `path` relative to `root` without its suffix, so equal file names in different directories differ."""
    if path.name == LA_FILENAME:
        return path.parent.name
    relative = path.relative_to(root if root and root != path else path.parent).as_posix()
    suffix = path.suffix if path.suffix.lower() == ".dcm" and not path.is_dir() else get_suffix(path) or ""
    return relative[: len(relative) - len(suffix)]


def list_files(root: Path, skip: Path | None = None) -> list[Path]:
    """Return the files below `root` in sorted order, except hidden files, bundles and the subdirectory `skip`.

    The output directories of `semiseg segment` are skipped too.
    Each directory is listed once, under a path without symbolic links if it has one. A link to a parent directory
    is not followed.
    """
    files: list[Path] = []
    visited: set[Path] = set()
    pending, real_root = deque([root] if root.is_dir() else []), root.resolve()
    while pending:
        directory = pending.popleft()
        if (real_directory := directory.resolve()) in visited:
            continue
        visited.add(real_directory)
        _, subdirectories, names = next(os.walk(directory, onerror=_log_listing_error), ("", [], []))
        files += [directory / name for name in names if name[0] != "."]
        for path in (directory / name for name in sorted(subdirectories) if name[0] != "."):
            if path == skip or any(os.path.exists(path / name) for name in (METADATA, SEGMENT_STATE_FILENAME)):
                continue
            if not path.is_symlink():
                pending.appendleft(path)
            elif path.resolve() not in (*real_directory.parents, *real_root.parents):
                pending.append(path)
    return sorted(files, key=lambda file: (file.parts[:-1], file.name))


def _log_listing_error(error: OSError) -> None:
    logger.warning("%s cannot be listed (%s), so its files are not used.", error.filename, error.strerror)
