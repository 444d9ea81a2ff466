"""Maps a fold's raw risks to standardized risks, risk groups and survival probabilities.

Training and prediction use this module, so it must not import scikit-survival.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.cox import (
    RiskSets,
    compute_relative_hazard,
    fit_shrunk_coefficient,
    get_outcomes,
)
from dcmil_jax.evaluation.estimates import CROSS_VALIDATION_INFLATION

_MIN_RELATIVE_STD = 1e-7
_MONTHS_PER_YEAR = 12
_MAX_GRID_MONTH_COUNT = 60 * _MONTHS_PER_YEAR


@dataclasses.dataclass(frozen=True, kw_only=True)
class RiskCalibrator:
    """Parameters fitted to one fold's held-out patients. Higher risk means an earlier event.

    The field names are keys of `model.json`.
    """

    mean: float
    std: float
    cutoff: float
    """The median standardized risk. A patient above it is in the high-risk group."""
    slope: float = 0.0
    """The log hazard ratio per unit of standardized risk. Never negative, so order is kept."""
    grid_days: tuple[float, ...] = ()
    """The days on which the hazard may rise. They are exact event days until `resample_to_grid`."""
    cumulative_hazard: tuple[float, ...] = ()
    """The cumulative hazard at each of `grid_days`, for a standardized risk of 0."""
    follow_up_days: float = 0.0
    """The longest follow-up among the held-out patients, or the last grid day within it."""
    strata: Mapping[str, "RiskCalibrator"] = dataclasses.field(default_factory=dict)
    """With `--strata`, each one's calibrator. It has its own cutoff and baseline hazard, which
    replace those above, so a patient of another stratum has no risk group or probability."""

    @classmethod
    def fit_scale(cls, raw_risks: ArrayLike, strata: ArrayLike | None = None) -> Self:
        """Fits only the scale and the cutoffs. Probabilities are NaN until `fit_survival`."""
        raw_risks = np.asarray(raw_risks, float)
        # Risks that differ only by rounding error count as constant, so it is not amplified.
        is_constant = not raw_risks.std() > _MIN_RELATIVE_STD * np.abs(raw_risks).max()
        mean, std = float(raw_risks.mean()), 1.0 if is_constant else float(raw_risks.std())
        risks = pd.Series((raw_risks - mean) / std)
        calibrator = cls(mean=mean, std=std, cutoff=float(np.median(risks)))
        return calibrator if strata is None else calibrator._add_strata(risks, np.asarray(strata))

    @classmethod
    def from_log_hazards(cls, rows: pd.DataFrame) -> Self:
        """Fits only the baseline hazard to risk,time_days,event, where risk is a log hazard."""
        return cls(mean=0.0, std=1.0, cutoff=0.0, slope=1.0)._fit_baselines(rows)

    def fit_survival(self, rows: pd.DataFrame) -> Self:
        """Fits the slope and the baseline hazard to held-out, standardized risk,time_days,event.

        The slope is shrunk toward its present value: 0 in a study, so that a weak signal gives
        similar probabilities, and the study's slope in a recalibration. If `rows` has
        `stratum`, each has its own baseline hazard.
        """
        risks = rows["risk"].to_numpy(float)
        slope_change = fit_shrunk_coefficient(
            risks,
            *get_outcomes(rows),
            offset=self.slope * risks,
            variance_inflation=get_variance_inflation(rows),
            strata=get_strata(rows),
        )
        slope = max(0.0, self.slope + slope_change)
        return dataclasses.replace(self, slope=slope)._fit_baselines(rows)

    def _add_strata(self, risks: pd.Series, strata: NDArray) -> Self:
        """Adds a calibrator for each new stratum, whose cutoff is its median among `risks`."""
        new_strata = {
            str(name): RiskCalibrator(mean=self.mean, std=self.std, cutoff=float(median))
            for name, median in risks.groupby(strata).median().items()
        }
        return dataclasses.replace(self, strata=new_strata | dict(self.strata))

    def _fit_baselines(self, rows: pd.DataFrame) -> Self:
        """A stratum without `rows` keeps its own slope and baseline hazard."""
        if "stratum" not in rows:
            return self._fit_baseline(rows)
        strata = dict(self._add_strata(rows["risk"], rows["stratum"].to_numpy()).strata)
        for name, stratum_rows in rows.groupby("stratum"):
            calibrator = dataclasses.replace(strata[str(name)], slope=self.slope)
            strata[str(name)] = calibrator._fit_baseline(stratum_rows)
        return dataclasses.replace(self, strata=strata)

    def _fit_baseline(self, rows: pd.DataFrame) -> Self:
        time_days, event = get_outcomes(rows)
        risk_sets = RiskSets(time_days, event)
        hazard = compute_relative_hazard(self.slope * rows["risk"].to_numpy(float))
        return dataclasses.replace(
            self,
            grid_days=tuple(risk_sets.event_days.tolist()),
            cumulative_hazard=tuple(risk_sets.compute_cumulative_hazard(hazard)[1:].tolist()),
            follow_up_days=float(time_days.max(initial=0)),
        )

    def resample_to_grid(self, horizon_days: float) -> Self:
        """Returns the calibrator with no patient's exact day in it, for publication.

        The grid has each month (365 / 12 days) and `horizon_days`, up to `follow_up_days` or 60
        years. Probabilities on its days are unchanged. Between two of them the earlier one's
        applies. Resampling the result again changes nothing.
        """
        days = _create_grid(horizon_days, self.follow_up_days)
        # An empty grid records that no held-out patient had an event.
        grid_days = days if self.grid_days else days[:0]
        return dataclasses.replace(
            self,
            grid_days=tuple(grid_days.tolist()),
            cumulative_hazard=tuple(self._get_cumulative_hazard(grid_days).tolist()),
            follow_up_days=float(days[-1]),
            strata={
                name: item.resample_to_grid(horizon_days) for name, item in self.strata.items()
            },
        )

    def standardize_risks(self, raw_risks: ArrayLike) -> NDArray:
        """Returns the risks in standard deviations from the validation patients' mean."""
        return (np.asarray(raw_risks, float) - self.mean) / self.std

    def predict_survival(self, standardized_risks: ArrayLike, days: ArrayLike) -> NDArray:
        """Returns (patient, day) probabilities of having had no event.

        A probability is NaN for a non-finite risk, beyond `follow_up_days`, and if no held-out
        patient had an event.
        """
        days = np.atleast_1d(np.asarray(days, float))
        baseline = self._get_cumulative_hazard(days)
        baseline[(days > self.follow_up_days) | (not self.grid_days)] = np.nan
        risks = np.asarray(standardized_risks, float)
        hazard = compute_relative_hazard(self.slope * np.where(np.isfinite(risks), risks, np.nan))
        return np.exp(-np.outer(hazard, baseline))

    def _get_cumulative_hazard(self, days: NDArray) -> NDArray:
        step_indices = np.searchsorted(self.grid_days, days, side="right")
        return np.r_[0.0, self.cumulative_hazard][step_indices]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Reverses `to_json`. Format 1 stores `grid_days` under the key event_days."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        if "event_days" in fields:
            fields["grid_days"] = fields.pop("event_days")
        strata = {name: cls.from_json(item) for name, item in fields.pop("strata", {}).items()}
        return cls(**fields, strata=strata)


