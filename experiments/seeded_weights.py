"""Deterministic weights and inputs for the authors' networks, for benchmarks and tests.

Each array depends only on its name, its shape and the seed. NumPy's legacy `RandomState` is frozen,
so the values are the same in every NumPy release.
"""

import zlib
from typing import Literal

import numpy as np

FEATURE_DIM = 768

type Shapes = dict[str, tuple[int, ...]]


def draw_normal(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns standard normal float32 values."""
    random_state = np.random.RandomState((zlib.crc32(name.encode()) + seed) % 2**32)
    return random_state.standard_normal(shape).astype(np.float32)


def draw_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns a He-initialized kernel or matrix in PyTorch's layout (output channels first)."""
    return draw_normal(name, shape, seed) * np.float32(np.sqrt(2 / np.prod(shape[1:])))


def draw_tiles(size: int, seed: int, count: int = 4) -> np.ndarray:
    """Returns uint8 RGB tiles (count, size, size, 3): 8x8 color blocks plus pixel noise.

    `size` must be a multiple of 8. The blocks are the same at every size.
    """
    blocks = draw_normal("coarse", (count, 8, 8, 3), seed).repeat(size // 8, 1).repeat(size // 8, 2)
    noise = draw_normal(f"noise{size}", (count, size, size, 3), seed)
    return np.clip(150 + 45 * blocks + 20 * noise, 0, 255).astype(np.uint8)


def draw_bag(instance_count: int, seed: int) -> np.ndarray:
    """Returns one patient's non-negative features (instance_count, `FEATURE_DIM`)."""
    return np.abs(draw_normal(f"bag{instance_count}", (instance_count, FEATURE_DIM), seed))


def create_state_dict(
    network: Literal["encoder", "survival"], seed: int = 0
) -> dict[str, np.ndarray]:
    """Returns the tensors that `dcmil import_reference` reads from the authors' checkpoint.

    Kernels and matrices are random, biases are zero, and every batch norm is the identity.
    """
    shapes = {"encoder": _get_encoder_shapes, "survival": _get_survival_shapes}[network]()
    return {
        name: draw_weight(name, shape, seed)
        if len(shape) > 1
        else np.full(shape, name.endswith(("weight", "running_var")), np.float32)
        for name, shape in shapes.items()
    }


def _get_encoder_shapes() -> Shapes:
    shapes: Shapes = {}
    for branch_index, branch in enumerate(("first_branch", "second_branch", "third_branch")):
        shapes |= _get_conv_norm_shapes(f"{branch}.b1.conv1", f"{branch}.b1.bn1", (64, 3, 7, 7))
        for stage, (input_dim, output_dim) in enumerate([(64, 64), (64, 128), (128, 256)], start=1):
            layer, kernel = f"{branch}.b1.layer{stage}", (output_dim, output_dim, 3, 3)
            shapes |= _get_block_shapes(f"{layer}.0", [(output_dim, input_dim, 3, 3), kernel])
            shapes |= _get_block_shapes(f"{layer}.1", [kernel, kernel])
            if input_dim != output_dim:
                shortcut = f"{layer}.0.downsample"
                shapes |= _get_conv_norm_shapes(
                    f"{shortcut}.0", f"{shortcut}.1", (output_dim, input_dim, 1, 1)
                )
        for module in range(2, branch_index + 2):
            for block in (0, 1):
                shapes |= _get_block_shapes(
                    f"{branch}.b{module}.layer.{block}",
                    [(128, 256, 1, 1), (128, 128, 3, 3), (256, 128, 1, 1)],
                )
        shapes |= _get_dense_shapes(f"{branch}.attention.0", 256, 32)
        shapes |= _get_dense_shapes(f"{branch}.attention.2", 32, 1)
        shapes |= _get_dense_shapes(f"{branch}.fc.0", 256 * (branch_index + 1), 2)
    return shapes


def _get_survival_shapes() -> Shapes:
    return {
        **_get_dense_shapes("linear.0", FEATURE_DIM, 128),
        **_get_norm_shapes("linear.1", 128),
        **_get_dense_shapes("attention.0", 128, 32),
        **_get_norm_shapes("attention.1", 32),
        **_get_dense_shapes("attention.3", 32, 1),
        **{f"Wa.{index}.weight": (32, 128) for index in range(3)},
        **_get_dense_shapes("linear_z.0", 3 * 32, 128),
        **_get_dense_shapes("fc.0", 128, 1),
    }


def _get_block_shapes(block: str, kernel_shapes: list[tuple[int, int, int, int]]) -> Shapes:
    shapes: Shapes = {}
    for index, kernel_shape in enumerate(kernel_shapes, start=1):
        shapes |= _get_conv_norm_shapes(f"{block}.conv{index}", f"{block}.bn{index}", kernel_shape)
    return shapes


def _get_conv_norm_shapes(conv: str, norm: str, kernel_shape: tuple[int, ...]) -> Shapes:
    return {f"{conv}.weight": kernel_shape, **_get_norm_shapes(norm, kernel_shape[0])}


def _get_norm_shapes(norm: str, channel_count: int) -> Shapes:
    tensor_names = ("weight", "bias", "running_mean", "running_var")
    return {f"{norm}.{name}": (channel_count,) for name in tensor_names}


def _get_dense_shapes(dense: str, input_dim: int, output_dim: int) -> Shapes:
    return {f"{dense}.weight": (output_dim, input_dim), f"{dense}.bias": (output_dim,)}
