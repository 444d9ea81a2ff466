import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

from dcmil_jax.errors import InputError, TerminationRequested
from dcmil_jax.runtime import checkpoints, distributed, hardware
from dcmil_jax.survival import epoch_loop, trainer
from dcmil_jax.survival.network_model import DCMILModel, NetworkModel
from dcmil_jax.survival.steps import TrainingProgram
from tests.survival.fixtures import TEST, TRAIN, VALIDATION, create_bags, create_runs


class MeanNetwork(nn.Module):
    @nn.compact
    def __call__(self, features, bag_mask, train=False):
        means = bag_mask @ features / bag_mask.sum(1, keepdims=True).clip(min=1)
        return nn.Dense(1)(means)[:, 0]


MODEL = NetworkModel(MeanNetwork())


@pytest.fixture
def stack_sizes(monkeypatch):
    """The number of runs in each call of `train_steps`."""
    sizes, train_steps = [], TrainingProgram.train_steps

    def spy_on_train_steps(program, states, *arguments):
        sizes.append(len(states.seed))
        return train_steps(program, states, *arguments)

    monkeypatch.setattr(TrainingProgram, "train_steps", spy_on_train_steps)
    return sizes


def assert_results_close(actual_results, expected_results):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        pd.testing.assert_frame_equal(actual.history, expected.history, rtol=1e-4)
        np.testing.assert_allclose(actual.held_out_risks, expected.held_out_risks, atol=1e-4)


def test_vmapped_training_equals_loop(tmp_path, monkeypatch, stack_sizes):
    # SGD, because Adam amplifies the rounding error of gradients that are zero in theory.
    options = {"optimizer": "sgd", "epochs": 2, "sub_bag_size": 8}
    runs = [
        *create_runs(3, **options),
        *create_runs(2, TRAIN[:20], TEST, "fold 1", **options, learning_rate=1e-2, weight_decay=0),
    ]
    # The budget fits three runs.
    model, bags = DCMILModel(), create_bags(cache_gb=3.5 * 256 * 4 * 2060 / 1e9)
    expected = model.fit_runs(bags, runs, tmp_path / "loop")
    states = [result.state for result in expected[:3]]
    expected_risks = [prediction.risks for prediction in model.predict_group(states, bags)]
    assert stack_sizes == [1] * 10
    stack_sizes.clear()
    monkeypatch.setattr(hardware, "is_cpu_backend", lambda: False)
    assert_results_close(model.fit_runs(bags, runs, tmp_path / "vmap"), expected)
    assert stack_sizes == [3] * 4
    actual_risks = [prediction.risks for prediction in model.predict_group(states, bags)]
    np.testing.assert_allclose(actual_risks, expected_risks, atol=1e-5)


@pytest.mark.parametrize(
    ("run_count", "max_size", "expected"), [(19, 8, 7), (19, 100, 19), (20, 10, 10), (3, 1, 1)]
)
def test_stack_size_need_not_divide_run_count(run_count, max_size, expected):
    assert trainer.compute_stack_size(run_count, max_size) == expected


def test_sweep_over_learning_rate_and_epochs_compiles_once(tmp_path, count_compilations):
    runs = [
        *create_runs(1, batch_size=12, learning_rate=0.1, epochs=2),
        *create_runs(1, batch_size=12, weight_decay=0.5, epochs=3),
        *create_runs(1, batch_size=12, learning_rate=0.2, epochs=2),
    ]
    results = MODEL.fit_runs(create_bags(), runs, tmp_path)
    assert [len(result.history) for result in results] == [2, 3, 2]
    assert len({result.history["train_loss"][1] for result in results}) == 3
    assert count_compilations("train_steps") == 1


def test_streaming_equals_resident_training(tmp_path):
    runs = create_runs(2, sub_bag_size=4)
    expected = MODEL.fit_runs(create_bags(), runs, tmp_path / "resident")
    assert_results_close(MODEL.fit_runs(create_bags(cache_gb=0), runs, tmp_path), expected)


def test_stepwise_training_equals_scan(tmp_path):
    bags, runs = create_bags(), [*create_runs(1), *create_runs(1, TRAIN[:20], group_key="fold 1")]
    stepwise_trainer = trainer.Trainer(MeanNetwork(), bags, has_convolutions=True)
    expected = MODEL.fit_runs(bags, runs, tmp_path / "scan")
    assert_results_close(stepwise_trainer.fit_runs(runs, tmp_path / "stepwise"), expected)


