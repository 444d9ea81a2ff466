"""Survival models that fit a preprocessor for each group, and train on the transformed bags."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from dcmil_jax.bags.dataset import BagDataset, concatenate_datasets
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.memory import get_cache_bytes
from dcmil_jax.survival.inference import predict_bags
from dcmil_jax.survival.interface import FitResult, ModelState, Prediction, TrainingRun
from dcmil_jax.survival.large_bags import fit_on_samples
from dcmil_jax.survival.network_model import LOSS_WEIGHT_FLAGS
from dcmil_jax.survival.trainer import Trainer, compute_data_keys, get_first_runs


def get_bag_indices(runs: Sequence[TrainingRun]) -> np.ndarray:
    """Returns the sorted, distinct bag indices of all training and validation patients."""
    splits = [split for run in runs for split in (run.train, run.validation)]
    return np.unique(np.concatenate([split.bag_indices for split in splits]))


def reindex_run(run: TrainingRun, sorted_indices: np.ndarray, offset: int) -> TrainingRun:
    """Replaces each bag index with `offset` plus its position in `sorted_indices`."""
    train, validation = (
        split._replace(bag_indices=offset + np.searchsorted(sorted_indices, split.bag_indices))
        for split in (run.train, run.validation)
    )
    return dataclasses.replace(run, train=train, validation=validation)


class PreprocessedModel(abc.ABC):
    """A preprocessor and a network. A state is that of `Trainer`, with a `preprocessor`."""

    ignored_flags: tuple[str, ...] = LOSS_WEIGHT_FLAGS
    supported_flags = ("strata",)
    standardize = True
    """Whether the transformed features are standardized before they reach the network."""

    @abc.abstractmethod
    def fit_preprocessors(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[Any]:
        """Returns a tree of arrays for each of `runs`, which are the first runs of the groups."""

    @abc.abstractmethod
    def transform_bags(self, preprocessor: Any, bags: BagDataset) -> BagDataset:
        """Returns one transformed bag for each of `bags`."""

    @abc.abstractmethod
    def create_network(self, transformed_bags: BagDataset) -> nn.Module: ...

    def compute_preprocessor_key(self, run: TrainingRun) -> str:
        """Hashes the fields of `run` that `fit_preprocessors` depends on."""
        return files.compute_cache_key(run.train.bag_indices, run.seed)

    def fit_runs(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        return fit_on_samples(self._fit_groups, bags, runs, checkpoint_directory)

    def _fit_groups(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        first_runs = get_first_runs(runs)
        fitted = self.fit_preprocessors(bags, list(first_runs.values()), checkpoint_directory)
        preprocessors = dict(zip(first_runs, fitted, strict=True))
        # The keys hash the original bag indices, which do not depend on the other groups.
        data_keys = [
            files.compute_cache_key(key, self.compute_preprocessor_key(first_runs[run.group_key]))
            for run, key in zip(runs, compute_data_keys(runs), strict=True)
        ]
        bag_indices = {
            key: get_bag_indices([run for run in runs if run.group_key == key])
            for key in first_runs
        }
        datasets = {
            key: self.transform_bags(preprocessors[key], bags.select(bag_indices[key]))
            for key in first_runs
        }
        results: dict[int, FitResult] = {}
        for group_keys in _partition_groups(datasets):
            counts = [len(datasets[key]) for key in group_keys]
            offsets = dict(zip(group_keys, np.cumsum(counts) - counts, strict=True))
            reindexed_runs = {
                index: reindex_run(run, bag_indices[run.group_key], offsets[run.group_key])
                for index, run in enumerate(runs)
                if run.group_key in offsets
            }
            dataset = concatenate_datasets([datasets[key] for key in group_keys])
            trainer = Trainer(self.create_network(dataset), dataset, self.standardize)
            keys = [data_keys[index] for index in reindexed_runs]
            fit_results = trainer.fit_runs([*reindexed_runs.values()], checkpoint_directory, keys)
            results.update(zip(reindexed_runs, fit_results, strict=True))
        for index, run in enumerate(runs):
            results[index].state["preprocessor"] = preprocessors[run.group_key]
        return [results[index] for index in range(len(runs))]

    def predict_risks(self, state: ModelState, bags: BagDataset) -> Prediction:
        return self.predict_group([state], bags)[0]

    def predict_group(self, states: Sequence[ModelState], bags: BagDataset) -> list[Prediction]:
        """Transforms each bag once: the `states` of one group have the same preprocessor."""
        transformed_bags = self.transform_bags(states[0]["preprocessor"], bags)
        return predict_bags(self.create_network(transformed_bags), states, transformed_bags)


def _partition_groups(datasets: dict[str, BagDataset]) -> list[list[str]]:
    """Returns the keys of groups that train together: all, if all their bags fit on the device."""
    cache_bytes = get_cache_bytes(next(iter(datasets.values())).runtime)
    total_bytes = sum(dataset.nbytes for dataset in datasets.values())
    if all(distributed.all_gather_json(total_bytes <= cache_bytes)):
        return [list(datasets)]
    return [[group_key] for group_key in datasets]
