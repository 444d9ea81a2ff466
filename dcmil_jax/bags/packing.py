"""Batches of ragged bags, as arrays of few distinct shapes.

A batch concatenates the instances of its bags and pads them to a length that many batches share.
In an array of bag indices, -1 is padding.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


class PackedBags(NamedTuple):
    """Buffers of concatenated instances, and the ranges of some bags within them."""

    feature_buffer: Any
    """(instance, feature)"""
    auxiliary_buffers: dict[str, Any]
    """Each (instance, ...)."""
    offsets: Any
    """(..., bag)"""
    lengths: Any
    """(..., bag): 0 for padding."""


class Batch(NamedTuple):
    """A network's input. Instances that belong to no bag are padding, with arbitrary values."""

    features: Float[Array, "instance feature"]
    bag_mask: Bool[Array, "bag instance"]
    auxiliary_inputs: dict[str, Any]


class SubBagSize(NamedTuple):
    """A training step samples `fraction` of a bag, and at least `min_count` instances."""

    min_count: int
    """0 disables sampling."""
    fraction: float

    def compute_lengths(self, bag_lengths: Any) -> Any:
        """Takes NumPy or JAX arrays. Computing in float32 makes both round identically."""
        if not self.min_count:
            return bag_lengths
        counts = (bag_lengths.astype(np.float32) * np.float32(self.fraction)).astype(np.int32)
        return counts.clip(min=self.min_count).clip(max=bag_lengths)


FULL_BAGS = SubBagSize(0, 1.0)


def round_up_to_bucket(instance_count: int, buckets_per_doubling: int = 4) -> int:
    """Returns the smallest bucket size that is at least `instance_count`.

    Bucket sizes are at least 64 apart, with up to `buckets_per_doubling` between consecutive
    powers of two. Padding to a bucket size limits `jax.jit` recompilation.
    """
    bucket_step = max(64, 2 ** (int(instance_count).bit_length() - 1) // buckets_per_doubling)
    return max(1, -(-int(instance_count) // bucket_step)) * bucket_step


def split_into_batches(
    indices: np.ndarray, batch_size: int, step_count: int | None = None
) -> np.ndarray:
    """Returns (step, batch_size): `indices` distributed evenly over the fewest batches possible.

    The remaining entries, and any further batches up to `step_count`, are -1.
    """
    batch_count = -(-len(indices) // batch_size)
    batches = np.full((step_count or batch_count, batch_size), -1, np.int32)
    columns, steps = np.divmod(np.arange(len(indices)), batch_count)
    batches[steps, columns] = indices
    return batches


def gather_batch(
    packed: PackedBags,
    padded_length: int,
    sub_bag_size: SubBagSize = FULL_BAGS,
    key: jax.Array | None = None,
) -> Batch:
    """Gathers the bags of one step into `padded_length` instances.

    A sub-bag of n instances is a stratified sample: the bag is divided into n contiguous strata,
    and `key` draws one instance from each. Without `key`, it is the first of each.
    """
    sampled_lengths = sub_bag_size.compute_lengths(packed.lengths)
    ends = jnp.cumsum(sampled_lengths)
    starts, positions = ends - sampled_lengths, jnp.arange(padded_length)
    bag_mask = (positions >= starts[:, None]) & (positions < ends[:, None])

    def broadcast_to_instances(bag_values: jax.Array) -> jax.Array:
        return jnp.where(bag_mask, bag_values[:, None], 0).sum(0)

    indices = jnp.where(bag_mask.any(0), positions - broadcast_to_instances(starts), 0)
    if sub_bag_size.min_count:
        stratum_count = jnp.maximum(broadcast_to_instances(sampled_lengths), 1)
        quotient, remainder = jnp.divmod(broadcast_to_instances(packed.lengths), stratum_count)
        stratum_size = quotient + (indices < remainder)
        indices = indices * quotient + jnp.minimum(indices, remainder)
        if key is not None:
            indices += jax.random.randint(key, (padded_length,), 0, jnp.maximum(stratum_size, 1))
    indices += broadcast_to_instances(packed.offsets)
    features, auxiliary_inputs = jax.tree.map(
        lambda buffer: buffer.at[indices].get(mode="promise_in_bounds"),
        (packed.feature_buffer, packed.auxiliary_buffers),
    )
    return Batch(features.astype(jnp.float32), bag_mask, auxiliary_inputs)
