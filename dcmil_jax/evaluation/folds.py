"""Statistics over folds, with intervals corrected for the folds' shared training patients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pandas as pd

from dcmil_jax.evaluation.calibrator import find_patients_without_risk
from dcmil_jax.evaluation.concordance import compute_concordance
from dcmil_jax.evaluation.estimates import (
    CONCORDANCE_RANGE,
    CROSS_VALIDATION_INFLATION,
    DIFFERENCE_RANGE,
    Estimate,
    NotEstimableError,
    Summary,
    ValueRange,
)
from dcmil_jax.evaluation.survival_curves import compute_censoring_weights

OPTIMISTIC_WARNING = "optimistic: --protocol=paper picked the checkpoints on the reported patients"
_OUTCOME_DTYPES = {"patient_id": object, "time_days": float, "event": bool}
_PREDICTION_DTYPES = {"patient_id": object, "fold": int, "role": object, "risk": float}
_BASELINE_FOLD_COUNT = 5
MIN_GROUP_EVENT_COUNT = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ScoredFold:
    """One fold's risks, joined with outcomes and sorted by patient_id."""

    test: pd.DataFrame
    """With censoring weights from these rows alone, since hospitals differ in follow-up."""
    non_test: pd.DataFrame
    """All other patients of the fold. Their risks may be overfitted."""

    @classmethod
    def from_rows(cls, rows: pd.DataFrame) -> Self:
        test_rows = rows[rows["role"] == "test"]
        # Under --protocol=paper each test patient also has a validation row, which is dropped.
        other_rows = rows[~rows["patient_id"].isin(set(test_rows["patient_id"]))]
        test_rows = test_rows.assign(censoring_weight=compute_censoring_weights(test_rows))
        return cls(test=test_rows, non_test=other_rows)

    def select_risks(self, column: str) -> pd.DataFrame:
        """Returns `test` with the values of `column` as its risk."""
        return self.test if column == "risk" else self.test.assign(risk=self.test[column])


