"""Pairing masks with scans by file name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from common.datasets.case import Case
from common.datasets.discovery.channels import ChannelFiles, join_channels
from common.datasets.discovery.matching import ScanLookup, has_instance_number
from common.datasets.discovery.sources import SourceFile
from common.io.readers import has_embedded_label


@dataclass
class Pairing:
    """The cases that pairing produced, with the masks that matched no scan and all diagnostics."""

    channel_names: tuple[str, ...]
    cases: list[Case] = field(default_factory=list)
    unmatched_masks: list[SourceFile] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def pair_sources(sources: Sequence[SourceFile], expected_channels: Sequence[str]) -> Pairing:
    """Pair the scans and masks in `sources`. `expected_channels` are the model's channel suffixes, if known."""
    pairing = _build_pairing(sources, expected_channels)
    # A scan can have a word such as "seg" or "GT" in its name.
    candidates = [mask for mask in pairing.unmatched_masks if not mask.mask_directory and mask.structure is None]
    if scans := {mask: replace(mask, is_mask=False) for mask in candidates if mask.has_mask_content() is False}:
        pairing = _build_pairing([scans.get(source, source) for source in sources], expected_channels)
    for mask in pairing.unmatched_masks:
        pairing.errors.append(f"{mask.path}: is a label with no scan. Name it after its scan, or remove it")
    return pairing


def _build_pairing(sources: Sequence[SourceFile], expected_channels: Sequence[str]) -> Pairing:
    masks = [source for source in sources if source.is_mask]
    scans, channel_names = join_channels([source for source in sources if not source.is_mask], masks, expected_channels)
    pairing = Pairing(channel_names if len(channel_names) > 1 else ())
    errors, warnings, assigned = pairing.errors, pairing.warnings, _assign_masks(scans, masks, pairing)
    is_per_structure = any(len(labels) > 1 for labels in assigned.values())
    structures = {structure: mask for labels in assigned.values() for structure, mask in labels}
    if len(structures) > 1 and (not is_per_structure or "" in structures):
        examples = " and ".join(str(mask.path) for mask in list(structures.values())[:2])
        errors.append(
            f"{examples}: follow different naming patterns, so it is unclear whether they show one structure. "
            "Give each scan one label file, or name every mask for its structure"
        )
    if inexact := [(scan, mask) for scan, labels in assigned.items() for _, mask in labels if mask.key != scan.key]:
        example = f"{inexact[0][1].full_name} with {inexact[0][0].full_name}"
        warnings.append(f"{len(inexact)} masks are paired by a partial name match, such as {example}")
    if channel_names[1:] and not channel_names[0].isdigit():
        warnings.append(f"files that end in {' and '.join(channel_names)} are read as one scan's channels")

    merged: list[str] = []
    name_counts = Counter(scan.name for scan in scans)
    for scan, files in scans.items():
        labels = sorted(assigned.get(scan, []), key=lambda label: (label[0], label[1].path))
        for masks_of_class in _group_repeated_structures(labels):
            paths = " and ".join(str(mask.path) for mask in masks_of_class)
            if _are_instances(masks_of_class):
                merged.append(paths)
            else:
                errors.append(f"{paths}: are labels of one scan. Keep one")
        pairing.cases.append(
            Case(
                scan.name if name_counts[scan.name] == 1 else scan.full_name,
                scan.path,
                label=labels[0][1].path if labels else scan.path if has_embedded_label(scan.path) else None,
                extra_channels=tuple(file.path for file in files[1:]),
                structures=tuple((structure, mask.path) for structure, mask in labels if is_per_structure),
            )
        )
    if merged:
        warnings.append(
            f"{len(merged)} scans have numbered masks, which are merged into one class, such as {merged[0]}. "
            "If they show different classes, name each after its class"
        )
    return pairing


def _group_repeated_structures(labels: Sequence[tuple[str, SourceFile]]) -> list[list[SourceFile]]:
    masks = defaultdict(list)
    for structure, mask in labels:
        masks[structure].append(mask)
    return [group for group in masks.values() if len(group) > 1]


def _are_instances(masks: Sequence[SourceFile]) -> bool:
    """Return whether the names of `masks` differ in an instance number, and in nothing else."""
    groups = {mask.instance_group for mask in masks}
    return len(groups) == 1 and None not in groups and len({mask.full_name for mask in masks}) == len(masks)


def _assign_masks(
    scans: ChannelFiles, masks: Sequence[SourceFile], pairing: Pairing
) -> dict[SourceFile, list[tuple[str, SourceFile]]]:
    """Map each scan to (structure name, mask) pairs. The structure name is the words that only the mask's name has."""
    lookup, assigned = ScanLookup(scans), defaultdict(list)
    for mask in masks:
        candidates, words = lookup.find_candidates(mask)
        in_subset = (scan for scan in candidates if scan.subset == mask.subset or None in (scan.subset, mask.subset))
        matches = list(islice(in_subset, 2))
        if len(matches) == 1:
            structure = "_".join(words) if mask.structure is None else mask.structure
            if has_instance_number(mask, matches[0]):
                structure = re.sub(r"_?\(?\d+\)?$", "", structure)
            assigned[matches[0]].append((structure, mask))
        elif matches:
            pairing.errors.append(
                f"{mask.path}: could be the label of {matches[0].path} or {matches[1].path}. Name it after one or, "
                "if they are channels of the scan x, name them x_0000 and x_0001"
            )
        else:
            pairing.unmatched_masks.append(mask)
    return assigned
