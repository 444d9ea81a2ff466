"""Instance sampling, principal components and k-means, for the comparison methods."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.packing import round_up_to_bucket
from dcmil_jax.survival.standardizer import FeatureStandardizer

AffineMap = dict[str, np.ndarray]
"""`kernel` and `bias`, and optionally `minimum` and `maximum`, to which the input is clipped."""

_MAX_INSTANCES_PER_BAG = 200
_MAX_POOLED_INSTANCES = 50_000
_MAX_POOLED_VALUES = 2**27
_MAX_EIGH_FEATURE_DIM = 2048
_INSTANCE_BATCH_SIZE = 1024


@functools.cache
def _get_projection_vector(feature_dim: int) -> np.ndarray:
    # Saved models depend on these values, and NumPy guarantees the stream of `RandomState`.
    return np.random.RandomState(0).standard_normal(feature_dim)


def _project_instances(instances: np.ndarray) -> np.ndarray:
    return np.einsum("if,f->i", instances, _get_projection_vector(instances.shape[1]))


def sample_instances(bag: np.ndarray, max_count: int) -> np.ndarray:
    """Returns up to `max_count` instances, at evenly spaced ranks of a fixed random projection.

    The result is therefore invariant to permutations of `bag`.
    """
    count = min(max_count, len(bag))
    ranks = (2 * np.arange(count) + 1) * len(bag) // (2 * count)
    return bag[_project_instances(bag).argsort()[ranks]]


def sample_standardized_instances(bags: BagDataset) -> tuple[np.ndarray, FeatureStandardizer]:
    """Returns a standardized sample of the instances of all `bags`, and its standardizer."""
    total_count = min(_MAX_POOLED_INSTANCES, _MAX_POOLED_VALUES // bags.feature_dim)
    max_count = int(np.clip(total_count // len(bags), 1, _MAX_INSTANCES_PER_BAG))
    instances = np.concatenate([sample_instances(bag, max_count) for bag in bags], dtype=np.float32)
    standardizer = FeatureStandardizer.from_bags(bags)
    instances -= standardizer.mean
    instances.clip(-standardizer.max_deviation, standardizer.max_deviation, out=instances)
    instances /= standardizer.std
    return instances, standardizer


def compose_with_standardizer(
    affine_map: AffineMap, standardizer: FeatureStandardizer
) -> AffineMap:
    """Converts a map of standardized features into the equivalent map of raw features."""
    kernel = affine_map["kernel"] / standardizer.std[:, None]
    bias = affine_map["bias"] - standardizer.mean @ kernel
    return {
        "kernel": kernel.astype(np.float32),
        "bias": bias.astype(np.float32),
        "minimum": standardizer.mean - standardizer.max_deviation,
        "maximum": standardizer.mean + standardizer.max_deviation,
    }


def map_instances(
    function: Callable[[Any, Any], jax.Array], parameters: Any, instances: np.ndarray
) -> np.ndarray:
    """Applies a jitted `function(parameters, instances)` in batches of few distinct sizes."""
    outputs = []
    for start in range(0, len(instances), _INSTANCE_BATCH_SIZE):
        batch = instances[start : start + _INSTANCE_BATCH_SIZE]
        padded_length = round_up_to_bucket(len(batch), buckets_per_doubling=1)
        padded_batch = np.zeros((padded_length, instances.shape[1]), np.float32)
        padded_batch[: len(batch)] = batch
        outputs.append(np.asarray(function(parameters, padded_batch))[: len(batch)])
    return np.concatenate(outputs)


@jax.jit
def _apply_affine_batch(affine_map: AffineMap, instances: jax.Array) -> jax.Array:
    instances = jnp.clip(instances, affine_map.get("minimum"), affine_map.get("maximum"))
    return jnp.matmul(instances, affine_map["kernel"], precision="highest") + affine_map["bias"]


def apply_affine_map(affine_map: AffineMap, instances: np.ndarray) -> np.ndarray:
    return map_instances(_apply_affine_batch, affine_map, instances)


def compute_principal_axes(instances: np.ndarray, axis_count: int, seed: int) -> np.ndarray:
    """Returns (feature, min(axis_count, feature)), scaled to a mean component variance of 1.

    Axes beyond the number of instances are zero.
    """
    from sklearn.utils.extmath import randomized_svd

    axis_count = min(axis_count, instances.shape[1])
    centered = instances - instances.mean(0)
    if instances.shape[1] <= min(len(instances), _MAX_EIGH_FEATURE_DIM):
        axes = np.linalg.eigh(centered.T @ centered).eigenvectors[:, ::-1][:, :axis_count]
    else:
        axes = randomized_svd(centered, axis_count, random_state=seed)[2].T
    axes = np.pad(axes, ((0, 0), (0, axis_count - axes.shape[1])))
    return axes / ((centered @ axes).std() or 1)


def fit_cluster_map(instances: np.ndarray, cluster_count: int, seed: int) -> AffineMap:
    """Fits k-means, and returns the map whose argmax is an instance's nearest centroid.

    With at most `cluster_count` distinct instances, each of them is a centroid.
    """
    from sklearn.cluster import KMeans

    _, distinct_indices = np.unique(_project_instances(instances), return_index=True)
    centroids = instances[distinct_indices].astype(float)
    if len(centroids) > cluster_count:
        kmeans = KMeans(cluster_count, random_state=seed).fit(instances.astype(float))
        centroids = kmeans.cluster_centers_
    return {"kernel": centroids.T, "bias": -(centroids**2).sum(1) / 2}
