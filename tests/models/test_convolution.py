import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dcmil_jax.models import convolution


def compute_reference_convolution(x, kernel, stride):
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def compute_reference_max_pool(x):
    return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))


def assert_equal_with_gradients(function, reference, *arguments):
    def evaluate(function, arguments):
        outputs, compute_gradients = jax.vjp(function, *arguments)
        cotangent = jnp.asarray(np.random.default_rng(1).normal(size=outputs.shape))
        return outputs, *compute_gradients(cotangent)

    actual_arrays, expected_arrays = (
        jax.jit(evaluate, static_argnums=0)(item, arguments) for item in (function, reference)
    )
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("convolve", "shape", "kernel_size", "stride"),
    [
        (convolution.convolve_on_accelerator, (2, 13, 10, 3), 7, 2),
        (convolution.convolve_on_cpu, (2, 13, 10, 3), 7, 2),
        (convolution.convolve_on_cpu, (6, 40, 36, 4), 3, 1),
        (convolution.convolve_on_cpu, (2, 8, 13, 64), 3, 1),
        (convolution.convolve_on_cpu, (2, 5, 6, 4), 3, 2),
        (convolution.convolve_on_cpu, (2, 2, 2, 4), 3, 1),
        (convolution.convolve_on_cpu, (2, 5, 5, 4), 1, 2),
    ],
)
def test_convolution_and_its_gradients_equal_the_reference(
    convolve, shape, kernel_size, stride, monkeypatch
):
    monkeypatch.setattr(convolution, "_MIN_MATMUL_GRADIENT_SIZE", 0)
    rng = np.random.default_rng(0)
    assert_equal_with_gradients(
        functools.partial(convolve, stride=stride),
        functools.partial(compute_reference_convolution, stride=stride),
        rng.random(shape, np.float32),
        rng.random((kernel_size, kernel_size, shape[-1], 5), np.float32),
    )


@pytest.mark.parametrize("shape", [(2, 8, 6, 3), (2, 7, 9, 3)])
def test_max_pool_and_its_gradient_equal_the_reference_with_ties(shape):
    images = np.random.default_rng(0).integers(-4, 0, shape).astype(np.float32)
    assert_equal_with_gradients(convolution.max_pool_images, compute_reference_max_pool, images)


@pytest.mark.parametrize(("platform", "channel_count"), [("cpu", 12), ("cuda", 16), ("tpu", 16)])
def test_stem_pads_its_channels_only_on_accelerators(platform, channel_count):
    convolve = jax.jit(functools.partial(convolution.convolve_images, stride=2))
    traced = convolve.trace(np.zeros((1, 8, 8, 3), "f"), np.zeros((7, 7, 3, 5), "f"))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    (operation,) = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert f"tensor<4x4x{channel_count}x5xf32>" in operation
