"""`semiseg segment`: its outputs, its rounds, and the user's corrections."""

import csv
import shutil
import signal

import numpy as np
import pytest
import SimpleITK as sitk

import semiseg
from common.io.labels import encode_label
from common.schemas.label_map import LabelMap
from tests.support import load_stored, read_json, read_nifti, signal_at_iteration, write_nifti, write_scans

TINY = {"max_iterations": 3, "width": 2, "levels": 2, "patch_size": [8, 8, 8], "device": "cpu", "precision": "float32"}


def write_data(root, labeled, total=6):
    return write_scans(root, labeled, total, size=(12, 12, 10), affine=np.eye(4))


def correct_mask(path, value=5):
    mask = np.zeros((12, 12, 10), np.uint8)
    mask[2:6, 3:9, 4:8] = value
    return write_nifti(path, mask).read_bytes()


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_subsets(run):
    return {subset: set(names) for subset, names in read_json(run / "settings.json")["cases"].items()}


def read_table_cases(path):
    return {row["case"] for row in csv.DictReader(path.read_text().splitlines())}


def test_a_correction_starts_a_round_from_the_last_model_and_is_kept(tmp_path):
    data = write_data(tmp_path / "scans", labeled=3)
    output = semiseg.segment(data, data / "out", **TINY)  # Inside the dataset, where it must not be indexed.
    predictions = output / "predictions"
    assert {path.name for path in predictions.glob("*.nii.gz")} == {f"case{index}.nii.gz" for index in (3, 4, 5)}

    correction = correct_mask(predictions / "case4.nii.gz")
    (predictions / "notes.txt").write_text("case5 is blurred")
    first_run, first_predictions = read_files(output / "run"), read_files(predictions)
    semiseg.segment(data, output, **TINY)
    assert read_files(output / "rounds/1/run") == first_run
    assert read_files(output / "rounds/1/predictions") == first_predictions
    assert read_json(output / "run/settings.json")["weights"] == str(output / "rounds/1/run/model.pt")
    assert read_subsets(output / "run")["labeled"] == {"case0", "case1", "case2", "case4"}
    assert read_subsets(output / "run")["unlabeled"] == {"case3", "case5"}
    assert (predictions / "case4.nii.gz").read_bytes() == correction
    assert (predictions / "notes.txt").exists()
    assert read_table_cases(predictions / "quality.csv") == {"case3", "case5"}
    assert "case4" not in (predictions / "review.html").read_text()
    assert {path.name for path in semiseg.select(data, 3, bundle=output)} == {"case3.nii.gz", "case5.nii.gz"}
    assert (output / "bundle/models/model.pt").read_bytes() == (output / "run/model.pt").read_bytes()


@pytest.mark.slow
def test_an_interrupted_round_resumes_and_a_finished_one_changes_nothing(tmp_path, capsys):
    data, output = write_data(tmp_path / "scans", labeled=3), tmp_path / "out"
    with pytest.raises(SystemExit):
        semiseg.segment(data, output, **TINY | signal_at_iteration(2, signal.SIGTERM))
    semiseg.segment(data, output, **TINY)
    assert "Resuming from iteration 2" in capsys.readouterr().out
    before = {path: path.stat().st_mtime_ns for path in (output / "predictions").iterdir()}
    semiseg.segment(data, output, **TINY)
    assert {path: path.stat().st_mtime_ns for path in (output / "predictions").iterdir()} == before
    assert not (output / "rounds").exists()

    mask = read_nifti(output / "predictions/case3.nii.gz")
    (output / "predictions/case3.nii.gz").unlink()
    semiseg.segment(data, output, **TINY, uncertainty=True)
    np.testing.assert_array_equal(read_nifti(output / "predictions/case3.nii.gz"), mask)
    assert (output / "predictions/uncertainty/case3.nii.gz").exists()
    assert not (output / "rounds").exists()


