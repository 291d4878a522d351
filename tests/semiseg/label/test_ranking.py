"""The order in which studies are offered, and their reservation."""

import csv
import json
import shutil
import time

import pytest

import semiseg
from semiseg.label import ranking
from semiseg.label.model import ServedModel
from semiseg.label.ranking import UncertaintyCache, reserve_study
from semiseg.label.studies import Studies, get_file_signature
from tests.studies import change_weights, write_reoriented_study
from tests.support import load_stored


def test_the_uncertainty_of_a_study_is_the_complement_of_its_quality_in_prediction(bundle, studies, tmp_path):
    scores = UncertaintyCache(tmp_path / "scores.json", studies, ServedModel(bundle))
    signature = get_file_signature(studies.root / "s6.nii.gz")
    released_entry = {"model": scores.served.get_current().digest, "file": signature, "uncertainty": 2}
    scores.path.write_text(json.dumps({"s6": released_entry}))
    scores.refresh_scores()
    masks = semiseg.predict(bundle, dataset_dir=studies.root / "s6.nii.gz")
    (row,) = csv.DictReader((masks / "quality.csv").read_text().splitlines())
    (sample,) = (sample for sample in scores.rank_studies() if sample["id"] == "s6")
    assert 0 < 1 - sample["uncertainty"] == pytest.approx(float(row["quality"]), abs=1e-4)


def test_scores_are_cached_until_the_model_or_the_scan_changes(bundle, studies, tmp_path, monkeypatch):
    values = iter([0.2, 0.9, 0.5, 0.1, 0.3, 0.6, 0.4])
    monkeypatch.setattr(ranking, "estimate_uncertainty", lambda model, image: next(values))
    (studies.root / "broken.nii.gz").write_text("no scan")

    def rank_studies(should_refresh=True):
        scores = UncertaintyCache(tmp_path / "scores.json", studies, ServedModel(bundle))
        if should_refresh:
            scores.refresh_scores()
        return [tuple(sample.values()) for sample in scores.rank_studies()]

    assert rank_studies() == rank_studies() == [("s6", 0.9, True), ("s7", 0.5, True), ("s5", 0.2, True)]
    write_reoriented_study(studies.root / "s6.nii.gz", 9)
    assert rank_studies() == [("s7", 0.5, True), ("s5", 0.2, True), ("s6", 0.1, True)]
    change_weights(
        bundle, model={name: 2 * value for name, value in load_stored(bundle / "models/model.pt")["model"].items()}
    )
    assert rank_studies(should_refresh=False)[0] == ("s7", 0.5, False)
    assert rank_studies() == [("s5", 0.6, True), ("s6", 0.4, True), ("s7", 0.3, True)]


def test_without_a_model_samples_come_in_the_order_of_select(bundle, studies, tmp_path):
    shutil.rmtree(bundle / "models")
    for index in range(3):
        write_reoriented_study(studies.root / f"t{index}.nii.gz", 20 + index)
    (studies.root / "broken.nii.gz").write_text("no scan")
    scores = UncertaintyCache(tmp_path / "scores.json", studies, ServedModel(bundle))
    expected = [path.name.removesuffix(".nii.gz") for path in semiseg.select(studies.root, 6)]
    assert [sample["id"] for sample in scores.rank_studies()] == expected
    assert sorted(expected) == ["s5", "s6", "s7", "t0", "t1", "t2"]


def test_a_study_goes_to_one_annotator_until_a_day_has_passed(tmp_path, monkeypatch):
    def request_study(annotator):
        return reserve_study(Studies(tmp_path), ["a", "b", "c"], annotator)

    annotators = ("user-xyz", "user-xyz", "ann", "user-xyz", "bob", "ann")
    assert list(map(request_study, annotators)) == [*"abc", None, None, "c"]
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert [request_study("bob"), request_study("eve")] == ["a", "b"]
