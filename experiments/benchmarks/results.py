"""The benchmark's table: its rows and their targets, and `benchmark.csv` and `benchmark.md`."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import psutil

from dcmil_jax.runtime import files
from dcmil_jax.runtime.threads import get_thread_count
from experiments.benchmarks.timing import Job, Measurements

ANY_MACHINE, GPU_MACHINE, TWO_CORE_MACHINE = "any", "a GPU", "2 CPU cores"
NOT_MEASURED, FAILED = "not measured", "failed"

_JAX_COLUMN = "ours"
_BASELINE_NAMES = ("published", "tuned", "other")
_MEMORY_KEYS = ("host_gb", "device_gb")
_MARKDOWN_COLUMNS = (
    *("stage", "input", "through", "feed", "unit", _JAX_COLUMN, *_BASELINE_NAMES),
    *(f"x_{name}" for name in _BASELINE_NAMES),
    *("target", "result", "compile_s", *_MEMORY_KEYS, "note"),
)
COLUMNS = (
    *_MARKDOWN_COLUMNS,
    *(f"{name}_{key}" for name in _BASELINE_NAMES for key in _MEMORY_KEYS),
)
_RECORDED_LIBRARIES = (
    *("dcmil-jax", "jax", "jaxlib", "flax", "torch", "numpy", "pillow", "opencv-python-headless"),
    *("tensorflow-cpu", "openslide-python", "timm"),
)
_METHOD_NOTES = """\
- `ours` is dcmil-jax. `published` is PyTorch in float32, with one instance or bag a call, one JPEG
  file a tile (prefetched on all cores) and DeepZoom tiling. `tuned` is PyTorch on whole batches
  that are on the device, with cached CAMs. An `x_` column is `ours` divided by that baseline.
- Rates exclude startup and compilation. A command's rate is the difference between two inputs.
- Branch training excludes validation, and the one pass that caches the previous branches. Only
  dcmil-jax augments. Curriculum II takes whole bags, and its time includes validation.
- "From a store" is `--cache_gb=0`. The page cache is warm for all measurements.
- `compile_s`, `host_gb` and `device_gb` are dcmil-jax's tracing and compilation, and peak memory.
  The compilation cache is empty at the first row, and later rows load the programs that they share.
"""


class Target(NamedTuple):
    """A bound on dcmil-jax's value or, with `baseline_name`, on its ratio to that baseline."""

    bound: float
    baseline_name: str | None = None
    is_upper_bound: bool = False

    def __str__(self) -> str:
        text = f"{'at most' if self.is_upper_bound else 'at least'} {self.bound:g}"
        return f"{text}x {self.baseline_name}" if self.baseline_name else text

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.is_upper_bound else value >= self.bound


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    stage: str
    input_description: str
    entry_point: str
    """The function or method that is timed."""
    unit: str
    measurement_key: str = "rate"
    """Selects the value to show from each job's `Measurements`."""
    job: Job
    baseline_jobs: Mapping[str, Job] = dataclasses.field(default_factory=dict)
    targets_by_machine: Mapping[str, Target] = dataclasses.field(default_factory=dict)
    note: str = ""


def measure_row(
    row: Row, run_job: Callable[[Job], Measurements], machine: str
) -> Iterator[dict[str, Any]]:
    """Yields the row's record on `machine`, and one for each target of another machine."""
    jobs = {_JAX_COLUMN: row.job, **row.baseline_jobs}
    results = {name: run_job(job) for name, job in jobs.items()}
    value = results[_JAX_COLUMN].get(row.measurement_key)
    record = {
        "stage": row.stage,
        "input": row.input_description,
        "through": row.entry_point,
        "unit": row.unit,
        _JAX_COLUMN: value,
        **{key: results[_JAX_COLUMN].get(key) for key in ("feed", "compile_s", *_MEMORY_KEYS)},
    }
    for name in row.baseline_jobs:
        record[name] = baseline_value = results[name].get(row.measurement_key)
        record[f"x_{name}"] = value / baseline_value if value and baseline_value else None
        record |= {f"{name}_{key}": results[name].get(key) for key in _MEMORY_KEYS}
    target = row.targets_by_machine.get(machine) or row.targets_by_machine.get(ANY_MACHINE)
    if target and target.baseline_name:
        value = record[f"x_{target.baseline_name}"]
    if any("failed" in measurements for measurements in results.values()):
        status = FAILED
    elif value is None:
        status = NOT_MEASURED
    elif target is None:
        status = "reported"
    else:
        status = "met" if target.is_met(value) else "missed"
    job_notes = [
        f"{name}: {measurements[key]}"
        for name, measurements in results.items()
        for key in ("skipped", "failed", "note")
        if key in measurements
    ]
    note = "; ".join(filter(None, [*job_notes, row.note]))
    yield record | {"target": str(target or ""), "result": status, "note": note}
    for target_machine, target in row.targets_by_machine.items():
        if target_machine not in (machine, ANY_MACHINE):
            note = f"needs {target_machine}, and this run had {machine}"
            yield {"stage": row.stage, "target": str(target), "result": NOT_MEASURED, "note": note}


def describe_environment(device_kind: str) -> dict[str, str]:
    """Returns the hardware and the library versions."""
    cpuinfo_path, processor = Path("/proc/cpuinfo"), platform.machine()
    for line in cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    versions = [f"Python {platform.python_version()}"]
    for library in _RECORDED_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{library} {importlib.metadata.version(library)}")
    memory_gb = psutil.virtual_memory().total / 1e9
    host = f"{get_thread_count(None)} cores of {processor}, {memory_gb:.0f} GB"
    return {"device": device_kind, "host": host, "versions": ", ".join(versions)}


def _format_cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, str):
        return value.translate({ord(character): f"\\{character}" for character in "\\|<"})
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_markdown(table: pd.DataFrame, metadata: Mapping[str, str]) -> str:
    """Omits the columns that are empty."""
    cells = table[list(_MARKDOWN_COLUMNS)].map(_format_cell)
    cells = cells.loc[:, (cells != "").any()]
    rows = [cells.columns, ["---"] * cells.shape[1], *cells.to_numpy()]
    table_text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    metadata_text = "".join(f"- {key.capitalize()}: {value}\n" for key, value in metadata.items())
    return f"# Benchmark\n\n{metadata_text}\n{table_text}\n{_METHOD_NOTES}"


def write_results(directory: Path, table: pd.DataFrame, metadata: Mapping[str, str]) -> None:
    files.write_csv(directory / "benchmark.csv", table.assign(**metadata))
    with files.write_file_atomically(directory / "benchmark.md") as temporary_path:
        temporary_path.write_text(format_markdown(table, metadata), encoding="utf-8")
