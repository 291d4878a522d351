"""Parsing the classes, regions and modality that a Decathlon or nnU-Net dataset.json declares."""

import re
from collections.abc import Mapping
from typing import Any

# The normalised keys that describe a dataset. Those that `semiseg` does not read affect no result.
METADATA_KEY_PATTERN = (
    r"labels|labelnames|classes|classnames|regionsclassorder|channelnames|modalit(?:y|ies)|(?:dataset)?name|dataset"
    r"|description|references?|citation|licen[cs]e|rele?ase|version|authors?|convertedby|notes?|comments?|num\w+"
    r"|tensorimagesize|quantitative|fileending|overwriteimagereaderwriter"
)
OTHER_MODALITY_PATTERN = r"mri?|t[12]\w*|flair|adc|dwi|pet|us|ultrasound|[rgb]"

Regions = dict[str, frozenset[int]]


def normalize_key(key: str) -> str:
    """Return `key` in lower case and without separators, so that "Channel names" equals "channel_names"."""
    return re.sub(r"[\W_]+", "", key).casefold()


def parse_integer(value: object) -> int | None:
    """Return `value` as an integer if it is one in any spelling, such as 2, 2.0 or "2", else None."""
    match = re.fullmatch(r"\s*([+-]?\d{1,18})(?:\.0*)?\s*", str(value))
    return int(match[1]) if match else None


def _get_value(description: Mapping[str, Any], *names: str) -> Any:
    values = {normalize_key(key): value for key, value in description.items()}
    return next((values[name] for name in names if name in values), None)


def _parse_labels(description: Mapping[str, Any]) -> tuple[Regions, list[str]]:
    """Return the foreground values of each name in `description`, and the entries that are not understood."""
    labels = _get_value(description, "labels", "labelnames", "classes", "classnames") or {}
    if isinstance(labels, list) and str(labels[0]).casefold() == "background":
        labels = {str(value): name for value, name in enumerate(labels)}
    if not isinstance(labels, dict):
        return {}, [repr(labels)]
    regions: Regions = {}
    invalid_entries = []
    for key, entry in labels.items():
        is_keyed_by_value = parse_integer(key) is not None and isinstance(entry, str) and parse_integer(entry) is None
        name, numbers = (entry.strip(), key) if is_keyed_by_value else (key.strip(), entry)
        parsed = [parse_integer(number) for number in (numbers if isinstance(numbers, list) else [numbers])]
        values = frozenset(value for value in parsed if value and value > 0)
        if any(value is None or value < 0 for value in parsed):
            invalid_entries.append(f"{key!r}: {entry!r}")
        elif values:
            regions[name] = regions.get(name, frozenset()) | values
    return regions, invalid_entries


def parse_class_names(description: Mapping[str, Any]) -> dict[int, str]:
    """Return class names by label value. `description` has value: name (Decathlon) or name: value (nnU-Net).

    A value of an nnU-Net region is named after its subregion, such as "whole without core". Its region is
    the one that regions_class_order gives it, or else the smallest that contains it.
    """
    regions, _ = _parse_labels(description)
    order = _get_value(description, "regionsclassorder")
    region_by_value = dict(zip(map(parse_integer, order if isinstance(order, list) else []), regions, strict=False))
    names = {}
    for value in sorted(frozenset[int]().union(*regions.values())):
        containing = sorted((name for name in regions if value in regions[name]), key=lambda name: len(regions[name]))
        name = region_by_value[value] if region_by_value.get(value) in containing else containing[0]
        names[value] = _format_subregion_name(name, value, regions)
    return names


def _format_subregion_name(name: str, value: int, regions: Regions) -> str:
    if regions[name] == {value}:
        return name
    inner = {other: values for other, values in regions.items() if values < regions[name] and value not in values}
    if regions[name].difference(*inner.values()) != {value}:
        return f"{name} {value}"
    outermost = [other for other in inner if not any(inner[other] < values for values in inner.values())]
    return f"{name} without {' and '.join(outermost)}"


def describe_labels(description: Mapping[str, Any]) -> list[str]:
    """Return warnings about the entries of "labels" in `description` that do not become one class each."""
    regions, invalid_entries = _parse_labels(description)
    warnings = [f"the labels entry {entry} is not a name with integers, so it is not used" for entry in invalid_entries]
    class_names = parse_class_names(description)
    if unions := [f"{name} {sorted(values)}" for name, values in regions.items() if name not in class_names.values()]:
        classes = ", ".join(f"{value} ({name})" for value, name in class_names.items())
        warnings.append(
            f"the regions {', '.join(unions)} are not classes. Each label value is trained and scored separately: "
            f"{classes}"
        )
    return warnings


def parse_is_ct(description: Mapping[str, Any]) -> bool | None:
    """Return whether `description` declares the first channel to be CT, or None if it names no known modality."""
    modality = _get_value(description, "channelnames", "modality", "modalities")
    if isinstance(modality, dict):
        modality = next((name for index, name in modality.items() if parse_integer(index) == 0), None)
    elif isinstance(modality, list):
        modality = next(iter(modality), None)
    words = re.split(r"[\W_]+", str(modality).casefold())
    is_ct, is_other = "ct" in words, any(re.fullmatch(OTHER_MODALITY_PATTERN, word) for word in words)
    return is_ct if is_ct != is_other else None


def find_ignore_value(class_names: Mapping[int, str]) -> int | None:
    """Return the value of nnU-Net's ignore label, if `class_names` has one."""
    return next((value for value, name in class_names.items() if name.casefold() == "ignore"), None)
