"""Active-learning rounds: planning, the assignment of studies to subsets, and the installation of weights."""

import shutil

import pytest
import torch

import semiseg
from common.datasets.case import Case
from common.datasets.discovery.patients import assign_patients
from semiseg.label.classes import read_class_names
from semiseg.label.model import ServedModel
from semiseg.label.planning import complete_plan
from semiseg.label.progress import train_round
from semiseg.label.rounds import read_bundle_patient_groups
from semiseg.label.studies import Studies
from tests.studies import CLASSES, SHORT_ROUND, change_weights, write_label, write_studies
from tests.support import AtIteration, build_component, copy_bundle, load_stored, read_json


def test_the_first_training_plans_the_bundle_and_keeps_its_old_configs(bundle):
    plan = load_stored(bundle / "models/model.pt")["plan"]
    assert (plan["class_names"], plan["label_values"], plan["orientation"]) == (CLASSES, [0, 1, 2], "RAS")
    (run,) = bundle.glob("runs/*/settings.json")
    assert list(read_json(run)["cases"].values()) == [["s0", "s1", "s2", "s3"], ["s5", "s6", "s7"], ["s4"], []]
    assert read_json(run)["largest_component"] == "auto"  # A few connected labels do not select the largest.
    (old,) = bundle.glob("runs/before-plan/*/configs/train.yaml")
    assert "first_day" in old.read_text()


def test_an_unplanned_bundle_keeps_names_as_text_and_reports_what_is_missing(tmp_path):
    names = ["$open('x')", "@a #1", "Hüfte"]
    bundle, studies = semiseg.new(tmp_path / "bundle", classes=["background", *names]), tmp_path / "studies"
    assert read_class_names(bundle) == tuple(names)
    with pytest.raises(semiseg.InputError, match="Train first"):
        semiseg.predict(bundle, dataset_dir=write_studies(studies, 2))
    with pytest.raises(semiseg.InputError, match="Name the studies directory"):
        semiseg.train(bundle)
    with pytest.raises(semiseg.InputError, match="Submit one first"):
        semiseg.train(bundle, dataset_dir=studies)
    write_label(studies / "labels/final/s0.nii.gz", 0)
    semiseg.train(bundle, dataset_dir=studies, **SHORT_ROUND)
    assert ServedModel(bundle).get_current().plan.class_names == tuple(names)


@pytest.mark.parametrize("classes", ["", "a,A", "a,background", "background"])
def test_an_unplanned_bundle_needs_classes_that_slicer_can_submit(tmp_path, classes):
    with pytest.raises(semiseg.InputError, match="classes"):
        semiseg.new(tmp_path / "bundle", classes=classes)
    assert not (tmp_path / "bundle").exists()


def test_a_planned_bundle_is_not_planned_again(bundle, studies):
    before = (bundle / "configs/train.yaml").read_bytes()
    write_studies(studies.root, 8, 5, spacing=(2, 2, 2))
    complete_plan(bundle, studies)
    assert (bundle / "configs/train.yaml").read_bytes() == before


def test_assignments_persist_and_patients_stay_together(tmp_path):
    names = [f"patient{number}_{scan}" for number in range(12) for scan in "ab"]
    cases, studies = assign_patients([Case(name, tmp_path / name) for name in names], ()), Studies(tmp_path)
    for case in reversed(cases[::2]):
        studies.assign_subsets(cases, [case])
    assignments = studies.assign_subsets(cases, cases)
    validating = sorted(name for name in names if assignments[name] == "validation")
    assert validating == ["patient2_a", "patient2_b", "patient7_a", "patient7_b"]  # The tenth and fifth to be assigned.


def test_studies_that_the_weights_were_trained_on_do_not_validate(tmp_path):
    cases = assign_patients([Case(name, tmp_path / name) for name in "abcdef"], ())
    assignments = Studies(tmp_path).assign_subsets(cases, cases, trained_on=set("bcdef"))
    assert [name for name in assignments if assignments[name] == "validation"] == ["a"]


