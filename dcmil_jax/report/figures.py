"""The report's figures."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from dcmil_jax.evaluation.concordance import find_cases_and_controls
from dcmil_jax.evaluation.estimates import Summary, format_p_value
from dcmil_jax.evaluation.survival_curves import evaluate_curve, fit_kaplan_meier
from dcmil_jax.report import probability_figures
from dcmil_jax.report.patient_flow import plot_patient_flow
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.style import (
    BLUE,
    LINES_BY_RISK_GROUP,
    PANEL_SIZE_INCHES,
    PRIMARY_LINE,
    REFERENCE_LINE,
    SECONDARY_LINE,
    create_unit_square,
    escape_missing_glyphs,
)
from dcmil_jax.report.text import (
    DAYS_PER_YEAR,
    capitalize_first_letter,
    format_endpoint,
    format_horizon,
)

MAX_PATIENTS_WITH_CENSOR_MARKS = 1000
_MAX_FOREST_ROW_COUNT = 60
_TICK_STEPS = (1, 2, 5, 10)


def create_figures(evaluation: Evaluation, tables: Mapping[str, pd.DataFrame]) -> dict[str, Figure]:
    """Returns those of `FIGURE_NAMES` that have data. Call it under `style.create_style`."""
    candidates = {
        "patient_flow": plot_patient_flow(evaluation, tables["patient_flow"]),
        "kaplan_meier": plot_kaplan_meier(evaluation),
        "cumulative_incidence": probability_figures.plot_cumulative_incidence(evaluation),
        "roc": plot_roc(evaluation),
        "auc_over_time": _plot_auc_over_time(tables["auc_over_time"]),
        "calibration": probability_figures.plot_calibration(evaluation),
        "decision_curve": probability_figures.plot_decision_curve(evaluation),
        "forest": _plot_forest(tables["hazard_ratios"], has_hazard_ratios=True),
        "concordance": _plot_concordance(evaluation.metrics["c_index"], tables),
        "training_curves": _plot_training_history(tables.get("curves")),
    }
    figures = {name: figure for name, figure in candidates.items() if figure is not None}
    if evaluation.inputs.is_optimistic:
        for figure in figures.values():
            figure.suptitle("Optimistic: checkpoints picked on the reported patients", size=8)
    return figures


def plot_kaplan_meier(evaluation: Evaluation) -> Figure:
    """Plots each risk group's curve above a table of the numbers at risk."""
    patients = evaluation.patients
    figure = Figure(PANEL_SIZE_INCHES, layout="constrained")
    axes, table_axes = figure.subplots(2, sharex=True, height_ratios=[7, 1])
    max_years = patients["time_days"].max() / DAYS_PER_YEAR
    tick_years = np.asarray(ticker.MaxNLocator(8, steps=_TICK_STEPS).tick_values(0, max_years))
    tick_years = tick_years[tick_years <= max_years]

    labels: list[str] = []
    ungrouped_label = "No group" if patients["risk_group"].ne("").any() else "All"
    for risk_group, line_style in LINES_BY_RISK_GROUP.items():
        rows = patients[patients["risk_group"] == risk_group]
        if rows.empty:
            continue
        label = f"{risk_group.capitalize()} risk" if risk_group else ungrouped_label
        color = line_style["color"]
        curve = fit_kaplan_meier(rows)
        years = curve["days"] / DAYS_PER_YEAR
        axes.step(years, curve["survival"], where="post", label=label, **line_style)
        axes.fill_between(years, curve["low"], curve["high"], step="post", fc=color, alpha=0.15)
        if len(patients) <= MAX_PATIENTS_WITH_CENSOR_MARKS:
            censoring_days = rows.loc[~rows["event"], "time_days"].unique()
            survival = evaluate_curve(curve, censoring_days)["survival"]
            axes.plot(censoring_days / DAYS_PER_YEAR, survival, "|", color=color, ms=5, mew=0.6)
        for year in tick_years:
            at_risk_count = (rows["time_days"] >= DAYS_PER_YEAR * year).sum()
            table_axes.text(year, len(labels), str(at_risk_count), ha="center", va="center", size=8)
        labels.append(label)

    hazard_ratio, logrank_p = evaluation.metrics["hazard_ratio"], evaluation.metrics["logrank"].p
    if hazard_ratio.ratio is not None and logrank_p is not None:
        interval = f"95% CI {hazard_ratio.low:.2f} to {hazard_ratio.high:.2f}"
        title = f"HR {hazard_ratio.ratio:.2f} ({interval}); log-rank {format_p_value(logrank_p)}"
        axes.set_title(title, pad=22)
    axes.set(xlim=(-0.06 * max_years, 1.02 * max_years), ylim=(0, 1.02), xticks=tick_years)
    endpoint = capitalize_first_letter(format_endpoint(evaluation.inputs))
    axes.set(xlabel="Years", ylabel=_wrap_label(endpoint, max_line_count=4))
    axes.tick_params(labelbottom=True)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=2)
    table_axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    table_axes.set_title("Number at risk", loc="left", size=8, pad=2)
    table_axes.tick_params(length=0, labelbottom=False, labelsize=8)
    table_axes.set_frame_on(False)
    return figure


