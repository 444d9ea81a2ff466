"""Evaluates a study and writes metrics.json, figures/ and report.html."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from dcmil_jax.report.figures import create_figures
from dcmil_jax.report.inputs import FIGURE_NAMES, ReportInputs
from dcmil_jax.report.page import render_page
from dcmil_jax.report.result_tables import create_tables
from dcmil_jax.report.results import evaluate_study
from dcmil_jax.report.style import create_style
from dcmil_jax.report.text import format_endpoint, format_summary
from dcmil_jax.runtime import files

_PNG_DPI = 300


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    metrics: dict[str, Any] = dataclasses.field(repr=False)
    """The content of metrics.json."""
    tables: dict[str, pd.DataFrame] = dataclasses.field(repr=False)
    figures: dict[str, Figure] = dataclasses.field(repr=False)
    path: Path
    """The path of report.html."""
    summary: str
    """The main results, for the terminal."""


def write_report(inputs: ReportInputs, output_directory: Path) -> Report:
    """Writes the report's files, and deletes stale figures that this study has no data for."""
    evaluation = evaluate_study(inputs)
    metrics_path = output_directory / "metrics.json"
    files.write_json(metrics_path, evaluation.metrics)

    tables = create_tables(evaluation)
    figure_directory = output_directory / "figures"
    labels = [label for table in tables.values() for label in table.get("statistic", ())]
    with mpl.rc_context(create_style([format_endpoint(inputs), *labels])):
        figures = create_figures(evaluation, tables)
        figure_pngs = {
            name: _save_figure(figure, figure_directory, name) for name, figure in figures.items()
        }
    for name in set(FIGURE_NAMES) - figures.keys():
        for extension in ("png", "pdf"):
            (figure_directory / f"{name}.{extension}").unlink(missing_ok=True)

    page_path = output_directory / "report.html"
    with files.write_file_atomically(page_path) as temporary_path:
        temporary_path.write_text(render_page(evaluation, tables, figure_pngs), encoding="utf-8")
    return Report(
        metrics=json.loads(metrics_path.read_bytes()),
        tables=tables,
        figures=figures,
        path=page_path,
        summary=format_summary(evaluation),
    )


def _save_figure(figure: Figure, directory: Path, name: str) -> bytes:
    """Writes <name>.pdf and <name>.png, and returns the content of the PNG."""
    # Layout is half the cost of saving a figure, so it runs once for both formats.
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
    figure.set_layout_engine(None)
    with files.write_file_atomically(directory / f"{name}.pdf") as temporary_path:
        figure.savefig(temporary_path, format="pdf", metadata={"CreationDate": None})
    with files.write_file_atomically(directory / f"{name}.png") as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=_PNG_DPI)
    return (directory / f"{name}.png").read_bytes()
