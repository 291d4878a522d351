"""Dynamic competitive pseudo-label generation: the subnet with the lower Dice loss is the teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.training.pseudo_labels import apply_foreground_prior


def sharpen_probabilities(logits: Tensor, temperature: float) -> Tensor:
    """p^(1/T), renormalised over the classes. Taken from the logits, where it cannot underflow."""
    return (logits / temperature).softmax(dim=1)


def compute_pseudo_label_loss(
    logits_a: Tensor, logits_b: Tensor, a_teaches: Tensor, temperature: float, prior: Tensor | None = None
) -> Tensor:
    """Algorithm 1 and equation 9: the student's mean squared error to the teacher's sharpened output.

    `a_teaches` is a boolean tensor, because a Python `if` would make the host wait for the device.
    Outside the foreground `prior`, the target is the background.
    """
    teacher = torch.where(a_teaches, logits_a, logits_b).detach()
    student = torch.where(a_teaches, logits_b, logits_a)
    targets = apply_foreground_prior(sharpen_probabilities(teacher, temperature), prior)
    return F.mse_loss(student.softmax(dim=1), targets)


def compute_consistency_loss(logits_a: Tensor, logits_b: Tensor) -> Tensor:
    """Figure 7's alternative: the mean squared error between the unsharpened outputs of the subnets."""
    return F.mse_loss(logits_a.softmax(dim=1), logits_b.softmax(dim=1))
