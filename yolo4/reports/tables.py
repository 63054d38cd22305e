"""Tables as plain text, CSV, Markdown and LaTeX. Each format escapes user-supplied text."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.cells import cell_len

CHECK_MARK = "✓"
_LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    CHECK_MARK: r"\checkmark",
}


class Table(NamedTuple):
    """A header and rows of equal length."""

    header: list[str]
    rows: list[list[Any]]
    text_columns: tuple[int, ...] = (0,)  # left-aligned; the other columns are numeric

    def to_text(self) -> str:
        """Return the table with its columns aligned for a terminal."""
        rows = self._escape_cells(replace_unprintable)
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def pad_cell(index: int, cell: str) -> str:
            padding = " " * (widths[index] - cell_len(cell))
            return cell + padding if index in self.text_columns else padding + cell

        lines = ["  ".join(pad_cell(index, cell) for index, cell in enumerate(row)) for row in rows]
        return "\n".join(line.rstrip() for line in lines)

    def to_csv(self) -> bytes:
        """Return the table as UTF-8 CSV. Pass numbers as numbers: the string "-1" is escaped."""
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(_escape_csv_cell, r) for r in [self.header, *self.rows])
        return buffer.getvalue().encode("utf-8", "backslashreplace")

    def to_markdown(self) -> str:
        """Return the table in GitHub's Markdown."""
        header, *rows = self._escape_cells(escape_markdown)
        delimiters = ["---" if i in self.text_columns else "--:" for i in range(len(header))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, delimiters, *rows])

    def to_latex(self) -> str:
        """Return a `tabular` environment, which needs the booktabs and amssymb packages."""
        alignment = "".join("l" if i in self.text_columns else "c" for i in range(len(self.header)))
        header, *rows = [" & ".join(row) + r" \\" for row in self._escape_cells(_escape_latex)]
        preamble = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*preamble, *rows, r"\bottomrule", r"\end{tabular}"])

    def _escape_cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(str(cell)) for cell in row] for row in [self.header, *self.rows]]


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", replace_unprintable(text))


def replace_unprintable(text: str) -> str:
    """Replace line breaks and other control characters with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def build_summary_table(metrics: dict[str, Any]) -> Table:
    """Tabulate the rounded AP of each class that has objects, and of all classes."""
    entries = [(name, values) for name, values in metrics["per_class"].items() if values["objects"]]
    object_count = sum(values["objects"] for _, values in entries)
    entries.append(("all", metrics | {"objects": object_count}))
    keys = [key for key in ("AP", "AP50", "AP75", "AP50_voc") if key in metrics]
    rows = [
        [name, values["objects"], *(_format_metric(values[key]) for key in keys)]
        for name, values in entries
    ]
    return Table(["class", "objects", *keys], rows)


def build_class_table(metrics: dict[str, Any]) -> Table:
    """Tabulate the unrounded metrics of every class, for classes.csv."""
    per_class = metrics["per_class"]
    keys = next(iter(per_class.values())).keys()
    return Table(["class", *keys], [[name, *values.values()] for name, values in per_class.items()])


def format_metrics(metrics: dict[str, Any]) -> str:
    """Return the summary table and the other COCO statistics, for a terminal."""
    lines = [
        "   ".join(f"{key:<9} {_format_metric(metrics[key]):>5}" for key in keys)
        for keys in (
            ("AP_small", "AP_medium", "AP_large"),
            ("AR_small", "AR_medium", "AR_large"),
            ("AR1", "AR10", "AR100"),
        )
    ]
    if "best_f1" in metrics:
        lines += ["", describe_best_threshold(metrics)]
    if "AP_all" in metrics:
        lines.append(
            f"AP_all    {_format_metric(metrics['AP_all'])}   "
            "(AP counts at most 100 detections per class and image)"
        )
    return "\n".join([build_summary_table(metrics).to_text(), "", *lines])


def describe_best_threshold(metrics: dict[str, Any]) -> str:
    """Return a sentence on the confidence threshold that maximizes F1."""
    return (
        "The best F1 is {F1:.3f}, at nms.score={score:.3g}: "
        "precision {precision:.3f}, recall {recall:.3f}."
    ).format(**metrics["best_f1"])


def _escape_csv_cell(cell: Any) -> Any:
    """Quote text that a spreadsheet would evaluate as a formula, and leave NaN empty."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    return cell


def _escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(str.maketrans(_LATEX_ESCAPES))


def _format_metric(value: float) -> str:
    """Format a COCO statistic, which is -1 if it is undefined."""
    return f"{value:.3f}" if value >= 0 else "-"
