"""Trees of arrays on disk, through Orbax. With several processes, all make the same calls."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from dcmil_jax.runtime import distributed

SAVE_INTERVAL_SECONDS = 60
_LIBRARY_LOGGER_NAMES = ("absl", "asyncio")
_WRITE_IDLE_SECONDS = 1.0


def hash_pytree(tree: Any) -> str:
    """Returns 16 hex digits that hash the structure and the values of a tree of arrays."""
    hasher = hashlib.sha256(str(jax.tree.structure(tree)).encode())
    for leaf in jax.tree.leaves(tree):
        hasher.update(np.ascontiguousarray(leaf).data)
    return hasher.hexdigest()[:16]


def save_pytree(directory: Path, tree: Any) -> None:
    """Saves atomically: `directory` is created or replaced only once the checkpoint is complete.

    Process 0 writes its `tree`. If that fails, as on a full disk, every process raises an
    `OSError`, and nothing that was written remains.
    """
    error_code = None
    if distributed.is_primary_process():
        error_code = _write_checkpoint(directory.resolve(), jax.tree.map(np.asarray, tree))
    if error_code := distributed.all_gather_json(error_code)[0]:
        raise OSError(error_code, os.strerror(error_code), str(directory))


def _write_checkpoint(directory: Path, arrays: Any) -> int | None:
    """Returns the `errno` of a failed write, or None on success."""
    staging_directory = directory.with_name(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left one.
    # Without barriers in Orbax, a failure here leaves no other process waiting.
    options = ocp.options.MultiprocessingOptions(
        active_processes={0} if distributed.get_process_count() > 1 else None
    )
    try:
        staging_directory.mkdir(parents=True, exist_ok=True)
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)
        with _suppress_library_tracebacks(), checkpointer:
            checkpointer.save(staging_directory / "new", arrays)
        # Orbax records the absolute path in this marker, and a saved model may be published.
        (staging_directory / "new" / "commit_success.txt").write_bytes(b"")
        if directory.exists():
            directory.rename(staging_directory / "old")
        (staging_directory / "new").rename(directory)
    except (OSError, ValueError) as error:
        if error_code := _get_error_code(error):
            return error_code
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return None


def _get_error_code(error: Exception) -> int | None:
    """Returns the `errno`. TensorStore reports it in the message of a `ValueError`."""
    if match := re.search(r"os_error_code='(\d+)'", str(error)):
        return int(match[1])
    return getattr(error, "errno", None)


@contextlib.contextmanager
def _suppress_library_tracebacks() -> Iterator[None]:
    """Drops the tracebacks that follow a failed write, one for each array. The error propagates.

    Orbax closes its event loop at the first error, while TensorStore's threads still write. Each
    write that ends later reports the closed loop to `sys.unraisablehook`, so this waits for them.
    """
    original_hook, write_ended = sys.unraisablehook, threading.Event()

    def handle_exception(unraisable: Any) -> None:
        error = unraisable.exc_value
        if isinstance(error, RuntimeError) and str(error) == "Event loop is closed":
            write_ended.set()
        else:
            original_hook(unraisable)

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    loggers = [logging.getLogger(name) for name in _LIBRARY_LOGGER_NAMES]
    sys.unraisablehook = handle_exception
    for logger in loggers:
        logger.addFilter(has_no_traceback)
    try:
        yield
    except Exception:
        while write_ended.wait(_WRITE_IDLE_SECONDS):
            write_ended.clear()
        raise
    finally:
        sys.unraisablehook = original_hook
        for logger in loggers:
            logger.removeFilter(has_no_traceback)


def load_pytree(directory: Path) -> Any:
    """Returns the saved tree as NumPy arrays, whatever devices wrote it."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(directory.resolve())


def remove_checkpoint(directory: Path) -> None:
    """Renames `directory` and then deletes it, so that a partly deleted one is never loaded."""
    if distributed.is_primary_process():
        deleted_directory = directory.with_name(".deleted")
        shutil.rmtree(deleted_directory, ignore_errors=True)
        shutil.rmtree(directory.rename(deleted_directory))


class CheckpointManager:
    """The latest state of one training run. The name of `directory` is the run's cache key.

    Several processes synchronize in `should_save` only at multiples of `poll_interval`.
    """

    def __init__(self, directory: Path, total_count: int, poll_interval: int = 1) -> None:
        self._poll_interval = poll_interval
        self._directory, self._total_count = directory, total_count
        self._last_save_time = time.monotonic()
        self.completed_count = max(self._list_saved_counts(), default=0)
        """The steps or epochs, out of `total_count`, that the latest checkpoint has completed."""

    def _list_saved_counts(self) -> list[int]:
        return [int(path.name) for path in self._directory.glob("*") if path.name.isdigit()]

    def restore(self, template: Any) -> Any:
        """Returns the latest state, in the tree structure of `template`."""
        leaves = load_pytree(self._directory / str(self.completed_count))
        return jax.tree.unflatten(jax.tree.structure(template), leaves)

    def should_save(self, completed_count: int) -> bool:
        """Returns whether training is complete or must stop, or the save interval has elapsed.

        The result is equal in all processes.
        """
        if completed_count == self._total_count:
            return True
        if distributed.get_process_count() > 1 and completed_count % self._poll_interval:
            return False
        elapsed_seconds = time.monotonic() - self._last_save_time
        is_due = distributed.all_gather_json(elapsed_seconds > SAVE_INTERVAL_SECONDS)[0]
        return is_due or distributed.is_termination_agreed()

    def save(self, completed_count: int, state: Any) -> None:
        save_pytree(self._directory / str(completed_count), jax.tree.leaves(state))
        for stale_count in set(self._list_saved_counts()) - {completed_count}:
            remove_checkpoint(self._directory / str(stale_count))
        self.completed_count, self._last_save_time = completed_count, time.monotonic()
