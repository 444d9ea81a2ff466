import collections
import dataclasses

import jax
import numpy as np
import pytest

from dcmil_jax.bags import dataset
from dcmil_jax.config import SurvivalTrainingConfig
from dcmil_jax.survival import inference
from dcmil_jax.survival.ensemble import Ensemble, predict_run_risks
from dcmil_jax.survival.large_bags import SamplingPlan
from tests.survival.fixtures import FEATURES, PATIENT_COUNT, create_bags, create_runs
from tests.survival.test_trainer import MODEL, assert_results_close

SAMPLING = {"sub_bag_size": 2, "max_bag_size": 8, "epochs": 2}


def create_counted_bags(**runtime):
    """Returns the bags, and a counter of the reads of each."""
    bags, read_counts = create_bags(**runtime), collections.Counter()

    def read_bag(index):
        read_counts[index] += 1
        return bags.read_bag(index)

    return dataclasses.replace(bags, read_bag=read_bag), read_counts


@pytest.mark.parametrize(
    ("flags", "expected_sample", "expected_train", "expected_validation"),
    [
        ({}, [100, 1024], [25, 256], [100, 512]),
        ({"sub_bag_size": 0}, [100, 8000], [100, 8000], [100, 8000]),
        ({"max_bag_size": 0}, [100, 8000], [25, 2000], [100, 8000]),
        ({"sub_bag_size": 3000}, [100, 3000], [100, 3000], [100, 3000]),
    ],
)
def test_instance_counts(flags, expected_sample, expected_train, expected_validation):
    plan = SamplingPlan.from_config(SurvivalTrainingConfig(**flags))
    lengths = plan.compute_sample_lengths(np.array([100, 8000]))
    assert lengths.tolist() == expected_sample
    assert plan.train.compute_lengths(lengths).tolist() == expected_train
    assert plan.validation.compute_lengths(lengths).tolist() == expected_validation


def test_runs_share_one_read_and_do_not_depend_on_cache_or_other_runs(tmp_path):
    runs = create_runs(2, **SAMPLING)
    whole_bag_run = create_runs(1, group_key="other", **SAMPLING | {"max_bag_size": 0})[0]
    first, whole_bag_result, second = MODEL.fit_runs(
        create_bags(), [runs[0], whole_bag_run, runs[1]], tmp_path / "resident"
    )
    assert first.is_sampled and not whole_bag_result.is_sampled
    bags, read_counts = create_counted_bags(cache_gb=0)
    assert_results_close(MODEL.fit_runs(bags, runs, tmp_path), [first, second])
    assert set(read_counts.values()) == {1}


def test_checkpoints_are_reused_only_for_equal_sample_size(tmp_path, caplog):
    caplog.set_level("INFO", "dcmil_jax")
    for size in (8, 9, 8):
        MODEL.fit_runs(create_bags(), create_runs(1, **SAMPLING | {"max_bag_size": size}), tmp_path)
    assert caplog.messages == [f"Reused {n} of 1 trained survival networks." for n in (0, 0, 1)]


def test_folds_score_whole_bags_in_one_read(tmp_path, monkeypatch):
    results = MODEL.fit_runs(create_bags(), create_runs(2, **SAMPLING), tmp_path)
    ensembles = {0: Ensemble.from_results(results), 3: Ensemble.from_results(results[::-1])}
    bag_indices = {0: np.arange(PATIENT_COUNT), 3: np.arange(PATIENT_COUNT)[:40:-1]}
    monkeypatch.setattr(dataset, "_PARTITION_BYTES", 12_000)
    monkeypatch.setattr(inference, "_MAX_BATCHED_LENGTH", 14)
    bags, read_counts = create_counted_bags()
    risks = predict_run_risks(dict.fromkeys(ensembles, MODEL), ensembles, bags, bag_indices)
    assert len(read_counts) == PATIENT_COUNT and set(read_counts.values()) == {1}
    for fold, ensemble in ensembles.items():
        for state, actual in zip(ensemble.states, risks[fold], strict=True):
            dense = state["variables"]["params"]["Dense_0"]
            means = np.array([FEATURES[index].mean(0) for index in bag_indices[fold]])
            expected = (means - state["mean"]) / state["std"] @ dense["kernel"] + dense["bias"]
            np.testing.assert_allclose(actual, expected[:, 0], atol=1e-5)


def test_second_fit_and_prediction_compile_nothing(tmp_path, count_compilations):
    def fit_and_predict(name):
        model, bags = type(MODEL)(type(MODEL.network)()), create_bags()
        results = model.fit_runs(bags, create_runs(2, **SAMPLING), tmp_path / name)
        Ensemble.from_results(results).predict_risks(model, bags)
        return count_compilations()

    assert fit_and_predict("first") == fit_and_predict("second")


def test_states_with_different_standardizers_are_rejected(tmp_path):
    (result,) = MODEL.fit_runs(create_bags(), create_runs(1, **SAMPLING), tmp_path)
    other_state = jax.tree.map(lambda leaf: leaf + 1, result.state)
    with pytest.raises(ValueError, match="share a standardizer"):
        MODEL.predict_group([result.state, other_state], create_bags())