def plot_roc(evaluation: Evaluation) -> Figure | None:
    """Plots both ROC curves at the horizon, averaged over folds so that each area is the AUC."""
    metrics = evaluation.metrics
    if metrics["auc"].mean is None or "stratum" in evaluation.patients:  # Its area would differ.
        return None
    figure, axes = create_unit_square("1 \N{MINUS SIGN} specificity", "Sensitivity")
    false_positive_grid = np.linspace(0, 1, 501)
    for key, label, line_style in (
        ("auc", "Censoring-weighted", PRIMARY_LINE),
        ("auc_known_labels", "Known labels", SECONDARY_LINE),
    ):
        summary = metrics[key]
        fold_sensitivities = []
        # An external validation has one fold, but a value for each model of the ensemble.
        for fold, auc in zip(evaluation.folds.folds, summary.folds, strict=False):
            if auc is None:
                continue
            is_case, is_control = find_cases_and_controls(fold.test, metrics["horizon_days"])
            case_weights = fold.test["censoring_weight"] if key == "auc" else 1.0
            false_positive_rates, sensitivities, _ = roc_curve(
                is_case, fold.test["risk"], sample_weight=is_control + is_case * case_weights
            )
            fold_sensitivities.append(
                np.interp(false_positive_grid, false_positive_rates, sensitivities)
            )
        axes.plot(
            np.r_[0, false_positive_grid],
            np.r_[0, np.mean(fold_sensitivities, axis=0)],
            label=f"{label}: {_format_estimate(summary.mean, summary.low, summary.high)}",
            **line_style,
        )
    axes.set_title(f"ROC at {format_horizon(evaluation.inputs)}")
    axes.legend(loc="lower right", title="AUC (95% CI)", title_fontsize=8, alignment="left")
    return figure


def _plot_auc_over_time(table: pd.DataFrame) -> Figure | None:
    if table["mean"].isna().all():
        return None
    figure = Figure(PANEL_SIZE_INCHES, layout="constrained")
    axes = figure.subplots()
    days, mean, low, high = table[["days", "mean", "low", "high"]].to_numpy(float).T
    axes.axhline(0.5, **REFERENCE_LINE)
    axes.fill_between(days / DAYS_PER_YEAR, low, high, fc=BLUE, alpha=0.15)
    axes.plot(days / DAYS_PER_YEAR, mean, "o-", color=BLUE, ms=4, clip_on=False)
    axes.set(xlim=(0, None), ylim=(0, 1), xlabel="Years", ylabel="AUC (95% CI)")
    axes.set_title("Time-dependent AUC")
    return figure


def _plot_concordance(c_index: Summary, tables: Mapping[str, pd.DataFrame]) -> Figure | None:
    """Plots the model's C-index with those of the baselines and subgroups, if there are any."""
    # The last row of these two tables is a gain, not a C-index.
    other_rows = [tables[name][:-1] for name in ("sites", "covariates") if name in tables]
    if "subgroups" in tables:
        other_rows.append(tables["subgroups"])
    if not other_rows:
        return None
    model_values = {"estimate": c_index.mean, "low": c_index.low, "high": c_index.high}
    model_row = pd.DataFrame([model_values], dtype=float).assign(statistic="Model")
    return _plot_forest(pd.concat([model_row, *other_rows]), has_hazard_ratios=False)


