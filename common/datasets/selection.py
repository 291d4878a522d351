"""Choosing which scans to label, from descriptors of their appearance and, if there is a model, from its errors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import cdist

from common.datasets.case import Case
from common.datasets.loading import check_not_mask, load_case
from common.io.geometry import ResamplingGeometry

SLICE_COUNT, SLICE_LENGTH, THUMBNAIL_LENGTH = 5, 96, 12
QUANTILES = np.linspace(0.02, 0.98, 13)
TEXTURE_SIGMAS = (0.7, 3)  # In pixels of the sampled slices.
# A feature group whose root-mean-square deviation is below this is not scaled up, because its variation is noise.
MIN_DEVIATION = 0.05
# The similarity matrix has a column for at most this many scans, which stand for the whole dataset.
MAX_REPRESENTED_SCANS = 2000
# Scans at this fraction of the typical squared distance count as near duplicates.
DUPLICATE_BANDWIDTH = 0.2

Descriptor = list[list[float]]  # The values of each feature group.


def describe_scan(case: Case) -> Descriptor:
    """Return the layout, the intensity distribution, the texture and the field of view of the scan of `case`.

    They do not depend on its stored axis order or on the scale of its intensities.
    """
    case = case.drop_label()
    loaded = load_case(case)
    check_not_mask(case, loaded)
    size = loaded.image.shape[1:]
    grid = ResamplingGeometry.create_for_plan(size, loaded.affine, loaded.spacing_mm, "RAS", by_slices=True)
    slices = np.stack([_sample_slices(np.atleast_3d(grid.reorient_array(channel))) for channel in loaded.image])
    block_length = SLICE_LENGTH // THUMBNAIL_LENGTH
    layout = slices.reshape(-1, THUMBNAIL_LENGTH, block_length, THUMBNAIL_LENGTH, block_length).mean(axis=(2, 4))
    gradients = [
        ndimage.gaussian_gradient_magnitude(slices, sigma, axes=(2, 3))[..., ::3, ::3] for sigma in TEXTURE_SIGMAS
    ]
    groups = [
        layout / (layout.std() or 1),  # Otherwise the scan with the least contrast would be the nearest to all others.
        np.quantile(slices[..., ::3, ::3], QUANTILES, axis=(1, 2, 3)).T,
        np.log(0.01 + np.array([np.quantile(gradient, QUANTILES) for gradient in gradients])),
        np.log(np.multiply(grid.size, grid.spacing_mm or 1)),
    ]
    return [group.ravel().astype(float).round(3).tolist() for group in groups]


def _sample_slices(volume: np.ndarray) -> np.ndarray:
    """Return up to `SLICE_COUNT` evenly spaced slices of `volume`, resized, clipped and z-scored together."""
    count = SLICE_COUNT if volume.shape[2] > 1 else 1
    indices = ((np.arange(count) + 0.5) * volume.shape[2] / count).astype(int)
    size = (SLICE_LENGTH, SLICE_LENGTH)
    slices = np.stack(
        [np.asarray(Image.fromarray(volume[..., index]).resize(size, Image.Resampling.BILINEAR)) for index in indices]
    )
    slices = slices.astype(float).clip(*np.percentile(slices[:, ::3, ::3], (0.5, 99.5)))
    return (slices - slices.mean()) / (slices.std() or 1)


def embed_descriptors(descriptors: Sequence[Descriptor]) -> np.ndarray:
    """Return a row for each of `descriptors`. Each feature group has a variance of at most 1 in all."""
    blocks = []
    for rows in zip(*descriptors, strict=True):
        block = np.zeros((len(rows), max(map(len, rows))))  # Scans can differ in their channels and dimensions.
        for target, row in zip(block, rows, strict=True):
            target[: len(row)] = row
        block -= np.median(block, axis=0)
        deviation = np.sqrt(np.median(np.mean(block**2, axis=1)))
        blocks.append(block / (max(deviation, MIN_DEVIATION) * np.sqrt(block.shape[1])))
    return np.hstack(blocks)


@dataclass
class _CoverageObjective:
    """Greedy facility location: a scan's priority is the similarity that it adds to the scans that it represents."""

    similarities: np.ndarray
    covered: np.ndarray

    @classmethod
    def create(cls, points: np.ndarray) -> _CoverageObjective:
        represented = points[:: -(-len(points) // MAX_REPRESENTED_SCANS)]
        distances = cdist(points, represented, "sqeuclidean").astype(np.float32)
        return cls(np.exp(-distances / (np.median(distances) or 1)), np.zeros(len(represented), np.float32))

    def add_scan(self, index: int) -> None:
        self.covered = np.maximum(self.covered, self.similarities[index])

    def compute_priorities(self) -> np.ndarray:
        return np.maximum(self.similarities, self.covered).sum(axis=1)


@dataclass
class _ErrorObjective:
    """A scan's priority is its estimated error, reduced if a near duplicate is labelled or selected."""

    points: np.ndarray
    errors: np.ndarray
    novelty: np.ndarray | float = 1.0

    def add_scan(self, index: int) -> None:
        distances = cdist(self.points[index, None], self.points, "sqeuclidean")[0]
        bandwidth = DUPLICATE_BANDWIDTH * np.median(distances) or 1
        self.novelty = np.minimum(self.novelty, 1 - np.exp(-distances / bandwidth))

    def compute_priorities(self) -> np.ndarray:
        return self.errors * self.novelty


def select_cases(
    cases: Sequence[Case],
    descriptors: Mapping[str, Descriptor],
    count: int,
    quality: Mapping[str, float] | None = None,
) -> list[Case]:
    """Return up to `count` unlabelled cases, the most useful first. A larger `count` only extends the list.

    A patient gets a further label only when every patient with an unlabelled scan has as many.

    Args:
        cases: The labelled and the unlabelled cases.
        descriptors: The result of `describe_scan`, by case name.
        count: The number of cases to select.
        quality: The estimated Dice of a model on each unlabelled case. Without it, representative scans are selected.
    """
    candidates = [index for index, case in enumerate(cases) if not case.label]
    if not candidates:
        return []
    points = embed_descriptors([descriptors[case.name] for case in cases])
    if quality is None:
        objective: _CoverageObjective | _ErrorObjective = _CoverageObjective.create(points)
    else:
        objective = _ErrorObjective(points, np.array([0 if case.label else 1 - quality[case.name] for case in cases]))
    patients, label_counts = [case.patient or case.name for case in cases], Counter[str]()

    def add_label(index: int) -> None:
        objective.add_scan(index)
        label_counts[patients[index]] += 1

    for index in (index for index, case in enumerate(cases) if case.label):
        add_label(index)
    selected = []
    for _ in range(min(count, len(candidates))):
        priorities = objective.compute_priorities()
        _, _, best = min((label_counts[patients[index]], -priorities[index], index) for index in candidates)
        candidates.remove(best)
        add_label(best)
        selected.append(cases[best])
    return selected