FoldStatistic = Callable[[ScoredFold], Estimate]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredFolds:
    """The folds of a study. An external validation is one fold with the ensemble's mean risks."""

    folds: Sequence[ScoredFold]
    ensemble_folds: Sequence[ScoredFold] = ()
    """In an external validation: the cohort as scored by each model of the ensemble."""
    patients: pd.DataFrame
    """One row for each test patient, with their mean risk."""

    @classmethod
    def from_predictions(cls, fold_predictions: pd.DataFrame, patients: pd.DataFrame) -> Self:
        """Joins patient_id,fold,role,risk with patient_id,time_days,event and any `stratum`.

        If every fold tests every patient, the result is an external validation. Rows with a
        non-finite risk are dropped, and so are all rows of a patient whose test risk is one.
        Columns such as combined_risk, which hold other models' risks, are kept.
        """
        fold_predictions = fold_predictions[
            np.isfinite(fold_predictions["risk"].astype(float))
            & ~fold_predictions["patient_id"].isin(find_patients_without_risk(fold_predictions))
        ]
        outcomes = patients.filter([*_OUTCOME_DTYPES, "stratum"]).astype(_OUTCOME_DTYPES)
        other_risk_columns = list(fold_predictions.filter(regex="_risk$"))
        rows = (
            fold_predictions[[*_PREDICTION_DTYPES, *other_risk_columns]]
            .astype(_PREDICTION_DTYPES)
            .merge(outcomes, on="patient_id")
            .sort_values("patient_id", kind="stable", ignore_index=True)
        )
        folds = [ScoredFold.from_rows(fold_rows) for _, fold_rows in rows.groupby("fold")]
        test_rows = rows[rows["role"] == "test"]
        if "stratum" in rows:
            test_rows = _center_within_strata(test_rows)
        mean_risks = test_rows.groupby("patient_id", as_index=False)[
            ["risk", *other_risk_columns]
        ].mean()
        test_patients = mean_risks.merge(outcomes, on="patient_id")
        if any(len(fold.test) < rows["patient_id"].nunique() for fold in folds):
            return cls(folds=folds, patients=test_patients)
        mean_fold = ScoredFold.from_rows(test_patients.assign(role="test"))
        return cls(folds=[mean_fold], ensemble_folds=folds, patients=test_patients)

    @property
    def test_rows(self) -> pd.DataFrame:
        """The test rows of every fold or, in an external validation, of every model."""
        folds = self.ensemble_folds or self.folds
        return pd.concat([fold.test for fold in folds], ignore_index=True)

    @property
    def rows(self) -> pd.DataFrame:
        """The rows of every fold, in all roles."""
        tables = [rows for fold in self.folds for rows in (fold.test, fold.non_test)]
        return pd.concat(tables, ignore_index=True)

    @property
    def variance_inflation(self) -> float:
        """The factor on a sampling variance that corrects for shared training patients."""
        return CROSS_VALIDATION_INFLATION if len(self.folds) > 1 else 1.0

    @property
    def group_variance_inflation(self) -> float:
        """Likewise for two risk groups, which keep 2 / pi of a normal risk's variance."""
        return 1 + (self.variance_inflation - 1) * 2 / np.pi

    def create_baseline_folds(self) -> "ScoredFolds":
        """Returns folds in which to fit a baseline model.

        An external cohort has no training patients, so it is split into five stratified folds.
        """
        if not self.ensemble_folds:
            return self
        rows = self.patients.filter(["patient_id", "risk", "time_days", "event", "stratum"])
        outcome_ranks = np.lexsort((rows["time_days"], rows["event"])).argsort()
        fold_indices = outcome_ranks % _BASELINE_FOLD_COUNT
        tables = [
            rows.assign(fold=index, role=np.where(fold_indices == index, "test", "validation"))
            for index in np.unique(fold_indices)
        ]
        return ScoredFolds.from_predictions(pd.concat(tables), rows)

    def summarize_statistic(
        self, statistic: FoldStatistic, value_range: ValueRange = CONCORDANCE_RANGE
    ) -> Summary:
        """Returns the mean over folds. `statistic` gives an influence for each row of `test`.

        The variance is `variance_inflation` times the mean's sampling variance. Folds can also
        differ by their training, so the variance between them, over their count, is a lower bound.
        """
        results = [_evaluate_statistic(statistic, fold) for fold in self.folds]
        ensemble_results = [_evaluate_statistic(statistic, fold) for fold in self.ensemble_folds]
        fold_values = tuple(
            result.value if isinstance(result, Estimate) else None
            for result in ensemble_results or results
        )
        estimates = {
            fold: result
            for fold, result in zip(self.folds, results, strict=True)
            if isinstance(result, Estimate)
        }
        failure_reason = next((result for result in results if isinstance(result, str)), None)
        if not estimates:
            return Summary(folds=fold_values, reason=failure_reason)

        defined_values = [value for value in fold_values if value is not None]
        std = float(np.std(defined_values, ddof=1)) if len(defined_values) > 1 else None
        variance = self._compute_variance(
            pd.concat([fold.test["patient_id"] for fold in estimates]),
            np.concatenate([result.influence for result in estimates.values()]) / len(estimates),
        )
        if std is not None and not self.ensemble_folds:
            variance = max(variance, std**2 / len(estimates))
        mean = float(np.mean([estimate.value for estimate in estimates.values()]))
        summary = Summary.from_variance(mean, variance, value_range)
        reason = summary.reason
        if failure_reason and not reason:
            reason = f"from {len(estimates)} of {len(results)} folds; elsewhere {failure_reason}"
        return dataclasses.replace(summary, folds=fold_values, std=std, reason=reason)

    def summarize_difference(
        self, statistic: Callable[[pd.DataFrame], Estimate], column: str, reference_column: str
    ) -> Summary:
        """Returns `statistic` of the risks in `column`, minus that of `reference_column`."""

        def compute_difference(fold: ScoredFold) -> Estimate:
            estimate = statistic(fold.select_risks(column))
            return estimate - statistic(fold.select_risks(reference_column))

        return self.summarize_statistic(compute_difference, DIFFERENCE_RANGE)

    def compute_stratified_c(self, groups: pd.Series) -> Summary:
        """Returns C over the pairs that share a fold and a value of `groups` (by patient_id).

        The pairs of all folds are pooled, so a group may be too small for a C-index in each fold.
        """
        rows = pd.concat([fold.test.assign(fold=index) for index, fold in enumerate(self.folds)])
        rows = rows.assign(group=rows["patient_id"].map(groups)).dropna(subset="group")
        if rows.loc[rows["event"], "patient_id"].nunique() < MIN_GROUP_EVENT_COUNT:
            return Summary(reason=f"fewer than {MIN_GROUP_EVENT_COUNT} events")
        strata = rows.groupby(["fold", "group"]).ngroup().to_numpy()
        try:
            estimate = compute_concordance(rows, strata=strata)
        except NotEstimableError as error:
            return Summary(reason=str(error))
        variance = self._compute_variance(rows["patient_id"], estimate.influence)
        return Summary.from_variance(estimate.value, variance, CONCORDANCE_RANGE)

    def _compute_variance(self, patient_ids: pd.Series, row_influence: np.ndarray) -> float:
        # With repeats a patient has several rows, which are not independent.
        influence = np.bincount(pd.factorize(patient_ids)[0], row_influence)
        return self.variance_inflation * float(influence @ influence)


def _center_within_strata(test_rows: pd.DataFrame) -> pd.DataFrame:
    """Removes each fold's offset for each stratum, which a stratified loss leaves arbitrary."""
    means = test_rows.groupby(["fold", "stratum"])["risk"].transform("mean")
    return test_rows.assign(risk=test_rows["risk"] - means)


def _evaluate_statistic(statistic: FoldStatistic, fold: ScoredFold) -> Estimate | str:
    """Returns the estimate, or the reason why it is not estimable."""
    try:
        return statistic(fold) if len(fold.test) else "no patient is tested"
    except NotEstimableError as error:
        return str(error)
