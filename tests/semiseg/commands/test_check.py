"""The warnings and errors of `semiseg check`."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest

import semiseg
from tests.support import write_nifti, write_scans
from tests.synthetic_datasets import make_abdomen


def test_check_warns_about_suspicious_cases(tmp_path):
    def write_case(name, seed, change_image=lambda image: image, change_label=lambda label: label):
        image, label = make_abdomen(seed)
        write_nifti(tmp_path / "labels" / f"{name}.nii", change_label(label).astype(np.uint8), np.diag([2, 2, 2, 1]))
        return write_nifti(tmp_path / "images" / f"{name}.nii", change_image(image), np.diag([2, 2, 2, 1]))

    write_case("clean", 0)
    assert semiseg.check(tmp_path, tmp_path / "check").warnings == []
    write_case("duplicate", 0)
    write_case("flipped", 1, change_label=lambda label: label[..., ::-1])
    write_case("windowed", 2, change_image=lambda image: image.clip(-100, 100))
    write_case("empty", 3, change_label=lambda label: 0 * label)
    write_case("sparse", 4, change_label=lambda label: label * (np.arange(24) % 2))
    header = nibabel.load(path := write_case("header", 5), mmap=False)
    header.header.set_zooms((1, 1, 1))
    nibabel.save(header, path)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"1": "gland", "2": "cyst"}}))
    result = semiseg.check(tmp_path, tmp_path / "check")
    expected = [
        "clean and duplicate are the same scan",
        "empty: its label is empty",
        "flipped: its label looks flipped along axis 2",
        "header: its header's pixdim and affine give different spacings, and the affine was used",
        "no label contains the class 2 (cyst)",
        "sparse: its label is drawn only on every few slices",
        "windowed: many voxels have its maximum value",
    ]
    assert [warning[: len(start)] for warning, start in zip(sorted(result.warnings), expected, strict=True)] == expected
    assert result.faults == []
    assert result.page.read_text(encoding="utf-8").count("<img") == 7 * 3


def test_labels_with_value_1_in_some_files_and_255_in_others_are_an_error(tmp_path):
    write_scans(write_scans(tmp_path, values=(0, 1)), values=(0, 255), labeled=1)
    assert "with 255" in semiseg.check(tmp_path, tmp_path / "check").faults[0]


def test_a_patient_in_both_training_and_test_directories_is_an_error(tmp_path):
    for subset in ("train", "test"):
        write_scans(tmp_path / subset, labeled=1, total=1, name=f"sub-{{}}_{subset}")
    assert semiseg.check(tmp_path, tmp_path / "check").faults == ["sub-0 is in both test and training"]


@pytest.mark.parametrize("has_header_conflict", [False, True])
def test_only_a_header_warning_hides_plane_names_and_adds_an_overlay(tmp_path, monkeypatch, has_header_conflict):
    image, label = make_abdomen(0)
    for name in ("a", "b"):
        path = write_nifti(tmp_path / "images" / f"{name}.nii", image + ord(name), np.diag([2, 2, 2, 1]))
        for index in (1, 2):
            write_nifti(tmp_path / "labels" / f"{name}_mask_{index}.nii", np.uint8(label), np.diag([2, 2, 2, 1]))
        if has_header_conflict:
            scan = nibabel.load(path, mmap=False)
            scan.header.set_zooms((1, 1, 1))
            nibabel.save(scan, path)
    monkeypatch.setattr("semiseg.commands.check.MAX_OVERLAYS", 1)
    page = semiseg.check(tmp_path, tmp_path / "check").page.read_text(encoding="utf-8")
    assert "merged into one class" in page
    assert (page.count("<img"), "Axis 1" in page) == ((6, True) if has_header_conflict else (3, False))


@pytest.mark.parametrize(
    ("colours", "expected"),
    [([(255, 0, 0), (255, 255, 255)], []), ([(255, 0, 0), (0, 0, 0)], []), ([(0, 0, 0), (0, 0, 0)], ["case0, case1"])],
    ids=["red and blank", "red and black", "only black"],
)
def test_a_white_background_is_named_only_if_it_is_read_as_a_class(tmp_path, colours, expected):
    data = tmp_path / "data"  # The masks of numbered sibling directories, as pytest creates them, are compared.
    data.mkdir()
    disc = ((np.indices((32, 32)) - 12) ** 2).sum(0) < 40
    for seed, colour in enumerate(colours):
        image = np.random.default_rng(seed).integers(0, 100, disc.shape) + 120 * disc
        PIL.Image.fromarray(np.uint8(image)).save(data / f"case{seed}.png")
        PIL.Image.fromarray(np.uint8(np.where(disc[..., None], colour, 255))).save(data / f"case{seed}_mask.png")
    warnings = semiseg.check(data, tmp_path / "check").warnings
    assert [warning.partition(":")[0] for warning in warnings if "whole border" in warning] == expected
