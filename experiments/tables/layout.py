"""Methods by cohorts, in Markdown, CSV and LaTeX."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dcmil_jax.runtime import files
from experiments.tables import formats
from experiments.tables.formats import escape_latex, escape_markdown

METRIC_LABELS = {"c_index": "C-index", "auc": "AUC"}
_MISSING_CELL = "\N{EN DASH}"
# These fit the 345 pt of LaTeX's `article` class at 10 pt, and its other sizes.
_LABEL_WIDTH = r"0.24\linewidth"
_MAX_GROUP_COUNT = 4
_MAX_GROUP_NAME_LENGTH = 12
_MAX_WIDE_GROUP_COUNT = 2
"""With a longer name, or with each SD beside its mean, only this many groups fit."""


class Cell(NamedTuple):
    mean: float
    sd: float | None = None


@dataclasses.dataclass(frozen=True)
class ColumnGroup:
    """The columns of one cohort, of the mean over cohorts, or of the paper's figures."""

    name: str
    cells: Mapping[str, Mapping[str, Cell]]
    """By metric key and then by row name."""
    marks_best: bool = True

    def format_cell(self, key: str, row_name: str, bold_template: str) -> list[str]:
        """Returns the mean, bold if no mean of its column rounds higher, and any SD."""
        if (cell := self.cells[key].get(row_name)) is None:
            return [_MISSING_CELL]
        text = f"{cell.mean:.3f}"
        if self.marks_best and text == f"{max(c.mean for c in self.cells[key].values()):.3f}":
            text = bold_template % text
        return [text] if cell.sd is None else [text, f"{cell.sd:.3f}"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CohortTable:
    name: str
    title: str
    caption: str
    """It follows the title."""
    notes: Sequence[str]
    labels: Mapping[str, str]
    """The rows that are shown, by name."""
    groups: Sequence[ColumnGroup]
    csv_table: pd.DataFrame
    """All statistics, with a line for each cohort and row."""

    def __str__(self) -> str:
        """Returns Markdown."""
        columns = [(group, key) for group in self.groups for key in group.cells]
        headings = (escape_markdown(f"{group.name} {METRIC_LABELS[key]}") for group, key in columns)
        rows = [["Method", *headings]]
        for name, label in self.labels.items():
            cells = ("±".join(group.format_cell(key, name, "**%s**")) for group, key in columns)
            rows.append([escape_markdown(label), *cells])
        paragraphs = [
            f"# {escape_markdown(self.title)}",
            escape_markdown(self.caption),
            "\n".join(formats.format_markdown_rows(rows)),
            "\n".join(f"- {escape_markdown(note)}" for note in self.notes),
        ]
        return "\n\n".join(filter(None, paragraphs))

    def format_latex(self) -> str:
        """Groups that exceed the width of a one-column page continue in another tabular."""
        has_long_name = any(len(group.name) > _MAX_GROUP_NAME_LENGTH for group in self.groups)
        group_count = _MAX_WIDE_GROUP_COUNT if has_long_name else _MAX_GROUP_COUNT
        tabulars = map(self._format_tabular, itertools.batched(self.groups, group_count))
        lines = [
            "% Needs the package booktabs.",
            r"\begin{table}[tp]",
            rf"\caption{{{escape_latex(f'{self.title}. {self.caption}')}}}",
            rf"\label{{tab:dcmil-{self.name}}}",
            r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            "\n\\par\\medskip\n".join(tabulars),
            r"\par\smallskip\raggedright",
            *map(escape_latex, self.notes),
            r"\end{table}",
        ]
        return "\n".join(lines)

    def _format_tabular(self, groups: Sequence[ColumnGroup]) -> str:
        columns = [(group, key) for group in groups for key in group.cells]
        headings, rules, start = [""], [], 2
        for group in groups:
            headings.append(
                rf"\multicolumn{{{len(group.cells)}}}{{c}}{{{escape_latex(group.name)}}}"
            )
            rules.append(rf"\cmidrule(lr){{{start}-{start + len(group.cells) - 1}}}")
            start += len(group.cells)
        lines = [
            rf"\begin{{tabular}}{{@{{}}p{{{_LABEL_WIDTH}}}{'c' * len(columns)}@{{}}}}",
            r"\toprule",
            _join_latex_cells(headings),
            " ".join(rules),
            _join_latex_cells(["Method", *(METRIC_LABELS[key] for _, key in columns)]),
            r"\midrule",
        ]
        is_stacked = len(groups) > _MAX_WIDE_GROUP_COUNT
        for name, label in self.labels.items():
            cells = [group.format_cell(key, name, r"\textbf{%s}") for group, key in columns]
            if any(cell != [_MISSING_CELL] for cell in cells):
                texts = (_format_latex_cell(cell, is_stacked) for cell in cells)
                lines.append(_join_latex_cells([rf"\raggedright {escape_latex(label)}", *texts]))
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def create_wide_table(self) -> pd.DataFrame:
        """Returns the unrounded cells, with a line for each row."""
        table = pd.DataFrame({"label": self.labels}).rename_axis("row")
        for group in self.groups:
            for key, cells in group.cells.items():
                values = pd.DataFrame(cells.values(), index=list(cells), columns=Cell._fields)
                table[f"{group.name} {key}"] = values["mean"]
                if values["sd"].notna().any():
                    table[f"{group.name} {key}_std"] = values["sd"]
        return table.reset_index()

    def write_files(self, directory: Path) -> None:
        stem_path = directory / self.name
        formats.write_table_files(stem_path, self.csv_table, str(self), self.format_latex())
        files.write_csv(directory / f"{self.name}_wide.csv", self.create_wide_table())


def _format_latex_cell(texts: Sequence[str], is_stacked: bool) -> str:
    if len(texts) == 1:
        return texts[0].replace(_MISSING_CELL, "--")
    mean, sd = texts[0], rf"{{\scriptsize$\pm${texts[1]}}}"
    return (
        rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{mean}\\[-1pt]{sd}\end{{tabular}}"
        if is_stacked
        else mean + sd
    )


def _join_latex_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
