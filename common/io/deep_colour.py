"""Reading PNG and TIFF files with several samples of 16 bits per pixel, which Pillow truncates to 8 bits."""

from pathlib import Path

import numpy as np
import PIL.Image
import SimpleITK as sitk
from PIL.ExifTags import Base as Tag
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from common.base.errors import InputError
from common.io.colour_masks import MIN_VISIBLE_LEVEL, DecodedMask, decode_mask

SCALE_TO_16_BITS = 257


def has_16_bit_colour(image: PIL.Image.Image) -> bool:
    """Return whether `image`, which is not yet decoded, has several samples of 16 bits."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(Tag.BitsPerSample, ())
    return isinstance(image, PngImageFile) and ";16" in str(image.tile[0][3])


def read_16_bit_pages(path: Path, image: PIL.Image.Image, key: str, page_count: int) -> list[DecodedMask]:
    """Return the `page_count` pages of `image`, the open file `path`, as (y, x, channels) with their warnings.

    If `key` is "label", the only channel has the label values.
    """
    pixels = sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO=f"{image.format}ImageIO"))
    pages = pixels.reshape(-1, *pixels.shape[-3:])
    if len(pages) != page_count:
        raise InputError(
            f"{path}: only {len(pages)} of its {page_count} 16-bit colour pages are readable. Save as NRRD"
        )
    if key == "image":
        return [(page[..., : 3 if page.shape[2] >= 3 else 1], []) for page in pages]
    return [(values[..., None], warnings) for values, warnings in (_decode_label(path, page) for page in pages)]


def _decode_label(path: Path, pixels: np.ndarray) -> DecodedMask:
    """Samples are either label values, which are kept, or display colours, which are scaled to 8 bits."""
    samples, alpha = np.split(pixels, [3 if pixels.shape[2] >= 3 else 1], axis=2)
    peak = samples.max(axis=2, keepdims=True)
    is_visible = peak >= MIN_VISIBLE_LEVEL << 8
    is_one_channel = (samples == peak).all() or not samples[..., 1:].any()
    is_scaled = is_visible & (peak % SCALE_TO_16_BITS == 0)
    if is_one_channel and ((peak > 255) & ~is_scaled).any():
        values = np.where(is_scaled, peak >> 8, peak) * (alpha.all(axis=2, keepdims=True) | (not alpha.any()))
        return values[..., 0], []
    reduced = np.where(is_visible, samples >> 8, samples)
    if reduced.max() > 255 or _count_colours(reduced) < _count_colours(samples):
        raise InputError(f"{path}: its 16-bit colours cannot be distinguished in 8 bits. Save it with one channel")
    channels = np.dstack([reduced, np.where(alpha > 255, alpha >> 8, alpha)])
    return decode_mask(path, PIL.Image.fromarray(channels.astype(np.uint8)))


def _count_colours(samples: np.ndarray) -> int:
    return len(np.unique(samples @ (1 << 16 * np.arange(samples.shape[2]))))
