"""Optimised layers, which compute the same functions of the same parameters in less time and memory.

Networks are built from plain layers, which can be scripted and exported. `optimize_layers` then replaces their classes
with faster subclasses. State dicts are unchanged.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from common.networks.cpu.winograd import WinogradConvolution
from common.networks.layers import ConvNormActivation, Head

# Below these sizes the extra passes cost more than they save.
WINOGRAD_MIN_CHANNELS = 16
WINOGRAD_MIN_SAMPLE_ELEMENTS = 200_000
RECOMPUTE_MIN_ELEMENTS = 2_000_000
CPU_DROPOUT_MIN_ELEMENTS = 100_000


class _Float32Fallback:
    """In bfloat16, oneDNN 3.12 gives wrong outputs or gradients where an axis is shorter than the kernel."""

    def forward(self: Any, input: Tensor) -> Tensor:
        is_thin = any(
            length < kernel for length, kernel in zip(input.shape[::-1], self.kernel_size[::-1], strict=False)
        )
        if not (is_thin and input.is_cpu and torch.is_autocast_enabled("cpu")):
            return self._conv_forward(input, self.weight, self.bias)
        with torch.autocast("cpu", enabled=False):
            return self._conv_forward(input.float(), self.weight, self.bias).bfloat16()


class Float32FallbackConv2d(_Float32Fallback, nn.Conv2d):
    """A 2D convolution that computes thin inputs in float32."""


class Float32FallbackConv3d(_Float32Fallback, nn.Conv3d):
    """A 3D convolution that computes thin inputs in float32."""


class WinogradConv3d(Float32FallbackConv3d):
    """Uses Winograd's algorithm where it is the faster: on large float32 volumes on a CPU."""

    @staticmethod
    def supports_layer(conv: nn.Conv3d) -> bool:
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
        is_standard = geometry == ((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1), 1, "zeros") and conv.bias is None
        return is_standard and min(conv.in_channels, conv.out_channels) >= WINOGRAD_MIN_CHANNELS

    def forward(self, input: Tensor) -> Tensor:
        is_cpu_float32 = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if is_cpu_float32 and input.shape[1:].numel() >= WINOGRAD_MIN_SAMPLE_ELEMENTS:
            return WinogradConvolution.apply(input, self.weight)
        return super().forward(input)


class _SubsamplingProjection:
    """A strided 1×1 convolution, as a slice and an unstrided convolution.

    In channels-last memory, oneDNN 3.12 writes past its buffer in the backward pass of a strided
    convolution whose channels do not fill a vector.
    """

    @staticmethod
    def supports_layer(conv: nn.Conv2d | nn.Conv3d) -> bool:
        is_strided_projection = set(conv.kernel_size) == {1} and max(conv.stride) > 1 and set(conv.padding) == {0}
        return is_strided_projection and conv.in_channels % 16 != 0

    def forward(self: Any, input: Tensor) -> Tensor:
        subsampled = input[(slice(None), slice(None), *(slice(None, None, step) for step in self.stride))]
        convolve = F.conv2d if len(self.stride) == 2 else F.conv3d
        return convolve(subsampled, self.weight, self.bias, groups=self.groups)


class SubsamplingConv2d(_SubsamplingProjection, nn.Conv2d):
    """A strided 1×1 convolution in 2D that subsamples its input first."""


class SubsamplingConv3d(_SubsamplingProjection, nn.Conv3d):
    """A strided 1×1 convolution in 3D that subsamples its input first."""


