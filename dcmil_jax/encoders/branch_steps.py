"""Curriculum I's jitted steps, and the layers that each branch inherits, anchors and trains."""

import dataclasses
import functools
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale
from jaxtyping import Array, Float, Shaped, UInt8

from dcmil_jax import losses
from dcmil_jax.encoders.curriculum import Variables
from dcmil_jax.encoders.output_cache import get_output_shapes
from dcmil_jax.encoders.tile_loader import TileBatch
from dcmil_jax.models.branch import (
    CAM_STRIDE,
    HEAD_LAYERS,
    MODULE_1_LAYERS,
    Branch,
    BranchOutputs,
    pool_instances,
)
from dcmil_jax.runtime.hardware import use_matmul_precision
from dcmil_jax.runtime.mesh import DeviceMesh


class TrainState(NamedTuple):
    trainable_variables: Variables
    optimizer_state: Any
    loss_scale: DynamicScale | None
    """Only for float16, whose gradients would otherwise underflow."""


class StepConstants(NamedTuple):
    """The inputs that are equal in all training steps of a branch."""

    frozen_variables: Variables
    anchor_params: dict[str, Any]
    anchor_weight: Any
    weight_decay: Any


@jax.jit
def apply_dihedral_augmentation(
    images: Shaped[Array, "tile side side ..."], codes: UInt8[Array, " tile"]
) -> jax.Array:
    """Bits 0, 1 and 2 of a code select a vertical flip, a horizontal flip and a transposition."""
    codes = codes.reshape(-1, *[1] * (images.ndim - 1))
    images = jnp.where(codes & 1, images[:, ::-1], images)
    images = jnp.where(codes & 2, images[:, :, ::-1], images)
    return jnp.where(codes & 4, images.swapaxes(1, 2), images)


@jax.jit
def apply_stain_jitter(
    pixels: UInt8[Array, "tile size size 3"], factors: Float[Array, "tile 3"]
) -> jax.Array:
    """Multiplies each channel's optical density by its factor. White pixels do not change."""
    # XLA does not vectorize over a last axis of length 3.
    scanlines = pixels.reshape(*pixels.shape[:2], -1)
    scanline_factors = jnp.tile(factors, pixels.shape[2])[:, None]
    log_transmittance = jnp.log(jnp.maximum(scanlines, 1e-3) / 255) * scanline_factors
    return jnp.round(255 * jnp.exp(log_transmittance)).astype(jnp.uint8).reshape(pixels.shape)


def merge_variables(variables: Variables, overrides: Variables) -> Variables:
    return {collection: variables[collection] | overrides[collection] for collection in variables}


