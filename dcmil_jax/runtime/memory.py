"""Memory limits of the host and the device, and the budget for cached tiles and bags."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import InputError

_DEFAULT_CACHE_FRACTION = 0.25
_USABLE_FRACTION = 0.9
"""The remainder is a margin for fragmentation, weights and small buffers."""


def get_host_memory_bytes(root: Path = Path("/")) -> int:
    """Returns the host's memory, or the limit of the container or Slurm job if that is lower."""
    return min(psutil.virtual_memory().total, *_read_cgroup_limits(root), _get_slurm_limit())


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yields the limits of this process's control group and its ancestors, in cgroup v1 and v2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group_name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(group_name.lstrip("/"))
            for path in (mount / ancestor / file_name for ancestor in (group, *group.parents)):
                if path.is_file() and (limit := path.read_text().strip()).isdigit():
                    yield int(limit)


def _get_slurm_limit() -> int:
    """Reads the job's allocation, which a cluster may enforce without a control group."""
    per_node, per_cpu, cpu_count = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (per_node or per_cpu * cpu_count) * 2**20 or psutil.virtual_memory().total


def get_usable_device_bytes() -> int:
    """Returns the memory that a step and the cache may take together on one device."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    limit = statistics.get("bytes_limit") or get_host_memory_bytes() // jax.local_device_count()
    return int(_USABLE_FRACTION * limit)


def get_cache_bytes(runtime: RuntimeConfig, step_bytes: float = 0) -> int:
    """Returns the budget for decoded tiles or bags on one device, leaving `step_bytes` free.

    The default is a quarter of the device's usable memory or of the host's, whichever is less,
    because cached bags pass through the host.
    """
    device_bytes = get_usable_device_bytes()
    if runtime.cache_gb is None:
        requested_bytes = _DEFAULT_CACHE_FRACTION * min(device_bytes, get_host_memory_bytes())
    else:
        requested_bytes = runtime.cache_gb * 1e9
    return int(max(0, min(requested_bytes, device_bytes - step_bytes)))


def is_oom_error(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def translate_oom_error(flags: str) -> Iterator[None]:
    """Converts an out-of-memory error into an `InputError` that names the `flags` to lower."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not is_oom_error(error):
            raise
        raise InputError(f"The device ran out of memory. Lower {flags}.") from error
