"""How many instances of a bag training takes, and fitting on samples of that size."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.packing import FULL_BAGS, SubBagSize
from dcmil_jax.bags.sampling import sample_bags
from dcmil_jax.config import SurvivalTrainingConfig
from dcmil_jax.survival.interface import FitResult, TrainingRun

_VALIDATION_FRACTION = 0.5
"""Of `max_bag_size`. It only has to rank the epochs."""


class SamplingPlan(NamedTuple):
    """The instances that training takes from a bag. Prediction takes all of them."""

    sample_size: int
    """The maximum that is read, once for all runs. 0 is all."""
    train: SubBagSize
    """The part of that sample in a training step, drawn anew each time."""
    validation: SubBagSize
    """The part of that sample in each epoch's validation, always the same instances."""

    @classmethod
    def from_config(cls, config: SurvivalTrainingConfig) -> Self:
        if not config.sub_bag_size:
            return cls(0, FULL_BAGS, FULL_BAGS)
        train = SubBagSize(config.sub_bag_size, config.sub_bag_share)
        if not config.max_bag_size:
            return cls(0, train, FULL_BAGS)
        validation_count = max(int(_VALIDATION_FRACTION * config.max_bag_size), config.sub_bag_size)
        sample_size = max(config.max_bag_size, config.sub_bag_size)
        return cls(sample_size, train, SubBagSize(validation_count, 0.0))

    def compute_sample_lengths(self, bag_lengths: np.ndarray) -> np.ndarray:
        return bag_lengths.clip(max=self.sample_size) if self.sample_size else bag_lengths


def fit_on_samples(
    fit_runs: Callable[[BagDataset, Sequence[TrainingRun], Path], list[FitResult]],
    bags: BagDataset,
    runs: Sequence[TrainingRun],
    checkpoint_directory: Path,
) -> list[FitResult]:
    """Calls `fit_runs` once for each sample size among `runs`, with that sample of `bags`."""
    indices_by_size = collections.defaultdict(list)
    for index, run in enumerate(runs):
        size = SamplingPlan.from_config(run.hyperparameters).sample_size
        indices_by_size[size if size < bags.lengths.max() else 0].append(index)
    results: dict[int, FitResult] = {}
    for size, indices in indices_by_size.items():
        directory = checkpoint_directory / f"sample-{size}" if size else checkpoint_directory
        selected_runs = [runs[index] for index in indices]
        fit_results = fit_runs(
            sample_bags(bags, size, directory) if size else bags, selected_runs, directory
        )
        for index, result in zip(indices, fit_results, strict=True):
            results[index] = result._replace(is_sampled=True) if size else result
    return [results[index] for index in range(len(runs))]
