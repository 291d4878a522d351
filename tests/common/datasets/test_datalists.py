"""Datalists and dataset.json: key spellings, folds, regions and modalities."""

import json

import pytest

from common.datasets.index import index_dataset
from common.datasets.splitting import HoldoutOptions, SplitOptions, select_test_cases, split_cases
from semiseg import InputError


def write_json(root, content, name="list.json"):
    (root / name).write_text(json.dumps(content))
    return root


def make_entry(name, image_key="image", label_key="label", **extra):
    return {image_key: f"imagesTr/{name}.nii", label_key: f"labelsTr/{name}.nii", **extra}


def write_decathlon(root, names="ab"):
    """Indexing this layout reads no file, so the files are empty."""
    for directory in ("imagesTr", "labelsTr"):
        (root / directory).mkdir()
        for name in names:
            (root / directory / f"{name}.nii").touch()
    return root


def get_subset_names(root, **settings):
    split = split_cases(index_dataset(root), SplitOptions(**settings))
    return ["".join(sorted(case.name for case in cases)) for cases in split.subsets.values()]


@pytest.mark.parametrize(
    ("subset_keys", "entry_keys"),
    [(("Training", "valid", "TEST"), ("Image", "Label")), (("train_set", "Validation ", "testFiles"), ("img", "seg"))],
)
@pytest.mark.parametrize("has_directories", [False, True])
def test_keys_in_another_spelling_are_honoured(tmp_path, subset_keys, entry_keys, has_directories):
    content = {key: [make_entry(name, *entry_keys)] for key, name in zip(subset_keys, "abc", strict=True)}
    write_json(write_decathlon(tmp_path, "abc") if has_directories else tmp_path, content)
    assert get_subset_names(tmp_path) == ["a", "", "b", "c"]
    assert index_dataset(tmp_path).warnings == []


@pytest.mark.parametrize(
    ("content", "kind", "key"),
    [
        ({"training": [make_entry("a")], "holdout": [make_entry("b")]}, "errors", "holdout"),
        ({"training": [make_entry("a"), make_entry("b", label_key="lable")]}, "errors", "lable"),
        ({"training": [make_entry("a", weight=2)]}, "warnings", "weight"),
        ({"training": [make_entry("a")], "spacing": [1, 1, 3]}, "warnings", "spacing"),
    ],
)
def test_an_unknown_key_is_named(tmp_path, content, kind, key):
    index = index_dataset(write_json(tmp_path, content))
    assert len(index.errors + index.warnings) == 1
    assert repr(key) in getattr(index, kind)[0]


def test_a_mask_key_beside_label_is_no_label_in_any_entry(tmp_path):
    entries = [make_entry("a", mask="brain_a.nii"), {"image": "b.nii", "mask": "brain_b.nii"}]
    index = index_dataset(write_json(tmp_path, {"training": entries}))
    assert [case.label for case in index.cases] == [tmp_path / "labelsTr/a.nii", None]
    assert (index.errors, "'mask'" in index.warnings[0]) == ([], True)


