"""Dice and Jaccard of boolean masks."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def compute_overlap(prediction: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return Dice and Jaccard of the boolean masks `prediction` and `reference`, or NaN if both are empty."""
    intersection = (prediction & reference).count_nonzero().double()
    total = prediction.count_nonzero() + reference.count_nonzero()
    return 2 * intersection / total, intersection / (total - intersection)


def iterate_class_masks(
    prediction: Tensor, reference: Tensor, label_values: Iterable[int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each of `label_values` in `prediction` or `reference`, with both masks cropped to the foreground."""
    foreground = prediction.bool() | reference.bool()
    if not is_nonempty(foreground):
        return
    box = find_mask_bounds(foreground)  # The pass for each class need not cover the background.
    for value in label_values:
        predicted, true = prediction[box] == value, reference[box] == value
        if is_nonempty(predicted) or is_nonempty(true):
            yield value, predicted, true


def is_nonempty(mask: Tensor) -> bool:
    """Return `mask.any()`, which itself is several times slower on a CPU."""
    return bool(mask.view(torch.uint8).max())


def find_mask_bounds(mask: Tensor) -> tuple[slice, ...]:
    """Return the bounding box of the boolean `mask`, which must not be empty."""
    remaining, box = mask.view(torch.uint8), []
    for _ in range(mask.ndim):
        occupied = remaining.reshape(len(remaining), -1).amax(1).nonzero()
        box.append(slice(int(occupied[0]), int(occupied[-1]) + 1))
        remaining = remaining[box[-1]].amax(0)
    return tuple(box)
