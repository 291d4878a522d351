"""Grouping cases by patient: by their names, and by a table."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import semiseg
from common.datasets.case import Case, group_by_patient
from common.datasets.discovery import patients
from common.datasets.discovery.patients import assign_patients, collect_grouping_warnings, read_patient_groups
from tests.support import read_split

NAMES = ("ann", "bob", "cy", "dan", "eve", "flo")


def create_cases(template, patient_count, scan_count):
    """Return the cases of each patient. `template` has the patient `p` or `name`, its `site`, and the scan `s`."""
    return [
        [
            Case(str(path.with_suffix("")), path)
            for s in range(1, scan_count + 1)
            for path in [Path(template.format(p=p, s=s, name=NAMES[p % 6], site=NAMES[p % 3], serial=100 * p + s))]
        ]
        for p in range(patient_count)
    ]


def get_partition(groups):
    return sorted(sorted(case.name for case in group) for group in groups)


@pytest.mark.parametrize(
    ("template", "patient_count", "scan_count", "is_ambiguous"),
    [
        ("case{p:03}/case{p:03}_{s}.png", 10, 12, False),
        ("{name}/{serial}.jpg", 4, 40, True),
        ("{p:04}/{s}.png", 2, 30, True),
        ("{name}/slice_{s}.png", 2, 9, False),
        ("{site}/p{p}/{s}.png", 6, 12, False),
        ("p{p}/ct{s}/slice1.png", 3, 2, False),
        ("site/p{p}/visit{s}.nii", 2, 3, False),
        ("site{site[0]}/p{p}/visit{s}/ct.nii", 6, 2, False),
        ("{site}/p{p}/visit{s}/ct.nii", 6, 2, False),
        ("{site}/{p:04}/visit{s}.nii", 6, 2, False),
        ("visit{s}/p{p}.nii", 4, 3, False),
        ("NAME-{p:05}-{s:03}.nii", 5, 2, True),
        ("BraTS-GLI-{p:05}-{s:03}/t1.nii", 4, 3, True),
        ("case{p:03}_frame{s:02}.nii", 3, 4, False),
        ("case{p:03}_frame{s:02}.nii", 1, 30, False),
        ("{name}_visit{s}.nii", 2, 2, False),
        ("{name}/{s}.nii", 3, 20, True),
        ("case{p}.{s}.png", 10, 12, False),
        ("{p:03}.{s:02}.jpg", 2, 30, True),
        ("{name}.slice{s}.png", 3, 12, False),
        ("{name}/{s}.png", 2, 12, True),
        ("{name}/IM{s:04}.jpg", 2, 30, True),
        ("{name}/{serial}.png", 2, 30, True),
        ("2021-03-1{p}/{s}.png", 4, 12, True),
        ("2021-03-1{p}_slice{s}.png", 4, 12, False),
        ("K{p}_2021-03-1{s}.nii", 4, 2, True),
        ("OAS1_{p:04}_MR{s}.nii", 3, 2, True),
    ],
)
def test_scans_of_one_patient_are_grouped(template, patient_count, scan_count, is_ambiguous):
    expected = create_cases(template, patient_count, scan_count)
    cases = assign_patients([case for group in expected for case in group], ())
    assert get_partition(group_by_patient(cases).values()) == get_partition(expected)
    assert any("coarser grouping" in warning for warning in collect_grouping_warnings(cases)) == is_ambiguous


@pytest.mark.parametrize(
    "template",
    [
        "prostatex_{serial:04}.nii",
        "exam_{serial:03}.png",
        "frame{serial}.png",
        "liver_slice_{serial}.png",
        "BraTS2021_{serial:05}.nii",
        "task01_v2_{serial}.nii",
        "{name}_{s:03}.nii",
        "site{p}_{s:03}.nii",
        "hospital_{name[0]}/{s}.png",
        "{name}/IXI{serial}.nii",
        "1.3.6.{p}.{s}.mhd",
        "{p}.5T_scan{serial}.nii",
        "202{p}-{s:02}-14_scan.nii",
        "2021-03-1{p}_10-{s:02}-00.png",
        "2021031{p}_{s:03}.png",
        "1{p}.{s:02}.2021_scan.nii",
    ],
)
def test_numbered_cases_stay_separate_patients(template):
    cases = assign_patients([case for group in create_cases(template, 4, 10) for case in group], ())
    assert [case.patient for case in cases] == [case.name for case in cases]
    assert collect_grouping_warnings(cases) == []


@pytest.mark.parametrize("template", ["{0}/{0} ({1})", "{0}/{1}"])
@pytest.mark.parametrize(
    "classes", [("benign", "malignant"), ("benign", "malignant", "normal"), ("glioma", "no_tumor", "pituitary")]
)
def test_a_class_directory_is_not_a_patient(template, classes):
    names = [template.format(name, index) for name in classes for index in range(12)]
    assert [case.patient for case in assign_patients([Case(name, Path(f"{name}.png")) for name in names], ())] == names


def test_subset_directories_with_their_own_numbering_share_no_patient():
    names = [f"{subset}/{index:03}_img" for subset in ("train", "test") for index in range(4)]
    assert [case.patient for case in assign_patients([Case(name, Path(f"{name}.png")) for name in names], ())] == names


def test_a_table_overrides_an_ambiguous_grouping():
    cases = [case for group in create_cases("201{p}_{s}.nii", 3, 2) for case in group]
    cases = assign_patients(cases, [[case.name] for case in cases])
    assert (len(group_by_patient(cases)), collect_grouping_warnings(cases)) == (6, [])


@pytest.mark.parametrize("template", ["case{0:03}/case{0:03}_{1}", "K{0}/{1:02}"])
def test_no_slice_of_a_test_patient_is_trained_on(tmp_path, template):
    mask = np.pad(np.ones((4, 4), np.uint8), 2)
    for patient, index in np.ndindex(10, 9):
        stem = tmp_path / template.format(patient, index)
        stem.parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(np.random.default_rng(index).integers(0, 255, (8, 8), np.uint8)).save(f"{stem}.png")
        PIL.Image.fromarray(mask).save(f"{stem}_mask.png")
    split = read_split(tmp_path, split="patients")
    training, test = ({case.image.parent for case in cases} for cases in (split.labeled, split.test))
    assert (len(training), len(test), training & test) == (8, 2, set())


@pytest.mark.parametrize(
    "rows",
    [
        "case,patient\n001,007\n002,7\n003,70\n004, 7.0",
        "Cohort A\n\nPatient;Case\nAB 01;1\n ab1 ;2\nAB10;3\nAb\u00a0001;images\\004.NII",
    ],
)
def test_ids_in_a_table_may_differ_in_case_spaces_and_leading_zeros(tmp_path, rows):
    (tmp_path / "table.csv").write_text(rows, encoding="utf-8")
    cases = [Case(f"00{index}", tmp_path / f"00{index}.nii") for index in range(1, 5)]
    assert read_patient_groups(tmp_path / "table.csv", cases) == [["001", "002", "004"], ["003"]]


@pytest.mark.parametrize("stems", [("case1.", "case2."), ("ann/", "bob/")])
def test_slices_of_two_patients_are_split_by_patient(tmp_path, stems):
    for stem in stems:
        (tmp_path / f"{stem}0").parent.mkdir(exist_ok=True)
        for index in range(9):
            (tmp_path / f"{stem}{index}.png").touch()
            (tmp_path / f"{stem}{index}_mask.png").touch()
    split = read_split(tmp_path, fold=0)
    assert get_partition([split.labeled, split.test]) == [[f"{stem}{index}" for index in range(9)] for stem in stems]


def test_a_table_entry_that_fits_two_cases_is_rejected(tmp_path):
    (tmp_path / "table.csv").write_text("case,patient\n01,a\n1,b")
    with pytest.raises(semiseg.InputError, match="line 3: '1' matches 2 cases"):
        read_patient_groups(tmp_path / "table.csv", [Case(name, tmp_path / f"{name}.nii") for name in ("01", "001")])


def test_a_table_is_matched_in_a_linear_number_of_steps(tmp_path, monkeypatch):
    cases = [Case(f"c{index}", Path(f"c{index}.nii")) for index in range(300)]
    (tmp_path / "table.csv").write_text("case,patient\n" + "".join(f"c{i}.nii,{i // 2}\n" for i in range(300)))
    calls, normalize = [], patients.normalize
    monkeypatch.setattr(patients, "normalize", lambda *arguments: calls.append(1) or normalize(*arguments))
    groups = read_patient_groups(tmp_path / "table.csv", cases)
    assert [case.patient for case in assign_patients(cases, groups)] == [f"c{i - i % 2}" for i in range(300)]
    assert len(calls) < 20 * len(cases)
