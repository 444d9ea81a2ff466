"""The pathology ViTs, with the arguments, pooling and tiles that their configs omit."""

import dataclasses
import re
from typing import Any

from dcmil_jax.models.vit import ViT

PRESET_MPP = 0.5


@dataclasses.dataclass(frozen=True)
class Preset:
    repository: str
    network: ViT
    """The checkpoint's own depth and MLP dimension replace those here."""
    tile_px: int = 224
    mpp_range: tuple[float, float] = (PRESET_MPP, PRESET_MPP)
    """The scales that the model was trained on."""
    timm_position_count: int | None = None
    """The rows of `pos_embed`. None for transformers' layout, whose config is complete."""
    is_gated: bool = True


def _create_network(patch_px: int, width: int, depth: int, head_count: int, **fields: Any) -> ViT:
    sizes = {"patch_px": patch_px, "width": width, "depth": depth, "head_count": head_count}
    return ViT(**{**sizes, "mlp_dim": 4096, "has_layer_scale": True, **fields})


_LARGE = _create_network(16, 1024, 24, 16)
_GIANT = _create_network(14, 1536, 40, 24, has_swiglu=True)
_VIRCHOW = _create_network(
    14, 1280, 32, 16, mlp_dim=3416, has_swiglu=True, pooling="class_mean", interpolation="bicubic"
)
_H_OPTIMUS = _GIANT.clone(
    register_count=4, mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517)
)
PRESETS = (
    Preset("MahmoodLab/UNI", _LARGE, tile_px=256, timm_position_count=197),
    Preset(
        "MahmoodLab/UNI2-h",
        _GIANT.clone(depth=24, register_count=8),
        tile_px=256,
        timm_position_count=256,
    ),
    Preset("paige-ai/Virchow", _VIRCHOW, timm_position_count=257),
    Preset(
        "paige-ai/Virchow2",
        _VIRCHOW.clone(register_count=4),
        mpp_range=(0.25, 2),
        timm_position_count=261,
    ),
    Preset("bioptimus/H-optimus-0", _H_OPTIMUS, timm_position_count=256),
    Preset("bioptimus/H-optimus-1", _H_OPTIMUS, timm_position_count=256),
    Preset(
        "prov-gigapath/prov-gigapath",
        _GIANT.clone(patch_px=16, margin_px=16, interpolation="bicubic"),
        tile_px=256,
        timm_position_count=197,
    ),
    Preset("owkin/phikon", ViT(epsilon=1e-12), is_gated=False),
    Preset("owkin/phikon-v2", _LARGE, is_gated=False),
    Preset(
        "kaiko-ai/midnight",
        _GIANT.clone(pooling="class_mean", mean=(0.5,) * 3, std=(0.5,) * 3),
        mpp_range=(0.25, 2),
        is_gated=False,
    ),
)


def find_preset(name: str) -> Preset | None:
    """Matches OWNER/NAME or NAME, ignoring case and punctuation, as in `mahmoodlab_uni2_h`."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text.lower())

    for preset in PRESETS:
        aliases = preset.repository, preset.repository.partition("/")[2]
        if normalize_name(name) in map(normalize_name, aliases):
            return preset
    return None
