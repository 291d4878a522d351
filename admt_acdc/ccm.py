"""The conflict-combating module. Probabilities are (batch, classes, *size)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from admt_acdc.settings import Conflicts


def compute_entropy_bits(probabilities: Tensor) -> Tensor:
    """Equations 6 and 7: −Σ q log₂ q, as (batch, 1, *size)."""
    logarithms = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log_()
    return logarithms.mul_(probabilities).sum(dim=1, keepdim=True).div_(-math.log(2))


def compute_entropy_ensemble(first: Tensor, second: Tensor) -> Tensor:
    """Equation 8: the mean of `first` and `second` with the weights w = exp(−H). w₂ / (w₁ + w₂) is sigmoid(H₁ − H₂)."""
    return first.lerp(second, (compute_entropy_bits(first) - compute_entropy_bits(second)).sigmoid_())


def resolve_conflicts(teachers: Sequence[Tensor], student: Tensor, conflicts: Conflicts) -> Tensor:
    """Equation 9, or the alternative of Table 6 that `conflicts` names. A dropped voxel is −1, below any threshold."""
    if len(teachers) == 1:
        return teachers[0]
    first, second = teachers
    if conflicts == "average":
        return (first + second) / 2
    ensemble = compute_entropy_ensemble(first, second)
    if conflicts == "entropy":
        return ensemble
    # Over a leading axis `max` is many times faster than `argmax` on a CPU.
    agree = first.max(dim=1).indices == second.max(dim=1).indices
    if conflicts == "drop":
        return torch.where(agree.unsqueeze(1), ensemble, -1)
    student_decides = ~agree.unsqueeze(1) & (compute_entropy_bits(student) < compute_entropy_bits(ensemble))
    return torch.where(student_decides, student, ensemble)
