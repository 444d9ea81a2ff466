"""Curriculum II's network: soft bag, constrained self-attention and risk.

A batch concatenates the instances of its bags, and `bag_mask` marks the instances of each bag.
The per-instance layers therefore cost the sum of the bag sizes; no bag is padded to the longest.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from dcmil_jax import losses
from dcmil_jax.models.attention import (
    MaskedBatchNorm,
    compute_bag_softmax,
    compute_masked_softmax,
    sum_bags,
)
from dcmil_jax.models.contrast import TwoTierContrast

EMBEDDING_DIM = 128
_ATTENTION_DIM = 32
# The mean path is initialized to zero. This gain lets it learn as fast as the other layers.
_MEAN_PATH_GAIN = 5.0


class Outcomes(NamedTuple):
    """The survival outcome of each bag's patient."""

    time: Real[Array | np.ndarray, " bag"]
    """The time of the event or of censoring, in any unit."""
    event: Bool[Array | np.ndarray, " bag"]
    """True for an observed event, false for censoring."""
    label: Int[Array | np.ndarray, " bag"]
    """The risk label, for the contrast term: 1 is high risk, 0 low risk and -1 unknown."""
    stratum: Int[Array | np.ndarray, " bag"] | None = None
    """Only patients with the same value are compared. None is one stratum."""

    def compute_cox_loss(
        self, risk: Float[Array, " bag"], where: Bool[Array, " bag"], ties: str
    ) -> Float[Array, ""]:
        """Returns `losses.cox_loss` of these outcomes."""
        time, event, _, strata = self
        return losses.cox_loss(risk, time, event, where=where, ties=ties, strata=strata)


class BagOutputs(NamedTuple):
    """The risks of a batch, and the intermediate values that explain them."""

    risk: Float[Array, " bag"]
    """The log relative hazard. Higher risk means an earlier event."""
    bag_embedding: Float[Array, "bag embedding"]
    """B in the paper."""
    selected_instances: Int[Array, "bag selected"]
    """The soft bag, as indices into `features` by descending score; -1 pads a smaller bag."""
    instance_embeddings: Float[Array, "instance embedding"]
    """E in the paper."""
    instance_scores: Float[Array, " instance"]
    """The scores that rank the instances, before any softmax."""


def select_top_instances(
    scores: Float[Array, " instance"], bag_mask: Bool[Array, "bag instance"], count: int
) -> Int[Array, "bag selected"]:
    """Returns the indices of each bag's `count` highest scores (eq. 13), padded with -1.

    Of instances with equal scores, the lower index comes first.
    """
    masked_scores = jnp.where(bag_mask, jax.lax.stop_gradient(scores), -jnp.inf)
    _, indices = jax.lax.top_k(masked_scores, min(count, len(scores)))
    indices = jnp.where(jnp.take_along_axis(bag_mask, indices, axis=1), indices, -1)
    return jnp.pad(indices, ((0, 0), (0, count - indices.shape[1])), constant_values=-1)


class ConstrainedSelfAttention(nn.Module):
    """softmax(Q K^T) V, unscaled. The L1 loss of eq. 14 applies to its three matrices."""

    @nn.compact
    def __call__(
        self, instances: Float[Array, "bag selected feature"], where: Bool[Array, "bag selected"]
    ) -> Float[Array, "bag selected attention"]:
        query, key, value = (
            nn.Dense(_ATTENTION_DIM, use_bias=False, name=name)(instances)
            for name in ("query", "key", "value")
        )
        pair_mask = where[:, :, None] & where[:, None]
        return compute_masked_softmax(query @ key.swapaxes(1, 2), pair_mask) @ value


