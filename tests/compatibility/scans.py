"""The scans that the fixtures were trained on. Never change the output: run identities hash it.

Voxel values come from integer arithmetic and SHAKE-128, so they are identical on every platform and NumPy version.
"""

import hashlib
import math
from pathlib import Path

import nibabel
import numpy as np

SHAPE = (24, 20, 16)
AFFINE = np.diag([1.0, 1.0, 2.0, 1.0])
# The study whose label values are in the reverse of class order, as datastore_v2.json records.
REORDERED_STUDY_INDEX = 3


def generate_scan(index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an int16 image and its uint8 label: a bright box (class 1) beside a dark box (class 2), with noise."""
    label = np.zeros(SHAPE, np.uint8)
    x, y, z = 3 + index * 3 % 7, 2 + index * 5 % 8, 2 + index * 2 % 5
    label[x : x + 6, y : y + 7 + index % 3, z : z + 7] = 1
    label[x + 6 : x + 11, y : y + 7, z : z + 6 + index % 2] = 2
    noise = np.frombuffer(hashlib.shake_128(b"scan %d" % index).digest(math.prod(SHAPE)), np.uint8).reshape(SHAPE)
    return np.array([300, 600, 0], np.int16)[label] + noise.astype(np.int16) // 4, label


def write_nifti(path: Path, voxels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, AFFINE)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)


def write_dataset(directory: Path) -> Path:
    """Write `case0` to `case8` into `directory`/images, and the labels of the first six into `directory`/labels."""
    for index in range(9):
        image, label = generate_scan(index)
        write_nifti(directory / "images" / f"case{index}.nii.gz", image)
        if index < 6:
            write_nifti(directory / "labels" / f"case{index}.nii.gz", label)
    return directory


def write_studies(directory: Path, labeled_indices: list[int]) -> Path:
    """Write `study0` to `study7` in MONAI Label's layout, with labels for the studies in `labeled_indices`."""
    for index in range(8):
        image, label = generate_scan(index)
        write_nifti(directory / f"study{index}.nii.gz", image)
        if index == REORDERED_STUDY_INDEX:
            label = np.array([0, 2, 1], np.uint8)[label]
        if index in labeled_indices:
            write_nifti(directory / "labels" / "final" / f"study{index}.nii.gz", label)
    return directory
