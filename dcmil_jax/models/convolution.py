"""Convolution and max pooling with PyTorch's padding, in the forms that XLA runs fastest.

Each function equals its stock counterpart in value and gradient.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Images = Float[Array, "tile _height _width _channel"]
Kernel = Float[Array, "_size _size _input _output"]

_MIN_WINOGRAD_CHANNEL_COUNT = 64
"""With fewer channels, the transforms take longer than the multiplications that they save."""
_WINOGRAD_POINTS = np.array([0, 1, -1, 0.5, -2])
"""With infinity, the 6 points at which F(4x4, 3x3) evaluates its polynomials."""
_MIN_MATMUL_GRADIENT_SIZE = 2**19
"""For an input of fewer values, XLA's kernel gradient is as fast, and compiles faster."""
_GRADIENT_CHUNK_PIXEL_COUNT = 512
"""The pixels in each product of `_compute_kernel_gradient`, so that its operands stay in cache."""


def convolve_images(x: Images, kernel: Kernel, stride: int) -> Images:
    """Convolves in the dtype of `x`, with zero padding of half the kernel size on every side."""
    return jax.lax.platform_dependent(
        x,
        kernel.astype(x.dtype),
        cpu=functools.partial(convolve_on_cpu, stride=stride),
        default=functools.partial(convolve_on_accelerator, stride=stride),
    )


def convolve_on_accelerator(x: Images, kernel: Kernel, stride: int) -> Images:
    if _is_rgb_stem(kernel, stride):
        # Tensor cores need a multiple of 8 channels.
        return _convolve(*_stack_pixel_blocks(x, kernel, channel_count=16))
    return _convolve(x, kernel, stride)


def convolve_on_cpu(x: Images, kernel: Kernel, stride: int) -> Images:
    if _is_rgb_stem(kernel, stride):
        x, kernel = _stack_pixel_blocks(x, kernel, channel_count=12)
    elif stride > 1 or not 1 < len(kernel) <= x.shape[1]:
        return _convolve_by_matmul(x, kernel, stride)
    elif len(kernel) == 3 and x.shape[-1] >= _MIN_WINOGRAD_CHANNEL_COUNT and x.dtype == jnp.float32:
        return _convolve_by_winograd(x, kernel)
    if x.size < _MIN_MATMUL_GRADIENT_SIZE:
        return _convolve(x, kernel)
    return _convolve_with_matmul_gradient(x, kernel)


def _is_rgb_stem(kernel: Kernel, stride: int) -> bool:
    return kernel.shape[:3] == (7, 7, 3) and stride == 2


def _get_padding(kernel_size: int) -> tuple[int, int]:
    return kernel_size // 2, (kernel_size - 1) // 2


def _convolve(x: Images, kernel: Kernel, stride: int = 1) -> Images:
    padding, layouts = [_get_padding(len(kernel))] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layouts
    )


def _convolve_by_matmul(x: Images, kernel: Kernel, stride: int) -> Images:
    """Computes a convolution as one matrix product (im2col)."""
    _, height, width, _ = x.shape
    padding, offsets = _get_padding(len(kernel)), range(len(kernel))
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
    taps = [x[:, i : i + height : stride, j : j + width : stride] for i in offsets for j in offsets]
    matrix = kernel.reshape(-1, kernel.shape[-1])
    product = jnp.concatenate(taps, axis=-1).reshape(-1, len(matrix)) @ matrix
    return product.reshape(*taps[0].shape[:3], -1)


def _convolve_by_winograd(x: Images, kernel: Kernel) -> Images:
    """Computes each 4x4 block of a 3x3 convolution with 36 products in place of 144.

    This is F(4x4, 3x3) of Lavin and Gray (2016). Its relative error in float32 is about 1e-6.
    """

    def get_evaluation_matrix(coefficient_count: int) -> np.ndarray:
        powers = np.vander(_WINOGRAD_POINTS, coefficient_count, increasing=True)
        matrix = np.vstack([powers, np.eye(coefficient_count)[-1]])
        return np.kron(matrix, matrix)

    tile_count, height, width, channel_count = x.shape
    row_count, column_count = math.ceil(height / 4), math.ceil(width / 4)
    x = jnp.pad(x, ((0, 0), (1, 3 + -height % 4), (1, 3 + -width % 4), (0, 0)))
    blocks = x.reshape(tile_count, row_count + 1, 4, column_count + 1, 4, channel_count)
    blocks = blocks.transpose(2, 4, 0, 1, 3, 5)
    # Each 6x6 patch is a block and the first 2 rows and columns of the following blocks.
    patches = jnp.concatenate([blocks[:, :, :, :-1], blocks[:2, :, :, 1:]], axis=0)
    patches = jnp.concatenate([patches[:, :, :, :, :-1], patches[:, :2, :, :, 1:]], axis=1)
    inputs = jnp.matmul(np.linalg.inv(get_evaluation_matrix(6)).T, patches.reshape(36, -1))
    weights = jnp.matmul(get_evaluation_matrix(3), kernel.reshape(9, -1))
    products = inputs.reshape(36, -1, channel_count) @ weights.reshape(36, channel_count, -1)
    blocks = jnp.matmul(get_evaluation_matrix(4).T, products.reshape(36, -1))
    blocks = blocks.reshape(4, 4, tile_count, row_count, column_count, -1)
    y = blocks.transpose(2, 3, 0, 4, 1, 5).reshape(tile_count, 4 * row_count, 4 * column_count, -1)
    return y[:, :height, :width]


