"""One fold's trained Curriculum I encoder."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from dcmil_jax.encoders.interface import (
    EncoderOptions,
    EncoderState,
    SlideInstances,
    TileExplanation,
)
from dcmil_jax.errors import InputError
from dcmil_jax.models.branch import Branch, BranchOutputs, pool_instances
from dcmil_jax.runtime.checkpoints import hash_pytree
from dcmil_jax.runtime.files import compute_cache_key
from dcmil_jax.runtime.hardware import use_matmul_precision
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.tiles.sampling import group_tiles, split_into_groups

Variables = dict[str, dict[str, Any]]
"""A branch's `params` and `batch_stats` collections, each keyed by layer name."""

_POOLING_BATCH_SIZE = 64
"""Instances in each pooling call. One shape for all slides compiles once."""


class TileEmbeddings(NamedTuple):
    """The inputs of instance pooling, from all branches."""

    pooled_features: Any
    """(tile, branch, channel)"""
    attention_scores: Any
    """(tile, branch)"""


class CurriculumEncoder:
    """Encodes tiles with one branch a magnification, and pools random groups of them.

    The weights are arguments of the compiled programs, so all folds share those programs.
    """

    def __init__(self, options: EncoderOptions) -> None:
        if options.state is None:
            raise InputError(
                "CurriculumEncoder needs trained weights, and `options.state` is None. "
                "To train them, pass --tile_features=none."
            )
        self.options, self._state = options, options.state
        self.tile_spec, self.fingerprint = options.tile_spec, options.state.fingerprint
        self._architecture = architecture = options.state.architecture
        self._branches = [
            Branch(
                branch_index=branch_index,
                width=architecture["width"],
                saliency_guidance=architecture["saliency_guidance"],
                # Release 0.1.0 always masked the pixels, and its models lack this key.
                mask_pixels=architecture.get("mask_pixels", True),
                dtype=getattr(jnp, options.precision),
            )
            for branch_index in range(len(options.state.arrays))
        ]
        self._variables = DeviceMesh.create_local_mesh().replicate_tree(options.state.arrays)

    @property
    def feature_dim(self) -> int:
        return 4 * self._architecture["width"] * len(self._branches)

    def encode_batch(self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]) -> TileEmbeddings:
        outputs = self._apply_branches(pixels)[-1]
        return TileEmbeddings(outputs.pooled_features, outputs.attention_scores)

    def explain_batch(self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]) -> TileExplanation:
        """A tile's logit is the last classifier's, for an instance of only that tile."""
        branch_outputs = self._apply_branches(pixels)
        pooled_features, attention_scores, _ = branch_outputs[-1]
        return TileExplanation(
            outputs=TileEmbeddings(pooled_features, attention_scores),
            logits=_compute_tile_logits(self._branches[-1], self._variables[-1], pooled_features),
            cams=[outputs.cam for outputs in branch_outputs],
        )

    def pool_instances(self, outputs: TileEmbeddings, coordinates: np.ndarray) -> SlideInstances:
        """Pools one slide's tiles. Each tile is in exactly one instance."""
        tile_indices, tile_mask = group_tiles(
            coordinates, self._architecture["instance_size"], self._architecture["grouping_seed"]
        )
        batches, _ = split_into_groups(np.arange(len(tile_indices)), _POOLING_BATCH_SIZE)
        feature_batches = [
            _pool_instances(
                outputs.pooled_features[tile_indices[batch]],
                outputs.attention_scores[tile_indices[batch]],
                tile_mask[batch],
            )
            for batch in batches
        ]
        features = np.concatenate(jax.device_get(feature_batches))[: len(tile_indices)]
        instance_indices = np.empty(len(coordinates), int)
        instance_indices[tile_indices[tile_mask]] = np.nonzero(tile_mask)[0]
        return SlideInstances(features, instance_indices)

    def get_description(self) -> str:
        return (
            "Tiles were encoded by DC-MIL's Curriculum I network, with one branch for each "
            f"magnification ({', '.join(self.tile_spec.names)}), and pooled by attention into "
            f"instances of {self._architecture['instance_size']} tiles."
        )

    def export_state(self) -> EncoderState:
        return self._state

    def _apply_branches(self, pixels: Sequence[jax.Array]) -> list[BranchOutputs]:
        branch_outputs: list[BranchOutputs] = []
        for branch, variables, images in zip(self._branches, self._variables, pixels, strict=True):
            previous_outputs = branch_outputs[-1] if branch_outputs else None
            branch_outputs.append(apply_branch(branch, variables, images, previous_outputs))
        return branch_outputs


def create_encoder_state(
    branch_variables: Sequence[Variables],
    *,
    instance_size: int,
    saliency_guidance: bool,
    mask_pixels: bool,
    grouping_seed: int,
) -> EncoderState:
    """Returns the state of a `CurriculumEncoder`. `branch_variables` is coarsest first.

    The fingerprint omits the last branch's classifier, on which no feature depends.
    """
    architecture = {
        "width": branch_variables[0]["params"]["stem"]["conv1"]["kernel"].shape[-1],
        "instance_size": instance_size,
        "saliency_guidance": saliency_guidance,
        "mask_pixels": mask_pixels,
        "grouping_seed": grouping_seed,
    }
    feature_variables = replace_last_classifier(branch_variables, None)
    return EncoderState(
        fingerprint=compute_cache_key(hash_pytree(feature_variables), architecture),
        architecture=architecture,
        arrays=list(branch_variables),
    )


def replace_last_classifier(
    branch_variables: Sequence[Variables], classifier_params: dict[str, np.ndarray] | None
) -> list[Variables]:
    *previous_variables, last_variables = branch_variables
    params = last_variables["params"] | {"classifier": classifier_params}
    return [*previous_variables, last_variables | {"params": params}]


@functools.partial(jax.jit, static_argnames="branch")
def apply_branch(
    branch: Branch, variables: Variables, pixels: jax.Array, previous_outputs: BranchOutputs | None
) -> Any:
    """Returns the `BranchOutputs` of a trained branch on a batch of tiles."""
    with use_matmul_precision(branch.dtype):
        return branch.apply(variables, pixels, previous_outputs)


@functools.partial(jax.jit, static_argnames="branch")
def _compute_tile_logits(
    branch: Branch, variables: Variables, pooled_features: Float[Array, "tile branch channel"]
) -> Float[Array, " tile"]:
    features = pooled_features.reshape(len(pooled_features), -1)
    with use_matmul_precision(jnp.float32):
        logits: Any = branch.apply(variables, features, method="classify_instances")
    return logits[:, 1] - logits[:, 0]


_pool_instances = jax.jit(pool_instances)
