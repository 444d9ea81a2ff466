"""Measures the speed of this machine, for estimates of time."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.runtime.hardware import is_cpu_backend

_IMAGE_SIDE_PX = 256
_PYTHON_ITEM_COUNT = 10_000
# Without donation, this would time the allocator.
_negate_in_place = jax.jit(jnp.negative, donate_argnums=0)


class Speed(NamedTuple):
    """Rates a second: the first three of one device, and the others of one host core."""

    flops: float
    """In float32 matrix products."""
    encoder_flops: float
    """In matrix products at the encoder's precision."""
    memory_bytes: float
    """Read and written by an elementwise operation."""
    jpeg_pixels: float
    """Encoded and then decoded."""
    python_items: float
    """In an interpreted loop. It scales fixed costs, such as compilation and figures."""


@functools.cache
def measure_speed(precision: str, duration_seconds: float) -> Speed:
    """Repeats five short calls in turn, and takes each one's fastest time."""
    side = 512 if is_cpu_backend() else 4096
    matrix, encoder_matrix, vector = jax.device_put(
        (
            np.ones((side, side), np.float32),
            np.ones((side, side), getattr(jnp, precision)),
            np.ones(8 * side**2, np.float32),
        )
    )
    # This noise compresses about as well as tissue.
    shape = (_IMAGE_SIDE_PX, _IMAGE_SIDE_PX, 3)
    image = np.random.default_rng(0).integers(100, 130, shape, np.uint8)
    amounts = [2 * side**3, 2 * side**3, 2 * vector.nbytes, _IMAGE_SIDE_PX**2, _PYTHON_ITEM_COUNT]
    vectors = [vector]
    calls = [
        lambda: (matrix @ matrix).block_until_ready(),
        lambda: (encoder_matrix @ encoder_matrix).block_until_ready(),
        lambda: vectors.append(_negate_in_place(vectors.pop()).block_until_ready()),
        lambda: cv2.imdecode(cv2.imencode(".jpg", image)[1], cv2.IMREAD_COLOR),
        lambda: {str(index): index for index in range(_PYTHON_ITEM_COUNT)},
    ]
    durations = [list(map(_time_call, calls))]  # The first calls compile.
    end_time = time.monotonic() + duration_seconds
    while len(durations) < 3 or time.monotonic() < end_time:
        durations.append(list(map(_time_call, calls)))
    return Speed(*np.divide(amounts, np.min(durations, axis=0)).tolist())


def _time_call(call: Callable[[], object]) -> float:
    """On the CPU, the result is at most the CPU time, so that other processes do not inflate it."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    call()
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    # A coarse clock may report no CPU time.
    return min(seconds, cpu_seconds) if is_cpu_backend() and cpu_seconds else seconds
