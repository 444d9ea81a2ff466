"""Imports TensorFlow, which is optional, without its start-up output."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger(__name__)

_STDERR = 2


@functools.cache
def import_tensorflow() -> Any | None:
    """Returns the module, or None if it is absent or broken. A broken one logs one warning."""
    if importlib.util.find_spec("tensorflow") is None:
        return None
    try:
        with _discard_stderr():
            tensorflow = importlib.import_module("tensorflow")
            tensorflow.config.list_physical_devices()  # Device discovery logs too.
    except Exception as error:  # noqa: BLE001 A binary mismatch can raise any exception type.
        cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]
        logger.warning("TensorFlow failed to import (%s), so threads decode the tiles.", cause)
        return None
    return tensorflow


@contextlib.contextmanager
def _discard_stderr() -> Iterator[None]:
    """Redirects the file descriptor too, since native code bypasses `sys.stderr`."""
    sys.stderr.flush()
    original_descriptor = os.dup(_STDERR)
    try:
        with open(os.devnull, "w") as null:  # noqa: PTH123
            os.dup2(null.fileno(), _STDERR)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original_descriptor, _STDERR)
        os.close(original_descriptor)
