import json

import pytest

from benchmarks.speed.rows import ROWS
from benchmarks.speed.running import main
from benchmarks.speed.table import PAGE, page_with, read_results, table
from tests.support import ROOT


def test_page_matches_recorded_timings():
    assert PAGE.read_text(encoding="utf-8") == page_with(read_results()), "Run python -m benchmarks.speed start/help"


@pytest.mark.parametrize(("prefix", "baseline"), [("step/paper/", "Plain PyTorch"), ("predict/", "MONAI")])
def test_readme_speedups_match_recorded_timings(prefix, baseline):
    ratios = [
        result["peers"][baseline][0] / result["own"][0]
        for key, result in read_results().items()
        if key.startswith(prefix) and baseline in result["peers"]
    ]
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    assert f"{min(ratios):.1f} to {max(ratios):.1f} times as fast as {baseline}".lower() in readme.lower()


def test_every_row_is_recorded_with_its_baselines():
    recorded = {key: list(result["peers"]) for key, result in read_results().items()}
    assert recorded == {row.key: list(row.peers) for row in ROWS}


def test_table_shows_ratio_and_device():
    without_baseline = {"own": [20.04, 3.0], "peers": {}, "processor": "usual"}
    with_baseline = {"own": [0.0125, None], "peers": {"MedPy": [0.5, None]}, "processor": "another"}
    text = table({"check/mri": without_baseline, "check/ct": without_baseline, "metrics/mri": with_baseline})
    assert "|  | CT | 20.0 s, 3.0 GB |  |  |" in text
    assert "| Metrics | One MRI | 12.5 ms | MedPy: 500 ms | 40.0× |" in text
    assert text.endswith("Measured on: usual. For `metrics/mri`: another.\n")


@pytest.mark.slow
def test_selected_rows_are_timed_and_other_rows_are_kept(tmp_path):
    record, existing_row = tmp_path / "record.json", {"own": [1, None], "peers": {}, "processor": "another"}
    record.write_text(json.dumps({"check/ct": existing_row}))
    main("metrics/small", record=str(record))
    results = read_results(record)
    assert results.pop("check/ct") == existing_row
    assert list(results) == ["metrics/small"]
    assert all(seconds > 0 for seconds, _ in results["metrics/small"]["peers"].values())
    with pytest.raises(SystemExit, match="metric"):
        main("metric", record=str(record))
