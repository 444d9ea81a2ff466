"""Curriculum II's trainer: fits a survival network for each run of a flat list."""

import collections
import dataclasses
import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from tqdm import tqdm

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.loader import BagLoader
from dcmil_jax.bags.packing import FULL_BAGS, Batch, split_into_batches
from dcmil_jax.config import RuntimeConfig, SurvivalTrainingConfig
from dcmil_jax.models import Outcomes
from dcmil_jax.runtime import distributed, files, hardware
from dcmil_jax.runtime.checkpoints import CheckpointManager, hash_pytree
from dcmil_jax.runtime.memory import get_cache_bytes
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.source_hash import hash_component_source, hash_source
from dcmil_jax.survival.epoch_loop import (
    BatchIndices,
    PaddedLengths,
    PreparedRun,
    StaticConfig,
    fit_stacked_runs,
)
from dcmil_jax.survival.inference import EVALUATION_BATCH_SIZE
from dcmil_jax.survival.interface import FitResult, LabeledBags, TrainingRun
from dcmil_jax.survival.large_bags import SamplingPlan
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import (
    Hyperparameters,
    Targets,
    TrainingProgram,
)

logger = logging.getLogger(__name__)

_ACTIVATIONS_PER_INSTANCE = 2048
_SOURCE_PATHS = ("losses.py", "models", "survival", "bags/packing.py", "bags/sampling.py")
"""The code, besides the network's, that determines the weights and the checkpoint's structure."""


def get_first_runs(runs: Sequence[TrainingRun]) -> dict[str, TrainingRun]:
    """Returns the first run of each group, by group key."""
    first_runs: dict[str, TrainingRun] = {}
    for run in runs:
        first_runs.setdefault(run.group_key, run)
    return first_runs


