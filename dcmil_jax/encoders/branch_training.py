"""Trains one branch of each fold, and selects its best epoch on the validation slides."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from dcmil_jax.config import EncoderTrainingConfig
from dcmil_jax.encoders.branch_steps import BranchSteps, TrainState, merge_variables
from dcmil_jax.encoders.curriculum import Variables
from dcmil_jax.encoders.output_cache import OutputCache
from dcmil_jax.encoders.tile_loader import BatchRequest, TileBatch, TileLoader
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.checkpoints import CheckpointManager
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.tensorboard_log import log_epochs
from dcmil_jax.tiles import sampling
from dcmil_jax.tiles.store import StoredSlide

_DEFAULT_BATCH_SIZES = (32, 16)
_MAX_DEFAULT_BATCH_VOLUME = 160 * 512**2 * 64
"""Tiles x pixels x width that fit a T4. It applies to every device, so that results agree."""
_WARMUP_FRACTION = 0.1
_POLL_INTERVAL_STEPS = 20
_MAX_PENDING_STEP_COUNT = 2
"""Steps that are dispatched but not awaited. They keep the device busy, and each holds a batch."""


class LabeledSlides(NamedTuple):
    slides: Sequence[StoredSlide]
    labels: np.ndarray
    """(slide,): the risk label of each slide's patient. 1 is high risk, and 0 is low risk."""

    def count_instances(self, instance_size: int) -> np.ndarray:
        return np.array([math.ceil(len(slide) / instance_size) for slide in self.slides])

    def compute_loss_weights(self, instance_size: int) -> np.ndarray:
        """Returns a weight a slide that balances the classes, with mean 1 over the instances."""
        class_sizes = np.bincount(self.labels, self.count_instances(instance_size), minlength=2)
        mean_class_size = class_sizes.sum() / np.count_nonzero(class_sizes)
        return (mean_class_size / class_sizes[self.labels]).astype(np.float32)


