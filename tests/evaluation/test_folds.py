import numpy as np
import pytest

from dcmil_jax.evaluation.estimates import Estimate, NotEstimableError
from dcmil_jax.evaluation.folds import ScoredFolds
from tests.evaluation.fixtures import create_fold_predictions, create_patients

NORMAL_QUANTILE = 1.959964


def summarize_fold_values(fold_values, sampling_variance):
    """Summarizes a stub statistic over five folds. A value of None is not estimable."""

    def get_estimate(fold):
        value = fold_values[fold.test["fold"].iloc[0]]
        if value is None:
            raise NotEstimableError("no event")
        return Estimate(value, np.full(20, np.sqrt(sampling_variance / 20)))

    patients = create_patients(100)
    fold_predictions = create_fold_predictions(patients, patients["signal"], fold_count=5)
    return ScoredFolds.from_predictions(fold_predictions, patients).summarize_statistic(
        get_estimate
    )


def test_variance_between_folds_is_a_lower_bound():
    summary = summarize_fold_values([0.5, 0.6, 0.7, 0.6, 0.6], sampling_variance=1e-4)
    assert (summary.mean, summary.std) == pytest.approx((0.6, 0.005**0.5))
    assert summary.high - 0.6 == pytest.approx(NORMAL_QUANTILE * (0.005 / 5) ** 0.5)


def test_interval_uses_twice_the_sampling_variance_of_the_mean():
    summary = summarize_fold_values([0.6] * 5, sampling_variance=0.01)
    assert summary.high - 0.6 == pytest.approx(NORMAL_QUANTILE * (2 * 0.01 / 5) ** 0.5)


def test_fold_that_is_not_estimable_is_reported_in_reason():
    summary = summarize_fold_values([0.5, None, 0.7, 0.6, 0.6], sampling_variance=0.01)
    assert summary.folds[1] is None
    assert summary.reason == "from 4 of 5 folds; elsewhere no event"
