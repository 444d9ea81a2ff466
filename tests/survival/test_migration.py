"""The conversion that no stored format 1 model covers: WSISA's CNN on pixels."""

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dcmil_jax.models.baselines.instance_networks import WSISATileNetwork
from dcmil_jax.survival.migration import convert_format1_weights


def extract_windows(images, size, stride, padding=0):
    padded = np.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    return np.moveaxis(windows, 3, -1).reshape(*windows.shape[:3], -1)


def test_dense_layers_on_windows_become_equal_convolutions():
    rng = np.random.default_rng(0)
    shapes = [(7 * 7 * 3, 32), (5 * 5 * 32, 32), (3 * 3 * 32, 32), (32, 32), (32, 1)]
    params = {
        f"Dense_{index}": {
            "kernel": rng.normal(size=(1, *shape)) / np.sqrt(shape[0]),
            "bias": rng.normal(size=(1, shape[1])) / 10,
        }
        for index, shape in enumerate(shapes)
    }

    def apply_layer(index, x):
        layer = params[f"Dense_{index}"]
        return np.maximum(x @ layer["kernel"][0] + layer["bias"][0], 0)

    images = rng.normal(size=(2, 50, 50, 3))
    x = apply_layer(0, extract_windows(images, 7, 3))
    x = x[:, :14, :14].reshape(-1, 7, 2, 7, 2, 32).max((2, 4))
    x = apply_layer(1, extract_windows(x, 5, 2, padding=2))
    expected = apply_layer(3, apply_layer(2, extract_windows(x, 3, 2, padding=1)).max((1, 2)))

    weights = {
        "variables": {"params": params},
        "mean": np.zeros(1),
        "std": np.ones(1),
        "share": [1],
    }
    weights["front"] = {"nearest": {}, "networks": {"4": dict(weights)}}
    (state,) = convert_format1_weights("wsisa", weights).states
    variables = state["preprocessor"]["networks"]["4"]["variables"]
    score_tiles = jax.jit(WSISATileNetwork().apply, static_argnames="method")
    actual, _ = score_tiles(variables, images.reshape(2, -1), method="score_tiles")
    np.testing.assert_allclose(actual, expected, atol=1e-4)
