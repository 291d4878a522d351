"""The training step under DistributedDataParallel, which keeps the networks identical on all ranks."""

from collections.abc import Callable, Sequence

import ignite.distributed as idist
import torch
from torch import Tensor, nn

from common.runtime import distributed


class _Step(nn.Module):
    """DistributedDataParallel expects one forward pass a step, and a method may make several."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, losses: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return {name: value if name == "loss" else value.detach() for name, value in losses().items()}


class DistributedStepRunner:
    """The networks of a step, teachers included, under DistributedDataParallel."""

    def __init__(self, networks: Sequence[nn.Module], find_unused_parameters: bool) -> None:
        self._step = _Step(networks)
        self._parallel = idist.auto_model(self._step, find_unused_parameters=find_unused_parameters)
        # Gradients are regrouped after the first backward pass, which changes how their sums round.
        # With that pass done here, the first step after a resume rounds as it would have.
        self._parallel(lambda: {"loss": sum(map(torch.sum, self._step.parameters()))})["loss"].backward()
        self._step.zero_grad()

    def backward(self, losses: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Call `losses` and backpropagate. Gradients and batch-norm statistics are averaged over the ranks."""
        terms = self._parallel(losses)
        terms["loss"].backward()
        if statistics := [buffer for buffer in self._step.buffers() if buffer.is_floating_point()]:
            means = distributed.all_reduce_mean(torch.cat([buffer.flatten() for buffer in statistics]))
            chunks = means.split([buffer.numel() for buffer in statistics])
            torch._foreach_copy_(statistics, list(map(Tensor.view_as, chunks, statistics, strict=True)))
        return terms
