"""The compiled programs that train and apply a survival network.

Arguments have a leading run axis. An accelerator maps it with `jax.vmap`, and a CPU with a loop,
which suits its caches better. The steps of an epoch run under `lax.scan`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from dcmil_jax.bags.packing import Batch, PackedBags, SubBagSize, gather_batch
from dcmil_jax.models import Outcomes
from dcmil_jax.runtime.hardware import use_matmul_precision
from dcmil_jax.survival.dense_layers import use_fast_dense_layers
from dcmil_jax.survival.standardizer import FeatureStandardizer

_PREDICTION_RUN_BATCH_SIZE = 4


class Hyperparameters(NamedTuple):
    """The hyperparameters that are arguments of a compiled program, so a sweep compiles once."""

    learning_rate: Any
    weight_decay: Any
    loss_weights: dict[str, Any]
    """By the name of a loss term. A term that is absent has weight 1."""


class Targets(NamedTuple):
    """The inputs of the loss that have one value a patient."""

    outcomes: Outcomes
    auxiliary_inputs: dict[str, Any]


class TrainState(NamedTuple):
    variables: Any
    optimizer_state: Any
    seed: Any
    """Together with `step_count`, determines the sub-bags and the dropout masks."""
    step_count: Any


class BestCheckpoint(NamedTuple):
    """The epoch with the highest validation C-index so far."""

    variables: Any
    epoch_index: Any
    c_index: Any


def compute_c_index(
    risk: Float[Array, " patient"], outcomes: Outcomes, *, where: Bool[Array, " patient"]
) -> Float[Array, ""]:
    """Harrell's C with scikit-survival's tie rules. Higher risk means an earlier event."""
    time, event = outcomes.time, outcomes.event
    survives_longer = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    is_comparable = (event & where)[:, None] & where & survives_longer
    if outcomes.stratum is not None:
        is_comparable &= outcomes.stratum == outcomes.stratum[:, None]
    concordance = (jnp.sign(risk[:, None] - risk) + 1) / 2
    return jnp.sum(is_comparable * concordance) / jnp.maximum(is_comparable.sum(), 1)


@jax.jit
def compute_held_out_c(risks: Any, outcomes: Outcomes) -> Float[Array, ""]:
    """`compute_c_index` of all patients, from host arrays."""
    return compute_c_index(risks, outcomes, where=jnp.ones(len(risks), bool))


def _map_runs(function: Callable[..., Any], vectorized: bool, *arguments: Any) -> Any:
    if vectorized:
        return jax.vmap(function)(*arguments)
    return jax.lax.map(lambda run_arguments: function(*run_arguments), arguments)


def _squeeze_tree(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.squeeze(0), tree)


def _standardize_batch(batch: Batch, standardizer: FeatureStandardizer) -> Batch:
    """Standardizes the features, and sets all inputs of padding instances to zero."""
    instance_mask = batch.bag_mask.any(0)
    features, auxiliary_inputs = jax.tree.map(
        lambda array: jnp.where(instance_mask, array.T, jnp.zeros((), array.dtype)).T,
        (standardizer(batch.features), batch.auxiliary_inputs),
    )
    return Batch(features, batch.bag_mask, auxiliary_inputs)


def _get_risks(outputs: Any, batch: Batch) -> Float[Array, " bag"]:
    risks = getattr(outputs, "risk", outputs)
    if jnp.shape(risks) != (len(batch.bag_mask),):
        raise ValueError(
            f"The network returned risks of shape {jnp.shape(risks)}. Expected "
            f"({len(batch.bag_mask)},): one risk for each row of `bag_mask`."
        )
    return risks


def _compute_loss_terms(network: Any, batch: Batch, targets: Targets, ties: str) -> dict[str, Any]:
    """Calls the bound network's `compute_loss_terms`. The default is the Cox loss."""
    features, bag_mask, auxiliary_inputs = batch
    if hasattr(network, "compute_loss_terms"):
        keywords = auxiliary_inputs | targets.auxiliary_inputs
        return network.compute_loss_terms(features, bag_mask, targets.outcomes, ties, **keywords)
    risks = _get_risks(network(features, bag_mask, train=True, **auxiliary_inputs), batch)
    return {"cox": targets.outcomes.compute_cox_loss(risks, bag_mask.any(1), ties)}


