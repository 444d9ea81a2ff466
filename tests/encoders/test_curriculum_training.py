import contextlib
import dataclasses
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

from dcmil_jax.config import EncoderConfig, EncoderTrainingConfig, RuntimeConfig
from dcmil_jax.encoders import curriculum_training, step_memory
from dcmil_jax.encoders.branch_training import BranchTrainer, compute_learning_rates
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer, FoldSlides, LabeledSlides
from dcmil_jax.encoders.output_cache import OutputCache
from dcmil_jax.errors import InputError, TerminationRequested
from dcmil_jax.runtime import checkpoints, distributed, memory
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import StoredSlide
from tests.encoders.fixtures import WIDTH, write_random_slides

SPEC = TileSpec(tile_px=32, magnifications=2)
TRAINER = CurriculumTrainer(
    config=EncoderConfig(width=WIDTH, instance_size=2),
    # No other test uses this batch size, so the step is not compiled before this module runs.
    training=EncoderTrainingConfig(encoder_epochs=(2,), encoder_batch_size=(3,)),
    runtime=RuntimeConfig(feed="threads", encode_batch_size=5),
    seed=0,
)


class TrainingRecord(NamedTuple):
    trained_encoders: dict
    cache_directory: Path
    compiled_functions: list
    cached_outputs: list
    streamed_slides: list


def replace_training(**overrides):
    return dataclasses.replace(TRAINER, training=dataclasses.replace(TRAINER.training, **overrides))


