"""The exponential moving average (EMA) update of a teacher."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def update_teacher(teacher: nn.Module, student: nn.Module, decay: float | Tensor) -> None:
    """Move the parameters and batch-norm statistics of a teacher towards those of its student, in one operator call.

    `get_ema_multi_avg_fn` takes no tensor as its decay, which a CUDA graph needs.

    Args:
        teacher: Becomes `decay` · `teacher` + (1 − `decay`) · `student`.
        student: A network of the same architecture.
        decay: A number, or a scalar tensor from `get_inputs`.
    """
    averages, latest = (
        [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
        for network in (teacher, student)
    )
    torch._foreach_lerp_(averages, latest, [1 - decay] * len(latest))  # type: ignore[list-item]
