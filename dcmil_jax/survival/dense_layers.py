"""Faster matrix products for wide `nn.Dense` layers on CPU.

XLA (JAX 0.12) runs a `dot` of many wide rows at about two thirds of the speed of the equivalent
1x1 convolution, in both the forward pass and the kernel's gradient.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_MIN_ROW_COUNT = 2048
_MIN_INPUT_DIM = 512
_MIN_OUTPUT_DIM = 64


def _convolve_rows(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(
        rows[None], kernel[None], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC")
    )[0]


@jax.custom_vjp
def _multiply_matrices(
    rows: Float[Array, "row input"], kernel: Float[Array, "input output"]
) -> Float[Array, "row output"]:
    return _convolve_rows(rows, kernel)


def _compute_gradients(operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> Any:
    """Transposes only narrow matrices. The default gradient would transpose `rows`."""
    rows, kernel = operands
    return _convolve_rows(cotangent, kernel.T), _convolve_rows(cotangent.T, rows).T


_multiply_matrices.defvjp(
    lambda *operands: (_convolve_rows(*operands), operands), _compute_gradients
)


def _intercept_dense(
    method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any], context: Any
) -> Any:
    layer = context.module
    if type(layer) is nn.Dense and context.method_name == "__call__" and len(arguments) == 1:
        rows = arguments[0]
        kernel: Any = layer.get_variable("params", "kernel")
        if (
            isinstance(kernel, jax.Array)
            and rows.ndim == 2
            and len(rows) >= _MIN_ROW_COUNT
            and kernel.shape[0] >= _MIN_INPUT_DIM
            and kernel.shape[1] >= _MIN_OUTPUT_DIM
            and rows.dtype == kernel.dtype == jnp.float32
            and (layer.dtype, layer.dot_general, layer.dot_general_cls) == (None, None, None)
        ):
            return _multiply_matrices(rows, kernel) + layer.get_variable("params", "bias", 0)
    return method(*arguments, **keywords)


def use_fast_dense_layers(is_cpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Within this context, if `is_cpu`, wide layers give the same results up to rounding."""
    return nn.intercept_methods(_intercept_dense) if is_cpu else contextlib.nullcontext()
