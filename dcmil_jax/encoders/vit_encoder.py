"""A frozen ViT from the Hugging Face hub or from a directory. Each tile is one instance."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, UInt8

from dcmil_jax import registry
from dcmil_jax.encoders.interface import EncoderOptions, EncoderProfile, EncoderState
from dcmil_jax.encoders.vit_files import ModelFiles, open_checkpoint
from dcmil_jax.encoders.vit_presets import PRESET_MPP
from dcmil_jax.encoders.vit_resolution import apply_checkpoint_shapes, resolve_network
from dcmil_jax.errors import InputError
from dcmil_jax.models.vit import ViT, compute_attention
from dcmil_jax.models.vit_conversion import ViTCheckpoint
from dcmil_jax.runtime import files
from dcmil_jax.runtime.hardware import is_cpu_backend, select_precision, use_matmul_precision
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.tiles.spec import TileSpec

logger = logging.getLogger(__name__)

_ACCELERATOR_BATCH_TOKEN_COUNT = 2**15
_CPU_CORE_TOKEN_COUNT = 2**10
"""On one core, DINOv2-small is fastest at this size, and a fifth slower at four times it."""
_FUSED_ATTENTION_TOLERANCE = 0.05
_NON_ARCHITECTURE_FIELDS = ("parent", "name", "dtype", "has_fused_attention")
_POOLING_DESCRIPTIONS = {
    "class": "the class token",
    "class_mean": "the class token and the mean patch token",
    "mean": "the mean patch token",
}


class ViTEncoder:
    """A ViT's features, concatenated over the magnifications.

    `options.name` is a directory, or `OWNER/NAME[@REVISION]`. The exported state holds no weights:
    it records their repository, revision and checksums, and no other weights restore it.
    """

    coordinate_unit = "um"
    """Of the feature files' coordinates. STAMP reads only micrometres."""

    def __init__(self, options: EncoderOptions) -> None:
        self.tile_spec = options.tile_spec
        name, state = options.name, options.state
        if state and name == registry.VIT_ENCODER:
            name = _get_recorded_name(state.architecture)
        oom_advice = "--precision, or select a smaller --tile_features"
        with translate_oom_error(oom_advice), _complete_errors(name):
            source = ModelFiles.from_name(name)
            if state:
                self._record = state.architecture
                checkpoint = open_checkpoint(_find_recorded_weights(source, self._record))
            else:
                self._record, checkpoint = _open_new_weights(source, self.tile_spec)
            network = _parse_network(self._record["network"])
            network = network.clone(dtype=getattr(jnp, options.precision))
            self._mesh = DeviceMesh.create_local_mesh()
            self._variables = checkpoint.load_variables(network, self._mesh.replicated_sharding)
        self._network = network.clone(has_fused_attention=_supports_fused_attention(network))
        self.default_batch_size = get_default_batch_size(network, is_cpu_backend())
        # Saved models and feature files record this fingerprint, so its formula must not change.
        self.fingerprint = files.compute_cache_key(
            self._record["sha256"], self._record["network"], self.tile_spec.pixel_settings
        )

    @staticmethod
    def get_profile(name: str) -> EncoderProfile:
        with _complete_errors(name):
            network, preset = resolve_network(ModelFiles.from_name(name), should_log=False)
        tile_defaults = {"tile_px": preset.tile_px, "mpp": PRESET_MPP} if preset else {}
        return EncoderProfile(
            feature_dim=network.feature_dim,
            parameter_count=network.parameter_count,
            count_flops=lambda _: network.flops_per_tile,
            tile_defaults={"tile_px": network.input_px, "magnifications": 1} | tile_defaults,
            mpp_range=preset.mpp_range if preset else None,
        )

    def encode_batch(
        self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]
    ) -> Float[Array, "tile feature"]:
        """Returns float32 at that precision, and otherwise float16."""
        features = [
            apply_network(self._network, self._mesh, self._variables, images) for images in pixels
        ]
        return jnp.concatenate(features, axis=1) if len(features) > 1 else features[0]

    def get_description(self) -> str:
        network, repository = self._network, self._record["repository"]
        weights = "weights from a directory"
        if repository:
            weights = f"the weights of {repository}, revision {self._record['revision'][:10]}"
        concatenation = ", concatenated over the magnifications"
        return (
            f"Each tile was represented by {_POOLING_DESCRIPTIONS[network.pooling]} of a vision "
            f"transformer ({network.depth} blocks of width {network.width}, input of "
            f"{network.input_px} px) with {weights}"
            f"{concatenation if self.tile_spec.magnifications > 1 else ''}. "
            "That network was not trained further."
        )

    def export_state(self) -> EncoderState:
        return EncoderState(fingerprint=self.fingerprint, architecture=self._record)


