"""From (seed, iteration, rank) to case and slice indices, so that a checkpoint needs no random state."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from common.base.validation import NonNegativeInt, PositiveInt, Probability
from common.data.cache import PreprocessedCase
from common.runtime import distributed
from common.runtime.device import DeviceOptions
from common.schemas.plan import PlanOptions


class SamplerOptions(PlanOptions, DeviceOptions):
    """How training batches are sampled.

    Args:
        seed: Seeds the initial weights, the batches and dropout.
        labeled_batch_size: The labelled samples in a batch, per rank.
        unlabeled_batch_size: The unlabelled samples in a batch, per rank.
        foreground_share: The probability that a patch is sampled around a foreground point.
    """

    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    labeled_batch_size: PositiveInt = 2
    unlabeled_batch_size: PositiveInt = 2
    foreground_share: Probability = 0


class RandomStream(IntEnum):
    """The independent random sequences of a run."""

    LABELED = 0
    UNLABELED = 1
    AUGMENTATION = 2
    STEP = 3
    FOREGROUND = 4


def derive_seed(seed: int, stream: RandomStream, index: int) -> int:
    """Return the seed of element `index` of `stream`, in a run with this `seed`."""
    return int(np.random.SeedSequence([seed, stream, index]).generate_state(1)[0])


@lru_cache(maxsize=4)
def _get_permutation(sample_count: int, seed: int, stream: RandomStream, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, stream, epoch)).permutation(sample_count)


@dataclass
class Sampler:
    """Iterates over `cases` in shuffled epochs. For a 2D network, each slice of a volume is one sample."""

    settings: SamplerOptions
    cases: Sequence[PreprocessedCase]
    stream: RandomStream
    batch_size: int

    def __post_init__(self) -> None:
        self.samples: list[tuple[int, int | None]] = []
        for index, case in enumerate(self.cases):
            is_sliced = case.image.ndim - 1 > self.settings.plan.spatial_dims
            self.samples += [(index, plane) for plane in (range(case.image.shape[-1]) if is_sliced else [None])]

    def get_samples(self, iteration: int) -> list[tuple[int, int | None]]:
        """Return this rank's (case index, slice index) pairs for `iteration`, which counts from 0."""
        start, count = distributed.get_global_index(iteration) * self.batch_size, len(self.samples)
        positions = [divmod(start + offset, count) for offset in range(self.batch_size)] if count else []
        seed = self.settings.seed
        return [self.samples[_get_permutation(count, seed, self.stream, epoch)[index]] for epoch, index in positions]
