"""The optimiser of the fast recipe. PyTorch's `Muon` takes only matrices, and needs a second optimiser for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from common.runtime.subnormals import flush_subnormals

# The quintic Newton-Schulz iteration of Jordan et al. (2024). It brings all singular values near 1.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATION_COUNT = 4
MIN_CHANNELS = 8  # Kernels with fewer are a network's input or output layer, which do better with AdamW.
# The momentum of an inactive channel decays towards 0. It is zeroed below this, before its products become subnormal.
MIN_MOMENTUM = 1e-15
PRETRAINED_RATE_FACTOR = 0.03  # Of the learning rate.


class Orthogonalizer:
    """Calling it replaces each USVᵀ in `matrices` (count, rows, columns) by roughly UVᵀ, computed in `dtype`."""

    def __init__(self, matrices: Tensor, dtype: torch.dtype) -> None:
        self.matrices = matrices
        # Each iteration reads one buffer, with its transpose, and writes the other.
        self._buffers = [(buffer, buffer.mT) for buffer in matrices.new_empty((2, *matrices.shape), dtype=dtype)]

    def __call__(self) -> None:
        (linear, cubic, quintic), (source, target) = COEFFICIENTS, self._buffers
        norms = torch.linalg.vector_norm(self.matrices, dim=(1, 2), keepdim=True)
        torch.div(self.matrices, norms.add_(1e-7), out=source[0])
        for _ in range(ITERATION_COUNT):
            gram = torch.bmm(*source)
            polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            torch.baddbmm(source[0], polynomial, source[0], beta=linear, out=target[0])
            source, target = target, source
        self.matrices.copy_(source[0])


class _KernelBuffer:
    """One flat tensor with an element for each of `kernels`, in which kernels of one shape are adjacent."""

    def __init__(self, kernels: Sequence[Tensor]) -> None:
        groups = defaultdict(list)
        for kernel in kernels:
            groups[kernel.shape].append(kernel)
        self.flat = kernels[0].new_zeros(sum(kernel.numel() for kernel in kernels))
        chunks = self.flat.split([len(group) * shape.numel() for shape, group in groups.items()])
        self.matrices: list[Tensor] = []
        views: dict[Tensor, Tensor] = {}
        for chunk, (shape, group) in zip(chunks, groups.items(), strict=True):
            self.matrices.append(chunk.view(len(group), shape[0], -1))
            # The input channels come last in memory, as they do in the kernels.
            views |= zip(group, chunk.view(len(group), shape[0], *shape[2:], shape[1]).movedim(-1, 2), strict=True)
        self.views = [views[kernel] for kernel in kernels]


class Muon(torch.optim.AdamW):
    """Updates inner kernels by their orthogonalised Nesterov momentum, and all other parameters by AdamW.

    Args:
        params: The parameters to optimise.
        lr: The learning rate.
        momentum: The momentum of the kernels, and AdamW's first beta.
        weight_decay: The decoupled weight decay, which applies only to the inner kernels.
        precision: "float32" or "bfloat16", in which the momentum is orthogonalised.
        pretrained: Those of `params` that AdamW updates at a lower learning rate, so that they keep their features.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        precision: str = "float32",
        pretrained: Sequence[Tensor] = (),
    ) -> None:
        groups: list[dict[str, Any]] = [{"params": [], "weight_decay": weight_decay}, {"params": []}]
        pretrained_ids = set(map(id, pretrained))
        for parameter in params:
            if id(parameter) not in pretrained_ids:
                is_inner = parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_CHANNELS
                groups[0 if is_inner else 1]["params"].append(parameter)
        if pretrained:
            groups.append({"params": list(pretrained), "lr": PRETRAINED_RATE_FACTOR * lr})
        super().__init__(groups, lr, betas=(momentum, 0.999), weight_decay=0, fused=True)
        self.dtype = getattr(torch, precision)
        self._momentum_views: list[Tensor] = []

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if kernels := [kernel for kernel in self.param_groups[0]["params"] if kernel.grad is not None]:
            self._update_kernels(kernels, self.param_groups[0])
        super().step()
        states = [self.state.get(parameter, {}) for group in self.param_groups[1:] for parameter in group["params"]]
        flush_subnormals([state[name] for state in states if state for name in ("exp_avg", "exp_avg_sq")])

    def _update_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        if [id(self.state[kernel].get("momentum")) for kernel in kernels] != list(map(id, self._momentum_views)):
            self._allocate_buffers(kernels)  # At the first step, after loading a state, or for other gradients.
        momentum, update, beta = self._momentum.flat, self._update.flat, group["betas"][0]
        torch._foreach_copy_(self._update.views, [kernel.grad for kernel in kernels])  # type: ignore[misc]
        torch.hardshrink(momentum.lerp_(update, 1 - beta), MIN_MOMENTUM, out=momentum)
        torch.hardshrink(update.lerp_(momentum, beta), MIN_MOMENTUM, out=update)
        for orthogonalize in self._orthogonalizers:
            orthogonalize()
        update *= group["lr"]
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(kernels, self._update.views)
        for kernel in kernels:
            kernel.grad = None  # So that AdamW skips it.

    def _allocate_buffers(self, kernels: list[Tensor]) -> None:
        self._momentum, self._update = _KernelBuffer(kernels), _KernelBuffer(kernels)
        self._orthogonalizers = [Orthogonalizer(matrices, self.dtype) for matrices in self._update.matrices]
        self._momentum_views = self._momentum.views
        for kernel, view in zip(kernels, self._momentum_views, strict=True):
            if self.state[kernel]:
                view.copy_(self.state[kernel]["momentum"])
            self.state[kernel] = {"step": torch.zeros(()), "momentum": view}  # AdamW's loading expects a step.
