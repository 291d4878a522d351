"""Deciding whether the background of a colour mask is white or black, which only its dataset can show."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageSequence

from common.base.errors import InputError
from common.io.palettes import READ_ERRORS, SAMPLED_MASK_COUNT, MaskGroup

BLACK, WHITE, GREY_STEP = 0x000000, 0xFFFFFF, 0x010101
COLOUR_MODES = ("P", "RGB", "RGBA")
MAX_MASK_COLOURS = 64
MIN_MAJORITY_RATIO = 3


@dataclass(frozen=True)
class BackgroundEvidence:
    """What a sample of a dataset's masks shows.

    Args:
        white_count: The masks that have a colour and a white border.
        black_count: The masks that have a structure and a black border.
        has_white_class: Whether white is a structure in a mask with a black border.
    """

    white_count: int
    black_count: int
    has_white_class: bool


def has_white_background(path: Path, colours: np.ndarray, is_colour_file: bool) -> bool:
    """Return whether white is the background of `colours`, the pixels of the mask `path` as 0xRRGGBB.

    Raise `InputError` if the dataset does not show it. Only if `is_colour_file` can the format store colours.
    """
    has_white_border = has_border(colours, WHITE)
    if not (has_white_border or is_colour_file):
        return False
    evidence = collect_background_evidence(path)
    if evidence.white_count > MIN_MAJORITY_RATIO * evidence.black_count:
        if has_border(colours, BLACK):
            raise _create_background_error(path, evidence)
        return True
    if evidence.has_white_class and evidence.black_count >= MIN_MAJORITY_RATIO * evidence.white_count:
        return False
    is_grey, has_black = is_greyscale(colours), bool(colours.min() == BLACK)
    if not is_grey and not has_black:
        return bool(colours.max() == WHITE)
    is_blank = is_colour_file and colours.min() == WHITE
    if not has_white_border or (is_grey and not is_blank and not evidence.white_count):
        return False
    raise _create_background_error(path, evidence)


def _create_background_error(path: Path, evidence: BackgroundEvidence) -> InputError:
    return InputError(
        f"{path}: it is unknown whether its background is white or black. Of the sampled masks beside it, "
        f"{evidence.white_count} have colours on white and {evidence.black_count} have structures on black. "
        "Save all masks with a black background"
    )


def has_border(colours: np.ndarray, colour: int) -> bool:
    """Return whether most border pixels of `colours` have the value `colour`."""
    return bool(np.mean(np.append(colours[[0, -1]], colours[:, [0, -1]]) == colour) > 0.5)


def is_greyscale(colours: np.ndarray) -> bool:
    """Return whether all `colours`, given as 0xRRGGBB, are grey."""
    return bool((colours == (colours & 255) * GREY_STEP).all())


def collect_background_evidence(path: Path) -> BackgroundEvidence:
    """Return the evidence of the colour masks in the same `MaskGroup` as `path`."""
    return _sample_backgrounds(MaskGroup.from_path(path))


@lru_cache(maxsize=1024)
def _sample_backgrounds(group: MaskGroup) -> BackgroundEvidence:
    paths = group.list_files()
    step = max(len(paths) // SAMPLED_MASK_COUNT, 1)
    interleaved = (path for offset in range(step) for path in paths[offset::step])
    white_count, black_count, scan_count, has_white_class = 0, 0, 0, False
    for page in _iterate_colour_pages(interleaved):
        if (histogram := page.getcolors(MAX_MASK_COLOURS)) is None:
            scan_count += 1
        elif len(histogram) > 1:
            pixels = np.asarray(page).view(">u4")[..., 0]
            colours = (pixels >> 8) * (pixels & 255 > 0)  # A transparent pixel counts as black.
            if has_border(colours, BLACK):
                black_count += 1
                has_white_class |= bool(colours.max() == WHITE)
            elif has_border(colours, WHITE) and not is_greyscale(colours):
                white_count += 1
        if max(white_count + black_count, scan_count // 2) >= SAMPLED_MASK_COUNT:
            break
    return BackgroundEvidence(white_count, black_count, has_white_class)


def _iterate_colour_pages(paths: Iterable[Path]) -> Iterator[PIL.Image.Image]:
    for path in paths:
        with suppress(*READ_ERRORS), PIL.Image.open(path) as image:
            if image.mode in COLOUR_MODES:
                yield from (page.convert("RGBA") for page in PIL.ImageSequence.Iterator(image))
