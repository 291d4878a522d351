"""MCF's second subnet: V-Net's decoder on a ResNet-34."""

from torch import Tensor, nn

from common.networks.layers import create_conv_block, create_conv_norm
from common.networks.vnet import AdditiveDecoder, EncoderDecoder
from common.schemas.plan import MAX_LEVELS

BLOCKS_PER_STAGE = (3, 4, 6, 3)


class BasicBlock(nn.Module):
    """Two convolutions and a shortcut. If the number of channels changes, it also halves the resolution."""

    def __init__(self, dims: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.first = create_conv_block(dims, in_channels, out_channels, stride=stride)
        self.second = nn.Sequential(*create_conv_norm(dims, out_channels, out_channels))
        projection = create_conv_norm(dims, in_channels, out_channels, 1, stride) if stride > 1 else ()
        self.shortcut = nn.Sequential(*projection)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features)).add_(self.shortcut(features)).relu_()


class ResVNet(EncoderDecoder):
    """A full-resolution stem with kernel size 7, the stages of ResNet-34 and V-Net's decoder.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The number of image channels.
        out_channels: The number of classes, including the background.
        width: The number of feature channels at full resolution.
        levels: The number of resolution levels.
        dropout: The probability of channel dropout before the head.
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
        stages: list[nn.Module] = [create_conv_block(spatial_dims, in_channels, width, kernel=7)]
        for level, count in enumerate(BLOCKS_PER_STAGE[: levels - 1], start=1):
            widths = [width << (level - 1)] + [width << level] * (count - 1)
            stages.append(nn.Sequential(*(BasicBlock(spatial_dims, channels, width << level) for channels in widths)))
        decoder = AdditiveDecoder.create_for_vnet(spatial_dims, out_channels, width, levels, dropout)
        super().__init__(stages, nn.Identity(), decoder)
