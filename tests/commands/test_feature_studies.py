"""`run`, `predict` and `load_model` on feature files."""

import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import concordance_index_censored

import dcmil_jax
from dcmil_jax import InputError, cli
from dcmil_jax.runtime import checkpoints
from tests.commands.fixtures import (
    FEATURE_FLAGS,
    permute_outcomes,
    read_fold_risks,
    write_feature_cohort,
)

PAPER_FLAGS = Path(__file__).parents[2] / "experiments" / "paper.flags"


def test_planted_signal_is_learned_and_every_patient_is_scored_once(feature_study):
    table = pd.read_csv(feature_study.out / "predictions.csv")
    assert list(table["patient_id"]) == [f"p{index:03d}" for index in range(96)]
    assert set(table["risk_group"]) == {"low", "high"}
    expected = [
        concordance_index_censored(rows["event"] == 1, rows["time_days"], rows["risk"])[0]
        for _, rows in table.groupby("fold")
    ]
    metrics = json.loads((feature_study.out / "metrics.json").read_text())
    assert metrics["c_index"]["folds"] == pytest.approx(expected)
    assert metrics["c_index"]["mean"] > 0.72
    assert str(feature_study).endswith("report.html")


def test_fold_risks_are_independent_of_its_test_outcomes(
    feature_study, feature_inputs, tmp_path, without_report
):
    expected = feature_study.predictions
    is_test = expected["fold"] == 0
    actual = dcmil_jax.run(
        clinical=permute_outcomes(feature_inputs["clinical"], expected["patient_id"][is_test]),
        features=feature_inputs["features"],
        splits=feature_study.out / "splits.csv",
        out=tmp_path,
        **FEATURE_FLAGS,
    ).predictions
    columns = ["risk", "risk_group", "survival_probability"]
    assert actual[is_test][columns].equals(expected[is_test][columns])
    assert not np.allclose(actual["risk"][~is_test], expected["risk"][~is_test])


def test_validation_risks_come_from_the_rotation_that_held_them_out(
    feature_study, feature_inputs, tmp_path, without_report
):
    dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS | {"rotations": 1}, out=tmp_path)
    tables = [pd.read_csv(path / "fold_predictions.csv") for path in (feature_study.out, tmp_path)]
    is_validation = tables[0]["role"] == "validation"
    np.testing.assert_allclose(*(table["risk"][is_validation] for table in tables), atol=1e-4)
    assert not np.allclose(*(table["risk"][~is_validation] for table in tables), atol=1e-2)


def test_paper_protocol_never_trains_on_the_reported_fold(feature_inputs, tmp_path):
    flags = feature_inputs | {"protocol": "paper", "model": "ridge", "folds": 2, "out": tmp_path}
    risks = [dcmil_jax.run(**flags, rotations=count).predictions["risk"] for count in (1, 4)]
    np.testing.assert_array_equal(*risks)
    recorded_flags = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert (recorded_flags["model"], recorded_flags["tile_features"]) == ("ridge", None)


def test_interrupted_run_resumes_to_identical_bytes(
    feature_study, feature_inputs, tmp_path, monkeypatch, without_report
):
    save = checkpoints.CheckpointManager.save

    def save_and_interrupt(manager, completed_count, state):
        save(manager, completed_count, state)
        if completed_count == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(checkpoints.CheckpointManager, "save", save_and_interrupt)
        dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, out=tmp_path)
    dcmil_jax.run(**feature_inputs, **FEATURE_FLAGS, out=tmp_path)
    expected = (feature_study.out / "predictions.csv").read_bytes()
    assert (tmp_path / "predictions.csv").read_bytes() == expected


def test_checkpoints_are_not_reused_after_a_flag_or_a_file_changes(tmp_path, without_report):
    flags = write_feature_cohort(tmp_path) | FEATURE_FLAGS | {"out": tmp_path / "out"}
    original_risks = dcmil_jax.run(**flags).predictions["risk"]
    changed_risks = dcmil_jax.run(**flags | {"learning_rate": 1e-3}).predictions["risk"]
    assert not np.allclose(changed_risks, original_risks)
    path = tmp_path / "features" / "p000.npy"
    status = path.stat()
    np.save(path, np.full((4, 6), 3.0))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # The size is unchanged too.
    assert not np.allclose(dcmil_jax.run(**flags).predictions["risk"][1:], original_risks[1:])


def test_paper_flags_train_the_survival_model(feature_inputs, tmp_path, without_report):
    inputs = [f"--{name}={path}" for name, path in feature_inputs.items()]
    overrides = ["--epochs=40", "--folds=2", f"--out={tmp_path}"]
    cli.main(["run", f"--flagfile={PAPER_FLAGS}", *inputs, *overrides])
    losses = pd.read_csv(tmp_path / "curves.csv").groupby("epoch")["train_loss"].mean()
    assert losses[-5:].mean() < losses[:5].mean()
    assert dcmil_jax.load_model(tmp_path).survival.architecture["mean_path"] is False


