"""Grouping files whose names differ only in a suffix, such as a_t1 and a_t2, into the channels of one scan."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from common.datasets.discovery.sources import SourceFile
from common.io.image import MAX_CHANNELS
from common.io.readers import get_suffix
from common.schemas.plan import format_channel_suffixes

ChannelFiles = dict[SourceFile, list[SourceFile]]  # Keyed by scan, whose name has no channel suffix.


def join_channels(
    images: Sequence[SourceFile], masks: Sequence[SourceFile], expected: Sequence[str]
) -> tuple[ChannelFiles, tuple[str, ...]]:
    """Group `images` into scans. Also return the channel suffixes: `expected`, or those that `masks` imply."""
    mask_keys, groups = {mask.key for mask in masks}, _group_by_stem(images)
    # If one channel candidate has a separate mask, every file is a separate scan.
    if any(file.key in mask_keys and file.key != scan.key for scan in groups for file in groups[scan].values()):
        return {image: [image] for image in images}, ()
    implied_counts = Counter(
        tuple(sorted(files)) for scan, files in groups.items() if scan.key in mask_keys and _may_be_channels(files)
    )
    suffixes = tuple(suffix.casefold() for suffix in expected) or format_channel_suffixes(1)
    if implied_counts and suffixes == format_channel_suffixes(len(suffixes)):
        suffixes = max(implied_counts, key=lambda candidate: (implied_counts[candidate], len(candidate)))
    scans: ChannelFiles = {}
    for scan, files in groups.items():
        is_longer_series = suffixes == format_channel_suffixes(len(suffixes)) and f"{len(suffixes):04d}" in files
        if (channels := [files[suffix] for suffix in suffixes if suffix in files]) and not is_longer_series:
            scans[replace(scan, path=channels[0].path)] = channels
    joined = {file for files in scans.values() for file in files}
    scans |= {image: [image] for image in images if image not in joined}
    return dict(sorted(scans.items(), key=lambda item: item[0].path)), suffixes if joined else ()


def _group_by_stem(images: Sequence[SourceFile]) -> dict[SourceFile, dict[str, SourceFile]]:
    """Map each candidate scan to its files by channel suffix."""
    by_stem: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for image in images:
        if get_suffix(image.path) and (match := re.fullmatch(r"(.+)[/_\-.]([^/_\-.]+)", image.full_name)):
            by_stem[match[1]].setdefault(match[2].casefold(), image)
    groups = {}
    for stem, files in by_stem.items():
        suffix, first = next(iter(files.items()))
        if name := first.name[: -len(suffix) - 1]:
            groups[replace(first, full_name=stem, name=name)] = files
    return groups


def _may_be_channels(files: dict[str, SourceFile]) -> bool:
    """Numeric suffixes other than nnU-Net's index visits or patients more often than channels."""
    if any(map(str.isdigit, files)):
        return tuple(sorted(files)) == format_channel_suffixes(len(files))
    return 1 < len(files) <= MAX_CHANNELS
