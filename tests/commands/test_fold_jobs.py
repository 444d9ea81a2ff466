"""`--fold`: jobs that share one output directory."""

import concurrent.futures

import numpy as np
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.commands.output_directory import reserve_fold
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer
from dcmil_jax.survival.network_model import NetworkModel
from tests.commands.fixtures import FEATURE_FLAGS, SLIDE_FLAGS, read_fold_risks


def run_concurrently(fold_count, **flags):
    with concurrent.futures.ThreadPoolExecutor(fold_count) as pool:
        return list(pool.map(lambda fold: dcmil_jax.run(**flags, fold=fold), range(fold_count)))


def assert_equal_risks(directory, expected_directory):
    actual, expected = read_fold_risks(directory), read_fold_risks(expected_directory)
    assert actual.index.equals(expected.index)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_jobs_on_slides_leave_nothing_to_train(
    slide_study, slide_inputs, tmp_path, without_report, monkeypatch
):
    flags = {**slide_inputs, **SLIDE_FLAGS, "out": tmp_path}
    results = run_concurrently(2, **flags)
    assert "without --fold" in str(results[1])
    assert not (tmp_path / "predictions.csv").exists()
    monkeypatch.setattr(NetworkModel, "fit_runs", lambda *_: pytest.fail("trained a network"))
    monkeypatch.setattr(CurriculumTrainer, "_train_branch", lambda *_: pytest.fail("trained"))
    study = dcmil_jax.run(**flags)
    assert_equal_risks(tmp_path, slide_study.out)
    assert study.curves.shape == slide_study.curves.shape


def test_only_the_fold_of_a_failed_job_is_trained_again(
    feature_study, feature_inputs, tmp_path, without_report, monkeypatch
):
    flags = {**feature_inputs, **FEATURE_FLAGS, "out": tmp_path}
    group_keys, fit_runs = set(), NetworkModel.fit_runs

    def fail_in_fold1(model, bags, runs, directory):
        if runs[0].group_key == "fold 1":
            raise KeyboardInterrupt
        return fit_runs(model, bags, runs, directory)

    def record_groups(model, bags, runs, directory):
        group_keys.update(run.group_key for run in runs)
        return fit_runs(model, bags, runs, directory)

    monkeypatch.setattr(NetworkModel, "fit_runs", fail_in_fold1)
    with pytest.raises(KeyboardInterrupt):
        run_concurrently(3, **flags)
    monkeypatch.setattr(NetworkModel, "fit_runs", record_groups)
    dcmil_jax.run(**flags)
    assert group_keys == {"fold 1"}
    assert_equal_risks(tmp_path, feature_study.out)

    dcmil_jax.run(**flags | {"weight_decay": 0.5})
    assert group_keys == {"fold 0", "fold 1", "fold 2"}


def test_running_job_excludes_its_fold_and_the_whole_study(feature_inputs, tmp_path):
    with reserve_fold(1, "run", tmp_path, ["work"], {}):
        with pytest.raises(InputError, match="Another job is training --fold=1"):
            dcmil_jax.run(**feature_inputs, fold=1, out=tmp_path)
        with pytest.raises(InputError, match="Another dcmil command is writing"):
            dcmil_jax.run(**feature_inputs, out=tmp_path)


def test_unknown_fold_is_refused(feature_inputs, tmp_path):
    with pytest.raises(InputError, match="--fold=5 is not one of the study's folds"):
        dcmil_jax.run(**feature_inputs, fold=5, out=tmp_path)
