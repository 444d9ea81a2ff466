import numpy as np
import pytest
from scipy import stats
from statsmodels.duration.survfunc import survdiff

from dcmil_jax.evaluation import hazards
from tests.evaluation.fixtures import fit_efron_cox


def test_logrank_test_matches_statsmodels(whas):
    is_high_risk = (whas["risk"] > 70).to_numpy()
    expected_chi_squared, _ = survdiff(whas["time_days"], whas["event"], is_high_risk)
    actual = hazards.run_logrank_test(whas, is_high_risk, variance_inflation=2.0)
    assert actual.chi_squared == pytest.approx(expected_chi_squared)
    assert np.log(actual.p) == pytest.approx(stats.chi2.logsf(expected_chi_squared / 2, df=1))


def test_hazard_ratio_matches_scikit_survival(whas):
    is_high_risk = (whas["risk"] > 70).to_numpy()
    (expected_coefficient,), _ = fit_efron_cox(whas, is_high_risk[:, None])
    actual = hazards.estimate_hazard_ratio(whas, is_high_risk, variance_inflation=4.0)
    assert np.log(actual.ratio) == pytest.approx(expected_coefficient, abs=1e-5)
    # Four times the variance doubles the interval on the log scale.
    conditional_half_width = np.log(actual.conditional_high / actual.ratio)
    assert np.log(actual.high / actual.ratio) == pytest.approx(2 * conditional_half_width)
