"""Stratified statistics. The expected values are the output of reference_values.R."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import brier_score, cumulative_dynamic_auc
from sksurv.util import Surv

from dcmil_jax.clinical.cohort import get_strata
from dcmil_jax.evaluation import hazards, survival_curves
from dcmil_jax.evaluation.calibrator import RiskCalibrator, compute_patient_predictions
from dcmil_jax.evaluation.concordance import compute_auc, compute_harrell_c
from dcmil_jax.evaluation.cox import fit_ridge_cox, get_outcomes
from dcmil_jax.evaluation.estimates import Z95
from dcmil_jax.models import Outcomes
from dcmil_jax.survival.steps import compute_held_out_c

HORIZON_DAYS = 100


@pytest.fixture(scope="module")
def rows(veterans):
    rows = veterans.assign(risk=veterans["risk"] / 20, stratum=veterans["Celltype"].astype(str))
    return rows.assign(censoring_weight=survival_curves.compute_censoring_weights)


def test_concordance_and_loss(rows):
    assert compute_harrell_c(rows).value == pytest.approx(0.6949411252)
    outcomes, risks = Outcomes(*get_outcomes(rows), None, get_strata(rows)), rows["risk"].to_numpy()
    assert compute_held_out_c(risks, outcomes) == pytest.approx(0.6949411252)
    loss = outcomes.compute_cox_loss(jnp.array(risks), jnp.ones(len(rows), bool), "efron")
    assert loss == pytest.approx(2.347186362, rel=1e-5)


def test_cox_models_and_tests(rows):
    risks, is_high_risk = rows["risk"].to_numpy(), rows["Karnofsky_score"].to_numpy() < 60
    fit = hazards.fit_cox_model(rows, risks[:, None])
    actual = [
        *(*fit.coefficients, *fit.standard_errors),
        hazards.run_logrank_test(rows, is_high_risk, 1.0).chi_squared,
        hazards.run_proportional_hazards_test(rows, risks).chi_squared,
        *fit_ridge_cox(risks[:, None], *get_outcomes(rows), strata=get_strata(rows)),
    ]
    expected = [0.7122938714, 0.1107928326, 26.38574838, 8.123609643, 0.6991495299]
    assert actual == pytest.approx(expected, rel=1e-5)


def test_each_stratum_has_its_baseline_and_an_unknown_one_has_none(rows):
    calibrator = RiskCalibrator.from_log_hazards(rows)
    calibrator = RiskCalibrator.from_json(calibrator.resample_to_grid(HORIZON_DAYS).to_json())
    strata = ["squamous", "smallcell", "adeno", "large", "other"]
    table = pd.DataFrame({"patient_id": range(5), "stratum": strata, "fold": 0, "role": "test"})
    predictions = compute_patient_predictions(
        table.assign(risk=-3.0), {0: calibrator}, HORIZON_DAYS
    )
    expected = [0.6699814228, 0.3216202217, 0.1186235837, 0.6540348459, np.nan]
    np.testing.assert_allclose(predictions["survival_probability"], expected, rtol=1e-6)
    assert predictions["risk_group"].eq("").tolist() == [False] * 4 + [True]


def test_weighted_statistics_pool_those_of_scikit_survival_in_each_stratum(rows):
    day = HORIZON_DAYS + 0.5
    rows = rows.assign(survival=0.45 ** np.exp(0.5 * (rows["risk"] + 3)))
    aucs, pair_weights, scores, sizes = [], [], [], []
    for _, group in rows.groupby("stratum"):
        outcomes = Surv.from_dataframe("event", "time_days", group)
        aucs.append(cumulative_dynamic_auc(outcomes, outcomes, group["risk"], day)[0].item())
        is_control = group["time_days"] > day
        pair_weights.append(group["censoring_weight"][~is_control].sum() * is_control.sum())
        scores.append(brier_score(outcomes, outcomes, group["survival"].to_numpy(), day)[1].item())
        sizes.append(len(group))
    assert compute_auc(rows, day).value == pytest.approx(np.average(aucs, weights=pair_weights))
    actual = survival_curves.compute_brier_score(rows, rows[["survival"]].to_numpy(), np.r_[day])
    assert actual.value == pytest.approx(np.average(scores, weights=sizes))


def test_observed_survival_averages_the_curves_of_the_strata(rows):
    survival, standard_error = 0.4172749392, 0.03811141049
    exponent = np.exp(Z95 * standard_error / (survival * -np.log(survival)))
    expected = survival ** np.array([1, exponent, 1 / exponent])
    np.testing.assert_allclose(survival_curves.estimate_survival(rows, HORIZON_DAYS), expected)
