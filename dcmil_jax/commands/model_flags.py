"""Selects the flags that affect a study's risks. Importing this loads no JAX."""

from collections.abc import Mapping
from typing import Any

from dcmil_jax import config
from dcmil_jax.options import get_options


def get_flag_names(*config_classes: type) -> frozenset[str]:
    return frozenset(option.name for group in config_classes for option in get_options(group))


SURVIVAL_FLAGS = get_flag_names(config.SurvivalConfig, config.SurvivalTrainingConfig) | {"model"}
CURRICULUM1_FLAGS = get_flag_names(config.EncoderConfig, config.EncoderTrainingConfig)
TILE_FLAGS = get_flag_names(config.TileConfig, config.SlideConfig) | {"tile_features", "precision"}
_NON_MODEL_FLAGS = get_flag_names(config.PathConfig, config.ReportConfig, config.RuntimeConfig)


def uses_curriculum1(flags: Mapping[str, Any]) -> bool:
    return not flags.get("features") and flags.get("tile_features") is None


def select_model_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `flags` that affect the trained model, other than the input paths.

    `flags` is the `settings` of a config.json, in which a swept flag is None.
    """
    disabled_names = {name for name, value in flags.items() if value is False}
    has_one_branch = flags.get("magnifications") == 1
    lacks_transfer = has_one_branch or "hierarchical_transfer" in disabled_names
    conditions_and_unused_flags = [
        (True, _NON_MODEL_FLAGS - {"precision"}),
        (flags.get("features"), TILE_FLAGS),
        (not uses_curriculum1(flags), CURRICULUM1_FLAGS),
        (has_one_branch, {"saliency_guidance", "mask_pixels", "hierarchical_transfer"}),
        (lacks_transfer, {"anchor_weight", "freeze_layers", "train_whole_module"}),
        ("soft_bag" in disabled_names, {"soft_bag_size", "self_attention", "sparsity_weight"}),
        ("self_attention" in disabled_names, {"sparsity_weight"}),
        ("contrast" in disabled_names, {"contrast_weight"}),
    ]
    unused_names = {name for holds, names in conditions_and_unused_flags if holds for name in names}
    return {name: value for name, value in flags.items() if name not in unused_names}
