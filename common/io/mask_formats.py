"""The file formats of predicted masks: which scans each can represent, and how it is written."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.Image

from common.base.errors import InputError
from common.io.dicom import is_dicom, select_scan_series
from common.io.image import Segment
from common.io.itk_formats import open_with_itk
from common.io.nibabel_formats import open_with_nibabel
from common.io.readers import ITK_SUFFIXES, NIBABEL_SUFFIXES, get_suffix, read_image
from common.io.writers import write_seg_nrrd
from common.schemas.plan import Plan

OutputFormat = Literal["nifti", "nrrd", "png", "dicom-seg", "rtstruct"]

MASK_SUFFIXES = {"nifti": ".nii.gz", "nrrd": ".seg.nrrd", "png": ".png", "dicom-seg": ".dcm", "rtstruct": ".dcm"}
DICOM_FORMATS = ("dicom-seg", "rtstruct")
MAX_DICOM_NAME_BYTES = 64


def check_output_format(output_format: str, scans: Iterable[Path], plan: Plan | None = None) -> None:
    """Raise `InputError` unless `output_format` can hold the classes of `plan` and the mask of each of `scans`.

    Before there is a `plan`, only the scans are checked. An unreadable scan passes, so that it fails alone later.
    """
    if output_format not in MASK_SUFFIXES:
        raise InputError(f"output_format: expected one of {', '.join(MASK_SUFFIXES)}, got {output_format!r}")
    if output_format == "nifti":
        return
    if output_format in DICOM_FORMATS:
        if not find_spec("highdicom"):
            raise InputError(
                f"output_format: {output_format} needs highdicom. Install semiseg's extra 'dicom', "
                "in another environment than MONAI Label's."
            )
        names = (plan.class_names if plan else None) or ()
        if invalid := [name for name in names if "\\" in name or len(name.encode()) > MAX_DICOM_NAME_BYTES]:
            raise InputError(
                f"output_format: a name in {output_format} has at most {MAX_DICOM_NAME_BYTES} bytes and no backslash, "
                f"but class_names has {invalid[0]!r}. Use nrrd or nifti."
            )
    for scan in scans:
        if problem := _find_problem(output_format, scan, plan.in_channels if plan else None):
            raise InputError(f"output_format: {output_format} cannot hold the mask of {scan}, {problem}. Use nifti.")


def _find_problem(output_format: str, scan: Path, channels: int | None) -> str | None:
    with suppress(InputError):
        if output_format in DICOM_FORMATS:
            return _find_dicom_problem(output_format, scan)
        if channels == 1 and _count_frames(scan) > 1:
            return "which is a time series"
        if output_format == "png":
            size = np.atleast_3d(read_image(scan, "image", (channels or 1) > 1).array).shape[:3]
            return None if size[2] in (1, channels) else f"which is a volume of size {size}, and not a 2D image"
    return None


def _count_frames(scan: Path) -> int:
    """Return the length of the fourth axis in the header of `scan`."""
    with suppress(Exception):  # Each library raises different exceptions for a corrupt file.
        if get_suffix(scan) in NIBABEL_SUFFIXES:
            return math.prod(open_with_nibabel(scan).shape[3:])
        if get_suffix(scan) in ITK_SUFFIXES:
            reader = open_with_itk(scan)
            return math.prod(reader.GetSize()[3:]) * reader.GetNumberOfComponents()
    return 1


def _find_dicom_problem(output_format: str, scan: Path) -> str | None:
    if not (scan.is_dir() or is_dicom(scan)):
        return "which is not DICOM, so there is no series to refer to"
    series = select_scan_series(scan)
    paths, frames = set(series.scan_paths), series.scan_stacks[0]
    headers = [header for header in series.headers if header.path in paths]
    if series.is_multiframe and (len(headers) > 1 or len(frames) < headers[0].frame_count):
        return "whose frames are not exactly those of one file, each with a position"
    has_geometry = all(frame.position and frame.orientation and frame.pixel_spacing for frame in frames)
    if output_format == "rtstruct" and not has_geometry:
        return "which has no patient coordinates for contours"
    for header in headers:
        uids = {
            "SOPClassUID": header.sop_class,
            "SOPInstanceUID": header.instance_uid,
            "SeriesInstanceUID": header.series_uid,
            "StudyInstanceUID": header.study_uid,
            "FrameOfReferenceUID": header.frame_of_reference_uid or not frames[0].position,
        }
        if missing := [keyword for keyword, uid in uids.items() if not uid]:
            return f"whose file {header.path.name} has no {' or '.join(missing)} to refer to"
    return None


def write_mask(
    path: Path,
    output_format: OutputFormat,
    mask: np.ndarray,
    scan: Path,
    affine: np.ndarray | None,
    segments: Sequence[Segment],
    version: str,
) -> None:
    """Write `mask`, which has the `affine` of `scan` and the classes `segments`. DICOM records the model's `version`.

    NIfTI has its own writers, which also take other arrays than masks.
    """
    mask = mask.astype(np.min_scalar_type(max(segment.value for segment in segments)), copy=False)
    if output_format == "png":
        PIL.Image.fromarray(mask.T).save(path, "PNG")
    elif output_format == "nrrd":
        write_seg_nrrd(path, mask, affine, segments)
    else:
        from common.io.dicom_writers import write_dicom_seg, write_rtstruct  # highdicom is optional.

        write = write_dicom_seg if output_format == "dicom-seg" else write_rtstruct
        try:
            write(path, np.atleast_3d(mask), scan, segments, version)
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # highdicom rejects the source's header.
            raise InputError(f"{scan}: its {output_format} cannot be written ({error}). Use nifti") from error
