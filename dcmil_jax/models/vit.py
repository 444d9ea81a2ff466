"""A vision transformer for inference: ViT, DINOv2 and the pathology models that derive from them.

>>> import jax
>>> import numpy as np
>>> network = ViT(input_px=32, width=8, depth=2, head_count=2, mlp_dim=16, pooling="class_mean")
>>> pixels = np.zeros((3, 32, 32, 3), np.uint8)
>>> features, _ = jax.eval_shape(network.init_with_output, jax.random.key(0), pixels)
>>> features.shape
(3, 16)
"""

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from dcmil_jax.models.resnet import IMAGENET_MEAN, IMAGENET_STD

_BLOCK_FIELDS = (
    *("head_count", "mlp_dim", "has_swiglu", "has_layer_scale"),
    *("epsilon", "dtype", "has_fused_attention"),
)
_LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)
_FLOAT32_PRODUCT = functools.partial(jax.lax.dot_general, preferred_element_type=jnp.float32)


def compute_attention(
    query: Float[Array, "tile query head channel"],
    key: Float[Array, "tile token head channel"],
    value: Float[Array, "tile token head channel"],
    is_fused: bool,
) -> Float[Array, "tile query head channel"]:
    """Scaled dot-product attention with float32 logits. `is_fused` selects cuDNN's kernel."""
    if is_fused:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    # On a CPU, `dot_product_attention` copies the probabilities and takes 1.4 times as long.
    query, key, value = (array.swapaxes(1, 2) for array in (query, key, value))
    query *= query.shape[-1] ** -0.5
    logits = jnp.matmul(query, key.swapaxes(2, 3), preferred_element_type=jnp.float32)
    return (nn.softmax(logits).astype(value.dtype) @ value).swapaxes(1, 2)


class TransformerBlock(nn.Module):
    """A pre-norm block. It returns `(tokens, None)`, as `nn.scan` requires.

    Only the matrix products run in `dtype`. The residual stream, the terms that are added to it and
    the layer norms are float32, because large models have activations beyond float16's range there.
    """

    head_count: int
    mlp_dim: int
    has_swiglu: bool
    has_layer_scale: bool
    epsilon: float
    dtype: Any
    has_fused_attention: bool
    query_count: int | None = None
    """Only this many leading tokens are computed and returned. None is all."""

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "tile token width"]
    ) -> tuple[Float[Array, "tile query width"], None]:
        tile_count, token_count, width = tokens.shape
        create_dense = functools.partial(nn.Dense, dtype=self.dtype, param_dtype=self.dtype)

        def add_projection(tokens: jax.Array, inputs: jax.Array, name: str) -> jax.Array:
            update = create_dense(width, dot_general=_FLOAT32_PRODUCT, name=f"{name}_out")(inputs)
            if self.has_layer_scale:
                update *= self.param(f"{name}_scale", nn.initializers.ones, (width,))
            return tokens + update

        hidden = _LayerNorm(self.epsilon, name="attention_norm")(tokens)
        hidden = create_dense(3 * width, name="attention_in")(hidden)
        hidden = hidden.reshape(tile_count, token_count, 3 * self.head_count, -1)
        query, key, value = jnp.split(hidden, 3, axis=2)
        query, tokens = query[:, : self.query_count], tokens[:, : self.query_count]
        hidden = compute_attention(query, key, value, self.has_fused_attention)
        tokens = add_projection(tokens, hidden.reshape(tokens.shape), "attention")

        hidden = _LayerNorm(self.epsilon, name="mlp_norm")(tokens)
        hidden = create_dense((1 + self.has_swiglu) * self.mlp_dim, name="mlp_in")(hidden)
        hidden = hidden.astype(jnp.float32)
        if self.has_swiglu:
            gate, hidden = jnp.split(hidden, 2, axis=-1)
            hidden *= nn.silu(gate)
        else:
            hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)
        return add_projection(tokens, hidden, "mlp"), None


