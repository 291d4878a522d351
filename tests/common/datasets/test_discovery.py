"""Dataset directories: layouts, pairing, patients and splits."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.datasets.case import Case
from common.datasets.discovery.patients import read_patient_groups
from common.datasets.index import DatasetIndex, find_scans, index_dataset
from common.datasets.splitting import SplitOptions, split_cases
from semiseg import InputError
from tests.support import read_split, write_nifti
from tests.synthetic_datasets import make_abdomen, write_dicom, write_h5, write_itk

IMAGE, LABEL = make_abdomen(0, (14, 12, 10))


def write_files(root, files):
    """Write the semicolon-separated `files` below `root`. An asterisk denotes a mask."""
    for name in files.split(";"):
        path, array = root / name.strip(" *"), LABEL if "*" in name else IMAGE
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            write_dicom(path, array, suffix="")
        elif ".nii" in path.name.lower() and path.name[0] != ".":
            suffix = path.name[path.name.lower().index(".nii") :].lower()
            write_nifti(path.with_name(f"new{suffix}"), array).rename(path)
        elif path.suffix == ".nrrd":
            write_itk(path, array, (1, 1, 1))
        else:
            path.write_text("junk")
    return root


def describe_cases(root):
    index = index_dataset(root)
    assert index.errors == []
    return {
        case.name: (
            len(case.images),
            list(dict(case.structures)) or (case.label and case.label.relative_to(root).as_posix()),
        )
        for case in index.cases
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("images/a.nii; images/b.nii; labels/a.nrrd*", {"a": (1, "labels/a.nrrd"), "b": (1, None)}),
        ("imagesTr/a.nii; imagesTs/b.nii; labelsTr/a.nii*", {"a": (1, "labelsTr/a.nii"), "b": (1, None)}),
        (
            "imagesTr/a.nii; imagesTs/a.nii; labelsTr/a.nii*; labelsTs/a.nii*",
            {"imagesTr/a": (1, "labelsTr/a.nii"), "imagesTs/a": (1, "labelsTs/a.nii")},
        ),
        (
            "imagesTr/a_1_0000.nii; imagesTr/a_2_0000.nii; labelsTr/a_1.nii*",
            {"a_1": (1, "labelsTr/a_1.nii"), "a_2": (1, None)},
        ),
        (
            "imagesTr/a_0000.nii; imagesTr/a_0001.nii; imagesTr/b_0000.nii; imagesTr/b_0001.nii; labelsTr/a.nii*",
            {"a": (2, "labelsTr/a.nii"), "b": (2, None)},
        ),
        (
            "images/c_0000.nii; images/c_0001.nii; labels/c_0000.nii*",
            {"c_0000": (1, "labels/c_0000.nii"), "c_0001": (1, None)},
        ),
        ("a.nii; b.nii; labels/final/a.nii*; labels/original/b.nii*", {"a": (1, "labels/final/a.nii"), "b": (1, None)}),
        ("a.nii; labels/original/a.nii*", {"a": (1, None)}),
        (
            "a.nii; a_seg.nii*; b.nii; b.seg.nrrd*; c.nii",
            {"a": (1, "a_seg.nii"), "b": (1, "b.seg.nrrd"), "c": (1, None)},
        ),
        (
            "volume-1.nii; segmentation-1.nii*; volume-11.nii",
            {"volume-1": (1, "segmentation-1.nii"), "volume-11": (1, None)},
        ),
        ("AB_01.nii; GT_02.nii; x_no_mask.nii", {"AB_01": (1, None), "GT_02": (1, None), "x_no_mask": (1, None)}),
        ("Seg/images/a.nii; Seg/labels/a.nii*", {"a": (1, "Seg/labels/a.nii")}),
        ("train_images/a.nii; train_masks/a.nii*", {"train_images/a": (1, "train_masks/a.nii")}),
        ("ct/a.nii; ct/b.nii; labels/a.nii*", {"ct/a": (1, "labels/a.nii"), "ct/b": (1, None)}),
        (
            "raw/c1.nii; raw/c2.nii; manual/c1.nii*; manual/c2.nii*",
            {f"raw/c{n}": (1, f"manual/c{n}.nii") for n in (1, 2)},
        ),
        ("labeled/c1.nii; labeled/c1_liver.nii*", {"c1": (1, "labeled/c1_liver.nii")}),
        (
            "sub-1/anat/sub-1_T1w.nii; derivatives/labels/sub-1/anat/sub-1_T1w_seg.nii*",
            {"sub-1/anat/sub-1_T1w": (1, "derivatives/labels/sub-1/anat/sub-1_T1w_seg.nii")},
        ),
        (
            "a_t1.nii; a_T2.nii; a_seg.nii*; b_t1.nii; overview.nii",
            {"a": (2, "a_seg.nii"), "b": (1, None), "overview": (1, None)},
        ),
        ("img/img01.nii; label/label01.nii*", {"img01": (1, "label/label01.nii")}),
        ("p1/ct.nii; p1/mask.nii*; p2/ct.nii", {"p1/ct": (1, "p1/mask.nii"), "p2/ct": (1, None)}),
        (
            "p1/imaging.nii; p1/segmentation.nii*; p2/imaging.nii",
            {"p1/imaging": (1, "p1/segmentation.nii"), "p2/imaging": (1, None)},
        ),
        ("p1/ct.nii; p1/liver.nii*; p2/ct.nii", {"p1/ct": (1, "p1/liver.nii"), "p2/ct": (1, None)}),
        (
            "p1/ct.nii; p1/segmentations/liver.nii*; p1/segmentations/kidney_left.nii*; p2/ct.nii; p2/liver.nii*",
            {"p1/ct": (1, ["kidney_left", "liver"]), "p2/ct": (1, ["liver"])},
        ),
        ("a.nii; a_liver.nii*; a_spleen.nii*; b.nii", {"a": (1, ["liver", "spleen"]), "b": (1, None)}),
        ("images/a.nii; labels/a/liver.nii*; labels/a/spleen.nii*", {"a": (1, ["liver", "spleen"])}),
        ("images/a.nii; labels/liver/a.nii*; labels/spleen/a.nii*", {"a": (1, ["liver", "spleen"])}),
        (
            "p1/p1_t1.nii; p1/p1_t2.nii; p1/p1_seg.nii*; p2/p2_t1.nii; p2/p2_t2.nii",
            {"p1/p1": (2, "p1/p1_seg.nii"), "p2/p2": (2, None)},
        ),
        (
            "images/p1/study/; images/p2/study/; labels/p1.nii*",
            {"p1/study": (1, "labels/p1.nii"), "p2/study": (1, None)},
        ),
        (
            "labelled/images/a.nii; labelled/labels/a.nii*; unlabelled/b.nii",
            {"a": (1, "labelled/labels/a.nii"), "b": (1, None)},
        ),
        (
            "Images/Zoe\u0308 1.5.NII.GZ; Labels/zoë 1.5.nii.gz*; ._x.nii.gz; Images/.DS_Store; desktop.ini",
            {"Zoe\u0308 1.5": (1, "Labels/zoë 1.5.nii.gz")},
        ),
    ],
)
def test_layouts_are_paired_without_a_flag(tmp_path, files, expected):
    assert describe_cases(write_files(tmp_path, files)) == expected
    assert [case.name for case in find_scans(tmp_path, index_dataset(tmp_path).channel_names)[0]] == list(expected)


def test_hdf5_without_a_label_is_unlabelled(tmp_path):
    write_h5(tmp_path / "a.h5", IMAGE, LABEL)
    write_h5(tmp_path / "b.h5", IMAGE)
    assert describe_cases(tmp_path) == {"a": (1, "a.h5"), "b": (1, None)}


@pytest.mark.parametrize(
    ("files", "channels", "expected"),
    [
        ("a_0000.nii; a_0001.nii", ["0000", "0001"], [["a_0000", "a_0001"]]),
        ("a_0000.nii; a_0001.nii", ["0000"], [["a_0000"], ["a_0001"]]),
        ("n_T1.nii; n_flair.nii; n_t2.nii", ["t2", "t1"], [["n_t2", "n_T1"], ["n_flair"]]),
        ("scan_1.nii; scan_2.nii", ["t1", "t2"], [["scan_1"], ["scan_2"]]),
    ],
)
def test_files_are_joined_only_into_the_channels_that_the_model_has(tmp_path, files, channels, expected):
    cases, _ = find_scans(write_files(tmp_path, files), channels)
    assert sorted([path.stem for path in case.images] for case in cases) == sorted(expected)


def test_a_constant_scan_does_not_classify_similarly_named_files_as_masks(tmp_path):
    write_nifti(write_files(tmp_path, "p1/pet.nii; p2/ct.nii; p2/pet.nii") / "p1/ct.nii", 0 * IMAGE)
    assert len(find_scans(tmp_path, ())[0]) == 4


def test_a_split_that_directories_or_dataset_json_declare_is_kept(tmp_path):
    def get_subset_names(root):
        return [sorted(case.name[-1] for case in cases) for cases in read_split(root).subsets.values()]

    pairs = "train/a", "train/b", "val/c", "test/d"
    assert get_subset_names(
        write_files(tmp_path / "one", ";".join(f"{name}.nii; {name}_seg.nii*" for name in pairs))
    ) == [["a", "b"], [], ["c"], ["d"]]
    root = write_files(tmp_path / "other", ";".join(f"imagesTr/{name}.nii; labelsTr/{name}.nii*" for name in "abc"))
    subsets = {"training": "a", "val": "b", "test": "c"}
    entries = {
        subset: [{"image": f"imagesTr/{name}.nii", "label": f"labelsTr/{name}.nii"}] for subset, name in subsets.items()
    }
    (root / "dataset.json").write_text(json.dumps(entries))
    assert get_subset_names(root) == [["a"], [], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"image": "a.nii", "seg": "m.nii", "gt": "n.nii"}], "exactly one of them 'label'"),
        ([{"image": name, "label": "m.nii"} for name in "ab"], "more than one case"),
        ([{"label": "m.nii"}], "each with an image"),
    ],
)
def test_an_invalid_datalist_is_rejected(tmp_path, entries, message):
    (tmp_path / "list.json").write_text(json.dumps({"training": entries}))
    with pytest.raises(InputError, match=message):
        index_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.nii; labels/a.nii*; labels/b.nii*", "b.nii: is a label with no scan"),
        ("images/a_1.nii; labels/a_1_2.nii*", "is a label with no scan"),
        ("a.nii; a_seg.nii*; a_mask.nii*", "are labels of one scan"),
        ("a.nii; a_liver_seg.nii*; b.nii; b_spleen_seg.nii*", "unclear whether they show one structure"),
        ("c1_1.nii; c1_2.nii; c1_seg.nii*", "could be the label of"),
        ("imagesTr/a.nii; imagesTs/b.nii; labelsTr/b.nii*", "is a label with no scan"),
        ("p1/ct.nii; p2/ct_seg.nii*", "is a label with no scan"),
        ("images/a.nii; labels/a.mnc", "a.mnc: is a label in an unsupported format"),
    ],
)
def test_a_mask_without_exactly_one_matching_scan_is_an_error(tmp_path, files, message):
    assert message in "".join(index_dataset(write_files(tmp_path, files)).errors)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_datalist_gives_labels_subsets_and_class_names(tmp_path, encoding):
    write_files(tmp_path, "x/t1.nii; y/t1.nii; z/t1.nii; é/t1.nii; m.nii*; n.nii*")
    datalist = {
        "labels": {"0": "background", "1": "gland"},
        "training": [{"image": "./x/t1.nii", "label": "m.nii"}, {"image": "y\\t1.nii"}],
        "validation": [{"image": str(tmp_path / "z/t1.nii"), "label": "n.nii"}],
        "test": ["é/t1.nii"],
    }
    (tmp_path / "list.json").write_text(json.dumps(datalist, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    for root in (tmp_path, tmp_path / "list.json"):
        assert [[case.name for case in cases] for cases in read_split(root).subsets.values()] == [
            ["x/t1"],
            ["y/t1", "é/t1"],
            ["z/t1"],
            [],
        ]
        assert index_dataset(root).class_names == {1: "gland"}


def test_a_datalist_with_one_patient_in_training_and_test_is_rejected(tmp_path):
    first, second = ([{"image": f"sub-01_ses-{visit}.nii", "label": f"m{visit}.nii"}] for visit in (1, 2))
    (tmp_path / "list.json").write_text(json.dumps({"training": first, "test": second}))
    with pytest.raises(InputError, match="sub-01 is in both training and test"):
        read_split(tmp_path)


@pytest.mark.parametrize(
    ("files", "patients"),
    [
        ("patient001_frame01.nii; patient001_frame12.nii; patient002_frame01.nii", "patient001 patient001 patient002"),
        ("sub-01_ses-1.nii; sub-01_ses-2.nii; sub-010_ses-1.nii", "sub-010 sub-01 sub-01"),
        ("ann/2020.nii; ann/2021.nii; bob/2020.nii; cy/2020.nii", "ann ann bob cy"),
        ("data/a/v1/ct.nii; data/a/v2/ct.nii; data/b/v1/ct.nii; data/c/v1/ct.nii", "a a b c"),
        ("patient01_a.nii; Patient_1_b.nii; patient10.nii", "patient_1 patient_1 patient10"),
        ("test/1.nii; train/2.nii; train/3.nii; val/4.nii", "test/1 train/2 train/3 val/4"),
        ("siteA/1.nii; siteA/2.nii; siteB/1.nii", "siteA/1 siteA/2 siteB/1"),
    ],
)
def test_scans_are_grouped_by_their_names(tmp_path, files, patients):
    assert [case.patient for case in index_dataset(write_files(tmp_path, files)).cases] == patients.split()


def test_dicom_is_grouped_by_its_patient_id_unless_groups_override_it(tmp_path):
    for name, patient in {"a": "X1", "b": "X2", "c": "X1"}.items():
        write_dicom(tmp_path / name, IMAGE, PatientID=patient)
    assert [case.patient for case in index_dataset(tmp_path).cases] == ["X1", "X2", "X1"]
    assert [case.patient for case in index_dataset(tmp_path, [["a", "b"]]).cases] == ["a", "a", "a"]
    assert [case.patient for case in index_dataset(tmp_path, [["a"], ["c"]]).cases] == ["a", "X2", "c"]
    assert index_dataset(tmp_path, [["a", "gone"]], allow_missing=True).cases
    for name in "de":
        write_dicom(tmp_path / name, IMAGE, PatientID="Anonymous")
    assert [case.patient for case in index_dataset(tmp_path).cases[3:]] == ["d", "e"]


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na,1\nb,2\nc,1\n",
        '\ufeffPatient;Case\r\n1;"a"\r\n2; b\r\n1;c.nii.gz\r\n;\r\n',
        "case\tpatient\na\t1\nb\t2\nc\t1",
    ],
)
def test_patient_tables_are_read_in_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert read_patient_groups(tmp_path / "table.csv", [Case(name, tmp_path / f"{name}.nii") for name in "abc"]) == [
        ["a", "c"],
        ["b"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,1", "first line"), ("case,patient\nx,1", "'x' matches 0 cases"), ("case,patient\na,1\na,2", "one patient")],
)
def test_an_invalid_patient_table_is_rejected(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_patient_groups(tmp_path / "table.csv", [Case("a", tmp_path / "a.nii")])


def make_split(labeled, unlabeled=3, **settings):
    """Each patient has two scans, of which only the first can have a label."""
    cases = [
        Case(
            f"{number}-{visit}",
            Path(f"{number}-{visit}"),
            "label" if number < labeled and not visit else None,
            str(number),
        )
        for number in range(labeled + unlabeled)
        for visit in (0, 1)
    ]
    return split_cases(DatasetIndex("", cases), SplitOptions(**settings))


@given(st.integers(5, 30))
def test_folds_test_each_labelled_patient_once_and_never_train_on_them(labeled):
    tested = []
    for fold in range(5):
        split = make_split(labeled, fold=fold)
        held_out = {case.patient for case in split.test}
        assert not held_out & {case.patient for case in split.labeled + split.unlabeled}
        assert len(split.labeled + split.unlabeled) == 2 * (labeled + 3 - len(held_out))
        assert not any(case.label for case in split.unlabeled)
        tested += held_out
    assert sorted(map(int, tested)) == list(range(labeled))


@pytest.mark.parametrize(
    ("labeled", "settings", "counts"),
    [
        (1, {}, [1, 7, 0, 0]),
        (7, {}, [7, 13, 0, 0]),
        (8, {}, [6, 12, 0, 2]),
        (8, {"fold": "all"}, [8, 14, 0, 0]),
        (8, {"num_labeled": 2}, [2, 16, 0, 2]),
        (3, {"test_cases": "0-0", "validation_cases": ["1-0"]}, [1, 7, 1, 1]),
    ],
)
def test_subset_sizes_follow_the_options(labeled, settings, counts):
    assert [len(cases) for cases in make_split(labeled, **settings).subsets.values()] == counts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_labeled": 4}, "there are 3 labelled"),
        ({"fold": 3}, "folds 0 to 2"),
        ({"test_cases": "9-0"}, "'9-0' matches 0 cases"),
        ({"test_cases": "0-1"}, "have no label"),
        ({"test_cases": "0-0", "validation_cases": "0-0"}, "test patient too"),
    ],
)
def test_an_impossible_split_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        make_split(3, **settings)
