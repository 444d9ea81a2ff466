"""DeepAttnMISL (Yao et al., 2020). Each bag is clustered by itself, without outcomes."""

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.models.baselines.attention_networks import CLUSTER_COUNT, DeepAttnMISL
from dcmil_jax.survival import reduction
from dcmil_jax.survival.network_model import NetworkModel, create_baseline_defaults

_MAX_CLUSTERED_INSTANCES = 2000


def assign_clusters(bag: np.ndarray) -> np.ndarray:
    """Returns each instance's cluster index. The fixed seed makes prediction reproducible."""
    sample = reduction.sample_instances(bag, _MAX_CLUSTERED_INSTANCES)
    cluster_map = reduction.fit_cluster_map(sample, CLUSTER_COUNT, seed=0)
    scores = np.einsum("if,fc->ic", bag, cluster_map["kernel"]) + cluster_map["bias"]
    return scores.argmax(1).astype(np.int32)


def _add_cluster_indices(bags: BagDataset) -> BagDataset:
    return bags.add_auxiliary_inputs(cluster_indices=[assign_clusters(bag) for bag in bags])


class DeepAttnMISLModel(NetworkModel):
    default_hyperparameters = create_baseline_defaults(
        optimizer="adamw",
        learning_rate=1e-4,
        weight_decay=5e-4,
        batch_size=16,
        epochs=50,
        sub_bag_size=1024,
    )

    def __init__(self) -> None:
        super().__init__(DeepAttnMISL())

    def prepare_bags(self, bags: BagDataset) -> BagDataset:
        return bags.memoize_on_root(_add_cluster_indices).select(bags.root_indices)
