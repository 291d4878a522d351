"""The layers common to all networks, in two or three dimensions."""

from copy import copy
from typing import Literal

import torch
import torch.nn.functional as F
from monai.networks.layers import Conv, Dropout, Norm
from torch import Tensor, nn

Initialization = Literal["default", "kaiming"]


class ConvNormActivation(nn.Module):
    """`conv`, `norm` and a ReLU with the negative slope `leak`."""

    def __init__(self, conv: nn.Module, norm: nn.Module, leak: float = 0.0) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm
        self.leak = leak

    def forward(self, features: Tensor) -> Tensor:
        return self.activate_(self.norm(self.conv(features)))

    def activate_(self, features: Tensor) -> Tensor:
        return F.leaky_relu_(features, self.leak) if self.leak > 0 else features.relu_()


class Head(nn.Module):
    """Channel dropout, then a 1×1 convolution to the logits."""

    def __init__(self, dims: int, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout[Dropout.DROPOUT, dims](dropout)
        self.conv = Conv[Conv.CONV, dims](in_channels, out_channels, kernel_size=1)

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(self.dropout(features))


def create_conv_norm(
    dims: int, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
) -> tuple[nn.Module, nn.Module]:
    """Return a convolution and its batch normalisation. The latter would cancel a bias, so there is none."""
    conv = Conv[Conv.CONV, dims](in_channels, out_channels, kernel, stride, padding=(kernel - 1) // 2, bias=False)
    return conv, Norm[Norm.BATCH, dims](out_channels)


def create_conv_block(dims: int, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return ConvNormActivation(*create_conv_norm(dims, in_channels, out_channels, kernel, stride))


def create_conv_blocks(dims: int, width: int, count: int) -> list[nn.Module]:
    return [create_conv_block(dims, width, width) for _ in range(count)]


def create_upsampling_block(dims: int, in_channels: int, out_channels: int) -> nn.Module:
    conv = Conv[Conv.CONVTRANS, dims](in_channels, out_channels, kernel_size=2, stride=2, bias=False)
    return ConvNormActivation(conv, Norm[Norm.BATCH, dims](out_channels))


def initialize_weights(network: nn.Module, initialization: Initialization) -> None:
    """Reinitialise `network` with PyTorch's defaults, or Kaiming-normal convolutions, as `initialization` says."""
    for module in network.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
        if initialization == "kaiming" and isinstance(module, nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(module.weight)


def use_channels_last(network: nn.Module) -> None:
    """Store the convolution kernels of `network` in the memory format that oneDNN and cuDNN run fastest."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            memory_format = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
            module.to(memory_format=memory_format)  # type: ignore[call-overload]


def copy_modules(network: nn.Module) -> nn.Module:
    """Return new module objects that reference the parameters and buffers of `network`."""
    if isinstance(network, torch.jit.ScriptModule):
        return network
    clone = copy(network)
    clone._modules = {name: None if child is None else copy_modules(child) for name, child in network._modules.items()}
    return clone
