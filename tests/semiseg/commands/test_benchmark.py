"""`semiseg benchmark`: its tasks, and its tables against the files of its runs."""

from statistics import fmean, stdev

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import semiseg
from tests.support import read_json, read_rows, write_dataset, write_scans

TINY = {"max_iterations": 2, "width": 2, "levels": 2, "patch_size": [16, 16], "device": "cpu", "precision": "float32"}
TEST_CASES = [f"case{index}" for index in range(5)]


@pytest.fixture
def run_benchmark(tmp_path):
    data = write_scans(tmp_path / "scans", labeled=8, total=8, size=(24, 20), affine=np.eye(4), values=(0, 1))
    defaults = TINY | {"output_dir": tmp_path / "out", "num_labeled": 2, "test_cases": TEST_CASES}
    return lambda **arguments: semiseg.benchmark(data, **defaults | arguments)


def test_a_dry_run_lists_every_task_and_writes_nothing(run_benchmark, tmp_path):
    lines = run_benchmark(methods="mcf,cps", num_labeled="1,2", seeds="3,0", dry_run=True).splitlines()
    cells = ["labels_1", "mcf_1", "cps_1", "labels_2", "mcf_2", "cps_2", "labels_all"]
    expected = [f"{cell}_seed{seed}" for seed in (3, 0) for cell in cells]
    assert [line.split() for line in lines] == [[str(index), "pending", name] for index, name in enumerate(expected)]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": "admt,nope"}, "got 'nope'"),
        ({"seeds": "1,1"}, "seeds: should list each value once"),
        ({"seed": 1}, "To choose seeds, use seeds"),
        ({"task": 3}, "from 0 to 2"),
        ({"num_labeled": "2,3"}, "3 leaves no unlabelled scan"),
        ({"num_labeled": "2,4"}, "there are 3 labelled training patients"),
        ({"fold": "all"}, "no test cases"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(run_benchmark, tmp_path, arguments, message):
    with pytest.raises(semiseg.InputError, match=message):
        run_benchmark(**arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_tasks_in_any_order_give_tables_that_match_their_runs(run_benchmark, tmp_path):
    output, grid = tmp_path / "out", {"methods": "cps", "seeds": "0,1"}
    assert run_benchmark(**grid, task=4).count("finished") == 1
    finished_at = (output / "runs/cps_2_seed1/model.pt").stat().st_mtime_ns
    markdown = run_benchmark(**grid)
    assert (output / "runs/cps_2_seed1/model.pt").stat().st_mtime_ns == finished_at
    assert markdown == (output / "benchmark.md").read_text(encoding="utf-8")
    assert "5 test patients" in markdown
    assert "after 2 iterations" in markdown

    dice = {}
    for cell, counts in {"labels_2": [2, 0], "cps_2": [2, 1], "labels_all": [3, 0]}.items():
        runs = [output / f"runs/{cell}_seed{seed}" for seed in (0, 1)]
        cases = read_json(runs[1] / "settings.json")["cases"]
        assert [len(cases["labeled"]), len(cases["unlabeled"])] == counts
        dice[cell] = np.array([[float(row["dice"]) for row in read_rows(run / "cases.csv")] for run in runs])
    rows = read_rows(output / "benchmark.csv")
    assert [row["method"] for row in rows] == ["Labels only", "CPS", "All labels"]
    latex = (output / "benchmark.tex").read_text(encoding="utf-8")
    for row, scores in zip(rows, dice.values(), strict=True):
        mean, deviation = fmean(scores.flat), stdev(scores.mean(axis=1).tolist())
        assert [float(row["dice_mean"]), float(row["dice_sd"])] == pytest.approx([mean, deviation])
        assert f"{100 * mean:.2f} ± {100 * deviation:.2f}" in markdown
        assert rf"{row['method']} & {100 * mean:.2f} $\pm$ {100 * deviation:.2f}" in latex
    expected = stats.ttest_rel(dice["cps_2"].mean(axis=0), dice["labels_2"].mean(axis=0)).confidence_interval()
    assert [float(rows[1]["dice_low"]), float(rows[1]["dice_high"])] == pytest.approx(expected)
    assert Image.open(output / "benchmark.png").width > 500

    with pytest.raises(semiseg.InputError, match="belongs to another run"):
        run_benchmark(**grid, max_iterations=3)
    with pytest.raises(semiseg.InputError, match="differ in length"):
        run_benchmark(methods="admt", task=1, max_iterations=3)


def test_planning_uses_the_requested_split_of_a_published_dataset(tmp_path):
    arguments = {"output_dir": tmp_path / "out", "num_labeled": 2, "dry_run": True}
    assert "pending" in semiseg.benchmark(write_dataset(tmp_path / "data"), **arguments)
    with pytest.raises(semiseg.InputError, match="has no test cases"):  # Seven patients are too few to hold one out.
        semiseg.benchmark(tmp_path / "data", split="patients", **arguments)
