"""Finding label values that do not mean the same class throughout a dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from common.datasets.statistics import CaseStatistics, StructureStatistics

# The fraction of labels or structures in which a pattern must hold.
MIN_PATTERN_FRACTION = 0.8
MIN_INSTANCE_COUNT = 3
# Two structures are distinguishable from this intensity contrast, in standard deviations, or this volume ratio.
MIN_CONTRAST, MIN_VOLUME_RATIO = 1.0, 3
# Exchanged values are searched for in every pair of classes, which is affordable only for this many.
MAX_PAIRED_CLASSES = 32

Labels = Mapping[str, Mapping[int, StructureStatistics]]  # By case name and label value.


def find_label_anomalies(labeled: Sequence[CaseStatistics], classes: Mapping[int, str | None]) -> list[tuple[str, str]]:
    """Return pairs of a case name and a warning for the non-empty labels in `labeled`, with the dataset's `classes`."""
    values = {name.casefold(): value for value, name in classes.items() if name}
    labels = {
        entry.case.name: {
            values.get((structure.name or "").casefold(), value): structure
            for value, structure in entry.structures.items()
        }
        for entry in labeled
    }
    if not values and _has_instance_values(labels):
        warning = (
            f"its label values look like instance numbers (up to {max(classes)}) and not classes, but each value would "
            "be trained as a class. If they show one kind of structure, binarize the labels: set non-zero values to 1"
        )
        return [(name, warning) for name, label in labels.items() if set(label) != {1}]
    if all(len(label) == 1 for label in labels.values()):  # The overview has a warning for this.
        return []
    conventions = list(_find_second_convention(labels))
    if conventions and not values:
        return conventions
    exchanged = _find_exchanged_values(labels) if len(classes) <= MAX_PAIRED_CLASSES else ()
    return [*conventions, *exchanged, *_find_missing_classes(labels, classes)]


def _compute_contrast(first: StructureStatistics, second: StructureStatistics) -> float:
    """Return Cohen's d of the two structures' intensities."""
    deviation = math.hypot(first.intensity_std, second.intensity_std) / math.sqrt(2)
    return (first.intensity_mean - second.intensity_mean) / max(deviation, 1e-9)


def _is_typical(flags: Sequence[bool] | np.ndarray) -> bool:
    return bool(np.mean(flags) >= MIN_PATTERN_FRACTION)


def _has_instance_values(labels: Labels) -> bool:
    """Instances are single components of similar intensity, numbered 1 to n in each label or throughout the dataset."""
    value_sets = [set(label) for label in labels.values()]
    if len(set(map(frozenset, value_sets))) < 2 or max(map(len, value_sets)) < MIN_INSTANCE_COUNT:
        return False
    is_consecutive = _is_typical([max(values) == len(values) for values in value_sets])
    is_unique = len(value_sets) > 2 and sum(map(len, value_sets)) == len(set().union(*value_sets))
    components = [structure.component_count for label in labels.values() for structure in label.values()]
    contrasts = [_compute_contrast(*pair) for label in labels.values() for pair in pairwise(label.values())]
    is_similar = np.quantile(np.abs(contrasts), 0.6) < MIN_CONTRAST
    return bool((is_consecutive or is_unique) and _is_typical(np.equal(components, 1)) and is_similar)


def _find_second_convention(labels: Labels) -> Iterator[tuple[str, str]]:
    """Find labels with values that replace the usual ones, as 1, 2, 4 for 1, 2, 3, or 128, 255 for 1, 2."""
    counts = Counter(frozenset(label) for label in labels.values())
    usual = max(counts, key=lambda values: (len(values), counts[values]))
    for values in counts:
        replaced, added = usual - values, values - usual
        is_replacement = len(added) == len(replaced) or added == values
        if added and is_replacement and not any(other & added and other & replaced for other in counts):
            warning = (
                f"its label has the values {sorted(values)}, but {counts[usual]} other label(s) have {sorted(usual)}. "
                "If these are two conventions for the same classes, convert the labels to one"
            )
            yield from ((name, warning) for name, label in labels.items() if label.keys() == values)


def _find_exchanged_values(labels: Labels) -> Iterator[tuple[str, str]]:
    """Find labels in which two classes have each other's usual intensity or volume, and neither contradicts that."""
    differences: dict[tuple[Any, Any], dict[str, tuple[float, float]]] = defaultdict(dict)
    for name, label in labels.items():
        for (first, one), (second, other) in combinations(sorted(label.items()), 2):
            volume_difference = math.log(max(one.voxel_count, 1) / max(other.voxel_count, 1), MIN_VOLUME_RATIO)
            differences[first, second][name] = _compute_contrast(one, other) / MIN_CONTRAST, volume_difference
    for (first, second), by_name in differences.items():
        features = np.array(list(by_name.values()))
        is_distinct = np.abs(features) > 1
        is_reliable = is_distinct.mean(axis=0) >= MIN_PATTERN_FRACTION
        signs = (np.sign(features) * is_distinct)[:, is_reliable]
        if not is_reliable.any() or not signs.any():
            continue
        usual = np.array(Counter(map(tuple, signs[signs.any(axis=1)])).most_common(1)[0][0])
        magnitudes = np.abs(features[:, is_reliable])
        is_exchanged = ((signs == -usual) & (2 * magnitudes > np.median(magnitudes, axis=0))).all(axis=1)
        warning = (
            f"its label values {first} and {second} look exchanged, judging by their intensities and volumes in the "
            "other labels. If these are two conventions for the same classes, convert the labels to one"
        )
        yield from ((name, warning) for name, flag in zip(by_name, is_exchanged, strict=True) if flag)


def _find_missing_classes(labels: Labels, classes: Mapping[int, str | None]) -> Iterator[tuple[str, str]]:
    for value, count in sorted(Counter(value for label in labels.values() for value in label).items()):
        title = f"{value} ({classes[value]})" if classes.get(value) else value
        warning = (
            f"class {title} is in only {count} of {len(labels)} labels, and training treats it as background here. "
            "If the scan shows it, complete or remove the label"
        )
        yield from ((name, warning) for name, label in labels.items() if value not in label)
