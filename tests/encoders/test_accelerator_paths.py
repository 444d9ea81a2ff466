"""Code that only accelerators select, executed on the CPU."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from dcmil_jax.runtime.mesh import DeviceMesh
from tests.encoders.fixtures import create_batch, create_steps


def train_one_step(dtype=jnp.float32, loss_weight=1.0):
    """Returns the initial parameters and the state after one step on all devices."""
    steps, mesh = create_steps(1, train_whole_module=True), DeviceMesh.create_global_mesh()
    steps = dataclasses.replace(steps, branch=steps.branch.clone(dtype=dtype))
    initial_state, constants = jax.device_get(steps.initialize_state(np.uint32(1), None, 1e-5, 0.0))
    batch = create_batch(1)
    batch = batch._replace(loss_weights=batch.loss_weights * np.float32(loss_weight))
    state, _ = steps.train_batch(
        *mesh.replicate_tree((initial_state, constants)), mesh.shard_batch(batch), np.float32(0.01)
    )
    return initial_state.trainable_variables["params"], state


def get_gradient(state):
    """After one step, Adam's first moment is a tenth of the gradient."""
    first_moment = jax.device_get(optax.tree.get(state.optimizer_state, "mu"))
    return 10 * np.asarray(ravel_pytree(first_moment)[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_reduced_precision_gradient_approximates_float32(dtype):
    # At this loss weight, unscaled float16 gradients underflow.
    expected = get_gradient(train_one_step(loss_weight=1e-6)[1])
    _, state = train_one_step(dtype, loss_weight=1e-6)
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(state.trainable_variables))
    error = np.linalg.norm(get_gradient(state) - expected) / np.linalg.norm(expected)
    assert 0 < error < {jnp.bfloat16: 0.7, jnp.float16: 0.2}[dtype]


def test_float16_overflow_skips_the_step_and_halves_the_loss_scale():
    initial_params, state = train_one_step(jnp.float16, loss_weight=1e6)
    jax.tree.map(np.testing.assert_array_equal, state.trainable_variables["params"], initial_params)
    assert state.loss_scale.scale == 2**15


def test_gradient_on_four_devices_equals_one_device(tmp_path):
    script = (
        f"from {__name__} import *\n"
        "assert jax.device_count() == 4\n"
        "np.save(sys.argv[1], get_gradient(train_one_step()[1]))"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "gradient.npy"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    expected = get_gradient(train_one_step()[1])
    error = np.linalg.norm(np.load(tmp_path / "gradient.npy") - expected)
    assert error < 1e-3 * np.linalg.norm(expected)
