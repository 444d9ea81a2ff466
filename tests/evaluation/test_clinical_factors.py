from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dcmil_jax.evaluation import covariate_models
from dcmil_jax.evaluation.clinical_factors import (
    evaluate_covariates,
    evaluate_sites,
    evaluate_subgroups,
)
from dcmil_jax.evaluation.folds import ScoredFolds
from tests.evaluation.fixtures import create_fold_predictions, create_patients, fit_efron_cox

PATIENTS = create_patients(300)
FACTORS = PATIENTS.set_index("patient_id")


def create_scored_folds(risks=PATIENTS["signal"], patients=PATIENTS, **fold_options):
    fold_predictions = create_fold_predictions(patients, risks, **fold_options)
    return ScoredFolds.from_predictions(fold_predictions, patients)


def test_adjusted_model_matches_scikit_survival(veterans):
    covariates = veterans.set_index("patient_id")[["Age_in_years", "Celltype"]]
    covariates = covariates.astype({"Celltype": str})
    folds = ScoredFolds.from_predictions(veterans.assign(fold=0, role="test"), veterans)
    actual = evaluate_covariates(folds, covariates)

    nested_matrix = pd.get_dummies(covariates).drop(columns="Celltype_adeno")
    full_matrix = np.c_[nested_matrix, stats.zscore(veterans["risk"])]
    coefficients, full_log_likelihood = fit_efron_cox(veterans, full_matrix)
    _, nested_log_likelihood = fit_efron_cox(veterans, nested_matrix)
    assert np.log(actual["hazard_ratio"].ratio) == pytest.approx(coefficients[-1], abs=1e-5)
    cell_type_ratio = actual["terms"]["Celltype: large vs adeno"].ratio
    assert np.log(cell_type_ratio) == pytest.approx(coefficients[1], abs=1e-5)
    expected_chi_squared = 2 * (full_log_likelihood - nested_log_likelihood)
    assert actual["likelihood_ratio"].chi_squared == pytest.approx(expected_chi_squared, abs=1e-5)


def test_risk_that_depends_only_on_the_site_is_at_chance_within_sites():
    site_indices = pd.qcut(PATIENTS["signal"], 4, labels=False)
    sites = site_indices.astype(str).set_axis(FACTORS.index)
    results = evaluate_sites(create_scored_folds(site_indices), sites)
    assert results["c_index_within"].mean == 0.5
    assert results["c_index_alone"].mean > 0.65
    assert abs(results["gain"].mean) < 0.02


def test_site_baseline_is_at_chance_when_every_site_is_unique():
    results = evaluate_sites(create_scored_folds(), FACTORS.index.to_series())
    assert results["c_index_alone"].mean == 0.5
    assert results["c_index_within"].mean is None


@pytest.mark.parametrize("is_external", [False, True])
def test_site_baseline_is_not_fitted_to_test_patients(monkeypatch, is_external):
    fit_spy = mock.Mock(wraps=covariate_models.fit_ridge_cox)
    monkeypatch.setattr(covariate_models, "fit_ridge_cox", fit_spy)
    # Unique times identify the patients in the arguments of `fit_ridge_cox`.
    patients = PATIENTS.assign(time_days=PATIENTS["time_days"] + PATIENTS.index / 1000)
    folds = create_scored_folds(patients=patients, is_external=is_external)
    evaluate_sites(folds, FACTORS["site"])
    test_times = [set(fold.test["time_days"]) for fold in folds.create_baseline_folds().folds]
    for call, fold_test_times in zip(fit_spy.call_args_list, test_times, strict=True):
        assert fold_test_times.isdisjoint(call.args[1])


def test_patients_with_missing_covariates_are_counted_and_excluded():
    covariates = FACTORS[["age", "stage"]].copy()
    covariates.iloc[:10, 0] = np.nan
    covariates.iloc[5:20, 1] = np.nan
    results = evaluate_covariates(create_scored_folds(fold_count=5), covariates)
    assert results["missing"] == {"age": 10, "stage": 15}
    assert (results["patients"], results["patients_left_out"]) == (280, 20)
    assert results["hazard_ratio"].low > 1.5


def test_collinear_and_separating_covariates_do_not_affect_other_terms():
    has_eventless_level = ~FACTORS["event"] & (FACTORS["site"] == "A")
    covariates = FACTORS[["age"]].assign(
        age_months=12 * FACTORS["age"],
        constant="x",
        separating=np.where(has_eventless_level, "b", "a"),
    )
    results = evaluate_covariates(create_scored_folds(fold_count=5), covariates)
    reasons = {label.split(",")[0]: term.reason for label, term in results["terms"].items()}
    assert reasons["age"] is None
    assert "determine" in reasons["age_months"]
    assert "separates" in reasons["separating: b vs a"]
    assert results["hazard_ratio"].low > 1.5


@pytest.mark.parametrize(
    ("values", "expected_reason"),
    [
        (FACTORS.index, "covariate has too many levels"),
        ((np.arange(300) // 5).astype(str), "merge some of the 60 levels of covariate"),
        (np.nan, "no tested"),
        (1.0, "do not vary"),
    ],
)
def test_degenerate_covariate_is_not_estimable(values, expected_reason):
    covariates = pd.DataFrame({"covariate": values}, FACTORS.index)
    results = evaluate_covariates(create_scored_folds(), covariates)
    assert expected_reason in results["hazard_ratio"].reason
    assert results["likelihood_ratio"].p is None


def test_level_without_events_gives_the_fit_without_its_patients():
    # The level is first in alphabetical order, and frequent enough to be the reference.
    is_eventless = ~FACTORS["event"] & FACTORS["site"].isin(["A", "B"])
    stages = FACTORS["stage"].mask(is_eventless, "0")
    results = evaluate_covariates(create_scored_folds(), stages.to_frame())
    design_matrix = np.c_[stages == "II", stages == "III", stats.zscore(FACTORS["signal"])]
    expected, _ = fit_efron_cox(FACTORS[~is_eventless], design_matrix[~is_eventless])
    ratios = [results["terms"][f"stage: {level} vs I"] for level in ("II", "III")]
    actual = np.log([ratio.ratio for ratio in (*ratios, results["hazard_ratio"])])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "separates" in results["terms"]["stage: 0 vs I"].reason


@pytest.mark.parametrize("level_size", [1, 3])
@pytest.mark.parametrize("death_rank", [0, 2, 8])
def test_adjusted_model_converges_with_a_small_level_of_early_deaths(level_size, death_rank):
    deaths = FACTORS[FACTORS["event"]].sort_values("time_days")
    stages = FACTORS["stage"].copy()
    stages[deaths.index[death_rank : death_rank + level_size]] = "IVC"
    results = evaluate_covariates(create_scored_folds(), stages.to_frame())
    expected = evaluate_covariates(create_scored_folds(), FACTORS[["stage"]])
    assert results["hazard_ratio"].ratio == pytest.approx(expected["hazard_ratio"].ratio, rel=0.1)


def test_numeric_subgroup_column_is_split_at_its_median():
    risks = PATIENTS["signal"].where(PATIENTS["age"] > 60, -PATIENTS["signal"])
    results = evaluate_subgroups(create_scored_folds(risks), FACTORS["age"])
    younger_group, older_group = results["groups"].values()
    assert younger_group["c_index"].high < 0.5 < older_group["c_index"].low
    assert younger_group["patients"] + older_group["patients"] == 300