def test_predict_averages_the_folds_of_a_moved_model(feature_study, feature_inputs, tmp_path):
    model_directory = shutil.copytree(feature_study.out / "model", tmp_path / "moved")
    result = dcmil_jax.predict(
        model_dir=model_directory, features=feature_inputs["features"], out=tmp_path / "out"
    )
    table = pd.read_csv(feature_study.out / "fold_predictions.csv")
    # The study scores validation patients with one rotation only.
    validation_ids = table["patient_id"][table["role"] == "validation"]
    expected = table.groupby("patient_id")["risk"].agg(["mean", "std"]).drop(validation_ids)
    assert len(expected) > 30
    actual = result.predictions.set_index("patient_id").loc[expected.index, ["risk", "risk_std"]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert result.predictions["seen_in_training"].all()


def test_loaded_model_scores_arrays_as_predict_scores_files(
    feature_study, feature_inputs, tmp_path
):
    directory = feature_inputs["features"]
    dcmil_jax.predict(model_dir=feature_study.out, features=directory, out=tmp_path)
    expected = read_fold_risks(tmp_path).unstack()
    model = dcmil_jax.load_model(feature_study.out)
    bags = [np.load(path) for path in sorted(directory.iterdir())]
    np.testing.assert_allclose(model.predict_risks(bags), expected.mean(axis=1), atol=1e-5)
    np.testing.assert_allclose(model.predict_risks({1: bags}), expected[1], atol=1e-5)
    for invalid_bag in (bags[0][0], bags[0][:0], bags[0][:, :5], bags[0] * np.nan):
        with pytest.raises(InputError, match=r"Bag 1 has shape .* \(instance, 6\)"):
            model.predict_risks([bags[0], invalid_bag])


def test_external_validation_excludes_training_patients(feature_study, tmp_path):
    flags = write_feature_cohort(tmp_path, patient_count=120, seed=1)
    flags |= {"model_dir": feature_study.out, "out": tmp_path / "out"}
    result = dcmil_jax.predict(**flags)
    assert len(result.predictions) == 120
    assert (result.metrics["patients"], len(result.excluded)) == (24, 96)
    assert "External validation" not in result.report.read_text(encoding="utf-8")
    flags["clinical"] = pd.read_csv(flags["clinical"])
    result = dcmil_jax.predict(**flags, new_patients=True)
    assert "External validation" in result.report.read_text(encoding="utf-8")
    assert result.metrics["patients"] == 120
    assert result.metrics["c_index"]["mean"] > 0.72


def test_risk_of_a_bag_is_independent_of_the_other_bags_sizes(feature_study, tmp_path):
    rng = np.random.default_rng(0)
    sizes = [1, 2, 3, 50_000, *[5] * 60]
    for index, size in enumerate(sizes):
        np.save(tmp_path / f"{index:02d}.npy", rng.normal(size=(size, 6)).astype("f4"))
    flags = {"model_dir": feature_study.out, "out": tmp_path / ".out"}
    risks = dcmil_jax.predict(features=tmp_path, **flags).predictions["risk"]
    assert np.isfinite(risks).sum() == len(sizes)
    for index in (0, 1, 3):
        result = dcmil_jax.predict(features=tmp_path / f"{index:02d}.npy", **flags)
        assert result.predictions["risk"][0] == pytest.approx(risks[index], abs=1e-4)


def test_features_of_another_dimension_are_rejected(feature_study, tmp_path):
    np.save(tmp_path / "wide.npy", np.zeros((3, 7)))
    with pytest.raises(InputError, match=r"7 columns, and the model takes 6 .*wide\.npy"):
        dcmil_jax.predict(model_dir=feature_study.out, features=tmp_path, out=tmp_path / "out")


def test_newer_or_damaged_model_directory_is_rejected(feature_study, tmp_path):
    directory = shutil.copytree(feature_study.out / "model", tmp_path / "model")
    shutil.rmtree(next(directory.glob("weights-*")))
    with pytest.raises(InputError, match="damaged or incomplete"):
        dcmil_jax.load_model(directory)
    (directory / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        dcmil_jax.load_model(directory)


def test_predict_does_not_replace_the_results_of_a_study(feature_study, feature_inputs):
    with pytest.raises(InputError, match="a result of `dcmil run`"):
        dcmil_jax.predict(
            model_dir=feature_study.out, features=feature_inputs["features"], out=feature_study.out
        )


def test_cpu_fallback_is_a_warning_for_features_and_the_device_is_logged_once(
    feature_study, feature_inputs, unused_gpu, tmp_path, caplog
):
    with caplog.at_level(logging.INFO, "dcmil_jax"):
        dcmil_jax.predict(
            model_dir=feature_study.out, features=feature_inputs["features"], out=tmp_path
        )
    assert caplog.text.count("fell back to the CPU") == 1
    assert caplog.text.count("Device: 1 x cpu. Precision: float32.") == 1
