"""Table formatting for the terminal, Markdown, LaTeX and CSV. Text is escaped, so it is never interpreted as markup."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import rich.box
import rich.console
import rich.table
from rich.text import Text
from tabulate import LATEX_ESCAPE_RULES, tabulate

# tabulate escapes none of these. A row that starts with `[` or `*` is parsed as an argument of the preceding `\\`,
# and `|`, `°` and `±` depend on the font and input encodings.
_EXTRA_LATEX_ESCAPES = {"[": "{[}", "]": "{]}", "*": "{*}", "|": r"\textbar{}", "°": r"\textdegree{}"}
_EXTRA_LATEX_ESCAPES["±"] = r"\textpm{}"


def escape_control_characters(text: str) -> str:
    """Replace the non-printable characters of `text`, such as newlines and terminal control codes, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPE_RULES | _EXTRA_LATEX_ESCAPES))


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return "'" * is_formula + escape_control_characters(text)


class Measurement(str):
    """A formatted cell that keeps its numbers: "value", and any of "std", "low" and "high"."""

    numbers: dict[str, float]

    def __new__(cls, template: str, **numbers: float) -> Self:
        cell = super().__new__(cls, template.format(**numbers) if numbers else template)
        cell.numbers = numbers
        return cell


@dataclass
class Table:
    """A table with row labels in the first column and numeric values in the other columns."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def _escape_text(self, escape_markup: Callable[[str], str] = str) -> "Table":
        """Return a copy with `escape_control_characters` and then `escape_markup` applied to every string."""

        def escape_strings(strings: list[str]) -> list[str]:
            return [escape_markup(escape_control_characters(string)) for string in strings]

        [title] = escape_strings([self.title])
        return Table(
            title, escape_strings(self.header), list(map(escape_strings, self.rows)), escape_strings(self.notes)
        )

    def _format_body(self, table_format: str) -> str:
        """Return the header and rows in tabulate's `table_format`, with the numeric columns right-aligned."""
        rows = self.rows or [[""] * len(self.header)]  # Without rows, tabulate emits no column specification.
        alignments = ["left"] + ["right"] * (len(self.header) - 1)
        return tabulate(rows, self.header, table_format, disable_numparse=True, colalign=alignments)

    def print_table(self) -> None:
        """Print the table to standard output, with intervals below their values to reduce the width."""
        table = self._escape_text()
        console = rich.console.Console()
        console.width = console.width if console.is_terminal else 160
        console.print(Text(table.title, "bold"))
        max_column_count = max(1, (console.width - 20) // 14)  # Further columns are printed in additional tables.
        for start in range(1, len(table.header), max_column_count):
            column_indices = [0, *range(start, min(start + max_column_count, len(table.header)))]
            rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for index in column_indices:
                rich_table.add_column(Text(table.header[index]), justify="right" if index else "left", overflow="fold")
            for row in table.rows:
                cells = [Text(row[index].replace(" (", "\n(")) for index in column_indices[1:]]
                for cell in cells:
                    cell.highlight_regex(r"\(.*\)", "dim")
                rich_table.add_row(Text(row[0]), *cells)
            console.print(rich_table)
        for note in table.notes:
            console.print(Text(note))

    def to_markdown(self) -> str:
        """Return the title, table and notes as GitHub Flavored Markdown."""
        table = self._escape_text(_escape_markdown)
        body = table._format_body("pipe")
        return "\n".join([f"**{table.title}**", "", body, "", *(f"- {note}" for note in table.notes)]) + "\n"

    def to_latex(self) -> str:
        """Return a LaTeX `table` environment, which requires the booktabs package."""
        table = self._escape_text()
        # Apply the extra escapes last: tabulate would escape their braces, and its markup has none of their keys.
        body = table._format_body("latex_booktabs").translate(str.maketrans(_EXTRA_LATEX_ESCAPES))
        caption = rf"\caption{{{_escape_latex(table.title)}}}"
        notes = [rf"\par{{\footnotesize {_escape_latex(note)}}}" for note in table.notes]
        return "\n".join([r"\begin{table}", r"\centering", caption, body, *notes, r"\end{table}"]) + "\n"

    def to_csv(self) -> str:
        """Return the header and the rows. Standard deviations and the bounds of intervals get their own columns."""
        columns = []
        for name, *cells in zip(self.header, *self.rows):
            numbers = [cell.numbers if isinstance(cell, Measurement) else {} for cell in cells]
            texts = [f"{x['value']:.4f}" if x else "" if cell == "-" else cell for cell, x in zip(cells, numbers)]
            columns.append([name, *texts])
            for key in ("std", "low", "high"):
                if any(key in x for x in numbers):
                    columns.append([f"{name} {key}", *(f"{x[key]:.4f}" if key in x else "" for x in numbers)])
        writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in zip(*columns))
        return buffer.getvalue()


TABLE_FORMATS = {
    "markdown": (".md", Table.to_markdown),
    "latex": (".tex", Table.to_latex),
    "csv": (".csv", Table.to_csv),
}


def format_with_interval(summary: Mapping[str, Any]) -> str:
    """Format the percentage of `summary`, and its 95% interval if it has one."""
    if summary["interval"] is None:
        return Measurement("{value:.2f}", value=summary["percent"])
    low, high = summary["interval"]
    return Measurement("{value:.2f} ({low:.1f}-{high:.1f})", value=summary["percent"], low=low, high=high)


def format_evaluation_header(metrics: Mapping[str, Any]) -> str:
    """Return a one-line description of the method, data and options in `metrics`."""
    subject = f"{metrics['method']} on {metrics['data']}, split {metrics['split']}"
    if not metrics.get("has_labels", True):
        return (
            f"{subject}: {metrics['estimates']:,} estimates in {metrics['images']:,} images. Regions: "
            f"{metrics['regions']}. The split has no labels, so the estimates are not scored."
        )
    excluded_ids = ", ".join(map(str, metrics.get("excluded_objects", ())))
    symmetric_names = ", ".join(
        metrics["objects"][str(object_id)]["name"] for object_id in metrics["symmetric_objects"]
    )
    return (
        f"{subject}: {metrics['count']:,} targets in "
        f"{metrics['images']:,} images, {metrics['misses']:,} without an estimate. Regions: {metrics['regions']}. "
        f"Symmetric objects: {symmetric_names or 'none'}. Quirks: {', '.join(metrics['quirks']) or 'none'}."
    ) + (f" Objects that are not scored: {excluded_ids}." if excluded_ids else "")


def build_protocol_tables(metrics: Mapping[str, Any]) -> list[Table]:
    """Return one table per protocol in `metrics`, with a row per object and a column per metric."""
    tables = []
    for protocol in metrics["protocols"].values():
        columns = list(protocol["metrics"].values())
        rows = [
            [
                metrics["objects"].get(object_key, {}).get("name", object_key),
                f"{target_count:,}",
                *(format_with_interval(column["objects"][object_key]) for column in columns),
            ]
            for object_key, target_count in protocol["counts"].items()
        ]
        if len(rows) > 1:
            rows.append([f"mean {protocol['average']}", f"{protocol['count']:,}", *map(format_with_interval, columns)])
        notes = [f"{metric['label']} is absent: {metric['reason']}." for metric in protocol["absent"].values()]
        header = ["Object", "Count", *(column["label"] for column in columns)]
        unit = "percent (95% interval)" if all(column["interval"] for column in columns) else "percent"
        tables.append(Table(f"{protocol['title']} protocol, {unit}", header, rows, notes))
    return tables
