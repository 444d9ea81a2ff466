"""The accuracy of a model's survival probabilities: Brier scores, calibration and net benefit."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcmil_jax.evaluation import survival_curves
from dcmil_jax.evaluation.calibrator import RiskCalibrator, predict_patient_survival
from dcmil_jax.evaluation.concordance import find_cases_and_controls
from dcmil_jax.evaluation.estimates import (
    BRIER_RANGE,
    DIFFERENCE_RANGE,
    Estimate,
    NotEstimableError,
    Summary,
    ValueRange,
)
from dcmil_jax.evaluation.folds import ScoredFold, ScoredFolds
from dcmil_jax.evaluation.hazards import MAX_STANDARD_ERROR, fit_cox_model

DECISION_THRESHOLDS = np.arange(1, 20) / 20
_BRIER_HORIZON_FRACTIONS = {"brier": np.ones(1), "integrated_brier": np.linspace(0, 1, 101)}
_SLOPE_RANGE = ValueRange(-np.inf, np.inf, null_value=1.0)
_MIN_PROBABILITY = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredModel:
    """One model's risks in `folds`, with the calibrators that give its probabilities."""

    folds: ScoredFolds
    horizon_days: float
    risk_column: str = "risk"
    calibrators: Mapping[int, RiskCalibrator] | None = None
    """None gives the null model, with one Kaplan-Meier curve for each fold and stratum."""
    missing_reason: str | None = None
    """Why the model has no probabilities, if it has none."""

    def summarize_brier_scores(self, suffix: str = "") -> dict[str, Summary]:
        """Returns brier and integrated_brier, with `suffix` on each key."""
        return {
            key + suffix: self.folds.summarize_statistic(
                functools.partial(self._compute_brier_score, key), BRIER_RANGE
            )
            for key in _BRIER_HORIZON_FRACTIONS
        }

    def summarize_brier_gains(self, reference: "ScoredModel") -> dict[str, Summary]:
        """Returns the Brier scores of `reference` minus this model's. Positive is better."""

        def compute_gain(key: str, fold: ScoredFold) -> Estimate:
            score = self._compute_brier_score(key, fold)
            return reference._compute_brier_score(key, fold) - score

        return {
            f"{key}_gain": self.folds.summarize_statistic(
                functools.partial(compute_gain, key), DIFFERENCE_RANGE
            )
            for key in _BRIER_HORIZON_FRACTIONS
        }

    def evaluate_calibration(self) -> dict[str, Any]:
        """Returns the groups, the slope and the ratio of observed to expected events."""
        try:
            rows, patients = self._predict_at_horizon()
        except NotEstimableError as error:
            missing = Summary(reason=str(error))
            return dict(groups=[], reason=str(error), slope=missing, observed_to_expected=missing)
        # With repeats a patient has several rows, which are not independent.
        variance_inflation = self.folds.variance_inflation * len(rows) / len(patients)
        return {
            "groups": _convert_to_records(
                survival_curves.compute_calibration(patients, self.horizon_days)
            ),
            "reason": None,
            "slope": estimate_calibration_slope(rows, self.horizon_days, variance_inflation),
            "observed_to_expected": estimate_observed_to_expected(patients, self.horizon_days),
        }

    def evaluate_decision_curve(self) -> dict[str, Any]:
        """Returns the net benefit at each of `DECISION_THRESHOLDS`."""
        try:
            _, patients = self._predict_at_horizon()
        except NotEstimableError as error:
            return {"points": [], "reason": str(error)}
        curve = compute_decision_curve(patients, self.horizon_days, DECISION_THRESHOLDS)
        return {"points": _convert_to_records(curve), "reason": None}

    def _predict_survival(self, fold: ScoredFold, days: NDArray) -> NDArray:
        """Returns (patient, day) probabilities."""
        if self.missing_reason:
            raise NotEstimableError(self.missing_reason)
        if self.calibrators is None:
            # An external cohort has no training patients, so the curve is fitted to the cohort
            # itself. That favors the null model.
            rows = fold.non_test if len(fold.non_test) else fold.test
            compute_curve = survival_curves.compute_survival
            return survival_curves.evaluate_by_stratum(fold.test, rows, days, compute_curve)
        # An ensemble's mean risks belong to no fold, so its models' probabilities are averaged.
        rows = self.folds.test_rows if self.folds.ensemble_folds else fold.test
        rows = rows.assign(risk=rows[self.risk_column])
        survival = predict_patient_survival(rows, self.calibrators, days)
        return survival.loc[fold.test["patient_id"]].to_numpy()

    def _compute_brier_score(self, key: str, fold: ScoredFold) -> Estimate:
        days = self.horizon_days * _BRIER_HORIZON_FRACTIONS[key]
        survival = self._predict_survival(fold, days)
        return survival_curves.compute_brier_score(fold.test, survival, days)

    def _predict_at_horizon(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Returns the test rows with fold and survival_probability, and each patient's means."""
        days, tables = np.array([self.horizon_days]), []
        for index, fold in enumerate(self.folds.folds):
            survival = self._predict_survival(fold, days)[:, 0]
            rows = fold.select_risks(self.risk_column)
            tables.append(rows.assign(fold=index, survival_probability=survival))
        rows = pd.concat(tables).dropna(subset="survival_probability")
        find_cases_and_controls(self.folds.patients, self.horizon_days)  # Raises without either.
        if rows.empty:
            raise NotEstimableError(survival_curves.NO_BASELINE_REASON)
        keys = list(rows.filter(["patient_id", "time_days", "event", "stratum"]))
        patients = rows.groupby(keys, as_index=False)
        return rows, patients[["risk", "survival_probability"]].mean()


def estimate_calibration_slope(
    rows: pd.DataFrame, horizon_days: float, variance_inflation: float
) -> Summary:
    """Returns the Cox coefficient of log(-log survival_probability), with its test against 1.

    Follow-up is censored at `horizon_days`, and each fold is a stratum. Below 1, the
    probabilities are too extreme.
    """
    survival = rows["survival_probability"].clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    log_hazards = np.log(-np.log(survival.to_numpy()))
    rows = rows.assign(event=rows["event"] & (rows["time_days"] <= horizon_days))
    try:
        cox_fit = fit_cox_model(rows, log_hazards[:, None], rows["fold"].to_numpy())
    except NotEstimableError as error:
        return Summary(reason=str(error))
    (slope,), (standard_error,) = cox_fit.coefficients, cox_fit.standard_errors
    if not standard_error < MAX_STANDARD_ERROR:
        return Summary(reason="the patients of a fold have nearly the same probability")
    return Summary.from_variance(float(slope), variance_inflation * standard_error**2, _SLOPE_RANGE)


def estimate_observed_to_expected(rows: pd.DataFrame, horizon_days: float) -> Summary:
    """Returns the Kaplan-Meier probability of an event, over the mean predicted probability."""
    observed = survival_curves.estimate_survival(rows, horizon_days)
    expected = 1 - rows["survival_probability"].mean()
    if np.isnan(observed.survival) or not expected:
        return Summary(reason=survival_curves.NO_BASELINE_REASON)
    ratio, high, low = ((1 - np.array(observed)) / expected).tolist()
    return Summary(mean=ratio, low=low, high=high)


def compute_decision_curve(
    rows: pd.DataFrame, horizon_days: float, thresholds: NDArray
) -> pd.DataFrame:
    """Returns threshold,net_benefit,treat_all, by Kaplan-Meier estimates.

    A patient is treated if their probability of an event by `horizon_days` is at least the
    threshold. The net benefit is NaN if the treated patients' follow-up ends before that day.
    """

    def compute_net_benefit(treated_rows: pd.DataFrame, odds: Any) -> Any:
        if treated_rows.empty:
            return 0.0
        survival = survival_curves.estimate_survival(treated_rows, horizon_days).survival
        return len(treated_rows) / len(rows) * (1 - survival - survival * odds)

    event_probabilities, odds = 1 - rows["survival_probability"], thresholds / (1 - thresholds)
    net_benefits = [
        compute_net_benefit(rows[event_probabilities >= threshold], threshold_odds)
        for threshold, threshold_odds in zip(thresholds, odds, strict=True)
    ]
    columns = {"net_benefit": net_benefits, "treat_all": compute_net_benefit(rows, odds)}
    return pd.DataFrame({"threshold": thresholds} | columns)


def _convert_to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """NaN becomes None, as strict JSON requires."""
    return table.astype(object).where(table.notna(), None).to_dict("records")