@pytest.mark.parametrize(("stored", "listed"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_a_path_in_another_unicode_normalisation_is_found(tmp_path, stored, listed):
    write_json(write_decathlon(tmp_path, [stored]), {"training": [make_entry(listed)]})
    (case,) = index_dataset(tmp_path / "list.json").cases
    assert [file.exists() for file in case.files] == [True, True]


def test_dataset_json_is_found_in_any_letter_case(tmp_path):
    write_json(write_decathlon(tmp_path), {"labels": {"gland": 1}}, "Dataset.JSON")
    assert index_dataset(tmp_path).class_names == {1: "gland"}


def test_a_repeated_key_is_rejected(tmp_path):
    (tmp_path / "list.json").write_text('{"training": ["a.nii"], "training": ["b.nii"]}')
    with pytest.raises(InputError, match="'training' occurs twice"):
        index_dataset(tmp_path)


def test_an_entry_can_name_its_patient(tmp_path):
    entries = [make_entry("a", patient_id=7), make_entry("b", Subject="7"), make_entry("c", patient_id=8)]
    first, second, third = index_dataset(write_json(tmp_path, {"training": entries})).cases
    assert first.patient == second.patient != third.patient


@pytest.mark.parametrize("has_directories", [False, True])
@pytest.mark.parametrize(
    ("key", "folds"), [("fold", [0, 0, 1, 1, 6, -1]), ("Fold", ["0", 0.0, "1", 1.0, 6, float("nan")])]
)
def test_fold_selects_the_entries_of_that_fold(tmp_path, has_directories, key, folds):
    entries = [make_entry(name, **{key: fold}) for name, fold in zip("abcdef", folds, strict=True)]
    write_json(write_decathlon(tmp_path, "abcdef") if has_directories else tmp_path, {"training": entries})
    assert get_subset_names(tmp_path, fold=0) == ["cdef", "", "", "ab"]
    assert get_subset_names(tmp_path, fold=6) == ["abcdf", "", "", "e"]
    assert {case.name for case in select_test_cases(index_dataset(tmp_path), HoldoutOptions(fold=1)).test} == {"c", "d"}
    with pytest.raises(InputError, match=r"folds \[0, 1, 6\] \(got 2\)"):
        get_subset_names(tmp_path, fold=2)


def test_a_patient_in_two_folds_is_rejected(tmp_path):
    write_json(tmp_path, {"training": [make_entry(f"sub-01_ses-{fold}", fold=fold) for fold in (0, 1)]})
    with pytest.raises(InputError, match="sub-01 is in both fold 0 and another fold"):
        get_subset_names(tmp_path, fold=0)


@pytest.mark.parametrize("prefix", ["../raw", "$RAW_DIRECTORY"])
def test_the_dataset_key_of_nnunet_defines_the_cases(tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("RAW_DIRECTORY", str(tmp_path / "raw"))
    cases = {name: {"images": [f"{prefix}/{name}/t1.nii", f"{prefix}/{name}/t2.nii"]} for name in ("x", "y")}
    cases["x"]["label"] = f"{prefix}/x/truth.nii"
    (root := tmp_path / "Dataset001").mkdir()
    index = index_dataset(write_json(write_decathlon(root), {"dataset": cases}, "dataset.json"))
    assert [case.name for case in index.cases] == ["x", "y"]
    assert [[file.resolve().relative_to(tmp_path).as_posix() for file in case.files] for case in index.cases] == [
        ["raw/x/t1.nii", "raw/x/t2.nii", "raw/x/truth.nii"],
        ["raw/y/t1.nii", "raw/y/t2.nii"],
    ]
    assert "dataset.json does not list them" in index.warnings[0]


def test_a_case_name_outside_the_output_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="relative path without"):
        index_dataset(write_json(tmp_path, {"dataset": {"../x": {"images": ["a.nii"]}}}))


@pytest.mark.parametrize(
    ("labels", "order", "expected", "warning"),
    [
        (
            {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]},
            [1, 2, 3],
            {1: "whole without core", 2: "core without enhancing", 3: "enhancing"},
            "whole [1, 2, 3], core [2, 3] are not classes",
        ),
        (
            {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2, "ignore": 4},
            [1, 3, 2],
            {1: "kidney without masses", 2: "tumor", 3: "masses without tumor", 4: "ignore"},
            "kidney [1, 2, 3], masses [2, 3] are not classes",
        ),
        ({"lung": [1, 2]}, [1], {1: "lung 1", 2: "lung 2"}, "lung [1, 2]"),
        ({"background": 0.0, "gland": 1.0, "ignore": 2.0}, None, {1: "gland", 2: "ignore"}, None),
        ({"0": "background", "1.0": "gland", "2.0": "cyst"}, None, {1: "gland", 2: "cyst"}, None),
        (["background", "gland"], None, {1: "gland"}, None),
        ({"gland": 1, "cyst": 2.5}, None, {1: "gland"}, "'cyst': 2.5"),
    ],
)
def test_label_values_are_named_by_dataset_json(tmp_path, labels, order, expected, warning):
    description = {"labels": labels, "regions_class_order": order}
    index = index_dataset(write_json(write_decathlon(tmp_path), description, "dataset.json"))
    assert index.class_names == expected
    assert [warning in message for message in index.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ({"channel_names": {"1": "PET", "0": "CT"}}, True),
        ({"Modality": {"0": "ct"}}, True),
        ({"modality": "CT", "validation": [make_entry("a")], "training": [make_entry("b")]}, True),
        ({"channel_names": {"0": "T2", "1": "CT"}}, False),
        ({"channel_names": {"0": "zscore"}}, None),
        ({}, None),
    ],
)
def test_the_modality_of_the_first_channel_is_exposed(tmp_path, description, expected):
    assert index_dataset(write_json(write_decathlon(tmp_path), description, "dataset.json")).is_ct is expected


def write_splits(root, directories, channel, splits):
    for directory, suffix in zip(directories, (channel, ""), strict=True):
        (root / directory).mkdir()
        for name in "abcdef":
            (root / directory / f"{name}{suffix}.nii").touch()
    return write_json(root, [{"train": list(train), "val": list(val)} for train, val in splits], "splits_final.json")


@pytest.mark.parametrize(("directories", "channel"), [(("imagesTr", "labelsTr"), "_0000"), (("images", "labels"), "")])
def test_fold_selects_a_fold_of_splits_final(tmp_path, directories, channel):
    write_splits(tmp_path, directories, channel, [("bcde", "af"), ("af", "bcde")])
    assert get_subset_names(tmp_path, fold=0) == ["bcde", "", "", "af"]
    assert get_subset_names(tmp_path, fold=1) == ["af", "", "", "bcde"]


@pytest.mark.parametrize(
    ("splits", "message", "expected_folds"),
    [
        ([("cdef", "ab"), ("bdef", "ac")], "a.nii is in", {}),
        ([("abcdef", "z")], "'z' matches 0 cases", {}),
        ([("bcd", "a")], "omits 2 labelled cases", {"a": 0}),
    ],
)
def test_a_problem_in_splits_final_is_named(tmp_path, splits, message, expected_folds):
    index = index_dataset(write_splits(tmp_path, ("images", "labels"), "", splits))
    assert (message in index.warnings[0], index.folds) == (True, expected_folds)
