"""Applying a config's `train#augmentation` to the samples of a batch."""

from typing import Any

import numpy as np
from monai.transforms import Compose, Randomizable, apply_transform

from common.base.errors import InputError, is_out_of_memory, iterate_causes
from common.transforms.samples import BatchTransform, Samples


class Augmentation:
    """Runs semiseg's transforms in `compose` on the whole batch, and any other transform sample by sample."""

    def __init__(self, compose: Compose) -> None:
        self.transforms = Compose([compose]).flatten().transforms
        self._random = np.random.RandomState()  # Reseeding one is far quicker than creating one for each transform.

    def __call__(self, samples: Samples, seed: int) -> None:
        """Augment `samples` in place. The result depends only on them and on `seed`."""
        self._random.seed(seed)
        for transform in self.transforms:
            try:
                self._apply_transform(transform, samples)
            except (RuntimeError, ValueError, LookupError) as error:
                if is_out_of_memory(error):
                    raise
                *_, cause = iterate_causes(error)
                name, keys = type(transform).__name__, samples.list_keys()
                raise InputError(
                    f"train#augmentation failed in {name}, on items with the keys {keys}: {cause}"
                ) from error

    def _apply_transform(self, transform: Any, samples: Samples) -> None:
        # A subclass that overrides `__call__` expects to be called.
        if isinstance(transform, BatchTransform) and type(transform).__call__ is BatchTransform.__call__:
            transform.set_random_state(state=self._random)
            transform.apply_batch(samples)
            return
        if isinstance(transform, Randomizable):
            transform.set_random_state(self._random.randint(1 << 31))
        results: list[Any] = [apply_transform(transform, item, lazy=False) for item in samples.to_items()]
        # MONAI's sampling crops return lists.
        samples.items = [dict(result[0] if isinstance(result, list) else result) for result in results]
