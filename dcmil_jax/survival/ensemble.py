"""The weighted average of one group's runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.survival.interface import (
    BatchedSurvivalModel,
    FitResult,
    ModelState,
    Prediction,
    SurvivalModel,
)


@dataclasses.dataclass(frozen=True)
class Ensemble:
    states: Sequence[ModelState]
    weights: np.ndarray
    """(run,): each state's coefficient in the risk."""

    @classmethod
    def from_results(cls, results: Sequence[FitResult]) -> Self:
        """Weights the runs so that their held-out risks have equal standard deviations.

        A run with constant risks gets weight 0.
        """
        deviations = np.array([np.std(result.held_out_risks) for result in results], float)
        weights = np.zeros(len(results))
        np.divide(1 / len(results), deviations, out=weights, where=deviations > 0)
        return cls([result.state for result in results], weights)

    def predict_each(self, model: SurvivalModel, bags: BagDataset) -> list[Prediction]:
        """Returns each state's prediction."""
        if isinstance(model, BatchedSurvivalModel):
            return model.predict_group(self.states, bags)
        return [model.predict_risks(state, bags) for state in self.states]

    def predict_risks(self, model: SurvivalModel, bags: BagDataset) -> np.ndarray:
        """Returns each bag's uncalibrated risk. Higher risk means an earlier event."""
        predictions = self.predict_each(model, bags)
        return self.weights @ np.array([prediction.risks for prediction in predictions])


def average_held_out_risks(results: Sequence[FitResult]) -> np.ndarray:
    """Returns the ensemble risks of runs that have the same validation patients."""
    return Ensemble.from_results(results).weights @ [result.held_out_risks for result in results]


def predict_run_risks(
    models: Mapping[int, SurvivalModel],
    ensembles: Mapping[int, Ensemble],
    bags: BagDataset,
    bag_indices: Mapping[int, np.ndarray],
) -> dict[int, np.ndarray]:
    """Returns the (run, bag) risks of each fold's `bag_indices`. All folds share one read."""
    risks = {
        fold: np.empty((len(ensembles[fold].states), len(indices)))
        for fold, indices in bag_indices.items()
    }
    for partition_indices, partition in bags.read_partitions("Scoring"):
        for fold, indices in bag_indices.items():
            if (mask := np.isin(indices, partition_indices)).any():
                fold_bags = partition.select(indices[mask] - partition_indices[0])
                predictions = ensembles[fold].predict_each(models[fold], fold_bags)
                risks[fold][:, mask] = [prediction.risks for prediction in predictions]
    return risks
