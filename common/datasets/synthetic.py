"""Synthetic phantoms for the demo, in LA's layout.

The target is a deformed ellipsoid inside a dark wall. Distractors have the same intensity and size but no wall,
and a bias field and noise are added, so no threshold segments the target.
"""

from pathlib import Path

import h5py
import numpy as np
from scipy.ndimage import gaussian_filter

from common.base.hashing import compute_value_digest
from common.base.output_directory import write_atomically
from common.datasets.case import LA_FILENAME
from common.schemas.plan import Plan

# Increment this when a change alters the phantoms.
PHANTOM_VERSION = 1
CASES_PER_LIST = {"train": 24, "val": 4, "test": 6}
SIZE_IN_PATCHES = {"crop": 1.4, "resize": 1.1}
SLICE_COUNT = 4  # Per volume, for a 2D network.
DISTRACTOR_COUNT = 4


def make_phantom(seed: int, size: tuple[int, ...], channels: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate an image (`channels`, *`size`) and a label from `seed`. The foreground `classes` are nested shells."""
    random = np.random.default_rng(seed)
    dims = len(size)
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in size), indexing="ij"), axis=-1)

    def sample_field(scale: float) -> np.ndarray:
        field = gaussian_filter(random.standard_normal(size), [scale * length for length in size], mode="wrap")
        return (field - field.mean()) / field.std()

    def sample_distance_map(centre: np.ndarray) -> np.ndarray:
        """Return a distance map that is below 1 inside a randomly deformed ellipsoid around `centre`."""
        radii = random.uniform(0.38, 0.55, dims)
        return np.linalg.norm((position - centre) / radii, axis=-1) + 0.1 * sample_field(0.08)

    tissue = np.full(size, 0.4)
    for _ in range(DISTRACTOR_COUNT):
        tissue[sample_distance_map(random.choice([-1, 1], dims) * random.uniform(0.5, 0.8, dims)) < 1] = 1.0
    distance = sample_distance_map(random.uniform(-0.2, 0.2, dims))
    tissue[distance < 1.3] = 0.0
    label = np.zeros(size, np.uint8)
    for index in range(1, classes):
        inside = distance < (1 - (index - 1) / (classes - 1)) ** (1 / dims)
        label[inside], tissue[inside] = index, 0.4 + 0.6 * index
    blurred = gaussian_filter(tissue, 0.6)
    image = np.stack([blurred + 0.12 * sample_field(0.2) + 0.2 * random.standard_normal(size) for _ in range(channels)])
    return (random.uniform(50, 200) * (image + 2)).astype(np.float32), label


def _make_volume(seed: int, size: tuple[int, ...], plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    if plan.spatial_dims == 3:
        return make_phantom(seed, size, plan.in_channels, plan.num_classes)
    seeds = range(seed * SLICE_COUNT, (seed + 1) * SLICE_COUNT)
    slices = [make_phantom(slice_seed, size, plan.in_channels, plan.num_classes) for slice_seed in seeds]
    return np.stack([image / image.mean() for image, _ in slices], -1), np.stack([label for _, label in slices], -1)


def write_phantoms(cache_dir: Path, plan: Plan) -> Path:
    """Write a dataset for `plan` below `cache_dir`, unless it exists, and return its directory."""
    size = tuple(round(length * SIZE_IN_PATCHES[plan.patching]) for length in plan.patch_size)
    cache_key = [PHANTOM_VERSION, CASES_PER_LIST, size, plan.in_channels, plan.label_values]
    root = cache_dir / "phantoms" / compute_value_digest(cache_key)[:12]
    first_seed = 0
    for subset, count in CASES_PER_LIST.items():
        seeds = range(first_seed, first_seed + count)
        first_seed += count
        if (root / f"{subset}.list").exists():
            continue
        for seed in seeds:
            image, label = _make_volume(seed, size, plan)
            with write_atomically(root / f"phantom{seed:02d}" / LA_FILENAME) as path, h5py.File(path, "w") as file:
                file["image"] = image[0] if len(image) == 1 else image
                file["label"] = np.array(plan.label_values, np.uint16)[label]
        with write_atomically(root / f"{subset}.list") as path:
            path.write_text("".join(f"phantom{seed:02d}\n" for seed in seeds))
    return root
