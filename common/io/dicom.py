"""Finding and reading DICOM scans.

The path of a scan is its directory or, in a directory with several scans, one of its files.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from common.base.errors import InputError, create_corrupt_file_error, join_truncated
from common.io.dicom_headers import Header, read_first_bytes, read_header
from common.io.dicom_series import Series, group_series, select_scans
from common.io.image import Image

MAX_LISTED_PATHS = 5
AUXILIARY_KIND = "a localiser or a screen capture, not a scan"


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file other than a DICOMDIR, by its suffix or its first bytes."""
    if not path.is_file() or path.name == "DICOMDIR":
        return False
    return path.suffix.lower() == ".dcm" or read_first_bytes(path)[128:132] == b"DICM"


def list_dicom_files(source: Path) -> list[Path]:
    """Return the files that determine the scan `source`, in sorted order. For any other file, return only `source`."""
    if source.is_dir():
        return [path for path in sorted(source.iterdir()) if path.name[0] != "." and is_dicom(path)]
    if not is_dicom(source):
        return [source]
    header = read_header(source)
    if not header.frames or header.scan_id == str(source):
        return [source]
    paths_by_scan = _index_directory(source.parent, source.parent.stat().st_mtime_ns)
    paths = paths_by_scan.get(header.scan_id, [])
    if source not in paths or any(read_header(path).scan_id != header.scan_id for path in paths):
        _index_directory.cache_clear()  # A file was edited in place, which leaves the directory's mtime unchanged.
        paths_by_scan = _index_directory(source.parent, source.parent.stat().st_mtime_ns)
        paths = paths_by_scan.get(header.scan_id, [])
    # The only series of a directory has the directory as its path, so one of its files is a 2D image.
    is_single_slice = len(paths_by_scan) == 1 and header.frame_count == 1
    return [source] if is_single_slice or source not in paths else list(paths)


@lru_cache(256)
def _index_directory(directory: Path, _mtime_ns: int) -> dict[str, list[Path]]:
    """Map each `scan_id` in `directory` to its files."""
    paths_by_scan: dict[str, list[Path]] = {}
    for header in map(read_header, list_dicom_files(directory)):
        if not header.non_image_kind:
            paths_by_scan.setdefault(header.scan_id, []).append(header.path)
    return paths_by_scan


def read_patient_id(path: Path) -> str:
    """Return the PatientID of the scan `path`, or "" if it has none, is unreadable or is not DICOM."""
    files = list_dicom_files(path) if path.is_dir() else filter(is_dicom, [path])
    return next(filter(None, (read_header(file).patient_id for file in files)), "")


def read_dicom(source: Path) -> Image:
    """Read the scan `source`, which is a directory with one scan, a multi-frame file, or a file of a series."""
    from common.io.dicom_volume import read_volume  # It imports pydicom.

    return read_volume(source, select_scan_series(source))


def select_scan_series(source: Path) -> Series:
    """Return the series of the scan `source`, from the headers alone."""
    headers = list(map(read_header, list_dicom_files(source)))
    if corrupt := next((header for header in headers if header.error), None):
        raise create_corrupt_file_error(corrupt.path, corrupt.error)
    if not headers:
        raise InputError(f"{source}: contains no DICOM files")
    all_series = group_series(headers)
    if not (scans := select_scans(all_series) or all_series):
        raise InputError(f"{headers[0].path}: is {headers[0].non_image_kind}")
    if len(scans) > 1:
        raise InputError(
            f"{source}: contains {len(scans)} DICOM series, but one scan is expected. "
            f"Name one file of the series instead, such as {scans[0].path.name}"
        )
    return scans[0]


def find_dicom_scans(files: Sequence[Path]) -> tuple[dict[Path, Path], list[str]]:
    """Find the DICOM scans among `files`, and ignore files of other formats.

    Returns:
        The path of each scan, mapped to the virtual path from which its case is named, and warnings that name the
        skipped files, except labels. A corrupt file is returned as a scan, so that reading it reports the error.
    """
    _index_directory.cache_clear()
    headers_by_directory: dict[Path, list[Header]] = {}
    for file in sorted(files):
        if file.name[0] != "." and (file.name == "DICOMDIR" or is_dicom(file)):
            headers_by_directory.setdefault(file.parent, []).append(read_header(file))
    all_series = {directory: group_series(headers) for directory, headers in headers_by_directory.items()}
    selected = {directory: select_scans(series) for directory, series in all_series.items()}
    if not any(selected.values()):  # A dataset may consist of localisers.
        selected = all_series
    names: dict[Path, Path] = {}
    skipped: dict[str, list[Path]] = {}
    for directory, headers in headers_by_directory.items():
        names |= _name_scans(directory, selected[directory], headers)
        used_paths = {path for series in selected[directory] for path in series.scan_paths}
        for header in headers:
            if header.path not in used_paths and not header.error and not header.label:
                skipped.setdefault(header.non_image_kind or AUXILIARY_KIND, []).append(header.path)
    warnings = [f"Skipped {_format_paths(paths)}: {kind}" for kind, paths in skipped.items()]
    return names, warnings


def _name_scans(directory: Path, scans: Sequence[Series], headers: Sequence[Header]) -> dict[Path, Path]:
    """Map the path of each of `scans`, and of each corrupt file among `headers`, to its virtual path."""
    corrupt = [Series([header]) for header in headers if header.error]
    if len(scans) == 1 and not (scans[0].is_multiframe and len(headers) > len(scans[0].headers)):
        return {directory: directory}
    if corrupt and not scans:
        return {directory: directory}
    name_counts = Counter(series.name.casefold() for series in [*scans, *corrupt])
    return {
        series.path: directory / (series.name if name_counts[series.name.casefold()] == 1 else series.unique_name)
        for series in [*scans, *corrupt]
    }


def _format_paths(paths: Sequence[Path]) -> str:
    """List `paths`, starting with the first of each directory."""
    first_paths = {path.parent: path for path in reversed(paths)}
    return join_truncated(sorted(paths, key=lambda path: path != first_paths[path.parent]), MAX_LISTED_PATHS)
