"""`--covariates` from `run` through the model directory to `predict` and `--recalibrate`."""

import dataclasses
import json
import sys

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.commands.sweep import create_candidates
from dcmil_jax.evaluation.probabilities import estimate_observed_to_expected
from dcmil_jax.pipeline.cross_validation import CrossValidator
from dcmil_jax.report import writing
from tests.commands.fixtures import permute_outcomes, write_feature_cohort

FLAGS = {"model": "ridge", "folds": 2, "rotations": 2}
COVARIATE_FLAGS = {"covariates": "age,stage,batch", "merge_levels": "stage=I|II"}


def write_cohort(directory, seed):
    inputs = write_feature_cohort(directory, seed=seed)
    table, rng = pd.read_csv(inputs["clinical"]), np.random.default_rng(seed)
    table["age"] = (100 - 6 * np.log(table["time_days"]) + rng.normal(0, 15, 96)).round()
    table["stage"] = np.resize(["I", "II", "III"], 96)
    table["batch"] = ["SECRET", *["/mnt/SECRET/a"] * 20, *["routine"] * 75]
    table.to_csv(inputs["clinical"], index=False)
    return inputs


@pytest.fixture(scope="module")
def study_inputs(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), seed=0)


@pytest.fixture(scope="module")
def study(study_inputs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sksurv", None)
        directory = tmp_path_factory.mktemp("study")
        return dcmil_jax.run(**study_inputs, **FLAGS, **COVARIATE_FLAGS, out=directory)


@pytest.fixture(scope="module")
def new_cohort(study, tmp_path_factory):
    """The table of other patients, and the remaining flags of `predict`."""
    inputs = write_cohort(tmp_path_factory.mktemp("new_cohort"), seed=1)
    flags = {"features": inputs["features"], "model_dir": study.out, "new_patients": True}
    return pd.read_csv(inputs["clinical"]), flags


def test_combined_predictions_are_independent_of_test_outcomes(
    study, study_inputs, tmp_path, without_report
):
    expected = study.predictions
    is_test = expected["fold"] == 0
    actual = dcmil_jax.run(
        clinical=permute_outcomes(study_inputs["clinical"], expected["patient_id"][is_test]),
        features=study_inputs["features"],
        splits=study.out / "splits.csv",
        out=tmp_path,
        **FLAGS | COVARIATE_FLAGS,
    ).predictions
    columns = ["clinical_risk", "combined_risk", "combined_survival_probability"]
    assert actual[is_test][columns].equals(expected[is_test][columns])
    assert not np.allclose(actual["combined_risk"][~is_test], expected["combined_risk"][~is_test])


def test_other_rotations_feed_the_calibrator_only_if_the_features_saw_no_outcomes(
    study_inputs, tmp_path
):
    settings = create_settings("run", study_inputs | FLAGS | {"out": tmp_path})
    inputs = prepare_study(settings, read_clinical(settings))
    feature_set = inputs.feature_sets[0]
    provenance = dataclasses.replace(feature_set.provenance, outcome_exposure="unknown")
    inputs.feature_sets[0] = dataclasses.replace(feature_set, provenance=provenance)
    validator = CrossValidator(inputs, settings.runtime, tmp_path)
    (result,) = validator.cross_validate([create_candidates(settings)])
    rotations = result.held_out_risks.groupby("fold")["rotation"].agg(set).to_dict()
    assert rotations == {0: {0}, 1: {0, 1}}


def test_saved_model_has_no_rare_level_path_or_event_day(study):
    text = (study.out / "model" / "model.json").read_text()
    assert "SECRET" not in text and "routine" in text
    for calibrators in json.loads(text)["survival"]["covariate_models"]["calibrators"].values():
        months = np.array(calibrators["0"]["grid_days"]) * 12 / 365
        np.testing.assert_allclose(months, months.round())


def test_table_without_outcomes_gives_combined_risks_and_curves(new_cohort, tmp_path):
    table, flags = new_cohort
    table = table.drop(columns=["time_days", "event"]).replace({"stage": {"II": "Stage IIB"}})
    table.loc[30, "age"], table.loc[31, "stage"] = np.nan, "IV"
    result = dcmil_jax.predict(clinical=table, **flags, out=tmp_path)
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert "has no outcomes" in str(result)
    assert predictions["imputed_covariates"][21:].dropna().to_dict() == {30: "age", 31: "stage"}
    assert predictions["clinical_risk"].corr(table["age"]) > 0.5
    assert predictions["combined_risk"].corr(predictions["risk"]) > 0.5
    curves = pd.read_csv(tmp_path / "survival.csv").set_index(["time_days", "patient_id"])
    survival = curves["survival"].unstack()
    assert (survival.loc[0] == 1).all() and (survival.diff()[1:] <= 0).all(axis=None)
    np.testing.assert_allclose(survival.loc[1095], predictions["combined_survival_probability"])

    # A patient's prediction does not depend on the rest of the table.
    single = dcmil_jax.predict(clinical=table[22:23], **flags, out=tmp_path).predictions
    assert single["combined_risk"].item() == pytest.approx(predictions["combined_risk"][22])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age": 20_000 + np.arange(96)}, "Convert it to their unit"),
        ({"age": "old"}, "takes age as a number"),
        ({"stage": np.resize(["early", "late"], 96)}, "--merge_levels"),
        ({"stage": None}, "with the columns 'stage'"),
    ],
)
def test_mismatched_covariate_is_rejected(new_cohort, tmp_path, columns, message):
    table, flags = new_cohort
    table = table.drop(columns=["time_days", "event"]).assign(**columns).dropna(axis=1)
    with pytest.raises(InputError, match=message):
        dcmil_jax.predict(clinical=table, **flags, out=tmp_path)


