"""The Dice of the shipped weights on their test scans, written as NIfTI in other axis orders and spacings.

Run `python -m benchmarks.accuracy.geometry DATA`. The headers assume that both datasets are stored as LPS: ACDC's
original files say so, and LA's anatomy shows it. ACDC has the spacing of its `pixdim`, and LA has 0.625 mm.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fire
import nibabel
import numpy as np
from nibabel import Nifti1Image
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

import semiseg
from common.datasets.index import index_dataset
from common.datasets.loading import load_case
from common.datasets.published.originals import LA_SPACING_MM
from common.datasets.splitting import SplitOptions, split_cases

Variant = Callable[[Nifti1Image], Nifti1Image]

DATASET_DIRECTORIES = {"admt_acdc": "ACDC_original", "mcf_la": "LA"}
# One for each of the six permutations, with different flips.
AXIS_ORDERS = ("RAS", "LSP", "PRI", "AIL", "ILA", "SAR")
# The RAS+ direction from the apex of a typical heart to its base.
LONG_AXIS = np.array([0.65, -0.6, 0.45])


def reorient_image(image: Nifti1Image, axis_codes: str) -> Nifti1Image:
    """Return `image` stored with `axis_codes`, and with the same world coordinates."""
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(tuple(axis_codes))))


def replace_affine(image: Nifti1Image, affine: np.ndarray) -> Nifti1Image:
    """Return the voxels of `image` with `affine`."""
    return Nifti1Image(np.asarray(image.dataobj), affine)


def set_short_axis_affine(image: Nifti1Image) -> Nifti1Image:
    """Return `image` with the oblique affine of a short-axis stack that is viewed from the apex, as ACDC's are."""
    normal = LONG_AXIS / np.linalg.norm(LONG_AXIS)
    row = np.cross(normal, [0, 0, 1])
    row /= np.linalg.norm(row)
    directions = np.column_stack([row, np.cross(normal, row), -normal])
    return replace_affine(image, nibabel.affines.from_matvec(directions * image.header.get_zooms()))


def double_spacing(image: Nifti1Image) -> Nifti1Image:
    """Return every second voxel of `image` along each axis."""
    return image.slicer[::2, ::2, ::2]


def list_variants(name: str) -> dict[str, Variant]:
    """Return the variants of a scan that the bundle `name` is scored on, by title."""
    variants: dict[str, Variant] = {"as stored (identity affine)": partial(replace_affine, affine=np.eye(4))}
    variants |= {codes: partial(reorient_image, axis_codes=codes) for codes in AXIS_ORDERS}
    return variants | ({"1.25 mm": double_spacing} if name == "mcf_la" else {"oblique": set_short_axis_affine})


def load_test_pairs(root: Path) -> list[tuple[Nifti1Image, Nifti1Image]]:
    """Return the image and the label of each test case in `root`, with an LPS affine."""
    pairs = []
    for loaded in map(load_case, split_cases(index_dataset(root), SplitOptions()).test):
        affine = np.diag([*np.multiply(loaded.spacing_mm or LA_SPACING_MM, (-1, -1, 1)), 1])
        assert loaded.label is not None
        pairs.append((Nifti1Image(loaded.image[0], affine), Nifti1Image(loaded.label.astype(np.uint8), affine)))
    return pairs


def measure_dice(bundle: Path, pairs: list[tuple[Nifti1Image, Nifti1Image]], variant: Variant) -> float:
    """Predict the `variant` of each image in `pairs` with `bundle`, and return the mean Dice in percent."""
    with tempfile.TemporaryDirectory() as directory:
        for index, (image, _) in enumerate(pairs):
            nibabel.save(variant(image), Path(directory, f"scan{index}.nii"))
        masks = semiseg.predict(bundle, dataset_dir=directory)
    scores = []
    for index, (_, label) in enumerate(pairs):
        mask = np.asarray(Nifti1Image.from_filename(masks / f"scan{index}.nii.gz").dataobj)
        reference = np.asarray(variant(label).dataobj)
        for value in range(1, reference.max() + 1):
            predicted, expected = mask == value, reference == value
            scores.append(2 * np.count_nonzero(predicted & expected) / (predicted.sum() + expected.sum()))
    return 100 * float(np.mean(scores))


def print_scores(data: str, *names: str) -> None:
    """Print the mean Dice of each variant.

    Args:
        data: The directory that holds LA and ACDC_original.
        *names: The bundles to score. The default is both.
    """
    for name in names or DATASET_DIRECTORIES:
        pairs = load_test_pairs(Path(data, DATASET_DIRECTORIES[name]).expanduser())
        with tempfile.TemporaryDirectory() as directory:
            bundle = semiseg.copy_bundle(name, directory)
            for title, variant in list_variants(name).items():
                print(f"{name}, {title}: Dice {measure_dice(bundle, pairs, variant):.2f}", flush=True)


if __name__ == "__main__":
    fire.Fire(print_scores)
