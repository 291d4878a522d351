"""Replaying a training step as a CUDA graph, so that the GPU does not wait for Python to launch each kernel."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

MAX_QUEUED_STEPS = 3  # Each holds a batch in pinned memory.

Losses = dict[str, Tensor]


def get_phase(leaves: list[Any], structure: Hashable) -> Hashable:
    """Return what a graph fixes of flattened arguments: their `structure`, tensors' shapes and other `leaves`."""
    return structure, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    names: list[str]
    losses: Tensor


class CudaGraphRunner:
    """Runs `step` eagerly the first time that it sees a phase, then captures it and replays it from then on.

    Args:
        step: One update. Only its tensor arguments may change within a phase, and it must not read them on the host.
        optimizer: The fused optimiser that `step` calls.
        device: The GPU.
    """

    def __init__(self, step: Callable[..., Losses], optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.step = step
        self.optimizer = optimizer
        self._phases: dict[Hashable, _CapturedStep | None] = {}
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()  # No graph reads another's output, so they can share it.
        self._queued: deque[torch.cuda.Event] = deque(maxlen=MAX_QUEUED_STEPS)

    def __call__(self, *arguments: Any) -> Losses:
        with torch.cuda.device(self._stream.device):
            return self._run_step(arguments)

    def _run_step(self, arguments: tuple[Any, ...]) -> Losses:
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        phase = get_phase(leaves, structure)
        if phase not in self._phases:  # This creates the optimiser's state and cuDNN's plans, which a capture cannot.
            self._phases[phase] = None
            return self._run_on_side_stream(lambda: self.step(*arguments))
        if (captured := self._phases[phase]) is None:
            static = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            inputs = [leaf for leaf in static if isinstance(leaf, Tensor)]
            captured = self._run_on_side_stream(lambda: self._capture_step(tree_unflatten(static, structure), inputs))
            self._phases[phase] = captured
        if len(self._queued) == MAX_QUEUED_STEPS:
            self._queued[0].synchronize()
        torch._foreach_copy_(captured.inputs, tensors)
        captured.graph.replay()
        self._queued.append(torch.cuda.current_stream().record_event())
        return dict(zip(captured.names, captured.losses.clone(), strict=True))

    def _run_on_side_stream[Result](self, function: Callable[[], Result]) -> Result:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture_step(self, arguments: Any, inputs: list[Tensor]) -> _CapturedStep:
        graph, groups = torch.cuda.CUDAGraph(), self.optimizer.param_groups
        torch.cuda.empty_cache()  # The graph's pool cannot reuse the blocks that the eager step left in the cache.
        for group in groups:
            group["capturable"] = True  # A fused optimiser is, but AdamW checks the flag.
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            losses = self.step(*arguments)
            stacked = torch.stack([value.float() for value in losses.values()])
        finally:
            graph.capture_end()
            for group in groups:
                group["capturable"] = False
        return _CapturedStep(graph, inputs, list(losses), stacked)
