"""DeepGraphSurv (Li et al., 2018): a graph on the principal components of a sample of each bag."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.packing import round_up_to_bucket
from dcmil_jax.models.baselines.graph_networks import DeepGraphSurv
from dcmil_jax.survival import reduction
from dcmil_jax.survival.interface import TrainingRun
from dcmil_jax.survival.network_model import create_baseline_defaults
from dcmil_jax.survival.preprocessing import PreprocessedModel

_MAX_NODE_COUNT = 500
_COMPONENT_COUNT = 128
_EDGE_FRACTION = 0.3


def compute_edge_threshold(nodes: np.ndarray) -> float:
    """Returns the squared distance that separates the closest 30% of node pairs from the others.

    It is the midpoint between two consecutive distances, so that rounding does not change an edge.
    """
    distances = pdist(nodes, "sqeuclidean")
    if not (edge_count := round(_EDGE_FRACTION * len(distances))):
        return -1.0
    longest_edge = np.partition(distances, edge_count - 1)[edge_count - 1]
    next_distance = distances[distances > longest_edge].min(initial=2 * longest_edge + 1)
    return (longest_edge + next_distance) / 2


class DeepGraphSurvModel(PreprocessedModel):
    """The preprocessor is the affine map onto the principal components."""

    default_hyperparameters = create_baseline_defaults(
        optimizer="adamw",
        learning_rate=2e-4,
        weight_decay=0.0,
        batch_size=64,
        epochs=30,
        sub_bag_size=1024,
    )
    standardize = False

    def fit_preprocessors(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[reduction.AffineMap]:
        preprocessors = []
        for run in runs:
            train_bags = bags.select(run.train.bag_indices)
            instances, standardizer = reduction.sample_standardized_instances(train_bags)
            axes = reduction.compute_principal_axes(instances, _COMPONENT_COUNT, run.seed)
            projection = {"kernel": axes, "bias": np.zeros(axes.shape[1])}
            preprocessors.append(reduction.compose_with_standardizer(projection, standardizer))
        return preprocessors

    def transform_bags(self, preprocessor: reduction.AffineMap, bags: BagDataset) -> BagDataset:
        samples = (reduction.sample_instances(bag, _MAX_NODE_COUNT) for bag in bags)
        graphs = [reduction.apply_affine_map(preprocessor, sample) for sample in samples]
        with np.errstate(over="ignore"):  # The maps of model format 1 do not clip their input.
            thresholds = [
                np.full(len(nodes), compute_edge_threshold(nodes), np.float32) for nodes in graphs
            ]
        dataset = BagDataset.from_arrays(graphs, bags.runtime)
        return dataset.add_auxiliary_inputs(edge_thresholds=thresholds)

    def create_network(self, transformed_bags: BagDataset) -> DeepGraphSurv:
        return DeepGraphSurv(block_size=round_up_to_bucket(transformed_bags.lengths.max()))
