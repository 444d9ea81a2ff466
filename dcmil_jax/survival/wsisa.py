"""WSISA (Zhu et al., 2017): tile clusters, a network for each, and a vector for each patient."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.bags.dataset import BagDataset, concatenate_datasets
from dcmil_jax.models.baselines.instance_networks import (
    WSISA_FEATURE_DIM,
    WSISA_IMAGE_SHAPE,
    WSISAPatientNetwork,
    WSISATileNetwork,
)
from dcmil_jax.runtime import files
from dcmil_jax.runtime.hardware import use_matmul_precision
from dcmil_jax.survival import reduction
from dcmil_jax.survival.interface import FitResult, ModelState, TrainingRun
from dcmil_jax.survival.network_model import LOSS_WEIGHT_FLAGS, create_baseline_defaults
from dcmil_jax.survival.preprocessing import PreprocessedModel, get_bag_indices, reindex_run
from dcmil_jax.survival.rotations import select_patients
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.trainer import Trainer

_CLUSTER_COUNT = 10
_COMPONENT_COUNT = 50
_MAX_TRAINING_TILES_PER_BAG = 100


@dataclasses.dataclass(frozen=True)
class _Cluster:
    """One cluster of one group: a run, and a bag for each patient with tiles in the cluster."""

    index: int
    parent_run: TrainingRun
    run: TrainingRun
    bags: BagDataset
    """In the order of `get_bag_indices([run])`."""


def _fit_cluster_map(bags: BagDataset, seed: int) -> reduction.AffineMap:
    """Fits PCA and then k-means, and returns one map whose argmax is a tile's cluster."""
    instances, standardizer = reduction.sample_standardized_instances(bags)
    axes = reduction.compute_principal_axes(instances, _COMPONENT_COUNT, seed)
    cluster_map = reduction.fit_cluster_map(instances @ axes, _CLUSTER_COUNT, seed)
    cluster_map["kernel"] = axes @ cluster_map["kernel"]
    return reduction.compose_with_standardizer(cluster_map, standardizer)


def _create_clusters(
    bags: BagDataset,
    run: TrainingRun,
    cluster_map: reduction.AffineMap,
    tiles_by_bag: Mapping[int, np.ndarray],
) -> Iterator[_Cluster]:
    """Yields the clusters that contain both training and validation tiles."""
    labels_by_bag = {
        index: reduction.apply_affine_map(cluster_map, tiles_by_bag[index]).argmax(1)
        for index in get_bag_indices([run])
    }

    def create_cluster(cluster_index: int) -> _Cluster | None:
        masks = {index: labels == cluster_index for index, labels in labels_by_bag.items()}
        train_counts, validation_counts = (
            np.array([masks[index].sum() for index in split.bag_indices])
            for split in (run.train, run.validation)
        )
        if not (train_counts.any() and validation_counts.any()):
            return None
        # A training patient occurs once for each tile, and each step samples one tile of a bag.
        cluster_run = TrainingRun(
            train=select_patients(run.train, np.arange(len(train_counts)).repeat(train_counts)),
            validation=select_patients(run.validation, validation_counts > 0),
            seed=int(np.random.SeedSequence([run.seed, cluster_index]).generate_state(1)[0]),
            hyperparameters=dataclasses.replace(
                run.hyperparameters, sub_bag_size=1, sub_bag_share=0.0, max_bag_size=0
            ),
            group_key=f"{run.group_key}, cluster {cluster_index}",
            is_selecting=run.is_selecting,
        )
        indices = get_bag_indices([cluster_run])
        cluster_bags = BagDataset(
            lengths=np.array([masks[index].sum() for index in indices]),
            feature_dim=bags.feature_dim,
            dtype=bags.dtype,
            read_bag=lambda position: tiles_by_bag[indices[position]][masks[indices[position]]],
            runtime=bags.runtime,
        )
        return _Cluster(cluster_index, run, cluster_run, cluster_bags)

    return filter(None, map(create_cluster, range(_CLUSTER_COUNT)))