def test_a_round_logs_invalid_studies_and_trains_on_the_rest(bundle, studies, tmp_path):
    (studies.root / "broken.nii.gz").write_text("no scan")
    write_label(studies.labels / "s0.nii.gz", 0, values=(0, 1, 9))
    shutil.copy(studies.root / "s5.nii.gz", studies.root / "s5.nii")
    write_label(studies.labels / "s6_seg.nii.gz", 6)
    shutil.copy(studies.root / "s4.nii.gz", studies.root / "copy of the validation study.nii.gz")
    progress = train_round(bundle, studies, 1, tmp_path / "progress.json")
    exclusions = "".join(line for line in progress["log"] if line.startswith(("Left out", "Excluded")))
    assert all(name in exclusions for name in ("broken.nii.gz", "s0.nii.gz", "s5.nii", "copy of the", "s6_seg"))
    assert "Cases: 3 labelled, 2 unlabelled, 1 validation, 0 test." in progress["log"]
    assert (progress["epoch"], progress["total_epochs"]) == (1, 1)


@pytest.mark.parametrize(("before", "after", "is_installed"), [(1, 0, False), (0, 1, True), (1, 1, True)])
def test_new_weights_serve_unless_they_validate_worse(bundle, studies, before, after, is_installed):
    def predict_constant(network, class_index):
        """Only the logits' biases are left, so that the network predicts `class_index` everywhere."""
        with torch.no_grad():
            for value in network.parameters():
                value.copy_(torch.eye(3)[class_index] if value.shape == (3,) else 0 * value)
        return network

    change_weights(
        bundle,
        model=predict_constant(
            build_component("network", "inference", bundle, bundle_root=bundle), before
        ).state_dict(),
    )
    old = (bundle / "models/model.pt").read_bytes()
    handlers = {"train#handlers": [AtIteration(2, lambda trainer: predict_constant(trainer.network, after))]}
    run = semiseg.train(bundle, dataset_dir=studies.root, split="studies", **SHORT_ROUND | handlers)
    assert [dice > 0 for dice in read_json(run / "validation.json").values()] == [bool(before), bool(after)]
    assert (bundle / "models/model.pt").read_bytes() == ((run / "model.pt").read_bytes() if is_installed else old)


def test_an_interrupted_round_resumes_and_a_finished_one_is_followed_by_another(bundle, studies):
    def train(**overrides):
        return semiseg.train(bundle, dataset_dir=studies.root, split="studies", **SHORT_ROUND | overrides)

    old = (bundle / "models/model.pt").read_bytes()
    paused = train(pause_at=1)
    assert (bundle / "models/model.pt").read_bytes() == old
    assert train() == paused
    (first,) = {run.parent for run in bundle.glob("runs/*/model.pt")} - {paused}
    shutil.rmtree(first)  # Clearing out old rounds must not give the next round the last one's identity.
    assert train() != paused


def test_a_round_takes_the_recipe_of_the_weights(bundle, studies, tmp_path):
    shipped = copy_bundle(tmp_path / "shipped", "admt_la")

    def get_recipe(**overrides):
        return build_component(
            "settings", "train", shipped, dataset_dir=studies.root, split="studies", **overrides
        ).recipe

    assert get_recipe() == "paper"
    shutil.copy(bundle / "configs/metadata.json", shipped / "configs")
    shutil.copytree(bundle / "models", shipped / "models")
    assert (get_recipe(), get_recipe(recipe="paper")) == ("fast", "paper")


def test_the_bundles_patients_and_test_cases_hold_in_a_round(tmp_path):
    bundle, root = semiseg.new(tmp_path / "bundle", classes=CLASSES), write_studies(tmp_path / "studies", 8, 6)
    with (bundle / "configs/train.yaml").open("a") as config:
        config.write("patients: [[s0, s4], [s1, s7]]\n")
    complete_plan(bundle, Studies(root))
    assert read_bundle_patient_groups(bundle) == (("s0", "s4"), ("s1", "s7"))
    run = semiseg.train(bundle, dataset_dir=root, split="studies", test_cases="s1,elsewhere", **SHORT_ROUND)
    assert list(read_json(run / "settings.json")["cases"].values()) == [["s0", "s2", "s3", "s4"], ["s6"], ["s5"], []]