class RecomputedConvNormActivation(ConvNormActivation):
    """Attaches a recompute function to its large tensors, so that `recompute_activations` need not store them.

    Batch normalisation stores its input for the backward pass anyway, and the output follows from it in one cheap pass.
    A small kernel whose output is much larger than its input, as in upsampling, is also cheap to repeat.
    """

    def forward(self, features: Tensor) -> Tensor:
        conv, norm = cast(Any, self.conv), cast(Any, self.norm)
        convolved = conv(features)
        parameters = (
            norm.weight,
            norm.bias,
            norm.running_mean,
            norm.running_var,
            norm.training,
            norm.momentum,
            norm.eps,
        )
        if not norm.training:  # One operator call, where the module makes two.
            return self.activate_(torch.native_batch_norm(convolved, *parameters)[0])
        is_large_on_cpu = convolved.is_cpu and convolved.numel() >= RECOMPUTE_MIN_ELEMENTS
        if not (convolved.requires_grad and is_large_on_cpu):
            return self.activate_(norm(convolved))

        if convolved.numel() >= 4 * features.numel() and max(conv.kernel_size) <= 3:
            get_features = _get_recompute_function(features)
            current_autocast = torch.autocast("cpu", torch.bfloat16, enabled=torch.is_autocast_enabled("cpu"))
            _set_recompute_function(convolved, current_autocast(lambda: conv(get_features())))
        get_convolved = _get_recompute_function(convolved)

        norm.num_batches_tracked += 1
        output, mean, inverse_deviation = torch.native_batch_norm(convolved, *parameters)
        statistics = (mean, inverse_deviation.pow(-2) - norm.eps, norm.weight, norm.bias)
        normalize = partial(F.batch_norm, eps=norm.eps)
        _set_recompute_function(output, lambda: self.activate_(normalize(get_convolved(), *statistics)))
        return self.activate_(output)


def _set_recompute_function(tensor: Tensor, compute: Callable[[], Tensor]) -> None:
    tensor.recompute = cache(torch.no_grad()(compute))  # type: ignore[attr-defined]


def _get_recompute_function(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that returns the values of `tensor`. It retains them only if they cannot be recomputed."""
    if hasattr(tensor, "recompute"):
        return tensor.recompute
    values = tensor if tensor.grad_fn is None else tensor.detach()  # A node that held its own output would leak.
    return lambda: values


class FoldedHead(Head):
    """Drops channels from each sample's weights, which on a CPU is far less work than from its features."""

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cpu:
            return super().forward(features)
        batch, channels, *size = features.shape
        weights = self.conv.weight.flatten(1).T
        if self.training and self.dropout.p:
            weights = weights * self.dropout(weights.new_ones(batch, channels, *[1] * len(size))).flatten(2)
        logits = features.flatten(2).mT @ weights
        return (logits.mT.contiguous() + self.conv.bias[:, None]).unflatten(2, size)


class CpuDropout(nn.Dropout):
    """On a CPU, PyTorch spends a sixth of a U-Net's step sampling masks. NumPy's raw bits cost a fraction of that."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu and input.numel() >= CPU_DROPOUT_MIN_ELEMENTS):
            return super().forward(input)
        bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(input.numel() // 4 + 1).view(np.int16)
        factors = torch.empty_like(input)
        samples = torch.from_numpy(bits).as_strided(factors.shape, factors.stride())
        factors.copy_(samples.ge_(round(self.p * (1 << 16)) - (1 << 15)))
        return input * factors.mul_(1 / (1 - self.p))


# By exact type, so that subclasses keep their behaviour. The first candidate that supports a layer replaces it.
OPTIMIZED_CLASSES: dict[type, tuple[Any, ...]] = {
    ConvNormActivation: (RecomputedConvNormActivation,),
    Head: (FoldedHead,),
    nn.Dropout: (CpuDropout,),
    nn.Conv2d: (SubsamplingConv2d, Float32FallbackConv2d),
    nn.Conv3d: (WinogradConv3d, SubsamplingConv3d, Float32FallbackConv3d),
}


def optimize_layers(network: nn.Module) -> nn.Module:
    """Replace the classes of the layers of `network` with their optimised subclasses, in place."""
    for module in network.modules():
        for candidate in OPTIMIZED_CLASSES.get(type(module), ()):
            if not hasattr(candidate, "supports_layer") or candidate.supports_layer(module):
                module.__class__ = candidate
                break
    return network


def recompute_activations(network: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which autograd stores the recompute functions of `network` instead of its activations."""
    # Under hooks autograd no longer checks for invalid in-place changes, so other networks get no hooks.
    if not any(isinstance(module, RecomputedConvNormActivation) for module in network.modules()):
        return nullcontext()
    return saved_tensors_hooks(_get_recompute_function, lambda recompute: recompute())
