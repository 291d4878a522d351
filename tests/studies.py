"""Studies directories with two easily separable classes, and labels in the form that Slicer submits."""

import json

import nibabel
import numpy as np
import SimpleITK as sitk
import torch

from tests.support import load_stored, write_nifti

CLASSES = ["Bright", "dark spot"]
# The dark spot is listed first and a skipped segment lies between, so neither the values nor `idx` are the classes.
REORDERED_SEGMENTS = [{"name": "dark spot", "idx": 1}, {"name": "Bright", "idx": 3}]
SWAPPED_CLASSES = np.uint8([0, 2, 1])
THIN_SPACING, THICK_SPACING = (1.0, 1.0, 2.0), (1.0, 1.0, 5.0)
SHORT_ROUND = {"max_iterations": 2, "device": "cpu", "precision": "float32"}
# The content of a file that no upload may reach, and the starts of headers that could name it.
MARKER = b"markmark"
NRRD_HEADER = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n"
METAIMAGE_HEADER = "ObjectType = Image\nNDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\n"


def make_study(seed, size=(24, 20, 12)):
    """A scan with a bright box, class 1, and a dark one, class 2."""
    generator, label = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for value, start in ((1, 2), (2, size[0] // 2 + 1)):
        x, y, z = start + generator.integers(3), generator.integers(2, 8), generator.integers(1, 4)
        label[x : x + 7, y : y + 9, z : z + 7] = value
    return (100 * np.float32([2, 4, 0])[label] + generator.normal(0, 10, size)).astype(np.float32), label


def write_studies(root, total, labeled=0, spacing=THIN_SPACING, values=(0, 1, 2)):
    for index in range(total):
        write_nifti(root / f"s{index}.nii.gz", make_study(index)[0], np.diag([*spacing, 1]))
    for index in range(labeled):
        write_label(root / "labels" / "final" / f"s{index}.nii.gz", index, spacing, values)
    return root


def write_label(path, index, spacing=THIN_SPACING, values=(0, 1, 2)):
    return write_nifti(path, np.uint8(values)[make_study(index)[1]], np.diag([*spacing, 1]))


def record_segments(root, segments_by_study):
    """Write the record that MONAI Label keeps of labels submitted with `segments_by_study`."""
    objects = {
        name: {"image": {"ext": ".nii.gz"}, "labels": {"final": {"ext": ".nii.gz", "info": {"label_info": segments}}}}
        for name, segments in segments_by_study.items()
    }
    (root / "datastore_v2.json").write_text(json.dumps({"name": "", "description": "", "objects": objects}))


def write_reoriented_study(path, seed, spacing=THIN_SPACING):
    """A study with other axes, directions and voxel sizes than the rest. Returns its true classes."""
    affine = np.diag([spacing[0], spacing[1] / 2, spacing[2], 1])
    affine[:3, 3] = 10, -20, 30
    image, label = (
        nibabel.Nifti1Image(array.repeat(2, axis=1), affine).as_reoriented(np.array([[1, -1], [2, 1], [0, -1]]))
        for array in make_study(seed)
    )
    nibabel.save(image, path)
    return np.asarray(label.dataobj)


def read_aligned_mask(mask, scan):
    """Assert that ITK, Slicer's reader, gives `mask` the geometry of `scan`, and return the mask's voxels."""
    mask, scan = sitk.ReadImage(mask), sitk.ReadImage(scan)
    for geometry in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(mask, geometry)(), getattr(scan, geometry)(), atol=1e-4)
    return sitk.GetArrayFromImage(mask).T


def compute_minimum_dice(mask, truth):
    return min(2 * ((mask == k) & (truth == k)).sum() / ((mask == k).sum() + (truth == k).sum()) for k in (1, 2))


def change_weights(bundle, **entries):
    torch.save(load_stored(bundle / "models/model.pt") | entries, bundle / "models/model.pt")