def get_default_batch_size(network: ViT, is_cpu: bool) -> int:
    """Returns the tiles that one device encodes at once. With ViT-g, this fits a T4."""
    token_count = _ACCELERATOR_BATCH_TOKEN_COUNT
    if is_cpu:
        token_count = min(token_count, _CPU_CORE_TOKEN_COUNT * get_thread_count(None))
    # A power of two spares a GPU the padding of each matrix to a multiple of 8 rows.
    return 2 ** max(0, (token_count // network.grid_size**2).bit_length() - 1)


@functools.partial(jax.jit, static_argnames=("network", "mesh"))
def apply_network(network: ViT, mesh: DeviceMesh, variables: Any, pixels: jax.Array) -> jax.Array:
    """Each device encodes its own shard of `pixels`."""
    batch_spec = mesh.batch_sharding.spec
    apply_to_shards = jax.shard_map(
        network.apply,
        mesh=mesh.mesh,
        in_specs=(PartitionSpec(), batch_spec),
        out_specs=batch_spec,
        check_vma=False,
    )
    with use_matmul_precision(network.dtype):
        features: Any = apply_to_shards(variables, pixels)
    return features if network.dtype == jnp.float32 else features.astype(jnp.float16)


@functools.cache
def _supports_fused_attention(network: ViT) -> bool:
    """Returns whether cuDNN's kernel runs for this network's shapes, and gives XLA's result."""
    device = jax.local_devices()[0]
    is_recent_gpu = device.platform == "gpu" and select_precision(device) == "bfloat16"
    if not is_recent_gpu or network.dtype == jnp.float32:
        return False
    shape = (3, 2, network.token_count, network.head_count, network.width // network.head_count)
    inputs = np.random.default_rng(0).standard_normal(shape).astype(network.dtype)
    compute = jax.jit(compute_attention, static_argnames="is_fused")
    try:
        actual, expected = (np.float32(compute(*inputs, is_fused=flag)) for flag in (True, False))
        np.testing.assert_allclose(actual, expected, atol=_FUSED_ATTENTION_TOLERANCE)
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        logger.warning("cuDNN's fused attention is not used, so encoding is slower (%s).", cause)
        return False
    return True


@contextlib.contextmanager
def _complete_errors(name: str) -> Iterator[None]:
    """Prefixes the flag to messages that are predicates about the model."""
    try:
        yield
    except InputError as error:
        raise InputError(f"--tile_features: {name} {error}.") from error


def _open_new_weights(source: ModelFiles, spec: TileSpec) -> tuple[dict[str, Any], ViTCheckpoint]:
    """Returns what a saved model records of the weights, and their checkpoint."""
    network, preset = resolve_network(source)
    logger.info(
        "Encoder: %s, with tiles of %d px at %g um/px as inputs of %d px.",
        f"the preset {preset.repository}" if preset else "a ViT without a preset",
        *(spec.tile_px, spec.mpp, network.input_px),
    )
    paths = source.get_weights_paths()
    checkpoint = open_checkpoint(paths)
    network = apply_checkpoint_shapes(network, preset, checkpoint)
    record = {
        "repository": source.repository,
        "revision": source.revision,
        "sha256": {path.name: files.hash_file(path) for path in paths},
        "network": _serialize_network(network),
    }
    return record, checkpoint


def _serialize_network(network: ViT) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(network))
    return {name: getattr(network, name) for name in names if name not in _NON_ARCHITECTURE_FIELDS}


def _parse_network(fields: Mapping[str, Any]) -> ViT:
    return ViT(**{**fields, "mean": tuple(fields["mean"]), "std": tuple(fields["std"])})


def _get_recorded_name(record: Mapping[str, Any]) -> str:
    if not record["repository"]:
        raise InputError(
            "The model does not hold its ViT's weights, which came from a directory. Pass that "
            f"directory, with {', '.join(record['sha256'])}, as --tile_features."
        )
    return f"{record['repository']}@{record['revision']}"


def _find_recorded_weights(source: ModelFiles, record: Mapping[str, Any]) -> list[Path]:
    """Returns the files of `source` that `record` names, if they have the recorded checksums."""
    repository, paths = record["repository"], []
    expected = f"{repository}@{record['revision']}" if repository else "a directory"
    if repository and not source.directory:
        if str(source.repository).lower() != repository.lower():
            raise InputError(f"is not the model's encoder, {repository}. Drop the flag")
        source.revision = record["revision"]
    for name, expected_hash in record["sha256"].items():
        paths.append(source.get_file(name))
        if (actual_hash := files.hash_file(paths[-1])) != expected_hash:
            raise InputError(
                f"has other weights than the model was trained with: the SHA-256 of {paths[-1]} is "
                f"{actual_hash}, not {expected_hash}. Pass the files from {expected}"
            )
    return paths
