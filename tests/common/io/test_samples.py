"""Files from the official test sets of each format, in the directory samples/ of SEMISEG_DATA."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from common.datasets.case import Case
from common.datasets.loading import load_case
from common.datasets.published.slice_order import orient_label
from common.io.labels import read_mask
from common.io.readers import read_image
from semiseg import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def samples(real_data):
    if not (real_data / "samples").is_dir():
        pytest.skip("SEMISEG_DATA has no samples/")
    return real_data / "samples"


@pytest.mark.parametrize(
    "name",
    [
        *(
            "nifti/anatomical.nii",
            "nifti/resampled_anat_moved.nii",
            "nifti/someones_epi.nii.gz",
            "nifti/standard.nii.gz",
        ),
        *("abdomen_ct/example_ct_sm.nii.gz", "abdomen_ct/example_seg.nii.gz", "abdomen_ct/example_seg_dicom.nii.gz"),
    ],
)
def test_nifti_is_read_as_nibabel_reads_it(samples, name):
    loaded, oracle = load_case(Case("", samples / name)), nibabel.load(samples / name)
    values = oracle.get_fdata()
    np.testing.assert_allclose(loaded.image[0], np.nan_to_num(values, nan=np.nanmin(values)), rtol=1e-6)
    np.testing.assert_allclose(loaded.affine, oracle.affine)
    assert loaded.spacing_mm == oracle.header.get_zooms()


@pytest.mark.parametrize(
    "name",
    [
        *(
            "metaimage/image10x10x10.mha",
            "metaimage/image5x6x7.mhd",
            "dicom/pydicom_CT5N",
            "abdomen_ct/example_ct_dicom",
        ),
        *(
            "nrrd/BallBinary30x30x30.nhdr",
            "nrrd/BallBinary30x30x30_gz.nrrd",
            "slicer/CTChest4.nrrd",
            "slicer/Segmentation.seg.nrrd",
        ),
    ],
)
def test_other_formats_are_read_as_itk_converts_them(samples, tmp_path, name):
    path = samples / name
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)
    sitk.WriteImage(image, tmp_path / "oracle.nii")
    volume, oracle = read_image(path, "image"), nibabel.load(tmp_path / "oracle.nii")
    assert np.array_equal(volume.array, oracle.get_fdata())
    np.testing.assert_allclose(volume.affine, oracle.affine, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nifti/example4d.nii.gz", "time series"),
        ("nifti/example_nifti2.nii.gz", "time series"),
        ("dicom/pydicom_CT2", "some are missing"),
    ],
)
def test_a_time_series_or_an_incomplete_volume_raises(samples, name, cause):
    with pytest.raises(InputError, match=cause):
        load_case(Case("", samples / name))


def test_slicers_segments_have_their_names_and_overlapping_ones_raise(samples):
    loaded = load_case(Case("", samples / "slicer/CTChest4.nrrd", samples / "slicer/Segmentation.seg.nrrd"))
    assert loaded.names[5] == "right lung"
    assert np.median(loaded.image[0][loaded.label == 5]) < -700
    with pytest.raises(InputError, match="'overlapping sphere' overlap"):
        read_mask(samples / "slicer/SegmentationOverlapping.seg.nrrd")


def test_a_nifti_label_is_aligned_to_its_dicom_series(samples):
    loaded = load_case(
        Case("", samples / "abdomen_ct/example_ct_dicom", samples / "abdomen_ct/example_seg_dicom.nii.gz")
    )
    liver = loaded.image[0][loaded.label == 5]
    assert np.mean((liver > 0) & (liver < 200)) > 0.95


@pytest.mark.parametrize("flips", [(), (2,), (1, 2)])
def test_the_slice_order_of_a_real_pancreas_is_found(samples, flips):
    """Its label is TotalSegmentator's output."""
    scan = read_image(samples / "abdomen_ct/example_ct_sm.nii.gz", "image")
    label = np.uint8(read_mask(samples / "abdomen_ct/example_seg.nii.gz").array == 7)
    assert np.array_equal(orient_label(scan, np.flip(label, flips), samples), label)
