"""The U-Net of the ACDC benchmark. MONAI's `BasicUNet` has other widths, norms and dropout."""

import torch
from monai.networks.layers import Conv, Pool
from torch import Tensor, nn

from common.networks.layers import ConvNormActivation, create_conv_norm

NEGATIVE_SLOPE = 0.01
# The dropout probability of each level, as a fraction of the deepest level's.
DROPOUT_FRACTIONS = (0.1, 0.2, 0.4, 0.6, 1.0)


def create_double_conv(dims: int, in_channels: int, out_channels: int, dropout: float = 0.0) -> nn.Sequential:
    first = ConvNormActivation(*create_conv_norm(dims, in_channels, out_channels), NEGATIVE_SLOPE)
    second = ConvNormActivation(*create_conv_norm(dims, out_channels, out_channels), NEGATIVE_SLOPE)
    return nn.Sequential(first, nn.Dropout(dropout), second)


class UpsamplingStage(nn.Module):
    """Halves the channels to `width`, doubles the resolution and concatenates the skip connection."""

    def __init__(self, dims: int, width: int) -> None:
        super().__init__()
        self.narrow = Conv[Conv.CONV, dims](2 * width, width, kernel_size=1)
        self.upsample = nn.Upsample(scale_factor=2, mode="bilinear" if dims == 2 else "trilinear", align_corners=True)
        self.block = create_double_conv(dims, 2 * width, width)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.block(torch.cat([skip, self.upsample(self.narrow(features))], dim=1))


class UNet(nn.Module):
    """U-Net with max pooling, linear upsampling and concatenated skip connections. Each level doubles the width.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The number of feature channels at full resolution.
        levels: The number of resolution levels.
        dropout: The dropout probability of the fifth encoder level. The others use a fraction of it.
    """

    def __init__(
        self,
        spatial_dims: int = 2,
        in_channels: int = 1,
        out_channels: int = 4,
        width: int = 16,
        levels: int = len(DROPOUT_FRACTIONS),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        widths, rates = [width << level for level in range(levels)], [dropout * scale for scale in DROPOUT_FRACTIONS]
        self.encoder = nn.ModuleList([create_double_conv(spatial_dims, in_channels, width, rates[0])])
        for level in range(1, levels):
            stage = create_double_conv(spatial_dims, widths[level - 1], widths[level], rates[level])
            self.encoder.append(nn.Sequential(Pool[Pool.MAX, spatial_dims](2), stage))
        self.decoder = nn.ModuleList(UpsamplingStage(spatial_dims, channels) for channels in reversed(widths[:-1]))
        self.head = Conv[Conv.CONV, spatial_dims](width, out_channels, kernel_size=3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (batch, channels, *size) to logits. Each axis length must be a multiple of 2^(levels − 1)."""
        features = image
        skips: list[Tensor] = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        skips.pop()
        for up in self.decoder:
            features = up(features, skips.pop())
        return self.head(features)
