"""Computes every statistic of a study, under the keys of metrics.json."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation import clinical_factors, hazards, survival_curves
from dcmil_jax.evaluation.calibrator import compute_patient_predictions
from dcmil_jax.evaluation.competing_risks import estimate_cumulative_incidence
from dcmil_jax.evaluation.concordance import compute_auc, compute_concordance
from dcmil_jax.evaluation.estimates import NotEstimableError, Summary
from dcmil_jax.evaluation.folds import OPTIMISTIC_WARNING, ScoredFolds
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.evaluation.probabilities import ScoredModel
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.report.model_comparison import MODEL_LABELS, compare_models, evaluate_probabilities
from dcmil_jax.report.privacy import redact_inputs

_AUC_HORIZON_FRACTIONS = np.arange(1, 11) / 6


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_study`, from which the tables, figures and text are made."""

    inputs: ReportInputs
    """The result of `redact_inputs`."""
    folds: ScoredFolds
    patients: pd.DataFrame
    """Each test patient's outcome, site, risk, risk_group and survival_probability."""
    metrics: dict[str, Any]
    """The content of metrics.json, with Summary, HazardRatio and ChiSquaredTest objects in it."""


def evaluate_study(inputs: ReportInputs) -> Evaluation:
    inputs = redact_inputs(inputs)
    if not (inputs.calibrators or inputs.is_external):
        inputs = _standardize_test_risks(inputs)
    folds = ScoredFolds.from_predictions(inputs.fold_predictions, inputs.patients)
    horizon_days = inputs.cohort_config.horizon_days
    predictions = compute_patient_predictions(
        inputs.fold_predictions, inputs.calibrators, horizon_days
    )
    patients = folds.patients.merge(predictions.drop(columns="risk"), on="patient_id")
    patients = patients.merge(inputs.patients.filter(["patient_id", "site", "competing"]))
    is_corrected = folds.variance_inflation > 1
    metrics = {
        **{metric.key: metric.summarize_folds(folds, horizon_days) for metric in METRICS},
        "validation_c_index": _summarize_validation(inputs),
        "auc_over_time": [
            {"days": days} | dataclasses.asdict(_summarize_auc(folds, days))
            for days in (horizon_days * _AUC_HORIZON_FRACTIONS).tolist()
        ],
        "branch_auc": {
            name: _summarize_auc(ScoredFolds.from_predictions(rows, inputs.patients), horizon_days)
            for name, rows in inputs.branch_predictions.items()
        },
        **_evaluate_hazards(inputs, patients, folds),
        **_evaluate_image_probabilities(inputs, folds),
        "cumulative_incidence": _evaluate_competing_risks(patients, horizon_days),
        "sites": _evaluate_sites(inputs, patients, folds),
        "subgroups": {
            name: clinical_factors.evaluate_subgroups(folds, inputs.columns[name])
            for name in inputs.report_config.subgroups
        },
        "patients": len(patients),
        "events": int(patients["event"].sum()),
        "median_follow_up_days": survival_curves.compute_median_follow_up_days(patients),
        "endpoint": inputs.endpoint,
        "strata": inputs.cohort_config.strata,
        "outcome_columns": inputs.outcome_columns,
        "training_overlap": inputs.training_overlap if inputs.is_external else None,
        "horizon_days": horizon_days,
        "protocol": "external" if inputs.is_external else inputs.split_config.protocol,
        "warning": OPTIMISTIC_WARNING if inputs.is_optimistic else None,
        "intervals": "corrected" if is_corrected else "conditional on the fitted model",
        "variance_inflation": folds.variance_inflation,
        "group_variance_inflation": folds.group_variance_inflation,
    }
    metrics |= _evaluate_covariates(inputs, folds, metrics)
    return Evaluation(inputs, folds, patients, metrics)


def _standardize_test_risks(inputs: ReportInputs) -> ReportInputs:
    """The raw risks of imported folds share no scale, which statistics that pool folds need."""
    rows = inputs.fold_predictions
    test_risks = rows["risk"].where(rows["role"] == "test").groupby(rows["fold"])
    scales = test_risks.transform("std").where(lambda std: std > 0, 1.0)
    risks = (rows["risk"] - test_risks.transform("mean")) / scales
    return dataclasses.replace(inputs, fold_predictions=rows.assign(risk=risks))


def _summarize_validation(inputs: ReportInputs) -> dict[str, Any]:
    """Returns Harrell's C on each fold's validation patients, by which to compare settings.

    Those patients selected the epoch, so it is optimistic, and has no interval.
    """
    rows = inputs.fold_predictions.query("role == 'validation'")[["patient_id", "fold", "risk"]]
    try:
        if rows.empty:
            raise NotEstimableError("no patient is a validation patient")
        folds = rows.merge(inputs.patients, on="patient_id").groupby("fold")
        values = pd.Series([compute_concordance(fold).value for _, fold in folds])
    except NotEstimableError as error:
        return {"mean": None, "std": None, "folds": [], "reason": str(error)}
    std = values.std() if len(values) > 1 else None
    return {"mean": values.mean(), "std": std, "folds": values.tolist(), "reason": None}


