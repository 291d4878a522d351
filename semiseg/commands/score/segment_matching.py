"""Matching the named segments of predictions and references, for `semiseg score`."""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.base.errors import InputError
from common.io.image import Image
from common.io.label_info import read_segment_names
from common.io.labels import find_label_values
from common.schemas.label_map import MAX_LABEL_VALUE

DEFAULT_NAME_PATTERN = r"segment[_ ]?\d+"


class SegmentMatcher:
    """Gives each segment name one label value in all masks: the first that it had.

    Args:
        volumes_table: The volumes.csv of the predictions, which names their values if semiseg wrote them.
    """

    def __init__(self, volumes_table: Path) -> None:
        self._model_values = _read_model_values(volumes_table)
        self._values: dict[str, int] = dict(self._model_values)
        self._stored_values: dict[str, int] = {}

    def match_masks(self, paths: tuple[Path, Path], prediction: Image, reference: Image) -> tuple[Image, Image]:
        """Return `prediction` and `reference`, read from `paths`, with equal values for equal names."""
        predicted, expected = _get_names(paths[0], prediction), _get_names(paths[1], reference)
        if expected and not predicted and set(expected.values()) <= self._model_values.keys():
            return prediction, self._relabel(paths[1], reference, expected)
        is_named = [
            any(not re.fullmatch(DEFAULT_NAME_PATTERN, name) for name in names.values())
            for names in (predicted, expected)
        ]
        if all(is_named) or set(predicted.values()) & set(expected.values()):
            reference = self._relabel(paths[1], reference, expected)
            return self._relabel(paths[0], prediction, predicted), reference
        for path, names in zip(paths, (predicted, expected), strict=True):
            for value, name in names.items():
                if self._stored_values.setdefault(name, value) != value:
                    raise InputError(
                        f"{path}: the segment {name!r} is {value}, but {self._stored_values[name]} elsewhere, and the "
                        "other mask of this case has no names. Name the segments in both, or use one value per name"
                    )
        return prediction, reference

    def describe_values(self, values: set[int]) -> str:
        """List `values`, each with its segment name if it has one."""
        names = {value: f"{value} ({name})" for name, value in self._values.items()}
        return f"[{', '.join(names.get(value, str(value)) for value in sorted(values))}]"

    def _relabel(self, path: Path, mask: Image, names: Mapping[int, str]) -> Image:
        if unnamed := sorted(set(find_label_values(mask.array)) - names.keys()):
            raise InputError(f"{path}: names its segments, but not the values {unnamed[:8]}. Name or remove them")
        table = np.zeros(MAX_LABEL_VALUE + 1, np.uint16)
        for value, name in names.items():
            used = self._values.values()
            table[value] = self._values.setdefault(name, max(used) + 1 if value in used else value)
        return replace(mask, array=table[mask.array])


def _get_names(path: Path, mask: Image) -> dict[int, str]:
    names = {value: name for (_, value), name in mask.segments.items()} or read_segment_names(path)
    return {value: name.strip().casefold() for value, name in names.items()}


def _read_model_values(path: Path) -> dict[str, int]:
    """Return the label value of each class name in the table `path`, if it is readable and gives each name one."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error):
        rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
        pairs = {(row["name"].strip().casefold(), int(row["class"])) for row in rows if row["name"]}
        return dict(pairs) if len(dict(pairs)) == len({value for _, value in pairs}) == len(pairs) else {}
    return {}
