"""Patch-GCN and DeepGraphSurv, which convolve over a graph of a bag's instances."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dcmil_jax import losses
from dcmil_jax.models import Outcomes
from dcmil_jax.models.attention import compute_bag_softmax, sum_bags
from dcmil_jax.models.baselines.attention_networks import pool_with_gated_attention

TIME_BIN_COUNT = 4
_CHEBYSHEV_DIMS = (256, 256, 128)
_METRIC_DIM = 32


class HazardOutputs(NamedTuple):
    risk: Float[Array, " bag"]
    """The negative of the expected number of time bins survived."""
    logits: Float[Array, "bag bin"]
    """The log odds of an event in each bin, given no earlier event."""


class GENConv(nn.Module):
    """A per-channel softmax aggregation of each node's neighbors, then a two-layer MLP."""

    @nn.compact
    def __call__(
        self, nodes: Float[Array, "node feature"], neighbor_offsets: Int[Array, "node neighbor"]
    ) -> Float[Array, "node feature"]:
        temperature = self.param("temperature", nn.initializers.ones, ())
        offsets = neighbor_offsets.T
        edge_mask = (offsets != 0)[..., None]
        messages = jnp.where(edge_mask, nn.relu(nodes)[jnp.arange(len(nodes)) + offsets], 0)
        weights = nn.softmax(jnp.where(edge_mask, temperature * messages, -1e9), axis=0)
        hidden = nn.Dense(2 * nodes.shape[1])(nodes + (weights * messages).sum(0))
        return nn.Dense(nodes.shape[1])(nn.relu(nn.LayerNorm()(hidden)))


class PatchGCN(nn.Module):
    """Patch-GCN (Chen et al., 2021): graph convolutions over adjacent tiles.

    `neighbor_offsets` holds each neighbor's index minus the instance's index, or 0 for no neighbor.
    """

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
        *,
        neighbor_offsets: Int[Array, "instance neighbor"],
    ) -> HazardOutputs:
        dropout = nn.Dropout(0.25, deterministic=not train)
        residual_dropout = nn.Dropout(0.1, deterministic=not train)
        layers = [dropout(nn.relu(nn.Dense(128)(features)))]
        layers.append(GENConv()(layers[0], neighbor_offsets))
        for _ in range(2):
            residual = nn.relu(nn.LayerNorm()(GENConv()(layers[-1], neighbor_offsets)))
            layers.append(residual_dropout(layers[-1] + residual))
        instances = dropout(nn.relu(nn.Dense(512)(jnp.hstack(layers))))
        bag_embeddings = pool_with_gated_attention(instances, bag_mask, 512, dropout)
        output_layer, hidden_layer = nn.Dense(TIME_BIN_COUNT), nn.Dense(512)
        logits = output_layer(dropout(nn.relu(hidden_layer(bag_embeddings))))
        survival = jnp.exp(nn.log_sigmoid(-logits).cumsum(1))
        return HazardOutputs(-survival.sum(1), logits)

    def compute_loss_terms(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        outcomes: Outcomes,
        ties: str = "efron",
        *,
        neighbor_offsets: Int[Array, "instance neighbor"],
        time_bins: Int[Array, " bag"],
    ) -> dict[str, Float[Array, ""]]:
        """Returns the discrete-time negative log-likelihood, which has no use for `ties`."""
        logits = self(features, bag_mask, train=True, neighbor_offsets=neighbor_offsets).logits
        loss = losses.discrete_time_loss(logits, time_bins, outcomes.event, where=bag_mask.any(1))
        return {"likelihood": loss}


def _compute_squared_distances(nodes: Float[Array, "node feature"]) -> Float[Array, "node node"]:
    norms = (nodes * nodes).sum(1)
    return norms + norms[:, None] - 2 * jnp.matmul(nodes, nodes.T, precision="highest")


def _normalize_adjacency(adjacency: Float[Array, "node node"]) -> Float[Array, "node node"]:
    """Returns D^-1/2 A D^-1/2, with self-loops."""
    adjacency = jnp.where(jnp.eye(len(adjacency), dtype=bool), 1, adjacency)
    scale = jax.lax.rsqrt(adjacency @ jnp.ones(len(adjacency)))
    return adjacency * scale * scale[:, None]


class Chebyshev(nn.Module):
    """x W0 + L x W1 + (2 L L x - x) W2. L is applied on the side of W with fewer features."""

    output_dim: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "node feature"], laplacian: Float[Array, "node node"]
    ) -> Float[Array, "node output"]:
        if x.shape[1] <= self.output_dim:
            first_order = laplacian @ x
            second_order = 2 * (laplacian @ first_order) - x
            return nn.Dense(self.output_dim)(jnp.hstack([x, first_order, second_order]))
        x0, x1, x2 = (nn.Dense(self.output_dim, use_bias=order == 0)(x) for order in range(3))
        return x0 - x2 + laplacian @ (x1 + 2 * (laplacian @ x2))


