"""Feature perturbation between an encoder and its decoder."""

import pytest
import torch

from common.networks.ensemble import ARCHITECTURES
from common.networks.perturbation import append_perturbed_features


@pytest.mark.parametrize(
    ("name", "dims"), [(name, dims) for name in ARCHITECTURES for dims in (2, 3) if (name, dims) != ("resnet18", 3)]
)
def test_copies_have_dropout_on_every_encoder_output_and_originals_have_none(name, dims):
    network, images = ARCHITECTURES[name](dims, 1, 2, width=4, levels=3).eval(), torch.rand(3, 1, *[8] * dims)
    expected = network(images)
    with append_perturbed_features(network, 1, 1e-9):
        torch.testing.assert_close(network(images), torch.cat([expected, expected[1:]]))
    with append_perturbed_features(network, 1, 1):  # The decoder of a copy then receives only zeros.
        logits = network(images)
    torch.testing.assert_close(logits[:3], expected)
    torch.testing.assert_close(logits[3], logits[4], rtol=0, atol=1e-7)
    assert torch.equal(network(images), expected)
