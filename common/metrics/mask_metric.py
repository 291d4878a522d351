"""Dice, Jaccard, 95HD and ASD behind MONAI's metric interface."""

from typing import Any

import numpy as np
import torch
from monai.metrics import CumulativeIterationMetric
from monai.metrics.utils import do_metric_reduction
from monai.utils import convert_to_tensor
from torch import Tensor

from common.metrics.aggregation import MetricValues, compute_metrics
from common.metrics.overlap import compute_overlap


class MaskMetric(CumulativeIterationMetric):
    """An overlap or surface distance metric with MedPy's values, computed on the inputs' device.

    Call it on one-hot masks (batch, classes, *size), with `spacing=` for distances in its unit. It returns (batch,
    classes), NaN where a class is in neither mask, and `aggregate` skips those.

    Args:
        measure: "dice", "jaccard", "hd95" or "asd".
        include_background: Whether to include class 0.
        reduction: The MONAI reduction that `aggregate` applies.
    """

    def __init__(self, measure: str, include_background: bool = False, reduction: str = "mean") -> None:
        super().__init__()
        if measure not in MetricValues._fields:
            raise ValueError(f"measure should be one of {MetricValues._fields} (got {measure!r})")
        self.measure = measure
        self.include_background = include_background
        self.reduction = reduction

    def _compute_tensor(self, y_pred: Tensor, y: Tensor | None = None, **kwargs: Any) -> Tensor:
        if y is None or y.shape != y_pred.shape or y.ndim not in (4, 5):
            raise ValueError("y_pred and y should be one-hot masks of one shape, (batch, classes, *size) in 2D or 3D")
        first_class = 0 if self.include_background or y.shape[1] == 1 else 1
        masks = [convert_to_tensor(mask)[:, first_class:] for mask in (y_pred, y)]
        if any((mask != mask.bool()).any() for mask in masks):
            raise ValueError("y_pred and y should hold only 0 and 1. Take the arg-max of probabilities first.")
        predictions, references = (mask.bool() for mask in masks)
        spacing = kwargs.get("spacing")
        spacings = np.broadcast_to(1.0 if spacing is None else spacing, (len(y), y.ndim - 2)).tolist()
        samples = zip(predictions, references, spacings, strict=True)
        scores = [self._score_class(pair, steps) for *sample, steps in samples for pair in zip(*sample, strict=True)]
        return torch.stack(scores).view(len(y), -1)

    def _score_class(self, masks: tuple[Tensor, ...], spacing: list[float]) -> Tensor:
        prediction, reference = masks
        if self.measure in ("dice", "jaccard"):
            return compute_overlap(prediction, reference)[MetricValues._fields.index(self.measure)]
        return getattr(compute_metrics(prediction, reference, spacing), self.measure)

    def aggregate(self, reduction: str | None = None) -> Tensor:
        """Reduce the accumulated values by `reduction`, or by the one given to the constructor."""
        return do_metric_reduction(self.get_buffer(), reduction or self.reduction)[0]
