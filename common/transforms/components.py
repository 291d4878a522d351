"""The connected components of a structure in a mask, and the rules for which of them post-processing keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

# A class is detached if the main component has fewer of its voxels than this fraction of its largest component.
DETACHED_FRACTION = 0.1
# A component is kept from the first fraction of the main component in each class, and from the second fraction of
# the main component or the smallest label.
INSTANCE_FRACTION, LARGE_FRACTION = 0.25, 0.5
# A component is confident if its mean background probability is at most the main component's, or within both this
# value and this multiple of the main component's.
MAX_BACKGROUND, MAX_BACKGROUND_RATIO = 0.1, 2


@dataclass(frozen=True)
class Components:
    """The components of one or more classes of a mask. Voxels that touch at a corner are connected.

    Args:
        region: Whether each voxel of the mask belongs to one of the classes.
        ids: The component index of each voxel of `region`, in C order.
        sizes: The voxel counts, of shape (classes, components).
    """

    region: np.ndarray
    ids: np.ndarray
    sizes: np.ndarray

    @classmethod
    def find(cls, mask: np.ndarray, label_values: Sequence[int]) -> Self:
        """Find the components of the union of `label_values` in `mask`."""
        region = np.isin(mask, label_values, kind="sort")
        labeled, count = ndimage.label(region, np.ones((3,) * mask.ndim))
        ids, values = labeled[region] - 1, mask[region]
        return cls(
            region, ids, np.array([np.bincount(ids[values == value], minlength=count) for value in label_values])
        )

    @property
    def count(self) -> int:
        return self.sizes.shape[1]

    @property
    def main(self) -> int:
        """The index of the main component. Square roots favour one with all classes over a larger one with one."""
        return int(np.sqrt(self.sizes).sum(axis=0).argmax())

    def select_largest(self) -> np.ndarray:
        """Return whether each component is the main one, or the largest of a class that is detached from it."""
        is_detached = self.sizes[:, self.main] < DETACHED_FRACTION * self.sizes.max(axis=1)
        return np.isin(np.arange(self.count), [self.main, *self.sizes.argmax(axis=1)[is_detached]])

    def select_instances(self, min_voxels: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return whether each component may be an instance of the structure, because it has enough of each class.

        `min_voxels` has the smallest labelled size of each class.
        """
        limits = np.minimum(INSTANCE_FRACTION * self.sizes[:, self.main], np.multiply(LARGE_FRACTION, min_voxels))
        return (self.sizes >= limits[:, None]).all(axis=0)

    def select_large(self, min_voxels: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return whether each component is large over all classes. `select_instances` explains `min_voxels`."""
        return self.sizes.sum(axis=0) >= LARGE_FRACTION * np.minimum(self.sizes[:, self.main], min_voxels).sum()

    def select_confident(self, background: np.ndarray) -> np.ndarray:
        """Return whether each component is confident. `background` is the probability of class 0, from 0 to 255."""
        means = np.bincount(self.ids, background[self.region]) / self.sizes.sum(axis=0) / 255
        return means <= np.clip(MAX_BACKGROUND, means[self.main], MAX_BACKGROUND_RATIO * means[self.main])

    def remove_others(self, mask: np.ndarray, is_kept: np.ndarray) -> list[int]:
        """Zero the components that are not `is_kept` in `mask`, in place, and return their voxel counts."""
        mask[self.region] *= is_kept[self.ids]
        return self.sizes.sum(axis=0)[~is_kept].tolist()
