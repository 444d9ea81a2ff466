"""Curriculum I for all folds. Each branch is trained for all folds, on shared decoded tiles."""

import dataclasses
import itertools
import logging
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from dcmil_jax.config import EncoderConfig, EncoderTrainingConfig, RuntimeConfig
from dcmil_jax.encoders import curriculum, step_memory
from dcmil_jax.encoders.branch_steps import BranchSteps
from dcmil_jax.encoders.branch_training import (
    BranchHyperparameters,
    BranchTrainer,
    FoldSlides,
    LabeledSlides,
    TrainedBranch,
    train_all_epochs,
)
from dcmil_jax.encoders.curriculum import CurriculumEncoder, Variables
from dcmil_jax.encoders.interface import EncoderOptions
from dcmil_jax.encoders.output_cache import CacheRequest, OutputCache, fill_output_caches
from dcmil_jax.encoders.tile_loader import TileLoader
from dcmil_jax.errors import InputError
from dcmil_jax.models.branch import CAM_STRIDE, Branch
from dcmil_jax.registry import CURRICULUM_ENCODER
from dcmil_jax.runtime import checkpoints, distributed, files
from dcmil_jax.runtime.hardware import get_encoder_dtype, get_precision
from dcmil_jax.runtime.history import create_history_table
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.runtime.source_hash import hash_source
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import StoredSlide

__all__ = ["CurriculumTrainer", "FoldSlides", "LabeledSlides", "TrainedEncoder", "refit_classifier"]

logger = logging.getLogger(__name__)

_SOURCE_PATHS = (
    *("losses.py", "encoders", "tiles/sampling.py"),
    *("models/attention.py", "models/branch.py", "models/resnet.py"),
)
"""The code that determines the trained weights and the checkpoint's structure."""
MAX_INTERLEAVED_FOLD_COUNT = 5
"""The folds that train at once. Each holds its weights and optimizer state on the device."""
_MAX_REFIT_INSTANCE_COUNT = 20_000
_REFIT_PENALTY = 1.0
"""The L2 penalty, relative to the mean loss on standardized features."""


class TrainedEncoder(NamedTuple):
    encoder: CurriculumEncoder
    history: pd.DataFrame
    """The rows of `curves.csv`."""


