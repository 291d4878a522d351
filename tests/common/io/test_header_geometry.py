"""Labels stay on their voxels, and masks overlay their scan, whatever the header's geometry."""

import gzip
import math

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from common.base.errors import InputError
from common.datasets.case import Case
from common.datasets.loading import load_case
from common.io.alignment import align_to_image
from common.io.labels import read_mask
from common.io.writers import write_nifti
from tests.synthetic_datasets import write_dicom, write_itk, write_nrrd

VOXELS = np.random.default_rng(0).integers(0, 250, (12, 10, 8)).astype(np.int16)
LABEL = np.zeros(VOXELS.shape, np.uint8)
LABEL[:4, 2:5, 1:4] = 1
MIRRORED = nibabel.affines.from_matvec(np.diag([-1.0, 1, 1]), [11, 0, 0])
SHIFTED = nibabel.affines.from_matvec(np.eye(3), [40, -7, 3])


def save_nifti(path, array, affine):
    nibabel.save(nibabel.Nifti1Image(array, affine), path)
    return path


def save_label_through_itk(path, scan):
    label = sitk.GetImageFromArray(LABEL.T)
    label.CopyInformation(sitk.ReadImage(scan))
    sitk.WriteImage(label, path)
    return path


def write_mask(scan, mask):
    path = scan.with_name("mask.nii.gz")
    write_nifti(path, mask, scan, load_case(Case("a", scan)).affine)
    return path


def assert_same_itk_geometry(first, second):
    first, second = sitk.ReadImage(first), sitk.ReadImage(second)
    for getter in ("GetSize", "GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(first, getter)(), getattr(second, getter)(), atol=1e-5)


def save_conflicting_scan(path, sform):
    scan = nibabel.Nifti1Image(VOXELS, None)
    scan.set_qform(np.eye(4), "scanner")
    scan.set_sform(sform, "aligned")
    nibabel.save(scan, path)
    return path


@pytest.mark.parametrize("sform", [MIRRORED, SHIFTED], ids=["mirrored", "shifted"])
@pytest.mark.parametrize("writer", ["ITK.nii", "ITK.nrrd", "sform", "both forms", "reoriented"])
def test_a_label_keeps_its_voxels_if_qform_and_sform_differ(tmp_path, sform, writer):
    scan, path = save_conflicting_scan(tmp_path / "scan.nii", sform), tmp_path / "label.nii"
    label = nibabel.Nifti1Image(LABEL, sform)
    if writer == "both forms":
        label.set_qform(sform, "scanner")
    nibabel.save(label.as_reoriented([[0, -1], [1, 1], [2, 1]]) if writer == "reoriented" else label, path)
    loaded = load_case(Case("a", scan, save_label_through_itk(tmp_path / writer, scan) if "ITK" in writer else path))
    assert np.array_equal(loaded.label, LABEL)
    assert "qform and sform differ" in loaded.warnings[0]


@pytest.mark.parametrize("sform", [MIRRORED, SHIFTED], ids=["mirrored", "shifted"])
def test_a_mask_overlays_a_scan_whose_forms_differ_in_both_libraries(tmp_path, sform):
    scan = save_conflicting_scan(tmp_path / "scan.nii", sform)
    mask, reference = write_mask(scan, LABEL), save_label_through_itk(tmp_path / "label.nii", scan)
    assert_same_itk_geometry(mask, scan)
    assert np.array_equal(nibabel.load(mask).affine, sform)
    assert np.array_equal(align_to_image(read_mask(mask), read_mask(reference)), LABEL)


@pytest.mark.parametrize("degrees", [20, -30])
@pytest.mark.parametrize("name", ["scan.nii", "scan.nrrd"])
def test_a_sheared_scan_has_its_true_volume_and_a_mask_that_itk_opens(tmp_path, degrees, name):
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    affine, scan = np.array([[-1, 0, 0, 0], [0, -cosine, 0, 0], [0, sine, 3, 0], [0, 0, 0, 1]]), tmp_path / name
    image = sitk.GetImageFromArray(LABEL.T)
    image.SetSpacing([1, 1, 3])
    image.SetDirection([1, 0, 0, 0, cosine, 0, 0, sine, 1])
    sitk.WriteImage(image, tmp_path / "orthogonalised.nii")
    if name == "scan.nii":
        save_nifti(scan, VOXELS, affine)
    else:
        write_nrrd(scan, VOXELS, f"space: LPS\nspace directions: (1,0,0) (0,{cosine},{sine}) (0,0,3)\n")
    mask = write_mask(scan, LABEL)
    for label in (mask, tmp_path / "orthogonalised.nii"):
        loaded = load_case(Case("a", scan, label))
        assert np.array_equal(loaded.label, LABEL)
        assert loaded.spacing_mm == pytest.approx((1, 1, 3 * cosine))
        assert loaded.warnings == ()
    np.testing.assert_allclose(nibabel.load(mask).affine, affine, atol=1e-6)
    opened = sitk.ReadImage(mask)
    assert opened.GetSize() == VOXELS.shape
    assert opened.TransformIndexToPhysicalPoint((5, 9, 0)) == pytest.approx((5, 9 * cosine, 9 * sine), abs=1e-4)


@pytest.mark.parametrize("orientation", [[1, 0, 0, 0, 0.96, -0.28], [1, 0, 0, 0, 0.8, 0.6]])
def test_a_mask_overlays_a_tilted_series_in_itk(tmp_path, orientation):
    scan = write_dicom(tmp_path / "scan", VOXELS, (1, 1, 3), ImageOrientationPatient=orientation)
    assert_same_itk_geometry(write_mask(scan, LABEL), sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan)))


