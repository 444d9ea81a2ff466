"""The epoch loop of a stack of runs, which one compiled program trains together."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from dcmil_jax.bags.loader import BagLoader
from dcmil_jax.bags.packing import FULL_BAGS, Batch
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.checkpoints import CheckpointManager
from dcmil_jax.runtime.history import create_history_table
from dcmil_jax.survival.inference import stack_trees
from dcmil_jax.survival.interface import FitResult, TrainingRun
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import (
    Hyperparameters,
    Targets,
    TrainingProgram,
    update_best_checkpoint,
)


class StaticConfig(NamedTuple):
    """The hyperparameters that runs must share to be trained together."""

    program: TrainingProgram
    batch_size: int
    epoch_count: int
    is_selecting: bool


class BatchIndices(NamedTuple):
    """Bag indices (-1 for padding) and their targets, each (..., step, patient)."""

    bag_indices: np.ndarray
    targets: Targets


class PreparedRun(NamedTuple):
    run: TrainingRun
    standardizer: FeatureStandardizer
    hyperparameters: Hyperparameters
    train: BatchIndices
    """(epoch, step, patient)"""
    validation: BatchIndices
    """(step, patient)"""
    example_inputs: tuple[Batch, Targets]
    """The arguments of `TrainingProgram.initialize_run`."""
    checkpoints: CheckpointManager


class PaddedLengths(NamedTuple):
    """The results of `BagLoader.compute_padded_length`."""

    train: int | None
    validation: int | None


def fit_stacked_runs(
    config: StaticConfig,
    runs: Sequence[PreparedRun],
    stack_size: int,
    loader: BagLoader,
    padded_lengths: PaddedLengths,
    progress: tqdm,
) -> list[FitResult]:
    """Trains `runs` in one program, padded to `stack_size` with copies of the last run."""
    program, start_epoch = config.program, runs[0].checkpoints.completed_count
    padded_runs = [*runs, *[runs[-1]] * (stack_size - len(runs))]
    states, best, history = stack_trees([_load_initial_state(config, run) for run in padded_runs])
    standardizers, hyperparameters, train, validation = stack_trees(
        [(r.standardizer, r.hyperparameters, r.train, r.validation) for r in padded_runs]
    )
    states, best, standardizers, hyperparameters = jax.device_put(
        (states, best, standardizers, hyperparameters)
    )
    validation_mask = validation.bag_indices >= 0

    def compute_validation_risks(variables: Any) -> Any:
        chunks = loader.load_chunks(
            validation.bag_indices, padded_lengths.validation, program.validation_size
        )
        risks = (
            program.compute_validation_risks(variables, standardizers, packed, padded_length)
            for _, packed, padded_length in chunks
        )
        if padded_lengths.validation:  # There is one chunk, which can stay on the device.
            return next(risks)
        return np.concatenate(list(map(np.asarray, risks)), axis=1)

    progress.update(start_epoch * len(runs))
    for epoch_index in range(start_epoch, config.epoch_count):
        bag_indices, step_losses = train.bag_indices[:, epoch_index], []
        chunks = loader.load_chunks(
            bag_indices, padded_lengths.train, program.sub_bag_size, program.is_stepwise
        )
        for steps, packed, padded_length in chunks:
            if not packed.lengths.any():  # The remaining steps are padding.
                break
            targets = _index_tree(train.targets, np.s_[:, epoch_index, steps])
            states, chunk_losses = program.train_steps(
                states, standardizers, hyperparameters, packed, targets, padded_length
            )
            # When streaming, blocking on each step bounds the number of queued buffers.
            step_losses.append(chunk_losses if padded_lengths.train else np.asarray(chunk_losses))
        if config.is_selecting:
            best, history[:, epoch_index, 2] = update_best_checkpoint(
                best,
                states.variables,
                np.int32(epoch_index),
                compute_validation_risks(states.variables),
                validation.targets.outcomes,
                validation_mask,
            )
        losses = np.concatenate(step_losses, axis=1)
        _validate_losses(losses, padded_runs, epoch_index)
        history[:, epoch_index, 0] = losses.sum(1) / (bag_indices >= 0).any(2).sum(1)
        for index, prepared in enumerate(runs):
            if prepared.run.on_epoch:
                prepared.run.on_epoch(history[index])
        if runs[0].checkpoints.should_save(epoch_index + 1):
            host_state = jax.device_get((states, best, history))
            for index, run in enumerate(runs):
                run.checkpoints.save(epoch_index + 1, _index_tree(host_state, index))
            distributed.raise_if_termination_agreed()
        progress.update(len(runs))

    if not config.is_selecting:
        last_indices = np.full(stack_size, config.epoch_count - 1)
        best = best._replace(variables=states.variables, epoch_index=last_indices)
    best, risks = jax.device_get((best, compute_validation_risks(best.variables)))
    return [
        FitResult(
            {"variables": _index_tree(best.variables, index), **run.standardizer._asdict()},
            # `split_into_batches` fills a (step, patient) array column by column.
            risks[index].T[validation_mask[index].T].astype(float),
            create_history_table(history[index], best.epoch_index[index]),
            is_sampled=program.validation_size != FULL_BAGS,
        )
        for index, run in enumerate(runs)
    ]


def _load_initial_state(config: StaticConfig, prepared: PreparedRun) -> Any:
    """Returns the train state, the best checkpoint and the (epoch, 3) history, on the host."""
    seed = np.uint32(prepared.run.seed)
    state, best, _ = config.program.initialize_run(seed, *prepared.example_inputs)
    if prepared.run.initial_state is not None:
        variables = prepared.run.initial_state["variables"]
        if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, state.variables):
            raise InputError("--start_from has weights of other shapes than this --model's.")
        state = state._replace(variables=variables)
    initial_state = (state, best, np.full((config.epoch_count, 3), np.nan, np.float32))
    if prepared.checkpoints.completed_count:
        return prepared.checkpoints.restore(initial_state)
    return jax.device_get(initial_state)


def _index_tree(tree: Any, index: Any) -> Any:
    return jax.tree.map(operator.itemgetter(index), tree)


def _validate_losses(losses: np.ndarray, runs: Sequence[PreparedRun], epoch_index: int) -> None:
    """Raises an `InputError` unless all of the (run, step) `losses` are finite."""
    if not np.isfinite(losses).all():
        run_index, step_index = np.argwhere(~np.isfinite(losses))[0]
        raise InputError(
            f"Curriculum II, {runs[run_index].run.group_key}: the loss of epoch "
            f"{epoch_index + 1}, step {step_index + 1} is not finite. Lower --learning_rate."
        )