def _fit_tile_networks(clusters: Sequence[_Cluster], checkpoint_directory: Path) -> list[FitResult]:
    runs, data_keys, offset = [], [], 0
    for cluster in clusters:
        runs.append(reindex_run(cluster.run, get_bag_indices([cluster.run]), offset))
        offset += len(cluster.bags)
        parent = cluster.parent_run
        data_keys.append(
            files.compute_cache_key(parent.train, parent.validation, parent.seed, cluster.index)
        )
    bags = concatenate_datasets([cluster.bags for cluster in clusters])
    has_convolutions = bags.feature_dim == math.prod(WSISA_IMAGE_SHAPE)
    trainer = Trainer(WSISATileNetwork(), bags, has_convolutions=has_convolutions)
    return trainer.fit_runs(runs, checkpoint_directory, data_keys)


def select_clusters(c_indices: Mapping[int, float]) -> list[int]:
    """Returns the clusters with a validation C-index above 0.5 or, if there is none, the best."""
    max_c_index = max(c_indices.values(), default=0.5)
    return [index for index, value in c_indices.items() if value > 0.5 or value == max_c_index]


@jax.jit
def _embed_tiles(state: ModelState, tiles: jax.Array) -> Any:
    standardized_tiles = FeatureStandardizer.from_state(state)(tiles)
    with use_matmul_precision(jnp.float32):
        outputs = WSISATileNetwork().apply(
            state["variables"], standardized_tiles, method="score_tiles"
        )
    return outputs[0]


class WSISAModel(PreprocessedModel):
    """The preprocessor is a `cluster_map`, and the `networks` of the selected clusters."""

    default_hyperparameters = create_baseline_defaults(
        tile_features="pixels",
        optimizer="adamw",
        learning_rate=5e-4,
        weight_decay=0.0,
        batch_size=30,
        epochs=20,
        sub_bag_size=1024,
    )
    ignored_flags = (*LOSS_WEIGHT_FLAGS, "sub_bag_share")

    def compute_preprocessor_key(self, run: TrainingRun) -> str:
        names = ("optimizer", "learning_rate", "weight_decay", "batch_size", "epochs", "ties")
        hyperparameters = [getattr(run.hyperparameters, name) for name in names]
        return files.compute_cache_key(run.train, run.validation, run.seed, hyperparameters)

    def fit_preprocessors(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[dict[str, Any]]:
        bag_indices = get_bag_indices(runs)
        tiles_by_bag = {
            index: reduction.sample_instances(bag, _MAX_TRAINING_TILES_PER_BAG)
            for index, bag in zip(bag_indices, bags.select(bag_indices), strict=True)
        }
        cluster_maps = [_fit_cluster_map(bags.select(r.train.bag_indices), r.seed) for r in runs]
        clusters = [
            cluster
            for run, cluster_map in zip(runs, cluster_maps, strict=True)
            for cluster in _create_clusters(bags, run, cluster_map, tiles_by_bag)
        ]
        results = _fit_tile_networks(clusters, checkpoint_directory)
        preprocessors = []
        for run, cluster_map in zip(runs, cluster_maps, strict=True):
            states, c_indices = {}, {}
            for cluster, result in zip(clusters, results, strict=True):
                if cluster.parent_run is run and result.history is not None:
                    states[cluster.index] = result.state
                    c_indices[cluster.index] = result.history["validation_score"].max()
            indices = select_clusters(c_indices) if run.is_selecting else states
            networks = {str(index): states[index] for index in indices}
            preprocessors.append({"cluster_map": cluster_map, "networks": networks})
        return preprocessors

    def transform_bags(self, preprocessor: dict[str, Any], bags: BagDataset) -> BagDataset:
        cluster_map, networks = jax.device_put(
            (preprocessor["cluster_map"], preprocessor["networks"])
        )

        def embed_bag(bag: np.ndarray) -> np.ndarray:
            """Concatenates each cluster's mean embedding, weighted by its fraction of the tiles."""
            labels = reduction.apply_affine_map(cluster_map, bag).argmax(1)
            sums = np.zeros((_CLUSTER_COUNT, WSISA_FEATURE_DIM), np.float32)
            for index, state in networks.items():
                if len(tiles := bag[labels == int(index)]):
                    sums[int(index)] = reduction.map_instances(_embed_tiles, state, tiles).sum(0)
            return sums.reshape(1, -1) / len(bag)

        return BagDataset.from_arrays([embed_bag(bag) for bag in bags], bags.runtime)

    def create_network(self, transformed_bags: BagDataset) -> WSISAPatientNetwork:
        return WSISAPatientNetwork()
