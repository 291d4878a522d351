"""A PACS export with gantry tilt, through `check`, the cache and prediction."""

import csv

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import semiseg
from tests.synthetic_dicom import edit_dataset, write_multiframe, write_series

COSINE, SINE = 0.939693, 0.342020  # Of 20 degrees.
TILTED = [1, 0, 0, 0, COSINE, -SINE]


@pytest.fixture
def export(tmp_path):
    """Two tilted series, a tilted multi-frame file and a localiser in one directory, with two labels."""
    root, random = tmp_path / "export", np.random.default_rng(0)
    label = np.zeros((16, 16, 6), np.uint8)
    label[4:12, 4:12, 1:5] = 1
    scans = (random.normal(300, 20, (3, *label.shape)) + 400.0 * label).astype(np.int16)
    for number, prefix in enumerate("AB"):
        attributes = {"SeriesNumber": number, "PatientID": f"P{number}", "ImageOrientationPatient": TILTED}
        write_series(root / "images", scans[number], prefix, **attributes)
    write_multiframe(root / "images" / "mr.dcm", scans[2], [0, 2, 4, 1, 3, 5], orientation=TILTED)
    write_series(root / "images", scans[0, ..., :1], "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    affine = np.array([[-0.8, 0, 0, 0], [0, -1.25 * COSINE, 0, 0], [0, -1.25 * SINE, 3, 0], [0, 0, 0, 1]])
    (root / "labels").mkdir()
    for name in ("series0", "mr"):
        nibabel.save(nibabel.Nifti1Image(label, affine), root / "labels" / f"{name}.nii.gz")
    return root


def test_check_accepts_an_export_and_names_its_localiser(export, tmp_path):
    findings = semiseg.check(export, tmp_path / "check")
    assert findings.faults == []
    assert any("scout0" in warning for warning in findings.warnings)


@pytest.mark.slow
def test_the_cache_detects_an_edit_of_any_file_of_a_series(export, train, tmp_path):
    settings = {"dataset_dir": export, "cache_dir": tmp_path / "cache", "num_labeled": 2}
    train(output_dir=tmp_path / "first", **settings)
    entries = set((tmp_path / "cache" / "scans").iterdir())
    edit_dataset(export / "images" / "B4", RescaleSlope=2)
    train(output_dir=tmp_path / "second", **settings)
    assert len(set((tmp_path / "cache" / "scans").iterdir()) - entries) == 1


def test_predicted_masks_open_in_itk_and_have_true_volumes(export, bundle, weights_3d, tmp_path):
    masks = semiseg.predict(bundle, dataset_dir=export / "images", weights=weights_3d, output_dir=tmp_path / "masks")
    with (masks / "volumes.csv").open() as file:
        volumes_ml = {row["case"]: float(row["volume_ml"]) for row in csv.DictReader(file)}
    assert sorted(volumes_ml) == ["mr", "series0", "series1"]
    for name, volume_ml in volumes_ml.items():
        voxel_count = np.count_nonzero(sitk.GetArrayFromImage(sitk.ReadImage(masks / f"{name}.nii.gz")))
        assert voxel_count > 0
        assert volume_ml == pytest.approx(voxel_count * 0.8 * 1.25 * 3 * COSINE / 1000, rel=1e-3)
