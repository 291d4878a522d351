"""The values and geometry of DICOM series and multi-frame files, and the errors for incomplete ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from common.base.errors import InputError
from common.io.readers import read_image
from tests.synthetic_dicom import AXIAL, SAGITTAL, edit_dataset, save_dataset, write_multiframe, write_series

STORED = np.random.default_rng(0).integers(0, 32000, (10, 8, 5)).astype(np.int16)
RESCALES = [[(1, 0), (2.5, 0), (0.125, 0), (3, 0), (1.385, 0)], [(1, 0), (7, -1024), (1, -40000), (300, 5), (2, 0.5)]]
ENHANCED_CT, LEGACY_PET = uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedPETImageStorage


def compute_true_values(stored, rescales):
    slopes, intercepts = np.array(rescales, float).T
    return stored * slopes + intercepts


def compute_expected_affine(orientation, step):
    affine = np.eye(4)
    affine[:3, :3] = np.transpose([0.8 * np.array(orientation[:3]), 1.25 * np.array(orientation[3:]), step])
    return np.diag([-1, -1, 1, 1]) @ affine


@pytest.mark.parametrize("rescales", RESCALES)
@pytest.mark.parametrize(
    ("sop_class", "dtype"), [(uid.PositronEmissionTomographyImageStorage, np.int16), (uid.MRImageStorage, np.uint16)]
)
def test_each_slice_has_its_own_rescale(tmp_path, rescales, sop_class, dtype):
    write_series(tmp_path, STORED.astype(dtype), rescales=rescales, SOPClassUID=sop_class)
    np.testing.assert_allclose(read_image(tmp_path, "image").array, compute_true_values(STORED, rescales))


@pytest.mark.parametrize("rescales", [*RESCALES, [(2.5, -1024)] * 5])
@pytest.mark.parametrize(
    ("sop_class", "syntax"),
    [
        (ENHANCED_CT, uid.RLELossless),
        (uid.EnhancedMRImageStorage, uid.ImplicitVRLittleEndian),
        (uid.EnhancedPETImageStorage, uid.ExplicitVRLittleEndian),
        (LEGACY_PET, uid.ExplicitVRLittleEndian),
    ],
)
def test_each_frame_has_its_own_rescale(tmp_path, rescales, sop_class, syntax):
    stored = STORED - np.int16(500)
    path = write_multiframe(
        tmp_path / "x", stored, [3, 0, 4, 1, 2], rescales=rescales, SOPClassUID=sop_class, syntax=syntax
    )
    image = read_image(path, "image")
    np.testing.assert_allclose(image.array, compute_true_values(stored, rescales))
    np.testing.assert_allclose(image.affine, compute_expected_affine(AXIAL, (0, 0, 3)))
    assert image.spacing_mm == pytest.approx((0.8, 1.25, 3))


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [0, 2, 4, 1, 3], [4, 3, 2, 0, 1]])
@pytest.mark.parametrize(("orientation", "step"), [(AXIAL, (0, 0, 3)), (SAGITTAL, (-4, 0, 0))])
def test_frames_are_ordered_by_position(tmp_path, order, orientation, step):
    image = read_image(write_multiframe(tmp_path / "x.dcm", STORED, order, step, orientation=orientation), "image")
    np.testing.assert_array_equal(image.array, STORED)
    np.testing.assert_allclose(image.affine, compute_expected_affine(orientation, step), atol=1e-6)
    assert image.spacing_mm == pytest.approx((0.8, 1.25, np.linalg.norm(step)))


def test_descending_frames_keep_their_stored_order(tmp_path):
    image = read_image(write_multiframe(tmp_path / "x.dcm", STORED, [4, 3, 2, 1, 0]), "image")
    np.testing.assert_array_equal(image.array, STORED[..., ::-1])
    np.testing.assert_allclose(image.affine[2], [0, 0, -3, 12])


@pytest.mark.parametrize(("name", "side"), [("MR_small_jp2klossless.dcm", 64), ("SC_rgb_jpeg_dcmtk.dcm", 100)])
def test_a_size_above_that_of_the_compressed_frame_raises(tmp_path, name, side):
    path = Path(shutil.copy(get_testdata_file(name, download=False), tmp_path))
    assert read_image(path, "image").array.shape[:2] == (side, side)
    with pytest.raises(InputError, match=rf"compressed frames have the size \({side}, {side}\)"):
        read_image(edit_dataset(path, Rows=20000, Columns=20000), "image")


def test_a_concatenation_is_one_scan_and_needs_all_its_files(tmp_path):
    attributes = {"ConcatenationUID": "1.2.4", "InConcatenationTotalNumber": 2}
    first = write_multiframe(tmp_path / "a", STORED, [0, 1, 2], **attributes)
    with pytest.raises(InputError, match="1 of 2 concatenated files"):
        read_image(first, "image")
    write_multiframe(tmp_path / "b", STORED, [3, 4], **attributes)
    np.testing.assert_array_equal(read_image(first, "image").array, STORED)


@pytest.mark.parametrize(("degrees", "is_multiframe"), [(20, False), (-11.5, False), (25, True)])
def test_gantry_tilt_gives_a_sheared_affine_and_the_true_voxel_volume(tmp_path, degrees, is_multiframe):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    orientation = [1, 0, 0, 0, round(cosine, 6), round(-sine, 6)]
    if is_multiframe:
        write_multiframe(tmp_path / "x", STORED, orientation=orientation, SOPClassUID=ENHANCED_CT)
    else:
        write_series(tmp_path, STORED, ImageOrientationPatient=orientation)
    image = read_image(tmp_path, "image")
    np.testing.assert_allclose(image.affine, compute_expected_affine(orientation, (0, 0, 3)), atol=1e-5)
    assert image.spacing_mm == pytest.approx((0.8, 1.25, 3 * cosine), rel=1e-5)


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ([0, 1, 2] * 3, "9 slices at 3 positions.*time series"),
        ([0, 0, 1, 1], "4 slices at 2 positions.*time series"),
        ([0, 1, 3], "from 3 to 6 mm apart, so some are missing"),
        ([4, 0, 1], "from 3 to 9 mm apart, so some are missing"),
    ],
)
def test_phases_and_missing_frames_raise(tmp_path, order, cause):
    with pytest.raises(InputError, match=cause):
        read_image(write_multiframe(tmp_path / "x.dcm", STORED, order), "image")


def test_a_cine_loop_raises(tmp_path):
    attributes = {"SOPClassUID": uid.UltrasoundMultiFrameImageStorage, "FrameIncrementPointer": 0x00181063}
    with pytest.raises(InputError, match="time series of 5 frames"):
        read_image(save_dataset(tmp_path / "x", STORED, FrameTime=33, **attributes), "image")


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ImagePositionPatient": [6, 0, 6]}, "shifted by up to 6 mm"),
        ({"ImagePositionPatient": None}, "without ImagePositionPatient"),
        ({"PixelSpacing": [2, 2]}, "PixelSpacing varies"),
        ({"ImageOrientationPatient": list(SAGITTAL)}, "some are missing"),
    ],
)
def test_a_slice_outside_the_grid_raises(tmp_path, attributes, cause):
    edit_dataset(write_series(tmp_path, STORED)[2], **attributes)
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path, "image")


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless])
@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"Rows": 65535, "Columns": 65535}, "over the limit"),
        ({"NumberOfFrames": 2**31 - 1}, "over the limit"),
        ({"Rows": 20000, "Columns": 20000}, r"declares the size \(20000, 20000, 5\)"),
        ({"NumberOfFrames": 6}, r"declares (the size \(10, 8, 6\)|6 frames)"),
        ({"NumberOfFrames": 4}, "declares 4 frames, but describes 5"),
    ],
)
def test_a_wrong_declared_size_raises_before_decoding(tmp_path, monkeypatch, syntax, attributes, cause):
    path = edit_dataset(write_multiframe(tmp_path / "x", STORED, syntax=syntax), **attributes)
    monkeypatch.delattr("SimpleITK.ReadImage")
    with pytest.raises(InputError, match=cause):
        read_image(path, "image")


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
@pytest.mark.parametrize("length", [140, 400, -20])
def test_a_truncated_last_slice_raises(tmp_path, syntax, length):
    path = write_series(tmp_path, STORED, syntax=syntax)[-1]
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"IM4: .*truncated or corrupt"):
        read_image(tmp_path, "image")
