"""A ridge Cox model with Breslow's ties, and Efron's likelihood. Both are linear in patients.

Training and prediction use this module, so it must not import scikit-survival.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize

_MAX_LOG_HAZARD = 200


class RiskSets:
    """The patients at risk at each distinct event time.

    Attributes:
        event_days: The distinct event times, in ascending order.
        event_counts: The number of events at each of `event_days`.
        membership_counts: For each patient, the number of risk sets that contain them. These are
            always the earliest sets.
    """

    def __init__(self, time_days: NDArray, event: NDArray) -> None:
        self.event_days, self.event_counts = np.unique(time_days[event], return_counts=True)
        self.membership_counts = np.searchsorted(self.event_days, time_days, side="right")

    def sum_values(self, patient_values: NDArray) -> NDArray:
        """Returns the sum of `patient_values` over each risk set."""
        sums_by_last_set = np.bincount(
            self.membership_counts, patient_values, minlength=len(self.event_days) + 1
        )
        return np.cumsum(sums_by_last_set[::-1])[::-1][1:]

    def compute_cumulative_hazard(self, relative_hazard: NDArray) -> NDArray:
        """Returns Breslow's cumulative baseline hazard: 0, then its value at each event time."""
        return np.r_[0.0, np.cumsum(self.event_counts / self.sum_values(relative_hazard))]


def list_stratum_masks(strata: NDArray | None, event: NDArray) -> list[NDArray]:
    """Returns a mask of each stratum that has an event. None is one stratum."""
    strata = np.zeros(len(event)) if strata is None else strata
    return [strata == stratum for stratum in np.unique(strata[event])]


def compute_relative_hazard(log_hazard: NDArray) -> NDArray:
    """Returns the exponential of `log_hazard`, clipped so that it is finite and positive."""
    return np.exp(np.clip(log_hazard, -_MAX_LOG_HAZARD, _MAX_LOG_HAZARD))


class EfronTerms:
    """The terms of Efron's likelihood: one for each event, in order of time.

    The l-th of d tied events has a risk set without l / d of each of those patients.
    """

    def __init__(self, time_days: NDArray, event: NDArray) -> None:
        self._risk_sets, self._event = RiskSets(time_days, event), event
        tie_counts = self._risk_sets.event_counts
        self._set_indices = indices = np.repeat(np.arange(len(tie_counts)), tie_counts)
        tie_ranks = np.arange(len(indices)) - np.searchsorted(indices, indices)
        self._fractions = tie_ranks / tie_counts[indices]

    def sum_by_term(self, patient_values: NDArray) -> NDArray:
        """Returns the sum of `patient_values` over each term's risk set."""
        own_set_indices = self._risk_sets.membership_counts[self._event] - 1
        tied_sums = np.bincount(own_set_indices, patient_values[self._event])
        sums = self._risk_sets.sum_values(patient_values)
        return sums[self._set_indices] - self._fractions * tied_sums[self._set_indices]

    def sum_by_patient(self, term_values: NDArray) -> NDArray:
        """The transpose of `sum_by_term`: sums `term_values` over each patient's risk sets."""
        membership_counts = self._risk_sets.membership_counts
        sums = np.r_[0.0, np.cumsum(np.bincount(self._set_indices, term_values))]
        tie_corrections = np.bincount(self._set_indices, self._fractions * term_values)
        return sums[membership_counts] - self._event * tie_corrections[membership_counts - 1]


class PartialLikelihood(NamedTuple):
    log_likelihood: float
    score: NDArray
    """The gradient of `log_likelihood`."""
    information: NDArray
    """Its negative Hessian."""


def compute_efron_likelihood(
    columns: NDArray,
    time_days: NDArray,
    event: NDArray,
    coefficients: NDArray,
    strata: NDArray | None = None,
) -> PartialLikelihood:
    """Equals `PHReg(ties="efron")` of statsmodels, whose time and memory are quadratic.

    `columns` is (patient, column), and `event` must have a true value. The result is not finite if
    a risk set's hazards underflow.
    """
    likelihoods = [
        _compute_stratum_likelihood(columns[mask], time_days[mask], event[mask], coefficients)
        for mask in list_stratum_masks(strata, event)
    ]
    return PartialLikelihood._make(map(sum, zip(*likelihoods, strict=True)))


