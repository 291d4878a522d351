"""Reading PNG, JPEG, BMP and TIFF files, including TIFF stacks."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from common.base.errors import InputError
from common.io.affines import get_unit_scale
from common.io.colour_masks import decode_mask
from common.io.declared_size import MAX_DEFLATE_RATIO, check_declared_size, iterate_decompressed_blocks
from common.io.deep_colour import has_16_bit_colour, read_16_bit_pages
from common.io.image import Image, check_frame_count, check_voxel_count

# A JPEG file spends at least one bit on each block of 8 x 8 pixels.
MAX_JPEG_RATIO = 512
MAX_TIFF_RATIOS = {"raw": 1, "packbits": 64, "tiff_adobe_deflate": MAX_DEFLATE_RATIO, "tiff_lzw": 2800}
MAX_OTHER_TIFF_RATIO = 1 << 15
PNG_SAMPLES_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def read_raster(path: Path, key: str, *_: object) -> Image:
    """Read `path` as (x, y, z, channels). If `key` is "label", colours and transparency become label values."""
    with PIL.Image.open(path) as image:
        check_voxel_count(path, (*image.size, len(image.getbands())))
        if isinstance(image, TiffImageFile):
            return _read_tiff(path, image, key)
        _check_data_size(path, image)
        is_rotated = image.format in ("JPEG", "MPO") and image.getexif().get(Tag.Orientation, 1) in range(2, 9)
        if is_rotated:
            PIL.ImageOps.exif_transpose(image, in_place=True)
        ((pixels, warnings),) = _decode_pages(path, image, key, [0])
    warnings += ["it was rotated or mirrored as its EXIF orientation specifies"] * is_rotated
    return Image(_stack_pages([pixels]), warnings=tuple(warnings))


def _decode_pages(
    path: Path, image: PIL.Image.Image, key: str, indices: list[int]
) -> list[tuple[np.ndarray, list[str]]]:
    """Return the pages of `image` at `indices` as (y, x, channels), each with its warnings."""
    image.seek(indices[0])
    if has_16_bit_colour(image):
        return read_16_bit_pages(path, image, key, len(indices))
    pages = []
    for index in indices:
        image.seek(index)
        pixels, warnings = _decode_page(path, image, key)
        is_signed = isinstance(image, TiffImageFile) and image.tag_v2.get(Tag.SampleFormat) == (2,)
        pages.append((pixels.view(np.int8) if is_signed and image.mode == "L" else pixels, warnings))
    return pages


def _decode_page(path: Path, image: PIL.Image.Image, key: str) -> tuple[np.ndarray, list[str]]:
    """Return the current page of `image` as (y, x, channels), with warnings."""
    if key == "label":
        values, warnings = decode_mask(path, image)
        return values[..., None], warnings
    needs_conversion = image.mode in ("P", "PA", "CMYK", "YCbCr")
    pixels = np.atleast_3d(np.asarray(image.convert("RGBA") if needs_conversion else image))
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1], []  # Without the alpha channel.


def _stack_pages(pages: list[np.ndarray]) -> np.ndarray:
    """Return `pages` as (x, y, z, channels), with one channel if they are grey."""
    is_grey = all(page.shape[2] == 1 or (page == page[..., :1]).all() for page in pages)
    array = np.stack([page[..., :1] if is_grey else page for page in pages]).swapaxes(0, 2)
    return array.astype(np.uint8) if array.dtype == bool else array


def _check_data_size(path: Path, image: ImageFile) -> None:
    pixel_count, file_bytes = image.width * image.height, path.stat().st_size
    if image.format == "PNG":
        _check_png_size(path, image.size)
    elif image.format == "BMP" and image.tile[0][0] == "raw":
        check_declared_size(path, pixel_count // 8, file_bytes)
    else:
        check_declared_size(path, pixel_count, file_bytes * MAX_JPEG_RATIO)


def _check_png_size(path: Path, size: tuple[int, int]) -> None:
    """Pillow fills the rows that a complete zlib stream lacks with zeros, so a compressible file is measured."""
    data = path.read_bytes()
    declared_bytes = size[1] * (1 + (size[0] * data[24] * PNG_SAMPLES_BY_COLOUR_TYPE[data[25]] + 7) // 8)
    if declared_bytes < 16 * len(data):  # Measuring a scan would double its reading time.
        return
    chunks, position = [], 8
    while position < len(data):
        end = position + 8 + int.from_bytes(data[position : position + 4])
        if data[position + 4 : position + 8] == b"IDAT":
            chunks.append(data[position + 8 : end])
        position = end + 4
    blocks = iterate_decompressed_blocks(b"".join(chunks), declared_bytes)
    check_declared_size(path, declared_bytes, sum(map(len, blocks)))


def _read_tiff(path: Path, image: TiffImageFile, key: str) -> Image:
    description = str(image.tag_v2.get(Tag.ImageDescription, ""))
    # ImageJ writes lines of `name=value`, and OME writes XML attributes.
    fields = dict(re.findall(r'(\w+)="?([^"\n]*)', description)) if re.search("ImageJ=|<OME", description) else {}
    frames = int(fields.get("frames", fields.get("SizeT", 1)))
    check_frame_count(path, frames, frames > 1)
    spacing_mm = _read_sidecar_spacing(path) or _get_described_spacing(image, fields)
    indices = _list_tiff_pages(path, image)
    if int(fields.get("images", 0)) > len(indices):
        raise InputError(
            f"{path}: is truncated or corrupt. It declares {fields['images']} pages, but has {len(indices)}"
        )
    pages = _decode_pages(path, image, key, indices)
    array = _stack_pages([pixels for pixels, _ in pages])
    warnings = [warning for _, page_warnings in pages for warning in page_warnings]
    if len(image.getbands()) == 1 and (channels := int(fields.get("channels", fields.get("SizeC", 1)))) > 1:
        check_frame_count(path, channels, False)
        is_channel_major = re.search("Z.*C", fields.get("DimensionOrder", ""))
        array = array.reshape(*array.shape[:2], -1, channels, order="F" if is_channel_major else "C")
    volume = Image(array, warnings=tuple(dict.fromkeys(warnings)))
    if not spacing_mm:
        return volume
    return replace(volume, affine=np.diag([*np.multiply(spacing_mm, (-1, -1, 1)), 1]), spacing_mm=spacing_mm)


def _list_tiff_pages(path: Path, image: TiffImageFile) -> list[int]:
    """Return the indices of the pages that are not thumbnails, after checking that the file holds their data."""
    indices, size, file_bytes = [], image.size, path.stat().st_size
    for index in range(image.n_frames):
        image.seek(index)
        tags = image.tag_v2
        if index and tags.get(Tag.NewSubfileType, 0) & 1:
            continue
        if image.size != size:
            raise InputError(f"{path}: has pages of the sizes {size} and {image.size}. Save one stack per file")
        offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
        lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
        check_declared_size(path, max(map(sum, zip(offsets, lengths, strict=False)), default=0), file_bytes)
        declared_bytes = size[0] * size[1] * sum(tags.get(Tag.BitsPerSample, (1,))) // 8
        ratio = MAX_TIFF_RATIOS.get(image.info["compression"], MAX_OTHER_TIFF_RATIO)
        check_declared_size(path, declared_bytes, (sum(lengths) or file_bytes) * ratio)
        indices.append(index)
    check_voxel_count(path, (*size, len(indices), len(image.getbands())))
    return indices


def find_spacing_sidecar(path: Path) -> Path | None:
    """Return nnU-Net's `<case>.json` for the TIFF file `path`, if it exists."""
    candidates = (path.with_name(f"{stem}.json") for stem in (path.stem, re.sub(r"_\d{4}$", "", path.stem)))
    return next(filter(Path.is_file, candidates), None)


