"""Tables as Markdown, CSV and LaTeX, with their cells escaped."""

import csv
import io
import re
from collections.abc import Sequence

from common.base.escaping import escape_markdown, escape_spreadsheet_cell, replace_unprintable

Table = list[list[str]]  # The first row is the header.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # A row's \\ would take [ or * as its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r'\texttt{"}'}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "−": "$-$"}
)


def format_markdown_table(table: Table) -> str:
    cells = [[escape_markdown(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]  # Aligned, for terminals.
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in cells)


def _escape_cell(value: object) -> object:
    """Escape only text, so that negative numbers stay numbers."""
    return escape_spreadsheet_cell(replace_unprintable(value)) if isinstance(value, str) else value


def format_csv_table(rows: Sequence[dict[str, object]]) -> str:
    text = io.StringIO()
    table: list[Sequence[object]] = [list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_escape_cell, cells) for cells in table)
    return text.getvalue()


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX. Consecutive hyphens are separated, because they would become a dash."""
    return re.sub("-(?=-)", "-{}", replace_unprintable(text).translate(_LATEX_ESCAPES))


def format_latex_row(row: Sequence[str]) -> str:
    return " & ".join(map(escape_latex, row)) + r" \\"


def format_latex_table(caption: str, columns: str, *sections: Sequence[str]) -> str:
    """Return a table with the column specification `columns`, and rules around the `sections` of formatted rows."""
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    for rows in sections:
        lines += [r"\hline", *rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}"])
