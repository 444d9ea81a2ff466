"""Encoders that were fitted to no outcome. Each tile is one instance."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from dcmil_jax.encoders.imagenet_weights import get_hub_repository, load_resnet_weights
from dcmil_jax.encoders.interface import EncoderOptions, EncoderProfile, EncoderState
from dcmil_jax.models.resnet import BLOCK_COUNTS, ResNet
from dcmil_jax.runtime.checkpoints import hash_pytree
from dcmil_jax.runtime.files import compute_cache_key
from dcmil_jax.runtime.hardware import use_matmul_precision
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.tiles.spec import TileSpec

DOWNSAMPLED_SIZE_PX = 50
_RESNET_SIZES = {
    "resnet18": (512, 11_200_000, 3.6e9),
    "resnet34": (512, 21_300_000, 7.3e9),
    "resnet50": (2048, 23_500_000, 8.2e9),
}
"""Each variant's feature dimension, parameter count, and FLOPs for an image of 224 px."""


class ResNetEncoder:
    """The mean of a frozen ResNet's last feature map, concatenated over the magnifications.

    Without `options.state`, `options.name` is a variant such as `resnet18`, or a weights file.
    """

    def __init__(self, options: EncoderOptions) -> None:
        self.tile_spec, self._name = options.tile_spec, options.name
        self._state = options.state or _load_resnet_state(options)
        self.fingerprint = self._state.fingerprint
        self._variant = self._state.architecture["network"]
        self._network = ResNet(self._variant, getattr(jnp, options.precision))
        self._variables = DeviceMesh.create_local_mesh().replicate_tree(self._state.arrays)

    @staticmethod
    def get_profile(name: str) -> EncoderProfile | None:
        if name not in _RESNET_SIZES:
            return None
        feature_dim, parameter_count, flops = _RESNET_SIZES[name]
        return EncoderProfile(
            feature_dim=feature_dim,
            parameter_count=parameter_count,
            count_flops=lambda size_px: flops * (size_px / 224) ** 2,
        )

    def encode_batch(
        self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]
    ) -> Float[Array, "tile feature"]:
        return _apply_resnet(self._network, self._variables, tuple(pixels))

    def get_description(self) -> str:
        weights = "weights from a file"
        if self._name in BLOCK_COUNTS:
            weights = f"ImageNet weights ({get_hub_repository(self._name)})"
        concatenation = ", concatenated over the magnifications"
        return (
            "Each tile was represented by the mean of the last feature map of "
            f"ResNet-{self._variant.removeprefix('resnet')} with {weights}"
            f"{concatenation if self.tile_spec.magnifications > 1 else ''}. "
            "That network was not trained further."
        )

    def export_state(self) -> EncoderState:
        return self._state


class PixelEncoder:
    """The pixels of the finest magnification, downsampled to 50 x 50."""

    def __init__(self, options: EncoderOptions) -> None:
        self.tile_spec = dataclasses.replace(options.tile_spec, magnifications=1)
        self._state = options.state or _create_state("pixels", {}, self.tile_spec)
        self.fingerprint = self._state.fingerprint

    def encode_batch(
        self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]
    ) -> Float[Array, "tile feature"]:
        return _downsample_tiles(pixels[-1])

    def get_description(self) -> str:
        return (
            "Each tile was represented by its pixels, downsampled to "
            f"{DOWNSAMPLED_SIZE_PX} by {DOWNSAMPLED_SIZE_PX}."
        )

    def export_state(self) -> EncoderState:
        return self._state


def _load_resnet_state(options: EncoderOptions) -> EncoderState:
    variant, variables = load_resnet_weights(options.name)
    return _create_state(variant, variables, options.tile_spec)


def _create_state(network_name: str, variables: dict[str, Any], spec: TileSpec) -> EncoderState:
    # Saved models and feature files record this fingerprint, so its formula must not change.
    return EncoderState(
        fingerprint=compute_cache_key(network_name, hash_pytree(variables), spec.pixel_settings),
        architecture={"network": network_name},
        arrays=variables,
    )


@functools.partial(jax.jit, static_argnames="network")
def _apply_resnet(network: ResNet, variables: Any, pixels: Sequence[jax.Array]) -> jax.Array:
    with use_matmul_precision(network.dtype):
        features: Any = [network.apply(variables, images) for images in pixels]
    return jnp.concatenate(features, axis=1)


@jax.jit
def _downsample_tiles(pixels: UInt8[Array, "tile size size 3"]) -> Float[Array, "tile feature"]:
    """Area interpolation, which `jax.image.resize` lacks. Flattens by row, column and color."""
    tile_count, size_px = pixels.shape[:2]
    cell_edges = np.linspace(0, size_px, DOWNSAMPLED_SIZE_PX + 1)
    cumulative_overlap = np.clip(cell_edges[:, None] - np.arange(size_px), 0, 1)
    weights = np.diff(cumulative_overlap, axis=0) * DOWNSAMPLED_SIZE_PX / size_px
    weights = weights.astype(np.float32)
    images = jnp.einsum("yi,tijc->tyjc", weights, pixels.astype(jnp.float32), precision="highest")
    images = jnp.einsum("xj,tyjc->tyxc", weights, images, precision="highest")
    return images.reshape(tile_count, -1).astype(jnp.float16)
