"""Evaluates the clinical and the combined model, for comparison with the image model."""

import dataclasses
from typing import Any

from dcmil_jax.evaluation.concordance import compute_auc, compute_harrell_c
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.evaluation.estimates import Estimate, NotEstimableError, Summary
from dcmil_jax.evaluation.folds import ScoredFold, ScoredFolds
from dcmil_jax.evaluation.probabilities import ScoredModel
from dcmil_jax.report.inputs import ReportInputs

MODEL_LABELS = {"clinical": "Clinical", "image": "Image", "combined": "Combined"}
_NO_HELD_OUT_REASON = "no validation patient outside the test fold has an event"


def evaluate_probabilities(model: ScoredModel) -> dict[str, Any]:
    """Returns the keys of metrics.json that describe one model's survival probabilities."""
    return model.summarize_brier_scores() | {
        "calibration": model.evaluate_calibration(),
        "decision_curve": model.evaluate_decision_curve(),
    }


def compare_models(
    inputs: ReportInputs, folds: ScoredFolds, adjustment_reason: str | None
) -> tuple[dict[str, Any], dict[str, Summary]]:
    """Returns the results of the clinical and the combined model by name, and their differences.

    `adjustment_reason` says why the adjusted Cox model is not estimable. A combined model that was
    fitted to this cohort is then not evaluated: covariates that are overfitted rank new patients
    badly, and any risk would appear to improve on them.
    """
    models = inputs.covariate_models
    if not (models and set(models.covariate_names) == set(inputs.report_config.covariates)):
        models, folds = _fit_models(inputs, folds.create_baseline_folds())
    reason = None if folds.ensemble_folds else adjustment_reason
    if "combined" not in models.models:
        reason = inputs.missing_validation_reason or _NO_HELD_OUT_REASON
    clinical = ScoredModel(
        folds=folds,
        horizon_days=inputs.cohort_config.horizon_days,
        risk_column="clinical_risk",
        calibrators=models.calibrators["clinical"],
    )
    combined = dataclasses.replace(
        clinical,
        risk_column="combined_risk",
        calibrators=models.calibrators.get("combined", {}),
        missing_reason=reason,
    )
    results = {"clinical": _evaluate_model(clinical), "combined": _evaluate_model(combined)}
    return results, {
        "c_index_alone": results["clinical"]["c_index"],
        "c_index_combined": results["combined"]["c_index"],
        "gain": Summary(reason=reason)
        if reason
        else folds.summarize_difference(compute_harrell_c, "combined_risk", "clinical_risk"),
        **combined.summarize_brier_gains(clinical),
    }


def _fit_models(inputs: ReportInputs, folds: ScoredFolds) -> tuple[CovariateModels, ScoredFolds]:
    """Fits the models within `folds`, for covariates that the study has no saved models of."""
    covariates = inputs.columns[list(dict.fromkeys(inputs.report_config.covariates))]
    rows = folds.rows[["patient_id", "fold", "role", "risk"]]
    if not inputs.calibrators:  # An imported checkpoint's risks have an arbitrary scale.
        rows = rows.assign(risk=rows["risk"] / (rows["risk"].std() or 1.0))
    held_out_rows = rows[rows["role"] == "validation"]
    models = CovariateModels.fit(rows, held_out_rows, inputs.patients, covariates)
    return models, ScoredFolds.from_predictions(models.add_risks(rows, covariates), inputs.patients)


def _evaluate_model(model: ScoredModel) -> dict[str, Any]:
    def compute_statistic(fold: ScoredFold, is_auc: bool) -> Estimate:
        if model.missing_reason:
            raise NotEstimableError(model.missing_reason)
        rows = fold.select_risks(model.risk_column)
        return compute_auc(rows, model.horizon_days) if is_auc else compute_harrell_c(rows)

    return {
        "c_index": model.folds.summarize_statistic(lambda fold: compute_statistic(fold, False)),
        "auc": model.folds.summarize_statistic(lambda fold: compute_statistic(fold, True)),
        **evaluate_probabilities(model),
    }
