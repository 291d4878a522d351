"""Converting the palette, colours, transparency and JPEG noise of a 2D mask to label values."""

from itertools import combinations
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

from common.base.errors import InputError
from common.io.backgrounds import BLACK, GREY_STEP, WHITE, has_border, has_white_background, is_greyscale
from common.io.palettes import has_label_indices, read_palette

VIRIDIS_BACKGROUND = 0x440154  # Matplotlib's default colour map saves the value 0 as this.
PRIMARY_VALUES = {0xFF0000: 1, 0x00FF00: 2, 0xFFFF00: 3, 0x0000FF: 4, 0xFF00FF: 5, 0x00FFFF: 6}
COLOUR_HASH_MODULUS = 65269  # A prime that keeps the values of other colours within 16 bits.
MIN_VISIBLE_LEVEL = 64  # A darker pure red is a label value in the first channel, and not a display colour.
MAX_COLOURS = 256
MAX_COMPARED_COLOURS = 16
BLEND_TOLERANCE = 4  # The rounding error of a mixed colour, per 8-bit channel.
MIN_JPEG_LEVEL = 16
JPEG_WARNING = "its label has JPEG noise, so it was thresholded to the values 0 and {}"

DecodedMask = tuple[np.ndarray, list[str]]


def get_colour_value(colour: int) -> int:
    """Return the label value of `colour`, given as 0xRRGGBB. It is the same in every file."""
    if colour % GREY_STEP == 0:
        return colour // GREY_STEP
    if colour & 0xFFFF == 0 and colour >> 16 < MIN_VISIBLE_LEVEL:
        return colour >> 16
    return PRIMARY_VALUES.get(colour, 256 + colour % COLOUR_HASH_MODULUS)


def create_blur_error(path: Path) -> InputError:
    """Return the error for the anti-aliased label `path`."""
    return InputError(
        f"{path}: has shades of grey or blended colours at its edges. Save it losslessly, without smoothing"
    )


def decode_mask(path: Path, image: PIL.Image.Image) -> DecodedMask:
    """Return the label values of `image`, the open file `path`, as (y, x), with warnings that state the mapping."""
    if image.format in ("JPEG", "MPO"):
        return _decode_jpeg(path, image)
    if image.mode == "P" and (decoded := _decode_indices(path, image)):
        return decoded
    if image.mode in ("1", "L") and has_border(grey := np.asarray(image.convert("L")), 255):
        colours = grey.astype(np.int32) * GREY_STEP
        if has_white_background(path, colours, is_colour_file=False):
            return _decode_colours(path, colours, is_on_white=True)
    if image.mode == "L":
        return _remove_jpeg_noise(np.asarray(image))
    if image.mode != "P" and len(image.getbands()) == 1:
        return np.asarray(image), []
    pixels = np.asarray(image.convert("RGBA")).view(">u4")[..., 0]
    colours, alpha, warnings = (pixels >> 8).astype(np.int32), pixels.astype(np.uint8), []
    is_uniform = colours.min() == colours.max()
    # An alpha of 0 everywhere is unused padding, unless the file is blank.
    if alpha.min() != alpha.max() or (is_uniform and not alpha.any()):
        _check_edges(path, alpha)
        if not colours[alpha > 0].any() or (is_uniform and colours.flat[0] == WHITE):
            return alpha, ["its label's values were read from the alpha channel"]
        if colours[alpha == 0].any():
            colours, warnings = colours * (alpha > 0), ["its label's transparent pixels were read as background"]
    is_on_white = alpha.min() == alpha.max() and has_white_background(path, colours, is_colour_file=True)
    if not is_on_white and is_greyscale(colours):
        values, noise_warnings = _remove_jpeg_noise(colours.astype(np.uint8))
        if image.mode == "P":
            warnings.append("its label's palette is read by grey level, not by index, with black as background")
        return values, warnings + noise_warnings
    values, mapping = _decode_colours(path, colours, is_on_white)
    return values, warnings + mapping


def _decode_indices(path: Path, image: PIL.Image.Image) -> DecodedMask | None:
    """Return the palette indices of `image` if they are its label values."""
    (palette, alpha), indices = read_palette(image), np.asarray(image)
    used = np.flatnonzero(image.histogram())
    if (palette[used] == used * GREY_STEP).all() and alpha[used].all():
        if used[-1] == 255 and has_white_background(path, palette[indices], is_colour_file=False):
            return None
        return _remove_jpeg_noise(indices)
    if alpha.min() == 255 and len(set(palette[used])) < len(used):  # The colours do not distinguish the classes.
        return indices, []
    if not has_label_indices(path):
        return None
    if _has_blends(palette[used]) or len(set(alpha[used]) - {0}) > 1:
        _check_edges(path, indices)
    return indices, [_describe_colour(palette[index], int(index)) for index in used if index or palette[0] != BLACK]


