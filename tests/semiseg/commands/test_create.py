"""`semiseg new`: its arguments, and the split and augmentation of the bundles that it plans."""

import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow

import semiseg
from common.datasets.synthetic import make_phantom
from semiseg import InputError
from tests.support import (
    AFFINE,
    SHORT_RUN,
    have_same_weights,
    load_stored,
    read_fast_recipe,
    read_json,
    read_nifti,
    read_rows,
    write_nifti,
    write_scans,
)


def test_copies_and_other_scans_of_a_held_out_patient_are_excluded_from_training(tmp_path):
    scans = write_scans(tmp_path / "scans", name="sub-{}_ses-1")
    write_nifti(scans / "images" / "sub-0_ses-2.nii", make_phantom(9, (20, 18, 12), 1, 2)[0][0], AFFINE)
    write_nifti(scans / "images" / "copy.nii", read_nifti(scans / "images" / "sub-0_ses-1.nii.gz")[::-1], AFFINE)
    run = semiseg.train(
        semiseg.new(tmp_path / "bundle", scans, test_cases="sub-0_ses-1"), dataset_dir=scans, **SHORT_RUN
    )
    assert read_json(run / "settings.json")["cases"]["unlabeled"] == ["sub-3_ses-1", "sub-4_ses-1"]
    assert {row["patient"] for row in read_rows(run / "cases.csv")} == {"sub-0"}


def test_labels_of_held_out_and_unlabelled_cases_change_neither_plan_nor_weights(tmp_path):
    scans, runs = write_scans(tmp_path / "scans", labeled=5), []
    for attempt in ("before", "after"):
        bundle = semiseg.new(tmp_path / attempt, scans, num_labeled=2, test_cases="case0")
        runs.append(semiseg.train(bundle, dataset_dir=scans, **SHORT_RUN))
        cases = read_json(runs[-1] / "settings.json")["cases"]
        for name in cases["unlabeled"]:
            (scans / "labels" / f"{name}.nii.gz").write_text("never read")
        write_nifti(
            scans / "labels" / "case0.nii.gz", np.random.default_rng(0).choice(np.uint8([0, 2]), (20, 18, 12)), AFFINE
        )
    assert read_fast_recipe(tmp_path / "before") == read_fast_recipe(tmp_path / "after")
    assert have_same_weights(*runs)


@pytest.mark.parametrize("method", ["admt", "mcf"])
def test_one_labelled_case_and_no_other_trains_and_prints_the_limitations(tmp_path, capsys, method):
    scans = write_scans(tmp_path / "scans", labeled=1, total=1, size=(9, 30, 3), values=range(14))
    run = semiseg.train(semiseg.new(tmp_path / "bundle", scans, method), dataset_dir=scans, **SHORT_RUN)
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("With one labelled", "With no unlabelled", "With no validation", "no scores")
    )
    assert (
        load_stored(run / "model.pt")["plan"]["label_values"]
        == np.unique(read_nifti(scans / "labels/case0.nii.gz")).tolist()
    )


def test_user_text_is_escaped_and_never_evaluated(tmp_path):
    scans = write_scans(tmp_path / "scans #1", name="=1+{}<b>x")
    names = ["$import os; os._exit(3)", "%nothing#here"]
    for old in scans.rglob("=1+2*"):
        old.rename(old.with_name("@settings.nii.gz"))
    bundle = semiseg.new(
        tmp_path / "bundle", scans, classes=names, test_cases=["=1+1<b>x"], validation_cases=["@settings"]
    )
    run = semiseg.train(bundle, dataset_dir=scans, **SHORT_RUN)
    assert load_stored(run / "model.pt")["plan"]["class_names"] == names
    assert read_json(run / "settings.json")["cases"]["validation"] == ["@settings"]
    assert read_rows(run / "cases.csv")[0]["case"] == "'=1+1<b>x"
    report = (run / "report.html").read_text(encoding="utf-8")
    assert "=1+1&lt;b&gt;x" in report
    assert "<b>x" not in report
    assert read_rows(semiseg.predict(bundle, dataset_dir=scans) / "volumes.csv")[0]["case"] == "'=1+0<b>x"


def test_augmentation_never_mirrors_classes_that_differ_by_side(tmp_path):
    scans, label = write_scans(tmp_path / "scans", labeled=0), np.zeros((20, 18, 12), np.uint8)
    label[4:9, 4:8, 4:8], label[11:16, 10:14, 4:8] = 1, 2
    write_nifti(scans / "labels/case0.nii.gz", label, AFFINE)
    bundle = semiseg.new(tmp_path / "bundle", scans)
    workflow = ConfigWorkflow(str(bundle / "configs" / "train.yaml"), logging_file=False, dataset_dir="unread")
    augmentation = workflow.parser.get_parsed_content("train#augmentation").set_random_state(0)
    for axis in range(3):
        label = torch.ones(1, 20, 18, 12, dtype=torch.uint8)
        label.narrow(axis + 1, 0, label.shape[axis + 1] // 2).fill_(2)
        for _ in range(20):
            moved = augmentation({"image": label.float(), "label": label})["label"][0]
            assert (moved == 2).nonzero()[:, axis].float().mean() < (moved == 1).nonzero()[:, axis].float().mean()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "unet"}, "mcf or admt"),
        ({"classes": "one"}, r"values \[2, 5\], so give 2"),
        ({"num_labeled": 4}, "there are 3"),
    ],
)
def test_new_rejects_invalid_arguments_and_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        semiseg.new(tmp_path / "bundle", write_scans(tmp_path / "scans"), **arguments)
    assert not (tmp_path / "bundle").exists()
    with pytest.raises(InputError, match="not an empty directory"):
        semiseg.new(tmp_path / "scans", tmp_path / "scans")
