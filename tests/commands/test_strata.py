"""`--strata`, from `run` through the model directory to `predict` and `compare`."""

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.evaluation.headline import headline
from tests.commands.fixtures import FEATURE_FLAGS, write_feature_cohort

FLAGS = {"model": "ridge", "folds": 2, "rotations": 2}


def write_cohort(directory, seed=0):
    """Cancer B has a quarter of the survival times, and a large value of the second feature."""
    inputs = write_feature_cohort(directory, seed=seed)
    table = pd.read_csv(inputs["clinical"]).assign(cancer=np.resize(["A", "B"], 96))
    table["time_days"] *= np.where(table["cancer"] == "A", 4, 1)
    table["age"] = np.random.default_rng([seed, 1]).normal(60, 10, 96).round()
    for patient_id in table.query("cancer == 'B'")["patient_id"]:
        path = inputs["features"] / f"{patient_id}.npy"
        np.save(path, np.load(path) + 5 * np.eye(6)[1])
    table.to_csv(inputs["clinical"], index=False)
    return inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="module")
def study(inputs, tmp_path_factory):
    flags = {"strata": "cancer", "covariates": "age", "subgroups": "cancer"}
    return dcmil_jax.run(**inputs, **FLAGS, **flags, out=tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def new_cohort(study, tmp_path_factory):
    inputs = write_cohort(tmp_path_factory.mktemp("new"), seed=1)
    flags = {"features": inputs["features"], "model_dir": study.out, "new_patients": True}
    return pd.read_csv(inputs["clinical"]), flags


def test_report_compares_within_strata_and_probabilities_follow_them(study):
    scores, patients = (pd.read_csv(study.out / f"{n}.csv") for n in ("fold_predictions", "cohort"))
    assert study.metrics["c_index"]["mean"] == pytest.approx(headline(scores, patients).mean)
    pooled_c = headline(scores, patients.drop(columns="stratum")).mean
    assert study.metrics["c_index"]["mean"] != pytest.approx(pooled_c)
    rows = study.predictions.merge(patients[["patient_id", "stratum"]])
    assert rows.groupby(["fold", "stratum"]).size().tolist() == [24] * 4
    for column in ("survival_probability", "combined_survival_probability"):
        probabilities = rows.groupby("stratum")[column].mean()
        assert probabilities["A"] > probabilities["B"] + 0.1
    assert "within each cancer" in study.report.read_text()


@pytest.mark.parametrize("flags", [FLAGS, FEATURE_FLAGS])
def test_training_ignores_the_time_scale_of_a_stratum(inputs, flags, tmp_path, without_report):
    """The risk labels depend on it, so the horizon exceeds all times."""
    table, risks = pd.read_csv(inputs["clinical"]), []
    flags = flags | {"features": inputs["features"], "strata": "cancer", "horizon_years": 99}
    for factor in (1, 16):
        time_days = table["time_days"] / np.where(table["cancer"] == "A", factor, 1)
        clinical = table.assign(time_days=time_days)
        risks.append(dcmil_jax.run(clinical=clinical, **flags, out=tmp_path).predictions["risk"])
    np.testing.assert_allclose(*risks, atol=1e-5)


def test_predict_needs_a_known_stratum_for_groups_and_probabilities(new_cohort, tmp_path, caplog):
    table, flags = new_cohort
    without_table = dcmil_jax.predict(**flags, out=tmp_path / "a").predictions
    assert without_table["survival_probability"].isna().all()
    assert "need that column in --clinical" in caplog.text
    table = table.assign(cancer=np.resize(["a", "C"], 96))
    result = dcmil_jax.predict(**flags, clinical=table, recalibrate=True, out=tmp_path / "b")
    assert result.predictions["risk"].equals(without_table["risk"])
    is_known = (table["cancer"] == "a").tolist()
    assert result.predictions["survival_probability"].notna().tolist() == is_known
    assert result.predictions["risk_group"].ne("").tolist() == is_known
    flags = flags | {"model_dir": result.recalibrated_model, "out": tmp_path / "c"}
    after = dcmil_jax.predict(**flags, clinical=table[["patient_id", "cancer", "age"]])
    assert after.predictions["survival_probability"].notna().all()


def test_compare_ranks_the_same_pairs_in_both_studies(study, inputs, tmp_path, without_report):
    pooled = dcmil_jax.run(**inputs, **FLAGS, splits=study.out / "splits.csv", out=tmp_path / "a")
    row = dcmil_jax.compare(runs=[pooled.out, study.out], out=tmp_path).table.iloc[0]
    scores = pd.read_csv(pooled.out / "fold_predictions.csv")
    expected = headline(scores, pd.read_csv(study.out / "cohort.csv")).mean
    assert row["reference_value"] == pytest.approx(expected)


def test_missing_strata_are_excluded_and_unusable_ones_refused(inputs, tmp_path, without_report):
    table = pd.read_csv(inputs["clinical"])

    def run_study(values, **flags):
        clinical = table.assign(cancer=values)
        flags = {**inputs, **FLAGS, "clinical": clinical, "strata": "cancer", **flags}
        return dcmil_jax.run(**flags, out=tmp_path)

    assert run_study([None] + ["A"] * 95).excluded["reason"].tolist() == ["no stratum"]
    with pytest.raises(InputError, match=r"1 of its 2 groups have fewer \('B'\)"):
        run_study(["B"] * 3 + ["A"] * 93)
    with pytest.raises(InputError, match="paths or ids"):
        run_study("/mnt/batch")
    with pytest.raises(InputError, match="patchgcn does not support --strata"):
        run_study("A", model="patchgcn")


def test_recalibration_keeps_a_stratum_without_events_and_saves_no_path(
    new_cohort, tmp_path, without_report
):
    table, flags = new_cohort
    flags = flags | {"recalibrate": True, "out": tmp_path}
    clinical = table.assign(event=table["event"] * (table["cancer"] == "B"))
    directory = dcmil_jax.predict(**flags, clinical=clinical).recalibrated_model
    before, after = (
        dcmil_jax.load_model(path).survival.calibrators[0].strata
        for path in (flags["model_dir"], directory)
    )
    assert (after["A"] == before["A"], after["B"] == before["B"]) == (True, False)
    with pytest.raises(InputError, match="paths or ids"):
        dcmil_jax.predict(**flags, clinical=table.assign(cancer="/mnt/batch"))


def test_validation_without_the_column_says_that_it_pools(new_cohort, tmp_path):
    table, flags = new_cohort
    result = dcmil_jax.predict(**flags, clinical=table.drop(columns="cancer"), out=tmp_path)
    assert "comparable only within one cancer" in result.report.read_text()
