"""Decoding the segments of a DICOM-SEG and the ROIs of an RTSTRUCT into voxels of a given grid.

highdicom reads only the former, and needs pydicom 3, which MONAI Label's environment lacks.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine
from pydicom.dataelem import RawDataElement

from common.base.errors import InputError, create_corrupt_file_error, summarize_error
from common.io.contours import fill_contours
from common.io.dicom_headers import Frame, parse_frames
from common.io.dicom_volume import LPS_TO_RAS, compute_frame_affine
from common.io.image import Image, check_voxel_count

# Frames and contours may be this many voxels from the grid, because files store rounded positions.
GRID_TOLERANCE = 0.25
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass
class SegmentVoxels:
    """The voxels of one segment, as arrays of flat indices. It `is_cropped` if it extends beyond the grid."""

    indices: list[np.ndarray] = field(default_factory=list)
    is_cropped: bool = False

    def add_voxels(self, coordinates: np.ndarray, size: tuple[int, ...]) -> None:
        """Add the voxels at `coordinates`, of shape (3, count), that are inside a grid of `size`."""
        is_inside = ((coordinates >= 0) & (coordinates < np.array(size)[:, None])).all(axis=0)
        self.indices.append(np.ravel_multi_index(tuple(coordinates[:, is_inside]), size).astype(np.int32))
        self.is_cropped |= not is_inside.all()


@contextmanager
def _open_label(path: Path) -> Iterator[pydicom.Dataset]:
    """Yield the dataset of `path`. pydicom parses lazily, so the errors of the whole block are converted."""
    try:
        yield pydicom.dcmread(path, force=True)
    except InputError, MemoryError:
        raise
    except Exception as error:  # pydicom raises many exception types for a corrupt file.
        raise create_corrupt_file_error(path, summarize_error(error)) from error


def read_segments(path: Path, numbers: Collection[int], grid: Image) -> dict[int, SegmentVoxels]:
    """Return the voxels on `grid` of the segments or ROIs of `path` that have the `numbers`."""
    segments = {number: SegmentVoxels() for number in numbers}
    with _open_label(path) as dataset:
        decode = _decode_frames if "SegmentSequence" in dataset else _decode_contours
        decode(path, dataset, grid, segments)
    return segments


def read_positions(path: Path) -> np.ndarray:
    """Return a point in RAS+ millimetres on each frame or contour of `path`, as (count, 3)."""
    with _open_label(path) as dataset:
        if "SegmentSequence" in dataset:
            points = [frame.position for frame in parse_frames(path, dataset) if frame.position]
            return np.reshape(points, (-1, 3)) * LPS_TO_RAS
        contours = (contour for roi in dataset.ROIContourSequence for contour in _list_closed_contours(roi))
        return np.reshape([contour[0] for contour in contours], (-1, 3))


def read_first_slice(path: Path) -> Image:
    """Return an empty slice at the first frame of the DICOM-SEG `path`, with the slice spacing that it declares."""
    with _open_label(path) as dataset:
        frame = parse_frames(path, dataset)[0]
        check_voxel_count(path, frame.size)
        array = np.zeros((*frame.size, 1), np.uint8)
        if not frame.position:
            return Image(array)
        measures = _get_functional_group(dataset, 0, "PixelMeasuresSequence")
        affine = compute_frame_affine(frame)
        affine[:3, 2] *= abs(float(measures.get("SpacingBetweenSlices") or measures.SliceThickness))
        return Image(array, affine, tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist()))


def _get_functional_group(dataset: pydicom.Dataset, frame_index: int, keyword: str) -> pydicom.Dataset:
    group = dataset.PerFrameFunctionalGroupsSequence[frame_index]
    return (group if keyword in group else dataset.SharedFunctionalGroupsSequence[0])[keyword][0]


def _decode_frames(path: Path, dataset: pydicom.Dataset, grid: Image, segments: dict[int, SegmentVoxels]) -> None:
    frames, size = parse_frames(path, dataset), grid.array.shape[:3]
    check_voxel_count(path, (*frames[0].size, len(frames)))
    planes = dataset.pixel_array.reshape(len(frames), dataset.Rows, dataset.Columns)
    threshold = dataset.MaximumFractionalValue / 2 if dataset.SegmentationType == "FRACTIONAL" else 1
    for frame, plane in zip(frames, planes, strict=True):
        if dataset.SegmentationType == "LABELMAP":
            masks = {number: plane == number for number in segments.keys() & np.unique(plane).tolist()}
        else:
            identification = _get_functional_group(dataset, frame.index, "SegmentIdentificationSequence")
            masks = {identification.ReferencedSegmentNumber: plane >= threshold}
        for number, mask in masks.items():
            if number in segments and mask.any():
                rows, columns = np.divmod(np.flatnonzero(mask), dataset.Columns)
                segments[number].add_voxels(_locate_frame(frame, grid) @ [columns, rows, np.ones_like(rows)], size)


def _locate_frame(frame: Frame, grid: Image) -> np.ndarray:
    """Return the integer matrix that maps (column, row, 1) of `frame` to the indices of `grid`."""
    if grid.affine is None or not (frame.position and frame.orientation):
        if grid.array.shape[:3] != (*frame.size, 1):
            raise InputError(f"{frame.path}: it or its scan has no geometry, so its frames cannot be located")
        return np.diag([1, 1, 0])
    transform = np.linalg.solve(grid.affine, compute_frame_affine(frame))[:3, [0, 1, 3]]
    rounded = np.rint(transform)
    max_offset = (np.abs(transform - rounded) @ [*frame.size, 1]).max()
    if max_offset > GRID_TOLERANCE or (np.abs(rounded[:, :2]).sum(axis=0) != 1).any():
        raise InputError(
            f"{frame.path}: frame {frame.index + 1}, at {frame.position} with the pixel spacing {frame.pixel_spacing}, "
            "is not on the voxel grid of its scan. Export it on that grid"
        )
    return rounded.astype(int)


def _list_closed_contours(roi: pydicom.Dataset) -> list[np.ndarray]:
    """Return the contours of `roi` that enclose an area, each as (vertices, 3) in RAS+ millimetres."""
    contours = [item for item in roi.get("ContourSequence") or [] if item.ContourGeometricType in CLOSED_CONTOUR_TYPES]
    # pydicom would create an object for each coordinate, which takes most of the reading time.
    values = (item.get_item("ContourData").value for item in contours)
    return [np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3) * LPS_TO_RAS for text in values if text]


def _decode_contours(path: Path, dataset: pydicom.Dataset, grid: Image, segments: dict[int, SegmentVoxels]) -> None:
    element = dataset.get_item("ROIContourSequence")
    if element is None or (
        isinstance(element, RawDataElement) and element.length not in (UNDEFINED_LENGTH, len(element.value or b""))
    ):
        raise InputError(f"{path}: is truncated or corrupt: its ROIContourSequence is incomplete. Export it again")
    if grid.affine is None:
        raise InputError(f"{path}: its contours are in millimetres, but its scan has no geometry")
    size, to_indices = grid.array.shape[:3], np.linalg.inv(grid.affine)
    for roi in dataset.ROIContourSequence:
        if (segment := segments.get(int(roi.ReferencedROINumber))) is None:
            continue
        polygons_by_slice = defaultdict(list)
        for contour in _list_closed_contours(roi):
            vertices = apply_affine(to_indices, contour)
            axis, index = _find_slice(path, vertices)
            polygons_by_slice[axis, index].append(np.delete(vertices, axis, axis=1))
            segment.is_cropped |= bool(((vertices <= -1) | (vertices >= size)).any())
        for (axis, index), polygons in polygons_by_slice.items():
            vertices, limits = np.concatenate(polygons), np.delete(size, axis)
            start, end = np.floor([vertices.min(axis=0), vertices.max(axis=0) + 2]).clip(0, limits).astype(int)
            width, height = np.maximum(end - start, 1)
            pixels = (
                np.nonzero(fill_contours([polygon - start for polygon in polygons], (width, height))) + start[:, None]
            )
            segment.add_voxels(np.insert(pixels, axis, index, axis=0), size)


def _find_slice(path: Path, vertices: np.ndarray) -> tuple[int, int]:
    """Return the axis and the index of the slice that contains `vertices`, which are voxel coordinates."""
    indices = np.rint(vertices[0])
    offsets = np.abs(vertices - indices).max(axis=0)
    axis = min((2, 1, 0), key=lambda axis: round(offsets[axis], 2))
    if not offsets[axis] <= GRID_TOLERANCE:
        raise InputError(
            f"{path}: a contour is up to {offsets[axis]:.2g} voxels from the nearest slice of its scan, "
            "so it was drawn on another series. Export it for this one"
        )
    return axis, int(indices[axis])
