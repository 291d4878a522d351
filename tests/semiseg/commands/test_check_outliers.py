"""The warnings of `semiseg check` about cases that are unlike the rest of their dataset."""

import numpy as np
import pytest

import semiseg
from tests.support import write_nifti

GRID = np.indices((24, 24, 8))
AFFINE = np.array([[-0.8, 0, 0, 40], [0, -0.8, 0, 30], [0, 0, 5, -90], [0, 0, 0, 1]])


def create_label(index):
    """A large structure with the value 1 and a small one with the value 2."""
    label = np.zeros(GRID.shape[1:], np.uint8)
    label[5:13, 6 : 14 + index % 3, 2:6], label[15:18, 8:12, 3:6] = 1, 2
    return label


def create_image(label, index, is_ct=True):
    is_body = np.hypot(GRID[0] - 12, GRID[1] - 12) < 11
    image = np.array([20, 120, 220])[label] + np.random.default_rng(index).normal(0, 8, label.shape)
    return (np.where(is_body, image, -1000) if is_ct else (image + 40) * (1 + index / 3)).astype(np.float32)


@pytest.fixture
def check_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("semiseg.commands.check.MAX_OVERLAYS", 0)

    def write_and_check(images, labels, affines=None):
        for index, arrays in enumerate(zip(images, labels, strict=True)):
            for directory, array in zip(("images", "labels"), arrays, strict=True):
                write_nifti(tmp_path / directory / f"c{index}.nii", array, (affines or {}).get(index, AFFINE))
        findings = semiseg.check(tmp_path, tmp_path / "check")
        assert findings.faults == []
        return findings.warnings

    return write_and_check


@pytest.fixture
def labels():
    return [create_label(index) for index in range(6)]


@pytest.fixture
def images(labels):
    return [create_image(label, index) for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("is_ct", "scale", "offset"), [(True, 1, 1024), (True, 1 / 1300, 0.8), (False, 1, 1024), (False, 0.001, 0)]
)
def test_a_scan_with_another_intensity_scale_is_named(check_dataset, labels, is_ct, scale, offset):
    images = [create_image(label, index, is_ct) for index, label in enumerate(labels)]
    images[4] = images[4] * scale + offset
    (warning,) = check_dataset(images, labels)
    assert warning.startswith("c4: its intensity scale")


def test_ct_padding_is_not_another_intensity_scale(check_dataset, images, labels):
    images[2][:2] = -3024
    assert check_dataset(images, labels) == []


@pytest.mark.parametrize(
    ("affine", "expected"),
    [
        (np.eye(4), "c1, c5: its geometry is a placeholder"),
        (np.diag([-1.0, -1, 1, 1]), "c1, c5: its geometry is a placeholder"),
        (np.diag([0.1, 0.1, 0.1, 1]) @ AFFINE, "c1, c5: its geometry (a spacing of 0.08 mm and an extent of 4 mm)"),
    ],
)
def test_scans_with_another_geometry_are_named(check_dataset, images, labels, affine, expected):
    (warning,) = check_dataset(images, labels, {1: affine, 5: affine})
    assert warning.startswith(expected)


@pytest.mark.parametrize(("value", "complete_count", "names"), [(2, 2, "c2, c3, c4, c5"), (1, 5, "c5")])
def test_a_class_in_only_some_labels_is_reported(check_dataset, images, labels, value, complete_count, names):
    labels[complete_count:] = [label * (label != value) for label in labels[complete_count:]]
    (warning,) = check_dataset(images, labels)
    assert warning.startswith(f"{names}: class {value} is in only {complete_count} of 6 labels")
    assert "background" in warning


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0, 128, 255), "c4, c5: its label has the values [128, 255], but 4 other label(s) have [1, 2]"),
        ((0, 1, 4), "c4, c5: its label has the values [1, 4], but 4 other label(s) have [1, 2]"),
        ((0, 2, 1), "c4, c5: its label values 1 and 2 look exchanged"),
    ],
)
def test_two_conventions_of_label_values_are_reported(check_dataset, images, labels, values, expected):
    labels[4:] = [np.uint8(values)[label] for label in labels[4:]]
    (warning,) = check_dataset(images, labels)
    assert warning.startswith(expected)


@pytest.mark.parametrize(
    ("first_values", "class_contrast", "is_reported"),
    [((1, 1, 1), 0, True), ((1, 3, 6), 0, True), ((1, 1, 1), 80, False)],
)
def test_instance_numbers_are_distinguished_from_classes(check_dataset, first_values, class_contrast, is_reported):
    images, labels = [], []
    for count, first_value in enumerate(first_values, start=2):
        labels.append(label := np.zeros(GRID.shape[1:], np.uint8))
        for index in range(count):
            label[1 + 6 * index : 5 + 6 * index, 8:14, 2:6] = first_value + index
        noise = np.random.default_rng(count).normal(300, 10, label.shape)
        images.append((noise + 200 * (label > 0) + float(class_contrast) * label).astype(np.float32))
    warnings = check_dataset(images, labels)
    assert any("instance numbers" in warning and "binarize" in warning for warning in warnings) == is_reported
