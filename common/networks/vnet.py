"""The papers' V-Net. MONAI's `VNet` is another architecture, with five times the parameters."""

from collections.abc import Sequence
from typing import Self

from monai.networks.layers import Dropout
from torch import Tensor, nn

from common.networks.layers import Head, create_conv_block, create_conv_blocks, create_upsampling_block
from common.schemas.plan import MAX_LEVELS

BLOCKS_PER_LEVEL = (1, 2, 3, 3, 3)


class AdditiveDecoder(nn.Module):
    """V-Net's decoder: transposed convolutions, additive skip connections and a 1×1 convolution to logits."""

    def __init__(
        self, dims: int, out_channels: int, widths: Sequence[int], block_counts: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        levels = range(len(widths) - 2, -1, -1)
        self.ups = nn.ModuleList(create_upsampling_block(dims, widths[level + 1], widths[level]) for level in levels)
        self.stages = nn.ModuleList(
            nn.Sequential(*create_conv_blocks(dims, widths[level], block_counts[level])) for level in levels
        )
        self.head = Head(dims, widths[0], out_channels, dropout)

    @classmethod
    def create_for_vnet(cls, dims: int, out_channels: int, width: int, levels: int, dropout: float) -> Self:
        return cls(dims, out_channels, [width << level for level in range(levels)], BLOCKS_PER_LEVEL, dropout)

    def forward(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        for up, stage in zip(self.ups, self.stages):  # noqa: B905 (TorchScript has no `strict`)
            features = stage(up(features) + skips.pop())
        return self.head(features)


class EncoderDecoder(nn.Module):
    """Encoder `stages` that successively halve the resolution, then `bottleneck` and `decoder`."""

    def __init__(self, stages: list[nn.Module], bottleneck: nn.Module, decoder: AdditiveDecoder) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(stages)
        self.bottleneck = bottleneck
        self.decoder = decoder

    def forward(self, image: Tensor) -> Tensor:
        """Map `image` (batch, channels, *size) to logits. Each axis length must be a multiple of 2^(levels − 1)."""
        return self.compute_logits(image)

    def compute_logits(self, features: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        return self.decoder(self.bottleneck(skips.pop()), skips)


class VNet(EncoderDecoder):
    """V-Net with batch normalisation, additive skip connections and no residuals. Each level doubles the width.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The number of feature channels at full resolution.
        levels: The number of resolution levels.
        dropout: The probability of channel dropout at the bottleneck and before the head.
    """

    def __init__(
        self,
        spatial_dims: int = 3,
        in_channels: int = 1,
        out_channels: int = 2,
        width: int = 16,
        levels: int = MAX_LEVELS,
        dropout: float = 0.5,
    ) -> None:
        stages: list[nn.Module] = [create_conv_block(spatial_dims, in_channels, width)]
        for level in range(1, levels):
            down = create_conv_block(spatial_dims, width << (level - 1), width << level, kernel=2, stride=2)
            blocks = create_conv_blocks(spatial_dims, width << level, BLOCKS_PER_LEVEL[level])
            stages.append(nn.Sequential(down, *blocks))
        decoder = AdditiveDecoder.create_for_vnet(spatial_dims, out_channels, width, levels, dropout)
        super().__init__(stages, Dropout[Dropout.DROPOUT, spatial_dims](dropout), decoder)
