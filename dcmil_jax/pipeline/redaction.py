"""Removes paths from the flags that a model or a report records."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcmil_jax import config, registry
from dcmil_jax.options import get_options

REDACTED_PATH = "(file)"
_CLASSES_WITH_PATHS = (
    config.PathConfig,
    config.SplitConfig,
    config.SlideConfig,
    config.ExperimentConfig,
)
_PATH_FLAGS = frozenset(
    option.name
    for config_class in _CLASSES_WITH_PATHS
    for option in get_options(config_class)
    if option.value_type is Path
)
_NAME_OR_PATH_FLAGS = ("tile_features", "slide_mpp", "encoder_start")
"""Only format 1 models record the last one."""


def redact_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each path, and the coordinator's address."""
    redacted = dict(flags)
    for name, value in flags.items():
        if name == "tile_features" and registry.is_hub_name(str(value)):
            continue
        is_path = name in _PATH_FLAGS or (name in _NAME_OR_PATH_FLAGS and not _is_name(value))
        if value and is_path:
            redacted[name] = REDACTED_PATH
    if flags.get("coordinator"):
        redacted["coordinator"] = "(address)"
    return redacted


def _is_name(value: Any) -> bool:
    """Returns whether `value` is a registered name, an import string or a number."""
    text = str(value)
    is_number = bool(re.fullmatch(r"\d*\.?\d+", text))
    return is_number or text in registry.ENCODERS or registry.is_import_string(text)
