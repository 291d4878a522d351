"""Deciding whether the indices of a palette mask are label values, which only its dataset can show.

An annotation tool gives every file one palette, whose indices are the classes. An image editor or optimiser gives each
file its own palette, so only the colours identify the classes. One file with black at index 0 can be either.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import PIL.Image

from common.io.image import MASK_WORD_PATTERN

SAMPLED_MASK_COUNT = 16
# An unreadable file is reported when its own case is loaded.
READ_ERRORS = (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError)


@dataclass(frozen=True)
class MaskGroup:
    """The masks in `root`, or in its subdirectories that match `pattern`. `mtime_ns` invalidates cached results."""

    root: Path
    pattern: str | None
    suffix: str
    is_named_as_mask: bool
    mtime_ns: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the group of the files beside `path`.

        If the file name marks a mask, as `p1/mask.png` does, only such files count, and so do those in `p2` and so on.
        """
        directory = path.absolute().parent
        is_named_as_mask = _is_named_as_mask(path)
        root, pattern = directory, None
        if is_named_as_mask and re.search(r"\d", directory.name):
            root, pattern = directory.parent, r"\d+".join(map(re.escape, re.split(r"\d+", directory.name)))
        return cls(root, pattern, path.suffix.lower(), is_named_as_mask, root.stat().st_mtime_ns)

    def list_files(self) -> list[Path]:
        """Return the files of this group, sorted."""
        directories = [self.root]
        if self.pattern:
            directories = [path for path in self.root.iterdir() if re.fullmatch(self.pattern, path.name)]
        files = (path for directory in directories for path in directory.glob("[!.]*"))
        return sorted(
            path
            for path in files
            if path.suffix.lower() == self.suffix and _is_named_as_mask(path) == self.is_named_as_mask
        )


def read_palette(image: PIL.Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the colour, as 0xRRGGBB, and the alpha of each of the 256 indices of `image`, without decoding it."""
    assert image.palette is not None
    raw_mode, data = image.palette.getdata()
    swatch = PIL.Image.frombytes("P", (256, 1), bytes(range(256)))
    swatch.putpalette(data, raw_mode)
    swatch.info = image.info.copy()
    entries = np.asarray(swatch.convert("RGBA")).view(">u4").ravel()
    return (entries >> 8).astype(np.int32), entries.astype(np.uint8)


def has_palette(path: Path) -> bool:
    """Return whether `path` is a readable image with a palette."""
    return any(_iterate_palettes([path]))


def has_label_indices(path: Path) -> bool:
    """Return whether the palette masks in the `MaskGroup` of `path` share a palette whose index 0 is the background."""
    return _compare_palettes(MaskGroup.from_path(path))


def _is_named_as_mask(path: Path) -> bool:
    return bool(re.search(rf"(?<![a-z])(?:{MASK_WORD_PATTERN})(?![a-z])", path.stem.lower()))


@lru_cache(maxsize=1024)
def _compare_palettes(group: MaskGroup) -> bool:
    shared, paths, has_blank_zero = np.zeros(256, np.int32), list[Path](), True
    for path, colours, alpha in _iterate_palettes(group.list_files()):
        # Black after index 0 is padding. Two palettes conflict if they differ at an index that both define.
        if ((colours != shared) & (colours > 0) & (shared > 0)).any() or (paths and colours[0] != shared[0]):
            return False
        shared = np.maximum(shared, colours)
        has_blank_zero &= bool(alpha[0] == 0 or (colours[0] == 0 and alpha.all()))
        paths.append(path)
    if shared[0] and not has_blank_zero and _has_black_class_conflict(paths, shared):
        return False
    # With one colour besides black, that colour is the structure even if it covers the border.
    return has_blank_zero or (int(np.count_nonzero(shared)) > 1 and _is_border_zero(paths))


def _has_black_class_conflict(paths: list[Path], shared: np.ndarray) -> bool:
    """Return whether one of `paths` has black pixels at an index that is a colour in the palette `shared`."""
    for path, colours, _ in _iterate_palettes(paths):
        if (differs := colours != shared).any():
            with suppress(*READ_ERRORS), PIL.Image.open(path) as image:
                if differs[np.asarray(image)].any():
                    return True
    return False


def _iterate_palettes(paths: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray, np.ndarray]]:
    for path in paths:
        with suppress(*READ_ERRORS), PIL.Image.open(path) as image:
            if image.mode == "P":
                yield path, *read_palette(image)


def _is_border_zero(paths: list[Path]) -> bool:
    """Return whether most border pixels have index 0, in a sample of `paths`."""
    fractions = []
    for path in paths[:: max(len(paths) // SAMPLED_MASK_COUNT, 1)]:
        with suppress(*READ_ERRORS), PIL.Image.open(path) as image:
            indices = np.asarray(image)
            fractions.append(np.mean(np.append(indices[[0, -1]], indices[:, [0, -1]]) == 0))
    return sum(fractions) > len(fractions) / 2
