"""Kaplan-Meier estimates, and the accuracy of predicted survival: Brier scores and calibration.

`rows` is a table with time_days and a boolean event.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special
from sksurv.nonparametric import kaplan_meier_estimator

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.concordance import find_cases_and_controls
from dcmil_jax.evaluation.cox import RiskSets, get_outcomes, list_stratum_masks
from dcmil_jax.evaluation.estimates import Z95, Estimate, NotEstimableError

NO_BASELINE_REASON = (
    "some patients have no probability: the model's held-out patients of their fold or stratum "
    "have no event, or are not followed to the horizon"
)
_CALIBRATION_GROUP_SIZE = 30
_MIN_CALIBRATION_GROUPS, _MAX_CALIBRATION_GROUPS = 2, 5


def fit_kaplan_meier(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns days,survival,low,high from day 0, with pointwise log-log 95% limits."""
    days, survival, (low, high) = kaplan_meier_estimator(
        rows["event"].to_numpy(), rows["time_days"].to_numpy(), conf_type="log-log"
    )
    return pd.DataFrame(
        {
            "days": np.r_[0, days],
            "survival": np.r_[1, survival],
            "low": np.r_[1, low],
            "high": np.r_[1, high],
        }
    )


def evaluate_curve(curve: pd.DataFrame, days: ArrayLike) -> pd.DataFrame:
    """Returns the row of a `fit_kaplan_meier` curve that applies at each of `days`."""
    return curve.iloc[np.searchsorted(curve["days"], np.atleast_1d(days), side="right") - 1]


class SurvivalEstimate(NamedTuple):
    survival: float
    low: float
    high: float


def estimate_survival(rows: pd.DataFrame, day: float) -> SurvivalEstimate:
    """Returns the Kaplan-Meier survival at `day`, or NaN if follow-up ends before it.

    At 0 and at 1 the log-log interval has no width, so there it is the beta product interval,
    which without censoring is Clopper and Pearson's. Strata are estimated separately and averaged.
    """
    _, survival, low, high = evaluate_curve(fit_kaplan_meier(rows), day).iloc[0]
    time_days, event = get_outcomes(rows)
    if survival > 0 and time_days.max() < day:
        return SurvivalEstimate(np.nan, np.nan, np.nan)
    if 0 < survival < 1 and (strata := get_strata(rows)).any():
        return _average_strata(time_days, event, strata, day)
    if survival == 1:
        low = 0.025 ** (1 / (time_days >= day).sum())
    elif survival == 0:
        # The upper limit is a quantile of a product of one beta variable for each event day. That
        # is approximated by the beta distribution with the same two moments.
        risk_sets = RiskSets(time_days, event)
        totals = risk_sets.sum_values(np.ones(len(rows))) + 1
        alphas = totals - risk_sets.event_counts
        mean = np.prod(alphas / totals)
        variance = mean * np.prod((alphas + 1) / (totals + 1)) - mean**2
        precision = mean * (1 - mean) / variance - 1
        high = special.betaincinv(mean * precision, (1 - mean) * precision, 0.975)
    return SurvivalEstimate(float(survival), float(low), float(high))


def _average_strata(
    time_days: NDArray, event: NDArray, strata: NDArray, day: float
) -> SurvivalEstimate:
    """Weights the strata's estimates by size, with Greenwood's variances.

    One curve of all patients would be biased if the strata differ in survival and in follow-up.
    """
    survival = variance = 0.0
    for mask in strata == np.unique(strata)[:, None]:
        risk_sets = RiskSets(time_days[mask], event[mask] & (time_days[mask] <= day))
        sizes, event_counts = risk_sets.sum_values(np.ones(mask.sum())), risk_sets.event_counts
        share = mask.mean() * np.prod(1 - event_counts / sizes)
        survival += share
        variance += share**2 * np.sum(event_counts / sizes / np.maximum(sizes - event_counts, 1))
    exponent = np.exp(Z95 * np.sqrt(variance) / (survival * -np.log(survival)))
    return SurvivalEstimate(*(float(survival**power) for power in (1, exponent, 1 / exponent)))