def _plot_forest(table: pd.DataFrame, *, has_hazard_ratios: bool) -> Figure | None:
    """Plots one interval a row: hazard ratios on a log scale, or else C-indices."""
    if table["estimate"].isna().all():
        return None
    table = table[:_MAX_FOREST_ROW_COUNT]
    figure = Figure((7.0, 0.9 + 0.3 * len(table)), layout="constrained")
    axes = figure.subplots()
    row_indices = np.arange(len(table))
    axes.axvline(1.0 if has_hazard_ratios else 0.5, **REFERENCE_LINE)
    axes.hlines(row_indices, table["low"], table["high"], color=BLUE)
    axes.plot(table["estimate"], row_indices, "s", color=BLUE, ms=5, clip_on=False)
    if has_hazard_ratios:
        _set_log_scale(axes)
    axes.set_xlabel("Hazard ratio (log scale)" if has_hazard_ratios else "C-index")
    labels = [_wrap_label(label, max_line_count=2) for label in table["statistic"]]
    axes.set(yticks=row_indices, yticklabels=labels, ylim=(len(table) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    transform = axes.get_yaxis_transform()
    axes.text(1.03, -0.7, "Estimate (95% CI)", transform=transform, weight="bold")
    for row_index, row in enumerate(table.itertuples()):
        estimate_text = _format_estimate(row.estimate, row.low, row.high)
        axes.text(1.03, row_index, estimate_text, transform=transform, va="center")
    return figure


def _wrap_label(label: str, max_line_count: int) -> str:
    return textwrap.fill(escape_missing_glyphs(label), 40, max_lines=max_line_count)


def _set_log_scale(axes: Axes) -> None:
    """Makes the x axis logarithmic, with as many labeled ticks as its range allows."""
    axes.set_xscale("log")
    decade_count = np.ptp(np.log10(axes.get_xlim()))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decade_count < 2.5 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}" if decade_count < 0.7 else ticker.NullFormatter())


def _format_estimate(value: float, low: float | None, high: float | None) -> str:
    if pd.isna(value):
        return "not estimable"
    return f"{value:.2f}" if pd.isna(low) else f"{value:.2f} ({low:.2f} to {high:.2f})"


def _plot_training_history(history: pd.DataFrame | None) -> Figure | None:
    """Plots the loss and the validation score, in one row of axes a stage."""
    if history is None:
        return None
    stages = sorted(history["stage"].unique())
    figure = Figure((7.0, 0.3 + 1.9 * len(stages)), layout="constrained")
    axes_grid = figure.subplots(len(stages), 2, squeeze=False)
    for stage, (loss_axes, score_axes) in zip(stages, axes_grid, strict=True):
        rows = history[history["stage"] == stage]
        _plot_runs(loss_axes, rows, "train_loss", "Training", PRIMARY_LINE)
        if rows["validation_loss"].notna().any():
            _plot_runs(loss_axes, rows, "validation_loss", "Validation", SECONDARY_LINE)
        _plot_runs(score_axes, rows, "validation_score", "Validation", SECONDARY_LINE)
        selected_rows = rows[rows["selected"].astype(bool)]
        selected_scores = selected_rows["validation_score"]
        score_axes.plot(selected_rows["epoch"], selected_scores, "ko", ms=3, label="Selected epoch")
        score_name = "C-index" if stage == "survival" else "Accuracy"
        for axes, y_label in ((loss_axes, "Loss"), (score_axes, score_name)):
            axes.set(title=stage.capitalize(), xlabel="Epoch", ylabel=y_label)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=_TICK_STEPS, integer=True))
    lines_by_label = {line.get_label(): line for axes in axes_grid.flat for line in axes.lines}
    labels = ["Training", "Validation", "Selected epoch"]
    handles = [lines_by_label[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=3)
    return figure


def _plot_runs(axes: Axes, rows: pd.DataFrame, column: str, label: str, line_style: Any) -> None:
    """Plots a thin line for each training run, and a thick line for their mean."""
    values = rows.groupby(["epoch", "fold", "member"], dropna=False)[column].mean().astype(float)
    runs = values.unstack(["fold", "member"])  # (epoch, run)
    axes.plot(runs.index, runs.to_numpy(), color=line_style["color"], linewidth=0.5, alpha=0.3)
    axes.plot(runs.mean(axis=1), marker="o" if len(runs) == 1 else "", label=label, **line_style)