def _compute_stratum_likelihood(
    columns: NDArray, time_days: NDArray, event: NDArray, coefficients: NDArray
) -> PartialLikelihood:
    terms, columns = EfronTerms(time_days, event), columns - columns.mean(axis=0)
    log_hazard = columns @ coefficients
    log_hazard -= log_hazard.max()
    hazard = np.exp(log_hazard)
    denominators = terms.sum_by_term(hazard)
    means = np.column_stack([terms.sum_by_term(hazard * x) / denominators for x in columns.T])
    expected_events = hazard * terms.sum_by_patient(1 / denominators)
    return PartialLikelihood(
        log_likelihood=float(log_hazard[event].sum() - np.log(denominators).sum()),
        score=(event - expected_events) @ columns,
        information=(columns.T * expected_events) @ columns - means.T @ means,
    )


def fit_ridge_cox(
    columns: NDArray,
    time_days: NDArray,
    event: NDArray,
    *,
    penalty: float = 1.0,
    offset: NDArray | float = 0.0,
    strata: NDArray | None = None,
) -> NDArray:
    """Returns one log hazard ratio for each column of the (patient, column) matrix `columns`.

    `event` is boolean, and the result is all zeros if it has no true value. `offset` is added to
    each patient's log hazard. The default `penalty` is a standard normal prior on each
    coefficient, which keeps it finite when its column separates the patients perfectly.
    Each value of `strata` has its own baseline hazard.
    """
    blocks = [
        (mask, event[mask], RiskSets(time_days[mask], event[mask]))
        for mask in list_stratum_masks(strata, event)
    ]
    centered_columns = columns - columns.mean(axis=0)

    def compute_loss_and_gradient(coefficients: NDArray) -> tuple[float, NDArray]:
        log_hazard = centered_columns @ coefficients + offset
        loss, residuals = penalty * coefficients @ coefficients / 2, np.zeros(len(columns))
        for mask, has_event, risk_sets in blocks:
            hazard = compute_relative_hazard(log_hazard[mask] - log_hazard[mask].max())
            loss += risk_sets.event_counts @ np.log(risk_sets.sum_values(hazard))
            loss -= np.log(hazard[has_event]).sum()
            baseline = risk_sets.compute_cumulative_hazard(hazard)[risk_sets.membership_counts]
            residuals[mask] = hazard * baseline - has_event
        return loss, residuals @ centered_columns + penalty * coefficients

    return optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(columns.shape[1]),
        jac=True,
        method="L-BFGS-B",
        options={"ftol": 1e-13, "gtol": 1e-6},
    ).x


def fit_shrunk_coefficient(
    values: NDArray,
    time_days: NDArray,
    event: NDArray,
    *,
    offset: NDArray,
    variance_inflation: float,
    strata: NDArray | None = None,
) -> float:
    """Returns the `fit_ridge_cox` coefficient b of `values`, times max(0, 1 - (se / b)²).

    That factor estimates the fraction of b² that is not sampling noise. `values` should have a
    standard deviation near 1. `variance_inflation` multiplies se².
    """
    (coefficient,) = fit_ridge_cox(values[:, None], time_days, event, offset=offset, strata=strata)
    if not coefficient:  # There is no event, or `values` is constant.
        return 0.0
    columns = np.column_stack([values, offset])
    likelihood = compute_efron_likelihood(
        columns, time_days, event, np.array([coefficient, 1.0]), strata
    )
    variance = variance_inflation / (1 + likelihood.information[0, 0])  # The prior adds 1.
    return float(coefficient * max(0.0, 1 - variance / coefficient**2))


def get_outcomes(rows: pd.DataFrame) -> tuple[NDArray, NDArray]:
    """Returns the columns time_days and event."""
    return rows["time_days"].to_numpy(float), rows["event"].to_numpy(bool)
