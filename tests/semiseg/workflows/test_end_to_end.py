"""From a user's dataset directory to scores, a report and masks."""

import shutil

import nibabel
import numpy as np
import pytest

import semiseg
from semiseg import InputError
from tests.support import AFFINE, SHORT_RUN, read_json, read_nifti, read_rows, write_nifti, write_scans


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    scans = write_scans(root / "scans", labeled=8, total=10)
    bundle = semiseg.new(root / "bundle", scans, classes="wall,core")
    return (
        scans,
        bundle,
        semiseg.train(
            bundle,
            dataset_dir=scans,
            **SHORT_RUN
            | {"max_iterations": 100, "width": 8, "use_unlabeled": False, "learning_rate": 0.02, "dropout": 0},
        ),
    )


def test_three_steps_give_scores_a_report_and_masks(trained, tmp_path):
    scans, bundle, run = trained
    summary = read_json(run / "summary.json")
    assert (summary["num_cases"], summary["unit"], summary["classes"]["5"]["name"]) == (2, "mm", "core")
    assert summary["mean"]["dice"] > 0.4
    assert summary["notes"] == ["This run trained on labelled cases only."]
    assert f"<b>{summary['mean']['dice']:.4f}</b>" in (run / "report.html").read_text(encoding="utf-8")

    masks = semiseg.predict(bundle, dataset_dir=scans, uncertainty=True, precision="float32")
    assert sorted(path.name for path in masks.glob("*.nii.gz")) == [f"case{index}.nii.gz" for index in range(10)]
    mask, entropy = read_nifti(masks / "case9.nii.gz"), read_nifti(masks / "uncertainty" / "case9.nii.gz")
    assert (entropy.shape, np.unique(mask).tolist()) == (mask.shape, [0, 2, 5])
    assert 0 <= entropy.min() < entropy.max() <= np.log2(3) + 1e-6
    volume = next(row for row in read_rows(masks / "volumes.csv") if (row["case"], row["name"]) == ("case9", "core"))
    assert float(volume["volume_ml"]) == pytest.approx((mask == 5).sum() * 2 / 1000)

    evaluated = read_json(semiseg.evaluate(bundle, dataset_dir=scans, precision="float32") / "summary.json")
    assert evaluated["classes"] == summary["classes"]
    for name in read_json(run / "settings.json")["cases"]["test"]:
        shutil.copy(masks / f"{name}.nii.gz", tmp_path)
    assert semiseg.score(tmp_path, scans)["mean"] == pytest.approx(summary["mean"])


def test_a_reoriented_sheared_and_finer_scan_gets_the_same_mask_on_its_native_grid(trained, tmp_path):
    scans, bundle, _ = trained
    image = read_nifti(scans / "images" / "case9.nii.gz")
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1) + 0.01 * np.tri(3, k=-1), [5, 6, 7])
    reoriented = nibabel.Nifti1Image(image.repeat(2, 2), tilt).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(reoriented, tmp_path / "reoriented.nii")
    write_nifti(tmp_path / "plain.nii", image, AFFINE)
    masks = semiseg.predict(bundle, dataset_dir=tmp_path, precision="float32")
    mask = nibabel.load(masks / "reoriented.nii.gz")
    np.testing.assert_allclose(mask.affine, reoriented.affine, atol=1e-5)
    canonical, plain = nibabel.as_closest_canonical(mask).get_fdata(), read_nifti(masks / "plain.nii.gz").repeat(2, 2)
    assert (canonical == plain)[(plain > 0) | (canonical > 0)].mean() > 0.8


def test_predicting_among_the_scans_or_labels_overwrites_nothing(trained, tmp_path):
    scans, bundle = shutil.copytree(trained[0], tmp_path / "scans"), trained[1]
    before = {path: path.read_bytes() for path in scans.rglob("*.gz")}
    with pytest.raises(InputError, match="would overwrite it"):
        semiseg.predict(bundle, dataset_dir=scans / "images", output_dir=scans / "images")
    with pytest.raises(InputError, match="was not written by semiseg"):
        semiseg.predict(bundle, dataset_dir=scans / "images", output_dir=scans / "labels")
    assert all(path.read_bytes() == content for path, content in before.items())

    # The two new masks are not labels until someone has corrected them.
    with pytest.raises(InputError, match="no reference"):
        semiseg.score(semiseg.predict(bundle, dataset_dir=scans / "images" / "case9.nii.gz"), scans / "labels")
    assert "of which 8 labelled" in semiseg.check(scans, tmp_path / "check").overview["Scans"]
    corrected = write_nifti(
        scans / "labels" / "case9.nii.gz", read_nifti(scans / "labels" / "case0.nii.gz"), AFFINE
    ).read_bytes()
    with pytest.raises(InputError, match=r"case9\.nii\.gz was not written"):
        semiseg.predict(bundle, dataset_dir=scans / "images" / "case9.nii.gz", output_dir=scans / "labels")
    assert (scans / "labels" / "case9.nii.gz").read_bytes() == corrected
    assert "of which 9 labelled" in semiseg.check(scans, tmp_path / "check").overview["Scans"]


def test_volumes_of_earlier_masks_stay_in_the_table(trained, tmp_path):
    for name in ("case8", "case9", "case8"):
        semiseg.predict(trained[1], dataset_dir=trained[0] / "images" / f"{name}.nii.gz", output_dir=tmp_path)
    assert [row["case"] for row in read_rows(tmp_path / "volumes.csv")] == ["case9", "case9", "case8", "case8"]


def test_check_new_and_training_report_all_errors_at_once(trained, tmp_path):
    scans = write_scans(tmp_path / "scans")
    (scans / "images" / "case4.nii.gz").write_text("damaged")
    write_nifti(scans / "labels" / "case1.nii.gz", np.full((20, 18, 12), 0.5), AFFINE)
    shutil.copy(scans / "labels" / "case0.nii.gz", scans / "labels" / "other.nii.gz")
    before = {path: path.read_bytes() for path in scans.rglob("*.gz")}
    errors = semiseg.check(scans, tmp_path / "check").faults
    assert len(errors) == 3
    for command in (
        lambda: semiseg.new(tmp_path / "bundle", scans),
        lambda: semiseg.train(trained[1], dataset_dir=scans),
    ):
        with pytest.raises(InputError) as error:
            command()
        assert sorted(str(error.value).split("\n  ")[1:]) == sorted(errors)
    assert {path: path.read_bytes() for path in scans.rglob("*") if path.is_file()} == before
