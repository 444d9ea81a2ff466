"""The report's tables, as data frames."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from dcmil_jax.clinical.categories import is_continuous
from dcmil_jax.evaluation import clinical_factors
from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.evaluation.hazards import ChiSquaredTest, HazardRatio
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.evaluation.survival_curves import compute_median_follow_up_days
from dcmil_jax.report.model_comparison import MODEL_LABELS
from dcmil_jax.report.patient_flow import create_flow_table
from dcmil_jax.report.privacy import categorize_reason
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.text import format_follow_up, format_horizon
from dcmil_jax.report.tripod import create_tripod_table

# In each of these two tables, the last row is a difference of C-indices.
_SITE_LABELS = {
    "c_index_alone": "Hospital alone",
    "c_index_within": "Model, within hospitals",
    "gain": "Gain of the model over hospital alone",
}
_COVARIATE_LABELS = {
    "c_index_alone": "Covariates alone",
    "c_index_combined": "Covariates and model",
    "gain": "Gain from adding the model",
}
_CALIBRATION_LABELS = {
    "slope": "Calibration slope",
    "observed_to_expected": "Observed over expected events",
}
_CAUSE_LABELS = {"event": "event", "competing": "competing death"}


def create_tables(evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    """Returns the tables by name. Empty tables are omitted."""
    metrics, inputs = evaluation.metrics, evaluation.inputs
    horizon = format_horizon(inputs)
    tables = {
        "patient_flow": create_flow_table(evaluation),
        "characteristics": _create_characteristics_table(evaluation),
        "exclusions": _count_exclusions(inputs.excluded),
        "tiling_failures": _count_tiling_failures(inputs.slide_table),
        "metrics": _create_labeled_table(
            metrics | metrics["calibration"], _create_metric_labels(horizon) | _CALIBRATION_LABELS
        ),
        "models": _create_model_table(metrics["models"], horizon),
        "model_gains": _create_labeled_table(metrics["covariates"], _create_gain_labels(horizon)),
        "decision_curve": pd.DataFrame(metrics["decision_curve"]["points"], dtype=float),
        "cumulative_incidence": _create_incidence_table(metrics["cumulative_incidence"] or {}),
        "folds": _create_fold_table(evaluation),
        "auc_over_time": pd.DataFrame(metrics["auc_over_time"]).drop(columns="folds"),
        "hazard_ratios": _create_hazard_ratio_table(metrics),
        "tests": _create_test_table(metrics),
        "calibration": pd.DataFrame(metrics["calibration"]["groups"], dtype=float),
        "sites": _create_labeled_table(metrics["sites"], _SITE_LABELS),
        "covariates": _create_labeled_table(metrics["covariates"], _COVARIATE_LABELS),
        "subgroups": _create_subgroup_table(metrics["subgroups"], "c_index"),
        "subgroup_ratios": _create_subgroup_table(metrics["subgroups"], "hazard_ratio_per_sd"),
        "branches": _create_estimate_table(metrics.get("branch_auc", {})),
        "sweep": _create_choice_table(inputs.sweep_table),
        "curves": inputs.training_history,
        "tripod": create_tripod_table(evaluation),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _create_estimate_table(results_by_label: Mapping[str, Summary | HazardRatio]) -> pd.DataFrame:
    records = []
    for label, result in results_by_label.items():
        estimate = result.mean if isinstance(result, Summary) else result.ratio
        records.append((label, estimate, result.low, result.high, result.p, result.reason or ""))
    numeric_columns = ["estimate", "low", "high", "p"]
    table = pd.DataFrame(records, columns=["statistic", *numeric_columns, "note"])
    return table.astype(dict.fromkeys(numeric_columns, float))


def _create_labeled_table(
    section: Mapping[str, Any] | None, labels_by_key: Mapping[str, str]
) -> pd.DataFrame:
    """Returns one row for each of `labels_by_key`, or no rows if `section` is None."""
    return _create_estimate_table(
        {label: section[key] for key, label in labels_by_key.items()} if section else {}
    )


def _create_metric_labels(horizon: str) -> dict[str, str]:
    return {metric.key: metric.format_label(horizon) for metric in METRICS} | {
        "brier": f"Brier score at {horizon}",
        "brier_without_model": f"Brier score at {horizon}, without the model",
        "brier_gain": f"Brier score at {horizon}, paired reduction by the model",
        "integrated_brier": f"Integrated Brier score to {horizon}",
        "integrated_brier_without_model": f"Integrated Brier score to {horizon}, without the model",
        "integrated_brier_gain": "Integrated Brier score, paired reduction by the model",
    }


def _create_gain_labels(horizon: str) -> dict[str, str]:
    return {
        "gain": "Gain in Harrell's C",
        "brier_gain": f"Reduction in Brier score at {horizon}",
        "integrated_brier_gain": f"Reduction in integrated Brier score to {horizon}",
    }


def _create_model_table(models: Mapping[str, Any] | None, horizon: str) -> pd.DataFrame:
    """Returns one column of text for each model."""
    if not models:
        return pd.DataFrame()
    labels = _create_metric_labels(horizon) | _CALIBRATION_LABELS
    keys = ("c_index", "auc", "brier", "integrated_brier", *_CALIBRATION_LABELS)
    columns = {
        MODEL_LABELS[name]: [str((results | results["calibration"])[key]) for key in keys]
        for name, results in models.items()
    }
    return pd.DataFrame({"Metric (95% CI)": [labels[key] for key in keys]} | columns)


def _create_incidence_table(groups: Mapping[str, Any]) -> pd.DataFrame:
    group_labels = {"all": "All", "high": "High risk", "low": "Low risk"}
    return _create_estimate_table(
        {
            f"{group_labels[group]}: {label}": causes[cause]
            for cause, label in _CAUSE_LABELS.items()
            for group, causes in groups.items()
        }
    )


def _create_fold_table(evaluation: Evaluation) -> pd.DataFrame:
    folds = evaluation.folds.ensemble_folds or evaluation.folds.folds
    columns: dict[str, Any] = {
        "fold": sorted(evaluation.inputs.fold_predictions["fold"].unique()),
        "patients": [len(fold.test) for fold in folds],
        "events": [int(fold.test["event"].sum()) for fold in folds],
    }
    for metric in METRICS:
        columns[metric.key] = pd.Series(evaluation.metrics[metric.key].folds, dtype=float)
    return pd.DataFrame(columns)


def _create_choice_table(sweep_table: pd.DataFrame | None) -> pd.DataFrame:
    if sweep_table is None:
        return pd.DataFrame()
    rows = sweep_table.query("chosen").drop(columns="chosen").set_index("fold").sort_index()
    return rows.round({"validation_c_index": 3}).reset_index()


def _create_hazard_ratio_table(metrics: Mapping[str, Any]) -> pd.DataFrame:
    ratios = {
        "High vs low risk": metrics["hazard_ratio"],
        "Risk, per SD": metrics["hazard_ratio_per_sd"],
    }
    if (sites := metrics["sites"]) and sites["count"] > 1:
        ratios["High vs low risk, within hospitals"] = sites["hazard_ratio_within"]
        ratios["Risk, per SD, within hospitals"] = sites["hazard_ratio_per_sd_within"]
    if covariates := metrics["covariates"]:
        ratios["Risk, per SD, adjusted"] = covariates["hazard_ratio"]
        ratios |= covariates["terms"]
    return _create_estimate_table(ratios)


def _create_test_table(metrics: Mapping[str, Any]) -> pd.DataFrame:
    tests: dict[str, ChiSquaredTest] = {"Log-rank, high vs low risk": metrics["logrank"]}
    if covariates := metrics["covariates"]:
        tests["Likelihood ratio, risk added to covariates"] = covariates["likelihood_ratio"]
    for name, section in metrics["subgroups"].items():
        tests[f"Interaction of the risk with {name}"] = section["interaction"]
    for key, label in {"risk": "risk", "groups": "risk groups"}.items():
        # These tests have no corrected p-value.
        test = dataclasses.replace(metrics["proportional_hazards"][key], p=None)
        tests[f"Proportional hazards, {label}"] = test
    records = [
        (
            label,
            test.chi_squared,
            test.degrees_of_freedom,
            test.p,
            test.conditional_p,
            test.reason or "",
        )
        for label, test in tests.items()
    ]
    numeric_columns = ["chi_squared", "degrees_of_freedom", "p", "conditional_p"]
    table = pd.DataFrame(records, columns=["test", *numeric_columns, "note"])
    return table.astype(dict.fromkeys(numeric_columns, float))


def _create_subgroup_table(subgroups: Mapping[str, Any], key: str) -> pd.DataFrame:
    summaries = {
        f"{name}: {level} (n = {group['patients']}, {group['events']} events)": group[key]
        for name, section in subgroups.items()
        for level, group in section["groups"].items()
    }
    return _create_estimate_table(summaries)


def _count_exclusions(excluded: pd.DataFrame) -> pd.DataFrame:
    """Returns reason,patients,slides by category of reason, with the most frequent first."""
    ids = excluded[["patient_id", "slide_id"]].replace("", None)
    # A row of the clinical table without an id counts as one patient.
    has_no_id = ids.isna().all(axis=1)
    ids["patient_id"] = ids["patient_id"].mask(has_no_id, excluded["reason"])
    categories = excluded["reason"].map(categorize_reason)
    counts = ids.groupby(categories).nunique().set_axis(["patients", "slides"], axis=1)
    return counts.sort_values(["patients", "slides"], ascending=False).reset_index()


def _count_tiling_failures(slide_table: pd.DataFrame | None) -> pd.DataFrame:
    """Returns reason,slides by category of reason, for the slides without tiles."""
    if slide_table is None:
        return pd.DataFrame()
    reasons = slide_table.loc[slide_table["status"] != "ok", "reason"].fillna("")
    return reasons.map(categorize_reason).value_counts().reset_index(name="slides")


def _create_characteristics_table(evaluation: Evaluation) -> pd.DataFrame:
    """Describes all test patients and each risk group, in one column each."""
    patients = evaluation.patients.set_index("patient_id")
    groups = {"All": patients}
    for risk_group in ("low", "high"):
        if (group_mask := patients["risk_group"] == risk_group).any():
            groups[f"{risk_group.capitalize()} risk"] = patients[group_mask]
    factors = evaluation.inputs.columns.reindex(patients.index)
    table_columns = {}
    for name, group in groups.items():
        labels, table_columns[name] = zip(*_describe_patients(group, factors), strict=True)
    return pd.DataFrame({"Characteristic": labels} | table_columns)


def _describe_patients(patients: pd.DataFrame, factors: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yields (label, cell) pairs. The labels depend only on `factors`, so all groups share them."""

    def format_count(patient_mask: pd.Series) -> str:
        count = int(patient_mask.reindex(patients.index, fill_value=False).sum())
        return f"{count:,} ({count / len(patients):.0%})"

    yield "Patients", f"{len(patients):,}"
    yield "Events", format_count(patients["event"])
    yield "Median follow-up", format_follow_up(compute_median_follow_up_days(patients))
    for name, column in factors.items():
        if is_continuous(column):
            low, median, high = column[patients.index].quantile([0.25, 0.5, 0.75])
            cell = "" if pd.isna(median) else f"{median:g} ({low:g} to {high:g})"
            yield f"{name}, median (IQR)", cell
        else:
            levels = clinical_factors.format_levels(column)
            largest_levels = levels.value_counts().index[: clinical_factors.MAX_LEVEL_COUNT]
            for level in sorted(largest_levels):
                yield f"{name}: {level}", format_count(levels == level)
            if (is_rare_level := ~levels.isin(largest_levels)).any():
                yield f"{name}: other values", format_count(is_rare_level)
        if column.isna().any():
            yield f"{name}: missing", format_count(column.isna())
