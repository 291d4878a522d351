"""The samples of a batch during augmentation, and the base class of the transforms that process them together."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, Randomizable
from monai.utils import convert_to_tensor
from torch import Tensor

from common.runtime.device import to_device
from common.transforms.preprocessing import Item


class Stack(NamedTuple):
    """The arrays of one key, as one tensor on the device.

    Args:
        values: (samples with the key, channels, *size). Each sample starts at index 0 and is padded with zeros.
        indices: The index in the batch of each of those samples.
        sizes: (samples with the key, axes), their sizes without the padding.
    """

    values: Tensor
    indices: np.ndarray
    sizes: np.ndarray


class Samples:
    """Holds each key either as one array per sample or as a `Stack`, and converts between the two on demand.

    Cached cases enter as NumPy views, so that nothing is copied and no operator runs until a transform crops them.

    Args:
        items: One MONAI dictionary per sample.
        device: Where stacks are created.
    """

    def __init__(self, items: Sequence[Mapping[Hashable, Any]], device: torch.device) -> None:
        self.items = [dict(item) for item in items]
        self.device = device
        self._stacks: dict[Hashable, Stack] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self.list_keys()

    def list_keys(self) -> list[Hashable]:
        """Return the keys that any sample has."""
        return list(dict.fromkeys(chain(self._stacks, *self.items)))

    def get_arrays(self, key: Hashable) -> dict[Any, Any]:
        """Return the array under `key` of each sample that has one, by the sample's index."""
        if stack := self._stacks.pop(key, None):
            for values, index, size in zip(*stack, strict=True):
                self.items[index][key] = values[:, *map(slice, size)]
        return {index: item[key] for index, item in enumerate(self.items) if key in item}

    def get_sizes(self, key: Hashable) -> np.ndarray:
        """Return the spatial sizes (samples, axes) of the arrays under `key`."""
        if key in self._stacks:
            return self._stacks[key].sizes
        return np.array([array.shape[1:] for array in self.get_arrays(key).values()])

    def get_stack(self, key: Hashable) -> Stack:
        """Return the arrays under `key`, padded to the largest."""
        if key not in self._stacks:
            sizes = self.get_sizes(key)
            values, indices, _ = self.crop(key, np.zeros((len(self.items), sizes.shape[1]), int), sizes.max(axis=0))
            self.set_stack(key, values, indices, sizes)
        return self._stacks[key]

    def crop(self, key: Hashable, starts: np.ndarray, size: Any, indices: np.ndarray | None = None) -> Stack:
        """Copy a box of `size` from each array under `key`, or from those at `indices`. It is 0 outside the array.

        `starts` (samples, axes) has a row for every sample of the batch.
        """
        arrays = self.get_arrays(key)
        indices = np.array(list(arrays)) if indices is None else indices
        example = arrays[indices[0]]
        shape, buffer = (len(indices), len(example), *map(int, size)), None
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            dtype = getattr(torch, example.dtype.name)
            values = torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")
            buffer = values.numpy()
        else:
            arrays = {index: convert_to_tensor(array) for index, array in arrays.items()}
            values = torch.empty(shape, dtype=arrays[indices[0]].dtype, device=self.device)
        for target, index in zip(values if buffer is None else buffer, indices, strict=True):
            first = np.maximum(starts[index], 0)
            last = np.maximum(np.minimum(starts[index] + size, arrays[index].shape[1:]), first)
            if (last - first < size).any():
                target[...] = 0
            box = map(slice, first - starts[index], last - starts[index], strict=True)
            target[:, *box] = arrays[index][:, *map(slice, first, last, strict=True)]
        return Stack(values.to(self.device, non_blocking=True), indices, np.tile(size, (len(indices), 1)))

    def set_stack(self, key: Hashable, values: Tensor, indices: np.ndarray, sizes: np.ndarray | None = None) -> None:
        """Store `values` under `key` for the samples at `indices`. Without `sizes`, none of them is padded."""
        for item in self.items:
            item.pop(key, None)
        sizes = np.tile(values.shape[2:], (len(indices), 1)) if sizes is None else sizes
        self._stacks[key] = Stack(values, indices, sizes)

    def select_rows(self, values: Tensor, indices: np.ndarray) -> Tensor:
        """Return the rows of `values` at the increasing `indices`, as a view if they are consecutive."""
        if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
            return values[indices[0] : indices[-1] + 1]
        return values[to_device(indices, self.device)]

    def to_items(self) -> list[Item]:
        """Return one dictionary per sample, with tensors on the device that a transform may modify in place."""
        for item in self.items:
            for key, array in item.items():
                if isinstance(array, np.ndarray) and array.ndim > 1:
                    item[key] = to_device(array.copy(), self.device)
        for key in list(self._stacks):
            self.get_arrays(key)
        return self.items


class BatchTransform(Randomizable, MapTransform):
    """A MONAI dictionary transform that samples its parameters on the host and applies them to a whole batch."""

    def __init__(self, keys: KeysCollection) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys=True)  # Unlabelled samples have no label.

    def apply_batch(self, samples: Samples) -> None:
        """Transform `samples` in place, with a number of operator calls that does not depend on their count."""
        raise NotImplementedError

    def randomize(self, data: Any) -> None:
        """`apply_batch` samples the parameters."""

    def get_present_keys(self, samples: Samples) -> list[Hashable]:
        """Return those of `keys` that occur in `samples`, or raise `KeyError` if none does."""
        if not (keys := [key for key in self.keys if key in samples]):
            raise KeyError(f"none of {list(self.keys)} is among them")
        return keys

    def __call__(self, data: Mapping[Hashable, Any]) -> Item:
        """Transform the single sample `data`."""
        item = dict(data) | {key: convert_to_tensor(data[key]) for key in self.key_iterator(data)}
        samples = Samples([item], item[self.first_key(item)].device)
        self.apply_batch(samples)
        return samples.to_items()[0]
