"""The device that JAX selected, and the precision that it supports."""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
from typing import Any

import jax
import jax.numpy as jnp

from dcmil_jax.config import RuntimeConfig

_MIN_BFLOAT16_CAPABILITY = 8.0
_MIN_FLOAT16_CAPABILITY = 7.0
_NVIDIA_SMI_TIMEOUT_SECONDS = 20


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def select_precision(device: Any) -> str:
    """Returns the name of the fastest dtype for which `device` has native convolutions."""
    if device.platform == "cpu":
        return "float32"
    try:
        capability = float(device.compute_capability)
    except (AttributeError, ValueError):  # TPUs have no capability, and AMD GPUs report a name.
        return "bfloat16"
    if capability >= _MIN_BFLOAT16_CAPABILITY:
        return "bfloat16"
    return "float16" if capability >= _MIN_FLOAT16_CAPABILITY else "float32"


def get_precision(runtime: RuntimeConfig) -> str:
    """Returns `runtime.precision`, with `auto` resolved for the first local device."""
    if runtime.precision == "auto":
        return select_precision(jax.local_devices()[0])
    return runtime.precision


def get_encoder_dtype(runtime: RuntimeConfig) -> Any:
    return getattr(jnp, get_precision(runtime))


def use_matmul_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Within this context, float32 products are not rounded to TF32 or bfloat16."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def diagnose_cpu_fallback() -> str | None:
    """Returns the cause and the remedy if JAX runs on the CPU although there is an NVIDIA GPU.

    Returns None if there is no such GPU, or if `JAX_PLATFORMS=cpu` requested the CPU.
    """
    if not is_cpu_backend() or jax.config.values["jax_platforms"] == "cpu":
        return None
    if not (gpu_name := _get_nvidia_gpu_name()):
        return None
    return (
        f"This machine has a GPU ({gpu_name}), but JAX fell back to the CPU: "
        f"{_get_fallback_cause()} To run on the CPU, set JAX_PLATFORMS=cpu."
    )


def _get_nvidia_gpu_name() -> str | None:
    """Queries nvidia-smi, which lists only the GPUs allocated to this container or Slurm job."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        names = subprocess.check_output(
            [program, "--query-gpu=name", "--format=csv,noheader"],
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_NVIDIA_SMI_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return names.partition("\n")[0].strip()


def _get_fallback_cause() -> str:
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible_devices!r} hides every GPU. Unset it."
    remedy = (
        'In the dcmil-jax checkout, run `pip install ".[cuda13]"`, or `pip install ".[cuda12]"` '
        "if nvidia-smi shows CUDA 12."
    )
    plugin_versions = _get_cuda_plugin_versions()
    if not plugin_versions:
        return f"its CUDA plugin is not installed. {remedy}"
    jaxlib_version = importlib.metadata.version("jaxlib")
    for plugin, version in plugin_versions.items():
        if version != jaxlib_version:
            return f"{plugin} {version} does not match jaxlib {jaxlib_version}. {remedy}"
    return (
        f"{', '.join(plugin_versions)} failed to initialize. With JAX_PLATFORMS=cuda, JAX prints "
        f"the error. Check that LD_LIBRARY_PATH holds no other CUDA libraries. {remedy}"
    )


def _get_cuda_plugin_versions() -> dict[str, str]:
    versions = {}
    for plugin in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[plugin] = importlib.metadata.version(plugin)
    return versions
