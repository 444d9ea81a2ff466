import flax.linen as nn
import jax
import numpy as np
import pytest

from dcmil_jax.survival.dense_layers import use_fast_dense_layers


@pytest.mark.parametrize("use_bias", [False, True])
def test_fast_layer_has_equal_values_and_gradients(use_bias):
    layer = nn.Dense(64, use_bias=use_bias)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((2048, 512), np.float32)
    shapes = {"kernel": (512, 64)} | ({"bias": (64,)} if use_bias else {})
    params = {name: rng.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()}

    def lower_gradient(is_cpu):
        def compute_loss(params, rows):
            with use_fast_dense_layers(is_cpu):
                return jax.numpy.sin(layer.apply({"params": params}, rows)).sum()

        return jax.jit(jax.value_and_grad(compute_loss, (0, 1))).lower(params, rows)

    fast, plain = lower_gradient(True), lower_gradient(False)
    assert "convolution" in fast.as_text() and "convolution" not in plain.as_text()
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, 1e-4, 1e-3),
        fast.compile()(params, rows),
        plain.compile()(params, rows),
    )
