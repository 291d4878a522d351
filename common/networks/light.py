"""The networks of the fast recipe: V-Net's topology, with the computation at the levels where short runs gain most."""

from itertools import pairwise

import torch.nn.functional as F
from monai.networks.layers import Dropout
from torch import Tensor, nn

from common.networks.layers import create_conv_block
from common.networks.vnet import AdditiveDecoder, EncoderDecoder
from common.schemas.plan import MAX_LEVELS

WIDTH_FACTORS = (1, 2, 4, 6, 8)  # Multiples of `width`. With few labels, wider deep levels only cost time.
RESIDUAL_COUNTS = (0, 1, 2, 2, 2)


class Residual(nn.Module):
    def __init__(self, dims: int, width: int) -> None:
        super().__init__()
        self.unit = create_conv_block(dims, width, width)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.unit(features)


class LightNet(EncoderDecoder):
    """A residual encoder, and a decoder with one convolution block per level.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The number of feature channels at full resolution.
        levels: The number of resolution levels.
        dropout: The probability of channel dropout at the bottleneck and before the head.
    """

    first_level = 0

    def __init__(
        self,
        spatial_dims: int = 3,
        in_channels: int = 1,
        out_channels: int = 2,
        width: int = 16,
        levels: int = MAX_LEVELS,
        dropout: float = 0.0,
    ) -> None:
        widths = [width * factor for factor in WIDTH_FACTORS[self.first_level : levels]]
        stem = (4, 2) if self.first_level else (3, 1)
        entries = [create_conv_block(spatial_dims, in_channels, widths[0], *stem)]
        entries += [create_conv_block(spatial_dims, *pair, kernel=2, stride=2) for pair in pairwise(widths)]
        stages: list[nn.Module] = [
            nn.Sequential(entry, *(Residual(spatial_dims, channels) for _ in range(count)))
            for entry, channels, count in zip(entries, widths, RESIDUAL_COUNTS[self.first_level :], strict=False)
        ]
        decoder = AdditiveDecoder(spatial_dims, out_channels, widths, [1] * len(widths), dropout)
        super().__init__(stages, Dropout[Dropout.DROPOUT, spatial_dims](dropout), decoder)


class StridedNet(LightNet):
    """`LightNet` without its first level, which takes half of its time: a strided stem, and upsampled logits.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The number of feature channels of the omitted full-resolution level.
        levels: The number of resolution levels, including the omitted one.
        dropout: The probability of channel dropout at the bottleneck and before the head.
    """

    first_level = 1

    def forward(self, image: Tensor) -> Tensor:
        logits = self.compute_logits(image).float()
        return F.interpolate(logits, scale_factor=2.0, mode="bilinear" if logits.dim() == 4 else "trilinear")