@pytest.mark.slow
def test_later_rounds_hold_out_only_new_labels_and_keep_those_test_cases(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=6, total=14), tmp_path / "out"
    semiseg.segment(data, output, **TINY)
    write_data(data, labeled=9, total=14)
    correct_mask(output / "predictions/case13.nii.gz")
    semiseg.segment(data, output, **TINY)
    (test_case,) = read_subsets(output / "run")["test"]
    assert test_case in {"case6", "case7", "case8"}
    assert read_json(output / "run/summary.json")["is_transductive"]
    assert "had seen in training without their labels" in (output / "run/report.html").read_text()

    correct_mask(output / "predictions/case12.nii.gz")
    semiseg.segment(data, output, **TINY)
    assert read_subsets(output / "run")["test"] == {test_case}
    assert len(load_stored(output / "run/model.pt")["provenance"]["learnt_from"]) == 10
    assert "B − A" in semiseg.compare(output / "rounds/2/run", output / "run")


@pytest.mark.slow
def test_a_repeated_fold_keeps_its_test_cases_when_labels_are_added(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=3, total=8), tmp_path / "out"
    semiseg.segment(data, output, **TINY, fold=1)
    semiseg.segment(write_data(data, labeled=7, total=8), output, **TINY, fold=1)
    assert read_subsets(output / "run")["test"] == read_subsets(output / "rounds/1/run")["test"] != set()
    assert len(read_subsets(output / "run")["labeled"]) == 6


@pytest.mark.slow
def test_rejected_input_leaves_the_current_round_unchanged(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=3), tmp_path / "out"
    with pytest.raises(semiseg.InputError, match="did you mean max_minutes"):
        semiseg.segment(data, output, **TINY, max_minute=1)
    assert not (output / "bundle").exists()
    semiseg.segment(data, output, **TINY)

    def assert_rejected(message, **settings):
        before = read_files(output)
        with pytest.raises(semiseg.InputError, match=message):
            semiseg.segment(data, output, **TINY | settings)
        assert {path for path, content in read_files(output).items() if before.get(path) != content} <= {
            path for path in before if len(path.parts) == 1
        }
        assert before.keys() == read_files(output).keys()

    assert_rejected("contradict the weights' plan", width=4)
    assert_rejected("method: .* was planned for", method="mcf")
    correct_mask(output / "predictions/case4.nii.gz", value=9)
    assert_rejected(r"case4\.nii\.gz.*9")
    correct_mask(output / "predictions/case4.nii.gz")
    shutil.copy(data / "labels/case0.nii.gz", data / "labels/case4.nii.gz")
    assert_rejected("is a correction of case4, and differs from its label")
    (data / "labels/case4.nii.gz").unlink()
    (output / "predictions/quality.csv").write_text("reviewed")
    assert_rejected(r"quality\.csv was not written by semiseg, or has changed")
    (output / "predictions/.semiseg-journal").unlink()
    assert_rejected("predictions cannot be told from corrections")


@pytest.mark.slow
def test_unlabelled_time_series_are_predicted_but_not_trained_on(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=2, total=3), tmp_path / "out"
    series = np.stack([read_nifti(data / "images/case2.nii.gz")] * 9, axis=-1)
    for name in ("cine", "patient007_4d"):
        write_nifti(data / f"images/{name}.nii.gz", series, np.eye(4))
    with pytest.raises(semiseg.InputError, match=r"nrrd cannot hold the time series .*cine"):
        semiseg.segment(data, output, **TINY, output_format="nrrd")
    assert not output.exists()

    predictions = semiseg.segment(data, output, **TINY) / "predictions"
    assert read_subsets(output / "run")["unlabeled"] == {"case2"}
    assert "1 unlabelled time series can be predicted, but not trained on: cine" in (output / "check.html").read_text()
    expected = np.stack([read_nifti(predictions / "case2.nii.gz")] * 9, axis=-1)
    for name in ("cine", "patient007_4d"):
        np.testing.assert_array_equal(read_nifti(predictions / f"{name}.nii.gz"), expected, strict=True)

    correction = write_nifti(predictions / "cine.nii.gz", np.full(series.shape, 5, np.uint8)).read_bytes()
    semiseg.segment(data, output, **TINY)
    assert (predictions / "cine.nii.gz").read_bytes() == correction
    assert not (output / "rounds").exists()


