"""Attention pooling and batch norm over masked instances."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def compute_masked_softmax(
    scores: Float[Array, "*#set item"], where: Bool[Array, "*#set item"]
) -> Float[Array, "*set item"]:
    """Returns the softmax over the last axis, with weight 0 where `where` is false.

    A set with no unmasked item gets all zeros and a zero gradient, never NaN.
    """
    finite_scores = jnp.where(where, scores, jnp.finfo(scores.dtype).min)
    return jnp.where(where, jax.nn.softmax(finite_scores), 0)


def compute_bag_softmax(
    scores: Float[Array, " instance"], bag_mask: Bool[Array, "bag instance"]
) -> Float[Array, " instance"]:
    """Returns each instance's softmax weight within its bag, or 0 for padding.

    Bags must be disjoint.
    """
    return compute_masked_softmax(scores, bag_mask).sum(0)


def sum_bags(
    instances: Float[Array, "instance feature"],
    weights: Float[Array, " instance"],
    bag_mask: Bool[Array, "bag instance"],
) -> Float[Array, "bag feature"]:
    """Returns the weighted sum of each bag's instances."""
    return (bag_mask * weights) @ instances


class AttentionScore(nn.Module):
    """Dense, tanh, Dense(1): each item's attention score, before the softmax."""

    hidden_dim: int = 32

    @nn.compact
    def __call__(self, items: Float[Array, "item feature"]) -> Float[Array, " item"]:
        hidden = jnp.tanh(nn.Dense(self.hidden_dim, name="hidden")(items))
        return nn.Dense(1, name="out")(hidden)[:, 0]


class MaskedBatchNorm(nn.Module):
    """`flax.linen.BatchNorm` with PyTorch's momentum, whose statistics exclude padding."""

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "instance feature"],
        instance_mask: Bool[Array, " instance"],
        train: bool,
    ) -> Float[Array, "instance feature"]:
        batch_norm = nn.BatchNorm(momentum=0.9, epsilon=1e-5, use_fast_variance=False)
        # Checkpoints store the variables directly under this module's name.
        nn.share_scope(self, batch_norm)
        # The mean of no instances is NaN, so a batch of only padding is left unmasked.
        statistics_mask = instance_mask | ~instance_mask.any()
        return batch_norm(x, use_running_average=not train, mask=statistics_mask[:, None])