def _create_grid(horizon_days: float, max_days: float) -> NDArray:
    # Dividing first makes each whole year an exact multiple of 365.
    years = np.arange(_MAX_GRID_MONTH_COUNT + 1) / _MONTHS_PER_YEAR
    days = np.union1d(365 * years, [horizon_days])
    return days[days <= max_days]


def get_variance_inflation(held_out_rows: pd.DataFrame) -> float:
    """The risks of several rotations are cross-validated: each trained on the others' patients."""
    is_rotated = "rotation" in held_out_rows and held_out_rows["rotation"].nunique() > 1
    return CROSS_VALIDATION_INFLATION if is_rotated else 1.0


def _match_calibrators(
    rows: pd.DataFrame, calibrators: Mapping[int, RiskCalibrator]
) -> Iterator[tuple[RiskCalibrator, NDArray]]:
    """Yields the calibrator of each fold, or of each of its strata, with the mask of its rows."""
    for fold_index, calibrator in calibrators.items():
        fold_mask = rows["fold"].to_numpy() == fold_index
        if not calibrator.strata:
            yield calibrator, fold_mask
        elif "stratum" in rows:
            for name, stratum_calibrator in calibrator.strata.items():
                yield stratum_calibrator, fold_mask & (rows["stratum"] == name).to_numpy()


