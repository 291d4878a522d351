"""The mapping among label values, class indices and class names."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

IGNORE_INDEX = 255  # The class index of voxels that enter no loss and no metric.
MAX_LABEL_VALUE = 65535


@dataclass(frozen=True)
class LabelMap:
    """Files store label values, and networks predict class indices.

    Args:
        values: The label value of each class index, starting with 0 for the background.
        names: The name of each foreground class.
        ignore_value: The label value that maps to `IGNORE_INDEX`.
    """

    values: tuple[int, ...]
    names: tuple[str, ...] | None = None
    ignore_value: int | None = None

    def get_class_indices(self, segment_names: Mapping[int, str] | None = None) -> dict[int, int]:
        """Return the class index of each label value. The `segment_names` of a file, by value, are matched by name."""
        if segment_names and self.names:
            indices = {name.casefold(): index for index, name in enumerate(self.names, start=1)}
            return {value: indices[key] for value, name in segment_names.items() if (key := name.casefold()) in indices}
        ignored = {self.ignore_value: IGNORE_INDEX} if self.ignore_value else {}
        return {value: index for index, value in enumerate(self.values)} | ignored

    def to_indices(self, label: np.ndarray, segment_names: Mapping[int, str] | None = None) -> np.ndarray:
        """Convert the values in `label` to class indices, as `get_class_indices` maps them. Other values become 0."""
        indices, table = self.get_class_indices(segment_names), np.zeros(MAX_LABEL_VALUE + 1, np.uint8)
        table[list(indices)] = list(indices.values())
        return table[label]

    @property
    def value_table(self) -> np.ndarray:
        """The label value of each class index, in the data type of masks. `IGNORE_INDEX` maps to the background."""
        values = self.values + (0,) * (IGNORE_INDEX + 1 - len(self.values))
        return np.array(values, np.uint8 if max(values) < 256 else np.int32)
