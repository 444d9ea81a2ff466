"""ABMIL and DeepAttnMISL, which pool a bag with attention."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dcmil_jax.models.attention import (
    AttentionScore,
    compute_bag_softmax,
    compute_masked_softmax,
    sum_bags,
)

CLUSTER_COUNT = 10


def pool_with_gated_attention(
    instances: Float[Array, "instance feature"],
    bag_mask: Bool[Array, "bag instance"],
    hidden_dim: int,
    dropout: nn.Dropout,
) -> Float[Array, "bag feature"]:
    """Each bag's mean under gated attention (Ilse et al., 2018). Call it in a compact method."""
    values = jnp.tanh(nn.Dense(hidden_dim)(instances))
    gates = nn.sigmoid(nn.Dense(hidden_dim)(instances))
    scores = nn.Dense(1)(dropout(values * gates))[:, 0]
    return sum_bags(instances, compute_bag_softmax(scores, bag_mask), bag_mask)


class ABMIL(nn.Module):
    """ABMIL (Ilse et al., 2018), with the layer sizes of Patch-GCN's comparison."""

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
    ) -> Float[Array, " bag"]:
        dropout = nn.Dropout(0.25, deterministic=not train)
        instances = dropout(nn.relu(nn.Dense(512)(features)))
        bag_embeddings = pool_with_gated_attention(instances, bag_mask, 256, dropout)
        hidden = dropout(nn.relu(nn.Dense(256)(bag_embeddings)))
        return nn.Dense(1)(hidden)[:, 0]


class DeepAttnMISL(nn.Module):
    """DeepAttnMISL (Yao et al., 2020): attention over the means of a bag's clusters."""

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
        *,
        cluster_indices: Int[Array, " instance"],
    ) -> Float[Array, " bag"]:
        instances = nn.relu(nn.Dense(64)(features))
        # One segment for each cluster of each bag. `segment_sum` drops the out-of-range padding.
        segment_count = len(bag_mask) * CLUSTER_COUNT
        segments = bag_mask.argmax(0) * CLUSTER_COUNT + cluster_indices
        segments = jnp.where(bag_mask.any(0), segments, segment_count)
        counts = jax.ops.segment_sum(jnp.ones(len(instances)), segments, segment_count)
        sums = jax.ops.segment_sum(instances, segments, segment_count)
        means = sums / jnp.maximum(counts, 1)[:, None]
        scores = AttentionScore()(means).reshape(-1, CLUSTER_COUNT)
        weights = compute_masked_softmax(scores, counts.reshape(scores.shape) > 0)
        bag_embeddings = jnp.einsum("bc,bcf->bf", weights, means.reshape(*scores.shape, -1))
        hidden = nn.Dropout(0.5, deterministic=not train)(nn.relu(nn.Dense(32)(bag_embeddings)))
        return nn.Dense(1)(hidden)[:, 0]