def _summarize_auc(folds: ScoredFolds, days: float) -> Summary:
    return folds.summarize_statistic(lambda fold: compute_auc(fold.test, days))


def _explain_missing_groups(inputs: ReportInputs, patients: pd.DataFrame) -> str | None:
    if not inputs.calibrators:
        return inputs.missing_validation_reason
    empty_groups = sorted({"high", "low"} - set(patients["risk_group"]))
    if len(empty_groups) == 2:
        return "no patient has a risk group"
    return f"the {empty_groups[0]}-risk group is empty" if empty_groups else None


def _estimate_hazard_ratios(
    inputs: ReportInputs, patients: pd.DataFrame, folds: ScoredFolds
) -> tuple[hazards.HazardRatio, hazards.HazardRatio]:
    """Returns the hazard ratio of the two risk groups, and that per standard deviation of risk."""
    risks = hazards.standardize_column(patients["risk"])
    risk_ratio = hazards.estimate_hazard_ratio(patients, risks, folds.variance_inflation)
    if reason := _explain_missing_groups(inputs, patients):
        return hazards.HazardRatio(reason=reason), risk_ratio
    rows, is_high_risk = _select_grouped_patients(patients)
    inflation = folds.group_variance_inflation
    return hazards.estimate_hazard_ratio(rows, is_high_risk, inflation), risk_ratio


def _select_grouped_patients(patients: pd.DataFrame) -> tuple[pd.DataFrame, NDArray]:
    """Omits those of a stratum that the model does not know. Also returns the high-risk mask."""
    rows = patients[patients["risk_group"] != ""]
    return rows, (rows["risk_group"] == "high").to_numpy()


def _evaluate_hazards(
    inputs: ReportInputs, patients: pd.DataFrame, folds: ScoredFolds
) -> dict[str, Any]:
    if reason := _explain_missing_groups(inputs, patients):
        logrank_test = group_test = hazards.ChiSquaredTest(reason=reason)
    else:
        rows, is_high_risk = _select_grouped_patients(patients)
        logrank_test = hazards.run_logrank_test(rows, is_high_risk, folds.group_variance_inflation)
        group_test = hazards.run_proportional_hazards_test(rows, is_high_risk.astype(float))
    group_ratio, risk_ratio = _estimate_hazard_ratios(inputs, patients, folds)
    risks = hazards.standardize_column(patients["risk"])
    return {
        "logrank_p": logrank_test.p,
        "logrank": logrank_test,
        "hazard_ratio": group_ratio,
        "hazard_ratio_per_sd": risk_ratio,
        "proportional_hazards": {
            "risk": hazards.run_proportional_hazards_test(patients, risks),
            "groups": group_test,
        },
    }


def _evaluate_image_probabilities(inputs: ReportInputs, folds: ScoredFolds) -> dict[str, Any]:
    null_model = ScoredModel(folds=folds, horizon_days=inputs.cohort_config.horizon_days)
    model = dataclasses.replace(
        null_model,
        calibrators=inputs.calibrators,
        missing_reason=None if inputs.has_probabilities else inputs.missing_validation_reason,
    )
    return {
        **evaluate_probabilities(model),
        **null_model.summarize_brier_scores(suffix="_without_model"),
        **model.summarize_brier_gains(null_model),
    }


def _evaluate_competing_risks(patients: pd.DataFrame, horizon_days: float) -> dict[str, Any] | None:
    if "competing" not in patients or not patients["competing"].any():
        return None
    groups = [("all", patients), *patients.groupby("risk_group")]
    return {
        name: estimate_cumulative_incidence(rows, horizon_days) for name, rows in groups if name
    }


def _evaluate_sites(
    inputs: ReportInputs, patients: pd.DataFrame, folds: ScoredFolds
) -> dict[str, Any] | None:
    if (rows := patients.dropna(subset="site")).empty:
        return None
    rows = rows.assign(stratum=get_strata(rows, rows["site"]))
    ratios = _estimate_hazard_ratios(inputs, rows, folds)
    sites = inputs.patients.set_index("patient_id")["site"].astype(object)
    return clinical_factors.evaluate_sites(folds, sites) | {
        "hazard_ratio_within": ratios[0],
        "hazard_ratio_per_sd_within": ratios[1],
    }


def _evaluate_covariates(
    inputs: ReportInputs, folds: ScoredFolds, image_metrics: dict[str, Any]
) -> dict[str, Any]:
    if not (covariate_names := list(dict.fromkeys(inputs.report_config.covariates))):
        return {"covariates": None, "models": None}
    adjusted = clinical_factors.evaluate_covariates(folds, inputs.columns[covariate_names])
    models, differences = compare_models(inputs, folds, adjusted["hazard_ratio"].reason)
    models["image"] = {key: image_metrics[key] for key in models["clinical"]}
    return {
        "covariates": adjusted | differences,
        "models": {name: models[name] for name in MODEL_LABELS},
    }
