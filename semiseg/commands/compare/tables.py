"""Formatting a comparison as Markdown, LaTeX or CSV, with names and settings escaped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from common.base.escaping import escape_markdown
from common.base.tables import (
    Table,
    escape_latex,
    format_csv_table,
    format_latex_row,
    format_latex_table,
    format_markdown_table,
)
from semiseg.commands.compare.runs import ScoredRun

METRIC_TITLES = {"dice": "Dice", "jaccard": "Jaccard", "hd95": "95HD", "asd": "ASD"}


@dataclass(frozen=True)
class Difference:
    """A group's score minus the first group's, over the patients."""

    mean: float
    interval: tuple[float, float] | None
    num_patients: int
    num_unpaired: int


@dataclass(frozen=True)
class Group:
    """The folds and seeds of one experiment.

    `settings` holds only those on which the groups differ. `differences` is by metric, and empty for the first group.
    """

    name: str
    runs: Sequence[ScoredRun]
    num_patients: int
    settings: dict[str, str]
    differences: dict[str, Difference]
    notes: list[str]

    @property
    def method(self) -> str:
        return self.runs[0].settings.get("method", "")

    def compute_mean_and_std(self, metric: str, label_value: str | None = None) -> tuple[float | None, float | None]:
        """Return the mean and sample standard deviation of `metric` over the runs, for `label_value` or overall."""
        summaries = [run.summary.classes.get(label_value) if label_value else run.summary for run in self.runs]
        values = [getattr(summary.mean, metric) for summary in summaries if summary]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _list_label_values(groups: Sequence[Group]) -> list[str]:
    """Return the label values, or none if there is only one."""
    values = {value for group in groups for run in group.runs for value in run.summary.classes}
    return sorted(values, key=lambda value: (len(value), value)) if len(values) > 1 else []


def _format_number(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}z.{4 if metric in ('dice', 'jaccard') else 2}f}".replace("-", "−")


def _format_mean_and_std(group: Group, metric: str, label_value: str | None = None) -> str:
    return " ± ".join(
        _format_number(value, metric) for value in group.compute_mean_and_std(metric, label_value) if value is not None
    )


def _create_difference_row(group: Group) -> list[str]:
    row = [f"{group.name} − A", str(group.differences["dice"].num_patients)]
    for metric, difference in group.differences.items():
        bounds = " to ".join(_format_number(bound, metric, "+") for bound in difference.interval or ())
        row.append(_format_number(difference.mean, metric, "+") + (f" ({bounds})" if bounds else ""))
    return row


def _create_run_row(group: Group, run: ScoredRun) -> list[str]:
    cells = [""] * 5
    if record := run.record:
        counts = [len(record.cases.get(subset, [])) for subset in ("labeled", "unlabeled")]
        cells = [
            "" if value is None else str(value) for value in (record.fold, record.seed, record.iterations, *counts)
        ]
    return [group.name, str(run.directory), *cells, _format_number(run.summary.mean.dice or 0, "dice")]


def _iterate_tables(groups: Sequence[Group]) -> Iterator[tuple[str, Table]]:
    unit = groups[0].runs[0].summary.unit
    titles = [f"{title} ({unit})" if metric in ("hd95", "asd") else title for metric, title in METRIC_TITLES.items()]
    rows = [
        [group.name, group.method, str(len(group.runs)), str(group.num_patients)]
        + [_format_mean_and_std(group, metric) for metric in METRIC_TITLES]
        for group in groups
    ]
    yield "Mean ± standard deviation over runs", [["Group", "Method", "Runs", "Patients", *titles], *rows]
    if rows := [_create_difference_row(group) for group in groups[1:]]:
        yield "Difference paired by patient (95% interval)", [["Groups", "Patients", *titles], *rows]
    names = [group.name for group in groups]
    if rows := [
        [value, *(_format_mean_and_std(group, "dice", value) for group in groups)]
        for value in _list_label_values(groups)
    ]:
        yield "Dice by class", [["Class", *names], *rows]
    if rows := [[key, *(group.settings[key] for group in groups)] for key in groups[0].settings]:
        yield "Settings that differ", [["Setting", *names], *rows]
    header = ["Group", "Directory", "Fold", "Seed", "Iterations", "Labelled", "Unlabelled", "Dice"]
    yield "Runs", [header, *(_create_run_row(group, run) for group in groups for run in group.runs)]


def _list_notes(groups: Sequence[Group]) -> list[str]:
    return [f"{group.name}: {note}" for group in groups for note in group.notes]


def format_markdown(groups: Sequence[Group]) -> str:
    blocks = []
    for title, table in _iterate_tables(groups):
        blocks += [f"## {title}", format_markdown_table(table)]
    if notes := _list_notes(groups):
        blocks += ["## Notes", "\n".join(f"- {escape_markdown(note)}" for note in notes)]
    return "\n\n".join(blocks) + "\n"


def format_latex(groups: Sequence[Group]) -> str:
    blocks = []
    for title, table in _iterate_tables(groups):
        header, *rows = map(format_latex_row, table)
        blocks.append(format_latex_table(title, "l" * len(table[0]), [header], rows))
    return "\n\n".join([*blocks, *map(escape_latex, _list_notes(groups))]) + "\n"


def create_metric_columns(group: Group) -> dict[str, object]:
    """Return the counts, means, deviations and differences of `group`, by CSV column."""
    row: dict[str, object] = {"num_runs": len(group.runs)}
    row |= {"num_patients": group.num_patients, "unit": group.runs[0].summary.unit}
    for metric in METRIC_TITLES:
        row[f"{metric}_mean"], row[f"{metric}_sd"] = group.compute_mean_and_std(metric)
        difference = group.differences.get(metric)
        row[f"{metric}_difference"] = difference and difference.mean
        row[f"{metric}_low"], row[f"{metric}_high"] = (difference and difference.interval) or (None, None)
    return row


def _create_csv_row(group: Group, classes: Sequence[str]) -> dict[str, object]:
    row = {"group": group.name, "method": group.method, **create_metric_columns(group)}
    for value in classes:
        row[f"class_{value}_dice_mean"], row[f"class_{value}_dice_sd"] = group.compute_mean_and_std("dice", value)
    row |= {f"setting.{key}": value for key, value in group.settings.items()}
    row["iterations"] = "; ".join(str(run.record.iterations) for run in group.runs if run.record)
    return row | {"folders": "; ".join(str(run.directory) for run in group.runs), "notes": " ".join(group.notes)}


def format_csv(groups: Sequence[Group]) -> str:
    """Format one row per group, unrounded, for other programs to load."""
    return format_csv_table([_create_csv_row(group, _list_label_values(groups)) for group in groups])


FORMATS: dict[str, tuple[str, Callable[[Sequence[Group]], str]]] = {
    "markdown": (".md", format_markdown),
    "csv": (".csv", format_csv),
    "latex": (".tex", format_latex),
}
