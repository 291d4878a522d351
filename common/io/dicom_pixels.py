"""Checking the declared size of DICOM pixel data, and decoding it with ITK."""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid

from common.base.errors import InputError, create_corrupt_file_error, summarize_error
from common.io.dicom_headers import Header
from common.io.image import Image

NATIVE_SYNTAXES = ("", uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
# The largest compression ratio that each of these transfer syntaxes can reach.
MAX_COMPRESSION_RATIOS = dict.fromkeys(NATIVE_SYNTAXES, 1) | {
    uid.RLELossless: 64,
    uid.DeflatedExplicitVRLittleEndian: 1032,
}
ITEM_TAG = b"\xfe\xff\x00\xe0"
JPEG_2000_START, JPEG_START = b"\xff\x4f\xff\x51", b"\xff\xd8"
# The start-of-frame markers of baseline, extended, progressive and lossless JPEG, and of JPEG-LS.
JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2, 0xFFC3, 0xFFF7)
# ITK applies the rescale of the first frame of these classes to every frame.
ENHANCED_SOP_CLASSES = (
    uid.EnhancedCTImageStorage,
    uid.EnhancedMRImageStorage,
    uid.EnhancedPETImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedMRImageStorage,
    uid.LegacyConvertedEnhancedPETImageStorage,
)
PIXEL_KEYWORDS = (
    *("SOPInstanceUID", "SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames"),
    *("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def check_pixel_data(header: Header) -> None:
    """Raise `InputError` if `header` declares more pixels or frames than its file contains."""
    path, shape, syntax = header.path, (*header.frames[0].size, header.frame_count), header.transfer_syntax
    is_deflated = syntax == uid.DeflatedExplicitVRLittleEndian
    start, is_encapsulated = header.pixel_offset, syntax not in NATIVE_SYNTAXES and not is_deflated
    stored_bytes = max(path.stat().st_size - (0 if is_deflated else start), 0)
    declared_bytes = math.prod(shape) * header.bits_per_pixel // 8
    if syntax in MAX_COMPRESSION_RATIOS and declared_bytes > stored_bytes * MAX_COMPRESSION_RATIOS[syntax]:
        problem = f"its header declares the size {shape} ({declared_bytes} bytes), but it has {stored_bytes} bytes"
    elif is_encapsulated and _count_fragments(path, start) < header.frame_count:
        problem = f"its header declares {header.frame_count} frames, but its compressed pixel data is incomplete"
    elif is_encapsulated and (size := _read_codestream_size(path, start)) and math.prod(size) < math.prod(shape[:2]):
        problem = f"its header declares the size {shape}, but its compressed frames have the size {size}"
    elif len(header.frames) not in (1, header.frame_count):
        problem = f"its header declares {header.frame_count} frames, but describes {len(header.frames)}"
    else:
        return
    raise InputError(f"{path}: is truncated or corrupt: {problem}. Export it again")


def _count_fragments(path: Path, start: int) -> int:
    """Return the number of complete fragments in the encapsulated pixel data at the offset `start` of `path`."""
    item_count, file_size = 0, path.stat().st_size
    with path.open("rb") as file:
        file.seek(start)
        while len(item := file.read(8)) == 8 and item.startswith(ITEM_TAG):
            if file.seek(struct.unpack("<I", item[4:])[0], os.SEEK_CUR) > file_size:
                return 0
            item_count += 1
    return item_count - 1  # The first item is the offset table.


def _read_codestream_size(path: Path, start: int) -> tuple[int, int] | None:
    """Return the size of the first JPEG or JPEG 2000 frame at the offset `start` of `path`, if it declares one."""
    with path.open("rb") as file:
        file.seek(start + 4)
        file.seek(int.from_bytes(file.read(4), "little") + 8, os.SEEK_CUR)  # Past the offset table and the item tag.
        data = file.read(4096)
    with suppress(struct.error):  # The size is not in `data`.
        if data.startswith(JPEG_2000_START):
            return struct.unpack_from(">II", data, 8)
        offset = len(JPEG_START)
        while data.startswith(JPEG_START):
            marker, length, _, rows, columns = struct.unpack_from(">HHBHH", data, offset)
            if marker in JPEG_FRAME_MARKERS:
                return (columns, rows) if rows else None
            offset += 2 + length
    return None


def decode_uniform_slices(headers: Sequence[Header]) -> Image | None:
    """Stack the single-frame files of `headers` in one ITK call, which is faster than one call per file.

    Return None unless they have one pixel format and rescale, because ITK casts them to the first file's data type.
    """
    formats = {(header.pixel_format, header.frames[0].slope, header.frames[0].intercept) for header in headers}
    if len(formats) == 1 and all(header.frame_count == 1 and _is_utf8(header.path) for header in headers):
        with suppress(RuntimeError):  # `decode_file` names the corrupt file.
            return Image.from_itk(sitk.ReadImage([str(header.path) for header in headers], imageIO="GDCMImageIO"))
    return None


def decode_file(header: Header) -> Image:
    """Return the rescaled frames of the file of `header` in stored order, with the geometry that ITK reports."""
    rescales = {(frame.slope, frame.intercept) for frame in header.frames}
    is_uniform = len(rescales) == 1 and (rescales == {(1, 0)} or header.sop_class in ENHANCED_SOP_CLASSES)
    if len(header.frames) == 1 or is_uniform:
        image = _read_with_itk(header.path)
    else:
        image = _read_stored_values(header.path)
        slopes, intercepts = np.transpose([(frame.slope, frame.intercept) for frame in header.frames])
        array = image.array * slopes
        array += intercepts
        image = replace(image, array=array)
    if image.array.shape[:3] != (expected := (*header.frames[0].size, header.frame_count)):
        raise InputError(f"{header.path}: is corrupt: its size is {image.array.shape[:3]}, but it declares {expected}")
    return image


def _read_stored_values(path: Path) -> Image:
    """Decode a copy of `path` that has no rescale attributes, because ITK cannot be told to ignore them."""
    dataset = pydicom.dcmread(path, force=True, specific_tags=list(PIXEL_KEYWORDS))
    dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    with TemporaryDirectory() as directory:
        dataset.save_as(Path(directory, "pixels.dcm"))
        return _read_with_itk(Path(directory, "pixels.dcm"))


def _read_with_itk(path: Path) -> Image:
    try:
        with _provide_utf8_path(path) as name:
            return Image.from_itk(sitk.ReadImage(name, imageIO="GDCMImageIO"))
    except RuntimeError as error:
        raise create_corrupt_file_error(path, summarize_error(error, -1)) from error


def _is_utf8(path: Path) -> bool:
    return str(path) == str(path).encode(errors="replace").decode()


@contextmanager
def _provide_utf8_path(path: Path) -> Iterator[str]:
    """Yield `path`, or a symbolic link to it if it is not valid UTF-8, which SimpleITK requires."""
    if _is_utf8(path):
        yield str(path)
        return
    with TemporaryDirectory() as directory:
        (link := Path(directory, "link.dcm")).symlink_to(path.absolute())
        yield str(link)
