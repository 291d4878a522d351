"""Files written by release 0.1.0 keep working. These tests use public names only; see README.md."""

import json
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

import semiseg
from tests.compatibility.scans import write_dataset, write_studies

FIXTURES = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
FINISHED_RUN = Path("bundle", "runs", EXPECTED["finished_identity"])
CPU = {"device": "cpu", "precision": "float32"}
SETTINGS = {name: settings | CPU for name, settings in EXPECTED["settings"].items()}
# The studies that had labels in the second round. study0 was labelled last, and so became the validation case.
LABELED_INDICES = [0, 2, 3, 4, 5]


@pytest.fixture
def root(tmp_path):
    """A writable copy of the fixtures."""
    return shutil.copytree(FIXTURES, tmp_path / "format_1")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("dataset"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_iteration(path):
    return torch.load(path, weights_only=True)["provenance"]["iteration"]


def assert_unchanged(root, *paths):
    for path in paths:
        assert (root / path).read_bytes() == (FIXTURES / path).read_bytes(), path


def assert_predicts_recorded_masks(bundle, dataset_directory, output_directory, **settings):
    settings |= {"protocol": "fast", "largest_component": False, **CPU}
    semiseg.predict(bundle, dataset_dir=dataset_directory / "images", output_dir=output_directory, **settings)
    for case, classes in EXPECTED["masks"].items():
        mask = np.asarray(nibabel.load(output_directory / f"{case}.nii.gz").dataobj)
        for value, expected in classes.items():
            coordinates = np.argwhere(mask == int(value))
            assert len(coordinates) == pytest.approx(expected["voxel_count"], abs=4), (case, value)
            assert coordinates.mean(axis=0).tolist() == pytest.approx(expected["centroid"], abs=0.2), (case, value)


def test_installed_weights_predict_the_recorded_masks(root, dataset_directory):
    assert_predicts_recorded_masks(root / "bundle", dataset_directory, root / "masks")


def test_weights_predict_the_recorded_masks_in_a_current_bundle(root, dataset_directory):
    bundle = semiseg.new(root / "current_bundle", dataset_directory)
    assert_predicts_recorded_masks(bundle, dataset_directory, root / "masks", weights=root / FINISHED_RUN / "model.pt")


def test_evaluation_reproduces_the_recorded_dice_and_rejects_training_cases(root, dataset_directory):
    settings = {"dataset_dir": dataset_directory, "protocol": "fast", "largest_component": "joint", **CPU}
    output_directory = semiseg.evaluate(root / "bundle", **settings)
    expected_dice = read_json(root / FINISHED_RUN / "summary.json")["mean"]["dice"]
    assert read_json(output_directory / "summary.json")["mean"]["dice"] == pytest.approx(expected_dice, abs=0.01)
    with pytest.raises(semiseg.InputError, match="case0"):
        semiseg.evaluate(root / "bundle", **settings, test_cases=["case0"])


def test_finished_run_keeps_its_identity_and_trains_nothing(root, dataset_directory):
    assert semiseg.train(root / "bundle", dataset_dir=dataset_directory, **SETTINGS["admt"]) == root / FINISHED_RUN
    assert_unchanged(root, *(FINISHED_RUN / name for name in ("model.pt", "checkpoint.pt", "settings.json")))
    assert_unchanged(root, FINISHED_RUN / "summary.json", "bundle/models/model.pt")


@pytest.mark.parametrize(("method", "bundle_name", "iteration"), [("admt", "bundle", 194), ("mcf", "mcf_la", 5)])
def test_paused_run_resumes_and_finishes(root, dataset_directory, capsys, method, bundle_name, iteration):
    run = root / "runs" / f"paused_{method}"
    identity = read_json(run / "settings.json")["identity"]
    semiseg.train(root / bundle_name, dataset_dir=dataset_directory, output_dir=run, **SETTINGS[method])
    assert f"Resuming from iteration {iteration}" in capsys.readouterr().out
    assert read_json(run / "settings.json")["identity"] == identity
    assert read_iteration(run / "checkpoint.pt") == SETTINGS[method]["max_iterations"]
    assert (run / "model.pt").is_file()
    summary = read_json(run / "summary.json")
    assert summary["num_cases"] == 2
    if method == "admt":  # The MCF run is too short to converge.
        assert summary["mean"]["dice"] > 0.95


def test_compare_reads_the_runs(root):
    runs = [root / "runs" / "supervised", root / FINISHED_RUN]
    table = semiseg.compare(*runs)
    assert "use_unlabeled" in table
    for run in runs:
        assert f"{read_json(run / 'summary.json')['mean']['dice']:.4f}" in table


def test_packed_bundle_predicts_the_recorded_masks(root, dataset_directory):
    with zipfile.ZipFile(semiseg.pack(root / "bundle", output_dir=root / "packed")) as archive:
        archive.extractall(root / "unpacked")
    (bundle,) = (root / "unpacked").iterdir()
    assert_predicts_recorded_masks(bundle, dataset_directory, root / "masks")


def test_finished_studies_round_keeps_its_identity(root):
    """The identity covers the split assignments, and the segment order that datastore_v2.json records."""
    first, second = (Path("studies_bundle", "runs", identity) for identity in EXPECTED["round_identities"])
    studies = write_studies(root / "studies", LABELED_INDICES)
    settings = SETTINGS["studies"] | {"split": "studies", "seed": 1, "weights": root / first / "model.pt"}
    assert semiseg.train(root / "studies_bundle", dataset_dir=studies, **settings) == root / second
    assert_unchanged(root, second / "model.pt")
    assert read_json(root / second / "validation.json").keys() == {"before", "after"}


def test_next_studies_round_keeps_the_split_assignments(root):
    studies = write_studies(root / "studies", [*LABELED_INDICES, 1])
    run = semiseg.train(root / "studies_bundle", dataset_dir=studies, split="studies", **SETTINGS["studies"])
    record = read_json(run / "settings.json")
    assert record["seed"] == 2
    assert record["cases"]["validation"] == ["study0"]
    assert record["cases"]["labeled"] == [f"study{index}" for index in range(1, 6)]
    expected_assignments = read_json(FIXTURES / "studies/.semiseg/places.json") | {"study1": "training"}
    assert read_json(studies / ".semiseg/places.json") == expected_assignments
    assert_unchanged(root, "studies/.semiseg/handed_out.json", "studies/datastore_v2.json")


def test_unplanned_bundle_is_planned_by_its_first_training(root):
    bundle, studies = root / "unplanned_bundle", write_studies(root / "studies", LABELED_INDICES)
    run = semiseg.train(bundle, dataset_dir=studies, **SETTINGS["studies"])
    assert read_json(run / "settings.json")["cases"]["validation"] == ["study0"]
    assert torch.load(bundle / "models/model.pt", weights_only=True)["plan"]["class_names"] == ["bright", "dark"]


def test_user_defined_method_trains(root, dataset_directory):
    settings = {"train#trainer#_target_": "tests.compatibility.format_1.cps.CPSTrainer", "cross_weight": 1}
    run = semiseg.train(
        root / "mcf_la", dataset_dir=dataset_directory, **SETTINGS["mcf"] | settings | {"max_iterations": 2}
    )
    assert read_iteration(run / "model.pt") == 2
    assert read_json(run / "summary.json")["method"] == "CPSTrainer"
