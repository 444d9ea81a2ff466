"""MesoNet and WSISA, which score each instance by itself."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from dcmil_jax.models.attention import compute_bag_softmax, sum_bags

CODE_DIM = 512
WSISA_FEATURE_DIM = 32
_EXTREME_SCORE_COUNT = 10
WSISA_IMAGE_SHAPE = (50, 50, 3)


def select_top_scores(
    scores: Float[Array, " instance"], bag_mask: Bool[Array, "bag instance"]
) -> Float[Array, "bag 10"]:
    """Returns each bag's 10 highest scores, descending. A smaller bag repeats its lowest."""
    masked_scores = jnp.where(bag_mask, jax.lax.stop_gradient(scores), -jnp.inf)
    _, top_indices = jax.lax.top_k(masked_scores, min(_EXTREME_SCORE_COUNT, len(scores)))
    max_ranks = jnp.maximum(bag_mask.sum(1, keepdims=True) - 1, 0)
    ranks = jnp.arange(_EXTREME_SCORE_COUNT).clip(max=max_ranks)
    return scores[jnp.take_along_axis(top_indices, ranks, axis=1)]


class Autoencoder(nn.Module):
    """MesoNet's dimensionality reduction."""

    @nn.compact
    def __call__(
        self, features: Float[Array, "instance feature"]
    ) -> Float[Array, "instance feature"]:
        codes = nn.relu(nn.Dense(CODE_DIM, name="encoder")(features))
        return nn.Dense(features.shape[1], name="decoder")(codes)


class MesoNet(nn.Module):
    """MesoNet (Courtiol et al., 2019): an MLP on the extreme scores of the autoencoder's codes."""

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
    ) -> Float[Array, " bag"]:
        scores = nn.Dense(1)(features)[:, 0]
        hidden = jnp.hstack(
            [select_top_scores(scores, bag_mask), -select_top_scores(-scores, bag_mask)]
        )
        for hidden_dim in (200, 100):
            hidden = nn.sigmoid(nn.Dense(hidden_dim)(hidden))
        return nn.Dense(1)(hidden)[:, 0]


class WSISATileNetwork(nn.Module):
    """One cluster's network in WSISA (Zhu et al., 2017). A bag's risk is its tiles' mean risk."""

    @nn.compact
    def score_tiles(
        self, features: Float[Array, "tile feature"]
    ) -> tuple[Float[Array, "tile 32"], Float[Array, "tile 1"]]:
        """Returns each tile's embedding and risk: from a CNN for 50 px images, else an MLP."""
        if features.shape[1] == math.prod(WSISA_IMAGE_SHAPE):
            x = features.reshape(-1, *WSISA_IMAGE_SHAPE)
            x = nn.relu(nn.Conv(32, (7, 7), strides=3, padding="VALID")(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
            x = nn.relu(nn.Conv(32, (5, 5), strides=2, padding=2)(x))
            x = nn.relu(nn.Conv(32, (3, 3), strides=2, padding=1)(x)).max((1, 2))
        else:
            x = nn.relu(nn.Dense(WSISA_FEATURE_DIM)(features))
        embeddings = nn.relu(nn.Dense(WSISA_FEATURE_DIM)(x))
        return embeddings, nn.Dense(1)(embeddings)

    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
    ) -> Float[Array, " bag"]:
        """In training, every bag has one tile."""
        if train:
            _, tile_risks = self.score_tiles(features[bag_mask.argmax(1)])
            return tile_risks[:, 0]
        _, tile_risks = self.score_tiles(features)
        uniform_weights = compute_bag_softmax(jnp.zeros(len(features)), bag_mask)
        return sum_bags(tile_risks, uniform_weights, bag_mask)[:, 0]


class WSISAPatientNetwork(nn.Module):
    """WSISA's second stage: an MLP on bags of one instance."""

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "instance feature"],
        bag_mask: Bool[Array, "bag instance"],
        train: bool = False,
    ) -> Float[Array, " bag"]:
        output_layer, hidden_layer = nn.Dense(1), nn.Dense(WSISA_FEATURE_DIM)
        return output_layer(nn.relu(hidden_layer(features[bag_mask.argmax(1)])))[:, 0]
