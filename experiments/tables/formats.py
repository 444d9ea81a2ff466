"""A table as CSV, Markdown and LaTeX."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.runtime import files

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
# An underscore within a word is not markup, and is easier to read in a terminal if unescaped.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    csv_table: pd.DataFrame
    text_table: pd.DataFrame
    """The formatted cells, for Markdown and LaTeX."""
    notes: Sequence[str]

    def _get_text_rows(self) -> list[list[str]]:
        return [list(self.text_table.columns), *self.text_table.fillna("").to_numpy().tolist()]

    def __str__(self) -> str:
        """Returns Markdown."""
        lines = format_markdown_rows([list(map(escape_markdown, r)) for r in self._get_text_rows()])
        notes = [f"- {escape_markdown(note)}" for note in self.notes]
        return "\n".join([f"# {escape_markdown(self.title)}", "", *lines, "", *notes])

    def format_latex(self) -> str:
        header, *body = (" & ".join(map(escape_latex, r)) + r" \\" for r in self._get_text_rows())
        alignments = "l" * self.text_table.shape[1]
        lines = [
            "% Needs the packages booktabs and graphicx.",
            r"\begin{table*}",
            rf"\caption{{{escape_latex(self.title)}}}",
            rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{{alignments}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {escape_latex(note)}}}" for note in self.notes),
            r"\end{table*}",
        ]
        return "\n".join(lines)

    def write_files(self, directory: Path, stem: str) -> None:
        write_table_files(directory / stem, self.csv_table, str(self), self.format_latex())


def write_table_files(stem_path: Path, csv_table: pd.DataFrame, markdown: str, latex: str) -> None:
    files.write_csv(stem_path.with_suffix(".csv"), csv_table)
    for suffix, text in {".md": markdown, ".tex": latex}.items():
        with files.write_file_atomically(stem_path.with_suffix(suffix)) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")


def format_markdown_rows(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table of escaped cells, whose first row is the header."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [header, "|---" * len(rows[0]) + "|", *body]


def escape_markdown(text: str) -> str:
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Also separates consecutive hyphens, which LaTeX would typeset as a dash."""
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def create_csv_columns(name: str, summary: Summary) -> dict[str, Any]:
    columns = {f"{name}_{field}": getattr(summary, field) for field in ("std", "low", "high", "p")}
    return {name: summary.mean} | columns
