"""Hazard ratios and tests on the pooled test patients.

`rows` is a table with time_days and a boolean event. If it has `stratum`, risk sets stay within
each. `variance_inflation` multiplies a variance to correct for the folds' shared training patients.
Values named conditional omit it, and so treat the fitted models as fixed.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize, special, stats

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.cox import (
    EfronTerms,
    RiskSets,
    compute_efron_likelihood,
    compute_relative_hazard,
    fit_ridge_cox,
    get_outcomes,
    list_stratum_masks,
)
from dcmil_jax.evaluation.estimates import (
    Z95,
    NotEstimableError,
    compute_two_sided_p,
    format_interval,
)

_MIN_EVENTS_PER_TERM = 2
MAX_STANDARD_ERROR = 10.0
"""A log hazard ratio with a larger standard error has diverged."""
_STABILIZING_PENALTY = 1e-6
"""A prior with a standard deviation of 1,000, which affects only a diverging coefficient."""
_MAX_ITERATION_COUNT = 100
_MAX_NEWTON_DECREMENT = 1e-6
_NO_CONVERGENCE_REASON = "the Cox model does not converge"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HazardRatio:
    """A hazard ratio with its 95% interval and Wald test. `reason` explains a `ratio` of None."""

    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    conditional_low: float | None = None
    conditional_high: float | None = None
    reason: str | None = None

    def __str__(self) -> str:
        return format_interval(self.ratio, self.low, self.high, self.reason, decimal_count=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChiSquaredTest:
    """A chi-squared test. `reason` explains a `p` of None."""

    chi_squared: float | None = None
    degrees_of_freedom: int = 1
    p: float | None = None
    conditional_p: float | None = None
    reason: str | None = None

    @classmethod
    def from_statistic(
        cls, chi_squared: float, variance_inflation: float, degrees_of_freedom: int = 1
    ) -> Self:
        chi_squared = max(0.0, float(chi_squared))
        return cls(
            chi_squared=chi_squared,
            degrees_of_freedom=degrees_of_freedom,
            p=float(special.chdtrc(degrees_of_freedom, chi_squared / variance_inflation)),
            conditional_p=float(special.chdtrc(degrees_of_freedom, chi_squared)),
        )


@dataclasses.dataclass(frozen=True)
class CoxFit:
    """The result of `fit_cox_model`."""

    coefficients: NDArray
    standard_errors: NDArray
    log_likelihood: float

    def compute_hazard_ratio(self, column_index: int, variance_inflation: float) -> HazardRatio:
        coefficient = self.coefficients[column_index]
        standard_error = self.standard_errors[column_index]
        if not standard_error < MAX_STANDARD_ERROR:
            return HazardRatio(reason="it separates the patients with events from the rest")
        corrected_error = standard_error * np.sqrt(variance_inflation)
        errors = np.array([0, -corrected_error, corrected_error, -standard_error, standard_error])
        ratio, low, high, conditional_low, conditional_high = np.exp(
            coefficient + Z95 * errors
        ).tolist()
        return HazardRatio(
            ratio=ratio,
            low=low,
            high=high,
            p=compute_two_sided_p(coefficient / corrected_error),
            conditional_low=conditional_low,
            conditional_high=conditional_high,
        )


def fit_cox_model(
    rows: pd.DataFrame, design_matrix: NDArray, strata: NDArray | None = None
) -> CoxFit:
    """Fits a Cox model with Efron's ties to the (patient, term) `design_matrix`.

    Each value of `strata`, within each stratum of `rows`, has its own baseline hazard.

    If a term separates the patients, as a level without events does, the other coefficients and
    the likelihood converge to their limits. `CoxFit.compute_hazard_ratio` detects such a term.
    """
    _validate_design_matrix(rows, design_matrix)
    time_days, event = get_outcomes(rows)
    strata = get_strata(rows, strata)
    compute_likelihood = functools.partial(
        compute_efron_likelihood, design_matrix, time_days, event, strata=strata
    )

    def compute_loss_and_gradient(coefficients: NDArray) -> tuple[float, NDArray]:
        penalty_gradient = _STABILIZING_PENALTY * coefficients
        log_likelihood, score, _ = compute_likelihood(coefficients)
        loss = penalty_gradient @ coefficients / 2 - log_likelihood
        if not np.isfinite([loss, *score]).all():  # The hazards underflowed: reject the step.
            return np.inf, np.zeros_like(coefficients)
        return loss, penalty_gradient - score

    def compute_hessian(coefficients: NDArray) -> NDArray:
        information = np.nan_to_num(compute_likelihood(coefficients).information)
        return information + _STABILIZING_PENALTY * np.eye(len(coefficients))

    # Plain Newton steps overshoot on levels with few patients.
    with np.errstate(all="ignore"):
        try:
            result = optimize.minimize(
                compute_loss_and_gradient,
                fit_ridge_cox(design_matrix, time_days, event, strata=strata),
                jac=True,
                hess=compute_hessian,
                method="trust-exact",
                options={"gtol": 1e-6, "maxiter": _MAX_ITERATION_COUNT},
            )
            covariance = np.linalg.inv(result.hess)
        except ValueError:  # Includes LinAlgError.
            raise NotEstimableError(_NO_CONVERGENCE_REASON) from None
        log_likelihood = compute_likelihood(result.x).log_likelihood
        cox_fit = CoxFit(result.x, np.sqrt(np.diag(covariance)), log_likelihood)
    is_converged = abs(result.jac @ covariance @ result.jac) < _MAX_NEWTON_DECREMENT
    if not (is_converged and np.isfinite(cox_fit.log_likelihood)):
        raise NotEstimableError(_NO_CONVERGENCE_REASON)
    return cox_fit


def estimate_hazard_ratio(
    rows: pd.DataFrame, values: NDArray, variance_inflation: float
) -> HazardRatio:
    """Returns the hazard ratio per unit of `values`."""
    try:
        cox_fit = fit_cox_model(rows, values.astype(float)[:, None])
    except NotEstimableError as error:
        return HazardRatio(reason=str(error))
    return cox_fit.compute_hazard_ratio(0, variance_inflation)


def run_logrank_test(
    rows: pd.DataFrame, is_high_risk: NDArray, variance_inflation: float
) -> ChiSquaredTest:
    """Tests whether the two risk groups have the same survival. scikit-survival has no strata."""
    try:
        _validate_design_matrix(rows, is_high_risk[:, None])
    except NotEstimableError as error:
        return ChiSquaredTest(reason=str(error))
    time_days, event = get_outcomes(rows)
    excess_events, variance = (event & is_high_risk).sum(), 0.0
    for mask in list_stratum_masks(get_strata(rows), event):
        risk_sets = RiskSets(time_days[mask], event[mask])
        sizes, event_counts = risk_sets.sum_values(np.ones(mask.sum())), risk_sets.event_counts
        fractions = risk_sets.sum_values(is_high_risk[mask].astype(float)) / sizes
        excess_events -= event_counts @ fractions
        tie_factors = (sizes - event_counts) / np.maximum(sizes - 1, 1)
        variance += event_counts @ (fractions * (1 - fractions) * tie_factors)
    if not variance:
        return ChiSquaredTest(reason="the groups are never at risk together")
    return ChiSquaredTest.from_statistic(excess_events**2 / variance, variance_inflation)


def run_proportional_hazards_test(rows: pd.DataFrame, values: NDArray) -> ChiSquaredTest:
    """Grambsch and Therneau's score test for a trend in the log hazard ratio over ranked time.

    It equals R's `cox.zph(transform="rank")`, which also ranks the censored times. A small p is
    evidence against proportional hazards. It is conditional on the fitted models.
    """
    try:
        (coefficient,) = fit_cox_model(rows, values[:, None]).coefficients
    except NotEstimableError as error:
        return ChiSquaredTest(reason=str(error))
    time_days, event = get_outcomes(rows)
    hazard = compute_relative_hazard(values * coefficient)

    patient_ranks, blocks = stats.rankdata(time_days), []
    for mask in list_stratum_masks(get_strata(rows), event):
        # The hazard-weighted mean and variance of `values` in the risk set of each event.
        terms = EfronTerms(time_days[mask], event[mask])
        total_hazard, first_moments, second_moments = (
            terms.sum_by_term((hazard * values**power)[mask]) for power in range(3)
        )
        means = first_moments / total_hazard
        indices = np.flatnonzero(mask & event)[np.argsort(time_days[mask & event])]
        variances = second_moments / total_hazard - means**2
        blocks.append([patient_ranks[indices], values[indices] - means, variances])
    time_ranks, schoenfeld_residuals, variances = np.concatenate(blocks, axis=1)
    if not variances.sum() > 1e-3 or not np.ptp(time_ranks[variances > 1e-9]):
        return ChiSquaredTest(reason="too few events inform the hazard ratio")
    time_ranks -= np.average(time_ranks, weights=variances)
    chi_squared = (time_ranks @ schoenfeld_residuals) ** 2 / (time_ranks**2 @ variances)
    return ChiSquaredTest.from_statistic(chi_squared, variance_inflation=1.0)


def run_interaction_test(rows: pd.DataFrame, values: NDArray, groups: NDArray) -> ChiSquaredTest:
    """Tests by the likelihood ratio whether the hazard ratio of `values` differs between `groups`.

    Each group has its own baseline hazard. The folds' shared training patients shift all groups'
    log hazard ratios alike, so the test needs no correction.
    """
    levels = np.unique(groups)
    if len(levels) < 2:
        return ChiSquaredTest(reason="fewer than two groups have enough events")
    try:
        full_fit = fit_cox_model(rows, values[:, None] * (groups[:, None] == levels), groups)
        nested_fit = fit_cox_model(rows, values[:, None], groups)
    except NotEstimableError as error:
        return ChiSquaredTest(reason=str(error))
    chi_squared = 2 * (full_fit.log_likelihood - nested_fit.log_likelihood)
    return ChiSquaredTest.from_statistic(chi_squared, 1.0, degrees_of_freedom=len(levels) - 1)


def standardize_column(column: pd.Series) -> NDArray:
    """Returns z-scores, or zeros if `column` is constant."""
    values = column.to_numpy(float)
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros(len(values))


def _validate_design_matrix(rows: pd.DataFrame, design_matrix: NDArray) -> None:
    event_count = rows["event"].sum()
    min_event_count = _MIN_EVENTS_PER_TERM * design_matrix.shape[1]
    if event_count < min_event_count:
        raise NotEstimableError(f"{event_count} events are too few; {min_event_count} are needed")
    if (design_matrix == design_matrix[0]).all():
        raise NotEstimableError("all patients have the same value")
