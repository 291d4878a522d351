"""The digest that shows whether two runs were scored against the same reference."""

import hashlib
from itertools import permutations, product

import numpy as np

from common.io.arrays import find_bounding_box

DIGEST_LENGTH = 16


def compute_reference_digest(mask: np.ndarray) -> str:
    """Hash the non-empty boolean `mask` and its grid size, equally for every order and direction of its axes.

    HDF5 and PNG files have no geometry, so the voxels alone determine a canonical orientation: the one with the
    smallest voxel counts per slice, and among ties the one with the smallest digest.
    """
    mask = np.atleast_1d(mask.squeeze())
    box, axes = find_bounding_box(mask), range(mask.ndim)
    crop, profiles, steps = mask[box], [], []
    for axis in axes:
        counts = np.zeros(mask.shape[axis], int)
        counts[box[axis]] = crop.sum(tuple(other for other in axes if other != axis))
        profiles.append(min(counts.tolist(), counts[::-1].tolist()))
        steps.append([slice(None, None, step) for step in (1, -1) if counts[::step].tolist() == profiles[axis]])
    canonical_profiles = sorted(profiles)
    orders = [order for order in permutations(axes) if [profiles[axis] for axis in order] == canonical_profiles]
    header = str(canonical_profiles).encode()
    digest = min(
        hashlib.sha256(header + np.packbits(crop[flips].transpose(order)).tobytes()).hexdigest()
        for order, flips in product(orders, product(*steps))
    )
    return f"sha256:{digest[:DIGEST_LENGTH]}"  # The prefix stops a spreadsheet from reading it as a number.