def test_selected_epoch_has_highest_validation_c_index(tmp_path):
    (result,) = MODEL.fit_runs(create_bags(), create_runs(1, learning_rate=0.3), tmp_path)
    assert result.history["selected"].idxmax() == result.history["validation_score"].idxmax()


def test_group_shares_standardizer_of_first_run(tmp_path):
    bags = create_bags()
    expected = np.concatenate(list(bags.select(TRAIN))).mean(0)
    for result in MODEL.fit_runs(bags, create_runs(2), tmp_path):
        np.testing.assert_allclose(result.state["mean"], expected, atol=1e-5)


def test_interrupted_run_resumes_to_equal_result(tmp_path, monkeypatch, stack_sizes):
    bags, runs = create_bags(), create_runs(2)
    expected = MODEL.fit_runs(bags, runs, tmp_path / "uninterrupted")

    def interrupt_third_epoch(losses, runs, epoch_index):
        if epoch_index == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", -1)
        patch.setattr(epoch_loop, "_validate_losses", interrupt_third_epoch)
        MODEL.fit_runs(bags, runs, tmp_path / "resumed")
    stack_sizes.clear()
    actual = MODEL.fit_runs(bags, runs, tmp_path / "resumed")
    assert len(stack_sizes) == 2 + 4
    assert_results_close(actual, expected)
    jax.tree.map(np.testing.assert_array_equal, actual[0].state, expected[0].state)


@pytest.mark.parametrize(
    ("changes", "is_retrained"),
    [
        ({"rotations": 1, "ensemble_size": 3, "group_key": "renamed"}, False),
        ({"contrast_weight": 1.0, "sparsity_weight": 1.0, "sub_bag_share": 0.9}, False),
        ({"learning_rate": 0.1}, True),
        ({"validation": VALIDATION[::-1]}, True),
    ],
)
def test_checkpoint_key_holds_only_what_affects_run(tmp_path, stack_sizes, changes, is_retrained):
    bags = create_bags()
    MODEL.fit_runs(bags, create_runs(2), tmp_path)
    stack_sizes.clear()
    MODEL.fit_runs(bags, create_runs(1, **changes), tmp_path)
    assert bool(stack_sizes) == is_retrained


def test_checkpoint_key_includes_standardizer_patients(tmp_path, stack_sizes):
    bags, runs = create_bags(), create_runs(2)
    MODEL.fit_runs(bags, runs, tmp_path)
    stack_sizes.clear()
    MODEL.fit_runs(bags, runs[1:], tmp_path)
    assert stack_sizes


@pytest.mark.parametrize("function_name", ["hash_source", "hash_component_source"])
def test_checkpoint_key_includes_source(tmp_path, monkeypatch, caplog, function_name):
    caplog.set_level("INFO", "dcmil_jax")
    bags, runs = create_bags(), create_runs(1)
    for _ in range(2):
        MODEL.fit_runs(bags, runs, tmp_path)
    monkeypatch.setattr(trainer, function_name, lambda *_: "edited")
    MODEL.fit_runs(bags, runs, tmp_path)
    assert caplog.messages == [f"Reused {n} of 1 trained survival networks." for n in (0, 1, 0)]


def test_termination_saves_the_current_epoch_and_stops(tmp_path, monkeypatch, caplog, stack_sizes):
    bags, runs = create_bags(), create_runs(2)
    with monkeypatch.context() as patch, pytest.raises(TerminationRequested):
        patch.setattr(distributed, "_termination", distributed._TerminationState())
        patch.setattr(epoch_loop, "_validate_losses", distributed.request_termination)
        MODEL.fit_runs(bags, runs, tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] == ["1"]
    caplog.set_level("INFO", "dcmil_jax")
    MODEL.fit_runs(bags, runs, tmp_path)
    assert len(stack_sizes) == 2 * 4
    assert caplog.messages[-1].endswith("Resuming 1 from checkpoints.")


def test_non_finite_loss_names_group_and_flag(tmp_path):
    runs = create_runs(1, learning_rate=1e30, weight_decay=1.0)
    with pytest.raises(InputError, match=r"fold 0: the loss of epoch 1.*--learning_rate"):
        MODEL.fit_runs(create_bags(), runs, tmp_path)


def test_network_with_wrong_risk_shape_is_rejected(tmp_path):
    class ColumnNetwork(nn.Module):
        @nn.compact
        def __call__(self, features, bag_mask, train=False):
            return nn.Dense(1)(bag_mask @ features)

    with pytest.raises(ValueError, match=r"shape \(2, 1\). Expected \(2,\)"):
        NetworkModel(ColumnNetwork()).fit_runs(create_bags(), create_runs(1), tmp_path)