def _decode_colours(path: Path, colours: np.ndarray, is_on_white: bool) -> DecodedMask:
    distinct = np.unique(colours)
    distinct.sort()
    if len(distinct) > MAX_COLOURS:
        raise InputError(
            f"{path}: has {len(distinct)} colours, as an intensity image or a smoothed mask does. "
            "Save one colour per class, losslessly"
        )
    indices = np.searchsorted(distinct, colours)
    if _has_blends(distinct):
        _check_edges(path, indices)
    candidates = (VIRIDIS_BACKGROUND, WHITE) if is_on_white else (BLACK, VIRIDIS_BACKGROUND)
    background = next((colour for colour in candidates if colour in distinct), None)
    # On a white background, black takes the value that white has otherwise.
    values = {colour: 0 if colour == background else get_colour_value(colour or WHITE) for colour in distinct.tolist()}
    if len(set(values.values())) < len(values):
        mapping = ", ".join(f"#{colour:06x} = {value}" for colour, value in values.items())
        raise InputError(f"{path}: two of its colours have the same label value ({mapping}). Save it as indices")
    warnings = [_describe_colour(colour, value) for colour, value in values.items() if colour or value]
    if background is None:
        warnings.append("its label has no pixel of the background colour, so it has no background")
    return np.array(list(values.values()), np.uint16)[indices], warnings


def _describe_colour(colour: int, value: int) -> str:
    return f"its label's colour #{colour:06x} is read as " + (f"the value {value}" if value else "background")


def find_flat_pixels(values: np.ndarray) -> np.ndarray:
    """Return which pixels of `values[1:, 1:]` equal their upper and left neighbours."""
    return (values[1:, 1:] == values[:-1, 1:]) & (values[1:, 1:] == values[1:, :-1])


def _has_blends(colours: np.ndarray) -> bool:
    """Return whether several of `colours`, given as 0xRRGGBB, may be mixtures of two others, as in smoothed edges."""
    if len(colours) > MAX_COMPARED_COLOURS:
        return True
    points = (colours[:, None] >> [16, 8, 0]) & 255
    blends = set[np.intp]()
    for first, second in combinations(points, 2):
        direction = second - first
        weights = (points - first) @ direction / max(direction @ direction, 1)
        errors = np.abs(points - first - weights[:, None] * direction).max(1)
        blends.update(np.flatnonzero((weights > 0) & (weights < 1) & (errors <= BLEND_TOLERANCE)))
    return len(blends) > 1


def _check_edges(path: Path, values: np.ndarray) -> None:
    """Raise `InputError` if most of the distinct `values`, which are below 256, fill no area."""
    corner = values[1:, 1:]
    counts = np.bincount(corner.ravel(), minlength=256)
    flat_counts = np.bincount(corner[find_flat_pixels(values)], minlength=256)
    thin_count = np.count_nonzero(flat_counts < 0.1 * counts)
    if thin_count >= max(3, np.count_nonzero(counts) / 2):
        raise create_blur_error(path)


def _remove_jpeg_noise(grey: np.ndarray) -> DecodedMask:
    """Threshold `grey` if it was a JPEG file of 0 and 255 before it was saved losslessly."""
    counts = np.array(PIL.Image.fromarray(grey).histogram())  # Several times faster than `np.bincount`.
    if counts[96:160].any() or min(np.count_nonzero(counts[1:96]), np.count_nonzero(counts[160:255])) < 2:
        return grey, []
    binary = np.uint8(255) * (grey > 127)
    is_noise = grey != binary
    # Ringing reaches pixels away from an edge, unlike anti-aliasing, and fills no area, unlike a class.
    is_interior = ndimage.minimum_filter(binary, 3) == ndimage.maximum_filter(binary, 3)
    if not (is_noise & is_interior).any() or find_flat_pixels(grey)[is_noise[1:, 1:]].mean() > 0.25:
        return grey, []
    return binary, [JPEG_WARNING.format(255)]


def _decode_jpeg(path: Path, image: PIL.Image.Image) -> DecodedMask:
    """Threshold a mask of black and one other colour at half its luminance."""
    luminance, pixels = np.asarray(image.convert("L")), np.asarray(image.convert("RGB"))
    if not luminance.any():
        return luminance, []
    is_bright = luminance > luminance.max() // 2
    level, colour = np.median(luminance[is_bright]), np.median(pixels[is_bright], axis=0)
    mask = luminance > level / 2
    luminance_error = np.abs(luminance - level * mask) / level
    colour_error = np.abs(pixels - colour * mask[..., None]).max(-1) / colour.max()
    # JPEG stores colour at half the resolution, so its errors are wider.
    has_other_level = any(
        ndimage.minimum_filter(is_outlier, width, mode="constant").any()
        for is_outlier, width in ((luminance_error > 0.15, 4), (colour_error > 0.4, 5))
    )
    if level < MIN_JPEG_LEVEL or has_other_level:
        raise InputError(
            f"{path}: a JPEG label must have only black and one bright colour, because compression mixes its values. "
            "Export it as PNG"
        )
    edge_length = sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
    if image.mode == "L" or np.ptp(colour) < MIN_JPEG_LEVEL:
        if np.count_nonzero(luminance_error > 0.3) > 0.25 * edge_length:
            raise create_blur_error(path)
        value = 255
    else:
        value = get_colour_value(int((colour > colour.max() / 2) @ [0xFF0000, 0xFF00, 0xFF]))
    return np.uint8(value) * mask, [JPEG_WARNING.format(value)]
