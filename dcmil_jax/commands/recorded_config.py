"""Reads `--config`: the config.json of an earlier command, as the flags of a new one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dcmil_jax import registry
from dcmil_jax.errors import InputError
from dcmil_jax.options import Option

_UNREPEATED_FLAGS = ("out", "distributed", "coordinator", "processes", "process_index")
_INPUT_FLAGS = ("slides", "tiles", "features")
_TILING_FLAGS = (*_INPUT_FLAGS, "regions", "reference_image", "slide_mpp")
_SUPERSEDED_FLAGS = {
    "slides": _INPUT_FLAGS,
    "tiles": _TILING_FLAGS,
    "features": (*_TILING_FLAGS, "tile_features"),
    **dict.fromkeys(("folds", "repeats", "group_by_site"), ("splits",)),
}
"""For a flag of the new command, the recorded flags that would conflict with it or disable it."""
_COMPONENT_FLAGS = ("model", "tile_features")
_NAME_OR_PATH_FLAGS = ("tile_features", "slide_mpp")


class RecordedConfig(NamedTuple):
    explicit_values: dict[str, Any]
    """The flags that the earlier command was given."""
    default_values: dict[str, Any]
    """Its other flags. They replace today's defaults, which may differ."""
    checksums: dict[str, str]


def read_recorded_config(
    path: Path,
    command_name: str,
    options: Mapping[str, Option],
    overridden_flags: Mapping[str, Any],
) -> RecordedConfig:
    """Returns the recorded values of `options`, other than `overridden_flags`."""
    try:
        record = json.loads(path.read_bytes())
        flags, explicit_flags = dict(record["settings"]), set(record["explicit_flags"])
        recorded_command, checksums = record["command"], dict(record["input_checksums"])
        working_directory = Path(record["working_directory"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"--config: {path} is not the config.json of a study of dcmil-jax 0.2 or later "
            f"({type(error).__name__}: {error})."
        ) from None
    if recorded_command != command_name:
        raise InputError(f"--config: {path} is of `dcmil {recorded_command}`, not {command_name}.")
    if unknown_flags := sorted(explicit_flags - options.keys()):
        raise InputError(f"--config: {path} sets --{unknown_flags[0]}, which this version lacks.")
    omitted_flags = {*_UNREPEATED_FLAGS, *overridden_flags}.union(
        *(_SUPERSEDED_FLAGS.get(name, ()) for name in overridden_flags)
    )
    flags["sweep"] = [
        clause
        for clause in flags.get("sweep") or ()
        if clause.partition("=")[0].strip() not in overridden_flags
    ]
    values = {
        name: option.parse_value(_locate_path(option, flags[name], working_directory))
        for name, option in options.items()
        if name not in omitted_flags and flags.get(name) is not None
    }
    if registry.is_import_string(str(values.get("clinical"))):
        raise InputError(f"--config: {path} is of a data frame of outcomes. Pass it as `clinical`.")
    for name in _COMPONENT_FLAGS:
        if registry.is_import_string(str(values.get(name))):
            raise InputError(
                f"--config: {path} uses {values[name]!r}, which is not part of dcmil-jax. If you "
                f"trust that code, name it with --{name}."
            )
    # Another model, encoder or kind of input has defaults of its own.
    has_own_defaults = any(
        (name in _COMPONENT_FLAGS and value != flags.get(name))
        or (name in _INPUT_FLAGS and not flags.get(name))
        for name, value in overridden_flags.items()
    )
    return RecordedConfig(
        {name: value for name, value in values.items() if name in explicit_flags},
        {} if has_own_defaults else {k: v for k, v in values.items() if k not in explicit_flags},
        checksums,
    )


def _locate_path(option: Option, value: Any, working_directory: Path) -> Any:
    """A relative path refers to the recorded directory or, if it is not there, the current one."""
    may_be_path = option.name in _NAME_OR_PATH_FLAGS and value not in registry.ENCODERS
    if option.value_type is Path or may_be_path:
        path = working_directory / str(value)
        return str(path) if path.exists() else value
    return value