def _select_layers(variables: Variables, layer_names: Container[str]) -> Variables:
    return {
        collection: {name: layer for name, layer in layers.items() if name in layer_names}
        for collection, layers in variables.items()
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class BranchSteps:
    """Equal `BranchSteps` share their compiled programs, so all folds compile once."""

    branch: Branch
    instance_size: int
    hierarchical_transfer: bool
    freeze_layers: bool
    train_whole_module: bool

    @property
    def inherited_layers(self) -> tuple[str, ...]:
        """The layers that are initialized from the previous branch."""
        if self.hierarchical_transfer and self.branch.branch_index > 0:
            return self.branch.layer_names[:-1]
        return ()

    @property
    def anchored_layers(self) -> tuple[str, ...]:
        """The inherited layers that train under the anchor loss. The others are frozen."""
        trains_module_1 = self.train_whole_module and self.inherited_layers == MODULE_1_LAYERS
        if self.freeze_layers and not trains_module_1:
            return self.inherited_layers[-1:]
        return self.inherited_layers

    @property
    def trainable_layers(self) -> tuple[str, ...]:
        layer_names = (*self.branch.layer_names, *HEAD_LAYERS)
        new_layers = (name for name in layer_names if name not in self.inherited_layers)
        return (*self.anchored_layers, *new_layers)

    @functools.partial(jax.jit, static_argnums=0)
    def initialize_state(
        self,
        seed: jax.Array,
        previous_variables: Variables | None,
        anchor_weight: float,
        weight_decay: float,
    ) -> tuple[TrainState, StepConstants]:
        """Draws random weights, and copies `inherited_layers` from `previous_variables`."""
        variables: Any = self.branch.init(
            jax.random.key(seed, impl="unsafe_rbg"),
            jnp.zeros((1, CAM_STRIDE, CAM_STRIDE, 3), jnp.uint8),
            self._create_zero_outputs(tile_count=1, cam_side=1),
        )
        if previous_variables is not None:
            inherited_variables = _select_layers(previous_variables, self.inherited_layers)
            variables = merge_variables(variables, inherited_variables)
        trainable_variables = _select_layers(variables, self.trainable_layers)
        state = TrainState(
            trainable_variables=trainable_variables,
            optimizer_state=optax.adamw(0.0).init(trainable_variables["params"]),
            loss_scale=DynamicScale() if self.branch.dtype == jnp.float16 else None,
        )
        frozen_layers = set(self.inherited_layers) - set(self.anchored_layers)
        return state, StepConstants(
            frozen_variables=_select_layers(variables, frozen_layers),
            anchor_params=_select_layers(variables, self.anchored_layers)["params"],
            anchor_weight=anchor_weight,
            weight_decay=weight_decay,
        )

    def train_batch(
        self, state: TrainState, constants: StepConstants, batch: TileBatch, learning_rate: float
    ) -> tuple[TrainState, jax.Array]:
        """Augments `batch`, and returns the result of `update_state`."""
        # Separate programs: fused with each other or with the stem, they are many times slower.
        pixels = apply_dihedral_augmentation(batch.pixels, batch.dihedral_codes)
        batch = batch._replace(pixels=apply_stain_jitter(pixels, batch.stain_factors))
        if batch.previous_outputs is not None:
            cam = apply_dihedral_augmentation(batch.previous_outputs.cam, batch.dihedral_codes)
            batch = batch._replace(previous_outputs=batch.previous_outputs._replace(cam=cam))
        return self.update_state(state, constants, batch, learning_rate)

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
    def update_state(
        self, state: TrainState, constants: StepConstants, batch: TileBatch, learning_rate: float
    ) -> tuple[TrainState, jax.Array]:
        """Returns the state after one AdamW step on the loss of eq. 10, and that loss."""
        labels = batch.labels[:: self.instance_size]
        loss_weights = batch.loss_weights[:: self.instance_size]

        def compute_loss(params: dict[str, Any]) -> tuple[jax.Array, Variables]:
            variables = merge_variables(
                constants.frozen_variables, state.trainable_variables | {"params": params}
            )
            logits, batch_stats = self._compute_logits(variables, batch, self.trainable_layers)
            anchored_params = {name: params[name] for name in self.anchored_layers}
            anchor_loss = losses.anchor_loss(anchored_params, constants.anchor_params)
            label_loss = losses.risk_label_loss(logits, labels, loss_weights)
            loss = label_loss + constants.anchor_weight * anchor_loss
            return loss, _select_layers(batch_stats, self.trainable_layers)

        params = state.trainable_variables["params"]
        if state.loss_scale is None:
            loss_scale, is_finite = None, jnp.array(True)
            (loss, batch_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        else:
            compute_gradients = state.loss_scale.value_and_grad(compute_loss, has_aux=True)
            loss_scale, is_finite, (loss, batch_stats), gradients = compute_gradients(params)
        optimizer = optax.adamw(learning_rate, weight_decay=constants.weight_decay)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
        # A step whose scaled gradients overflow is skipped, and lowers the loss scale.
        params, optimizer_state = optax.tree.where(
            is_finite,
            (optax.apply_updates(params, updates), optimizer_state),
            (params, state.optimizer_state),
        )
        return TrainState(batch_stats | {"params": params}, optimizer_state, loss_scale), loss

    @functools.partial(jax.jit, static_argnums=0)
    def evaluate_batch(self, variables: Variables, batch: TileBatch) -> Float[Array, " 2"]:
        """Returns the sum of the weighted losses and the number of correct instances."""
        logits, _ = self._compute_logits(variables, batch, training_layers=())
        labels, loss_weights, instance_mask = (
            values[:: self.instance_size]
            for values in (batch.labels, batch.loss_weights, batch.tile_mask)
        )
        mean_loss = losses.risk_label_loss(logits, labels, loss_weights * instance_mask)
        correct_count = jnp.sum(instance_mask & (logits.argmax(1) == labels))
        return jnp.stack([mean_loss * len(labels), correct_count])

    def get_abstract_arguments(
        self, size_px: int, batch_size: int, mesh: DeviceMesh
    ) -> tuple[TrainState, StepConstants, TileBatch, Any]:
        """Returns the shapes and shardings of `update_state`'s arguments."""
        tile_count = batch_size * self.instance_size

        def create_batch() -> TileBatch:
            return TileBatch(
                pixels=jnp.zeros((tile_count, size_px, size_px, 3), jnp.uint8),
                previous_outputs=self._create_zero_outputs(tile_count, size_px // 2 // CAM_STRIDE),
                dihedral_codes=jnp.zeros(tile_count, jnp.uint8),
                stain_factors=jnp.zeros((tile_count, 3)),
                tile_mask=jnp.zeros(tile_count, bool),
                labels=jnp.zeros(tile_count, int),
                loss_weights=jnp.zeros(tile_count),
            )

        def assign_sharding(tree: Any, sharding: Any) -> Any:
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
            )

        seed = jax.ShapeDtypeStruct((), jnp.uint32)
        state, constants = assign_sharding(
            jax.eval_shape(self.initialize_state, seed, None, 0.0, 0.0), mesh.replicated_sharding
        )
        batch = assign_sharding(jax.eval_shape(create_batch), mesh.batch_sharding)
        return state, constants, batch, jax.ShapeDtypeStruct((), jnp.float32)

    def _create_zero_outputs(self, tile_count: int, cam_side: int) -> BranchOutputs | None:
        """Returns zeros in the shapes of the previous branch's outputs, if there is one."""
        if self.branch.branch_index == 0:
            return None
        shapes = get_output_shapes(self.branch.branch_index, self.branch.width, cam_side)
        return BranchOutputs(*(jnp.zeros((tile_count, *shape)) for shape in shapes))

    def _compute_logits(
        self, variables: Variables, batch: TileBatch, training_layers: tuple[str, ...]
    ) -> tuple[jax.Array, Variables]:
        """Returns each instance's logits, and the updated `batch_stats` collection."""
        with use_matmul_precision(self.branch.dtype):
            outputs, batch_stats = self.branch.apply(
                variables,
                batch.pixels,
                batch.previous_outputs,
                training_layers,
                mutable="batch_stats",
            )
        pooled_features, attention_scores, tile_mask = (
            values.reshape(-1, self.instance_size, *values.shape[1:])
            for values in (outputs.pooled_features, outputs.attention_scores, batch.tile_mask)
        )
        features = pool_instances(pooled_features, attention_scores, tile_mask)
        logits: Any = self.branch.apply(variables, features, method="classify_instances")
        return logits, dict(batch_stats)
