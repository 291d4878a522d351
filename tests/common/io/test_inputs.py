"""Each supported file variant gives the reference case's tensors, and each invalid one an error with its cause."""

import json
from functools import cache

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import torch
from scipy.ndimage import gaussian_filter

from common.datasets.case import Case
from common.datasets.loading import load_case
from common.transforms.preprocessing import apply_transform, check_planned_geometry
from common.transforms.resampling import resample_to_network
from semiseg import InputError
from tests.support import TINY_SETTINGS, build_component, write_nifti
from tests.synthetic_datasets import make_abdomen, write_dicom, write_h5, write_itk, write_segmentation

IMAGE, LABEL = make_abdomen(0, (14, 12, 10))
LABEL[:2, :2, :2] = 2
IMAGE[-1, -1] = IMAGE.min()
SPACING = (0.7, 0.7, 5.0)
AFFINE = np.diag([-0.7, -0.7, 5, 1])  # As DICOM stores it.
PLAN = {"patch_size": [8, 8, 8], "orientation": "RAS", "spacing": [1, 1, 4], "label_values": [0, 1, 2]}


@cache
def build_preprocessing(settings="{}"):
    return build_component("train#preprocessing", dataset_dir="unread", **TINY_SETTINGS | PLAN | json.loads(settings))


def load_tensors(image, label=None, **settings):
    case, transform = Case.from_item({"image": image, "label": label}), build_preprocessing(json.dumps(settings))
    item = check_planned_geometry(apply_transform(transform, case.to_item() | {"identify": True}), case.image)
    label = label and resample_to_network(item["label"].as_tensor(), item["grid"], nearest=True)
    return item["image"].as_tensor(), label


@pytest.fixture
def reference(tmp_path):
    return write_nifti(tmp_path / "image.nii", IMAGE, AFFINE), write_nifti(tmp_path / "label.nii", LABEL, AFFINE)


def save_image(image, path):
    nibabel.save(image, path)
    return path


def reorient_image(array, codes="SLA"):
    image = nibabel.Nifti1Image(array, AFFINE)
    ornt = nibabel.orientations
    return image.as_reoriented(ornt.ornt_transform(ornt.io_orientation(AFFINE), ornt.axcodes2ornt(codes)))


def create_scaled_image(array):
    image = nibabel.Nifti1Image((array + 1000) * 2, AFFINE)
    image.header.set_slope_inter(0.5, -1000)
    return image


