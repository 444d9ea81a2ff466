"""Patch-GCN (Chen et al., 2021): each slide's nearest-neighbor graph, and each run's time bins."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.errors import InputError
from dcmil_jax.models import Outcomes
from dcmil_jax.models.baselines.graph_networks import TIME_BIN_COUNT, PatchGCN
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.survival.interface import FitResult, TrainingRun
from dcmil_jax.survival.network_model import (
    LOSS_WEIGHT_FLAGS,
    NetworkModel,
    create_baseline_defaults,
)
from dcmil_jax.survival.trainer import Trainer

_NEIGHBOR_COUNT = 8


def compute_neighbor_offsets(xy: np.ndarray) -> np.ndarray:
    """Returns (instance, 8): the index of each nearest neighbor minus the instance's own index.

    Entries are 0 where the slide has too few instances.
    """
    # Many distances on a grid are equal. Sorting makes the tie-breaks independent of file order.
    sorted_indices = np.lexsort(xy.T)
    _, ranks = KDTree(xy[sorted_indices]).query(xy, k=_NEIGHBOR_COUNT + 1)
    neighbor_indices = np.append(sorted_indices, 0)[ranks]
    offsets = np.where(ranks < len(xy), neighbor_indices - np.arange(len(xy))[:, None], 0)
    nonzero_columns = (offsets == 0).argsort(1, kind="stable")[:, :_NEIGHBOR_COUNT]
    return np.take_along_axis(offsets, nonzero_columns, 1).astype(np.int32)


def compute_time_bins(outcomes: Outcomes) -> dict[str, np.ndarray]:
    """Returns each patient's `time_bins`: the quartile of the event times that contains theirs."""
    event_times = outcomes.time[outcomes.event] if outcomes.event.any() else outcomes.time
    edges = np.quantile(event_times, np.arange(1, TIME_BIN_COUNT) / TIME_BIN_COUNT)
    return {"time_bins": np.searchsorted(edges, outcomes.time).astype(np.int32)}


def _add_neighbor_offsets(bags: BagDataset) -> BagDataset:
    if (bags.lengths == 1).all():  # A single instance has no neighbors, whatever its coordinates.
        no_neighbors = np.zeros((1, _NEIGHBOR_COUNT), np.int32)
        return bags.add_auxiliary_inputs(neighbor_offsets=[no_neighbors] * len(bags))
    if bags.read_coordinates is None:
        raise InputError(
            "--model=patchgcn connects each tile to its neighbors. Pass `coordinates` too."
        )
    thread_count = bags.reader_thread_count
    coordinates = list(map_in_threads(bags.read_coordinates, range(len(bags)), thread_count))
    xy_by_path = {path: xy for slides in coordinates for path, xy in slides.items()}
    if missing_paths := [path for path, xy in xy_by_path.items() if xy is None]:
        raise InputError(
            f"--model=patchgcn connects each tile to its neighbors, and {len(missing_paths)} of "
            f"{len(xy_by_path)} feature files have no coordinates (first: {missing_paths[0]}). "
            "Give --features as .h5 files with `coords`, or start from --slides."
        )

    def compute_bag_offsets(slides: Mapping[str, Any]) -> np.ndarray:
        return np.vstack([compute_neighbor_offsets(xy) for xy in slides.values()])

    offsets = list(map_in_threads(compute_bag_offsets, coordinates, thread_count))
    return bags.add_auxiliary_inputs(neighbor_offsets=offsets)


class PatchGCNModel(NetworkModel):
    default_hyperparameters = create_baseline_defaults(
        optimizer="adamw",
        learning_rate=2e-4,
        weight_decay=0.0,
        batch_size=32,
        epochs=20,
        sub_bag_size=0,
    )

    def __init__(self) -> None:
        super().__init__(PatchGCN())

    @property
    def ignored_flags(self) -> tuple[str, ...]:
        return (*LOSS_WEIGHT_FLAGS, "sub_bag_share", "max_bag_size", "ties")

    def prepare_bags(self, bags: BagDataset) -> BagDataset:
        return bags.memoize_on_root(_add_neighbor_offsets).select(bags.root_indices)

    def fit_runs(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        if any(run.hyperparameters.sub_bag_size for run in runs):
            raise InputError(
                "--model=patchgcn needs each slide's whole graph. Drop --sub_bag_size."
            )
        trainer = Trainer(
            self.network, self.prepare_bags(bags), create_auxiliary_targets=compute_time_bins
        )
        # The loss ignores `ties`, so all values share their checkpoints.
        runs = [
            replace(run, hyperparameters=replace(run.hyperparameters, ties="efron")) for run in runs
        ]
        return trainer.fit_runs(runs, checkpoint_directory)
