"""A ridge Cox model on each patient's standardized mean features, with Breslow's ties."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.evaluation.cox import fit_ridge_cox
from dcmil_jax.survival.interface import FitResult, ModelState, Prediction, TrainingRun
from dcmil_jax.survival.network_model import LOSS_WEIGHT_FLAGS, create_baseline_defaults
from dcmil_jax.survival.rotations import split_training_patients
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import compute_held_out_c

PENALTIES = np.logspace(5, 0, 11)
"""In descending order, so that a tie selects the strongest penalty."""


def _compute_bag_means(bags: BagDataset) -> np.ndarray:
    return np.stack([bag.mean(0, dtype=float) for bag in bags])


def _get_bag_means(bags: BagDataset) -> np.ndarray:
    return bags.memoize_on_root(_compute_bag_means)[bags.root_indices]


class _RidgeProblem:
    """One run's patients, projected onto the principal axes of its training patients.

    The projection leaves the penalty unchanged, and has no more columns than there are patients.
    The penalty is on the distance from the coefficients of any `initial_state`.
    """

    def __init__(self, bag_means: np.ndarray, run: TrainingRun) -> None:
        train_means = bag_means[run.train.bag_indices]
        self.run = run
        self._standardizer = FeatureStandardizer.from_statistics(
            train_means.mean(0), train_means.std(0), train_means.min(0), train_means.max(0)
        )
        standardized_means = self._standardizer(train_means)
        self._axes = np.linalg.svd(standardized_means, full_matrices=False).Vh.T
        self._train = standardized_means @ self._axes
        self._validation = self._standardizer(bag_means[run.validation.bag_indices])
        self._prior_mean = np.zeros(bag_means.shape[1])
        if run.initial_state is not None:
            self._prior_mean = run.initial_state["coefficients"] * self._standardizer.std
        self._offset = standardized_means @ self._prior_mean

    def evaluate_penalty(self, penalty: float) -> float:
        """Returns the validation C-index."""
        risks = self.fit_coefficients(penalty).held_out_risks
        return float(compute_held_out_c(risks, self.run.validation.outcomes))

    def fit_coefficients(self, penalty: float) -> FitResult:
        time, event, _, strata = jax.tree.map(np.asarray, self.run.train.outcomes)
        coefficients = self._prior_mean + self._axes @ fit_ridge_cox(
            self._train, time, event, penalty=penalty, offset=self._offset, strata=strata
        )
        state = {
            "mean": self._standardizer.mean,
            "max_deviation": self._standardizer.max_deviation,
            "coefficients": coefficients / self._standardizer.std,
            "penalty": np.array(penalty),
        }
        return FitResult(state, self._validation @ coefficients)


def _create_selection_problems(
    bag_means: np.ndarray, problems: Iterable[_RidgeProblem]
) -> Iterator[_RidgeProblem]:
    """A run without validation patients is replaced by splits of its training patients."""
    for problem in problems:
        if problem.run.is_selecting:
            yield problem
            continue
        for train, validation in split_training_patients(problem.run.train):
            run = dataclasses.replace(problem.run, train=train, validation=validation)
            yield _RidgeProblem(bag_means, run)


class RidgeModel:
    """The runs of a group share the penalty with the highest mean validation C-index."""

    default_hyperparameters = create_baseline_defaults(sub_bag_size=0)
    supported_flags = ("start_from", "strata")
    ignored_flags = (
        *("epochs", "optimizer", "learning_rate", "weight_decay", "batch_size"),
        *("sub_bag_size", "sub_bag_share", "max_bag_size"),
        *(*LOSS_WEIGHT_FLAGS, "ties", "ensemble_size"),
    )

    def fit_runs(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        bag_means, results = _get_bag_means(bags), {}
        for group_key in dict.fromkeys(run.group_key for run in runs):
            problems = {
                index: _RidgeProblem(bag_means, run)
                for index, run in enumerate(runs)
                if run.group_key == group_key
            }
            selection_problems = list(_create_selection_problems(bag_means, problems.values()))
            c_indices = [
                sum(problem.evaluate_penalty(penalty) for problem in selection_problems)
                for penalty in PENALTIES
            ]
            for index, problem in problems.items():
                results[index] = problem.fit_coefficients(PENALTIES[np.argmax(c_indices)])
        return [results[index] for index in range(len(runs))]

    def predict_risks(self, state: ModelState, bags: BagDataset) -> Prediction:
        max_deviation = state.get("max_deviation", np.inf)  # Model format 1 has none.
        deviations = (_get_bag_means(bags) - state["mean"]).clip(-max_deviation, max_deviation)
        return Prediction(deviations @ state["coefficients"])
