"""Concordance and AUC with each patient's influence, which scikit-survival does not provide.

`rows` is a table with risk, time_days and a boolean event; the weighted statistics also need
censoring_weight. As in scikit-survival, higher risk means an earlier event, a tie in risk counts
one half, and a censored patient outlives an event on the same day. If `rows` has `stratum`, only
patients of one stratum are compared.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation.estimates import Estimate, NotEstimableError


def compute_harrell_c(rows: pd.DataFrame) -> Estimate:
    """Returns Harrell's C. scikit-survival's value is equal, and takes quadratic time."""
    return compute_concordance(rows)


def compute_uno_c(rows: pd.DataFrame, horizon_days: float) -> Estimate:
    """Returns Uno's C over the events before `horizon_days`."""
    is_before_horizon = rows["time_days"].to_numpy() < horizon_days
    return compute_concordance(rows, is_before_horizon * rows["censoring_weight"].to_numpy() ** 2)


def compute_concordance(
    rows: pd.DataFrame, weights: NDArray | float = 1.0, strata: NDArray | None = None
) -> Estimate:
    """Returns C over the comparable pairs that also share a value of `strata`.

    A pair has the weight of the patient whose event comes first.
    """
    event = rows["event"].to_numpy()
    outcome_ranks = 2 * _compute_dense_ranks(rows["time_days"].to_numpy()) + ~event
    return _estimate_concordant_fraction(
        rows["risk"].to_numpy(), outcome_ranks, event * weights, 1.0, get_strata(rows, strata)
    )


def compute_auc(rows: pd.DataFrame, horizon_days: float, *, is_weighted: bool = True) -> Estimate:
    """Returns the cumulative/dynamic AUC or, unweighted, the AUC among patients of known label."""
    is_case, is_control = find_cases_and_controls(rows, horizon_days)
    case_weights = is_case * (rows["censoring_weight"].to_numpy() if is_weighted else 1.0)
    return _estimate_concordant_fraction(
        rows["risk"].to_numpy(), is_control.astype(int), case_weights, is_control, get_strata(rows)
    )


def find_cases_and_controls(rows: pd.DataFrame, horizon_days: float) -> tuple[NDArray, NDArray]:
    """Returns masks of the patients with an event by `horizon_days`, and of those followed beyond.

    Raises NotEstimableError if either mask is empty.
    """
    is_control = rows["time_days"].to_numpy() > horizon_days
    is_case = rows["event"].to_numpy() & ~is_control
    if not is_control.any():
        raise NotEstimableError(f"nobody is followed beyond day {horizon_days:g}")
    if not is_case.any():
        raise NotEstimableError(f"nobody has an event by day {horizon_days:g}")
    return is_case, is_control


def _estimate_concordant_fraction(
    risks: NDArray,
    outcome_ranks: NDArray,
    first_weights: NDArray,
    second_weights: NDArray | float,
    strata: NDArray,
) -> Estimate:
    """Returns the weighted fraction of pairs (i, j) in which risks[i] > risks[j].

    The pairs are those with outcome_ranks[i] < outcome_ranks[j] and strata[i] == strata[j]. Each
    has the weight first_weights[i] * second_weights[j].
    """
    risk_ranks = _compute_dense_ranks(risks)
    second_weights = np.broadcast_to(second_weights, risks.shape)
    sums_as_second = second_weights * _sum_preceding_weights(
        risk_ranks, outcome_ranks, first_weights, strata
    )
    # Reversing both rankings turns a patient's successors into predecessors.
    sums_as_first = first_weights * _sum_preceding_weights(
        risk_ranks.max() - risk_ranks, outcome_ranks.max() - outcome_ranks, second_weights, strata
    )
    concordant_weight, total_weight = sums_as_second.sum(axis=1)
    if not total_weight:
        raise NotEstimableError("no two patients can be ranked by their outcomes")
    fraction = concordant_weight / total_weight
    concordant_by_patient, total_by_patient = sums_as_second + sums_as_first
    influence = (concordant_by_patient - fraction * total_by_patient) / total_weight
    return Estimate(float(fraction), influence)


def _sum_preceding_weights(
    risk_ranks: NDArray, outcome_ranks: NDArray, weights: NDArray, strata: NDArray
) -> NDArray:
    """Returns (2, patient) sums of `weights` over the stratum's patients of lower outcome rank.

    Row 0 counts those of higher risk, and half of those of equal risk. Row 1 counts all of them.
    Each pair is visited once, at the highest bit in which its outcome ranks differ, so the cost is
    O(n log(n)^2).
    """
    sums = np.zeros((2, len(risk_ranks)))
    risk_rank_count = risk_ranks.max() + 1
    outcome_rank_count = int(outcome_ranks.max()) + 1
    for bit_index in range((outcome_rank_count - 1).bit_length()):
        # A block holds the patients who share a stratum and all higher bits. Sorting by key orders
        # the patients by block, and then by risk.
        block_indices = strata * outcome_rank_count + (outcome_ranks >> (bit_index + 1))
        block_starts = block_indices * risk_rank_count
        keys = block_starts + risk_ranks
        is_second = ((outcome_ranks >> bit_index) & 1) == 1
        sort_indices = np.argsort(keys[~is_second])
        first_keys = keys[~is_second][sort_indices]
        cumulative_weights = np.r_[0.0, np.cumsum(weights[~is_second][sort_indices])]
        boundaries = np.stack([block_starts, keys, keys + 1, block_starts + risk_rank_count])
        block_start, tie_start, tie_end, block_end = cumulative_weights[
            np.searchsorted(first_keys, boundaries[:, is_second])
        ]
        sums[0, is_second] += block_end - (tie_start + tie_end) / 2
        sums[1, is_second] += block_end - block_start
    return sums


def _compute_dense_ranks(values: NDArray) -> NDArray:
    return np.unique(values, return_inverse=True)[1]
