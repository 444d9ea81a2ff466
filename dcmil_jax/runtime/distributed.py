"""Several processes on one job, through `jax.distributed`. They share the output directory.

With one process, nothing here imports JAX.

Termination: an application installs `request_termination` as its SIGTERM handler. One process then
raises `TerminationRequested` at once. Several raise it together in their next `all_gather_json`,
so that none is left waiting for another. Within `defer_termination`, a trainer saves first.
"""

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import InputError, TerminationRequested

_TERMINATION_DIRECTORY = "dcmil_jax/termination"
"""A directory in the coordinator's key-value store."""
_POLL_INTERVAL_SECONDS = 1


@dataclasses.dataclass
class _TerminationState:
    is_requested: bool = False
    """Whether this process has received a termination request."""
    is_agreed: bool = False
    """Whether all processes have received it. It changes in one `all_gather_json` in all."""
    is_deferred: bool = False
    last_poll_time: float = 0.0
    client: Any = None
    """The connection to the coordinator, or None in a job of one process."""


_termination = _TerminationState()


def initialize_distributed(runtime: RuntimeConfig) -> None:
    """Connects to the other processes, if `runtime` requests it. Call before using a device."""
    manual_arguments = (runtime.coordinator, runtime.processes, runtime.process_index)
    if manual_arguments.count(None) not in (0, 3):
        raise InputError("--coordinator, --processes and --process_index go together.")
    if runtime.distributed or runtime.coordinator:
        if not _is_initialized():
            _connect_processes(runtime)
        # JAX has no public name for its key-value store.
        from jax._src.distributed import global_state

        _termination.client = global_state.client if global_state.num_processes > 1 else None


def _connect_processes(runtime: RuntimeConfig) -> None:
    import jax

    # The preemption service would replace the SIGTERM handler with one that only logs the signal.
    was_preemption_enabled = jax.config.values["jax_enable_preemption_service"]
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if runtime.coordinator:
            is_loopback = runtime.coordinator.startswith(("127.", "localhost:"))
            jax.distributed.initialize(
                runtime.coordinator,
                runtime.processes,
                runtime.process_index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=runtime.coordinator if is_loopback else None,
            )
        else:
            jax.distributed.initialize(local_device_ids=get_slurm_gpu_indices())
    except ValueError as error:
        raise InputError(
            f"--distributed found no cluster ({error}) Outside Slurm and TPU pods, give "
            "--coordinator, --processes and --process_index."
        ) from error
    finally:
        jax.config.update("jax_enable_preemption_service", was_preemption_enabled)


def get_slurm_gpu_indices() -> list[int] | None:
    """Returns the indices of all visible GPUs if this Slurm task shares them with no other task.

    Otherwise returns None, for which JAX gives each task the one GPU at index `SLURM_LOCALID`.
    """
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    task_count = os.environ.get("SLURM_NTASKS")
    if not visible_devices or not task_count or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    gpu_count = len(visible_devices.split(","))
    is_only_task_on_node = task_count == os.environ.get("SLURM_STEP_NUM_NODES")
    is_bound_to_gpus = "SLURM_GPUS_PER_TASK" in os.environ or gpu_count == 1
    return list(range(gpu_count)) if is_only_task_on_node or is_bound_to_gpus else None


def _is_initialized() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def get_process_index() -> int:
    return sys.modules["jax"].process_index() if _is_initialized() else 0


def get_process_count() -> int:
    return sys.modules["jax"].process_count() if _is_initialized() else 1


def is_primary_process() -> bool:
    return get_process_index() == 0


def get_process_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Returns this process's part of `items`, which must be equal in all processes."""
    return items[get_process_index() :: get_process_count()]


def all_gather_json(value: Any) -> list[Any]:
    """Returns every process's JSON `value`, in process order. Blocks until all have called it.

    Outside `defer_termination`, raises `TerminationRequested` in all if any received a request.
    """
    values, requests = zip(*_exchange_json([value, _termination.is_requested]), strict=True)
    _termination.is_agreed = any(requests)
    if not _termination.is_deferred:
        raise_if_termination_agreed()
    return list(values)


def _exchange_json(value: Any) -> list[Any]:
    if get_process_count() == 1:
        return [value]
    from jax.experimental import multihost_utils

    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    max_length = multihost_utils.process_allgather(np.int32(len(encoded))).max()
    padded = np.pad(encoded, (0, max_length - len(encoded)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def wait_for_processes() -> None:
    """A barrier across all processes."""
    all_gather_json(None)


def request_termination(*_: object) -> None:
    """Stops the job. Install it with `signal.signal(signal.SIGTERM, request_termination)`."""
    if _termination.is_requested:  # A repeated signal must not interrupt the cleanup.
        return
    _termination.is_requested = True
    if _termination.client is not None:
        key = f"{_TERMINATION_DIRECTORY}/requested"
        _termination.client.key_value_set(key, "true", allow_overwrite=True)
    elif not _termination.is_deferred:
        raise TerminationRequested


def poll_termination() -> None:
    """Raises `TerminationRequested` if any process received a request, unless that is deferred.

    For loops in which each process works independently: they need not make the same calls.
    """
    if _termination.is_deferred or threading.current_thread() is not threading.main_thread():
        return
    elapsed_seconds = time.monotonic() - _termination.last_poll_time
    if _termination.client is not None and elapsed_seconds > _POLL_INTERVAL_SECONDS:
        _termination.last_poll_time = time.monotonic()
        if _termination.client.key_value_dir_get(_TERMINATION_DIRECTORY):
            _termination.is_requested = True
    if _termination.is_requested:
        wait_for_processes()  # It pairs with any `all_gather_json` of the others, and raises.


@contextlib.contextmanager
def defer_termination() -> Iterator[None]:
    """Postpones `TerminationRequested` to `raise_if_termination_agreed` or the end of the block.

    All processes must enter the block. Blocks do not nest.
    """
    wait_for_processes()
    _termination.is_deferred = True
    try:
        yield
    finally:
        _termination.is_deferred = False
    wait_for_processes()


def is_termination_agreed() -> bool:
    """Returns whether any process had a request at the last `all_gather_json`; equal in all."""
    return _termination.is_agreed


def raise_if_termination_agreed() -> None:
    if _termination.is_agreed:
        raise TerminationRequested
