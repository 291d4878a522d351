"""The quality of a mask without a reference, from the probabilities that prediction computes anyway.

A class's quality is its squared mean probability over the voxels where it is the most probable. A mean does not grow
with the size of the structure as summed entropy does, and the square brings it near the scale of Dice. A model can also
be confident of a fragment or of another organ, so the quality is reduced if the volume is implausible.
"""

from collections.abc import Sequence

import torch
from monai.utils import convert_to_tensor
from torch import Tensor

from common.inference.plausibility import VolumeRange


class ConfidenceMeter:
    """Accumulates the mean probability of each foreground class over the voxels where it is the most probable."""

    def __init__(self) -> None:
        self._totals: Tensor | int = 0

    def update(self, probabilities: Tensor) -> Tensor:
        """Add a slab of `probabilities` (classes, *size), and return it. Nothing synchronises with the host."""
        highest, classes = convert_to_tensor(probabilities).max(dim=0)
        classes = classes.byte()
        regions = (classes == index for index in range(1, len(probabilities)))
        totals = [torch.stack([(highest * region).sum(), region.count_nonzero().float()]) for region in regions]
        self._totals = self._totals + torch.stack(totals)
        return probabilities

    def compute_confidence(self) -> Tensor:
        """Return the mean probability of each foreground class, which is 0 if it is nowhere the most probable."""
        sums, counts = torch.as_tensor(self._totals).T
        return sums / counts.clamp_min(1)


def estimate_class_quality(
    confidence: Sequence[float], class_voxels: Sequence[int], volumes: Sequence[VolumeRange]
) -> dict[int, float]:
    """Return the quality from 0 to 1 of each foreground class, by its index.

    A class that the mask lacks has 0, unless some training labels lack it too. It then has no entry.

    Args:
        confidence: The result of `ConfidenceMeter`.
        class_voxels: The voxel count of each class in the post-processed mask.
        volumes: The volume of each class with that of the training labels. It is empty if the weights store none.
    """
    quality = {}
    for index, (mean_probability, voxel_count) in enumerate(zip(confidence, class_voxels, strict=True)):
        volume = volumes[index] if index < len(volumes) else None
        if voxel_count:
            squared = min(mean_probability, 1.0) ** 2 if mean_probability > 0 else 0.0  # NaN gives 0 too.
            quality[index] = squared * (_compute_dice_bound(volume) if volume else 1)
        elif volume is None or volume.low > 0:
            quality[index] = 0.0
    return quality


def _compute_dice_bound(volume: VolumeRange) -> float:
    """Return the highest Dice that a mask of `volume.predicted` can have with a reference of a plausible volume."""
    nearest = volume.nearest_plausible
    return 2 * min(volume.predicted, nearest) / (volume.predicted + nearest)
