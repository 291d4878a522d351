"""A 2D network whose encoder is ResNet-18's, so that it can start from weights trained on ImageNet."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from common.networks.layers import create_conv_block
from common.networks.light import WIDTH_FACTORS
from common.networks.resvnet import BasicBlock
from common.networks.vnet import AdditiveDecoder
from common.schemas.plan import MAX_LEVELS

# The output channels of the stem and the first three stages. The fourth has three quarters of the parameters.
ENCODER_WIDTHS = (64, 64, 128, 256)


class ResNet18Net(nn.Module):
    """ResNet-18 up to a stride of 16, a narrow additive decoder, and logits that are upsampled from a stride of 2.

    Args:
        spatial_dims: 2, for which there are pretrained weights.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The decoder has the widths of a `LightNet` with this `width`. It does not affect the encoder.
        levels: The number of resolution levels, including the full resolution.
        dropout: The probability of channel dropout before the head.
    """

    def __init__(
        self,
        spatial_dims: int = 2,
        in_channels: int = 3,
        out_channels: int = 2,
        width: int = 16,
        levels: int = MAX_LEVELS,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        channels = ENCODER_WIDTHS[: levels - 1]
        self.encoder = nn.ModuleList([create_conv_block(spatial_dims, in_channels, channels[0], kernel=7, stride=2)])
        for previous, current in pairwise(channels):
            pooling = nn.MaxPool2d(3, stride=2, padding=1) if previous == current else nn.Identity()
            blocks = (BasicBlock(spatial_dims, previous, current), BasicBlock(spatial_dims, current, current))
            self.encoder.append(nn.Sequential(pooling, *blocks))
        widths = [width * factor for factor in WIDTH_FACTORS[: levels - 1]]
        self.projections = nn.ModuleList(
            create_conv_block(spatial_dims, *pair, kernel=1) for pair in zip(channels, widths, strict=True)
        )
        self.decoder = AdditiveDecoder(spatial_dims, out_channels, widths, [1] * len(widths), dropout)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (batch, channels, *size) to logits. Each axis length must be a multiple of 2^(levels − 1)."""
        features = image
        skips: list[Tensor] = []
        for stage, projection in zip(self.encoder, self.projections):  # noqa: B905 (TorchScript has no `strict`)
            features = stage(features)
            skips.append(projection(features))
        return F.interpolate(self.decoder(skips.pop(), skips).float(), scale_factor=2.0, mode="bilinear")
