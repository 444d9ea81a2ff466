"""Conversion of timm's and transformers' ViT checkpoints to the parameters of `ViT`.

A checkpoint that `ViT` cannot represent raises an `InputError` whose message completes a sentence
about it, as in "lacks the tensor norm.weight".
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from dcmil_jax.errors import InputError
from dcmil_jax.models.vit import ViT

_TRANSFORMERS_CLASS_TOKEN = "embeddings.cls_token"
# Each pattern of transformers' names is replaced with timm's name.
_TRANSFORMERS_RENAMINGS = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_UNUSED_NAME = re.compile(r"(embeddings\.)?mask_token|(head|pooler)\..*")
_DENSE_LAYERS = {"attention_out": "attn.proj", "mlp_in": "mlp.fc1", "mlp_out": "mlp.fc2"}
_NORM_LAYERS = {"attention_norm": "norm1", "mlp_norm": "norm2"}
_LAYER_SCALES = {"attention_scale": "ls1.gamma", "mlp_scale": "ls2.gamma"}


class ViTCheckpoint:
    """A checkpoint in either layout, under timm's tensor names. Tensors are read on demand."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], read_tensor: Callable[[str], np.ndarray]
    ) -> None:
        class_token_names = [name for name in shapes if name.endswith("cls_token")]
        if len(class_token_names) != 1:
            raise InputError(f"has {len(class_token_names)} tensors named cls_token, not 1")
        (name,) = class_token_names
        self._is_timm = not name.endswith(_TRANSFORMERS_CLASS_TOKEN)
        prefix = name.removesuffix("cls_token" if self._is_timm else _TRANSFORMERS_CLASS_TOKEN)
        self._stored_names = {
            self._rename_tensor(name.removeprefix(prefix)): name
            for name in shapes
            if name.startswith(prefix) and not _UNUSED_NAME.fullmatch(name.removeprefix(prefix))
        }
        self._shapes, self._read_stored_tensor = shapes, read_tensor
        self._unread_names = set(self._stored_names)

    def _rename_tensor(self, name: str) -> str:
        for pattern, replacement in () if self._is_timm else _TRANSFORMERS_RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        return name

    def _get_stored_name(self, name: str) -> str:
        if name not in self._stored_names:
            raise InputError(f"lacks the tensor that timm names {name}")
        return self._stored_names[name]

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[self._get_stored_name(name)]

    def _read_tensor(self, name: str) -> np.ndarray:
        self._unread_names.discard(name)
        return self._read_stored_tensor(self._get_stored_name(name))

    def infer_architecture(self) -> dict[str, Any]:
        """Returns the fields of `ViT` that the shapes of the tensors determine."""
        names, mlp_dim = self._stored_names, self.get_shape("blocks.0.mlp.fc2.weight")[-1]
        return {
            "patch_px": self.get_shape("patch_embed.proj.weight")[-1],
            "width": self.get_shape("cls_token")[-1],
            "depth": len({name.split(".")[1] for name in names if name.startswith("blocks.")}),
            "mlp_dim": mlp_dim,
            "has_swiglu": self.get_shape("blocks.0.mlp.fc1.weight")[0] == 2 * mlp_dim,
            "has_layer_scale": "blocks.0.ls1.gamma" in names,
            "register_count": self.get_shape("reg_token")[1] if "reg_token" in names else 0,
        }

    def load_variables(self, network: ViT, sharding: jax.sharding.Sharding) -> dict[str, Any]:
        """Returns the variables on the devices. The host holds one block at a time."""
        pixels = np.zeros((1, network.input_px, network.input_px, 3), np.uint8)
        network = dataclasses.replace(network, has_fused_attention=False)
        shapes = jax.eval_shape(network.init, jax.random.key(0), pixels)["params"]
        params = self._convert_outer_layers(network)
        params["last_block"] = self._convert_block(network.depth - 1, network)
        stack_shapes = shapes.pop("blocks", None)
        _validate_shapes(params, shapes)
        params = jax.tree.map(lambda array, shape: array.astype(shape.dtype), params, shapes)
        params = jax.device_put(params, sharding)
        if stack_shapes:
            stack = _allocate_stack(params["last_block"], network.depth - 1)
            for index in range(network.depth - 1):
                block = self._convert_block(index, network)
                _validate_shapes(block, shapes["last_block"])
                stack = jax.block_until_ready(_write_block(stack, block, index))
            params["blocks"] = stack
        if names := sorted(self._unread_names):
            raise InputError(f"has {len(names)} tensors of unsupported layers (first: {names[0]})")
        return {"params": params}

    def _convert_outer_layers(self, network: ViT) -> dict[str, Any]:
        positions = self._read_tensor("pos_embed")[0].astype(np.float32)
        names = ["cls_token", "reg_token"] if network.register_count else ["cls_token"]
        prefix_tokens = np.concatenate([self._read_tensor(name)[0] for name in names])
        prefix_tokens = prefix_tokens.astype(np.float32)
        # timm has a position for every prefix token or for none, transformers for the class token.
        for count in (0, len(prefix_tokens)) if self._is_timm else (1,):
            if (grid_size := math.isqrt(len(positions) - count)) ** 2 == len(positions) - count:
                break
        else:
            raise InputError(f"has {len(positions)} positions, which form no square grid")
        prefix_tokens[:count] += positions[:count]
        grid = jax.image.resize(
            positions[count:].reshape(grid_size, grid_size, -1),
            (network.grid_size, network.grid_size, positions.shape[-1]),
            "bicubic-pytorch",
            # transformers antialiases only for DINOv2 with registers.
            antialias=self._is_timm or bool(network.register_count),
        )
        kernel = self._read_tensor("patch_embed.proj.weight")
        return {
            "prefix_tokens": prefix_tokens,
            "position_embedding": np.reshape(grid, (network.grid_size**2, -1)),
            "patch_embedding": {
                "kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)),
                "bias": self._read_tensor("patch_embed.proj.bias"),
            },
            "norm": self._convert_norm("fc_norm" if network.pooling == "mean" else "norm"),
        }

    def _convert_block(self, index: int, network: ViT) -> dict[str, Any]:
        prefix = f"blocks.{index}."
        projections = ("qkv",) if self._is_timm else ("query", "key", "value")
        block: dict[str, Any] = {
            "attention_in": self._convert_dense([f"{prefix}attn.{name}" for name in projections])
        }
        block |= {key: self._convert_dense([prefix + name]) for key, name in _DENSE_LAYERS.items()}
        block |= {key: self._convert_norm(prefix + name) for key, name in _NORM_LAYERS.items()}
        if network.has_layer_scale:
            block |= {key: self._read_tensor(prefix + name) for key, name in _LAYER_SCALES.items()}
        return block

    def _convert_dense(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns one layer with the concatenated outputs of the layers `names`."""
        weight, bias = (
            np.concatenate([self._read_tensor(f"{name}.{suffix}") for name in names])
            for suffix in ("weight", "bias")
        )
        return {"kernel": weight.T, "bias": bias}

    def _convert_norm(self, name: str) -> dict[str, np.ndarray]:
        scale, bias = (self._read_tensor(f"{name}.{suffix}") for suffix in ("weight", "bias"))
        return {"scale": scale, "bias": bias}


def _validate_shapes(params: dict[str, Any], expected_params: dict[str, Any]) -> None:
    expected_arrays = traverse_util.flatten_dict(expected_params, sep="/")
    for name, array in traverse_util.flatten_dict(params, sep="/").items():
        if array.shape != (expected_shape := expected_arrays[name].shape):
            raise InputError(f"has the shape {array.shape} for {name}, not {expected_shape}")


@functools.partial(jax.jit, static_argnames="block_count")
def _allocate_stack(block: Any, block_count: int) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (block_count, *array.shape)), block)


@functools.partial(jax.jit, donate_argnames="stack")
def _write_block(stack: Any, block: Any, index: int | jax.Array) -> Any:
    return jax.tree.map(
        lambda arrays, array: arrays.at[index].set(array.astype(arrays.dtype)), stack, block
    )