def _stack_pixel_blocks(x: Images, kernel: Kernel, channel_count: int) -> tuple[Images, Kernel]:
    """Rewrites a 7x7 stride-2 convolution of RGB images as a 4x4 convolution of 2x2 pixel blocks.

    The 12 channels of a block are zero-padded to `channel_count`.
    """

    def stack_blocks(images: jax.Array) -> jax.Array:
        image_count, height, width, _ = images.shape
        blocks = images.reshape(image_count, height // 2, 2, width // 2, 6).swapaxes(2, 3)
        blocks = blocks.reshape(image_count, height // 2, width // 2, 12)
        return jnp.pad(blocks, ((0, 0), (0, 0), (0, 0), (0, channel_count - 12)))

    # An odd side gains one row or column of the zeros that the convolution pads with anyway.
    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))
    filters = jnp.pad(jnp.moveaxis(kernel, 3, 0), ((0, 0), (1, 0), (1, 0), (0, 0)))
    return stack_blocks(x), jnp.moveaxis(stack_blocks(filters), 0, 3)


@jax.custom_vjp
def _convolve_with_matmul_gradient(x: Images, kernel: Kernel) -> Images:
    return _convolve(x, kernel)


def _compute_convolution_gradients(
    inputs: tuple[Images, Kernel], cotangent: Images
) -> tuple[Images, Kernel]:
    x, kernel = inputs
    (x_gradient,) = jax.linear_transpose(lambda x: _convolve(x, kernel), x)(cotangent)
    return x_gradient, _compute_kernel_gradient(x, cotangent, len(kernel))


_convolve_with_matmul_gradient.defvjp(
    lambda x, kernel: (_convolve(x, kernel), (x, kernel)), _compute_convolution_gradients
)


def _compute_kernel_gradient(x: Images, cotangent: Images, size: int) -> Kernel:
    """Multiplies `size` column shifts of `x` by `size` row shifts of `cotangent`.

    That gives all taps of the kernel from `size` copies of each, where im2col needs `size**2`.
    """
    tile_count, height, width, channel_count = x.shape
    padding, row_count = _get_padding(size), tile_count * height
    cotangent_rows = cotangent.reshape(row_count, width, -1)

    def read_shifted_rows(indices: jax.Array, shift: int) -> jax.Array:
        is_inside = (indices % height + shift >= 0) & (indices % height + shift < height)
        rows = cotangent_rows.at[indices + shift].get(mode="clip")
        return jnp.where(is_inside[:, None, None], rows, 0)

    def add_chunk(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rows, indices = jnp.pad(chunk[0], ((0, 0), padding, (0, 0))), chunk[1]
        left = jnp.concatenate([rows[:, j : j + width] for j in range(size)], axis=-1)
        right = jnp.concatenate(
            [read_shifted_rows(indices, i - padding[1]) for i in range(size)], -1
        )
        left, right = (matrix.reshape(-1, matrix.shape[-1]) for matrix in (left, right))
        return total + jnp.matmul(left.T, right, preferred_element_type=total.dtype), None

    chunk_size = math.gcd(row_count, 2 ** (_GRADIENT_CHUNK_PIXEL_COUNT // width // 2).bit_length())
    product, _ = jax.lax.scan(
        add_chunk,
        jnp.zeros((size * channel_count, size * cotangent.shape[-1]), jnp.float32),
        (
            x.reshape(-1, chunk_size, width, channel_count),
            jnp.arange(row_count).reshape(-1, chunk_size),
        ),
    )
    return (
        product.reshape(size, channel_count, size, -1).transpose(2, 0, 1, 3)[::-1].astype(x.dtype)
    )


def max_pool_images(x: Images) -> Images:
    """A 3x3 max pool with stride 2 and padding 1."""
    odd_sides = ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0))
    return _max_pool_even_images(jnp.pad(x, odd_sides, constant_values=-jnp.inf))


def _list_pooling_taps(x: Images) -> list[jax.Array]:
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)), constant_values=-jnp.inf)
    return [x[:, i : i + height - 1 : 2, j : j + width - 1 : 2] for i in range(3) for j in range(3)]


@jax.custom_vjp
def _max_pool_even_images(x: Images) -> Images:
    padding = ((0, 0), (1, 0), (1, 0), (0, 0))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def _pool_and_find_taps(x: Images) -> tuple[Images, jax.Array]:
    """Returns the maxima, and for each the index of the first of its 9 taps that attains it."""
    maxima, *other_taps = _list_pooling_taps(x)
    tap_indices = jnp.zeros(maxima.shape, jnp.int8)
    for tap_index, tap in enumerate(other_taps, 1):
        tap_indices = jnp.where(tap > maxima, tap_index, tap_indices)
        maxima = jnp.maximum(tap, maxima)
    return maxima, tap_indices


def _compute_pooling_gradient(tap_indices: jax.Array, cotangent: Images) -> tuple[Images]:
    """Each 2x2 block of pixels gathers from the 4 windows that overlap it, without a scatter."""
    tile_count, height, width, channel_count = cotangent.shape
    padding = ((0, 0), (0, 1), (0, 1), (0, 0))
    tap_indices, cotangent = (
        jnp.pad(array, padding)[:, :, None, :, None] for array in (tap_indices, cotangent)
    )
    terms = []
    for i, j in itertools.product(range(2), repeat=2):
        rows = jnp.arange(2, dtype=jnp.int8).reshape(2, 1, 1, 1) + 1 - 2 * i
        columns = jnp.arange(2, dtype=jnp.int8).reshape(2, 1) + 1 - 2 * j
        block_taps = jnp.where((rows >= 0) & (columns >= 0), 3 * rows + columns, -1)
        window = np.s_[:, i : i + height, :, j : j + width]
        terms.append(jnp.where(tap_indices[window] == block_taps, cotangent[window], 0))
    return (sum(terms[1:], terms[0]).reshape(tile_count, 2 * height, 2 * width, channel_count),)


_max_pool_even_images.defvjp(_pool_and_find_taps, _compute_pooling_gradient)
