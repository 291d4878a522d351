"""Feature perturbation between the encoder and the decoder of a built-in network."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from common.networks.unet import UNet


@contextmanager
def append_perturbed_features(network: nn.Module, first_index: int, dropout: float) -> Iterator[None]:
    """Make `network` append to its logits those of perturbed copies of some samples. The encoder still runs once.

    Args:
        network: A `UNet`, or a network whose `decoder` is an `AdditiveDecoder`.
        first_index: The samples from this batch index on are copied.
        dropout: The probability of channel dropout on each encoder output of a copy. With 0, nothing is appended.
    """

    def append_copies(features: Tensor) -> Tensor:
        drop_channels = F.dropout2d if features.ndim == 4 else F.dropout3d
        return torch.cat([features, drop_channels(features[first_index:], dropout)])

    with ExitStack() as hooks:
        if dropout:
            # The first decoder module receives only encoder outputs. A later one receives one, as its skip connection.
            first, *others = network.decoder if isinstance(network, UNet) else [cast(nn.Module, network.decoder)]
            hooks.enter_context(first.register_forward_pre_hook(lambda _, inputs: tree_map(append_copies, inputs)))
            for stage in others:
                hooks.enter_context(
                    stage.register_forward_pre_hook(lambda _, inputs: (inputs[0], append_copies(inputs[1])))
                )
        yield
