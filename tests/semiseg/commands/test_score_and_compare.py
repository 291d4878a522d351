"""The patients and the reference digests that `score` records and `compare` uses."""

import csv
import io
import json
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.stats import ttest_rel

import semiseg
from common.metrics.reference_digest import compute_reference_digest
from semiseg import InputError
from tests.support import read_case, read_rows, write_nifti
from tests.synthetic_datasets import write_h5

REFERENCE = np.zeros((12, 10, 8), np.uint8)
REFERENCE[2:8, 3:9, 1:4] = 1
REFERENCE[2:4, 3:5, 1] = 0


def score_masks(root, run, names, reference=REFERENCE, **options):
    """Score predictions whose overlap depends on the length of `run` and on the case."""
    for index, name in enumerate(names):
        write_nifti(root / f"{run}_references" / f"{name}.nii", reference)
        write_nifti(root / f"{run}_masks" / f"{name}.nii", np.roll(REFERENCE, len(run) * index % 5, 0))
    semiseg.score(root / f"{run}_masks", root / f"{run}_references", root / run, **options)
    return root / run


def convert_to_version_1(directory):
    """Rewrite the results as `score` of version 0.1 wrote them: without digests, and with each case as a patient."""
    rows = [row | {"patient": row["case"]} for row in read_rows(directory / "cases.csv")]
    with (directory / "cases.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [key for key in rows[0] if key != "reference"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    summary = json.loads((directory / "summary.json").read_text())
    del summary["patients_from_names"]
    (directory / "summary.json").write_text(json.dumps(summary | {"notes": []}))


def read_comparison(*runs):
    return list(csv.DictReader(io.StringIO(semiseg.compare(*runs, format="csv"))))


@pytest.mark.parametrize("old_run_count", [0, 1, 2])
@pytest.mark.parametrize("template", ["patient00{}_frame0{}", "case00{}_frame0{}", "NAME-0000{}-00{}"])
def test_three_patients_of_four_frames_are_three_patients(tmp_path, template, old_run_count):
    runs = [score_masks(tmp_path, run, [template.format(*ids) for ids in np.ndindex(3, 4)]) for run in ("a", "bb")]
    for run in runs[:old_run_count]:
        convert_to_version_1(run)
    first, second = read_comparison(*runs)
    assert (first["num_patients"], second["num_patients"], second["dice_low"]) == ("3", "3", "")
    assert ("coarser grouping" in first["notes"] + second["notes"]) == template.startswith("NAME")


def test_a_table_of_one_run_defines_the_patients_of_the_interval(tmp_path):
    names = [f"201{year}_{index}" for year, index in np.ndindex(3, 4)]
    lines = [f"{name},{'0' * (index % 2)}{index // 2}" for index, name in enumerate([*names, "unscored"])]
    (table := tmp_path / "patients.csv").write_text("\n".join(["case,patient", *lines]))
    runs = score_masks(tmp_path, "a", names), score_masks(tmp_path, "bb", names, patients=table)
    baseline, other = (
        np.reshape([float(row["dice"]) for row in read_rows(run / "cases.csv")], (6, 2)).mean(1) for run in runs
    )
    row = read_comparison(*runs)[1]
    assert row["num_patients"] == "6"
    expected = ttest_rel(other, baseline).confidence_interval()
    assert (float(row["dice_low"]), float(row["dice_high"])) == pytest.approx(expected)


@pytest.mark.parametrize("other", [np.roll(REFERENCE, 1, 2), REFERENCE * (np.arange(8) != 3).astype(np.uint8)])
def test_runs_with_different_references_are_not_compared(tmp_path, other):
    runs = score_masks(tmp_path, "a", "xy"), score_masks(tmp_path, "bb", "xy", other)
    with pytest.raises(InputError, match=r"(?s)different references.*x, class 1, differs"):
        semiseg.compare(*runs)
    convert_to_version_1(runs[0])
    assert read_comparison(*runs)[1]["num_patients"] == "2"


def test_the_digest_does_not_depend_on_the_format(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(REFERENCE[::-1].astype(np.float32)), tmp_path / "x.nrrd")
    write_h5(tmp_path / "x.h5", REFERENCE, REFERENCE.transpose(1, 0, 2))
    digests = set()
    for path in (write_nifti(tmp_path / "x.nii", REFERENCE), tmp_path / "x.nrrd", tmp_path / "x.h5"):
        semiseg.score(path, path, tmp_path / path.suffix[1:])
        digests.add(read_rows(tmp_path / path.suffix[1:] / "cases.csv")[0]["reference"])
    assert digests == {compute_reference_digest(REFERENCE > 0)}


def test_the_digest_is_equal_in_all_48_orientations_and_differs_between_masks():
    diagonal = np.eye(4, dtype=bool)[..., None].repeat(4, 2)
    masks = [REFERENCE > 0, diagonal, diagonal[[1, 0, 2, 3]]]  # The last two have equal voxel counts in all slices.
    orientations = list(product(permutations(range(3)), product((1, -1), repeat=3)))
    digests = [
        {compute_reference_digest(mask[::x, ::y, ::z].transpose(order)) for order, (x, y, z) in orientations}
        for mask in masks
    ]
    assert (list(map(len, digests)), len(set().union(*digests))) == ([1, 1, 1], 3)


@pytest.mark.slow
def test_training_evaluation_and_score_record_equal_digests(train, bundle, data, tmp_path):
    run = train()
    evaluation = semiseg.evaluate(bundle, dataset_dir=data, weights=run / "model.pt")
    for name, directory in product(("c5", "c6"), ("predictions", "references")):
        write_nifti(tmp_path / directory / f"{name}.nii", read_case(data, name)[1].T.astype(np.uint8))
    semiseg.score(tmp_path / "predictions", tmp_path / "references", tmp_path / "scores", unit="voxel")
    runs = run, evaluation, tmp_path / "scores"
    digests = [{row["case"]: row["reference"] for row in read_rows(directory / "cases.csv")} for directory in runs]
    assert digests[0] == digests[1] == digests[2]
    assert len(set(digests[0].values())) == 2
    assert [row["num_patients"] for row in read_comparison(*runs)] == ["2"] * 3
