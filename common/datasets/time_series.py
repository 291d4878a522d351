"""The unlabelled time series of a dataset, which can be predicted but not trained on."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from nibabel import Nifti1Header
from nibabel.openers import ImageOpener

from common.base.errors import join_truncated
from common.datasets.case import Case
from common.datasets.index import DatasetIndex
from common.io.image import is_time_series
from common.io.itk_formats import open_with_itk
from common.io.nibabel_formats import has_time_axis, open_with_nibabel
from common.io.readers import ITK_SUFFIXES, NIBABEL_SUFFIXES, NIFTI_SUFFIXES, get_suffix

MAX_LISTED_SERIES = 5


def is_unlabeled_series(case: Case) -> bool:
    """Return whether `case` has no label, and the header of its only image file is that of a time series."""
    if case.label or case.extra_channels:
        return False
    with suppress(Exception):  # Each library raises different exceptions for a corrupt file, which loading reports.
        status = case.image.stat()
        return _has_series_header(case.image, (status.st_mtime_ns, status.st_size))
    return False


@cache
def _has_series_header(path: Path, _file_signature: tuple[int, int]) -> bool:
    """The result is cached until `_file_signature` changes, because a command splits its dataset several times."""
    if get_suffix(path) in NIFTI_SUFFIXES and _is_nifti1_volume(path):
        return False
    if get_suffix(path) in NIBABEL_SUFFIXES:
        image = open_with_nibabel(path)
        return len(image.shape) == 4 and is_time_series(image.shape[3], has_time_axis(image))
    if get_suffix(path) in ITK_SUFFIXES:
        reader, key = open_with_itk(path), "NRRD_kinds[3]"
        frame_count = max([*reader.GetSize()[3:], reader.GetNumberOfComponents()])
        return is_time_series(frame_count, reader.HasMetaDataKey(key) and reader.GetMetaData(key) == "time")
    return False


def _is_nifti1_volume(path: Path) -> bool:
    """Parse only the header of the commonest kind of file, which takes a fraction of the time of `nibabel.load`."""
    with ImageOpener(str(path)) as file:
        header = Nifti1Header(file.read(Nifti1Header.sizeof_hdr), check=False)
    return bool(header["sizeof_hdr"] == Nifti1Header.sizeof_hdr and header["dim"][0] < 4)


def exclude_time_series(index: DatasetIndex) -> DatasetIndex:
    """Return `index` without its unlabelled time series, and with a warning that names them."""
    if not (names := {case.name for case in index.cases if is_unlabeled_series(case)}):
        return index
    listing = join_truncated(sorted(names), MAX_LISTED_SERIES)
    warning = f"{len(names)} unlabelled time series can be predicted, but not trained on: {listing}"
    cases = [case for case in index.cases if case.name not in names]
    return replace(index, cases=cases, warnings=[*index.warnings, warning])
