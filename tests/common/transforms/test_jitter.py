import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from common.transforms.jitter import IntensityJitter


def apply_jitter(image, *parameters):
    """Jitter `image` in a batch with a second sample, which has no jitter and must stay as it is."""
    parameters = torch.tensor([parameters, (0, 1, 0)], dtype=torch.float32).T.reshape(3, 2, *[1] * image.ndim)
    jittered, unchanged = IntensityJitter(*parameters)(torch.stack([image, image]))
    assert torch.equal(unchanged, image)
    return jittered


def test_a_slice_changes_brightness_then_contrast_about_its_mean():
    # × 1.25 and clipped: 0.25, 0.5, 1 with the mean 7/12.
    result = apply_jitter(torch.tensor([[[0.2, 0.4, 0.9]]]), 1.25, 1.5, 0)
    assert result.flatten().tolist() == pytest.approx([1 / 12, 11 / 24, 1])


def test_a_volume_is_adjusted_on_a_scale_from_0_to_1():
    # Scaled: 0, 0.5, 1. × 1.2: 0, 0.6, 1.2. Minus a quarter of their mean, and clipped: 0, 0.45, 1.
    result = apply_jitter(torch.tensor([[[[-1.0, 1.0, 3.0]]]]), 1.2, 0.75, 0)
    assert result.flatten().tolist() == pytest.approx([-1, 0.8, 3])


@pytest.mark.parametrize("sigma", [0.1, 0.7, 2.0])
def test_blur_matches_scipy(sigma):
    image = torch.rand(1, 12, 7, generator=torch.Generator().manual_seed(0))
    expected = gaussian_filter(image[0].numpy(), sigma, mode="nearest")
    np.testing.assert_allclose(apply_jitter(image, 0, 1, sigma)[0], expected, atol=1e-6)


def test_noise_is_clipped_at_two_sigma():
    torch.manual_seed(0)
    noise = apply_jitter(torch.zeros(1, 30, 30, 30), 0, 1, 0.5)
    assert (noise.abs().max().item(), noise.std().item()) == pytest.approx((1, 0.48), abs=0.01)


@pytest.mark.parametrize(("dims", "max_sigma"), [(2, 2), (3, 1)])
def test_jitters_have_the_published_probabilities_and_ranges(dims, max_sigma):
    random = np.random.default_rng(0)
    jitter = IntensityJitter.sample(random, torch.empty(4000, 1, *[2] * dims))
    for name, expected in {
        "brightness": (0.8, 0.5, 1.5),
        "contrast": (1, 0.5, 1.5),
        "sigma": (0.2, 0.1, max_sigma),
    }.items():
        samples = [value for value in getattr(jitter, name).flatten().tolist() if value]
        assert (len(samples) / 4000, min(samples), max(samples)) == pytest.approx(expected, abs=0.02)
