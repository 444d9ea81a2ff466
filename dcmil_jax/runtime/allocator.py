"""The settings of glibc's `malloc` under which the encoder runs fastest on a CPU."""

import ctypes
import importlib.util
import os
import platform

_MALLOPT_VALUES = {
    -1: 2**31 - 1,  # M_TRIM_THRESHOLD
    -4: 0,  # M_MMAP_MAX
    -8: 1,  # M_ARENA_MAX, since only the main arena holds blocks above 64 MB.
}
_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")


def retain_freed_memory() -> None:
    """Stops `malloc` from returning large blocks to the system, unless JAX may use an accelerator.

    XLA allocates a program's temporaries at each call, and otherwise pays a page fault for each of
    their pages. This changes the whole process, and must precede its first thread.
    """
    has_accelerator = any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES))
    is_cpu_only = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    if is_cpu_only and platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOPT_VALUES.items():
            ctypes.CDLL(None).mallopt(parameter, value)
