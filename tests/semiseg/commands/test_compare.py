"""Tests of `semiseg compare`, and of the reader of run directories."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from common.base.errors import InputError
from common.schemas.results import read_run, read_run_record, read_summary
from semiseg.commands.compare.comparison import compare

BASELINE = np.array([0.70, 0.62, 0.81, 0.55, 0.77, 0.68, 0.73, 0.60])
METHOD = np.array([0.74, 0.69, 0.80, 0.63, 0.80, 0.74, 0.75, 0.66])


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, dice, summary=None, trained=True, **settings):
    """`dice` is by case, or by case and class. Case `p_1` belongs to patient `p`, and None is a false positive."""
    dice = dice if isinstance(dice, dict) else {f"p{index}": value for index, value in enumerate(dice)}
    (directory := Path(name)).mkdir()
    classes, table = {}, [["case", "class", "dice", "jaccard", "hd95", "asd", "unit", "status", "patient"]]
    for key, value in dice.items():
        case, label = key if isinstance(key, tuple) else (key, 1)
        status, value = ("invented", 0) if value is None else ("found", float(value))
        scores = [value, value / (2 - value), 10 * (1 - value), 1 - value]
        classes.setdefault(str(label), []).append(scores)
        table.append([case, label, *scores, "mm", status, case.split("_")[0] if trained else case])
    with (directory / "cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows(table)

    def compute_means(rows):
        return dict(zip(table[0][2:6], np.mean(rows, axis=0).tolist(), strict=True))

    values = {"mean": compute_means([np.mean(rows, axis=0) for rows in classes.values()]), "unit": "mm"}
    values["classes"] = {
        label: {"mean": compute_means(rows), "num_cases": len(rows)} for label, rows in classes.items()
    }
    if trained:
        values |= {"method": "MCF", "protocol": "fast"}
        record = {"identity": name, "iterations": 100, "output_dir": name, "fold": None, "seed": 0, "weights": None}
        record |= {"use_unlabeled": True, "plan": {"width": 8}, "cases": {"labeled": ["x"], "unlabeled": ["y", "z"]}}
        (directory / "settings.json").write_text(json.dumps(record | settings))
    (directory / "summary.json").write_text(json.dumps(values | (summary or {})))
    return directory


def read_comparison(*runs):
    return list(csv.DictReader(io.StringIO(compare(*runs, format="csv"))))


def get_numbers(row, measure, *columns):
    return [float(row[f"{measure}_{column}"]) for column in columns]


def test_folds_are_combined_into_scipys_paired_interval():
    folds = np.array_split(np.arange(8), 5)
    runs = [
        write_run(f"{name}{k}", {f"p{i}": dice[i] for i in fold}, fold=k, use_unlabeled=name == "b", iterations=90 + k)
        for name, dice in (("a", BASELINE), ("b", METHOD))
        for k, fold in enumerate(folds)
    ]
    first, second = read_comparison(*runs)
    for measure, scale in (("dice", 1), ("hd95", -10)):
        expected = [
            scale * np.mean(METHOD - BASELINE),
            *ttest_rel(scale * METHOD, scale * BASELINE).confidence_interval(),
        ]
        assert get_numbers(second, measure, "difference", "low", "high") == pytest.approx(expected)
    means = [BASELINE[fold].mean() for fold in folds]
    assert get_numbers(first, "dice", "mean", "sd") == pytest.approx([np.mean(means), np.std(means, ddof=1)])
    assert (first["num_runs"], first["num_patients"], first["dice_difference"]) == ("5", "8", "")
    assert (first["setting.use_unlabeled"], first["iterations"]) == ("False", "90; 91; 92; 93; 94")
    assert "Dice is higher than A's" in compare(*runs)
    assert "Dice is lower than A's" in compare(*runs[::-1])


def test_a_patient_counts_once_however_many_scans_classes_and_seeds():
    cases = [("p_1", 1), ("p_1", 2), ("p_2", 1), ("q_1", 1)]
    base = write_run("base", dict.fromkeys(cases, 0.5), trained=False)  # It does not know the patients.
    one = write_run("one", dict(zip(cases, [0.6, 0.8, 0.9, 0.4], strict=True)))
    two = write_run("two", dict(zip(cases, [0.4, 0.6, 0.7, 0.4], strict=True)), seed=1)
    row = read_comparison(base, one, two)[1]
    # p has (0.6 + 0.8) / 2 = 0.7, and q 0.4.
    assert (row["num_patients"], float(row["dice_difference"])) == ("2", pytest.approx((0.2 - 0.1) / 2))
    assert get_numbers(row, "class_2_dice", "mean", "sd") == pytest.approx([0.7, 0.02**0.5])


@pytest.mark.parametrize("count", [4, 5])
def test_an_interval_needs_five_patients_not_five_scans(count):
    scans = [
        {f"p{i}_{scan}": value for i, value in enumerate(dice[:count]) for scan in "12"} for dice in (BASELINE, METHOD)
    ]
    row = read_comparison(write_run("a", scans[0]), write_run("b", scans[1], use_unlabeled=False))[1]
    assert (row["dice_low"] == "") == ("needs 5 patients" in row["notes"]) == (count == 4)


def test_markdown_of_a_worked_example():
    a = write_run("a", [0.5] * 5, use_unlabeled=False)
    b = write_run("b", [0.4, 0.5, 0.6, 0.7, 0.8], {"notes": ["A duplicate."]})
    text = " ".join(compare(a, b).split())
    assert "| B | MCF | 1 | 5 | 0.6000 |" in text
    assert "| B − A | 5 | +0.1000 (−0.0963 to +0.2963) |" in text  # 0.1 ± 2.776 × 0.1581 / √5
    assert "| use_unlabeled | False | True |" in text
    assert "| B | b | | 0 | 100 | 1 | 2 | 0.6000 |" in text
    assert "- B: The interval includes 0" in text
    assert text.endswith("- B: A duplicate.")


def test_execution_settings_do_not_split_a_group():
    execution_settings = {
        "device": "cuda",
        "precision": "bfloat16",
        "pause_at": 5,
        "checkpoint_seconds": 1,
        "cache_dir": "c",
    }
    runs = (
        write_run("a", BASELINE, weights="x.pt"),
        write_run("b", METHOD, seed=1, weights="y.pt", **execution_settings),
    )
    assert [row["num_runs"] for row in read_comparison(*runs)] == ["2"]
    assert "Difference" not in compare(*runs)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"plan": {"width": 16}}, "plan.width"),
        ({"components": {"transforms": [{"prob": 0.5}]}}, "components.transforms.0.prob"),
        ({"weights": "start.pt"}, "weights"),
        ({"summary": {"protocol": "paper"}}, "protocol"),
        ({"summary": {"method": "AD-MT"}}, "method"),
        ({"summary": {"method": "MCF", "protocol": "fast", "subnet": "vnet"}, "trained": False}, "subnet"),
    ],
)
def test_only_the_settings_that_differ_are_shown(change, key):
    _, row = read_comparison(write_run("a", BASELINE), write_run("b", METHOD, seed=1, **change))
    assert [column for column in row if column.startswith("setting.")] == [f"setting.{key}"]


@pytest.mark.parametrize("trained", [False, True])
def test_runs_that_are_not_repeats_form_separate_groups(trained):
    _, row = read_comparison(write_run("a", BASELINE, trained=trained), write_run("b", METHOD, trained=trained))
    assert ("differ in their data" in row["notes"]) == trained


def test_false_positives_lower_the_score_without_counting_as_different_cases():
    row = read_comparison(write_run("a", {"p": 0.8}), write_run("b", {"p": 0.8, ("p", 2): None, "empty": None}))[1]
    assert float(row["dice_difference"]) == pytest.approx(-0.4)
    assert "1 of the patients, with empty references" in row["notes"]


def test_incomparable_runs_raise_input_error():
    a = write_run("a", {"p_1": 0.5, "q_1": 0.6})
    (write_run("unfinished", METHOD) / "summary.json").unlink()
    moved = write_run("moved", {"p_1": 0.5, "q_1": 0.6}) / "cases.csv"
    moved.write_text(moved.read_text().replace("found,q", "found,p"))
    for other, cause in [
        (write_run("voxels", {"p_1": 0.5, "q_1": 0.6}, {"unit": "voxel"}), "in mm, and voxels in voxels"),
        (
            write_run("few", {"p_1": 0.5}, use_unlabeled=False),
            "(?s)differ in use_unlabeled.*q_1, class 1, is only in A",
        ),
        (write_run("empty", METHOD, {"classes": {}}), "rows of class 1 disagree"),
        ("moved", "q_1 belongs to p"),
        ("unfinished", "The run is unfinished"),
        (a.absolute(), "the same run"),
        (shutil.copytree(a, "copy"), "the same run"),
        ("nowhere", "not a directory"),
        (".", "not a directory of runs"),
    ]:
        with pytest.raises(InputError, match=cause):
            compare(a, other)
    with pytest.raises(InputError, match="at least two"):
        compare(a)
    with pytest.raises(InputError, match="format: expected"):
        compare(a, a, format="pdf")


@pytest.mark.parametrize("name", ["summary.json", "settings.json", "cases.csv"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda text: b"", lambda text: b"[]", lambda text: b"\xff\x00", lambda text: text[: len(text) // 2]],
    ids=["empty", "wrong_type", "binary", "truncated"],
)
def test_error_names_the_corrupt_file(name, corrupt):
    path = write_run("b", METHOD) / name
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{name} cannot be used"):
        compare(write_run("a", BASELINE), "b")


@pytest.mark.parametrize("score", ["nan", "0.99", "74", ""])
def test_an_edited_score_raises_input_error(score):
    path = write_run("b", METHOD) / "cases.csv"
    path.write_text(path.read_text().replace("p0,1,0.74", f"p0,1,{score}"))
    with pytest.raises(InputError, match=r"cases\.csv cannot be used"):
        compare(write_run("a", BASELINE), "b")


def test_user_text_is_escaped():
    runs = write_run("a", METHOD), write_run("=b", BASELINE, recipe="<b>|*x*\n[y](z) _a_b 5% & \\input{$}--")
    assert r"&lt;b&gt;\|\*x\* \[y\](z) \_a_b 5% &amp; \\input{&#36;}--" in compare(*runs)
    latex = r"\textless{}b\textgreater{}\textbar{}{*}x{*} {[}y{]}(z) \_a\_b 5\% \& \textbackslash{}input\{\$\}-{}- \\"
    assert latex in compare(*runs, format="latex")
    row = read_comparison(*runs)[1]
    assert (row["folders"], float(row["dice_difference"])) == ("'=b", pytest.approx(-0.04375))


def test_output_file_matches_the_text_and_edits_are_preserved():
    runs, path = (write_run("a", BASELINE), write_run("b", METHOD)), Path("out/comparison.tex")
    for _ in range(2):
        assert compare(*runs, format="latex", output_dir="out") == path.read_text(encoding="utf-8")
    path.write_text("edited")
    with pytest.raises(InputError, match="left unchanged"):
        compare(*runs, format="latex", output_dir="out")
    with pytest.raises(InputError, match="is a file"):
        compare(*runs, output_dir=path)
    assert path.read_text() == "edited"


def test_comparing_does_not_load_pytorch():
    code = "import sys, semiseg.commands.compare.comparison; sys.exit('torch' in sys.modules or 'monai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], check=True)


def test_a_run_without_test_cases_can_be_read():
    directory = write_run("a", BASELINE)
    for name in ("summary.json", "cases.csv"):
        (directory / name).unlink()
    run = read_run(directory)
    assert (run.record.iterations, run.summary, run.rows, run.settings["plan.width"]) == (100, None, [], "8")


def test_null_means_are_valid_only_in_a_summary_without_structures():
    null_means = {"mean": dict.fromkeys(["dice", "jaccard", "hd95", "asd"])}
    directory = write_run("a", BASELINE, null_means | {"classes": {}}, trained=False)
    (directory / "cases.csv").write_text("case,class,dice,jaccard,hd95,asd,unit,status,patient\n")
    assert (read_summary(directory).mean.dice, read_run(directory).rows, read_run_record(directory)) == (None, [], None)
    with pytest.raises(InputError, match="no structure"):
        compare(write_run("b", BASELINE), directory)
    with pytest.raises(InputError, match="expected numbers"):
        read_summary(write_run("c", BASELINE, null_means))
