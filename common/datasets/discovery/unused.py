"""Reporting the files in a dataset directory that belong to no case."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import join_truncated
from common.datasets.case import Case, get_case_name
from common.datasets.discovery.sources import SourceFile, classify_source, get_pairing_key
from common.io.dicom import is_dicom
from common.io.dicom_headers import read_header
from common.io.readers import RASTER_SUFFIXES, SUFFIXES_WITH_DATA_FILE, get_suffix

MAX_LISTED_FILES = 10
PREVIEW_SUFFIXES = (".jpg", ".jpeg", ".bmp")
DATA_FILE_PATTERN = r"(.+)\.(?:img|z?raw)(?:\.gz)?"
IMAGE_FILE_PATTERN = r".+\.(?:img|mnc|gipl|np[yz]|gif|webp|jp2|vt[ik]|mat|stl|mrc|czi|svs|par|rec|roi)(?:\.gz)?"
# These files contain no image, so they are reported only if they appear to be the label of a scan.
DOCUMENT_PATTERN = (
    r".+\.(?:txt|md|rst|pdf|docx?|html?|jsonl?|ya?ml|toml|xml|[ct]sv|xlsx?|list|cfg|ini|log|db|lock|py|ipynb|sh"
    r"|bva?[el]c?|pth?|ts)|readme|licen[cs]e|changes|dicomdir|version|events\.out\..+"
)


def describe_unused(paths: Sequence[Path], reason: str) -> list[str]:
    """Return a warning that `paths` are not used for the `reason`, or none if there are no paths."""
    listing = join_truncated(paths, MAX_LISTED_FILES)
    return [f"{len(paths)} file(s) are not used, because {reason}: {listing}"] if paths else []


def find_previews(sources: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the JPEG and BMP files among `sources`, if the other scans are volumes and no mask is a 2D image."""
    previews = [source for source in sources if get_suffix(source.path) in PREVIEW_SUFFIXES]
    if not previews or any(source.is_mask and get_suffix(source.path) in RASTER_SUFFIXES for source in sources):
        return []
    scans = (source for source in sources if not source.is_mask and get_suffix(source.path) not in PREVIEW_SUFFIXES)
    scan = next(scans, None)
    return previews if scan and scan.is_volume() else []


def describe_unsupported(root: Path, files: Sequence[Path], cases: Sequence[Case]) -> tuple[list[str], list[str]]:
    """Return errors for the labels, and warnings for the other `files` below `root`, whose format has no reader.

    A file is a label if its path says so, and if it is an image or has the name of an unlabelled one of `cases`.
    """
    stems = {file.with_name(get_case_name(file)): get_suffix(file) for file in files if get_suffix(file)}
    unlabeled_keys = {get_pairing_key(case.name) for case in cases if not case.label}
    errors: list[str] = []
    files_by_suffix = defaultdict(list)
    for file in (file for file in files if not get_suffix(file)):
        if is_dicom(file):
            errors += _describe_dicom_label(file, root)
            continue
        data_file = re.fullmatch(DATA_FILE_PATTERN, file.name, re.IGNORECASE)
        if data_file and stems.get(file.with_name(data_file[1])) in SUFFIXES_WITH_DATA_FILE:
            continue
        source = classify_source(file.with_suffix(""), root)
        is_image = re.fullmatch(IMAGE_FILE_PATTERN, file.name, re.IGNORECASE)
        if source.is_mask and (is_image or (source.key in unlabeled_keys and source.path not in stems)):
            errors.append(f"{file}: is a label in an unsupported format. Convert it to NIfTI or PNG")
        elif not re.fullmatch(DOCUMENT_PATTERN, file.name, re.IGNORECASE):
            files_by_suffix[file.suffix.lower() if file.suffix[1:].isalpha() else ""].append(file)
    reason = "they are in unsupported formats"
    return errors, [warning for paths in files_by_suffix.values() for warning in describe_unused(paths, reason)]


def _describe_dicom_label(file: Path, root: Path) -> list[str]:
    """Return an error if `file` is a DICOM object that is neither an image nor a label, but is located as a label."""
    header = read_header(file)
    is_unsupported = header.non_image_kind and not header.label
    return [f"{file}: is {header.non_image_kind}"] if is_unsupported and classify_source(file, root).is_mask else []