@dataclasses.dataclass(kw_only=True, eq=False)
class _BranchRun:
    """One branch of one fold, and its files in the cache."""

    fold_index: int
    slides: FoldSlides
    previous_run: "_BranchRun | None"
    directory: Path
    """Its name includes the cache key."""
    output_cache: OutputCache
    result: TrainedBranch | None

    @property
    def variables(self) -> Variables:
        assert self.result is not None
        return self.result.variables

    def create_cache_request(self) -> CacheRequest:
        return CacheRequest(
            variables=self.variables,
            slides_by_fingerprint=self.slides.get_slides_by_fingerprint(),
            cache=self.output_cache,
            previous_cache=self.previous_run.output_cache if self.previous_run else None,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurriculumTrainer:
    """Trains one `CurriculumEncoder` per fold. With several processes, all make the same calls."""

    config: EncoderConfig
    training: EncoderTrainingConfig
    runtime: RuntimeConfig
    seed: int

    def validate_tile_spec(self, spec: TileSpec) -> None:
        """Raises an `InputError` unless `spec` fits the CAM stride and the device count."""
        required_multiple = CAM_STRIDE * 2 ** (spec.magnifications - 1)
        if spec.tile_px % required_multiple:
            raise InputError(
                f"--tile_px must be a multiple of {required_multiple} for Curriculum I with "
                f"--magnifications={spec.magnifications}, not {spec.tile_px}."
            )
        for branch_index in range(spec.magnifications):
            batch_size = self.get_hyperparameters(branch_index, spec).batch_size
            if (tile_count := batch_size * self.config.instance_size) % jax.device_count():
                raise InputError(
                    f"A batch of {tile_count} tiles cannot be split evenly over "
                    f"{jax.device_count()} devices. Change --encoder_batch_size."
                )

    def validate_memory(self, spec: TileSpec) -> None:
        """Compiles each branch's step, and raises an `InputError` if one exceeds device memory."""
        branch_indices = range(spec.magnifications)
        step_memory.validate_step_memory(
            [self.create_steps(index) for index in branch_indices],
            spec.sizes_px,
            [self.get_hyperparameters(index, spec).batch_size for index in branch_indices],
        )

    def train_encoders(
        self, folds: Mapping[int, FoldSlides], cache_directory: Path
    ) -> dict[int, TrainedEncoder]:
        """Trains the branches that `cache_directory` lacks, resuming from their checkpoints."""
        spec = next(iter(folds.values())).train.slides[0].spec
        self.validate_tile_spec(spec)
        runs_by_fold = {
            fold_index: list(self._create_runs(fold_index, slides, cache_directory))
            for fold_index, slides in folds.items()
        }
        is_reused = [run.result is not None for runs in runs_by_fold.values() for run in runs]
        if distributed.is_primary_process():
            logger.info("Reused %d of %d trained branches.", sum(is_reused), len(is_reused))
        if not all(is_reused):
            self.validate_memory(spec)
        for branch_index in range(spec.magnifications):
            branch_runs = [runs[branch_index] for runs in runs_by_fold.values()]
            if untrained_runs := [run for run in branch_runs if run.result is None]:
                self._train_branch(branch_index, untrained_runs)
            requests = [
                runs[branch_index].create_cache_request()
                for runs in runs_by_fold.values()
                if _has_untrained_run(runs[branch_index + 1 :])
            ]
            if requests:
                fill_output_caches(self.create_steps(branch_index).branch, requests, self.runtime)
        if distributed.is_primary_process():
            for runs in runs_by_fold.values():
                for run in runs:
                    shutil.rmtree(run.output_cache.directory, ignore_errors=True)
                    shutil.rmtree(run.directory / "checkpoints", ignore_errors=True)
        return {index: self._create_encoder(runs, spec) for index, runs in runs_by_fold.items()}

    def count_trained_folds(
        self, folds: Mapping[int, FoldSlides], cache_directory: Path
    ) -> list[int]:
        """Returns, for each branch, the number of `folds` whose result is in `cache_directory`."""
        runs_by_fold = [self._create_runs(*fold, cache_directory) for fold in folds.items()]
        runs_by_branch = zip(*runs_by_fold, strict=True)
        return [sum(run.result is not None for run in runs) for runs in runs_by_branch]

    def create_steps(self, branch_index: int) -> BranchSteps:
        branch = Branch(
            branch_index=branch_index,
            width=self.config.width,
            saliency_guidance=self.config.saliency_guidance,
            mask_pixels=self.config.mask_pixels,
            dtype=get_encoder_dtype(self.runtime),
        )
        return BranchSteps(
            branch=branch,
            instance_size=self.config.instance_size,
            hierarchical_transfer=self.config.hierarchical_transfer,
            freeze_layers=self.training.freeze_layers,
            train_whole_module=self.training.train_whole_module,
        )

    def get_hyperparameters(self, branch_index: int, spec: TileSpec) -> BranchHyperparameters:
        steps, size_px = self.create_steps(branch_index), spec.sizes_px[branch_index]
        return BranchHyperparameters.from_config(self.training, steps, size_px)

    def _create_runs(
        self, fold_index: int, slides: FoldSlides, cache_directory: Path
    ) -> Iterator[_BranchRun]:
        """Yields a fold's runs. Each one's cache key hashes the previous key and its settings."""
        cache_key = files.compute_cache_key(
            hash_source(*_SOURCE_PATHS),
            [([slide.fingerprint for slide in split.slides], split.labels) for split in slides],
            (self.seed, fold_index, self.config.width, self.config.instance_size),
            get_precision(self.runtime),
        )
        previous_run, spec = None, slides.train.slides[0].spec
        for branch_index, size_px in enumerate(spec.sizes_px):
            steps = self.create_steps(branch_index)
            cache_key = files.compute_cache_key(
                cache_key,
                self.get_hyperparameters(branch_index, spec),
                (steps.inherited_layers, steps.anchored_layers),
                branch_index > 0 and self.config.saliency_guidance and [self.config.mask_pixels],
            )
            directory = cache_directory / f"branch{branch_index + 1}-{cache_key}"
            previous_run = _BranchRun(
                fold_index=fold_index,
                slides=slides,
                previous_run=previous_run,
                directory=directory,
                output_cache=OutputCache(directory / "outputs", steps.branch, size_px),
                result=_load_result(directory / "result"),
            )
            yield previous_run

    def _train_branch(self, branch_index: int, runs: Sequence[_BranchRun]) -> None:
        """Sets and saves each run's result. The decoded tiles are freed on return."""
        steps = self.create_steps(branch_index)
        slides_by_fingerprint: dict[str, StoredSlide] = {}
        for run in runs:
            slides_by_fingerprint |= run.slides.get_slides_by_fingerprint()
        slides = list(slides_by_fingerprint.values())
        size_px = slides[0].spec.sizes_px[branch_index]
        hyperparameters = self.get_hyperparameters(branch_index, slides[0].spec)
        step_bytes = step_memory.compute_step_bytes(steps, size_px, hyperparameters.batch_size)
        loader = TileLoader(slides, branch_index, self.runtime, step_bytes)
        description = f"Curriculum I, branch {branch_index + 1}"
        for group in itertools.batched(runs, MAX_INTERLEAVED_FOLD_COUNT):
            with (
                distributed.defer_termination(),
                translate_oom_error("--encoder_batch_size or --cache_gb"),
            ):
                trainers = [
                    BranchTrainer(
                        steps=steps,
                        hyperparameters=hyperparameters,
                        loader=loader,
                        slides=run.slides,
                        seed=self.seed,
                        fold_index=run.fold_index,
                        checkpoint_directory=run.directory / "checkpoints",
                        previous_variables=run.previous_run.variables if run.previous_run else None,
                        previous_outputs=run.previous_run.output_cache
                        if run.previous_run
                        else None,
                    )
                    for run in group
                ]
                train_all_epochs(trainers, loader, hyperparameters.epoch_count, description)
                for run, trainer in zip(group, trainers, strict=True):
                    run.result = trainer.get_result()
                    checkpoints.save_pytree(run.directory / "result", run.result._asdict())

    def _create_encoder(self, runs: Sequence[_BranchRun], spec: TileSpec) -> TrainedEncoder:
        state = curriculum.create_encoder_state(
            [run.variables for run in runs],
            instance_size=self.config.instance_size,
            saliency_guidance=self.config.saliency_guidance,
            mask_pixels=self.config.mask_pixels,
            grouping_seed=self.seed,
        )
        options = EncoderOptions(
            name=CURRICULUM_ENCODER,
            tile_spec=spec,
            precision=get_precision(self.runtime),
            state=state,
        )
        tables = []
        for branch_number, run in enumerate(runs, 1):
            assert run.result is not None
            table = create_history_table(run.result.metrics, run.result.best_epoch_index)
            labels = {"stage": f"branch {branch_number}", "fold": run.fold_index, "member": 0}
            tables.append(pd.DataFrame(labels, index=table.index).join(table))
        return TrainedEncoder(CurriculumEncoder(options), pd.concat(tables, ignore_index=True))


def refit_classifier(
    encoder: CurriculumEncoder, bags: Iterable[np.ndarray], labels: np.ndarray
) -> CurriculumEncoder:
    """Returns `encoder` with its last classifier refitted as a class-balanced logistic regression.

    Gradient descent retains much of that layer's random initialization, which is noise in the tile
    logits. `bags` has each training slide's features, and `labels` each one's risk label. The
    features and the fingerprint do not change.
    """
    # Instances are random groups of tiles, so each bag's first instances are a random sample.
    max_bag_size = math.ceil(_MAX_REFIT_INSTANCE_COUNT / len(labels))
    sampled_bags = [np.array(bag[:max_bag_size], float) for bag in bags]
    features = np.concatenate(sampled_bags)
    instance_labels = np.repeat(labels, [len(bag) for bag in sampled_bags])
    coefficients, intercept = fit_log_odds(features, instance_labels)
    class_factors = np.array([-0.5, 0.5])  # The two logits differ by the log odds.
    classifier_params = {
        "kernel": np.outer(coefficients, class_factors).astype(np.float32),
        "bias": (intercept * class_factors).astype(np.float32),
    }
    state = encoder.export_state()
    branch_variables = curriculum.replace_last_classifier(state.arrays, classifier_params)
    state = dataclasses.replace(state, arrays=branch_variables)
    return CurriculumEncoder(dataclasses.replace(encoder.options, state=state))


def fit_log_odds(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the coefficients and the intercept of a class-balanced ridge logistic regression."""
    scaler = StandardScaler().fit(features)
    regression = LogisticRegression(
        C=1 / (_REFIT_PENALTY * len(features)), class_weight="balanced", solver="newton-cholesky"
    ).fit(scaler.transform(features), labels)
    coefficients = regression.coef_[0] / scaler.scale_
    return coefficients, regression.intercept_[0] - coefficients @ scaler.mean_


def _has_untrained_run(runs: Sequence[_BranchRun]) -> bool:
    return any(run.result is None for run in runs)


def _load_result(directory: Path) -> TrainedBranch | None:
    if not all(distributed.all_gather_json(directory.exists())):
        return None
    return TrainedBranch(**checkpoints.load_pytree(directory))
