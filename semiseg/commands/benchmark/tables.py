"""A benchmark's table, with a row for each method and a group of columns for each label count."""

from collections.abc import Callable
from statistics import fmean

from common.base.escaping import escape_markdown
from common.base.tables import Table, format_csv_table, format_latex_row, format_latex_table, format_markdown_table
from semiseg.commands.benchmark.results import Results
from semiseg.commands.compare.tables import METRIC_TITLES, Group, create_metric_columns


def _format_score(group: Group, metric: str, scale: int = 1) -> str:
    return " ± ".join(f"{scale * value:.2f}" for value in group.compute_mean_and_std(metric) if value is not None)


def _format_gain(group: Group) -> str:
    if not (difference := group.differences.get("dice")):
        return ""
    mean, *bounds = (f"{100 * value:+z.2f}" for value in (difference.mean, *(difference.interval or ())))
    return (f"{mean} ({' to '.join(bounds)})" if bounds else mean).replace("-", "−")


def _list_column_titles(results: Results) -> list[str]:
    return ["Dice (%)", "Gain", f"{METRIC_TITLES['hd95']} ({results.unit})"]


def _create_rows(results: Results) -> Table:
    rows = [[name] for name in results.row_names]
    for groups in results.groups_by_count.values():
        for row, group in zip(rows, groups, strict=True):
            row += [_format_score(group, "dice", 100), _format_gain(group), _format_score(group, "hd95")]
    return rows


def format_markdown(results: Results) -> str:
    first_title, *titles = _list_column_titles(results)
    header = [title for count in results.groups_by_count for title in (f"{count} labelled: {first_title}", *titles)]
    table = format_markdown_table([["Method", *header], *_create_rows(results)])
    return f"{table}\n\n{escape_markdown(results.caption)}\n"


def format_latex(results: Results) -> str:
    titles, counts = _list_column_titles(results), results.groups_by_count
    group_headers = [rf"\multicolumn{{{len(titles)}}}{{c}}{{{count} labelled}}" for count in counts]
    *rows, all_labels_row = map(format_latex_row, _create_rows(results))
    header = [" & ".join(["", *group_headers]) + r" \\", format_latex_row(["Method", *titles * len(counts)])]
    columns = "l" + ("|" + "r" * len(titles)) * len(counts)
    return format_latex_table(results.caption, columns, header, rows, [all_labels_row]) + "\n"


def format_csv(results: Results) -> str:
    """Format one unrounded row for each method and label count, with overlaps from 0 to 1."""
    return format_csv_table(
        [
            {"method": name, "num_labeled": count}
            | create_metric_columns(group)
            | {"iterations_mean": fmean(run.record.iterations for run in group.runs if run.record)}
            for count, groups in results.groups_by_count.items()
            for name, group in zip(results.row_names, groups, strict=True)
        ]
    )


FORMATTERS: dict[str, Callable[[Results], str]] = {
    "benchmark.md": format_markdown,
    "benchmark.csv": format_csv,
    "benchmark.tex": format_latex,
}
