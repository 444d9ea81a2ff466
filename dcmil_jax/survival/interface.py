"""The interface between the pipeline and a survival model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.config import SurvivalTrainingConfig
from dcmil_jax.models import Outcomes

ModelState = Any
"""One run's fitted model: nested dictionaries of arrays, with string keys."""


class LabeledBags(NamedTuple):
    """Some patients: the index of each one's bag in a `BagDataset`, and their outcomes."""

    bag_indices: np.ndarray
    outcomes: Outcomes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """One model to fit. Folds, rotations, seeds and sweeps are all one flat list of runs."""

    train: LabeledBags
    validation: LabeledBags
    """Selects the epoch or the penalty. Test patients are in neither split."""
    seed: int
    """A 32-bit seed of the initial weights and of all sampling."""
    hyperparameters: SurvivalTrainingConfig
    group_key: str
    """Runs with one key have the same test patients, and are averaged into one ensemble. They may
    share a preprocessor or a penalty."""
    is_selecting: bool = True
    """False under `--protocol=fixed_epochs`. `validation` then equals `train`, and must select
    nothing: its risks only set the scale."""
    initial_state: ModelState | None = None
    """With `--start_from`, half of a group's runs have one of that model's states."""
    on_epoch: Callable[[np.ndarray], None] | None = None
    """Takes the (epoch, 3) metrics of `create_history_table` so far, after each epoch."""


class FitResult(NamedTuple):
    state: ModelState
    held_out_risks: np.ndarray
    """The risks of the run's validation patients, in their order."""
    history: pd.DataFrame | None = None
    """The result of `create_history_table`, for a model that trains in epochs."""
    is_sampled: bool = False
    """Whether `held_out_risks` are from samples of the bags. The pipeline then replaces them."""


class Prediction(NamedTuple):
    risks: np.ndarray
    """(bag,): log relative hazards. Higher risk means an earlier event."""
    instance_scores: Sequence[np.ndarray] | None = None
    """For each bag, (instance,): the scores that rank its instances, if the model has any."""
    selected_instances: Sequence[np.ndarray] | None = None
    """For each bag, the indices of the instances in its soft bag, if the model has one."""


@runtime_checkable
class SurvivalModel(Protocol):
    """Maps a patient's bag of instances to a risk.

    A model may also have `architecture`, a mapping of JSON values. A saved model records it, and
    passes it to the class as keyword arguments when it is loaded. It may have `ignored_flags`, a
    tuple of the fields of `SurvivalTrainingConfig` that have no effect on it. If it uses
    `TrainingRun.initial_state`, or `Outcomes.stratum`, it lists `start_from` or `strata` in
    `supported_flags`. Those flags are otherwise refused.
    """

    @property
    def default_hyperparameters(self) -> Mapping[str, Any]:
        """Values for flags that the user did not give, such as `learning_rate`."""

    def fit_runs(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        """Fits each run. `checkpoint_directory` is specific to this model and these `bags`."""

    def predict_risks(self, state: ModelState, bags: BagDataset) -> Prediction:
        """Scores every bag, independently of the others."""


@runtime_checkable
class BatchedSurvivalModel(Protocol):
    """Optional: a model that scores with all states of one group in one pass over the bags."""

    def predict_group(self, states: Sequence[ModelState], bags: BagDataset) -> list[Prediction]: ...
