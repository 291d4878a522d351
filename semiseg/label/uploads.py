"""Validates uploads. An image header can name another file as its data, which a reader would then load."""

import gzip
import mmap
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import SimpleITK as sitk

from common.base.errors import InputError
from semiseg.label.studies import SUFFIXES

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The header size, and the offset and value of the single-file magic string, of NIfTI-1 and NIfTI-2.
NIFTI_SIGNATURES = ((348, 344, b"n+1\0"), (540, 4, b"n+2\0"))
ITK_READERS = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}

NRRD_HEADER_END = re.compile(rb"\n\r?\n")
# NRRD ignores the case of field names, and also ends a line at a carriage return.
NRRD_DATA_FILE = re.compile(rb"[\r\n][ \t]*data[ \t]*file[ \t]*:", re.IGNORECASE)
# MetaImage has no reliable end of header, because one field can consume the next line. The whole file is searched.
METAIMAGE_DATA_FILE = re.compile(rb"ElementDataFile(?![ \t]*=[ \t]*(?:LOCAL|Local|local)[ \t]*\r?\n)")


@contextmanager
def save_upload(filename: str | None, content: BinaryIO) -> Iterator[Path]:
    """Yield a temporary file with `content`, or raise `InputError` unless that is a self-contained image.

    Of the client's `filename`, only the suffix is used.
    """
    if not (suffix := next(filter((filename or "").lower().endswith, SUFFIXES), None)):
        raise InputError(f"An upload needs one of the suffixes {', '.join(SUFFIXES)} (got {filename!r}).")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"upload{suffix}")
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        if not _has_format(path, suffix):
            raise InputError(f"The upload {filename!r} is not in the format of its suffix {suffix}, or is corrupt.")
        if suffix in ITK_READERS and _names_data_file(path):
            raise InputError(f"The upload {filename!r} names another file as its data. Save it as a single file.")
        yield path


def _has_format(path: Path, suffix: str) -> bool:
    """ITK and Pillow select a reader by content, and other formats, such as HDF5, can also refer to files."""
    if suffix in ITK_READERS:
        return bool(sitk.ImageFileReader.GetImageIOFromFileName(str(path)) == ITK_READERS[suffix])
    try:
        with gzip.open(path) if suffix == ".nii.gz" else path.open("rb") as file:
            header = file.read(348)
    except gzip.BadGzipFile, EOFError, zlib.error:
        return False
    if suffix == ".png":
        return header.startswith(PNG_SIGNATURE)
    return any(
        header.startswith(struct.pack(f"{byte_order}i", size)) and header.startswith(magic, offset)
        for size, offset, magic in NIFTI_SIGNATURES
        for byte_order in "<>"
    )


def _names_data_file(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if path.suffix == ".mha":
            return bool(METAIMAGE_DATA_FILE.search(content))
        header_end = NRRD_HEADER_END.search(content)
        return bool(NRRD_DATA_FILE.search(content, 0, header_end.start() if header_end else len(content)))
