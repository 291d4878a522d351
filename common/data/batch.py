"""Training batches, which depend only on the seed and the iteration, so that resuming needs no random state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Compose
from torch import Tensor

from common.base.errors import InputError
from common.data.augmentation import Augmentation
from common.data.cache import PreprocessedCase
from common.data.foreground import ForegroundEstimate, choose_point, crop_dilated_mask, sample_foreground_points
from common.data.sampler import RandomStream, Sampler, SamplerOptions, derive_seed
from common.runtime import distributed
from common.runtime.device import to_device
from common.schemas.label_map import IGNORE_INDEX
from common.transforms.preprocessing import Item
from common.transforms.samples import Samples

# The size of the box cropped around a point, in patches. It allows for rotation, scaling and translation.
BOX_IN_PATCHES = 2.5
# Once this many unlabelled cases have a foreground estimate, they replace the cases that have none.
MIN_ESTIMATED_CASES = 20


@dataclass(frozen=True)
class Batch:
    """The samples of one training step, on the training device.

    Args:
        images: (labelled + unlabelled, channels, *patch), with the labelled samples first.
        labels: (labelled, *patch), class indices.
        known: (labelled, *patch), false where a label has the plan's `ignore_value`. None if there is no such value.
        steps_per_epoch: The number of steps in one pass over the unlabelled samples.
        weak: The weak view of the unlabelled samples, if the augmentation writes the key `weak`.
        foreground_prior: (unlabelled, *patch), false where the prediction of the whole scan rules out foreground.
            None if no sample has such an estimate. See `compute_pseudo_labels`.
        sampling_grid: (unlabelled, *patch, axes), the coordinates in `weak` of each voxel of the unlabelled images.
            None if the two views are aligned.
    """

    images: Tensor
    labels: Tensor
    known: Tensor | None = None
    steps_per_epoch: int = 1
    weak: Tensor | None = None
    foreground_prior: Tensor | None = None
    sampling_grid: Tensor | None = None

    @property
    def num_labeled(self) -> int:
        return len(self.labels)

    @property
    def num_unlabeled(self) -> int:
        return len(self.images) - len(self.labels)

    @property
    def labeled_images(self) -> Tensor:
        return self.images[: self.num_labeled]

    @property
    def unlabeled_images(self) -> Tensor:
        return self.images[self.num_labeled :]

    @property
    def teacher_images(self) -> Tensor:
        """The weak view of the unlabelled samples, or the samples themselves if the augmentation makes none."""
        return self.unlabeled_images if self.weak is None else self.weak

    def from_weak(self, values: Tensor) -> Tensor:
        """Resample `values` (unlabelled, channels, *patch) from the weak view onto the unlabelled images."""
        if self.sampling_grid is None:
            return values
        return F.grid_sample(values, self.sampling_grid, padding_mode="border", align_corners=False)


class BatchLoader:
    """Builds the batch of an iteration: it crops the cached cases on the host, and augments them on the device.

    Args:
        settings: The seed, the batch sizes and the device.
        augmentation: Maps a sample to a patch.
        labeled: The cases with labels.
        unlabeled: The cases without labels.
    """

    def __init__(
        self,
        settings: SamplerOptions,
        augmentation: Compose,
        labeled: Sequence[PreprocessedCase],
        unlabeled: Sequence[PreprocessedCase],
    ) -> None:
        self.settings, self.augmentation = settings, Augmentation(augmentation)
        self.estimates: dict[int, ForegroundEstimate] = {}  # By unlabelled case. `ForegroundEstimator` fills it.
        self.labeled = Sampler(settings, labeled, RandomStream.LABELED, settings.labeled_batch_size)
        self.unlabeled = Sampler(settings, unlabeled, RandomStream.UNLABELED, settings.unlabeled_batch_size)
        self._images = {id(case): case.image.numpy() for case in [*labeled, *unlabeled]}
        self._labels = [cast(Tensor, case.label).numpy() for case in labeled]
        self._get_label_points = cache(lambda index: sample_foreground_points(self._labels[index][0]))

    def __call__(self, iteration: int, with_unlabeled: bool = True) -> Batch:
        """Return this rank's batch of `iteration`, counted from 0, with unlabelled samples if `with_unlabeled`."""
        settings, global_index = self.settings, distributed.get_global_index(iteration)
        random = np.random.default_rng(derive_seed(settings.seed, RandomStream.FOREGROUND, global_index))
        items = [
            self._crop_sample(sampler, *sample, random)
            for sampler in [self.labeled, self.unlabeled][: 1 + with_unlabeled]
            for sample in sampler.get_samples(iteration)
        ]
        samples = Samples(items, settings.float64_device)
        self.augmentation(samples, derive_seed(settings.seed, RandomStream.AUGMENTATION, global_index))
        for size in samples.get_sizes("image").tolist():
            if size != (expected := list(settings.plan.patch_size)):
                raise InputError(f"train#augmentation returns patches of {size}, but patch_size is {expected}.")
        return self._collate_samples(samples)

    def _collate_samples(self, samples: Samples) -> Batch:
        device, labeled_count = self.settings.device, self.labeled.batch_size

        def get_values(key: str, first_index: int) -> Tensor | None:
            if key not in samples or first_index == len(samples.items):
                return None
            values, indices, _ = samples.get_stack(key)
            return values[np.searchsorted(indices, first_index) :].to(device, torch.float32)

        masks, indices, _ = samples.get_stack("label")
        masks, prior = masks[:, 0].to(device), None
        if len(indices) > labeled_count:
            prior = masks.new_ones((len(samples.items) - labeled_count, *masks.shape[1:]), dtype=torch.bool)
            prior[to_device(indices[labeled_count:] - labeled_count, device)] = masks[labeled_count:] != 0
        labels = masks[:labeled_count].long()
        known = None if self.settings.plan.ignore_value is None else labels != IGNORE_INDEX
        epoch_steps = len(self.unlabeled.samples) // (self.unlabeled.batch_size * distributed.get_world_size())
        weak, grid = get_values("weak", labeled_count), get_values("sampling_grid", labeled_count)
        images = cast(Tensor, get_values("image", 0))
        return Batch(images, labels if known is None else labels * known, known, epoch_steps, weak, prior, grid)

    def _crop_sample(self, sampler: Sampler, index: int, plane: int | None, random: np.random.Generator) -> Item:
        """Return the augmentation's input: a scan or slice, or with a `foreground_share` a box with a `point` in it.

        The `label` of an unlabelled sample, if it has one, is the dilated mask of its foreground estimate.
        """
        plan, is_labeled = self.settings.plan, sampler is self.labeled
        if not is_labeled and index not in self.estimates and len(self.estimates) >= MIN_ESTIMATED_CASES:
            index = int(random.choice(list(self.estimates)))
            plane = None if plane is None else int(random.integers(sampler.cases[index].image.shape[-1]))
        image = self._images[id(sampler.cases[index])]
        size, estimate = image.shape[1:], None if is_labeled else self.estimates.get(index)
        box = [slice(None)] * plan.spatial_dims
        item: Item = {"is_labeled": is_labeled}
        if self.settings.foreground_share:
            points = self._get_label_points(index) if is_labeled else estimate["points"] if estimate else None
            point = random.integers(size)
            if random.random() < self.settings.foreground_share and points is not None and len(points):
                point = choose_point(points, plane, random)
                plane = None if plane is None else int(point[-1])
            if plan.patching == "crop":
                point, radius = point[: plan.spatial_dims], (BOX_IN_PATCHES * np.array(plan.patch_size) / 2).astype(int)
                starts = np.maximum(point - radius, 0)
                box = list(map(slice, starts.tolist(), (point + radius).tolist(), strict=True))
                item["point"] = point - starts
        region: list[slice | int] = [*box] if plane is None else [*box, plane]
        item["image"] = image[:, *region]
        if is_labeled:
            item["label"] = self._labels[index][:, *region]
        elif estimate and estimate["surroundings"] is not None:
            item["label"] = crop_dilated_mask(estimate["surroundings"], size, region, plan.spatial_dims)[None]
        return item
