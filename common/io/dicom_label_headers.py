"""The header of a DICOM-SEG or an RTSTRUCT: the names of its segments, and the images that it refers to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from common.base.errors import summarize_error

if TYPE_CHECKING:
    from pydicom import Dataset

DICOM_SEG, RTSTRUCT = "a DICOM-SEG", "an RTSTRUCT"
LABEL_SOP_CLASSES = {
    "1.2.840.10008.5.1.4.1.1.66.4": DICOM_SEG,
    "1.2.840.10008.5.1.4.1.1.66.7": DICOM_SEG,  # A label map.
    "1.2.840.10008.5.1.4.1.1.481.3": RTSTRUCT,
}
# Per-Frame Functional Groups and ROI Contour Sequence, which are large and follow all attributes that are needed.
LARGE_SEQUENCE_TAGS = (0x52009230, 0x30060039)


@dataclass(frozen=True, slots=True)
class LabelHeader:
    """A label file of the given `kind`, with its segment `names` by number, or the `error` that parsing raised.

    The UIDs are those of the images that it was drawn on.
    """

    kind: str
    error: str = ""
    names: Mapping[int, str] = field(default_factory=dict)
    instance_uids: frozenset[str] = frozenset()
    series_uids: frozenset[str] = frozenset()
    frame_of_reference_uids: frozenset[str] = frozenset()


def read_label_attributes(path: Path, first_bytes: bytes) -> LabelHeader | None:
    """Parse `path`, if its `first_bytes` have the SOP class of a label."""
    from pydicom.filereader import read_partial

    if not (kind := next((kind for uid, kind in LABEL_SOP_CLASSES.items() if uid.encode() in first_bytes), None)):
        return None
    try:
        with path.open("rb") as file:
            dataset = read_partial(file, lambda tag, *_: tag in LARGE_SEQUENCE_TAGS, force=True)
        return _parse_segmentation(dataset) if kind == DICOM_SEG else _parse_structure_set(dataset)
    except Exception as error:  # pydicom raises many exception types for a corrupt file.
        return LabelHeader(kind, summarize_error(error))


def _list_items(parents: Iterable[Dataset], *keywords: str) -> list[Dataset]:
    """Return the items of the nested sequences `keywords` of all `parents`."""
    for keyword in keywords:
        parents = [item for parent in parents for item in parent.get(keyword) or []]
    return list(parents)


def _collect_uids(items: Iterable[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(str(uid) for item in items if (uid := item.get(keyword)))


def _parse_names(items: Iterable[Dataset], number_keyword: str, name_keyword: str) -> dict[int, str]:
    names = {int(item[number_keyword].value): str(item.get(name_keyword) or "").strip() for item in items}
    return {number: name or f"Segment {number}" for number, name in names.items()}


def _parse_segmentation(dataset: Dataset) -> LabelHeader:
    series = _list_items([dataset], "ReferencedSeriesSequence")
    names = _parse_names(dataset.SegmentSequence, "SegmentNumber", "SegmentLabel")
    if dataset.get("SegmentationType") == "LABELMAP":
        names.pop(dataset.get("PixelPaddingValue", 0), None)  # The background.
    return LabelHeader(
        DICOM_SEG,
        names=names,
        instance_uids=_collect_uids(_list_items(series, "ReferencedInstanceSequence"), "ReferencedSOPInstanceUID"),
        series_uids=_collect_uids(series, "SeriesInstanceUID"),
        frame_of_reference_uids=_collect_uids([dataset], "FrameOfReferenceUID"),
    )


def _parse_structure_set(dataset: Dataset) -> LabelHeader:
    rois = dataset.StructureSetROISequence
    series = _list_items(
        [dataset], "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"
    )
    return LabelHeader(
        RTSTRUCT,
        names=_parse_names(rois, "ROINumber", "ROIName"),
        instance_uids=_collect_uids(_list_items(series, "ContourImageSequence"), "ReferencedSOPInstanceUID"),
        series_uids=_collect_uids(series, "SeriesInstanceUID"),
        frame_of_reference_uids=_collect_uids(rois, "ReferencedFrameOfReferenceUID"),
    )
