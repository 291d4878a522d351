"""Contrastive discrepancy review: an additional loss on the labelled voxels where the subnets disagree."""

from typing import Literal

from torch import Tensor

from common.training.losses import masked_mean


def find_discrepancy(logits_a: Tensor, logits_b: Tensor) -> Tensor:
    """Equation 4: true where the arg-max differ. (batch, classes, *size) to (batch, *size)."""
    # Over a leading axis `max` is many times faster than `argmax` on a CPU.
    return logits_a.detach().max(dim=1).indices != logits_b.detach().max(dim=1).indices


def compute_rectification_loss(
    logits: Tensor, targets: Tensor, discrepancy: Tensor, kind: Literal["mse", "ce"] = "mse"
) -> Tensor:
    """Equation 6: the mean of (p − y)², or of −log p_y, over the `discrepancy` mask, and 0 if that is empty.

    `targets` is one-hot, in the shape of `logits`.
    """
    if kind == "mse":
        return masked_mean((logits.softmax(dim=1) - targets).square().mean(dim=1), discrepancy)
    return masked_mean(-(logits.log_softmax(dim=1) * targets).sum(dim=1), discrepancy)
