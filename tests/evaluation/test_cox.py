import numpy as np
import pytest
from scipy import stats
from sksurv.linear_model import CoxPHSurvivalAnalysis
from statsmodels.duration.hazard_regression import PHReg

from dcmil_jax.evaluation.cox import compute_efron_likelihood, fit_ridge_cox, get_outcomes
from tests.evaluation.fixtures import convert_outcomes


def test_ridge_cox_with_a_penalty_matches_scikit_survival(whas):
    columns = stats.zscore(whas[["age", "bmi", "hr"]].to_numpy())
    expected = CoxPHSurvivalAnalysis(alpha=30.0).fit(columns, convert_outcomes(whas)).coef_
    actual = fit_ridge_cox(columns, *get_outcomes(whas), penalty=30.0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_ridge_cox_with_an_offset_matches_statsmodels(whas):
    columns = stats.zscore(whas[["bmi", "hr"]].to_numpy())
    offset = stats.zscore(whas["age"].to_numpy())
    time_days, event = get_outcomes(whas)
    expected = PHReg(time_days, columns, event, offset=offset).fit().params
    actual = fit_ridge_cox(columns, time_days, event, penalty=0.0, offset=offset)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("day_count", [4, 10**6])
def test_efron_likelihood_matches_statsmodels(day_count):
    rng = np.random.default_rng(0)
    columns, coefficients = rng.normal(5, 1, (60, 3)), np.array([0.8, -0.3, 0.0])
    time_days, event = rng.integers(1, day_count, 60).astype(float), rng.random(60) < 0.6
    time_days[0], event[0] = 0.5, False  # This patient is in no risk set.
    expected = PHReg(time_days, columns, event, ties="efron")
    actual = compute_efron_likelihood(columns, time_days, event, coefficients)
    assert actual.log_likelihood == pytest.approx(expected.loglike(coefficients))
    np.testing.assert_allclose(actual.score, expected.score(coefficients))
    np.testing.assert_allclose(actual.information, -expected.hessian(coefficients))