class DCMIL(nn.Module):
    """The survival network. The defaults are the network that `dcmil run` trains.

    `dcmil run` standardizes each feature on the training patients first; do the same with yours.
    `init` creates every parameter. Only `compute_loss_terms` reads those of the contrast head, so
    variables without them can predict.

    Attributes:
        soft_bag_size: The number of instances selected from each bag (N_B).
        soft_bag: If false, each bag is the mean of its instances (the paper's ablation SB).
        self_attention: Whether the soft bag passes through self-attention (ablation CSA).
        contrast: Whether the loss has the two-tier contrast term (ablation TCL).
        mean_path: Whether to add a linear function of the mean instance embedding to the risk.
            It is not in the paper.
        double_softmax: Whether to apply a softmax over the whole bag before the softmax over the
            soft bag. The authors' checkpoints need `double_softmax=True, mean_path=False`.
    """

    soft_bag_size: int = 3
    soft_bag: bool = True
    self_attention: bool = True
    contrast: bool = True
    mean_path: bool = True
    double_softmax: bool = False
    supports_strata = True

    def setup(self) -> None:
        self.embed = nn.Dense(EMBEDDING_DIM)
        self.embed_norm = MaskedBatchNorm()
        self.score_hidden = nn.Dense(32)
        self.score_norm = MaskedBatchNorm()
        self.score_out = nn.Dense(1)
        self.attention = ConstrainedSelfAttention()
        self.bag = nn.Dense(EMBEDDING_DIM)
        self.risk = nn.Dense(1)
        self.mean_risk = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
        self.contrast_head = TwoTierContrast()

    def __call__(
        self,
        features: Float[Array | np.ndarray, "instance feature"],
        bag_mask: Bool[Array | np.ndarray, "bag instance"] | None = None,
        train: bool = False,
    ) -> BagOutputs:
        """Computes each bag's risk.

        Args:
            features: The concatenated instances of all bags.
            bag_mask: True where an instance belongs to a bag; bags must be disjoint. An instance
                of no bag is padding, and affects no risk, statistic or gradient, even if it is
                NaN. None means that all instances form one bag.
            train: Whether batch norm uses the batch's statistics and updates `batch_stats`.
        """
        bag_mask = _resolve_bag_mask(features, bag_mask)
        instance_mask = bag_mask.any(0)
        projected = self.embed(jnp.where(instance_mask[:, None], features, 0))
        embeddings = nn.relu(self.embed_norm(projected, instance_mask, train))
        uniform_weights = compute_bag_softmax(jnp.zeros(len(features)), bag_mask)
        mean_embedding = sum_bags(embeddings, uniform_weights, bag_mask)

        if self.soft_bag:
            hidden = self.score_norm(self.score_hidden(embeddings), instance_mask, train)
            scores = self.score_out(jnp.tanh(hidden))[:, 0]
            selected_instances = select_top_instances(scores, bag_mask, self.soft_bag_size)
            summary = self._summarize_soft_bag(embeddings, scores, bag_mask, selected_instances)
        else:
            scores = jnp.zeros(len(features))
            selected_instances = jnp.zeros((len(bag_mask), 0), int)
            summary = mean_embedding

        bag_embedding = nn.relu(self.bag(summary))
        risk = self.risk(bag_embedding)
        if self.mean_path:
            risk += _MEAN_PATH_GAIN * self.mean_risk(mean_embedding)
        outputs = BagOutputs(risk[:, 0], bag_embedding, selected_instances, embeddings, scores)
        if self.contrast and self.is_initializing():  # Creates the contrast head's parameters.
            self._compute_contrast_logits(outputs, bag_mask, jnp.zeros(len(bag_mask), int))
        return outputs

    def compute_loss_terms(
        self,
        features: Float[Array | np.ndarray, "instance feature"],
        bag_mask: Bool[Array | np.ndarray, "bag instance"] | None,
        outcomes: Outcomes,
        ties: str = "efron",
    ) -> dict[str, Float[Array, ""]]:
        """Returns the unweighted terms of eq. 21: "cox" and, if enabled, "contrast" and "sparsity".

        It runs in training mode, so apply it with `mutable="batch_stats"`. A bag without
        instances is padding. `ties` is passed to `losses.cox_loss`.
        """
        bag_mask = _resolve_bag_mask(features, bag_mask)
        outputs = self(features, bag_mask, train=True)
        patient_mask = bag_mask.any(1)
        terms = {"cox": outcomes.compute_cox_loss(outputs.risk, patient_mask, ties)}
        if self.contrast:
            labels = jnp.where(patient_mask, outcomes.label, -1)
            logits = self._compute_contrast_logits(outputs, bag_mask, labels)
            terms["contrast"] = losses.info_nce_loss(logits, where=labels >= 0)
        if self.soft_bag and self.self_attention:
            terms["sparsity"] = losses.sparsity_loss(self.attention.variables["params"])
        return terms

    def _summarize_soft_bag(
        self,
        embeddings: Float[Array, "instance embedding"],
        scores: Float[Array, " instance"],
        bag_mask: Bool[Array, "bag instance"],
        selected_instances: Int[Array, "bag selected"],
    ) -> Float[Array, "bag summary"]:
        """Returns the flattened soft bag (eq. 12), after self-attention if that is enabled."""
        if self.double_softmax:
            scores = compute_bag_softmax(scores, bag_mask)
        selection_mask = selected_instances >= 0
        weights = compute_masked_softmax(scores[selected_instances], selection_mask)
        soft_bag = embeddings[selected_instances] * weights[..., None]
        if self.self_attention:
            soft_bag = self.attention(soft_bag, selection_mask)
        return soft_bag.reshape(len(soft_bag), -1)

    def _compute_contrast_logits(
        self, outputs: BagOutputs, bag_mask: Bool[Array, "bag instance"], labels: Int[Array, " bag"]
    ) -> Float[Array, "bag bag"]:
        instance_indices = jnp.arange(bag_mask.shape[1])
        selected_mask = (outputs.selected_instances[:, :, None] == instance_indices).any(1)
        # Without a soft bag, no instance is discarded.
        discarded_mask = bag_mask & ~selected_mask & self.soft_bag
        return self.contrast_head(
            outputs.bag_embedding,
            labels,
            outputs.instance_embeddings,
            outputs.instance_scores,
            discarded_mask,
        )


def _resolve_bag_mask(features: Array | np.ndarray, bag_mask: Array | np.ndarray | None) -> Array:
    """Validates the shapes of a batch, and returns `bag_mask` or the mask of a single bag."""
    if features.ndim != 2 or len(features) == 0:
        raise ValueError(
            f"`features` has shape {features.shape}; expected (instance, feature) with at least "
            "one instance. Concatenate the bags and pass `bag_mask`."
        )
    if bag_mask is None:
        return jnp.ones((1, len(features)), bool)
    if bag_mask.dtype != bool or bag_mask.shape[1:] != (len(features),):
        raise ValueError(
            f"`bag_mask` has dtype {bag_mask.dtype} and shape {bag_mask.shape}; expected bool and "
            f"(bag, {len(features)})."
        )
    return jnp.asarray(bag_mask)
