"""The device memory that a training step of Curriculum I needs, from XLA's memory analysis."""

import functools
import math
from collections.abc import Sequence

import jax

from dcmil_jax.encoders.branch_steps import BranchSteps
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import distributed, memory
from dcmil_jax.runtime.mesh import DeviceMesh

BUFFERED_BATCH_COUNT = 8
"""Batches of pixels on the device besides the step's: prefetched, queued or being augmented."""


@functools.cache
def compute_step_bytes(steps: BranchSteps, size_px: int, batch_size: int) -> float:
    """Returns the bytes that a step on `batch_size` instances needs on each device.

    Returns infinity if compilation runs out of memory. Training reuses the compiled step.
    """
    mesh = DeviceMesh.create_global_mesh()
    state, constants, batch, learning_rate = steps.get_abstract_arguments(size_px, batch_size, mesh)
    lowered_step = BranchSteps.update_state.lower(steps, state, constants, batch, learning_rate)
    try:
        analysis = lowered_step.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not memory.is_oom_error(error):
            raise
        return math.inf
    assert analysis is not None
    buffered_bytes = BUFFERED_BATCH_COUNT * batch.pixels.size // mesh.mesh.size
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes + buffered_bytes


def validate_step_memory(
    branch_steps: Sequence[BranchSteps], sizes_px: Sequence[int], batch_sizes: Sequence[int]
) -> None:
    """Raises an `InputError` that names smaller batch sizes, if a step exceeds the device."""
    usable_bytes = min(distributed.all_gather_json(memory.get_usable_device_bytes()))
    branches = list(zip(branch_steps, sizes_px, batch_sizes, strict=True))
    required_bytes = max(compute_step_bytes(*branch) for branch in branches)
    if required_bytes <= usable_bytes:
        return
    requirement = f"{required_bytes / 1e9:.3g} GB" if required_bytes < math.inf else "more memory"
    smaller_sizes = [_find_batch_size(*branch, usable_bytes) for branch in branches]
    remedy = f"--encoder_batch_size={','.join(map(str, smaller_sizes))} would fit."
    if None in smaller_sizes:
        remedy = "No batch size fits: lower --instance_size, --tile_px or --width."
    raise InputError(
        f"A training step of Curriculum I needs {requirement}, and the device has "
        f"{usable_bytes / 1e9:.3g} GB available. {remedy}"
    )


def _find_batch_size(
    steps: BranchSteps, size_px: int, batch_size: int, usable_bytes: int
) -> int | None:
    """Scales `batch_size` down in proportion to the excess, until the step fits."""
    multiple = jax.device_count() // math.gcd(jax.device_count(), steps.instance_size)
    while (required_bytes := compute_step_bytes(steps, size_px, batch_size)) > usable_bytes:
        fraction = usable_bytes / required_bytes or 0.5
        batch_size = int(batch_size * fraction) // multiple * multiple
        if batch_size < 2:
            return None
    return batch_size
