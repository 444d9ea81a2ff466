import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sksurv import metrics
from statsmodels.duration.survfunc import SurvfuncRight

from dcmil_jax.evaluation import survival_curves
from dcmil_jax.evaluation.folds import ScoredFolds
from dcmil_jax.evaluation.probabilities import ScoredModel
from tests.evaluation.fixtures import HORIZON_DAYS, convert_outcomes, fit_calibrator


def test_brier_scores_match_scikit_survival(whas):
    days, outcomes = np.linspace(10, HORIZON_DAYS, 12), convert_outcomes(whas)
    calibrator = fit_calibrator(whas["risk"], whas["time_days"], whas["event"])
    survival = calibrator.predict_survival(calibrator.standardize_risks(whas["risk"]), days)

    integrated_score = survival_curves.compute_brier_score(whas, survival, days)
    expected = metrics.integrated_brier_score(outcomes, outcomes, survival, days)
    assert integrated_score.value == pytest.approx(expected)

    horizon_score = survival_curves.compute_brier_score(whas, survival[:, -1:], days[-1:])
    _, expected_scores = metrics.brier_score(outcomes, outcomes, survival, days)
    assert horizon_score.value == pytest.approx(expected_scores[-1])


def test_calibration_matches_the_kaplan_meier_estimate_of_statsmodels(whas):
    rows = whas.assign(survival_probability=np.linspace(0, 1, 500))
    table = survival_curves.compute_calibration(rows, HORIZON_DAYS)
    second_group = SurvfuncRight(rows["time_days"][100:200], rows["event"][100:200])
    expected = second_group.surv_prob[second_group.surv_times <= HORIZON_DAYS][-1]
    assert list(table["patients"]) == [100] * 5
    assert table["predicted"][1] == pytest.approx(149.5 / 499)
    assert table["observed"][1] == pytest.approx(expected)


def test_median_follow_up_matches_statsmodels(whas):
    # An event leaves the risk set just before a censoring on the same day.
    reverse_curve = SurvfuncRight(whas["time_days"] - 0.1 * whas["event"], ~whas["event"])
    assert survival_curves.compute_median_follow_up_days(whas) == reverse_curve.quantile(0.5)


def test_calibration_groups_are_equal_with_tied_probabilities(whas):
    table = survival_curves.compute_calibration(whas.assign(survival_probability=0.6), HORIZON_DAYS)
    assert list(table["patients"]) == [100] * 5
    assert table["observed"].is_monotonic_increasing


@pytest.mark.parametrize(("day", "survivor_count"), [(0.5, 12), (20, 0)])
def test_interval_at_zero_or_one_matches_clopper_pearson(day, survivor_count):
    rows = pd.DataFrame({"time_days": 1.0 + np.arange(12) // 2, "event": True})
    expected = stats.binomtest(survivor_count, 12).proportion_ci()
    assert survival_curves.estimate_survival(rows, day)[1:] == pytest.approx(tuple(expected))


def test_brier_score_uses_the_censoring_of_each_fold(whas):
    """Fold 1 is a hospital with much shorter follow-up."""
    limits = np.where(whas.index % 2, 50 + 4.0 * whas.index, np.inf)
    rows = whas.assign(
        fold=whas.index % 2,
        role="test",
        time_days=np.minimum(whas["time_days"], limits),
        event=whas["event"] & (whas["time_days"] <= limits),
    )
    calibrator = fit_calibrator(rows["risk"], rows["time_days"], rows["event"])
    rows["risk"] = calibrator.standardize_risks(rows["risk"])
    model = ScoredModel(
        folds=ScoredFolds.from_predictions(rows, rows),
        horizon_days=HORIZON_DAYS,
        calibrators={0: calibrator, 1: calibrator},
    )
    for fold_index, actual in enumerate(model.summarize_brier_scores()["brier"].folds):
        fold_rows = rows[rows["fold"] == fold_index]
        outcomes = convert_outcomes(fold_rows)
        survival = calibrator.predict_survival(fold_rows["risk"], [HORIZON_DAYS])
        _, (expected,) = metrics.brier_score(outcomes, outcomes, survival, [HORIZON_DAYS])
        assert actual == pytest.approx(expected)
