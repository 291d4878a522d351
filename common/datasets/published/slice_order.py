"""Aligning a Pancreas-CT label with its DICOM series by image edges, because the label headers are arbitrary."""

from pathlib import Path

import numpy as np

from common.base.errors import InputError
from common.datasets.edges import AMBIGUITY_RATIO, MIN_EDGE_SCORE, compute_edge_scores
from common.io.image import Image

# A label that a viewer saved again can be flipped in plane, and then neither slice order alone is correct.
IN_PLANE_FLIPS = ((), (0,), (1,), (0, 1))
# Two orientations of a label that overlap by at least this fraction are equivalent.
MIN_EQUIVALENT_OVERLAP = 0.95


def orient_label(scan: Image, label: np.ndarray, path: Path) -> np.ndarray:
    """Return `label`, read from `path`, in the voxel order of `scan`, whose slices run from inferior to superior."""
    if label.shape != scan.array.shape:
        raise InputError(f"{path}: its size is {label.shape}, but that of its DICOM series is {scan.array.shape}")
    if not label.any():
        return label
    orders = [order for word, order in (("_ascending", ()), ("_descending", (2,))) if word in path.name.lower()]
    flips = [(*in_plane, *order) for order in orders or ((), (2,)) for in_plane in IN_PLANE_FLIPS]
    scores = compute_edge_scores(scan.array, label, (scan.spacing_mm or (1,))[0], flips)
    best = np.flip(label, flips[int(np.argmax(scores))])
    is_ambiguous = any(
        np.count_nonzero(np.flip(label, axes) & best) < MIN_EQUIVALENT_OVERLAP * np.count_nonzero(label)
        for score, axes in zip(scores, flips, strict=True)
        if score >= AMBIGUITY_RATIO * max(scores)
    )
    if max(scores) >= MIN_EDGE_SCORE and not is_ambiguous:
        return best
    if orders:
        return np.flip(label, orders[0])
    stem = path.name.split(".")[0]
    raise InputError(
        f"{path}: its slice order cannot be established, because its boundary does not match the scan's edges in "
        f"exactly one orientation. Overlay it on the scan, and fix any in-plane flip. Then name it {stem}_ascending if "
        f"its first slice is the one nearest the feet, or else {stem}_descending."
    )