@contextlib.contextmanager
def spy_on_compilation():
    """Yields the names of the compiled functions, including persistent cache hits."""
    function_names = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            function_names.append(metadata["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield function_names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def spy_on_method(monkeypatch, cls, name):
    """Returns a list that receives the positional arguments of each call."""
    calls, method = [], getattr(cls, name)

    def record_call(*arguments):
        calls.append(arguments)
        return method(*arguments)

    monkeypatch.setattr(cls, name, record_call)
    return calls


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """Two folds that share slides 1 to 4."""
    slides = write_random_slides(tmp_path_factory.mktemp("tiles"), SPEC, [7, 5, 1, 6, 4, 3])
    labels = np.array([0, 1, 0, 1, 0, 1])
    return {
        start: FoldSlides(
            LabeledSlides(slides[start : start + 3], labels[start : start + 3]),
            LabeledSlides(slides[start + 3 : start + 5], labels[start + 3 : start + 5]),
        )
        for start in (0, 1)
    }


@pytest.fixture(scope="module")
def record(folds, tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as monkeypatch, spy_on_compilation() as compiled_functions:
        write_calls = spy_on_method(monkeypatch, OutputCache, "write_outputs")
        stream_calls = spy_on_method(monkeypatch, StoredSlide, "stream_tiles")
        trained_encoders = TRAINER.train_encoders(folds, cache_directory)
    return TrainingRecord(
        trained_encoders,
        cache_directory,
        compiled_functions,
        cached_outputs=[(cache.directory, slide.slide_id) for cache, slide, _ in write_calls],
        streamed_slides=[slide.slide_id for slide, _ in stream_calls],
    )


def assert_equal_encoders(actual, expected):
    assert actual.encoder.fingerprint == expected.encoder.fingerprint
    pd.testing.assert_frame_equal(actual.history, expected.history)


def test_history_selects_the_lowest_validation_loss_of_each_branch(record):
    history = record.trained_encoders[1].history
    assert history.columns[:4].tolist() == ["stage", "fold", "member", "epoch"]
    assert history["stage"].tolist() == ["branch 1"] * 2 + ["branch 2"] * 2
    assert set(history["fold"]) == {1}
    expected_indices = history.groupby("stage")["validation_loss"].idxmin().tolist()
    assert history.index[history["selected"]].tolist() == expected_indices


def test_memory_check_and_all_folds_share_one_compilation_a_branch(record):
    assert record.compiled_functions.count("jit(update_state)") == 2
    assert record.compiled_functions.count("jit(evaluate_batch)") == 2


def test_outputs_are_cached_for_each_folds_slides_with_one_decode_and_then_deleted(record):
    assert sorted(record.streamed_slides) == [f"slide{index}" for index in range(6)]
    assert len(record.cached_outputs) == len(set(record.cached_outputs)) == 10
    assert {path.name for path in record.cache_directory.glob("*/*")} == {"result"}


def test_trained_branches_are_loaded_without_compilation_or_memory_check(
    record, folds, monkeypatch
):
    monkeypatch.delattr(step_memory, "compute_step_bytes")
    monkeypatch.delattr(BranchTrainer, "__init__")
    trainer = replace_training(refit_classifier=False)
    trainer = dataclasses.replace(trainer, runtime=RuntimeConfig(precision="float32"))
    with spy_on_compilation() as compiled_functions:
        trained_encoders = trainer.train_encoders(folds, record.cache_directory)
    assert compiled_functions == []
    assert_equal_encoders(trained_encoders[1], record.trained_encoders[1])


def test_changing_a_later_branch_reuses_the_previous_branch(record, folds, tmp_path, monkeypatch):
    cache_directory = shutil.copytree(record.cache_directory, tmp_path / "cache")
    calls = spy_on_method(monkeypatch, curriculum_training, "train_all_epochs")
    trainer = replace_training(encoder_epochs=(2, 1), anchor_weight=0.5)
    encoder, history = trainer.train_encoders({0: folds[0]}, cache_directory)[0]
    assert [description for *_, description in calls] == ["Curriculum I, branch 2"]
    assert len(history) == 3
    assert encoder.fingerprint != record.trained_encoders[0].encoder.fingerprint


def test_resumed_training_without_pixel_cache_equals_uninterrupted_training(
    record, folds, tmp_path, monkeypatch
):
    saved_step_counts, save_checkpoint = [], checkpoints.CheckpointManager.save

    def save_and_interrupt(manager, step_count, state):
        save_checkpoint(manager, step_count, state)
        saved_step_counts.append(step_count)
        raise KeyboardInterrupt

    # An epoch has 3 steps: interrupt at the end of the first, and within the second.
    monkeypatch.setattr(
        checkpoints.CheckpointManager, "should_save", lambda _, step_count: step_count in (3, 4)
    )
    monkeypatch.setattr(checkpoints.CheckpointManager, "save", save_and_interrupt)
    trainer = dataclasses.replace(TRAINER, runtime=dataclasses.replace(TRAINER.runtime, cache_gb=0))
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            trainer.train_encoders({0: folds[0]}, tmp_path)
    resumed_encoder = trainer.train_encoders({0: folds[0]}, tmp_path)[0]
    assert saved_step_counts == [3, 4, 3, 4]
    assert_equal_encoders(resumed_encoder, record.trained_encoders[0])


def test_folds_that_are_interrupted_together_resume_to_equal_results(record, folds, tmp_path):
    trainer = dataclasses.replace(TRAINER, runtime=dataclasses.replace(TRAINER.runtime, cache_gb=0))

    def terminate_at_third_step(_, step_count):
        if step_count == 3:
            distributed.request_termination()
        return step_count == 3

    with pytest.MonkeyPatch.context() as patch, pytest.raises(TerminationRequested):
        patch.setattr(distributed, "_termination", distributed._TerminationState())
        patch.setattr(checkpoints.CheckpointManager, "should_save", terminate_at_third_step)
        trainer.train_encoders(folds, tmp_path)
    assert len(list(tmp_path.glob("*/checkpoints/*"))) == 2
    for fold_index, encoder in trainer.train_encoders(folds, tmp_path).items():
        assert_equal_encoders(encoder, record.trained_encoders[fold_index])


def test_branches_are_reused_only_under_the_same_source(record, folds, monkeypatch, caplog):
    caplog.set_level("INFO", "dcmil_jax")
    TRAINER.train_encoders(folds, record.cache_directory)
    monkeypatch.setattr(curriculum_training, "hash_source", lambda *_: "edited")
    monkeypatch.delattr(CurriculumTrainer, "validate_memory")  # Stops before the training.
    with pytest.raises(AttributeError, match="validate_memory"):
        TRAINER.train_encoders(folds, record.cache_directory)
    assert caplog.messages == [f"Reused {count} of 4 trained branches." for count in (4, 0)]


def test_termination_saves_the_current_step_and_stops(record, folds, tmp_path, monkeypatch):
    record_losses = BranchTrainer._record_losses

    def request_termination_and_record(trainer, max_pending_count):
        distributed.request_termination()
        record_losses(trainer, max_pending_count)

    with monkeypatch.context() as patch, pytest.raises(TerminationRequested):
        patch.setattr(distributed, "_termination", distributed._TerminationState())
        patch.setattr(BranchTrainer, "_record_losses", request_termination_and_record)
        TRAINER.train_encoders({0: folds[0]}, tmp_path)
    assert [path.name for path in tmp_path.glob("*/checkpoints/*")] == ["1"]
    resumed_encoder = TRAINER.train_encoders({0: folds[0]}, tmp_path)[0]
    assert_equal_encoders(resumed_encoder, record.trained_encoders[0])


def test_non_finite_loss_raises(record, folds, tmp_path):
    with pytest.raises(InputError, match=r"branch 1, fold \d: .* is not finite"):
        replace_training(encoder_learning_rate=(1e30,)).train_encoders(folds, tmp_path)


def test_validate_memory_raises_when_no_batch_size_fits(record, monkeypatch):
    monkeypatch.setattr(memory, "get_usable_device_bytes", lambda: 1000)
    with pytest.raises(InputError, match="No batch size fits"):
        TRAINER.validate_memory(SPEC)


def test_validate_tile_spec_checks_the_tile_side_and_the_device_count(monkeypatch):
    with pytest.raises(InputError, match=r"--tile_px must be a multiple of 64 .* not 224"):
        TRAINER.validate_tile_spec(TileSpec(tile_px=224))
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    with pytest.raises(InputError, match="6 tiles cannot be split evenly over 4 devices"):
        TRAINER.validate_tile_spec(SPEC)


@pytest.mark.parametrize(
    ("spec", "batch_sizes", "expected"),
    [
        (TileSpec(), (), [32, 16, 8]),
        (TileSpec(), (32, 16), [32, 16, 16]),
        (TileSpec(tile_px=128), (), [32, 16, 16]),
        (TileSpec(magnifications=1), (), [8]),
    ],
)
def test_default_batch_size_shrinks_for_large_tiles(spec, batch_sizes, expected):
    trainer = replace_training(encoder_batch_size=batch_sizes)
    trainer = dataclasses.replace(trainer, config=EncoderConfig())
    actual = [trainer.get_hyperparameters(index, spec).batch_size for index in range(len(expected))]
    assert actual == expected


def test_cosine_schedule_warms_up_and_decays():
    rates = compute_learning_rates(2.0, 20, "cosine")
    expected = np.array([0.25, 0.75, 1, 1]) * (1 + np.cos(np.pi * np.array([1, 3, 5, 39]) / 40))
    np.testing.assert_allclose(rates[[0, 1, 2, -1]], expected, rtol=1e-6)
    assert compute_learning_rates(2.0, 3, "constant").tolist() == [2, 2, 2]
