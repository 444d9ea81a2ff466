"""The names that `--model` and `--tile_features` accept, and the classes that they stand for.

Entries are import strings, so this module imports no JAX and `--help` stays fast.
"""

import pkgutil
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcmil_jax.errors import InputError

SURVIVAL_MODELS = {
    "dcmil": "dcmil_jax.survival.network_model:DCMILModel",
    "wsisa": "dcmil_jax.survival.wsisa:WSISAModel",
    "deepgraphsurv": "dcmil_jax.survival.deep_graph_surv:DeepGraphSurvModel",
    "mesonet": "dcmil_jax.survival.mesonet:MesoNetModel",
    "deepattnmisl": "dcmil_jax.survival.deep_attn_misl:DeepAttnMISLModel",
    "patchgcn": "dcmil_jax.survival.patch_gcn:PatchGCNModel",
    "abmil": "dcmil_jax.survival.network_model:ABMILModel",
    "ridge": "dcmil_jax.survival.ridge:RidgeModel",
}

CURRICULUM_ENCODER = "none"
"""The value of `--tile_features` that trains Curriculum I."""
WEIGHTS_FILE_ENCODER = "resnet"
"""The encoder for a `--tile_features` that is a file."""
VIT_ENCODER = "vit"
"""The encoder for a `--tile_features` that is a directory or a name on the Hugging Face hub."""
_RESNET = "dcmil_jax.encoders.pretrained:ResNetEncoder"
ENCODERS = {
    CURRICULUM_ENCODER: "dcmil_jax.encoders.curriculum:CurriculumEncoder",
    **dict.fromkeys((WEIGHTS_FILE_ENCODER, "resnet18", "resnet34", "resnet50"), _RESNET),
    "pixels": "dcmil_jax.encoders.pretrained:PixelEncoder",
    VIT_ENCODER: "dcmil_jax.encoders.vit_encoder:ViTEncoder",
}

_IMPORT_STRING = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


def is_hub_name(name: str) -> bool:
    """Returns whether `name` has the form `OWNER/NAME[@REVISION]`, and is no existing path."""
    is_path = name.lower().endswith(_WEIGHTS_SUFFIXES) or Path(name).exists()
    return bool(_HUB_NAME.fullmatch(name)) and not is_path


def get_encoder_key(name: str) -> str:
    """Returns the key of `ENCODERS`, or the import string, for a value of `--tile_features`."""
    if name in ENCODERS or is_import_string(name):
        return name
    is_vit = is_hub_name(name) or Path(name).expanduser().is_dir()
    return VIT_ENCODER if is_vit else WEIGHTS_FILE_ENCODER


def is_import_string(name: str) -> bool:
    """Returns whether `name` has the form `package.module:Name`."""
    return bool(_IMPORT_STRING.fullmatch(name))


def get_component_name(component: object, registry: Mapping[str, str]) -> str:
    """Returns the name of the component's class in `registry`, or else its import string."""
    definition: Any = component if hasattr(component, "__qualname__") else type(component)
    import_string = f"{definition.__module__}:{definition.__name__}"
    return next((name for name in registry if registry[name] == import_string), import_string)


def import_component(name: str, registry: Mapping[str, str], flag: str) -> Any:
    """Imports the class that `name`, a key of `registry` or an import string, stands for."""
    if name in registry:
        return pkgutil.resolve_name(registry[name])
    if not is_import_string(name):
        raise InputError(
            f"--{flag} must be one of {', '.join(registry)}, or package.module:Name, not {name!r}."
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"--{flag}: cannot import {name} ({error}). Install its package, or add its "
            "directory to PYTHONPATH."
        ) from error