class FoldSlides(NamedTuple):
    """The slides of a fold's training and validation patients whose risk label is known."""

    train: LabeledSlides
    validation: LabeledSlides
    """If it is empty, the last epoch is kept."""

    def get_slides_by_fingerprint(self) -> dict[str, StoredSlide]:
        return {slide.fingerprint: slide for slide in (*self.train.slides, *self.validation.slides)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchHyperparameters:
    """The values of `EncoderTrainingConfig` for one branch."""

    epoch_count: int
    batch_size: int
    peak_learning_rate: float
    schedule: str
    weight_decay: float
    anchor_weight: float
    augment: bool
    stain_jitter: float
    selection_metric: str

    @classmethod
    def from_config(cls, config: EncoderTrainingConfig, steps: BranchSteps, size_px: int) -> Self:
        def get_branch_value[Value](values: Sequence[Value]) -> Value:
            return values[min(steps.branch.branch_index, len(values) - 1)]

        batch_size = get_branch_value(config.encoder_batch_size or _DEFAULT_BATCH_SIZES)
        if not config.encoder_batch_size:
            instance_volume = steps.instance_size * size_px**2 * steps.branch.width
            while batch_size > 2 and batch_size * instance_volume > _MAX_DEFAULT_BATCH_VOLUME:
                batch_size //= 2
        return cls(
            epoch_count=get_branch_value(config.encoder_epochs),
            batch_size=batch_size,
            peak_learning_rate=get_branch_value(config.encoder_learning_rate),
            schedule=config.encoder_schedule,
            weight_decay=config.encoder_weight_decay,
            anchor_weight=config.anchor_weight if steps.anchored_layers else 0.0,
            augment=config.augment,
            stain_jitter=config.stain_jitter,
            selection_metric=config.encoder_selection,
        )


class TrainedBranch(NamedTuple):
    variables: Variables
    metrics: np.ndarray
    """(epoch, 3): training loss, validation loss and validation accuracy."""
    best_epoch_index: int


class _Checkpoint(NamedTuple):
    state: TrainState
    best_variables: Variables
    metrics: np.ndarray
    step_losses: np.ndarray


def compute_learning_rates(peak_rate: float, step_count: int, schedule: str) -> np.ndarray:
    """Returns each step's rate: constant, or a linear warmup times a cosine decay.

    Unlike in `optax.warmup_cosine_decay_schedule`, the decay starts with the warmup, and both are
    evaluated at the midpoint of each step, so that no rate is 0.
    """
    if schedule == "constant":
        return np.full(step_count, peak_rate, np.float32)
    progress = (np.arange(step_count) + 0.5) / step_count
    factors = np.minimum(progress / _WARMUP_FRACTION, 1) * (1 + np.cos(np.pi * progress)) / 2
    return (peak_rate * factors).astype(np.float32)


class BranchTrainer:
    """The state of one branch of one fold, from the checkpoint in `checkpoint_directory` if any.

    Every random draw is a function of `seed`, `fold_index`, the branch and the epoch.
    `previous_variables` and `previous_outputs` are those of the previous branch.
    """

    def __init__(
        self,
        *,
        steps: BranchSteps,
        hyperparameters: BranchHyperparameters,
        loader: TileLoader,
        slides: FoldSlides,
        seed: int,
        fold_index: int,
        checkpoint_directory: Path,
        previous_variables: Variables | None = None,
        previous_outputs: OutputCache | None = None,
    ) -> None:
        self._steps, self._hyperparameters = steps, hyperparameters
        self._loader, self._slides, self._previous_outputs = loader, slides, previous_outputs
        branch_number = steps.branch.branch_index + 1
        self._seed, self._branch_number, self._fold_index = seed, branch_number, fold_index

        state, constants = jax.device_get(
            steps.initialize_state(
                np.random.SeedSequence([seed, fold_index, branch_number]).generate_state(1)[0],
                previous_variables,
                hyperparameters.anchor_weight,
                hyperparameters.weight_decay,
            )
        )
        self._state, self._constants = loader.mesh.replicate_tree((state, constants))
        self._best_variables = state.trainable_variables

        instance_count = slides.train.count_instances(steps.instance_size).sum()
        self._steps_per_epoch = math.ceil(instance_count / hyperparameters.batch_size)
        self.total_step_count = hyperparameters.epoch_count * self._steps_per_epoch
        self._learning_rates = compute_learning_rates(
            hyperparameters.peak_learning_rate, self.total_step_count, hyperparameters.schedule
        )
        self.completed_step_count = 0
        self._pending_losses: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._step_losses = np.zeros((hyperparameters.epoch_count, self._steps_per_epoch))
        self._metrics = np.full((hyperparameters.epoch_count, 3), np.nan)
        self._checkpoints = CheckpointManager(
            checkpoint_directory, self.total_step_count, _POLL_INTERVAL_STEPS
        )
        if self._checkpoints.completed_count:
            checkpoint = self._checkpoints.restore(self._create_checkpoint())
            state, self._best_variables, self._metrics, self._step_losses = checkpoint
            self._state = loader.mesh.replicate_tree(state)
            self.completed_step_count = self._checkpoints.completed_count

    @property
    def epoch_index(self) -> int:
        """The first epoch that has not been validated."""
        return int(np.isfinite(self._metrics[:, 0]).sum())

    def request_training_batches(self) -> BatchRequest:
        """Returns the remaining batches of the current epoch."""
        batch_indices = sampling.sample_training_batches(
            {slide.slide_id: len(slide) for slide in self._slides.train.slides},
            instance_size=self._steps.instance_size,
            batch_size=self._hyperparameters.batch_size,
            seed=[self._seed, self._branch_number, self.epoch_index],
            fold_index=self._fold_index,
            augment=self._hyperparameters.augment,
            stain_jitter=self._hyperparameters.stain_jitter,
        )
        step_offset = self.completed_step_count - self.epoch_index * self._steps_per_epoch
        return self._create_request(self._slides.train, batch_indices.skip_steps(step_offset))

    def train_batch(self, batch: TileBatch) -> jax.Array:
        """Dispatches one step, and returns its loss without waiting for it."""
        step_index = self.completed_step_count
        self._state, loss = self._steps.train_batch(
            self._state, self._constants, batch, self._learning_rates[step_index]
        )
        self.completed_step_count += 1
        self._pending_losses.append((step_index, loss))
        self._record_losses(_MAX_PENDING_STEP_COUNT)
        return loss

    def validate_epoch(self) -> None:
        """Records the current epoch's metrics, and retains its weights if they are the best."""
        self._record_losses(max_pending_count=0)
        epoch_index = self.epoch_index
        train_loss = self._step_losses[epoch_index].mean()
        self._metrics[epoch_index, 0] = train_loss
        if self._slides.validation.slides:
            self._metrics[epoch_index, 1:] = self._evaluate_validation_slides()
        log_epochs(f"branch {self._branch_number}", self._fold_index, 0, self._metrics)
        if self._get_best_epoch_index() == epoch_index:
            self._best_variables = jax.tree.map(np.array, self._state.trainable_variables)

    def is_checkpoint_due(self) -> bool:
        step_count = self.completed_step_count
        return step_count < self.total_step_count and self._checkpoints.should_save(step_count)

    def save_checkpoint(self) -> None:
        if self.completed_step_count > self._checkpoints.completed_count:
            self._record_losses(max_pending_count=0)
            self._checkpoints.save(self.completed_step_count, self._create_checkpoint())

    def get_result(self) -> TrainedBranch:
        frozen_variables = jax.tree.map(np.array, self._constants.frozen_variables)
        variables = merge_variables(frozen_variables, self._best_variables)
        return TrainedBranch(variables, self._metrics, self._get_best_epoch_index())

    def _record_losses(self, max_pending_count: int) -> None:
        while len(self._pending_losses) > max_pending_count:
            step_index, device_loss = self._pending_losses.popleft()
            self._step_losses.flat[step_index] = loss = float(device_loss)
            self._raise_if_not_finite(loss, f"the loss of step {step_index + 1}")

    def _evaluate_validation_slides(self) -> np.ndarray:
        """Returns the mean loss and the accuracy over the validation instances."""
        validation, instance_size = self._slides.validation, self._steps.instance_size
        variables = merge_variables(
            self._constants.frozen_variables, self._state.trainable_variables
        )
        batch_indices = sampling.create_validation_batches(
            [slide.coordinates for slide in validation.slides],
            instance_size=instance_size,
            batch_size=self._hyperparameters.batch_size,
            seed=self._seed,
        )
        batch_sums = []
        for _, batch in self._loader.load_batches(
            [self._create_request(validation, batch_indices)]
        ):
            batch_sums.append(self._steps.evaluate_batch(variables, batch))
            if len(batch_sums) > _MAX_PENDING_STEP_COUNT:
                batch_sums[-_MAX_PENDING_STEP_COUNT - 1].block_until_ready()
        instance_count = validation.count_instances(instance_size).sum()
        means = np.sum(jax.device_get(batch_sums), axis=0) / instance_count
        self._raise_if_not_finite(means, "the validation loss")
        return means

    def _create_request(self, split: LabeledSlides, indices: sampling.BatchIndices) -> BatchRequest:
        loss_weights = split.compute_loss_weights(self._steps.instance_size)
        return BatchRequest(
            split.slides, indices, split.labels, loss_weights, self._previous_outputs
        )

    def _get_best_epoch_index(self) -> int:
        if not self._slides.validation.slides:
            return self.epoch_index - 1
        if self._hyperparameters.selection_metric == "loss":
            return int(np.nanargmin(self._metrics[:, 1]))
        return int(np.nanargmax(self._metrics[:, 2]))

    def _create_checkpoint(self) -> _Checkpoint:
        return _Checkpoint(self._state, self._best_variables, self._metrics, self._step_losses)

    def _raise_if_not_finite(self, values: Any, name: str) -> None:
        if not np.isfinite(values).all():
            raise InputError(
                f"Curriculum I, branch {self._branch_number}, fold {self._fold_index}: {name} is "
                "not finite. Lower --encoder_learning_rate."
            )


def train_epoch(trainers: Sequence[BranchTrainer], loader: TileLoader) -> Iterator[BranchTrainer]:
    """Interleaves the folds' steps, which then share decoded tiles. Yields each step's trainer."""
    requests = [trainer.request_training_batches() for trainer in trainers]
    losses: collections.deque[jax.Array] = collections.deque()
    for trainer_index, batch in loader.load_batches(requests):
        losses.append(trainers[trainer_index].train_batch(batch))
        if len(losses) > _MAX_PENDING_STEP_COUNT:
            losses.popleft().block_until_ready()
        yield trainers[trainer_index]
    jax.block_until_ready(list(losses))


def train_all_epochs(
    trainers: Sequence[BranchTrainer], loader: TileLoader, epoch_count: int, description: str
) -> None:
    """Trains and validates the epochs that each of `trainers` has left, with checkpoints."""
    total_count = sum(trainer.total_step_count for trainer in trainers)
    completed_count = sum(trainer.completed_step_count for trainer in trainers)
    with create_progress_bar(description, total_count, "step", completed_count) as progress_bar:
        for epoch_index in range(epoch_count):
            due_trainers = [trainer for trainer in trainers if trainer.epoch_index == epoch_index]
            for stepped_trainer in train_epoch(due_trainers, loader):
                progress_bar.update()
                if stepped_trainer.is_checkpoint_due():
                    for trainer in trainers:
                        trainer.save_checkpoint()
                    distributed.raise_if_termination_agreed()
            for trainer in due_trainers:
                trainer.validate_epoch()
