"""Curriculum I's network: one branch per magnification, each guided by the previous one.

A branch processes tiles independently and extends their `BranchOutputs`. Previous branches are
frozen, so their outputs can be cached. Only `pool_instances` combines tiles.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, UInt8

from dcmil_jax.models.attention import AttentionScore, compute_masked_softmax
from dcmil_jax.models.resnet import Stage, Stem

MODULE_1_LAYERS = ("stem", "stage1", "stage2", "stage3")
HEAD_LAYERS = ("score", "classifier")
CAM_STRIDE = 16
"""The side of one CAM cell, in tile pixels."""
_MIN_POOLING_WEIGHT = 0.5
"""Added to the saliency, so that a coarser branch that learned nothing cannot hide a region."""


class BranchOutputs(NamedTuple):
    """The per-tile outputs of one branch and of all branches before it."""

    pooled_features: Float[Array, "tile branch channel"]
    """The spatial mean of each branch's last feature map."""
    attention_scores: Float[Array, "tile branch"]
    """The scores of each branch's G, before the softmax."""
    cam: Float[Array, "tile side side"]
    """The last branch's class activation map for high risk (eq. 6), not upsampled."""


def upsample_bilinear(cam: Float[Array, "tile side side"], size: int) -> Float[Array, "tile _ _"]:
    """Resizes `cam` to `size` x `size` with aligned corners, which `jax.image.resize` lacks."""
    side = cam.shape[1]
    distances = np.abs(np.linspace(0, side - 1, size)[:, None] - np.arange(side))
    weights = np.maximum(1 - distances, 0).astype(np.float32)
    return jnp.einsum("yi,tij,xj->tyx", weights, cam, weights, precision="highest")


def _compute_saliency(cam: Float[Array, "tile side side"], size: int) -> Float[Array, "tile _ _ 1"]:
    return jax.nn.sigmoid(upsample_bilinear(cam, size))[..., None]


def pool_instances(
    pooled_features: Float[Array, "instance tile branch channel"],
    attention_scores: Float[Array, "instance tile branch"],
    where: Bool[Array, "instance tile"],
) -> Float[Array, "instance feature"]:
    """Returns [z^1 ... z^s] (eq. 7): each branch's attention-weighted mean of an instance's tiles.

    Tiles with `where` false are padding and get weight 0.
    """
    weights = compute_masked_softmax(attention_scores.swapaxes(1, 2), where[:, None]).swapaxes(1, 2)
    return (weights[..., None] * pooled_features).sum(1).reshape(len(pooled_features), -1)


class Branch(nn.Module):
    """The feature extractor F^s, attention G^s and classifier C^s, for s = `branch_index` + 1.

    Attributes:
        branch_index: 0 for the coarsest magnification. Each further branch has one more module.
        width: The channel count of the stem. The pooled features have 4 * `width` channels.
        saliency_guidance: Whether the previous branch's saliency, the sigmoid of its CAM, weights
            the spatial mean of the last feature map.
        mask_pixels: Whether that saliency multiplies the pixels instead, as in the paper (eq. 5).
        dtype: The dtype of the convolutions. Parameters and outputs are float32.
    """

    branch_index: int
    width: int = 64
    saliency_guidance: bool = True
    mask_pixels: bool = False
    dtype: DTypeLike = jnp.float32

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The layers of F^s in order. With `HEAD_LAYERS`, they are the keys of the parameters."""
        return (*MODULE_1_LAYERS, *(f"module{index + 2}" for index in range(self.branch_index)))

    def setup(self) -> None:
        self.stem = Stem(self.width)
        self.stage1 = Stage(self.width)
        self.stage2 = Stage(2 * self.width, stride=2)
        self.stage3 = Stage(4 * self.width, stride=2)
        for name in self.layer_names[len(MODULE_1_LAYERS) :]:
            setattr(self, name, Stage(4 * self.width, bottleneck_features=2 * self.width))
        self.score = AttentionScore(self.width // 2)
        self.classifier = nn.Dense(2)

    def __call__(
        self,
        pixels: UInt8[Array | np.ndarray, "tile size size 3"],
        previous_outputs: BranchOutputs | None = None,
        training_layers: tuple[str, ...] = (),
    ) -> BranchOutputs:
        """Appends this branch's outputs to `previous_outputs`, which is None for branch 0.

        Only the layers named in `training_layers` use and update batch statistics.
        """
        x = jnp.asarray(pixels, jnp.float32) / 255
        cam = previous_outputs.cam if previous_outputs and self.saliency_guidance else None
        if cam is not None and self.mask_pixels:
            x *= _compute_saliency(cam, pixels.shape[1])
        x = x.astype(self.dtype)
        for name in self.layer_names:
            x = getattr(self, name)(x, name in training_layers)
        feature_maps = x.astype(jnp.float32)
        if cam is None or self.mask_pixels:
            spatial_mean = feature_maps.mean((1, 2))
        else:
            weights = _MIN_POOLING_WEIGHT + _compute_saliency(cam, feature_maps.shape[1])
            spatial_mean = (weights * feature_maps).sum((1, 2)) / weights.sum((1, 2))

        features, scores = spatial_mean[:, None], self.score(spatial_mean)[:, None]
        if previous_outputs is not None:
            features = jnp.concatenate([previous_outputs.pooled_features, features], axis=1)
            scores = jnp.concatenate([previous_outputs.attention_scores, scores], axis=1)
        if self.is_initializing():  # Creates the classifier's parameters.
            self.classify_instances(features.reshape(len(features), -1))
        channel_count = feature_maps.shape[-1]
        high_risk_weights = self.classifier.variables["params"]["kernel"][-channel_count:, 1]
        return BranchOutputs(features, scores, (feature_maps * high_risk_weights).sum(-1))

    def classify_instances(
        self, features: Float[Array | np.ndarray, "instance feature"]
    ) -> Float[Array, "instance 2"]:
        """Returns the logits of C^s (eq. 8). Class 1 is high risk."""
        return self.classifier(jnp.asarray(features))