def _read_sidecar_spacing(path: Path) -> tuple[float, ...] | None:
    if not (sidecar := find_spacing_sidecar(path)):
        return None
    try:
        fields = json.loads(sidecar.read_bytes())
        if "spacing" not in fields:
            return None
        spacing = tuple(float(length) for length in reversed(fields["spacing"]))
        if len(spacing) in (2, 3) and all(0 < length < np.inf for length in spacing):
            return (*spacing, 1.0)[:3]
    except ValueError, TypeError:
        pass
    raise InputError(f'{sidecar}: expected JSON with positive lengths in mm, as in {{"spacing": [z, y, x]}}')


def _get_described_spacing(image: TiffImageFile, fields: dict[str, str]) -> tuple[float, ...] | None:
    """Return the calibration of ImageJ or OME. Other programs store a print resolution, which is not a spacing."""
    if "PhysicalSizeX" in fields:
        # Pillow decodes the UTF-8 of the description as Latin-1.
        units = [fields.get(f"PhysicalSize{axis}Unit", "um").replace("Â", "") for axis in "XYZ"]
        lengths = [float(fields.get(f"PhysicalSize{axis}", fields["PhysicalSizeX"])) for axis in "XYZ"]
    else:
        units = [
            fields.get(name, fields.get("unit", "")).replace("\\u00B5", "u") for name in ("unit", "yunit", "zunit")
        ]
        resolutions = (float(image.tag_v2.get(tag, 1)) or 1 for tag in (Tag.XResolution, Tag.YResolution))
        lengths = [*(1 / resolution for resolution in resolutions), abs(float(fields.get("spacing", 1)))]
    spacing = tuple(length * (get_unit_scale(unit) or 0) for length, unit in zip(lengths, units, strict=True))
    return spacing if all(length > 0 for length in spacing) else None
