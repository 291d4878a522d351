"""The labels that annotators submit, and their archive."""

import os

import nibabel
import numpy as np
import pytest

import semiseg
from common.datasets.case import Case
from common.datasets.loading import load_case
from semiseg.label.masks import archive_label, write_named_label
from tests.studies import (
    CLASSES,
    REORDERED_SEGMENTS,
    SWAPPED_CLASSES,
    make_study,
    read_aligned_mask,
    record_segments,
    write_reoriented_study,
)
from tests.support import build_component, read_json, write_nifti


def test_labels_from_the_stock_app_are_matched_by_name_even_when_only_the_names_change(bundle, studies):
    dataset = build_component("train#dataset", "train", bundle, dataset_dir=studies.root)
    case, truth = Case("s0", studies.root / "s0.nii.gz", studies.labels / "s0.nii.gz"), make_study(0)[1]
    assert np.array_equal(dataset.load([case])[0].native_label[0], truth)
    record_segments(studies.root, {"s0": REORDERED_SEGMENTS})
    assert np.array_equal(dataset.load([case])[0].native_label[0], SWAPPED_CLASSES[truth])


def test_a_submitted_label_is_stored_with_its_names_on_its_scans_grid(tmp_path):
    scan, stored_label = tmp_path / "scan.nii.gz", tmp_path / "label.nrrd"
    truth = write_reoriented_study(scan, 0)
    submitted = Case("s", scan, write_nifti(tmp_path / "in.nii.gz", SWAPPED_CLASSES[truth], nibabel.load(scan).affine))
    write_named_label(stored_label, submitted, REORDERED_SEGMENTS, CLASSES)
    assert np.array_equal(read_aligned_mask(stored_label, scan), truth)
    assert load_case(Case("s", scan, stored_label)).names == {1: "Bright", 2: "dark spot"}
    for label_info, reason in (
        (REORDERED_SEGMENTS[:1], "values \\[2\\], but class_names"),
        (["a"], "each with a name"),
    ):
        with pytest.raises(semiseg.InputError, match=f"The label of s: .*{reason}"):
            write_named_label(stored_label, submitted, label_info, CLASSES)


def test_a_replaced_label_is_kept_and_a_link_to_it_is_not_followed(studies, tmp_path):
    label, original = studies.labels / "s0.nii.gz", tmp_path / "original.nii.gz"
    label.rename(original)
    label.symlink_to(os.path.relpath(original, studies.labels))
    archive_label(studies, "s0", "final", {"client_id": "ann"})
    (archived,) = studies.state_directory.glob("replaced/*/s0.nii.gz")
    assert archived.read_bytes() == original.read_bytes()
    assert read_json(archived.with_name("s0.json")) == {"tag": "final", "client_id": "ann"}
    assert not os.path.lexists(label)
