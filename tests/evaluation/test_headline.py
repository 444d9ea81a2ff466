import numpy as np
import pytest

from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.concordance import compute_harrell_c
from dcmil_jax.evaluation.headline import headline, paired_difference
from tests.evaluation.fixtures import create_fold_predictions, create_patients

PATIENTS = create_patients(300)
FOLD_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"], fold_count=5)


def compute_interval_width(summary):
    return summary.high - summary.low


def test_repeats_are_not_treated_as_independent_samples():
    repeated_predictions = create_fold_predictions(PATIENTS, PATIENTS["signal"], 5, repeat_count=8)
    repeated_summary = headline(repeated_predictions, PATIENTS)
    single_summary = headline(FOLD_PREDICTIONS, PATIENTS)
    assert len(repeated_summary.folds) == 40
    assert compute_interval_width(repeated_summary) > 0.6 * compute_interval_width(single_summary)


def test_reversed_risks_give_a_c_index_of_zero():
    reversed_risks = PATIENTS["time_days"] + ~PATIENTS["event"] / 2
    assert headline(create_fold_predictions(PATIENTS, reversed_risks), PATIENTS).mean == 0


def test_ensemble_is_evaluated_on_its_mean_risk():
    fold_predictions = create_fold_predictions(PATIENTS, PATIENTS["signal"], 2, is_external=True)
    noise = np.random.default_rng(5).normal(0, 3, len(PATIENTS))
    fold_predictions["risk"] += np.r_[noise, -noise]
    actual = headline(fold_predictions, PATIENTS)
    expected = compute_harrell_c(PATIENTS.assign(risk=PATIENTS["signal"]))
    assert actual.mean == pytest.approx(expected.value)
    assert actual.mean > max(actual.folds)
    assert actual.high - actual.mean == pytest.approx(1.959964 * expected.variance**0.5)


def test_paired_difference_has_a_narrower_interval_than_the_c_index():
    noise = np.random.default_rng(1).normal(0, 0.3, len(PATIENTS))
    reference = create_fold_predictions(PATIENTS, PATIENTS["signal"] + noise, fold_count=5)
    reference = reference.sample(frac=1, random_state=0)
    summary = headline(FOLD_PREDICTIONS, PATIENTS)
    difference = paired_difference(FOLD_PREDICTIONS, reference, PATIENTS)
    assert difference.mean == pytest.approx(summary.mean - headline(reference, PATIENTS).mean)
    assert compute_interval_width(difference) < 0.7 * compute_interval_width(summary)


def test_paired_difference_of_identical_predictions_has_a_p_value_of_one():
    assert paired_difference(FOLD_PREDICTIONS, FOLD_PREDICTIONS, PATIENTS).p == 1


def test_paired_difference_rejects_different_fold_counts():
    reference = create_fold_predictions(PATIENTS, PATIENTS["age"], fold_count=3)
    with pytest.raises(InputError, match="5 folds, but the reference has 3 folds"):
        paired_difference(FOLD_PREDICTIONS, reference, PATIENTS)
