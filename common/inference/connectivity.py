"""The evidence for `largest_component: auto`: which structures have one connected component in nearly every scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.data.cache import PreprocessedCase
from common.datasets.statistics import SMALL_COMPONENT_FRACTION, SMALL_COMPONENT_VOXELS
from common.io.arrays import find_bounding_box
from common.schemas.plan import Plan
from common.schemas.provenance import ConnectedStructure
from common.transforms.components import Components

# A structure is connected if this many scans show it, and at most this fraction of them show a second instance.
MIN_SCAN_COUNT, MAX_MULTIPLE_FRACTION = 20, 0.1
# For the union of several classes. Short runs on one label give a false second instance in up to this fraction.
MAX_MULTIPLE_UNION_FRACTION = 0.2


class ConnectivityEvidence:
    """Counts the scans in which a structure has one instance, in the labels and in predictions of unlabelled scans.

    A structure is one class, or the union of all classes. It is a candidate if it is connected in every label.

    Args:
        plan: The classes.
        labeled: The labelled training cases.
    """

    def __init__(self, plan: Plan, labeled: Sequence[PreprocessedCase]) -> None:
        indices = list(range(1, plan.num_classes))
        groups = [indices] * (len(indices) > 1) + [[index] for index in indices]
        sizes: dict[tuple[int, ...], list[np.ndarray]] = {tuple(group): [] for group in groups}
        for case in labeled:
            assert case.label is not None
            label = _crop_to_foreground(case.label[0].cpu().numpy())
            for group in list(sizes):
                components = Components.find(label, group)
                if _count_annotated_components(components) > 1:
                    del sizes[group]
                elif components.count:
                    sizes[group].append(components.sizes.sum(axis=1))
        self._label_counts = {
            ConnectedStructure(
                label_values=tuple(plan.label_values[index] for index in group),
                min_voxels=np.min(rows, axis=0).tolist(),
            ): len(rows)
            for group, rows in sizes.items()
            if rows
        }
        self._class_count = len(indices)
        # By unlabelled case, the instance count of each candidate in its latest prediction.
        self._instance_counts: dict[int, list[int]] = {}

    @property
    def has_candidates(self) -> bool:
        return bool(self._label_counts)

    def add_prediction(self, case_index: int, mask: np.ndarray) -> None:
        """Record the predicted `mask`, in label values on the network's grid, of the unlabelled case `case_index`."""
        mask, counts = _crop_to_foreground(mask), []
        for structure in self._label_counts:
            components = Components.find(mask, structure.label_values)
            counts.append(components.count and int(components.select_instances(structure.min_voxels).sum()))
        self._instance_counts[case_index] = counts

    def find_connected_structures(self) -> tuple[ConnectedStructure, ...]:
        """Return the union of all classes if it is connected, or else each class that is."""
        connected = []
        for position, (structure, label_count) in enumerate(self._label_counts.items()):
            counts = [row[position] for row in self._instance_counts.values() if row[position]]
            scan_count, multiple_count = label_count + len(counts), sum(count > 1 for count in counts)
            is_union = len(structure.label_values) > 1
            max_fraction = MAX_MULTIPLE_UNION_FRACTION if is_union else MAX_MULTIPLE_FRACTION
            if scan_count >= MIN_SCAN_COUNT and multiple_count <= max_fraction * len(counts):
                if is_union:
                    return (structure,)
                connected.append(structure)
        return tuple(connected)

    def remove_fragments(self, mask: np.ndarray) -> None:
        """Zero, in place, the components of the connected structures in `mask` that cannot be an instance."""
        mask = _crop_to_foreground(mask)
        for structure in self.find_connected_structures():
            if (components := Components.find(mask, structure.label_values)).count:
                is_kept = components.select_largest() | components.select_instances(structure.min_voxels)
                components.remove_others(mask, is_kept)

    def are_all_classes_connected(self) -> bool:
        return sum(len(structure.label_values) for structure in self.find_connected_structures()) == self._class_count

    def state_dict(self) -> dict[str, Any]:
        return {"instance_counts": self._instance_counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._instance_counts = state_dict["instance_counts"]


def _crop_to_foreground(mask: np.ndarray) -> np.ndarray:
    return mask[find_bounding_box(mask != 0)] if mask.any() else mask


def _count_annotated_components(components: Components) -> int:
    sizes = components.sizes.sum(axis=0)
    return int(np.count_nonzero(sizes >= min(SMALL_COMPONENT_VOXELS, SMALL_COMPONENT_FRACTION * sizes.sum())))