def create_image_in_metres(array):
    image = nibabel.Nifti1Image(array, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    return image


def create_unit_sform_image(array):
    """Create an image whose sform contradicts its pixdim, as in ACDC."""
    image = nibabel.Nifti1Image(array, np.diag([-1, -1, 1, 1]))
    image.header.set_zooms(SPACING)
    return image


def shift_affine(origin):
    return nibabel.affines.from_matvec(AFFINE[:3, :3], origin)


IMAGES = {
    "NIfTI-2": lambda directory: save_image(nibabel.Nifti2Image(IMAGE, AFFINE), directory / "x.nii.gz"),
    "NRRD": lambda directory: write_itk(directory / "x.nrrd", IMAGE, SPACING),
    "detached NRRD": lambda directory: write_itk(directory / "x.nhdr", IMAGE, SPACING),
    "MetaImage": lambda directory: write_itk(directory / "x.mha", IMAGE, SPACING),
    "DICOM": lambda directory: write_dicom(directory / "x", IMAGE, SPACING),
    "DICOM without extensions": lambda directory: write_dicom(directory / "x", IMAGE, SPACING, suffix=""),
    "another orientation": lambda directory: save_image(reorient_image(IMAGE), directory / "x.nii"),
    "big-endian": lambda directory: save_image(
        nibabel.Nifti1Image(IMAGE, AFFINE, nibabel.Nifti1Header(endianness=">")), directory / "x.nii"
    ),
    "scl_slope": lambda directory: save_image(create_scaled_image(IMAGE), directory / "x.nii"),
    "(X, Y, Z, 1)": lambda directory: write_nifti(directory / "x.nii", IMAGE[..., None], AFFINE),
    "metres": lambda directory: save_image(create_image_in_metres(IMAGE), directory / "x.nii"),
    "an sform at 1 mm": lambda directory: save_image(create_unit_sform_image(IMAGE), directory / "x.nii"),
    "NaN": lambda directory: write_nifti(
        directory / "x.nii", np.where(np.indices(IMAGE.shape).sum(0) == 33, np.nan, IMAGE), AFFINE
    ),
}
NAMES = {"class_names": ["gland", "corner"]}
LABELS = {
    "floats": (lambda directory: write_nifti(directory / "y.nii", LABEL.astype(np.float32), AFFINE), {}),
    "0, 2 and 5": (
        lambda directory: write_nifti(directory / "y.nii", np.uint8([0, 2, 5])[LABEL], AFFINE),
        {"label_values": [0, 2, 5]},
    ),
    "255": (
        lambda directory: write_nifti(directory / "y.nii", np.uint8([0, 128, 255])[LABEL], AFFINE),
        {"label_values": [0, 128, 255]},
    ),
    "another format": (lambda directory: write_itk(directory / "y.mha", LABEL, SPACING), {}),
    "another axis order": (lambda directory: save_image(reorient_image(LABEL), directory / "y.nii"), {}),
    "a rounded origin": (lambda directory: write_nifti(directory / "y.nii", LABEL, shift_affine([1e-5] * 3)), {}),
    "cropped": (lambda directory: save_image(reorient_image(LABEL, "RAS").slicer[3:, 2:, :7], directory / "y.nii"), {}),
    "segments in another order": (
        lambda directory: write_segmentation(
            directory / "y.seg.nrrd", {"Corner": LABEL == 2, "gland": LABEL == 1}, SPACING
        ),
        NAMES,
    ),
    "segments in layers": (
        lambda directory: write_segmentation(
            directory / "y.seg.nrrd", {"corner": LABEL == 2, "gland": LABEL == 1}, SPACING, True
        ),
        NAMES,
    ),
    "a file for each structure": (
        lambda directory: {
            name: write_nifti(directory / f"{name}.nii", np.uint8(value == LABEL) * 255, AFFINE)
            for name, value in (("corner", 2), ("gland", 1))
        },
        NAMES,
    ),
}


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_in_any_form_gives_the_reference_tensors(tmp_path, reference, kind):
    torch.testing.assert_close(
        load_tensors(IMAGES[kind](tmp_path), reference[1]), load_tensors(*reference), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("kind", LABELS)
def test_a_label_in_any_form_gives_the_reference_classes(tmp_path, reference, kind):
    write, settings = LABELS[kind]
    expected = load_tensors(*reference)[1]
    assert expected.unique().tolist() == [0, 1, 2]
    assert torch.equal(load_tensors(reference[0], write(tmp_path), **settings)[1], expected)


def test_hdf5_and_png_hold_the_same_voxels(tmp_path):
    write_h5(tmp_path / "x.h5", IMAGE, LABEL)
    loaded = load_case(Case("x", tmp_path / "x.h5", tmp_path / "x.h5"))
    assert np.array_equal(loaded.image[0], IMAGE)
    assert np.array_equal(loaded.label, LABEL)
    grey, label = (IMAGE[..., 3] // 3 + 100).astype(np.uint8), LABEL[..., 3]
    palette_image = PIL.Image.fromarray(label.T).convert("P")
    palette_image.putpalette([0, 0, 0, 255, 0, 0])
    palette_image.save(tmp_path / "y.png")
    for mode in ("L", "RGB", "RGBA", "LA"):
        PIL.Image.fromarray(grey.T).convert(mode).save(tmp_path / "x.png")
        loaded = load_case(Case("x", tmp_path / "x.png", tmp_path / "y.png"))
        assert np.array_equal(loaded.image, grey[None])
        assert np.array_equal(loaded.label, label)


def test_channels_in_one_file_or_in_one_each(tmp_path, reference):
    second = IMAGE[::-1].copy()
    one_file = write_nifti(tmp_path / "both.nii", np.stack([IMAGE, second], -1), AFFINE)
    separate_files = [reference[0], save_image(reorient_image(second), tmp_path / "second.nii")]
    torch.testing.assert_close(load_tensors(one_file, in_channels=2)[0], load_tensors(separate_files, in_channels=2)[0])
    torch.testing.assert_close(load_tensors(separate_files, in_channels=2)[0][:1], load_tensors(reference[0])[0])


def delete_file(directory, name):
    (directory / name).unlink()
    return directory


def write_two_series(directory):
    write_dicom(directory, IMAGE, SPACING)
    return write_dicom(directory, IMAGE, SPACING, suffix="b.dcm")


def write_dicom_object(directory, kind):
    directory.mkdir()
    (directory / "x.dcm").write_bytes(bytes(128) + b"DICM\x02\x00\x02\x00UI\x1e\x001.2.840.10008.5.1.4.1.1." + kind)
    return directory / "x.dcm"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-999])
    return path


def blur_mask(mask):
    return np.rint(gaussian_filter(255.0 * mask, (0.3, 0.3, 0))).astype(np.uint8)


def write_oversized_header(path):
    path.write_text("NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2000 2000 2000\nencoding: raw\n\n")
    return path


def create_time_series(array):
    image = nibabel.Nifti1Image(array, AFFINE)
    image.header.set_xyzt_units("mm", "sec")
    image.header.set_zooms((*SPACING, 2.0))
    return image


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda directory: truncate_file(write_nifti(directory / "x.nii", IMAGE)), "truncated or corrupt"),
        (lambda directory: truncate_file(write_itk(directory / "x.nrrd", IMAGE, SPACING)), "truncated or corrupt"),
        (
            lambda directory: delete_file(write_dicom(directory / "x", IMAGE, SPACING), "1-4.dcm"),
            "from 5 to 10 mm apart, so some are missing",
        ),
        (lambda directory: write_two_series(directory / "x"), "2 DICOM series"),
        (lambda directory: write_nifti(directory / "x.nii", 0 * IMAGE), "every voxel has the value 0"),
        (lambda directory: write_nifti(directory / "x.nii", np.stack([IMAGE] * 30, -1)), "time series of 30"),
        (
            lambda directory: save_image(create_time_series(np.stack([IMAGE] * 2, -1)), directory / "x.nii"),
            "time series of 2",
        ),
        (lambda directory: write_nifti(directory / "x.nii", np.stack([IMAGE] * 2, -1)), "1 channel.*has 2"),
        (lambda directory: write_nifti(directory / "x.nii", LABEL), "looks like a mask"),
        (lambda directory: write_oversized_header(directory / "x.nrrd"), "over the limit"),
    ],
)
def test_an_unusable_image_raises_with_its_cause(tmp_path, write, cause):
    with pytest.raises(InputError, match=cause):
        load_tensors(write(tmp_path))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda directory: write_nifti(directory / "y.nii", LABEL, shift_affine([0.5, 0, 0])), "0.7 voxels apart"),
        (lambda directory: write_nifti(directory / "y.nii", LABEL, np.diag([-1, -1, 5, 1])), "voxels apart"),
        (lambda directory: write_nifti(directory / "y.nii", LABEL / 2, AFFINE), "whole numbers"),
        (
            lambda directory: write_nifti(
                directory / "y.nii", np.arange(LABEL.size, dtype=np.int16).reshape(LABEL.shape), AFFINE
            ),
            "intensity image",
        ),
        (lambda directory: write_nifti(directory / "y.nii", IMAGE.astype(np.uint8), AFFINE), "intensity image"),
        (lambda directory: write_nifti(directory / "y.nii", LABEL * 3, AFFINE), r"values \[3, 6\]"),
        (
            lambda directory: write_segmentation(directory / "y.seg.nrrd", {"liver": LABEL == 1}, SPACING),
            r"\['liver'\], but class_names",
        ),
        (
            lambda directory: write_segmentation(
                directory / "y.seg.nrrd", {"gland": LABEL > 0, "corner": LABEL == 2}, SPACING, True
            ),
            "'gland' and 'corner' overlap",
        ),
        (lambda directory: {"gland": write_nifti(directory / "y.nii", LABEL, AFFINE)}, "should outline one structure"),
        (
            lambda directory: write_nifti(directory / "y.nii", blur_mask(LABEL == 1), AFFINE),
            "shades of grey|intensity image",
        ),
        (lambda directory: write_dicom_object(directory / "y", b"481.3"), "an RTSTRUCT that cannot be read"),
        (lambda directory: write_dicom_object(directory / "y", b"66.4"), "a DICOM-SEG that cannot be read"),
    ],
)
def test_an_unusable_label_raises_with_its_cause(tmp_path, reference, write, cause):
    with pytest.raises(InputError, match=cause):
        load_tensors(reference[0], write(tmp_path), **NAMES)


def test_a_dicom_series_whose_slices_oppose_their_normal_keeps_its_position(tmp_path, reference):
    mirrored = write_dicom(tmp_path / "x", IMAGE[:, ::-1], SPACING, ImageOrientationPatient=[1, 0, 0, 0, -1, 0])
    assert sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(mirrored))
    torch.testing.assert_close(load_tensors(mirrored)[0], load_tensors(reference[0])[0])
