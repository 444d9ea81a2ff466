"""Measures steady-state rates, and runs each measurement in its own process.

A new process has the device to itself, and its peak memory is that of one job.
"""

import dataclasses
import importlib.util
import json
import math
import os
import pickle
import pkgutil
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dcmil_jax.cli import configure_environment
from dcmil_jax.runtime.allocator import retain_freed_memory
from dcmil_jax.runtime.threads import map_in_threads

type Measurements = dict[str, Any]
"""One job's results by name. A job that did not run has a reason under `skipped` or `failed`."""

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
_MIN_DURATION_RATIO = 1.4


def measure_repeated_rate(
    call: Callable[[], Any],
    item_count: int,
    duration_seconds: float,
    wait_for_result: Callable[[Any], Any] = lambda _: None,
    warmup_count: int = 1,
) -> float:
    """Returns the items a second of consecutive calls, each of which processes `item_count`."""
    for _ in range(warmup_count):
        wait_for_result(call())
    call_count = 1
    while True:
        start_time = time.perf_counter()
        for _ in range(call_count):
            result = call()
        wait_for_result(result)
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds >= duration_seconds / 2:
            return call_count * item_count / elapsed_seconds
        call_count = math.ceil(call_count * duration_seconds / elapsed_seconds)


def measure_marginal_rate[Input](
    call: Callable[[Input], int], small_input: Input, large_input: Input, duration_seconds: float
) -> Measurements:
    """Divides the two inputs' difference in items by their difference in time, after a warmup.

    `call` returns its item count. If startup dominates so much that the difference in time would
    be noise, the rate is that of the whole call on `large_input`.
    """
    call(small_input)
    item_counts, durations = [0, 0], [list[float](), list[float]()]
    while not durations[1] or sum(durations[1]) < duration_seconds:
        for index, call_input in enumerate((small_input, large_input)):
            start_time = time.perf_counter()
            item_counts[index] = call(call_input)
            durations[index].append(time.perf_counter() - start_time)
    small_seconds, large_seconds = map(statistics.median, durations)
    if large_seconds < _MIN_DURATION_RATIO * small_seconds:
        rate = item_counts[1] / large_seconds
        return {"rate": rate, "seconds": large_seconds, "note": "includes startup"}
    rate = (item_counts[1] - item_counts[0]) / (large_seconds - small_seconds)
    return {"rate": rate, "seconds": large_seconds}


@dataclasses.dataclass(frozen=True)
class Job:
    """A call of a function that returns `Measurements`."""

    function_name: str
    """`module:function`, within this package."""
    arguments: tuple[Any, ...] = ()
    required_modules: tuple[str, ...] = ()
    """The job is skipped unless these are installed."""
    is_single_core: bool = False


def is_installed(module_name: str) -> bool:
    return importlib.util.find_spec(module_name) is not None


class JobRunner:
    """Runs equal jobs once. The compilation caches are in `scratch_directory`, and start empty."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self._inductor_directory = scratch_directory / "inductor"
        self._measurements_by_job: dict[Job, Measurements] = {}
        self._environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(scratch_directory / "jax"),
            "TORCHINDUCTOR_CACHE_DIR": str(self._inductor_directory),
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        }

    def run_job(self, job: Job) -> Measurements:
        if job not in self._measurements_by_job:
            self._measurements_by_job[job] = self._run_uncached(job)
        return self._measurements_by_job[job]

    def fill_inductor_cache(self, jobs: Sequence[Job], process_count: int) -> None:
        """Runs `jobs` concurrently, so that `torch.compile` finds their kernels in its cache."""
        list(map_in_threads(self._run_uncached, jobs, process_count))
        # Triton's autotuner timed its kernels on a contended GPU, so discard what it selected.
        for path in list(self._inductor_directory.rglob("*.best_config")):
            path.unlink()

    def _run_uncached(self, job: Job) -> Measurements:
        if missing_names := [name for name in job.required_modules if not is_installed(name)]:
            return {"skipped": f"{', '.join(missing_names)} is not installed"}
        if job.is_single_core and not hasattr(os, "sched_setaffinity"):
            return {"skipped": "this system cannot restrict a process to one core"}
        with tempfile.TemporaryDirectory(dir=self._scratch_directory) as directory:
            result_path = Path(directory) / "measurements.json"
            process = subprocess.run(
                [sys.executable, "-m", __name__, str(result_path), str(int(job.is_single_core))],
                input=pickle.dumps((job.function_name, job.arguments)),
                capture_output=True,
                cwd=REPOSITORY_ROOT,
                env=self._environment | {"TMPDIR": directory},
            )
            if result_path.exists():
                return json.loads(result_path.read_bytes())
        log = process.stderr.decode(errors="replace").strip()
        print(f"{job.function_name} failed:\n{log[-3000:]}", file=sys.stderr)
        last_line = log.rpartition("\n")[2][:200]
        return {"failed": f"exit status {process.returncode}: {last_line}"}


def describe_device() -> Measurements:
    """A job, because a main process that imported JAX would hold the device's memory."""
    import jax

    return {"platform": jax.default_backend(), "kind": jax.devices()[0].device_kind}


def _get_peak_host_gb() -> float:
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9  # Bytes on macOS.
    # On Linux, `ru_maxrss` starts at the parent process's peak.
    return int(status_path.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def _run_worker(result_path: Path, is_single_core: bool) -> None:
    """Makes the call that is pickled on standard input, and writes its measurements as JSON."""
    if is_single_core:  # This precedes the imports, so that their threads inherit the affinity.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    configure_environment(is_distributed=False)
    retain_freed_memory()  # As in a command on slides, and for the baselines too.
    function_name, arguments = pickle.load(sys.stdin.buffer)
    measurements = pkgutil.resolve_name(f"experiments.benchmarks.{function_name}")(*arguments)
    result_path.write_text(json.dumps({"host_gb": _get_peak_host_gb()} | measurements))


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), is_single_core=sys.argv[2] == "1")
