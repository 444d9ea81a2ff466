import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from sksurv.linear_model import CoxPHSurvivalAnalysis

from dcmil_jax.evaluation.covariate_models import CovariateModel, CovariateModels
from tests.evaluation.fixtures import (
    HORIZON_DAYS,
    convert_outcomes,
    create_fold_predictions,
    create_patients,
)

PATIENTS = create_patients(300)
COVARIATES = PATIENTS.set_index("patient_id")[["age", "stage"]]
ROWS = PATIENTS.assign(risk=PATIENTS["signal"])
FOLD_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])


def test_clinical_model_matches_scikit_survival():
    model = CovariateModel.fit(ROWS, COVARIATES)
    scale = model.numeric_effects["age"].scale
    design_matrix = pd.get_dummies(COVARIATES.assign(age=COVARIATES["age"] / scale), dtype=float)
    reference = CoxPHSurvivalAnalysis(alpha=1.0).fit(design_matrix, convert_outcomes(PATIENTS))
    difference = model.predict_risks(ROWS, COVARIATES) - reference.predict(design_matrix)
    assert np.ptp(difference) < 1e-4


def test_combined_model_approximates_the_joint_fit_of_a_correlated_risk():
    rows = ROWS.assign(risk=ROWS["signal"] + (ROWS["age"] - 60) / 10)
    covariates = COVARIATES[["age"]]
    model = CovariateModel.fit(rows, covariates).add_image_risk(rows, covariates)
    expected = CoxPHSurvivalAnalysis().fit(rows[["age", "risk"]], convert_outcomes(rows)).coef_
    _, scale, coefficient = model.numeric_effects["age"]
    assert (coefficient / scale, model.image_weight) == pytest.approx(expected, rel=0.15)


def test_risk_without_a_positive_effect_leaves_the_clinical_model_unchanged():
    model = CovariateModel.fit(ROWS, COVARIATES)
    assert model.add_image_risk(ROWS.assign(risk=-ROWS["risk"]), COVARIATES) == model


def test_missing_value_and_unknown_level_contribute_the_training_mean():
    model = CovariateModel.fit(ROWS, COVARIATES[["stage"]])
    covariates = COVARIATES[:3].assign(stage=[np.nan, "IV", "III"])
    risks = model.predict_risks(ROWS[:3], covariates)
    assert risks[0] == risks[1] == pytest.approx(model.predict_risks(ROWS, COVARIATES).mean())
    assert risks[2] > 0.1


def test_fold_is_independent_of_its_test_outcomes():
    def fit_models(patients):
        # These rows include the test patients, as under --protocol=paper.
        return CovariateModels.fit(FOLD_PREDICTIONS, FOLD_PREDICTIONS, patients, COVARIATES)

    is_test = FOLD_PREDICTIONS.query("fold == 0")["role"] == "test"
    permuted = PATIENTS.copy()
    for column in ("time_days", "event"):
        permuted.loc[is_test, column] = np.roll(PATIENTS.loc[is_test, column], 1)
    actual, expected = fit_models(permuted), fit_models(PATIENTS)
    for name in ("clinical", "combined"):
        assert actual.models[name][0] == expected.models[name][0]
        assert actual.calibrators[name][0] == expected.calibrators[name][0]
        assert actual.models[name][1] != expected.models[name][1]


def test_json_round_trips_and_has_no_rare_level_or_exact_mean():
    covariates = COVARIATES.assign(
        age=COVARIATES["age"] + 0.123,
        stage=["SECRET"] * 2 + list(COVARIATES["stage"][2:]),
        sparse=[77.25, 78.25, 79.25] + [np.nan] * 297,
        empty=np.nan,
    )
    models = CovariateModels.fit(FOLD_PREDICTIONS, FOLD_PREDICTIONS, PATIENTS, covariates)
    text = json.dumps(dataclasses.asdict(models), allow_nan=False)
    assert CovariateModels.from_json(json.loads(text)) == models
    assert "SECRET" not in text and "78.25" not in text
    center = models.numeric_effects["age"].center
    assert center == round(center, 1) == pytest.approx(60, abs=2)
    rows = models.add_risks(FOLD_PREDICTIONS, covariates)
    table = models.predict_patients(rows, covariates, HORIZON_DAYS)
    assert "stage" in table["imputed_covariates"][0]
    assert table["imputed_covariates"][5] == "sparse;empty"
    assert table["combined_survival_probability"].between(0, 1).all()