def test_only_an_unlabelled_time_series_passes_the_check(tmp_path):
    data = write_data(tmp_path / "scans", labeled=2, total=2)
    path = write_nifti(tmp_path / "cine.nii", np.stack([read_nifti(data / "images/case0.nii.gz")] * 9, axis=-1))
    sitk.WriteImage(sitk.ReadImage(path), data / "images/cine.nrrd")
    assert semiseg.check(data, tmp_path / "check").faults == []
    shutil.copy(data / "labels/case0.nii.gz", data / "labels/cine.nii.gz")
    (error,) = semiseg.check(data, tmp_path / "check").faults
    assert "is a time series of 9 frames" in error


@pytest.mark.slow
def test_a_later_hold_out_of_trained_labels_is_rejected_with_advice_that_works(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=3), tmp_path / "out"
    first_run = read_files(semiseg.segment(data, output, **TINY) / "run")
    for name, value in (("fold", 0), ("num_validation", 1)):
        with pytest.raises(semiseg.InputError, match=rf"(?s)data leakage.*remove --{name}\..*new --output_dir"):
            semiseg.segment(data, output, **TINY | {name: value})
        assert read_files(output / "run") == first_run
    semiseg.segment(write_data(data, labeled=5), output, **TINY, validation_cases=["case3"], test_cases=["case4"])
    assert read_table_cases(output / "run/cases.csv") == {"case4"}


@pytest.mark.slow
def test_the_eighth_label_alone_gives_no_score_and_the_advice_gives_one(tmp_path, capsys):
    data, output = write_data(tmp_path / "scans", labeled=7, total=11), tmp_path / "out"
    semiseg.segment(data, output, **TINY)
    capsys.readouterr()
    semiseg.segment(write_data(data, labeled=8, total=11), output, **TINY)
    assert "label at least two more patients" in capsys.readouterr().out
    assert not (output / "run/cases.csv").exists()
    semiseg.segment(write_data(data, labeled=10, total=11), output, **TINY)
    assert read_table_cases(output / "run/cases.csv") in ({"case8"}, {"case9"})


def test_data_without_labels_and_foreign_predictions_are_rejected(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=0, total=2), tmp_path / "out"
    with pytest.raises(semiseg.InputError, match="semiseg select"):
        semiseg.segment(data, output)
    assert not output.exists()
    correct_mask(output / "predictions/case1.nii.gz")
    with pytest.raises(semiseg.InputError, match="predictions is not an empty directory"):
        semiseg.segment(write_data(data, labeled=1, total=2), output)


@pytest.mark.slow
def test_prediction_resumes_and_follows_a_moved_dataset(tmp_path):
    data, output = write_data(tmp_path / "scans", labeled=3), tmp_path / "out"
    masks = sorted((semiseg.segment(data, output, **TINY) / "predictions").glob("*.nii.gz"))
    masks[0].unlink()
    times = [path.stat().st_mtime_ns for path in masks[1:]]
    semiseg.segment(data, output, **TINY)
    assert masks[0].exists()
    assert [path.stat().st_mtime_ns for path in masks[1:]] == times
    assert read_table_cases(output / "predictions/quality.csv") == {"case3", "case4", "case5"}

    semiseg.segment(data.rename(tmp_path / "moved"), output, **TINY, uncertainty=True)
    assert len(list(output.glob("predictions/uncertainty/*"))) == 3
    assert not (output / "rounds").exists()


@pytest.mark.slow
def test_initial_weights_can_be_repeated_but_not_changed(tmp_path):
    data = write_data(tmp_path / "scans", labeled=3)
    weights = semiseg.segment(data, tmp_path / "first", **TINY) / "run/model.pt"
    output = semiseg.segment(data, tmp_path / "second", **TINY, weights=weights)
    correct_mask(output / "predictions/case4.nii.gz")
    semiseg.segment(data, output, **TINY, weights=weights)
    assert {path.name for path in semiseg.select(data, 3, output / "run/model.pt")} == {"case3.nii.gz", "case5.nii.gz"}
    with pytest.raises(semiseg.InputError, match="started from random weights"):
        semiseg.segment(data, tmp_path / "first", **TINY, weights=output / "run/model.pt")


@pytest.mark.parametrize("class_names", [None, ("gland", "lesion")])
def test_the_default_segment_names_of_slicer_stand_for_their_values(class_names):
    label, names = np.array([5, 0, 2]), {2: "Segment_2", 5: "Segment_5"}
    assert encode_label(label, names, LabelMap((0, 2, 5), class_names), "mask").tolist() == [2, 0, 1]
