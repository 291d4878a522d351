"""Tests of `semiseg score`."""

import csv
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from medpy.metric import binary

import semiseg
from semiseg import InputError
from semiseg.__main__ import main
from tests.support import read_json, write_case, write_nifti
from tests.synthetic_datasets import make_abdomen

SPACING = (0.5, 2.0, 3.0)
AFFINE = np.diag([*SPACING, 1])
REFERENCE = np.zeros((12, 10, 8), np.uint8)
REFERENCE[2:8, 3:9, :4] = 5
PREDICTION = np.roll(REFERENCE, (2, -1, 1), (0, 1, 2))


@pytest.fixture
def reference(tmp_path):
    return write_nifti(tmp_path / "references" / "=1+1.nii.gz", REFERENCE, AFFINE)


@pytest.fixture
def prediction(tmp_path):
    return write_nifti(tmp_path / "predictions" / "=1+1.nii", PREDICTION.astype(np.float32), AFFINE)


@pytest.mark.parametrize(("unit", "spacing", "expected_unit"), [(None, SPACING, "mm"), ("voxel", None, "voxel")])
def test_metrics_match_medpy(prediction, reference, unit, spacing, expected_unit):
    summary = semiseg.score(prediction, reference, unit=unit)
    assert summary["unit"] == expected_unit
    assert summary["mean"]["hd95"] == pytest.approx(binary.hd95(PREDICTION, REFERENCE, spacing))
    assert summary["classes"]["5"]["mean"]["asd"] == pytest.approx(binary.asd(PREDICTION, REFERENCE, spacing))


def test_command_scores_directories_and_keeps_numeric_names_as_text(
    prediction, reference, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "argv", ["semiseg", "score", "predictions", "references", "--output_dir", "1.10"])
    main()
    dice = binary.dc(PREDICTION, REFERENCE)
    assert f"Dice {dice:.4f}" in capsys.readouterr().out
    assert read_json(tmp_path / "1.10" / "summary.json")["mean"]["dice"] == pytest.approx(dice)
    (row,) = csv.DictReader((tmp_path / "1.10" / "cases.csv").read_text().splitlines())
    assert (row["case"], row["class"], row["unit"]) == ("'=1+1", "5", "mm")


def test_reoriented_prediction_has_the_same_scores(prediction, reference, tmp_path):
    nibabel.save(nibabel.load(prediction).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "reoriented.nii")
    assert semiseg.score(tmp_path / "reoriented.nii", reference) == semiseg.score(prediction, reference)


@pytest.mark.parametrize("shape", [(12, 10), (12, 10, 1)])
def test_2d_masks_are_scored_in_2d(tmp_path, shape):
    first, second = PREDICTION[..., 2], REFERENCE[..., 2]
    files = [write_nifti(tmp_path / f"{i}.nii", mask.reshape(shape), AFFINE) for i, mask in enumerate((first, second))]
    assert semiseg.score(*files)["mean"]["asd"] == pytest.approx(binary.asd(first, second, SPACING[:2]))


@pytest.mark.parametrize(
    ("array", "affine", "message"),
    [
        (PREDICTION, np.diag([1.0, 1, 1, 1]), "voxels apart"),
        (PREDICTION[1:], AFFINE, "their sizes"),
        (PREDICTION / 2, AFFINE, "whole numbers"),
        (np.arange(960, dtype=np.int16).reshape(12, 10, 8), AFFINE, "intensity image"),
    ],
)
def test_invalid_predictions_raise_input_error(reference, tmp_path, array, affine, message):
    with pytest.raises(InputError, match=message):
        semiseg.score(write_nifti(tmp_path / "wrong.nii", array, affine), reference)


def test_units_are_never_mixed_and_no_prediction_is_dropped(prediction, reference):
    write_nifti(prediction.with_name("other.nii"), PREDICTION)
    with pytest.raises(InputError, match="no reference"):
        semiseg.score(prediction.parent, reference.parent)
    write_case(reference.parent, "other", REFERENCE, REFERENCE)
    with pytest.raises(InputError, match="has no spacing"):
        semiseg.score(prediction.parent, reference.parent)
    assert semiseg.score(prediction.parent, reference.parent, unit="voxel")["num_cases"] == 2


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".mhd"])
def test_itk_formats_have_the_same_scores_as_nifti(prediction, reference, tmp_path, suffix):
    sitk.WriteImage(sitk.ReadImage(reference), tmp_path / f"reference{suffix}")
    assert semiseg.score(prediction, tmp_path / f"reference{suffix}") == semiseg.score(prediction, reference)


def test_ignored_voxels_are_excluded_and_a_negative_value_is_an_error(prediction, reference):
    assert semiseg.score(prediction, reference, ignore=5)["num_invented"] == 1
    with pytest.raises(InputError, match="ignore: expected a label value"):
        semiseg.score(prediction, reference, ignore=-1)


def test_disjoint_label_values_raise_input_error(reference, tmp_path):
    with pytest.raises(InputError, match=r"the values \[1\], and the references \[5\]"):
        semiseg.score(write_nifti(tmp_path / "binary.nii", PREDICTION // 5, AFFINE), reference)


def test_the_error_for_disjoint_label_values_lists_them(tmp_path):
    label = make_abdomen(0)[1]
    with pytest.raises(InputError, match=r"values \[1\], and the references \[255\]"):
        semiseg.score(write_nifti(tmp_path / "a.nii", label), write_nifti(tmp_path / "b.nii", 255 * label))