def test_recalibration_corrects_a_shifted_cohort_and_keeps_the_risks(
    new_cohort, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "create_figures", lambda *_: {})
    table, flags = new_cohort
    flags = flags | {"clinical": table.assign(time_days=5 * table["time_days"])}
    before = dcmil_jax.predict(**flags, recalibrate=True, out=tmp_path / "before")
    for name in ("image", "combined"):
        assert before.metrics["models"][name]["calibration"]["observed_to_expected"]["high"] < 0.9
    assert "predict too many events" in before.report.read_text()

    after = dcmil_jax.predict(**flags | {"model_dir": before.recalibrated_model}, out=tmp_path)
    columns = ["risk", "risk_group", "combined_risk"]
    assert after.predictions[columns].equals(before.predictions[columns])
    assert after.predictions["seen_in_training"].all()
    for column in ("survival_probability", "combined_survival_probability"):
        rows = after.predictions.astype({"event": bool})
        ratio = estimate_observed_to_expected(rows.assign(survival_probability=rows[column]), 1095)
        assert 0.9 < ratio.mean < 1.1
    with pytest.raises(InputError, match="--recalibrate would replace"):
        dcmil_jax.predict(**flags | {"model_dir": before.out}, recalibrate=True, out=before.out)
    with pytest.raises(InputError, match="--recalibrate needs 10 events"):
        dcmil_jax.predict(
            **flags | {"clinical": table[30:39]}, recalibrate=True, out=tmp_path / "few"
        )


def test_large_counts_and_dotted_names_are_ordinary_covariates(
    study_inputs, tmp_path, without_report
):
    table = pd.read_csv(study_inputs["clinical"])
    table["platelets"] = 100_000 + 1000 * table["time_days"].rank(method="first").astype(int)
    table["clinic"] = np.resize(["St.Mary", "Mt.Sinai"], 96)
    flags = {**study_inputs, **FLAGS, "clinical": table, "covariates": "platelets,clinic"}
    study = dcmil_jax.run(**flags, out=tmp_path)
    models = dcmil_jax.load_model(study.out).survival.covariate_models
    assert models.numeric_effects["platelets"].coefficient < -1
    assert models.levels_by_covariate == {"clinic": {"St.Mary", "Mt.Sinai"}}