class GraphPool(nn.Module):
    """Convolves and pools the bags of one block. Bags outside the block get zeros."""

    @nn.compact
    def __call__(
        self,
        nodes: Float[Array, "node feature"],
        bag_mask: Bool[Array, "bag node"],
        edge_thresholds: Float[Array, " node"],
    ) -> Float[Array, "bag 128"]:
        indicators = bag_mask.astype(nodes.dtype)
        same_bag = indicators.T @ indicators
        is_edge = _compute_squared_distances(nodes) < edge_thresholds
        fixed_graph = _normalize_adjacency(same_bag * is_edge)
        distances = _compute_squared_distances(nn.Dense(_METRIC_DIM, use_bias=False)(nodes))
        learned_graph = _normalize_adjacency(same_bag * jnp.exp(-nn.relu(distances) / _METRIC_DIM))
        learned_weight = nn.sigmoid(self.param("residual_share", nn.initializers.zeros, ()))
        # The normalized Laplacian minus the identity, whose eigenvalues are in [-1, 1].
        laplacian = -((1 - learned_weight) * fixed_graph + learned_weight * learned_graph)
        scores = Chebyshev(1)(nn.relu(Chebyshev(32)(nodes, laplacian)), laplacian)[:, 0]
        for output_dim in _CHEBYSHEV_DIMS:
            nodes = nn.relu(Chebyshev(output_dim)(nodes, laplacian))
        return sum_bags(nodes, compute_bag_softmax(scores, bag_mask), bag_mask)


def assign_blocks(lengths: Int[Array, " bag"], block_size: int) -> Int[Array, " bag"]:
    """Returns each bag's block index, by next-fit bin packing."""

    def assign_bag(carry: Any, length: jax.Array) -> tuple[Any, jax.Array]:
        block_index, used_size = carry
        overflows = used_size + length > block_size
        block_index += overflows
        return (block_index, jnp.where(overflows, 0, used_size) + length), block_index

    return jax.lax.scan(assign_bag, (0, 0), lengths)[1]


class DeepGraphSurv(nn.Module):
    """DeepGraphSurv (Li et al., 2018): spectral convolutions on a graph of similar instances.

    Two instances of a bag share an edge if their squared distance is below `edge_thresholds`.
    Adjacency matrices are dense, and small bags share one block of `block_size` instances, so the
    cost of a batch is proportional to its instance count times `block_size`.
    """

    block_size: int = dataclasses.field(repr=False)
    """At least the longest bag's length. It changes neither the weights nor the risks, so it is
    omitted from the `repr`, which checkpoint keys hash."""

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
        *,
        edge_thresholds: Float[Array, " instance"],
    ) -> Float[Array, " bag"]:
        pool, block_size = GraphPool(parent=None), min(self.block_size, len(features))
        pool_variables = self.param(
            "graph", lambda key: pool.init(key, features[:1], bag_mask[:, :1], edge_thresholds[:1])
        )
        starts, lengths = bag_mask.argmax(1), bag_mask.sum(1)
        block_indices = assign_blocks(lengths, block_size)
        zeros = jnp.zeros((len(bag_mask), _CHEBYSHEV_DIMS[-1]))

        def add_block(embeddings: jax.Array, block_index: jax.Array) -> tuple[jax.Array, None]:
            in_block = (block_indices == block_index) & (lengths > 0)
            indices = starts[in_block.argmax()] + jnp.arange(block_size)
            in_bag = (indices >= starts[:, None]) & (indices < (starts + lengths)[:, None])
            nodes = jnp.take(features, indices, axis=0, mode="clip")
            thresholds = jnp.take(edge_thresholds, indices, mode="clip")
            block_embeddings = jax.lax.cond(
                in_block.any(),
                lambda: pool.apply(pool_variables, nodes, in_block[:, None] & in_bag, thresholds),
                lambda: zeros,
            )
            return embeddings + block_embeddings, None

        # Any two consecutive blocks contain more than `block_size` instances in total.
        max_block_count = min(len(bag_mask), 2 * -(-len(features) // block_size) - 1)
        bag_embeddings, _ = jax.lax.scan(add_block, zeros, jnp.arange(max_block_count))
        dropout = nn.Dropout(0.2, deterministic=not train)
        hidden = nn.relu(nn.Dense(64)(dropout(bag_embeddings)))
        return nn.Dense(1)(dropout(hidden))[:, 0]