def _remove_nan(batch: Batch) -> tuple[Batch, Bool[Array, " bag"]]:
    """Returns `batch` with zero for NaN, and whether each bag had a NaN."""
    is_nan = jnp.isnan(batch.features)
    has_nan = (batch.bag_mask & is_nan.any(1)).any(1)
    return batch._replace(features=jnp.where(is_nan, 0, batch.features)), has_nan


def _evaluate_network(network: nn.Module, variables: Any, batch: Batch, is_cpu: bool) -> Any:
    """Applies `network` in evaluation mode, at full float32 precision."""
    features, bag_mask, auxiliary_inputs = batch
    with use_matmul_precision(jnp.float32), use_fast_dense_layers(is_cpu):
        return network.apply(variables, features, bag_mask, train=False, **auxiliary_inputs)


@functools.partial(jax.jit, static_argnums=(0, 4, 5, 6, 7))
def apply_network(
    network: nn.Module,
    variables: Any,
    standardizer: FeatureStandardizer,
    packed: PackedBags,
    padded_length: int,
    is_cpu: bool,
    output_names: tuple[str, ...] = (),
    is_finite: bool = False,
) -> dict[str, jax.Array]:
    """Returns `risk` and the outputs in `output_names`, each (step, run, ...).

    Only `variables` has a run axis: the runs share each standardized batch. Unless `is_finite`,
    a bag with a NaN feature gets a NaN risk, and does not affect the others.
    """

    def apply_step(ranges: Any) -> dict[str, jax.Array]:
        bags = packed._replace(offsets=ranges[0], lengths=ranges[1])
        batch = _standardize_batch(gather_batch(bags, padded_length), standardizer)
        batch, has_nan = (batch, jnp.bool_(False)) if is_finite else _remove_nan(batch)

        def apply_run(run_variables: Any) -> dict[str, jax.Array]:
            outputs = _evaluate_network(network, run_variables, batch, is_cpu)
            named_outputs = {name: getattr(outputs, name) for name in output_names}
            return named_outputs | {"risk": jnp.where(has_nan, jnp.nan, _get_risks(outputs, batch))}

        return jax.lax.map(apply_run, variables, batch_size=_PREDICTION_RUN_BATCH_SIZE)

    return jax.lax.map(apply_step, (packed.offsets, packed.lengths))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingProgram:
    """The static arguments of training. Equal values share their compiled programs."""

    network: nn.Module
    optimizer: str
    ties: str
    sub_bag_size: SubBagSize
    validation_size: SubBagSize
    vectorized: bool
    is_stepwise: bool
    """Whether `train_steps` takes one non-empty step of one run, and has no control flow."""

    def _create_optimizer(self, learning_rate: Any, weight_decay: Any) -> Any:
        if self.optimizer == "sgd":
            sgd = optax.sgd(learning_rate, momentum=0.9)
            return optax.chain(optax.add_decayed_weights(weight_decay), sgd)
        return optax.adamw(learning_rate, weight_decay=weight_decay)

    @functools.partial(jax.jit, static_argnums=0)
    def initialize_run(
        self, seed: Any, batch: Batch, targets: Targets
    ) -> tuple[TrainState, BestCheckpoint, dict[str, None]]:
        """Returns one run's initial state, and the names of its loss terms as dictionary keys."""
        # This generator compiles several times faster than the default on CPU.
        key = jax.random.key(seed, impl="unsafe_rbg")
        loss_terms, variables = self.network.init_with_output(
            key, batch, targets, self.ties, method=_compute_loss_terms
        )
        optimizer_state = self._create_optimizer(0.0, 0.0).init(variables["params"])
        return (
            TrainState(variables, optimizer_state, seed, jnp.int32(0)),
            BestCheckpoint(variables, jnp.int32(0), jnp.float32(-jnp.inf)),
            dict.fromkeys(loss_terms),
        )

    def _update_state(
        self,
        state: TrainState,
        batch: Batch,
        targets: Targets,
        hyperparameters: Hyperparameters,
        dropout_key: jax.Array,
    ) -> tuple[TrainState, Float[Array, ""]]:
        learning_rate, weight_decay, loss_weights = hyperparameters

        def compute_loss(params: Any) -> tuple[Any, Any]:
            terms, updated_variables = self.network.apply(
                state.variables | {"params": params},
                batch,
                targets,
                self.ties,
                method=_compute_loss_terms,
                mutable="batch_stats",
                rngs={"dropout": dropout_key},
            )
            loss = sum(loss_weights.get(name, 1.0) * term for name, term in terms.items())
            return loss, updated_variables

        params = state.variables["params"]
        compute_gradients = jax.value_and_grad(compute_loss, has_aux=True)
        with use_fast_dense_layers(not self.vectorized):
            (loss, updated_variables), grads = compute_gradients(params)
        optimizer = self._create_optimizer(learning_rate, weight_decay)
        updates, optimizer_state = optimizer.update(grads, state.optimizer_state, params)
        params = optax.apply_updates(params, updates)
        variables = state.variables | updated_variables | {"params": params}
        return TrainState(variables, optimizer_state, state.seed, state.step_count + 1), loss

    @functools.partial(jax.jit, static_argnums=(0, 6), donate_argnums=1)
    def train_steps(
        self,
        states: TrainState,
        standardizers: FeatureStandardizer,
        hyperparameters: Hyperparameters,
        packed: PackedBags,
        targets: Targets,
        padded_length: int,
    ) -> tuple[TrainState, Float[Array, "run step"]]:
        """Runs the steps of `packed`, and returns the new states and each step's loss."""

        def train_run(
            state: TrainState,
            standardizer: FeatureStandardizer,
            hyperparameters: Hyperparameters,
            steps: Any,
        ) -> tuple[TrainState, jax.Array]:
            def train_step(state: TrainState, step: Any) -> tuple[TrainState, jax.Array]:
                offsets, lengths, targets = step
                key = jax.random.fold_in(jax.random.key(state.seed), state.step_count)
                bags = packed._replace(offsets=offsets, lengths=lengths)
                batch = gather_batch(bags, padded_length, self.sub_bag_size, key)
                batch = _standardize_batch(batch, standardizer)
                return self._update_state(state, batch, targets, hyperparameters, key)

            def train_or_skip_step(state: TrainState, step: Any) -> tuple[TrainState, jax.Array]:
                # A run with fewer patients than the largest run is padded with empty steps.
                _, lengths, _ = step
                return jax.lax.cond(lengths.any(), train_step, lambda *_: (state, 0.0), state, step)

            if self.is_stepwise:
                state, loss = train_step(state, _squeeze_tree(steps))
                return state, loss[None]
            return jax.lax.scan(train_or_skip_step, state, steps)

        steps = (packed.offsets, packed.lengths, targets)
        arguments = (states, standardizers, hyperparameters, steps)
        if self.is_stepwise:
            return jax.tree.map(lambda leaf: leaf[None], train_run(*_squeeze_tree(arguments)))
        return _map_runs(train_run, self.vectorized, *arguments)

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def compute_validation_risks(
        self,
        variables: Any,
        standardizers: FeatureStandardizer,
        packed: PackedBags,
        padded_length: int,
    ) -> Float[Array, "run step bag"]:
        def validate_run(variables: Any, standardizer: FeatureStandardizer, steps: Any) -> Any:
            def validate_step(ranges: Any) -> jax.Array:
                bags = packed._replace(offsets=ranges[0], lengths=ranges[1])
                batch = gather_batch(bags, padded_length, self.validation_size)
                batch = _standardize_batch(batch, standardizer)
                outputs = _evaluate_network(self.network, variables, batch, not self.vectorized)
                return _get_risks(outputs, batch)

            return jax.lax.map(validate_step, steps)

        steps = (packed.offsets, packed.lengths)
        return _map_runs(validate_run, self.vectorized, variables, standardizers, steps)


@functools.partial(jax.jit, donate_argnums=0)
@functools.partial(jax.vmap, in_axes=(0, 0, None, 0, 0, 0))
def update_best_checkpoint(
    best: BestCheckpoint,
    variables: Any,
    epoch_index: Any,
    risks: Float[Array, "step patient"],
    outcomes: Outcomes,
    patient_mask: Bool[Array, "step patient"],
) -> tuple[BestCheckpoint, Float[Array, ""]]:
    """Returns each run's best checkpoint after this epoch, and this epoch's validation C-index."""
    risks, outcomes, patient_mask = jax.tree.map(jnp.ravel, (risks, outcomes, patient_mask))
    c_index = compute_c_index(risks, outcomes, where=patient_mask)
    candidate = BestCheckpoint(variables, epoch_index, c_index)
    return optax.tree.where(c_index > best.c_index, candidate, best), c_index
