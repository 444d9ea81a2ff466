"""The two-tier contrast of Curriculum II (eq. 15 to 20)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dcmil_jax.models.attention import (
    AttentionScore,
    compute_bag_softmax,
    compute_masked_softmax,
    sum_bags,
)

_HIDDEN_DIM = 64


class SetEmbedding(nn.Module):
    """K before its pooling: returns relu(Dense(weight * item)) and its attention score."""

    @nn.compact
    def __call__(
        self, items: Float[Array, "item feature"], weights: Float[Array, " item"]
    ) -> tuple[Float[Array, "item hidden"], Float[Array, " item"]]:
        projected = nn.Dense(_HIDDEN_DIM, use_bias=False, name="embed")(items)
        bias = self.param("bias", nn.initializers.zeros, _HIDDEN_DIM)
        hidden = nn.relu(weights[:, None] * projected + bias)
        return hidden, AttentionScore(name="score")(hidden)


class TwoTierContrast(nn.Module):
    """The log-bilinear logits of eq. 19.

    A bag's context has two tiers: the other bags with its risk label (its peers), and its own
    instances that the soft bag discarded. An empty tier contributes zero.
    """

    @nn.compact
    def __call__(
        self,
        bag_embedding: Float[Array, "bag feature"],
        labels: Int[Array, " bag"],
        instance_embeddings: Float[Array, "instance feature"],
        instance_scores: Float[Array, " instance"],
        discarded_mask: Bool[Array, "bag instance"],
    ) -> Float[Array, "bag bag"]:
        """Returns logits whose entry (n, m) scores bag n against the context of bag m.

        `labels` holds the risk labels, with -1 for padding and for unknown labels.
        """
        bag_count, feature_dim = bag_embedding.shape
        peer_mask = (labels[:, None] == labels) & (labels >= 0) & ~jnp.eye(bag_count, dtype=bool)
        hidden, scores = SetEmbedding(name="peers")(bag_embedding, jnp.ones(bag_count))
        peer_summary = compute_masked_softmax(scores, peer_mask) @ hidden

        instance_weights = compute_bag_softmax(instance_scores, discarded_mask)
        hidden, scores = SetEmbedding(name="discarded")(instance_embeddings, instance_weights)
        discarded_summary = sum_bags(
            hidden, compute_bag_softmax(scores, discarded_mask), discarded_mask
        )

        context = nn.Dense(feature_dim, use_bias=False, name="w_l")(peer_summary)
        context += nn.Dense(feature_dim, use_bias=False, name="v_l")(discarded_summary)
        return bag_embedding @ context.T
