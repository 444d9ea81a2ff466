"""The expected values are the output of reference_values.R, with R's survival 3.5-3."""

import numpy as np
import pandas as pd
import pytest

from dcmil_jax.evaluation import hazards, probabilities
from dcmil_jax.evaluation.competing_risks import (
    estimate_cumulative_incidence,
    fit_cumulative_incidence,
)
from dcmil_jax.evaluation.cox import fit_shrunk_coefficient, get_outcomes
from dcmil_jax.evaluation.estimates import Z95

HORIZON_DAYS = 100


@pytest.fixture(scope="module")
def rows(veterans):
    risks = veterans["risk"] / 20
    return veterans.assign(
        risk=risks,
        survival_probability=0.45 ** np.exp(0.5 * (risks + 3)),
        cell_type=pd.factorize(veterans["Celltype"])[0],
        fold=0,
    )


def test_proportional_hazards_test(rows):
    actual = hazards.run_proportional_hazards_test(rows, rows["risk"].to_numpy())
    assert actual.chi_squared == pytest.approx(13.61126245)


def test_stratified_hazard_ratio(rows):
    is_high_risk = (rows["Karnofsky_score"] < 60).to_numpy()
    actual = hazards.estimate_hazard_ratio(
        rows.assign(stratum=rows["cell_type"]), is_high_risk, 1.0
    )
    assert np.log(actual.ratio) == pytest.approx(1.012048756)
    assert np.log(actual.high / actual.ratio) / Z95 == pytest.approx(0.2041805756)


def test_interaction_test(rows):
    actual = hazards.run_interaction_test(
        rows, *(rows[x].to_numpy() for x in ("risk", "cell_type"))
    )
    assert (actual.chi_squared, actual.p) == pytest.approx((3.542818548, 0.3152510136))


def test_calibration_slope(rows):
    actual = probabilities.estimate_calibration_slope(rows, HORIZON_DAYS, 1.0)
    standard_error = (actual.high - actual.mean) / Z95
    assert (actual.mean, standard_error) == pytest.approx((1.837118932, 0.2394534866))


def test_observed_to_expected(rows):
    actual = probabilities.estimate_observed_to_expected(rows, HORIZON_DAYS)
    expected = (1.027343448, 0.8835335272, 1.175265063)
    assert (actual.mean, actual.low, actual.high) == pytest.approx(expected)


def test_net_benefit(rows):
    curve = probabilities.compute_decision_curve(rows, HORIZON_DAYS, np.array([0.01, 0.6, 0.99]))
    assert list(curve["net_benefit"]) == pytest.approx([curve["treat_all"][0], 0.2153284672, 0])


def test_cumulative_incidence(rows):
    is_competing = rows["event"] & (np.arange(len(rows)) % 3 == 2)
    rows = rows.assign(event=rows["event"] & ~is_competing, competing=is_competing)
    event, competing = estimate_cumulative_incidence(rows, HORIZON_DAYS).values()
    expected = (0.3683987131, 0.2136067797, 0.287823155, 0.4490210651)
    assert (event.mean, competing.mean, event.low, event.high) == pytest.approx(expected)
    curve = fit_cumulative_incidence(rows).query(f"days <= {HORIZON_DAYS}")
    assert list(curve.iloc[-1, 1:]) == pytest.approx(expected[:2])


def test_shrunk_coefficient(rows):
    actual = fit_shrunk_coefficient(
        rows["risk"].to_numpy(), *get_outcomes(rows), offset=np.zeros(137), variance_inflation=9.0
    )
    # R's standard error has Breslow's ties, and this one Efron's.
    coefficient, standard_error = 0.6580826893, 0.1009610516
    assert actual == pytest.approx(
        coefficient * (1 - 9 * (standard_error / coefficient) ** 2), 1e-3
    )
