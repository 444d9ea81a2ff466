"""Determines a model's `ViT` from its preset or its configs, and from its tensors' shapes."""

import logging
from collections.abc import Mapping
from typing import Any

from dcmil_jax.encoders import vit_configs
from dcmil_jax.encoders.vit_files import ModelFiles, open_checkpoint
from dcmil_jax.encoders.vit_presets import PRESETS, Preset, find_preset
from dcmil_jax.errors import InputError
from dcmil_jax.models.vit import ViT
from dcmil_jax.models.vit_conversion import ViTCheckpoint

logger = logging.getLogger(__name__)

_CONFIG_FIELDS = ("patch_px", "width", "has_swiglu")
"""If the tensors contradict one of these, the config's heads or activation may be wrong too."""
_PRESET_FIELDS = (*_CONFIG_FIELDS, "register_count", "has_layer_scale")
_PRESET_ADVICE = "If it is a preset, name the directory after it, as in UNI2-h (docs/encoders.md)"


def resolve_network(source: ModelFiles, should_log: bool = True) -> tuple[ViT, Preset | None]:
    """Returns the nominal network, and the preset that applies. It downloads no weights."""
    try:
        preset = _find_named_preset(source) or _find_matching_preset(source, should_log)
        if preset and preset.timm_position_count:
            return preset.network, preset
        config = _read_config(source, "config.json")
        if vit_configs.is_timm_config(config) and not preset:
            return vit_configs.parse_timm_config(config), None
        fields = vit_configs.parse_transformers_architecture(config)
        if preset:
            keys = ("head_count", "epsilon")
            return preset.network.clone(**{key: fields[key] for key in keys}), preset
        preprocessor_config = _read_config(source, "preprocessor_config.json")
        fields |= vit_configs.parse_transformers_preprocessing(preprocessor_config)
        return ViT(**fields), None
    except KeyError as error:
        raise InputError(f"has no {error} in its config files. {_PRESET_ADVICE}") from None
    except (TypeError, AttributeError, IndexError) as error:
        raise InputError(f"has a value of the wrong type in its config files ({error})") from None


def apply_checkpoint_shapes(network: ViT, preset: Preset | None, checkpoint: ViTCheckpoint) -> ViT:
    """Returns `network` with the sizes of the tensors, which must not contradict it."""
    fields = checkpoint.infer_architecture()
    if names := _list_mismatched_fields(network, fields, bool(preset)):
        actual, expected = f"{names[0]}={fields[names[0]]}", getattr(network, names[0])
        if preset:
            raise InputError(
                f"has tensors with {actual}, where {preset.repository} has {expected}. If it is "
                "another model, rename the directory"
            )
        raise InputError(
            f"has tensors with {actual}, where its config.json implies {expected}, so that file "
            f"omits arguments. {_PRESET_ADVICE}. Otherwise add them to config.json; timm's go in "
            '`model_args`, such as "embed_dim", "num_heads" and "mlp_layer": "SwiGLUPacked"'
        )
    if network.width % network.head_count:
        raise InputError(f"has {network.head_count} heads, no divisor of its width {network.width}")
    return network.clone(**fields)


def _list_mismatched_fields(network: ViT, fields: Mapping[str, Any], is_preset: bool) -> list[str]:
    names = _PRESET_FIELDS if is_preset else _CONFIG_FIELDS
    return [name for name in names if getattr(network, name) != fields[name]]


def _read_config(source: ModelFiles, name: str) -> vit_configs.Config:
    if (config := source.read_json(name)) is None:
        raise InputError(f"has no {name}. Copy it from the model's repository. {_PRESET_ADVICE}")
    return config


def _find_named_preset(source: ModelFiles) -> Preset | None:
    if source.repository:
        return find_preset(source.repository)
    assert source.directory
    directory = source.directory
    return find_preset(directory.absolute().name) or find_preset(directory.resolve().name)


def _find_matching_preset(source: ModelFiles, should_log: bool) -> Preset | None:
    """Recognizes a timm preset in a directory of any name, by its shapes and its normalization."""
    config = None if source.repository else source.read_json("config.json")
    if not (config and vit_configs.is_timm_config(config)):
        return None
    checkpoint = open_checkpoint(source.get_weights_paths())
    fields, position_count = checkpoint.infer_architecture(), checkpoint.get_shape("pos_embed")[-2]
    for preset in PRESETS:
        mismatched_names = _list_mismatched_fields(preset.network, fields, is_preset=True)
        if mismatched_names or preset.timm_position_count != position_count:
            continue
        normalization = {"mean": preset.network.mean, "std": preset.network.std}
        is_match = vit_configs.parse_timm_normalization(config) == normalization
        if should_log:
            consequence = f"another mean or std, so that preset is not applied. {_PRESET_ADVICE}"
            logger.warning(
                "--tile_features has the architecture of %s and %s.",
                preset.repository,
                "its mean and std, so that preset is applied" if is_match else consequence,
            )
        return preset if is_match else None
    return None
