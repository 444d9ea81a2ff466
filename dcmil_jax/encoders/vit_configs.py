"""The `ViT` that timm's or transformers' JSON configs describe.

An argument that `ViT` cannot follow raises an `InputError`, whose message completes a sentence
about the model, because ignoring it could change the features.
"""

import re
from collections.abc import Mapping
from typing import Any

from dcmil_jax.errors import InputError
from dcmil_jax.models.vit import ViT

type Config = Mapping[str, Any]

_TRANSFORMERS_MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # The keys are Pillow's.
_TIMM_ARCHITECTURE = re.compile(
    r"(?:vit|deit3?)_(?P<size>[a-z]+)_patch(?P<patch>\d+)(_reg\d+)?_(?P<variant>dinov2|\d+)"
)
_TIMM_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
    "giant": (1408, 40, 16),
}
"""Width, depth and head count."""
_TIMM_DINOV2_GIANT_SIZES = (1536, 40, 24)
_TIMM_POOLINGS = {"token": "class", "": "class", "avg": "mean"}
_TIMM_SUPPORTED_ARGUMENT = re.compile(
    "img_size|patch_size|embed_dim|depth|num_heads|global_pool|mlp_layer|act_layer"
    # The tensors determine these, or they do not affect inference.
    "|in_chans|mlp_ratio|init_values|reg_tokens|no_embed_class|class_token|qkv_bias|fc_norm"
    "|num_classes|dynamic_img_size|weight_init|.*drop.*"
)


def is_timm_config(config: Config) -> bool:
    return "architecture" in config and "model_type" not in config


def parse_transformers_architecture(config: Config) -> dict[str, Any]:
    """Returns the fields of `ViT` that config.json determines."""
    _validate_value(config, "model_type", _TRANSFORMERS_MODEL_TYPES, default=None)
    _validate_value(config, "hidden_act", ("gelu",), default="gelu")
    width, has_swiglu = config["hidden_size"], bool(config.get("use_swiglu_ffn"))
    mlp_ratio = config.get("mlp_ratio", 4) * (2 / 3 if has_swiglu else 1)
    is_dinov2 = config["model_type"] != "vit"
    return {
        "patch_px": config["patch_size"],
        "width": width,
        "depth": config["num_hidden_layers"],
        "head_count": config["num_attention_heads"],
        "mlp_dim": config.get("intermediate_size") or round(width * mlp_ratio),
        "has_swiglu": has_swiglu,
        "epsilon": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
        # This is the input of each architecture's own classifier.
        "pooling": "class_mean" if is_dinov2 else "class",
    }


def parse_transformers_preprocessing(config: Config) -> dict[str, Any]:
    """Returns the fields of `ViT` that preprocessor_config.json determines.

    The processor's center crop is omitted: it would discard the edge of every tile.
    """
    is_cropped = config.get("do_center_crop", True) and config.get("crop_size")
    size = config["crop_size" if is_cropped else "size"]
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or size["height"]
    mean, std = [0.0] * 3, [1.0] * 3
    if config.get("do_normalize", True):
        mean, std = config["image_mean"], config["image_std"]
    # `ViT` divides the pixels by 255, where the processor may apply another factor.
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    return {
        "input_px": size,
        "interpolation": _INTERPOLATIONS.get(config.get("resample", 2), "bicubic"),
        "mean": tuple(value / scale for value in mean),
        "std": tuple(value / scale for value in std),
    }


def parse_timm_normalization(config: Config) -> dict[str, Any]:
    preprocessing = config.get("pretrained_cfg", config)
    return {key: tuple(preprocessing[key]) for key in ("mean", "std")}


def parse_timm_config(config: Config) -> ViT:
    match = _TIMM_ARCHITECTURE.fullmatch(config["architecture"].partition(".")[0])
    if not match or match["size"] not in _TIMM_SIZES:
        raise InputError(f"has the architecture {config['architecture']}, which is no plain ViT")
    model_args = config.get("model_args", {})
    if names := [name for name in model_args if not _TIMM_SUPPORTED_ARGUMENT.fullmatch(name)]:
        raise InputError(f"has the unsupported `model_args` {', '.join(names)}")
    arguments = {**config, **model_args}
    is_dinov2_giant = (match["size"], match["variant"]) == ("giant", "dinov2")
    width, depth, head_count = (
        _TIMM_DINOV2_GIANT_SIZES if is_dinov2_giant else _TIMM_SIZES[match["size"]]
    )
    width = arguments.get("embed_dim", width)
    mlp_layer = arguments.get("mlp_layer", "SwiGLUPacked" if is_dinov2_giant else "Mlp")
    has_swiglu = mlp_layer.endswith("SwiGLUPacked")
    activation = "silu" if has_swiglu else "gelu"
    _validate_value(arguments, "act_layer", (activation,), default=activation)
    _validate_value(arguments, "global_pool", tuple(_TIMM_POOLINGS), default="token")
    preprocessing = config.get("pretrained_cfg", config)
    size = arguments.get("img_size") or preprocessing["input_size"]
    pooling: Any = _TIMM_POOLINGS[arguments.get("global_pool", "token")]
    return ViT(
        input_px=size if isinstance(size, int) else size[-1],
        interpolation="bilinear" if preprocessing.get("interpolation") == "bilinear" else "bicubic",
        **parse_timm_normalization(config),
        patch_px=arguments.get("patch_size", int(match["patch"])),
        width=width,
        depth=arguments.get("depth", depth),
        head_count=arguments.get("num_heads", head_count),
        mlp_dim=round(width * (8 / 3 if has_swiglu else 4)),
        has_swiglu=has_swiglu,
        pooling=pooling,
    )


def _validate_value(config: Config, key: str, supported: tuple[str, ...], default: Any) -> None:
    if (value := config.get(key, default)) not in supported:
        raise InputError(f"has {key}={value!r} in config.json, and only {supported} is supported")
