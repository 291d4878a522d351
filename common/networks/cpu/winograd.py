"""A 3×3×3 convolution in half the multiplications, for float32 on a CPU.

PyTorch's direct convolution already runs near the CPU's peak, and is most of a
step, so only less arithmetic helps. Winograd's F(4, 3) (Lavin and Gray, 2016) along the first
spatial axis makes four output planes from six 2D convolutions, where the direct convolution needs twelve:

    planes_out = Aᵀ · conv2d(Bᵀ · planes_in, G · kernel_planes)

In channels-last memory a plane is one contiguous row, so each transform is a matrix product.
Samples are processed one at a time, which keeps the temporaries small.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

TILE = 4
INPUT_TRANSFORM = (  # Bᵀ
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
KERNEL_TRANSFORM = (  # G
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT_TRANSFORM = (  # Aᵀ
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)


def _transform_tiles(volume: Tensor, transform: Tensor) -> Tensor:
    """Apply `transform` to each tile of planes and its halo, if any: (C, D, H, W) to (6, tiles, C, H, W)."""
    channels, depth, height, width = volume.shape
    points, window = transform.shape
    halo = (window - TILE) // 2
    planes = volume.movedim(0, -1).reshape(depth, -1)
    if halo or depth % TILE:
        planes = F.pad(planes, (0, 0, halo, halo + -depth % TILE))
    tiles = planes.unfold(0, window, TILE).mT
    transformed = planes.new_empty(points, len(tiles), planes.shape[1])
    torch.bmm(transform.expand(len(tiles), -1, -1), tiles, out=transformed.transpose(0, 1))
    return transformed.view(points, -1, height, width, channels).movedim(-1, 2)


def _convolve(volumes: Tensor, weight: Tensor) -> Tensor:
    batch, _, depth, height, width = volumes.shape
    input_matrix, output_matrix = volumes.new_tensor(INPUT_TRANSFORM), volumes.new_tensor(OUTPUT_TRANSFORM)
    kernels = torch.einsum("pd,oidhw->pohwi", weight.new_tensor(KERNEL_TRANSFORM), weight).contiguous().movedim(-1, 2)
    result = volumes.new_empty(batch, depth, height, width, len(weight))
    for volume, planes in zip(volumes, result.flatten(2), strict=True):
        pairs = zip(_transform_tiles(volume, input_matrix), kernels, strict=True)
        products = torch.stack([F.conv2d(x, kernel, padding=1).movedim(1, -1).flatten(1) for x, kernel in pairs], 1)
        tile_count, remainder = divmod(depth, TILE)
        tiles = planes[: tile_count * TILE].unflatten(0, (-1, TILE))
        torch.bmm(output_matrix.expand(tile_count, -1, -1), products[:tile_count], out=tiles)
        if remainder:
            planes[-remainder:] = output_matrix[:remainder] @ products[-1]
    return result.movedim(-1, 1)


def _compute_weight_gradient(volumes: Tensor, gradients: Tensor) -> Tensor:
    input_matrix, output_matrix = volumes.new_tensor(INPUT_TRANSFORM), volumes.new_tensor(OUTPUT_TRANSFORM)
    kernels = volumes.new_zeros(len(input_matrix), gradients.shape[1], volumes.shape[1], 3, 3)
    for volume, gradient in zip(volumes, gradients, strict=True):
        transformed = _transform_tiles(volume, input_matrix), _transform_tiles(gradient, output_matrix.T)
        for kernel, x, dy in zip(kernels, *transformed, strict=True):
            kernel += conv2d_weight(x, kernel.shape, dy, padding=1)
    return torch.einsum("pd,poihw->oidhw", kernels.new_tensor(KERNEL_TRANSFORM), kernels)


class WinogradConvolution(torch.autograd.Function):
    """`F.conv3d(volumes, weight, padding=1)` for a 3×3×3 kernel."""

    @staticmethod
    def forward(ctx: Any, volumes: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(volumes, weight)
        return _convolve(volumes, weight)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor]:
        volumes, weight = ctx.saved_tensors
        return _convolve(gradients, weight.transpose(0, 1).flip(2, 3, 4)), _compute_weight_gradient(volumes, gradients)
