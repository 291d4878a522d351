"""Grouping DICOM files into series, and separating the slices of a series from its localisers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from common.base.hashing import compute_value_digest
from common.io.dicom_headers import Frame, Header

# The direction cosines of parallel slices differ by at most this, because the files store rounded values.
ORIENTATION_TOLERANCE = 0.01
# Up to this many frames in another plane or size than the rest of their series are localisers.
MAX_LOCALIZER_FRAMES = 3
# A CT or MR series with such a description is a localiser, if it has several planes or few frames.
LOCALIZER_PATTERN = r"locali[sz]er|scout|survey|surview|topogram|scanogram"
MAX_DESCRIBED_LOCALIZER_FRAMES = 15
MAX_DESCRIPTION_LENGTH = 48


@dataclass(frozen=True)
class Series:
    """The image files of one directory that have the same `scan_id`, in the order of their names."""

    headers: Sequence[Header]

    @cached_property
    def stacks(self) -> list[list[Frame]]:
        """The frames that are not declared as localisers, grouped by plane and size, with the largest group first."""
        stacks: list[list[Frame]] = []
        for header in [header for header in self.headers if not header.is_localizer] or self.headers:
            for frame in header.frames:
                if stack := next((stack for stack in stacks if _are_stackable(stack[0], frame)), None):
                    stack.append(frame)
                else:
                    stacks.append([frame])
        return sorted(stacks, key=len, reverse=True)

    @cached_property
    def scan_stacks(self) -> list[list[Frame]]:
        """`stacks` without undeclared localisers. A readable series has exactly one."""
        largest, *others = self.stacks
        return [largest, *(stack for stack in others if len(stack) > min(MAX_LOCALIZER_FRAMES, len(largest) // 2))]

    @property
    def scan_paths(self) -> list[Path]:
        """The files that contain `scan_stacks`."""
        return sorted({frame.path for stack in self.scan_stacks for frame in stack})

    @property
    def path(self) -> Path:
        """The file that represents the series."""
        return self.scan_paths[0] if self.stacks else self.headers[0].path

    @property
    def is_multiframe(self) -> bool:
        return self.headers[0].frame_count > 1

    @property
    def is_volume(self) -> bool:
        return self.is_multiframe or len(self.stacks[0]) > 1

    @cached_property
    def is_auxiliary(self) -> bool:
        """Whether the series is a localiser, or a screen capture such as a dose report."""
        first, stacks = self.headers[0], self.stacks
        if all(header.is_localizer for header in self.headers):
            return True
        if first.modality not in ("CT", "MR", "PT"):
            return False
        if not stacks[0][0].position:
            return first.sop_class.startswith("1.2.840.10008.5.1.4.1.1.7")
        has_several_planes = len(self.scan_stacks) > 1
        if re.search(LOCALIZER_PATTERN, first.description, re.IGNORECASE):
            return has_several_planes or len(stacks[0]) <= MAX_DESCRIBED_LOCALIZER_FRAMES
        return has_several_planes and len(stacks[0]) <= MAX_LOCALIZER_FRAMES

    @property
    def name(self) -> str:
        """The stem of the only file, or else the series number and description."""
        first = self.headers[0]
        if len(self.headers) == 1:
            return first.path.stem if first.path.suffix.lower() in (".dcm", ".dicom", ".ima") else first.path.name
        words = f"series{first.series_number} {first.description[:MAX_DESCRIPTION_LENGTH]}"
        return "_".join(re.findall(r"[^\W_]+", words))

    @property
    def unique_name(self) -> str:
        """`name` with a digest of the series UID, or the full name of the only file."""
        first = self.headers[0]
        return first.path.name if len(self.headers) == 1 else f"{self.name}_{compute_value_digest(first.scan_id)[:8]}"


def _are_stackable(first: Frame, second: Frame) -> bool:
    if first.size != second.size or len(first.orientation) != len(second.orientation):
        return False
    pairs = zip(first.orientation, second.orientation, strict=True)
    return all(abs(one - other) <= ORIENTATION_TOLERANCE for one, other in pairs)


def group_series(headers: Iterable[Header]) -> list[Series]:
    """Group the images among `headers` into series."""
    groups: dict[str, list[Header]] = {}
    for header in headers:
        if header.frames:
            groups.setdefault(header.scan_id, []).append(header)
    return [Series(group) for group in groups.values()]


def select_scans(directory_series: Sequence[Series]) -> list[Series]:
    """Return `directory_series` without auxiliary series, and without single images that are beside a volume."""
    scans = [series for series in directory_series if not series.is_auxiliary]
    return [series for series in scans if series.is_volume] or scans
