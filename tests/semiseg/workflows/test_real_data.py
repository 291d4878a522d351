"""Tests on the real scans, in the directory that SEMISEG_DATA names."""

import re

import h5py
import nibabel
import numpy as np
import pytest

import semiseg
from common.datasets.published import splits
from tests.support import BUNDLES, TINY_SETTINGS, build_component, read_json, read_nifti, read_split, write_nifti

pytestmark = pytest.mark.slow


def read_subset(root, subset, fold=None):
    return read_split(root, fold=fold).subsets[{"train": "labeled", "val": "validation"}.get(subset, subset)]


def test_the_built_in_splits_are_the_published_lists(real_data):
    for dataset, folds in {"LA": (None, *range(5)), "ACDC": (None,)}.items():
        for fold in folds:
            for subset, names in splits.BUILT_IN_SPLITS[dataset]["standard" if fold is None else fold].items():
                file = f"{subset}.list" if fold is None else f"Flods/{subset}{fold}.list"
                assert (real_data / dataset / file).read_text().split() == names


def test_the_original_acdc_files_give_the_preprocessed_slices_and_labels(real_data):
    dataset = build_component("train#dataset", bundle="admt_acdc", dataset_dir=real_data)
    for subset in ("train", "val", "test"):
        cases = read_subset(real_data / "ACDC", subset)
        originals = dataset.load(read_subset(real_data / "ACDC_original", subset))
        for case, scan, original in zip(cases, dataset.load(cases), originals, strict=True):
            assert (original.name, original.fingerprint) == (scan.name, scan.fingerprint)
            with h5py.File(case.image) as file:
                for loaded in (scan, original):
                    assert (file["image"][()] == loaded.image[0].numpy().T).all()
                    assert (file["label"][()] == loaded.label[0].numpy().T).all()
    for patients, slices in {3: 68, 7: 136}.items():
        scans = dataset.load(read_split(real_data / "ACDC_original", "standard", None, patients).labeled)
        assert sum(scan.image.shape[-1] for scan in scans) == slices


def test_the_published_values_reach_the_network_and_the_duplicates_are_known(real_data):
    cases = read_subset(real_data / "LA", "train")
    scans = build_component("train#dataset", dataset_dir=real_data / "LA").load(cases)
    assert [line for line, scan in enumerate(scans, 1) if scan.published_id in splits.DUPLICATE_CASE_IDS] == [2, 43]
    for case, scan in zip(cases, scans, strict=True):
        with h5py.File(case.image) as file:
            assert (scan.image[0].numpy() == file["image"][()]).all()


def test_a_small_model_trains_scores_and_predicts_on_a_fold(real_data, bundle, tmp_path):
    small = {"patch_size": [64, 64, 48], "num_labeled": 16, "max_iterations": 2}
    summary = read_json(
        semiseg.train(bundle, dataset_dir=real_data / "LA", fold=1, **TINY_SETTINGS | small) / "summary.json"
    )
    assert (summary["num_cases"], summary["unit"], len(summary["notes"])) == (20, "voxel", 1)
    with h5py.File(read_subset(real_data / "LA", "test", 1)[0].image) as file:
        scan = write_nifti(tmp_path / "scan.nii", file["image"][()])
    assert read_nifti(semiseg.predict(bundle, dataset_dir=scan) / "scan.nii.gz").shape == read_nifti(scan).shape


@pytest.mark.parametrize(
    ("name", "dataset_name"), [("admt_acdc", "ACDC"), ("admt_acdc", "ACDC_original"), ("mcf_la", "LA")]
)
def test_the_shipped_weights_score_the_values_in_their_model_card(real_data, tmp_path, name, dataset_name):
    stated = re.search(r"Dice ([\d.]+), Jaccard ([\d.]+)", (BUNDLES / name / "docs/README.md").read_text("utf-8"))
    scores = semiseg.evaluate(semiseg.copy_bundle(name, tmp_path / name), dataset_dir=real_data / dataset_name)
    mean = read_json(scores / "summary.json")["mean"]
    assert [100 * mean["dice"], 100 * mean["jaccard"]] == pytest.approx(list(map(float, stated.groups())), abs=0.1)


def test_the_shipped_weights_segment_nifti_files_without_preparation(real_data, tmp_path):
    heart = read_subset(real_data / "ACDC_original", "test")[0]
    with h5py.File(read_subset(real_data / "LA", "test")[0].image) as file:
        atrium = write_nifti(tmp_path / "atrium.nii.gz", file["image"][()]), file["label"][()]
    for name, (scan, reference) in {"admt_acdc": (heart.image, read_nifti(heart.label)), "mcf_la": atrium}.items():
        mask = semiseg.predict(semiseg.copy_bundle(name, tmp_path / name), dataset_dir=scan) / scan.name
        assert nibabel.load(mask).shape == reference.shape
        true_positives = (read_nifti(mask) == reference) & (reference > 0)
        assert 2 * true_positives.sum() / (np.count_nonzero(read_nifti(mask)) + np.count_nonzero(reference)) > 0.8
