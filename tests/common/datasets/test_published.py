"""The published datasets' layouts and splits, on synthetic data."""

import shutil

import numpy as np
import pytest
import torch

import semiseg
from common.datasets.published.slice_order import orient_label
from common.datasets.synthetic import make_phantom
from common.io.image import Image
from semiseg import InputError
from tests.support import (
    TINY_SETTINGS,
    build_component,
    copy_bundle,
    have_same_weights,
    read_json,
    read_nifti,
    read_split,
    write_list,
    write_nifti,
)
from tests.synthetic_datasets import make_abdomen, write_dicom, write_h5, write_nrrd

PANCREAS_FILES = {
    "Pancreas_h5/image{:04d}_norm.h5": "image{:04d}",
    "data/data{:04d}_norm.h5": "data{:04d}",
    "{:04d}.h5": "{:04d}.h5",
    "PANCREAS_{:04d}.h5": "PANCREAS_{:04d}.h5",
}
TINY_3D = TINY_SETTINGS | {"patch_size": [16, 16, 16], "max_iterations": 2}


def touch_files(root, pattern, numbers):
    for number in numbers:
        (root / pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
        (root / pattern.format(number)).touch()
    return root


def get_scan_numbers(cases):
    return [int(case.name[-4:]) for case in cases]


def write_pancreas_lists(root, entry="{:04d}"):
    for subset, listed in {"train": (1, 2, 3), "test": (4,)}.items():
        for name in (f"{subset}.list", f"Flods/{subset}0.list"):
            write_list(root / name, " ".join(map(entry.format, listed)))


@pytest.mark.parametrize("withdrawn", [(), (25, 70)])
def test_pancreas_without_lists_has_the_published_splits_minus_the_withdrawn_scans(tmp_path, withdrawn):
    root = touch_files(tmp_path, "{:04d}.h5", set(range(1, 83)) - set(withdrawn))
    split = read_split(root, "standard", None, 6)
    assert (get_scan_numbers(split.labeled), len(split.unlabeled), len(split.test)) == (
        [57, 18, 62, 31, 20, 17],
        55,
        19,
    )
    assert "PANCREAS_0025 and PANCREAS_0070 are left out" in split.notes[0]
    coranet = read_split(root, "coranet", None, 12)
    assert (get_scan_numbers(coranet.labeled), len(coranet.unlabeled), len(coranet.test)) == (
        list(range(1, 13)),
        50,
        18,
    )
    tested = [number for fold in range(4) for number in get_scan_numbers(read_split(root, "folds", fold, 12).test)]
    assert sorted(tested) == [number for number in range(1, 83) if number not in (25, 70)]
    assert read_split(root, "folds", None, 12) == read_split(root, "standard", 0, 12)


def test_coranets_unlabelled_list_gives_no_labels(tmp_path):
    root = touch_files(tmp_path, "{:04d}.h5", range(1, 5))
    for name, entries in {"train_lab": "0001.h5", "train_unlab": "0002.h5 0003.h5", "test": "0004.h5"}.items():
        write_list(root / f"{name}.txt", entries)
    assert list(map(get_scan_numbers, read_split(root, "coranet", None, 1).subsets.values())) == [[1], [2, 3], [], [4]]
    with pytest.raises(InputError, match="listed as unlabelled"):
        read_split(root, "coranet", None, 2)


def test_a_trained_patient_is_rejected_in_another_copy_with_other_crops(tmp_path):
    for copy, crop in {"one": np.s_[:], "other": np.s_[1:]}.items():
        for number in range(1, 5):
            write_h5(
                tmp_path / copy / f"{number:04d}.h5", *(array[crop] for array in make_abdomen(number, (20, 20, 18)))
            )
    write_pancreas_lists(tmp_path / "one")
    write_list(tmp_path / "other" / "test.list", "0004 0002")
    bundle = copy_bundle(tmp_path / "bundle", "admt_pancreas")
    semiseg.train(bundle, dataset_dir=tmp_path / "one", **TINY_3D)
    with pytest.raises(InputError, match=r"leakage:\n  PANCREAS_0002 is of a patient whose label[^\n]*$"):
        semiseg.evaluate(bundle, dataset_dir=tmp_path / "other")


def test_an_incomplete_copy_or_two_datasets_are_reported(tmp_path):
    with pytest.raises(InputError, match="contains no scans"):
        read_split(tmp_path, "standard", None, 1)
    with pytest.raises(InputError, match=r"built-in standard lists.*\n  'PANCREAS_0057' has no scan"):
        read_split(touch_files(tmp_path, "{:04d}.h5", range(1, 57)), "standard", None, 1)
    with pytest.raises(InputError, match="are both PANCREAS_0001"):
        read_split(touch_files(tmp_path, "other/{:04d}.h5", [1]), "standard", None, 1)
    with pytest.raises(InputError, match="holds LA and Pancreas-CT"):
        read_split(touch_files(tmp_path, "{}/mri_norm2.h5", [1]), "standard", None, 1)


@pytest.mark.parametrize("name", ["mcf_pancreas", "admt_pancreas"])
def test_each_preprocessed_pancreas_layout_trains_the_same_model(tmp_path, name):
    runs = []
    for index, (file, entry) in enumerate(PANCREAS_FILES.items()):
        root = tmp_path / f"data{index}"
        for number in range(1, 5):
            image, label = make_abdomen(number, (20, 20, 18))
            write_h5(root / file.format(number), image, label.astype(float if index == 0 else np.uint8))
        write_pancreas_lists(root, entry)
        runs.append(semiseg.train(copy_bundle(root / ".bundle", name), dataset_dir=root, **TINY_3D))
    assert all(have_same_weights(runs[0], run) for run in runs[1:])
    assert "PANCREAS_0004" in (runs[0] / "cases.csv").read_text()


@pytest.mark.parametrize("name", ["mcf_pancreas", "admt_pancreas"])
@pytest.mark.slow
def test_original_pancreas_trains_the_same_model_in_either_label_slice_order(tmp_path, name):
    runs = []
    for order in (1, -1):
        root = tmp_path / f"data{order}"
        for number in range(1, 5):
            image, label = make_abdomen(number)
            write_dicom(root / "Pancreas-CT" / f"PANCREAS_{number:04d}" / "study" / "series", image, (2, 2, 2.5))
            affine = np.eye(4)
            affine[:3, 3] = 100 * number * order
            write_nifti(root / "labels" / f"label{number:04d}.nii.gz", label[..., ::order], affine)
        write_pancreas_lists(root)
        runs.append(semiseg.train(copy_bundle(tmp_path / f"bundle{order}", name), dataset_dir=root, **TINY_3D))
    assert have_same_weights(*runs)
    assert "cropped around its label" in read_json(runs[0] / "summary.json")["notes"][0]

    split = read_split(root, "standard", None, 2)
    labeled, unlabeled = build_component("train#dataset", bundle=name, normalization="none", dataset_dir=root).load(
        [split.labeled[0], split.unlabeled[0]]
    )
    assert labeled.image[labeled.label == 1].median() == pytest.approx(110, abs=15)
    assert labeled.label.sum() == pytest.approx(label.sum() * 2 * 2 * 2.5, rel=0.05)
    assert labeled.label.flip(1).nonzero()[:, 1].min() == 25
    assert (unlabeled.label, unlabeled.image.shape) == (None, labeled.image.shape)


@pytest.mark.parametrize("flips", [(), (2,), (0, 1), (0, 1, 2)])
def test_a_label_is_oriented_to_match_the_scan_edges(tmp_path, flips):
    image, label = make_abdomen(0)
    assert np.array_equal(orient_label(Image(image, None, (2, 2, 2)), np.flip(label, flips), tmp_path), label)


def test_an_ambiguous_slice_order_is_an_error_unless_the_file_name_states_it(tmp_path):
    image, label = make_abdomen(0)
    mirrored = np.where(label | label[..., ::-1], 110, -90) + np.random.default_rng(0).normal(0, 20, label.shape)
    for ambiguous in (mirrored, np.random.default_rng(0).normal(0, 50, label.shape)):
        scan = Image(ambiguous, None, (2, 2, 2))
        with pytest.raises(InputError, match="slice order cannot be established"):
            orient_label(scan, label, tmp_path / "label0001.nii.gz")
        assert np.array_equal(orient_label(scan, label, tmp_path / "label0001_ascending.nii.gz"), label)
        assert np.array_equal(orient_label(scan, label, tmp_path / "label0001_descending.nii.gz"), label[..., ::-1])
    assert np.array_equal(orient_label(Image(image), label[:, ::-1], tmp_path / "label0001_ascending.nii"), label)
    with pytest.raises(InputError, match="its size is"):
        orient_label(Image(image), label[..., 1:], tmp_path)


def test_original_la_is_z_scored_whole_and_then_cropped(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (300, 320, 20))
    label = np.zeros_like(image)
    label[90:210, 140:180, 5:15] = 255
    for name, array in {"lgemri": image, "laendo": label, "lawall": 255 - label}.items():
        write_nrrd(tmp_path / "Training Set" / "ID" / f"{name}.nrrd", array)
    write_list(tmp_path / "train.list", "ID")
    (scan,) = build_component("train#dataset", dataset_dir=tmp_path).load(
        read_split(tmp_path, "standard", None, 1).labeled
    )
    crop = np.s_[90 - 15 : 210 + 15, 160 - 56 - 15 : 160 + 56 + 15]
    np.testing.assert_allclose(scan.image[0], ((image - image.mean()) / image.std())[crop], atol=1e-5)
    assert np.array_equal(scan.label[0], label[crop] // 255)
    assert scan.spacing_mm == (0.625,) * 3


@pytest.fixture
def acdc(tmp_path):
    """Both layouts of four patients, with their auxiliary files."""
    for number in range(1, 5):
        patient = f"patient{number:03d}"
        for listed, frame in ((1, number), (2, 12)):
            (image,), label = make_phantom(10 * number + listed, (28, 24, 4), 1, 4)
            image, directory = image.astype(np.int16), tmp_path / "original" / "training" / patient
            write_nifti(directory / f"{patient}_frame{frame:02d}.nii.gz", image)
            write_nifti(directory / f"{patient}_frame{frame:02d}_gt.nii.gz", label)
            (directory / f"{patient}_4d.nii.gz").touch()
            scaled = ((image - image.min()) / np.ptp(image)).astype(np.float32)
            write_h5(tmp_path / "h5" / "data" / f"{patient}_frame{listed:02d}.h5", scaled.T, label.T)
            write_h5(
                tmp_path / "h5" / "data/slices" / f"{patient}_frame{listed:02d}_slice_1.h5", scaled.T[0], label.T[0]
            )
    for layout in ("original", "h5"):
        for subset, patients in {"train": (3, 1, 2), "test": (4,)}.items():
            names = [f"patient{number:03d}_frame0{frame}" for number in patients for frame in (1, 2)]
            write_list(tmp_path / layout / f"{subset}.list", " ".join(names))
    return tmp_path / "original", tmp_path / "h5"


def test_both_acdc_layouts_give_one_model_and_one_mask(acdc, tmp_path):
    original, h5 = acdc
    bundle = copy_bundle(tmp_path / "bundle", "admt_acdc")
    runs = [semiseg.train(bundle, dataset_dir=root, **TINY_SETTINGS | {"num_labeled": 1}) for root in acdc]
    assert have_same_weights(*runs)
    assert (runs[0] / "cases.csv").read_text() == (runs[1] / "cases.csv").read_text()
    assert read_json(runs[0] / "settings.json")["cases"]["labeled"] == ["patient003_frame01", "patient003_frame02"]

    scans = original / "training/patient004/patient004_frame12.nii.gz", h5 / "data/patient004_frame02.h5"
    one, other = (read_nifti(next(semiseg.predict(bundle, dataset_dir=scan).glob("*.nii.gz"))) for scan in scans)
    assert one.shape == (28, 24, 4)
    assert np.array_equal(one, other.T)
    masks = semiseg.predict(bundle, dataset_dir=scans[1])
    assert semiseg.score(masks, h5)["mean"] == pytest.approx(
        semiseg.score(masks / "patient004_frame02.nii.gz", scans[1])["mean"]
    )

    shutil.copy(original / "train.list", original / "test.list")
    with pytest.raises(InputError, match="whose label these weights were trained on"):
        semiseg.evaluate(bundle, dataset_dir=original)


def test_new_keeps_a_published_split_and_splits_an_incomplete_dataset_by_patient(acdc, tmp_path):
    (acdc[1] / "train.list").unlink()
    settings = {"max_iterations": 2, "width": 2}
    for root, expected in zip(acdc, ([6, 0, 0, 2], [8, 0, 0, 0]), strict=True):
        assert semiseg.check(root, tmp_path / "check").overview["Layout"] == "ACDC"
        run = semiseg.train(semiseg.new(tmp_path / f"{root.name}_bundle", root), dataset_dir=root, **settings)
        assert list(map(len, read_json(run / "settings.json")["cases"].values())) == expected


def test_a_patient_in_training_and_test_is_rejected(acdc):
    write_list(acdc[1] / "train.list", "patient001_frame01 patient004_frame01")
    write_list(acdc[1] / "test.list", "patient004_frame02")
    with pytest.raises(InputError, match="patient004 is in both training and test"):
        read_split(acdc[1], "standard", None, 1)


def test_mcf_runs_on_acdc_from_a_copied_or_an_overridden_bundle(acdc, tmp_path):
    swapped = {"train#trainer#_target_": "mcf_la.MCFTrainer", "networks": ["unet", "vnet"]}
    for bundle, settings in (
        (semiseg.copy_bundle("mcf_acdc", tmp_path / "copied"), {}),
        (copy_bundle(tmp_path / "swapped", "admt_acdc"), swapped),
    ):
        run = semiseg.train(bundle, dataset_dir=acdc[1], **TINY_SETTINGS | settings)
        assert read_json(run / "settings.json")["unlabeled_weight"] == 0.1
        assert torch.load(run / "model.pt")["plan"]["patching"] == "resize"
        assert list(read_json(semiseg.evaluate(bundle, dataset_dir=acdc[1]) / "summary.json")["classes"]) == [
            "1",
            "2",
            "3",
        ]
