"""The intensity augmentation of the fast recipe."""

from functools import lru_cache

import numpy as np
import torch
from monai.config import KeysCollection
from torch import Tensor

from common.runtime.device import to_device
from common.transforms.samples import BatchTransform, Samples
from common.transforms.warping import interpolate_control_points

BIAS_FIELD_POINT_COUNT = 4


class RandAppearanced(BatchTransform):
    """Simulate another scanner: bias field, gamma, sharpness, contrast, brightness and noise, for each channel apart.

    Args:
        keys: The images.
        strength: Scales every change. 1 suits z-scored scans.
    """

    def __init__(self, keys: KeysCollection, strength: float = 1.0) -> None:
        super().__init__(keys)
        self.strength = float(strength)

    def apply_batch(self, samples: Samples) -> None:
        for key in self.get_present_keys(samples):
            if np.ptp(samples.get_sizes(key), axis=0).any():  # Before the crop, padding would enter the statistics.
                for index, array in samples.get_arrays(key).items():
                    image = to_device(array.copy(), samples.device) if isinstance(array, np.ndarray) else array
                    samples.items[index][key] = self._transform_channels(image)
            else:
                values, indices, _ = samples.get_stack(key)
                samples.set_stack(key, self._transform_channels(values.flatten(0, 1)).view(values.shape), indices)

    def _transform_channels(self, images: Tensor) -> Tensor:
        """Return a transformed copy of `images` (channels of all samples, *size)."""
        (count, *size), device, random = images.shape, images.device, self.R
        axes, shape = tuple(range(1, images.ndim)), (count, *[1] * len(size))
        has_bias, has_gamma, is_inverted, is_blurred, has_noise = (
            random.random((count, 5)) < (0.5, 0.7, 0.3, 0.25, 0.3)
        ).T
        log_gammas, log_contrasts, shifts, noise_levels = self.strength * random.uniform(-1, 1, (4, count))
        is_inverted = is_inverted & has_gamma
        parameters = [np.exp(0.5 * log_gammas * has_gamma), is_inverted, 1 - 2 * is_inverted]
        parameters += [np.exp(0.35 * log_contrasts), 0.3 * shifts]
        gammas, offsets, signs, contrasts, shift = to_device(np.float32(parameters).reshape(-1, *shape), device)
        log_bias = random.standard_normal((count, *[BIAS_FIELD_POINT_COUNT] * len(size)))
        log_bias *= (0.25 * self.strength * random.random(count) * has_bias).reshape(shape)

        mean = images.mean(axes, keepdim=True)
        deviation = _compute_root_mean_square(images - mean)
        values = (images - images.amin(axes, keepdim=True)).mul_(
            interpolate_control_points(np.exp(log_bias), size, device)
        )
        values = values.mul_(signs / (values.amax(axes, keepdim=True) + 1e-6)).add_(offsets).abs_().pow_(gammas)
        self._change_sharpness_(values, np.flatnonzero(is_blurred))
        values = values.sub_(values.mean(axes, keepdim=True))
        values = values.mul_(signs * contrasts * deviation / (_compute_root_mean_square(values) + 1e-6)).add_(
            mean + shift
        )

        generator = torch.Generator(device if images.is_cuda else "cpu").manual_seed(random.randint(1 << 31))
        noise = torch.randn((int(has_noise.sum()), *size), generator=generator, device=generator.device).to(device)
        noise *= to_device(np.float32(0.2 * noise_levels).reshape(shape)[has_noise], device)
        return values.index_add_(0, to_device(np.flatnonzero(has_noise), device), noise)

    def _change_sharpness_(self, images: Tensor, indices: np.ndarray) -> None:
        """Blur the `images` at `indices` as a lower resolution would, or for a third of them sharpen them."""
        scales, selection = self.R.uniform(0.45, 0.9, len(indices)), to_device(indices, images.device)
        weights = np.float32(self.R.choice([1, 1, -1.5], (len(indices), *[1] * (images.ndim - 1))))
        blurred = selected = images[selection]
        for length in images.shape[1:]:
            matrices = np.float32([_get_blur_matrix(length, int(np.ceil(scale * length))) for scale in scales])
            # Each product moves the first axis to the end, so that the order is restored after the last.
            lines = blurred.flatten(2).mT @ to_device(matrices.reshape(-1, length, length), images.device)
            blurred = lines.view(len(indices), *blurred.shape[2:], length)
        images[selection] = selected.lerp_(blurred, to_device(weights, images.device))


def _compute_root_mean_square(images: Tensor) -> Tensor:
    """Return it for each of `images`, keeping their axes. `std` is slower on a CPU."""
    return images.square().mean(tuple(range(1, images.ndim)), keepdim=True).sqrt_()


@lru_cache(maxsize=512)
def _get_blur_matrix(length: int, reduced_length: int) -> np.ndarray:
    """Return (length, length), which resamples a row linearly to `reduced_length` and back."""

    def create_weights(old: int, new: int) -> np.ndarray:
        positions = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        return (1 - np.abs(positions - np.arange(old)[:, None])).clip(0).astype(np.float32)

    return create_weights(length, reduced_length) @ create_weights(reduced_length, length)
