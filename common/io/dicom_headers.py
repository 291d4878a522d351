"""The header of one DICOM file, parsed with pydicom 2 or 3."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.base.errors import InputError, summarize_error
from common.io.dicom_label_headers import LabelHeader, read_label_attributes

if TYPE_CHECKING:
    from pydicom import Dataset

HEADER_CACHE_SIZE = 100_000
# The descriptions of objects that are not parsed, by the SOP class UID in a file's first bytes.
UNSUPPORTED_SOP_CLASSES = {
    b"1.2.840.10008.5.1.4.1.1.481.2": "an RTDOSE, not a scan",
    b"1.2.840.10008.1.3.10": "a DICOMDIR index, not a scan",
}
# The attributes of a frame, with the functional group that contains each in an enhanced file.
FUNCTIONAL_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}
# Frame Time and Frame Time Vector.
FRAME_TIME_TAGS = (0x00181063, 0x00181065)

type Vector = tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Frame:
    """One slice of the file `path`. Vectors are in LPS+ millimetres, and are empty if the file omits them."""

    path: Path
    index: int
    size: tuple[int, int]
    position: Vector
    orientation: Vector
    pixel_spacing: Vector
    slope: float
    intercept: float


@dataclass(frozen=True, slots=True)
class Header:
    """The attributes of the file `path` that identify its scan and describe its pixels.

    Attributes:
        scan_id: Equal for the files of one scan. A multi-frame file is a separate scan, unless it is concatenated.
        non_image_kind: What the file is, if it is not an image.
        error: Why the file cannot be parsed.
        label: Its segments and references, if it is a DICOM-SEG or an RTSTRUCT.
        frames: One entry per frame that the header describes. Without functional groups, only the first is described.
        frame_count: The declared number of frames.
        concatenated_file_count: The declared number of files in the concatenation, or 0.
        is_dynamic: Whether the frames are declared to be time points.
        pixel_format: The bits allocated, the bits stored and the pixel representation.
        pixel_offset: The offset of the pixel data in the file.
    """

    path: Path
    scan_id: str
    non_image_kind: str = ""
    error: str = ""
    label: LabelHeader | None = None
    instance_uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    frame_of_reference_uid: str = ""
    patient_id: str = ""
    series_number: str = ""
    description: str = ""
    modality: str = ""
    sop_class: str = ""
    transfer_syntax: str = ""
    is_localizer: bool = False
    is_dynamic: bool = False
    frames: tuple[Frame, ...] = ()
    frame_count: int = 0
    concatenated_file_count: int = 0
    samples_per_pixel: int = 1
    bits_per_pixel: int = 0
    pixel_format: tuple[int | None, ...] = ()
    pixel_offset: int = 0


def read_first_bytes(path: Path) -> bytes:
    """Return the preamble and the start of the file meta information of `path`."""
    with path.open("rb") as file:
        return file.read(512)


def read_header(path: Path) -> Header:
    """Return the header of `path`, which is parsed again only if the file has changed."""
    try:
        status = path.stat()
    except OSError as error:
        return Header(path, str(path), error=str(error))
    return _read_cached_header(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(HEADER_CACHE_SIZE)
def _read_cached_header(path: Path, *_: int) -> Header:
    try:
        return _parse_header(path)
    except Exception as error:  # pydicom raises many exception types for a corrupt file.
        return Header(path, str(path), error=summarize_error(error))


def _parse_header(path: Path) -> Header:
    import pydicom  # It takes a third of a second, which datasets without DICOM files need not spend.

    first_bytes = read_first_bytes(path)
    if label := read_label_attributes(path, first_bytes):
        return Header(path, str(path), non_image_kind=f"{label.kind}, which is a label and not a scan", label=label)
    for uid, kind in UNSUPPORTED_SOP_CLASSES.items():
        if uid in first_bytes:
            return Header(path, str(path), non_image_kind=kind)
    with path.open("rb") as file:
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        # The Pixel Data element starts with 8 bytes of tag and length, and 4 more if its VR is explicit.
        element_offset, element_start = file.tell(), file.read(6)
        pixel_offset = element_offset + (12 if element_start[4:] in (b"OB", b"OW", b"OF", b"OD") else 8)
    sop_class = _get_code(dataset, "SOPClassUID") or _get_code(dataset.file_meta, "MediaStorageSOPClassUID")
    if "Rows" not in dataset or "BitsAllocated" not in dataset:
        name = pydicom.uid.UID(sop_class).name
        if "Image Storage" in name or ("SOPInstanceUID" not in dataset and "Modality" not in dataset):
            raise InputError("its header ends before the image attributes")
        return Header(path, str(path), non_image_kind=f"a non-image object ({name})")
    frame_count = int(_get_code(dataset, "NumberOfFrames") or 1) or 1
    series_number = _get_code(dataset, "SeriesNumber")
    series_id = _get_code(dataset, "SeriesInstanceUID") or f"{_get_code(dataset, 'StudyInstanceUID')} {series_number}"
    samples_per_pixel = dataset.get("SamplesPerPixel") or 1
    # YBR_FULL_422 stores two samples per pixel.
    stored_samples = 2 if _get_code(dataset, "PhotometricInterpretation").endswith("422") else samples_per_pixel
    return Header(
        path,
        _get_code(dataset, "ConcatenationUID") or (str(path) if frame_count > 1 else series_id),
        instance_uid=_get_code(dataset, "SOPInstanceUID"),
        series_uid=_get_code(dataset, "SeriesInstanceUID"),
        study_uid=_get_code(dataset, "StudyInstanceUID"),
        frame_of_reference_uid=_get_code(dataset, "FrameOfReferenceUID"),
        patient_id=str(dataset.get("PatientID") or "").strip(),
        series_number=series_number,
        description=str(dataset.get("SeriesDescription") or ""),
        modality=_get_code(dataset, "Modality"),
        sop_class=sop_class,
        transfer_syntax=_get_code(dataset.file_meta, "TransferSyntaxUID"),
        is_localizer="LOCALIZER" in _get_code(dataset, "ImageType").upper(),
        is_dynamic=frame_count > 1 and _has_time_axis(dataset),
        frames=parse_frames(path, dataset),
        frame_count=frame_count,
        concatenated_file_count=dataset.get("InConcatenationTotalNumber") or 0,
        samples_per_pixel=samples_per_pixel,
        bits_per_pixel=dataset.BitsAllocated * stored_samples,
        pixel_format=(dataset.BitsAllocated, dataset.get("BitsStored"), dataset.get("PixelRepresentation")),
        pixel_offset=pixel_offset,
    )


def _has_time_axis(dataset: Dataset) -> bool:
    """Return whether `dataset` is a cine loop, or a gated or dynamic nuclear medicine image."""
    if dataset.get("FrameIncrementPointer") in FRAME_TIME_TAGS:
        return True
    return (dataset.get("NumberOfTimeSlots") or 1) > 1 or "DYNAMIC" in _get_code(dataset, "ImageType").split("\\")[2:3]


def _get_code(dataset: Dataset, keyword: str) -> str:
    """Return the ASCII value of `keyword`, without pydicom's conversion, which is slow and warns of invalid values."""
    from pydicom.datadict import tag_for_keyword
    from pydicom.dataelem import RawDataElement

    tag = tag_for_keyword(keyword) or 0
    element: Any = dataset.get_item(tag) if tag in dataset else None
    if element is None or element.value is None:
        return ""
    if isinstance(element, RawDataElement):
        return (element.value or b"").decode("latin-1").strip(" \0")
    return "\\".join(map(str, element.value)) if element.VM > 1 else str(element.value)


