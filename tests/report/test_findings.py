import dataclasses

import numpy as np
import pandas as pd
import pytest

from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.report.findings import create_findings
from dcmil_jax.report.patient_flow import create_flow_table
from dcmil_jax.report.results import evaluate_study
from tests.evaluation.fixtures import create_fold_predictions, create_patients
from tests.report.fixtures import create_report_inputs

PATIENTS = create_patients(300)


@pytest.fixture(scope="module")
def evaluation():
    """The risk is informative in one subgroup only."""
    patients = PATIENTS.assign(sex=np.resize(["f", "m"], 300))
    risks = patients["signal"].where(patients["sex"] == "f", np.roll(patients["signal"], 1))
    inputs = create_report_inputs(
        patients, create_fold_predictions(patients, risks), covariates=("age",), subgroups=("sex",)
    )
    excluded = pd.DataFrame(
        [
            ("x", "x1", "The slide cannot be opened."),
            ("x", "", "no usable slide"),
            ("p00000", "s", "duplicate"),
        ],
        columns=["patient_id", "slide_id", "reason"],
    )
    return evaluate_study(dataclasses.replace(inputs, excluded=excluded, filtered_patient_count=7))


def list_statements(evaluation, **metrics):
    evaluation = dataclasses.replace(evaluation, metrics=evaluation.metrics | metrics)
    return [finding.statement for finding in create_findings(evaluation)]


def test_added_value_follows_the_likelihood_ratio_test_and_not_the_gain_in_c(evaluation):
    results = evaluation.metrics["covariates"] | {"gain": Summary(mean=0.0, low=-0.1, high=0.1)}
    statement = "The images add prognostic information to age."
    assert statement in list_statements(evaluation, covariates=results)
    for key, changes in {"likelihood_ratio": {"p": 0.06}, "hazard_ratio": {"ratio": 0.5}}.items():
        changed_results = results | {key: dataclasses.replace(results[key], **changes)}
        assert statement not in list_statements(evaluation, covariates=changed_results)


def test_interaction_is_a_finding(evaluation):
    assert "The images' hazard ratio differs by sex." in list_statements(evaluation)


def test_patient_flow_counts_each_patient_once(evaluation):
    assert create_flow_table(evaluation)[["step", "patients"]].to_numpy().tolist() == [
        ["In the clinical table", 308],
        ["outside --where", 7],
        ["no usable slide", 1],
        ["With an outcome and images", 300],
        ["Evaluated", 300],
    ]


def test_brier_gain_is_the_paired_difference_of_the_scores(evaluation):
    metrics, models = evaluation.metrics, evaluation.metrics["models"]
    expected = metrics["brier_without_model"].mean - metrics["brier"].mean
    assert metrics["brier_gain"].mean == pytest.approx(expected)
    expected = models["clinical"]["brier"].mean - models["combined"]["brier"].mean
    assert metrics["covariates"]["brier_gain"].mean == pytest.approx(expected)
