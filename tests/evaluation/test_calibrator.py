import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from sksurv.linear_model.coxph import BreslowEstimator

from dcmil_jax.evaluation.calibrator import (
    RiskCalibrator,
    compute_patient_predictions,
    create_survival_table,
)
from tests.evaluation.fixtures import HORIZON_DAYS, create_patients, fit_calibrator

TIME_DAYS = np.arange(1, 21) * 100.0
EVENT = np.arange(20) % 3 != 1
FOLD_PREDICTIONS = pd.DataFrame(
    [("b", 0, "test", 0.2), ("b", 1, "test", 0.6), ("a", 0, "test", 0.3), ("a", 1, "train", -9)],
    columns=["patient_id", "fold", "role", "risk"],
)


def test_calibrator_round_trips_through_strict_json():
    calibrator = fit_calibrator(np.sin(TIME_DAYS), TIME_DAYS, EVENT)
    text = json.dumps(calibrator.to_json(), allow_nan=False)
    assert RiskCalibrator.from_json(json.loads(text)) == calibrator


def test_survival_probabilities_match_scikit_survival(whas):
    calibrator = fit_calibrator(whas["risk"], whas["time_days"], whas["event"])
    risks, days = calibrator.standardize_risks(whas["risk"]), np.array([1.0, 400.0, HORIZON_DAYS])
    log_hazards = calibrator.slope * risks
    estimator = BreslowEstimator().fit(log_hazards, whas["event"], whas["time_days"])
    expected = [curve(days) for curve in estimator.get_survival_function(log_hazards[:20])]
    np.testing.assert_allclose(calibrator.predict_survival(risks[:20], days), expected, atol=1e-6)


@pytest.mark.parametrize(
    "raw_risks", [-TIME_DAYS, np.full(20, 0.1), np.zeros(20), -TIME_DAYS * 1e4, TIME_DAYS]
)
def test_survival_is_a_probability_and_non_increasing_in_risk_and_time(raw_risks):
    calibrator = fit_calibrator(raw_risks, TIME_DAYS, EVENT)
    survival = calibrator.predict_survival([-1e6, -1, 0, 1, 1e6], [0, 500, 1500])
    assert ((survival >= 0) & (survival <= 1)).all()
    assert (np.diff(survival, axis=0) <= 0).all()
    assert (np.diff(survival, axis=1) <= 0).all()
    assert 0 < survival[2, 2] < 1


def test_survival_is_nan_beyond_follow_up():
    survival = fit_calibrator(-TIME_DAYS, TIME_DAYS, EVENT).predict_survival([0], [2000, 2001])
    assert np.isnan(survival).tolist() == [[False, True]]


def test_survival_is_nan_without_validation_events():
    calibrator = fit_calibrator(-TIME_DAYS, TIME_DAYS, np.zeros(20, bool))
    assert np.isnan(calibrator.predict_survival([0], [500])).all()


def test_patient_predictions_average_test_risks_and_cutoffs():
    calibrator = fit_calibrator(-TIME_DAYS, TIME_DAYS, EVENT)
    calibrators = {
        0: dataclasses.replace(calibrator, cutoff=0.0),
        1: dataclasses.replace(calibrator, cutoff=1.0),
    }
    predictions = compute_patient_predictions(FOLD_PREDICTIONS, calibrators, HORIZON_DAYS)
    predictions = predictions.set_index("patient_id")
    assert predictions["risk_group"].to_dict() == {"a": "high", "b": "low"}
    assert list(predictions["risk"]) == pytest.approx([0.3, 0.4])
    assert predictions["risk_std"]["b"] == pytest.approx(0.08**0.5)
    expected = calibrator.predict_survival([0.2, 0.6], [HORIZON_DAYS]).mean()
    assert predictions["survival_probability"]["b"] == pytest.approx(expected)


