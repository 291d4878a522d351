"""Read and write the committed timings, and render them as the table in docs/results/speed.md."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.speed.rows import ROWS

RECORD = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "results" / "speed.md"
HEADER = "| Operation | Input | semiseg | Baseline | Ratio |\n|---|---|---|---|---|\n"

Results = Mapping[str, Mapping[str, Any]]


def read_results(path: Path = RECORD) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write_results(results: Results, path: Path) -> None:
    lines = [f"{json.dumps(row.key)}: {json.dumps(results[row.key])}" for row in ROWS if row.key in results]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def format_measurement(seconds: float, gigabytes: float | None) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    time = f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
    return f"{time}, {gigabytes:.1f} GB" if gigabytes and gigabytes >= 0.05 else time


def table(results: Results) -> str:
    """Format `results` as Markdown. The last line names the most frequent device, and any other with its row keys."""
    lines, last_operation, keys_by_device = [], None, dict[str, list[str]]()
    for row in (row for row in ROWS if row.key in results):
        measurement, baselines = results[row.key]["own"], results[row.key]["peers"]
        cells = [
            row.operation if row.operation != last_operation else "",
            row.title or row.kind.title,
            format_measurement(*measurement),
            "; ".join(f"{name}: {format_measurement(*timing)}" for name, timing in baselines.items()),
            "; ".join(f"{seconds / measurement[0]:.1f}×" for seconds, _ in baselines.values()),
        ]
        lines.append(f"| {' | '.join(cells)} |\n")
        last_operation = row.operation
        keys_by_device.setdefault(results[row.key]["processor"], []).append(f"`{row.key}`")
    main_device, *other_devices = sorted(keys_by_device, key=lambda name: -len(keys_by_device[name]))
    exceptions = "".join(f" For {', '.join(keys_by_device[name])}: {name}." for name in other_devices)
    return f"{HEADER}{''.join(lines)}\nMeasured on: {main_device}.{exceptions}\n"


def page_with(results: Results) -> str:
    old_table = re.compile(re.escape(HEADER) + ".*?^Measured on: .*?\n", re.DOTALL | re.MULTILINE)
    text = PAGE.read_text(encoding="utf-8")
    before, after = old_table.split(text)
    return before + table(results) + after