def _parse_vectors(dataset: Dataset, is_functional_group: bool) -> dict[str, Vector]:
    """Return the attributes of `FUNCTIONAL_GROUPS` that `dataset` contains."""
    vectors = {}
    for keyword, group in FUNCTIONAL_GROUPS.items():
        for item in (dataset.get(group) or []) if is_functional_group else [dataset]:
            if (text := _get_code(item, keyword)).strip("\\ "):
                vectors[keyword] = tuple(float(value.replace(",", ".")) for value in text.split("\\"))
                if not all(map(math.isfinite, vectors[keyword])):
                    raise InputError(f"{keyword} is {text}")
    return vectors


def parse_frames(path: Path, dataset: Dataset) -> tuple[Frame, ...]:
    """Return the frames that `dataset`, the header of `path`, describes."""
    defaults = dict.fromkeys(FUNCTIONAL_GROUPS, ()) | {"RescaleSlope": (1.0,), "RescaleIntercept": (0.0,)}
    shared: dict[str, Vector] = defaults | _parse_vectors(dataset, False)
    for group in dataset.get("SharedFunctionalGroupsSequence") or []:
        shared |= _parse_vectors(group, True)
    overrides = [_parse_vectors(group, True) for group in dataset.get("PerFrameFunctionalGroupsSequence") or []]
    size, frames = (int(dataset.Columns), int(dataset.Rows)), []
    for index, override in enumerate(overrides or [{}]):
        position, orientation, spacing, slope, intercept = (shared | override).values()
        if len(position) not in (0, 3) or len(orientation) not in (0, 6):
            raise InputError(f"ImagePositionPatient is {position} and ImageOrientationPatient is {orientation}")
        frames.append(Frame(path, index, size, position, orientation, spacing, slope[0] or 1.0, intercept[0]))
    return tuple(frames)
