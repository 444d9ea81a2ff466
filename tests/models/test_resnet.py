import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dcmil_jax.models import ResNet, resnet
from tests.models.test_convolution import compute_reference_convolution, compute_reference_max_pool


def draw_variables(module, *inputs, **options):
    """Returns random variables for `module`, with non-trivial batch norm, without compiling."""
    rng = np.random.default_rng(0)

    def draw_leaf(path, leaf):
        if path[-1].key == "kernel":
            values = rng.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        elif path[-1].key in ("scale", "var"):
            values = rng.uniform(0.5, 1.5, leaf.shape)
        else:
            values = rng.normal(0, 0.1, leaf.shape)
        return values.astype(np.float32)

    shapes = jax.eval_shape(functools.partial(module.init, **options), jax.random.key(0), *inputs)
    return jax.tree.map_with_path(draw_leaf, shapes)


@jax.jit
def apply_reference_resnet18(variables, pixels):
    """ResNet-18 without the space-to-depth stem and without folded batch norm."""

    def apply_conv_norm(x, path, stride=1):
        params, statistics = variables["params"], variables["batch_stats"]
        for name in path.split("/"):
            params, statistics = params[name], statistics[name]
        x = compute_reference_convolution(x, params["kernel"], stride)
        x = (x - statistics["norm"]["mean"]) / jnp.sqrt(statistics["norm"]["var"] + 1e-5)
        return x * params["norm"]["scale"] + params["norm"]["bias"]

    x = (pixels / 255 - jnp.array(resnet.IMAGENET_MEAN)) / jnp.array(resnet.IMAGENET_STD)
    x = jax.nn.relu(apply_conv_norm(x, "stem/conv1", stride=2))
    x = compute_reference_max_pool(x)
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            path, stride = f"stage{stage}/block{block}", 2 if stage > 1 and block == 0 else 1
            y = jax.nn.relu(apply_conv_norm(x, f"{path}/conv1", stride))
            shortcut = apply_conv_norm(x, f"{path}/shortcut", stride) if stride == 2 else x
            x = jax.nn.relu(shortcut + apply_conv_norm(y, f"{path}/conv2"))
    return x.mean((1, 2))


@pytest.mark.parametrize("size", [226, 299])
def test_resnet_equals_the_reference_at_sizes_that_do_not_halve_evenly(size):
    pixels = np.random.default_rng(1).integers(0, 256, (1, size, size, 3), np.uint8)
    network = ResNet("resnet18")
    variables = draw_variables(network, pixels)
    actual = jax.jit(network.apply)(variables, pixels)
    assert actual.shape == (1, 512)
    np.testing.assert_allclose(actual, apply_reference_resnet18(variables, pixels), atol=1e-4)


@pytest.mark.parametrize("pool", [False, True])
def test_training_layer_equals_flax_batch_norm_also_with_negative_scales(pool):
    images = jnp.asarray(np.random.default_rng(0).random((3, 8, 8, 2)))
    layer = resnet.ConvNorm(4, kernel_size=3, pool=pool)
    variables = draw_variables(layer, images, train=False)
    variables["params"]["norm"]["scale"] *= np.float32([1, -1, 1, -1])
    statistics = variables["batch_stats"]

    def apply_layer(params):
        y, state = layer.apply(variables | {"params": params}, images, True, mutable="batch_stats")
        return jnp.sin(y).sum(), state["batch_stats"]["norm"]

    def apply_reference(params):
        y, state = nn.BatchNorm(use_running_average=False, momentum=0.9).apply(
            {"params": params["norm"], "batch_stats": statistics["norm"]},
            compute_reference_convolution(images, params["kernel"], stride=1),
            mutable="batch_stats",
        )
        return jnp.sin(compute_reference_max_pool(y) if pool else y).sum(), state["batch_stats"]

    actual, expected = (
        jax.jit(jax.value_and_grad(function, has_aux=True))(variables["params"])
        for function in (apply_layer, apply_reference)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3), actual, expected)


def test_unknown_variant_raises_value_error():
    with pytest.raises(ValueError, match="`variant` is 'resnet19'"):
        ResNet("resnet19").init(jax.random.key(0), np.zeros((1, 8, 8, 3), np.uint8))
