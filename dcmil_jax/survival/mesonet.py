"""MesoNet (Courtiol et al., 2019): a network on the codes of an autoencoder."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.models.baselines.instance_networks import CODE_DIM, Autoencoder, MesoNet
from dcmil_jax.survival import reduction
from dcmil_jax.survival.interface import TrainingRun
from dcmil_jax.survival.network_model import create_baseline_defaults
from dcmil_jax.survival.preprocessing import PreprocessedModel

_AUTOENCODER_EPOCH_COUNT = 3
_AUTOENCODER_BATCH_SIZE = 128
_OPTIMIZER = optax.adam(1e-3)


@jax.jit
def _initialize_autoencoder(seed: jax.Array, instances: jax.Array) -> tuple[Any, Any]:
    variables = Autoencoder().init(jax.random.key(seed, impl="unsafe_rbg"), instances)
    return variables, _OPTIMIZER.init(variables)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _update_autoencoder(
    variables: Any, optimizer_state: Any, instances: jax.Array
) -> tuple[Any, Any]:
    def compute_loss(variables: Any) -> jax.Array:
        reconstruction: Any = Autoencoder().apply(variables, instances)
        return optax.squared_error(reconstruction, instances).mean()

    updates, optimizer_state = _OPTIMIZER.update(jax.grad(compute_loss)(variables), optimizer_state)
    return optax.apply_updates(variables, updates), optimizer_state


def _fit_encoder(bags: BagDataset, seed: int) -> reduction.AffineMap:
    """Trains an autoencoder on a sample of `bags`, and returns its first layer."""
    instances, standardizer = reduction.sample_standardized_instances(bags)
    step_count = _AUTOENCODER_EPOCH_COUNT * -(-len(instances) // _AUTOENCODER_BATCH_SIZE)
    rng = np.random.default_rng(seed)
    variables, optimizer_state = _initialize_autoencoder(rng.integers(2**31), instances[:1])
    for indices in rng.integers(len(instances), size=(step_count, _AUTOENCODER_BATCH_SIZE)):
        variables, optimizer_state = _update_autoencoder(
            variables, optimizer_state, instances[indices]
        )
    encoder = jax.device_get(variables["params"]["encoder"])
    return reduction.compose_with_standardizer(encoder, standardizer)


class MesoNetModel(PreprocessedModel):
    """The preprocessor is the affine map of the autoencoder's first layer."""

    default_hyperparameters = create_baseline_defaults(
        optimizer="adamw", learning_rate=1e-3, weight_decay=0.0, batch_size=16, epochs=30
    )

    def fit_preprocessors(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[reduction.AffineMap]:
        return [_fit_encoder(bags.select(run.train.bag_indices), run.seed) for run in runs]

    def transform_bags(self, preprocessor: reduction.AffineMap, bags: BagDataset) -> BagDataset:
        def read_codes(index: int) -> np.ndarray:
            return reduction.apply_affine_map(preprocessor, bags.read_bag(index)).clip(min=0)

        return BagDataset(
            lengths=bags.lengths,
            feature_dim=CODE_DIM,
            dtype=np.dtype("float32"),
            read_bag=read_codes,
            runtime=bags.runtime,
        )

    def create_network(self, transformed_bags: BagDataset) -> MesoNet:
        return MesoNet()