def compute_censoring_survival(rows: pd.DataFrame, days: ArrayLike) -> NDArray:
    """Returns the reverse Kaplan-Meier probability of being uncensored at each of `days`."""
    step_days, probabilities = kaplan_meier_estimator(
        rows["event"].to_numpy(), rows["time_days"].to_numpy(), reverse=True
    )
    return np.r_[1.0, probabilities][np.searchsorted(step_days, np.asarray(days), side="right")]


def compute_survival(rows: pd.DataFrame, days: ArrayLike) -> NDArray:
    """Returns the Kaplan-Meier survival at each of `days`."""
    return evaluate_curve(fit_kaplan_meier(rows), days)["survival"].to_numpy()


def evaluate_by_stratum(
    rows: pd.DataFrame,
    fitting_rows: pd.DataFrame,
    days: NDArray,
    compute_curve: Callable[[pd.DataFrame, NDArray], NDArray],
) -> NDArray:
    """Returns (row, day): the curve of the `fitting_rows` of each row's stratum, or NaN."""
    strata, fitting_strata = np.split(get_strata(pd.concat([rows, fitting_rows])), [len(rows)])
    values = np.full((len(rows), len(days)), np.nan)
    for stratum in np.intersect1d(strata, fitting_strata):
        values[strata == stratum] = compute_curve(fitting_rows[fitting_strata == stratum], days)
    return values


def compute_censoring_weights(rows: pd.DataFrame) -> NDArray:
    """Returns each event's inverse probability of censoring weight within its stratum, else 0."""
    if rows.empty:
        return np.zeros(0)
    probabilities, event = np.zeros(len(rows)), rows["event"].to_numpy()
    for mask in list_stratum_masks(get_strata(rows), event):
        probabilities[mask] = compute_censoring_survival(rows[mask], rows["time_days"][mask])
    has_weight = event & (probabilities > 0)
    return np.divide(1.0, probabilities, out=np.zeros(len(rows)), where=has_weight)


def compute_median_follow_up_days(rows: pd.DataFrame) -> float | None:
    """Returns the reverse Kaplan-Meier median, or None if the curve does not reach 0.5."""
    days = np.unique(rows["time_days"])
    days_from_median = days[compute_censoring_survival(rows, days) <= 0.5]
    return float(days_from_median[0]) if len(days_from_median) else None


def compute_brier_score(rows: pd.DataFrame, survival: NDArray, days: NDArray) -> Estimate:
    """Returns the Brier score of (patient, day) `survival`: at one day, or averaged over `days`.

    `rows` also has censoring_weight: the result of `compute_censoring_weights` for these rows.
    """
    find_cases_and_controls(rows, days[-1])  # Raises if either group is empty.
    if np.isnan(survival).any():
        raise NotEstimableError(NO_BASELINE_REASON)
    is_at_risk = rows["time_days"].to_numpy()[:, None] > days
    censoring_survival = evaluate_by_stratum(rows, rows, days, compute_censoring_survival)
    censoring_survival[~is_at_risk] = 1  # It is unused there, and may be 0.
    event_weights = rows["censoring_weight"].to_numpy()[:, None]
    daily_losses = np.where(
        is_at_risk, (1 - survival) ** 2 / censoring_survival, survival**2 * event_weights
    )
    if len(days) > 1:
        losses = np.trapezoid(daily_losses, days) / np.ptp(days)
    else:
        losses = daily_losses[:, 0]
    return Estimate(float(losses.mean()), (losses - losses.mean()) / len(losses))


def compute_calibration(rows: pd.DataFrame, horizon_days: float) -> pd.DataFrame:
    """Compares survival_probability with Kaplan-Meier survival, in two to five equal groups.

    `rows` also has risk, which orders patients of equal probability. Returns
    patients,predicted,observed,low,high. The last three are NaN for a group whose follow-up ends
    before `horizon_days`.
    """
    group_count = np.clip(
        len(rows) // _CALIBRATION_GROUP_SIZE, _MIN_CALIBRATION_GROUPS, _MAX_CALIBRATION_GROUPS
    )
    rows = rows.sort_values(["survival_probability", "risk"], ascending=[True, False])
    records = [
        (len(group), group["survival_probability"].mean(), *estimate_survival(group, horizon_days))
        for _, group in rows.groupby(np.arange(len(rows)) * group_count // len(rows))
    ]
    return pd.DataFrame(records, columns=["patients", "predicted", "observed", "low", "high"])