def _get_row_values(
    rows: pd.DataFrame, calibrators: Mapping[int, RiskCalibrator], field_name: str
) -> pd.Series:
    """Returns a field of each row's calibrator, or NaN for a row without one."""
    values = pd.Series(np.nan, rows.index)
    for calibrator, mask in _match_calibrators(rows, calibrators):
        values[mask] = getattr(calibrator, field_name)
    return values


def predict_patient_survival(
    fold_predictions: pd.DataFrame, calibrators: Mapping[int, RiskCalibrator], days: ArrayLike
) -> pd.DataFrame:
    """Returns (patient, day) survival probabilities, averaged over each patient's rows.

    `fold_predictions` has patient_id, fold, risk and any stratum. The result is indexed by id.
    """
    survival = np.full((len(fold_predictions), np.size(days)), np.nan)
    risks = fold_predictions["risk"].to_numpy()
    for calibrator, mask in _match_calibrators(fold_predictions, calibrators):
        survival[mask] = calibrator.predict_survival(risks[mask], days)
    return pd.DataFrame(survival).groupby(fold_predictions["patient_id"].to_numpy()).mean()


def create_survival_table(
    fold_predictions: pd.DataFrame, calibrators: Mapping[int, RiskCalibrator], horizon_days: float
) -> pd.DataFrame:
    """Returns patient_id,time_days,survival of the test rows, for each month and the horizon.

    A curve ends with the shortest follow-up among the patient's folds, since a mean over fewer
    folds could rise.
    """
    rows = fold_predictions[fold_predictions["role"] == "test"]
    follow_ups = _get_row_values(rows, calibrators, "follow_up_days")
    days = _create_grid(horizon_days, follow_ups.fillna(0).to_numpy().max(initial=0))
    survival = predict_patient_survival(rows, calibrators, days)
    last_days = follow_ups.groupby(rows["patient_id"]).min()
    is_covered = days <= last_days[survival.index].to_numpy(float)[:, None]
    patient_indices, day_indices = np.nonzero(is_covered & survival.notna().to_numpy())
    columns = {
        "patient_id": survival.index[patient_indices],
        "time_days": days[day_indices].round(2),
        "survival": survival.to_numpy()[patient_indices, day_indices],
    }
    return pd.DataFrame(columns)


def find_patients_without_risk(fold_predictions: pd.DataFrame) -> set[str]:
    """Returns the patients who have a missing or non-finite risk in any test row."""
    test_rows = fold_predictions[fold_predictions["role"] == "test"]
    return set(test_rows.loc[~np.isfinite(test_rows["risk"].astype(float)), "patient_id"])


def compute_patient_predictions(
    fold_predictions: pd.DataFrame, calibrators: Mapping[int, RiskCalibrator], horizon_days: float
) -> pd.DataFrame:
    """Averages the test rows of patient_id,fold,role,risk into one row a patient, sorted by id.

    A patient with a non-finite risk in any test row has a risk of NaN. For them, and without
    `calibrators`, risk_group is empty and survival_probability is NaN. The column risk_std is
    present only if some patient has several test rows.
    """
    test_rows = fold_predictions[fold_predictions["role"] == "test"]
    has_risk = ~test_rows["patient_id"].isin(find_patients_without_risk(test_rows))
    test_rows = test_rows.assign(risk=test_rows["risk"].astype(float).where(has_risk))
    cutoffs = _get_row_values(test_rows, calibrators, "cutoff")
    rows_by_patient = test_rows.assign(cutoff=cutoffs).groupby("patient_id")
    predictions = rows_by_patient[["risk"]].mean()
    risks, mean_cutoffs = predictions["risk"], rows_by_patient["cutoff"].mean()
    # Both comparisons are false for a risk or a cutoff of NaN.
    predictions["risk_group"] = np.select(
        [risks > mean_cutoffs, risks <= mean_cutoffs], ["high", "low"], ""
    )
    survival = predict_patient_survival(test_rows, calibrators, [horizon_days])
    predictions["survival_probability"] = survival[0]
    if len(test_rows) > len(predictions):
        predictions["risk_std"] = rows_by_patient["risk"].std()
    return predictions.reset_index()
