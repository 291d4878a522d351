"""The generated datasets: lumpy organs in a noisy body."""

from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy.ndimage import zoom


@dataclass(frozen=True)
class Input:
    name: str
    title: str
    size: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]
    classes: int  # With the background.
    scans: int
    labeled: int
    is_ct: bool = False


MRI = Input("mri", "MRI", (320, 320, 20), (0.6, 0.6, 4.0), classes=3, scans=20, labeled=10)
CT = Input("ct", "CT", (512, 512, 600), (0.8, 0.8, 0.8), classes=14, scans=2, labeled=1, is_ct=True)
FEW = Input("200", "200 small", (40, 48, 36), (1, 1, 1), classes=3, scans=200, labeled=40)
MANY = Input("2000", "2,000 small", (40, 48, 36), (1, 1, 1), classes=3, scans=2000, labeled=400)
LA = Input("la", "LA's size", (194, 142, 88), (0.625, 0.625, 0.625), classes=2, scans=8, labeled=4)
ACDC = Input("acdc", "ACDC's size", (216, 256, 10), (1.5, 1.5, 10), classes=4, scans=24, labeled=4)


def generate_label(kind: Input, seed: int, lumpiness: float = 0.05) -> np.ndarray:
    """A label. Each organ has a cell of the volume's middle to itself. Very lumpy ones shed islands."""
    random, label = np.random.default_rng(seed), np.zeros(kind.size, np.uint8, order="F")
    cells = [1, 1, 1]
    while np.prod(cells) < kind.classes - 1:
        cells[np.argmax(np.divide(kind.size, cells))] += 1
    margin = np.array(kind.size) // (8 if kind.classes > 2 else 100)
    lengths = (kind.size - 2 * margin) // cells
    radius = np.sqrt(sum(np.square(axis) for axis in np.ix_(*(np.linspace(-1, 1, length) for length in lengths))))
    for value, cell in zip(range(1, kind.classes), np.ndindex(*cells), strict=False):
        lumps = zoom(random.standard_normal((12, 12, 12)), lengths / 12, order=1)
        box = tuple(map(slice, margin + cell * lengths, margin + cell * lengths + lengths, strict=True))
        label[box] = value * (radius + lumpiness * lumps / lumps.std() < 0.55)
    return label


def generate_image(kind: Input, label: np.ndarray, seed: int) -> np.ndarray:
    x, y = np.ix_(*(np.linspace(-1, 1, length) for length in kind.size[:2]))
    body = np.where(x**2 + 1.2 * y**2 < 0.95, *((0, -1000) if kind.is_ct else (200, 40)))
    image = np.random.default_rng(seed).integers(-20, 21, kind.size[::-1], np.int16).T
    image += body[..., None].astype(np.int16)
    image += label * np.int16(40 if kind.is_ct else 100)
    return image


def write_dataset(kind: Input, root: Path) -> None:
    """`data` has the scans and labels, and `masks` has a close prediction for each label."""
    affine = np.diag([*np.multiply(kind.spacing_mm, (-1, -1, 1)), 1])
    for index in range(kind.scans):
        label = generate_label(kind, index)
        arrays = {"data/images": generate_image(kind, label, index)}
        if index < kind.labeled:
            arrays |= {"data/labels": label, "masks": generate_label(kind, kind.scans + index, 0.02)}
        for directory, array in arrays.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, affine), root / directory / f"case{index}.nii.gz")
