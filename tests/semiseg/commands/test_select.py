"""Tests of `semiseg select`."""

import csv
import json
import sys

import numpy as np
import pytest

import semiseg
from common.datasets.case import Case
from common.datasets.selection import describe_scan, select_cases
from common.datasets.synthetic import make_phantom
from semiseg.__main__ import main
from tests.support import write_nifti

ROWS, COLUMNS, _ = np.indices((16, 16, 4))
PATTERNS = {"left": ROWS < 5, "disc": (ROWS - 8) ** 2 + (COLUMNS - 8) ** 2 < 20, "stripes": COLUMNS % 4 < 2}


@pytest.fixture
def scans(tmp_path):
    """Three groups of similar scans, of which "disc" is the largest, and a scan of noise."""
    random = np.random.default_rng(0)
    for (name, pattern), count in zip(PATTERNS.items(), (4, 6, 4), strict=True):
        for index in range(count):
            write_nifti(tmp_path / f"scans/images/{name}{index}.nii", random.normal(pattern * 1.0, 0.1))
    write_nifti(tmp_path / "scans/images/noise0.nii", random.exponential(size=(40, 9, 4)))
    return tmp_path / "scans"


def get_groups(paths):
    return [path.stem[:-1] for path in paths]


def test_each_group_is_selected_before_an_outlier_or_a_second_member(scans, monkeypatch, capsys):
    selected = semiseg.select(scans, 3)
    assert get_groups(selected)[0] == "disc"
    assert sorted(get_groups(selected)) == sorted(PATTERNS)
    monkeypatch.setattr(sys, "argv", ["semiseg", "select", str(scans), "--count", "2"])
    monkeypatch.setattr("semiseg.__main__.install_exception_hook", lambda: None)
    main()
    assert capsys.readouterr().out.splitlines() == list(map(str, selected[:2]))


def test_a_group_with_a_label_is_not_selected_again(scans):
    write_nifti(scans / "labels/disc0.nii", PATTERNS["disc"].astype(np.uint8))
    assert sorted(get_groups(semiseg.select(scans, 2))) == ["left", "stripes"]


def test_a_patient_is_selected_again_only_after_all_others(scans, tmp_path):
    names = [path.stem for path in (scans / "images").iterdir()]
    table = tmp_path / "patients.csv"
    table.write_text("\n".join(["case,patient", *(f"{name},{'A' if name != 'noise0' else 'B'}" for name in names)]))
    assert get_groups(semiseg.select(scans, 3, patients=table))[:2] == ["disc", "noise"]


def test_the_patient_of_a_test_case_is_never_selected(scans, tmp_path):
    for name in ("left", "disc"):
        write_nifti(scans / f"labels/{name}0.nii", PATTERNS[name].astype(np.uint8))
    content = {
        "training": [
            {"image": "images/left0.nii", "label": "labels/left0.nii"},
            *map("images/disc{}.nii".format, (1, 2)),
        ],
        "test": [{"image": "images/disc0.nii", "label": "labels/disc0.nii"}],
    }
    (scans / "list.json").write_text(json.dumps(content))
    (table := tmp_path / "patients.csv").write_text("case,patient\nleft0,A\ndisc0,B\ndisc1,B\ndisc2,C")
    assert [path.stem for path in semiseg.select(scans / "list.json", 2, patients=table)] == ["disc2"]


def test_unreadable_scans_are_skipped_and_a_shortfall_is_reported(scans, caplog):
    (scans / "images/broken.nii").write_text("no scan")
    assert len(set(semiseg.select(scans, 99))) == 15
    assert "broken.nii" in caplog.text
    assert "count is 99, but only 15" in caplog.text
    with pytest.raises(semiseg.InputError, match="count: expected an integer"):
        semiseg.select(scans, 0)
    with pytest.raises(semiseg.InputError, match=r"No unlabelled scan can be used:\n.*broken\.nii"):
        semiseg.select(scans / "images/broken.nii", 1)


def test_a_descriptor_is_independent_of_the_axis_order_and_the_intensity_scale(tmp_path):
    (image,), _ = make_phantom(0, (14, 12, 10), 1, 2)
    original = write_nifti(tmp_path / "a.nii", image)
    changed = write_nifti(tmp_path / "b.nii", 50 * image.T[::-1] + 7, np.eye(4)[:, [2, 1, 0, 3]] * (-1, 1, 1, 1))
    one, other = (np.concatenate(describe_scan(Case("", path))) for path in (original, changed))
    assert one == pytest.approx(other, abs=0.002)


def test_a_near_duplicate_of_a_difficult_scan_is_passed_over(scans):
    cases = [Case(path.stem, path) for path in sorted((scans / "images").iterdir())]
    quality = {case.name: 0.9 for case in cases} | {"left0": 0.3, "left1": 0.35, "stripes2": 0.5}
    selected = select_cases(cases, {case.name: describe_scan(case) for case in cases}, 2, quality)
    assert [case.name for case in selected] == ["left0", "stripes2"]


def test_with_a_model_the_scan_of_lowest_quality_comes_first(weights_3d, bundle, tmp_path):
    for seed in range(10, 16):
        write_nifti(tmp_path / f"scans/s{seed}.nii", make_phantom(seed, (14, 12, 10), 1, 2)[0][0])
    masks = semiseg.predict(bundle, weights=weights_3d, dataset_dir=tmp_path / "scans")
    rows = csv.DictReader((masks / "quality.csv").read_text().splitlines())
    expected = min(rows, key=lambda row: float(row["quality"]))["case"]
    assert [path.stem for path in semiseg.select(tmp_path / "scans", 1, weights_3d)] == [expected]