def test_patient_predictions_without_calibrators_have_no_group_or_probability():
    predictions = compute_patient_predictions(FOLD_PREDICTIONS, {}, HORIZON_DAYS)
    assert set(predictions["risk_group"]) == {""}
    assert predictions["survival_probability"].isna().all()


@pytest.mark.parametrize("risk", [np.nan, np.inf, -np.inf])
def test_non_finite_risk_in_any_fold_gives_no_risk_group_or_probability(risk):
    calibrators = dict.fromkeys((0, 1), fit_calibrator(-TIME_DAYS, TIME_DAYS, EVENT))
    rows = FOLD_PREDICTIONS.assign(risk=[0.2, risk, 0.3, risk])
    actual = compute_patient_predictions(rows, calibrators, HORIZON_DAYS)
    assert actual["risk_group"].tolist() == ["high", ""]
    assert actual.loc[1, ["risk", "survival_probability", "risk_std"]].isna().all()
    expected = compute_patient_predictions(FOLD_PREDICTIONS, calibrators, HORIZON_DAYS)
    pd.testing.assert_frame_equal(actual[:1], expected[:1])


@pytest.mark.parametrize("event", [EVENT, np.zeros(20, bool)])
@pytest.mark.parametrize("horizon_days", [0.7, 365 * 1.1, 1000.0, HORIZON_DAYS, 2500.0, 1e6])
def test_resampling_is_idempotent_and_keeps_the_probability_at_the_horizon(event, horizon_days):
    calibrator = fit_calibrator(-TIME_DAYS, TIME_DAYS, event)
    resampled = calibrator.resample_to_grid(horizon_days)
    np.testing.assert_array_equal(
        resampled.predict_survival([-1, 2], [horizon_days]),
        calibrator.predict_survival([-1, 2], [horizon_days]),
    )
    restored = RiskCalibrator.from_json(json.loads(json.dumps(resampled.to_json())))
    assert restored.resample_to_grid(horizon_days) == resampled
    assert len(resampled.grid_days) <= 722


def test_resampled_calibrator_does_not_depend_on_the_exact_days():
    month_days = 365 / 12
    month_starts = TIME_DAYS // month_days * month_days
    first, second = (
        fit_calibrator(-TIME_DAYS, month_starts + offset, EVENT).resample_to_grid(730.0)
        for offset in (1, 29)
    )
    assert first == second
    assert first.follow_up_days == pytest.approx(month_starts.max())
    assert np.diff(first.grid_days) == pytest.approx(month_days)


def test_format_1_event_days_give_unchanged_probabilities():
    values = {"mean": 0, "std": 1, "cutoff": 0, "slope": 1, "follow_up_days": 30}
    values |= {"event_days": [7, 19], "cumulative_hazard": [0.1, 0.5]}
    survival = RiskCalibrator.from_json(values).predict_survival([0], [6, 7, 18, 19, 31])
    np.testing.assert_allclose(survival[0], np.exp([0, -0.1, -0.1, -0.5, np.nan]))


def test_slope_is_zero_for_most_risks_without_signal():
    patients, rng = create_patients(), np.random.default_rng(0)
    outcomes = patients["time_days"], patients["event"]
    slopes = [fit_calibrator(rng.normal(size=120), *outcomes).slope for _ in range(40)]
    assert slopes.count(0) >= 30  # Without shrinkage, half are positive.
    assert fit_calibrator(patients["signal"], *outcomes).slope > 0.5


def test_curve_ends_with_the_shortest_follow_up_of_the_patients_folds():
    calibrators = {
        0: fit_calibrator(-TIME_DAYS, TIME_DAYS, EVENT),
        1: fit_calibrator(-TIME_DAYS, TIME_DAYS * 0.365, EVENT),
    }
    table = create_survival_table(FOLD_PREDICTIONS, calibrators, horizon_days=2000)
    assert table.groupby("patient_id")["time_days"].max().to_dict() == {"a": 2000, "b": 730}
    assert table.groupby("patient_id")["survival"].is_monotonic_decreasing.all()