@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ('space: LPS\nspace directions: (2,0,0) (0,2,0) (0,0,5)\nspace units: "microns" "microns" "microns"\n', 1e-3),
        ('spacings: 2 2 5\nunits: "cm" "cm" "cm"\n', 10),
        ("DistanceUnits = um\n", 1e-3),
    ],
)
def test_units_are_converted_to_millimetres(tmp_path, header, scale):
    if "=" in header:
        scan = write_itk(tmp_path / "scan.mha", VOXELS, (2, 2, 5))
        scan.write_bytes(scan.read_bytes().replace(b"DimSize", header.encode() + b"DimSize"))
    else:
        scan = write_nrrd(tmp_path / "scan.nrrd", VOXELS, header)
    mask = write_mask(scan, LABEL)
    for label in (mask, save_label_through_itk(tmp_path / "label.nii", scan)):
        loaded = load_case(Case("a", scan, label))
        assert loaded.spacing_mm == pytest.approx(np.multiply((2, 2, 5), scale))
        assert np.array_equal(loaded.label, LABEL)
    assert sitk.ReadImage(mask).GetSpacing() == pytest.approx(loaded.spacing_mm)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
def test_a_single_slice_on_any_axis_is_2d_and_its_mask_has_the_stored_shape(tmp_path, axis, suffix):
    scan = write_itk(tmp_path / f"scan{suffix}", VOXELS.take([3], axis), (1, 2, 3))
    loaded = load_case(Case("a", scan, write_itk(tmp_path / "label.mha", LABEL.take([3], axis), (1, 2, 3))))
    assert np.array_equal(loaded.image[0], VOXELS.take(3, axis))
    assert loaded.spacing_mm == (2 - axis, 3)
    mask = write_mask(scan, loaded.label)
    assert np.array_equal(nibabel.load(mask).dataobj, LABEL.take([3], axis))
    assert_same_itk_geometry(mask, scan)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image, nibabel.AnalyzeImage])
def test_a_mask_has_no_text_or_intent_of_its_scan(tmp_path, image_class):
    image = image_class(VOXELS, np.diag([-2.0, 2, 3, 1]))
    for name in {"descrip", "db_name", "aux_file", "intent_name", "data_type", "patient_id"} & set(image.header):
        image.header[name] = "Jane Doe"
    if "intent_code" in image.header:
        image.header.set_intent("vector", name="Jane Doe")
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    image.to_filename(scan := tmp_path / ("scan.hdr" if image_class is nibabel.AnalyzeImage else "scan.nii"))
    mask = write_mask(scan, LABEL)
    assert b"Jane" not in gzip.decompress(mask.read_bytes())
    assert nibabel.load(mask).header["intent_code"] == 0
    assert np.array_equal(nibabel.load(mask).affine, nibabel.load(scan).affine)


def compute_ramp(size, affine):
    """Return a linear function of the position, which linear interpolation reproduces exactly."""
    return np.float32(nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(size), 0, -1)) @ [1, 10, 100])


@pytest.mark.parametrize(
    ("size", "affine"),
    [
        ((6, 5, 8), nibabel.affines.from_matvec(np.diag([2, 2, 1]), [0.5, 0.5, 0])),
        ((20, 24, 4), np.array([[0, -0.5, 0, 11.25], [0.5, 0, 0, -0.25], [0, 0, 2, 0.5], [0, 0, 0, 1]])),
    ],
)
def test_a_channel_on_another_grid_is_resampled_onto_the_first(tmp_path, size, affine):
    first = save_nifti(tmp_path / "first.nii", VOXELS, np.eye(4))
    second = save_nifti(tmp_path / "second.nii", compute_ramp(size, affine), affine)
    loaded, interior = load_case(Case("a", first, extra_channels=(second,))), np.s_[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(loaded.image[1][interior], compute_ramp(VOXELS.shape, np.eye(4))[interior], atol=1e-3)
    assert np.array_equal(loaded.image[0], VOXELS)
    assert "resampled" in loaded.warnings[0]
    save_nifti(second, compute_ramp(size, affine), SHIFTED @ affine)
    with pytest.raises(InputError, match="covers only 0%"):
        load_case(Case("a", first, extra_channels=(second,)))


@pytest.mark.parametrize(("unit_code", "spacing_mm"), [(3, 0.002), (1, 2000), (5, 2), (2 + 56, 2)])
def test_a_label_without_a_unit_overlays_a_scan_with_any_unit_code(tmp_path, unit_code, spacing_mm):
    affine = MIRRORED @ np.diag([2, 2, 2, 1])
    scan = nibabel.Nifti1Image(VOXELS, affine)
    scan.header["xyzt_units"] = unit_code
    nibabel.save(scan, tmp_path / "a.nii")
    loaded = load_case(Case("a", tmp_path / "a.nii", save_nifti(tmp_path / "a_seg.nii", LABEL, affine)))
    assert np.array_equal(loaded.label, LABEL)
    assert loaded.spacing_mm == pytest.approx([spacing_mm] * 3)
