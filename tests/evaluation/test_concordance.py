import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sksurv import metrics

from dcmil_jax.evaluation.concordance import (
    compute_auc,
    compute_concordance,
    compute_harrell_c,
    compute_uno_c,
)
from tests.evaluation.fixtures import HORIZON_DAYS, convert_outcomes


def compute_reference_concordance(rows):
    """Returns C and the counts of concordant, discordant and tied pairs."""
    return metrics.concordance_index_censored(rows["event"], rows["time_days"], rows["risk"])[:4]


def test_concordance_matches_scikit_survival_with_tied_risks_and_times(whas):
    expected, *_ = compute_reference_concordance(whas)
    assert compute_concordance(whas).value == pytest.approx(expected, abs=1e-12)
    assert compute_harrell_c(whas).value == pytest.approx(expected, abs=1e-12)


def test_stratified_concordance_pools_the_pairs_of_all_strata(whas):
    pair_counts = sum(
        np.array(compute_reference_concordance(rows)[1:])
        for _, rows in whas.groupby("chf", observed=True)
    )
    actual = compute_concordance(whas, strata=whas["chf"].cat.codes.to_numpy(int))
    assert actual.value == pytest.approx(pair_counts @ [1, 0, 0.5] / pair_counts.sum())


def test_uno_c_matches_scikit_survival(whas):
    outcomes = convert_outcomes(whas)
    expected, *_ = metrics.concordance_index_ipcw(outcomes, outcomes, whas["risk"], HORIZON_DAYS)
    assert compute_uno_c(whas, HORIZON_DAYS).value == pytest.approx(expected)


@pytest.mark.parametrize("days", [7.0, 365.0, HORIZON_DAYS])
def test_weighted_auc_matches_scikit_survival(whas, days):
    # scikit-survival rejects test times at which the censoring survival is 0.
    test_rows = whas[whas["time_days"] < 2300]
    _, expected = metrics.cumulative_dynamic_auc(
        convert_outcomes(whas), convert_outcomes(test_rows), test_rows["risk"], days
    )
    assert compute_auc(test_rows, days).value == pytest.approx(expected)


@pytest.mark.parametrize("days", [7.0, 365.0, HORIZON_DAYS])
def test_unweighted_auc_matches_scikit_learn_on_labeled_patients(whas, days):
    labeled_rows = whas[whas["event"] | (whas["time_days"] > days)]
    expected = roc_auc_score(labeled_rows["time_days"] <= days, labeled_rows["risk"])
    assert compute_auc(whas, days, is_weighted=False).value == pytest.approx(expected)


def test_variance_of_harrell_c_matches_the_jackknife(veterans):
    leave_one_out_values = [
        compute_concordance(veterans.drop(index)).value for index in veterans.index
    ]
    expected = np.var(leave_one_out_values) * (len(veterans) - 1)
    assert compute_harrell_c(veterans).variance == pytest.approx(expected, rel=0.04)