class ViT(nn.Module):
    """Maps square RGB tiles of any size to float32 features. The defaults are ViT-B/16.

    All blocks but the last have stacked parameters and run under `nn.scan`, so the compilation time
    does not depend on `depth`.
    """

    input_px: int = 224
    """Each tile is resized to `input_px + 2 * margin_px`, and cropped to this size."""
    margin_px: int = 0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    """Of each color channel, on the scale 0 to 1."""
    std: tuple[float, ...] = IMAGENET_STD
    patch_px: int = 16
    width: int = 768
    depth: int = 12
    head_count: int = 12
    mlp_dim: int = 3072
    """The input dimension of each MLP's second layer."""
    has_swiglu: bool = False
    has_layer_scale: bool = False
    register_count: int = 0
    epsilon: float = 1e-6
    pooling: Literal["class", "class_mean", "mean"] = "class"
    """The normalized class token; that and the mean of the normalized patch tokens, concatenated;
    or the normalized mean of the patch tokens."""
    dtype: Any = jnp.float32
    """Of the blocks' dense layers and attention."""
    has_fused_attention: bool = False
    """Needs a 16-bit `dtype`, and an NVIDIA GPU of compute capability 8.0 or later."""

    @property
    def grid_size(self) -> int:
        return self.input_px // self.patch_px

    @property
    def token_count(self) -> int:
        return 1 + self.register_count + self.grid_size**2

    @property
    def feature_dim(self) -> int:
        return self.width * (2 if self.pooling == "class_mean" else 1)

    @property
    def parameter_count(self) -> int:
        """Counts the blocks' matrices, which are nearly all parameters."""
        return self.depth * self.width * (4 * self.width + (2 + self.has_swiglu) * self.mlp_dim)

    @property
    def flops_per_tile(self) -> int:
        """Counts the blocks' matrix products, with two operations for each multiply-add."""
        attention_count = 2 * self.depth * self.token_count * self.width
        return 2 * self.token_count * (self.parameter_count + attention_count)

    @nn.compact
    def __call__(
        self, pixels: UInt8[Array | np.ndarray, "tile size size 3"]
    ) -> Float[Array, "tile feature"]:
        tokens = self._embed_pixels(pixels)
        options = {name: getattr(self, name) for name in _BLOCK_FIELDS}
        if self.depth > 1:
            blocks = nn.scan(
                TransformerBlock,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=self.depth - 1,
            )
            tokens, _ = blocks(**options, name="blocks")(tokens)
        if self.pooling == "class":  # The last block's other tokens would be discarded.
            options |= {"query_count": 1, "has_fused_attention": False}
        tokens, _ = TransformerBlock(**options, name="last_block")(tokens)
        norm, patch_start = _LayerNorm(self.epsilon, name="norm"), 1 + self.register_count
        if self.pooling == "mean":
            return norm(tokens[:, patch_start:].mean(1))
        tokens = norm(tokens)
        if self.pooling == "class":
            return tokens[:, 0]
        return jnp.concatenate([tokens[:, 0], tokens[:, patch_start:].mean(1)], axis=1)

    def _embed_pixels(self, pixels: Any) -> jax.Array:
        """Returns the class token, the registers and the patch tokens, in that order."""
        tile_count, grid_size, patch_px = len(pixels), self.grid_size, self.patch_px
        images, resized_px = jnp.asarray(pixels, jnp.float32), self.input_px + 2 * self.margin_px
        if images.shape[1] != resized_px:
            shape = (tile_count, resized_px, resized_px, 3)
            images = jax.image.resize(images, shape, self.interpolation).clip(0, 255)
        crop = slice(self.margin_px, self.margin_px + grid_size * patch_px)
        images = (images[:, crop, crop] / 255 - jnp.array(self.mean)) / jnp.array(self.std)
        patches = images.reshape(tile_count, grid_size, patch_px, grid_size, 3 * patch_px)
        patches = patches.swapaxes(2, 3).reshape(tile_count, grid_size**2, -1)
        initializer = nn.initializers.normal(0.02)
        tokens = nn.Dense(self.width, name="patch_embedding")(patches)
        tokens += self.param("position_embedding", initializer, tokens.shape[1:])
        prefix = self.param("prefix_tokens", initializer, (1 + self.register_count, self.width))
        return jnp.concatenate([jnp.broadcast_to(prefix, (tile_count, *prefix.shape)), tokens], 1)