def compute_data_keys(runs: Sequence[TrainingRun]) -> list[str]:
    """Hashes each run's patients, and those to which its group's standardizer is fitted."""
    first_runs = get_first_runs(runs)
    return [
        files.compute_cache_key(
            run.train, run.validation, first_runs[run.group_key].train.bag_indices
        )
        for run in runs
    ]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains `network` on `bags`. A run's random draws depend only on its seed and the epoch.

    With several processes, every process trains every run.
    """

    network: nn.Module
    bags: BagDataset
    standardize: bool = True
    create_auxiliary_targets: Callable[[Outcomes], dict[str, np.ndarray]] | None = None
    """Derives keyword arguments of the loss, one value a patient, from the training outcomes."""
    has_convolutions: bool = False
    """On CPU, XLA's convolution gradients are about 5 times slower inside a loop or a conditional
    (JAX 0.12). If this is true, the CPU program has neither: it runs one step of one run."""

    def fit_runs(
        self,
        runs: Sequence[TrainingRun],
        checkpoint_directory: Path,
        data_keys: Sequence[str] | None = None,
    ) -> list[FitResult]:
        """Trains or resumes each run. A state has `variables` and the standardizer's fields.

        `data_keys` identify each run's data in its checkpoint key. The default,
        `compute_data_keys(runs)`, is valid if `checkpoint_directory` is specific to `bags`.
        """
        data_keys = data_keys or compute_data_keys(runs)
        standardizers = {
            group_key: self._fit_standardizer(run.train)
            for group_key, run in get_first_runs(runs).items()
        }
        indices_by_config = collections.defaultdict(list)
        for index, run in enumerate(runs):
            indices_by_config[self._get_static_config(run)].append(index)
        prepared_runs_by_config = {
            config: self._prepare_runs(
                config,
                [runs[index] for index in indices],
                [data_keys[index] for index in indices],
                standardizers,
                checkpoint_directory,
            )
            for config, indices in indices_by_config.items()
        }
        _log_reused_runs([run for group in prepared_runs_by_config.values() for run in group])
        results: dict[int, FitResult] = {}
        total_epochs = sum(run.hyperparameters.epochs for run in runs)
        with create_progress_bar("Curriculum II", total_epochs, "epoch") as progress:
            for config, prepared_runs in prepared_runs_by_config.items():
                indices = indices_by_config[config]
                for position, result in self._fit_prepared_runs(config, prepared_runs, progress):
                    results[indices[position]] = result
        return [results[index] for index in range(len(runs))]

    def _fit_standardizer(self, train: LabeledBags) -> FeatureStandardizer:
        if self.standardize:
            return FeatureStandardizer.from_bags(self.bags.select(train.bag_indices))
        ones = np.ones(self.bags.feature_dim, np.float32)
        return FeatureStandardizer.from_state({"mean": np.zeros_like(ones), "std": ones})

    def _get_static_config(self, run: TrainingRun) -> StaticConfig:
        config = run.hyperparameters
        plan = SamplingPlan.from_config(config)
        is_validation_sampled = plan.validation.min_count < self.bags.lengths.max()
        program = TrainingProgram(
            network=self.network,
            optimizer=config.optimizer,
            ties=config.ties,
            sub_bag_size=plan.train,
            validation_size=plan.validation if is_validation_sampled else FULL_BAGS,
            vectorized=not hardware.is_cpu_backend(),
            is_stepwise=self.has_convolutions and hardware.is_cpu_backend(),
        )
        return StaticConfig(program, config.batch_size, config.epochs, run.is_selecting)

    def _index_patients(self, patients: LabeledBags, positions: np.ndarray) -> BatchIndices:
        """Looks up `positions` within `patients`. A position of -1 is padding."""
        create_targets = self.create_auxiliary_targets
        targets = Targets(
            patients.outcomes, create_targets(patients.outcomes) if create_targets else {}
        )
        return BatchIndices(
            np.where(positions >= 0, patients.bag_indices[positions], -1),
            jax.tree.map(operator.itemgetter(positions), targets),
        )

    def _create_example_inputs(self, run: TrainingRun) -> tuple[Batch, Targets]:
        """Returns a batch of two single-instance bags, for initialization."""
        auxiliary_inputs = {
            name: np.zeros((2, *arrays[0].shape[1:]), arrays[0].dtype)
            for name, arrays in self.bags.auxiliary_inputs.items()
        }
        features: Any = np.zeros((2, self.bags.feature_dim), np.float32)
        bag_mask: Any = np.eye(2, dtype=bool)
        targets = self._index_patients(run.train, np.zeros(2, int)).targets
        return Batch(features, bag_mask, auxiliary_inputs), targets

    def _prepare_runs(
        self,
        config: StaticConfig,
        runs: Sequence[TrainingRun],
        data_keys: Sequence[str],
        standardizers: dict[str, FeatureStandardizer],
        checkpoint_directory: Path,
    ) -> list[PreparedRun]:
        """Draws every epoch's batches, padded to the same step count in all `runs`."""
        program, batch_size, epoch_count, is_selecting = config
        train_steps = -(-max(len(run.train.bag_indices) for run in runs) // batch_size)
        max_validation_count = max(len(run.validation.bag_indices) for run in runs)
        validation_steps = -(-max_validation_count // EVALUATION_BATCH_SIZE)
        example_inputs = self._create_example_inputs(runs[0])
        *_, loss_names = jax.eval_shape(program.initialize_run, np.uint32(0), *example_inputs)
        static_key = (
            (hash_source(*_SOURCE_PATHS), hash_component_source(self.network)),
            f"{type(self.network).__module__}.{self.network!r}",
            (program.optimizer, program.ties, batch_size, epoch_count, is_selecting),
            (program.sub_bag_size, program.validation_size),
        )
        prepared_runs = []
        for run, data_key in zip(runs, data_keys, strict=True):
            rng = np.random.default_rng(run.seed)
            permutations = (rng.permutation(len(run.train.bag_indices)) for _ in range(epoch_count))
            train = np.stack([split_into_batches(p, batch_size, train_steps) for p in permutations])
            validation = split_into_batches(
                np.arange(len(run.validation.bag_indices)), EVALUATION_BATCH_SIZE, validation_steps
            )
            hyperparameters = _get_hyperparameters(run.hyperparameters, list(loss_names))
            key = files.compute_cache_key(
                static_key, hyperparameters, run.seed, data_key, hash_pytree(run.initial_state)
            )
            prepared_runs.append(
                PreparedRun(
                    run,
                    standardizers[run.group_key],
                    hyperparameters,
                    self._index_patients(run.train, train),
                    self._index_patients(run.validation, validation),
                    example_inputs,
                    CheckpointManager(checkpoint_directory / key, epoch_count),
                )
            )
        # No process may save a checkpoint before all have listed the existing ones.
        distributed.wait_for_processes()
        return prepared_runs

    def _fit_prepared_runs(
        self, config: StaticConfig, runs: Sequence[PreparedRun], progress: tqdm
    ) -> Iterator[tuple[int, FitResult]]:
        """Yields each run's index and result. Runs that resume at one epoch train together."""
        loader = BagLoader(self.bags)
        padded_lengths = PaddedLengths(
            loader.compute_padded_length(
                np.concatenate([run.train.bag_indices for run in runs]), config.program.sub_bag_size
            ),
            loader.compute_padded_length(
                np.stack([run.validation.bag_indices for run in runs]),
                config.program.validation_size,
            ),
        )
        max_size = self._compute_max_stack_size(config, loader, padded_lengths)
        indices_by_key = collections.defaultdict(list)
        for index, run in enumerate(runs):
            # From disk, only runs with equal batches are stacked. They share each read.
            batch_key = None if loader.is_resident else run.train.bag_indices.tobytes()
            indices_by_key[run.checkpoints.completed_count, batch_key].append(index)
        for indices in indices_by_key.values():
            size = compute_stack_size(len(indices), max_size)
            for start in range(0, len(indices), size):
                stack_indices = indices[start : start + size]
                stack = [runs[index] for index in stack_indices]
                with distributed.defer_termination():
                    results = fit_stacked_runs(
                        config, stack, size, loader, padded_lengths, progress
                    )
                yield from zip(stack_indices, results, strict=True)

    def _compute_max_stack_size(
        self, config: StaticConfig, loader: BagLoader, padded_lengths: PaddedLengths
    ) -> int:
        """Returns how many runs' activations fit in device memory, or 1 if stacking is no gain."""
        program, max_size = config.program, 1
        instance_bytes = 4 * (2 * self.bags.feature_dim + _ACTIVATIONS_PER_INSTANCE)
        if not (loader.is_resident or program.is_stepwise):
            step_length = max(
                config.batch_size * program.sub_bag_size.compute_lengths(self.bags.lengths).max(),
                EVALUATION_BATCH_SIZE
                * program.validation_size.compute_lengths(self.bags.lengths).max(),
            )
            max_size = get_cache_bytes(RuntimeConfig()) // (instance_bytes * int(step_length))
        elif program.vectorized and padded_lengths.train and padded_lengths.validation:
            step_length = max(padded_lengths.train, padded_lengths.validation)
            max_size = loader.cache_bytes // (instance_bytes * step_length)
        return max(1, min(distributed.all_gather_json(max_size)))


def compute_stack_size(run_count: int, max_size: int) -> int:
    """Returns the smallest size that needs no more stacks of runs than `max_size` does.

    The last stack is padded to this size, so that all stacks share one compiled program.
    """
    stack_count = -(-run_count // max_size)
    return -(-run_count // stack_count)


def _log_reused_runs(runs: Sequence[PreparedRun]) -> None:
    started_runs = [run for run in runs if run.checkpoints.completed_count]
    reused_count = sum(
        prepared.checkpoints.completed_count == prepared.run.hyperparameters.epochs
        for prepared in started_runs
    )
    resumed_count = len(started_runs) - reused_count
    suffix = f" Resuming {resumed_count} from checkpoints." if resumed_count else ""
    if distributed.is_primary_process():
        logger.info("Reused %d of %d trained survival networks.%s", reused_count, len(runs), suffix)


def _get_hyperparameters(
    config: SurvivalTrainingConfig, loss_names: Sequence[str]
) -> Hyperparameters:
    """Omits the weights of loss terms that the network does not have."""
    weights = {"sparsity": config.sparsity_weight, "contrast": config.contrast_weight}
    loss_weights = {name: weights[name] for name in loss_names if name in weights}
    hyperparameters = Hyperparameters(config.learning_rate, config.weight_decay, loss_weights)
    return jax.tree.map(np.float32, hyperparameters)
