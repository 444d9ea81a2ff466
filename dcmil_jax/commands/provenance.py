"""The content of config.json: what a command was asked, given, and run on."""

import contextlib
import datetime
import importlib.metadata
import logging
import platform
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dcmil_jax
from dcmil_jax.commands.settings import COMMANDS, OPTIONS, Settings
from dcmil_jax.pipeline.redaction import redact_flags
from dcmil_jax.runtime import files
from dcmil_jax.runtime.source_hash import hash_source

logger = logging.getLogger(__name__)

_RECORDED_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pandas", "pyarrow"),
    *("opencv-python-headless", "openslide-python", "imagecodecs", "tensorflow-cpu"),
    *("scikit-survival", "scikit-learn"),
)
_SMALL_INPUT_FLAGS = (
    *("clinical", "splits", "slide_mpp", "regions", "reference_image", "encoder", "survival"),
)
"""These are hashed whole. Slides, tiles and features are known by their content keys."""
_HASHED_SUFFIXES = (".csv", ".tsv", ".xlsx", ".geojson", ".json", ".pth", ".npz")


def create_config(
    settings: Settings,
    flags: Mapping[str, Any] | None = None,
    checksums: Mapping[str, str] | None = None,
    is_public: bool = False,
) -> dict[str, Any]:
    """`flags` replaces those of `settings`, and `checksums` adds those of the large inputs.

    If `is_public`, the result has no path.
    """
    versions = {"dcmil-jax": dcmil_jax.__version__, "python": platform.python_version()}
    for library in _RECORDED_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    requested_flags, flags = settings.get_flags(), flags or settings.get_flags()
    if is_public:
        requested_flags, flags = redact_flags(requested_flags), redact_flags(flags)
    explicit_values = {k: v for k, v in requested_flags.items() if k in settings.explicit_flags}
    start_date = datetime.datetime.fromtimestamp(settings.start_time, datetime.UTC)
    config = {
        "command": settings.command,
        "command_line": format_command_line(settings.command, explicit_values),
        "working_directory": None if is_public else Path.cwd(),
        "date": start_date.isoformat(timespec="seconds"),
        "duration_seconds": round(time.time() - settings.start_time, 1),
        "source_hash": hash_source("."),
        "input_checksums": hash_small_inputs(settings) | dict(checksums or {}),
        "explicit_flags": list(explicit_values),
        "settings": flags,
        "versions": versions,
    }
    return config | ({"hardware": describe_hardware(settings)} if uses_device(settings) else {})


def format_command_line(command_name: str, flags: Mapping[str, Any]) -> str:
    """Returns the shell command, with the content of any flag file or `--config` written out."""
    words = ["dcmil", command_name]
    for name, value in flags.items():
        if OPTIONS[name].value_type is bool:
            words.append(f"--{'' if value else 'no'}{name}")
        else:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            words.append(f"--{name}={text}")
    return shlex.join(words)


def hash_small_inputs(settings: Settings) -> dict[str, str]:
    """Returns the SHA-256 of each input file by flag. A directory gets one hash of its files."""
    checksums, flags = {}, settings.get_flags()
    for name in filter(flags.get, _SMALL_INPUT_FLAGS):
        path = Path(flags[name])
        if name == "clinical" and hasattr(table := settings.paths.clinical, "to_csv"):
            checksums[name] = files.compute_cache_key(table.to_csv())
        elif path.is_file():
            checksums[name] = files.hash_file(path)
        elif path.is_dir():
            paths = sorted([*path.glob("[!.]*.*"), *path.glob("*k=*/[!.]*.*")])
            checksums[name] = files.compute_cache_key(
                [files.hash_file(file) for file in paths if file.suffix.lower() in _HASHED_SUFFIXES]
            )
    return checksums


def warn_of_changed_inputs(settings: Settings, checksums: Mapping[str, str]) -> None:
    """Compares `checksums` with those that `--config` records."""
    for name, checksum in checksums.items():
        if settings.expected_checksums.get(name, checksum) != checksum:
            logger.warning("--%s has other content than --config records.", name)


def uses_device(settings: Settings) -> bool:
    return "runtime" in COMMANDS[settings.command].groups


def describe_hardware(settings: Settings) -> dict[str, Any]:
    """Returns the device, precision and decoder (`--feed`) in effect.

    A dry run leaves `--feed=auto` unresolved, because importing TensorFlow takes seconds.
    """
    import jax

    from dcmil_jax.runtime.hardware import get_precision
    from dcmil_jax.tiles.decoding import select_decoder

    has_encoder = not settings.paths.features
    feed: str = settings.runtime.feed if has_encoder else "features"
    if has_encoder and not (settings.paths.dry_run and feed == "auto"):
        feed = select_decoder(settings.runtime)
    return {
        "platform": jax.default_backend(),
        "device": jax.local_devices()[0].device_kind,
        "device_count": jax.device_count(),
        "precision": get_precision(settings.runtime) if has_encoder else "float32",
        "feed": feed,
    }
