"""The figures of absolute risk: calibration, the decision curve and cumulative incidence."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dcmil_jax.evaluation.competing_risks import fit_cumulative_incidence
from dcmil_jax.report import style
from dcmil_jax.report.model_comparison import MODEL_LABELS
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.text import DAYS_PER_YEAR, format_horizon

_LINES_BY_MODEL = {
    "clinical": style.SECONDARY_LINE,
    "image": style.PRIMARY_LINE,
    "combined": style.TERTIARY_LINE,
}


def _list_model_tables(
    evaluation: Evaluation, section: str, key: str
) -> Iterator[tuple[str, pd.DataFrame, Any]]:
    """Yields the label, the records under `section` and `key`, and the line style of each model."""
    for name, results in (evaluation.metrics["models"] or {"image": evaluation.metrics}).items():
        if records := results[section][key]:
            yield MODEL_LABELS[name], pd.DataFrame(records, dtype=float), _LINES_BY_MODEL[name]


def plot_calibration(evaluation: Evaluation) -> Figure | None:
    if not (tables := list(_list_model_tables(evaluation, "calibration", "groups"))):
        return None
    figure, axes = style.create_unit_square("Predicted survival", "Observed survival (95% CI)")
    for label, table, line_style in tables:
        predicted, color = table["predicted"], line_style["color"]
        axes.vlines(predicted, table["low"], table["high"], color=color, linewidth=0.8, alpha=0.6)
        axes.plot(predicted, table["observed"], marker="o", ms=4, label=label, **line_style)
    axes.set_title(f"Calibration at {format_horizon(evaluation.inputs)}")
    axes.legend(loc="upper left")
    return figure


def plot_decision_curve(evaluation: Evaluation) -> Figure | None:
    if not (tables := list(_list_model_tables(evaluation, "decision_curve", "points"))):
        return None
    figure = Figure(style.PANEL_SIZE_INCHES, layout="constrained")
    axes = figure.subplots()
    for label, table, line_style in tables:
        axes.plot(table["threshold"], table["net_benefit"], label=label, **line_style)
    axes.plot(table["threshold"], table["treat_all"], color=style.GRAY, lw=1, label="Treat all")
    axes.axhline(0, label="Treat none", **style.REFERENCE_LINE)
    top = max(0.05, *(1.1 * table["net_benefit"].max() for _, table, _ in tables))
    axes.set(xlim=(0, 1), ylim=(-0.2 * top, top), ylabel="Net benefit")
    axes.set_xlabel("Threshold probability of an event")
    axes.set_title(f"Decision curve at {format_horizon(evaluation.inputs)}")
    axes.legend(loc="upper right")
    return figure


def plot_cumulative_incidence(evaluation: Evaluation) -> Figure | None:
    if not evaluation.metrics["cumulative_incidence"]:
        return None
    figure = Figure(style.PANEL_SIZE_INCHES, layout="constrained")
    axes = figure.subplots()
    for group, rows in evaluation.patients.groupby("risk_group"):
        curve, line_style = fit_cumulative_incidence(rows), style.LINES_BY_RISK_GROUP[group]
        years = curve["days"] / DAYS_PER_YEAR
        label = f"{group.capitalize()} risk" if group else "All"
        axes.step(years, curve["event"], where="post", label=f"{label}: event", **line_style)
        label += ": competing death"
        axes.step(years, curve["competing"], where="post", label=label, lw=0.7, **line_style)
    axes.set(xlim=(0, None), ylim=(0, 1.02), xlabel="Years", ylabel="Cumulative incidence")
    axes.legend(loc="upper left")
    return figure
