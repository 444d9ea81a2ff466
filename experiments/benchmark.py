"""Times every stage of dcmil-jax and of a PyTorch baseline, on generated inputs.

    python -m experiments.benchmark [--stages=train,encode] [--out=out/benchmark]
    python -m experiments.benchmark --stages=scaling
    python -m experiments.benchmark --stages=tiling --slides=my_slides/

It uses one GPU if JAX finds one, and otherwise the CPU. To measure 2 cores of a larger machine,
prefix the command with `JAX_PLATFORMS=cpu taskset -c 0,1`. A row that needs a missing library is
skipped, and names it. docs/hardware.md has the results.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import app, flags

if not __package__:  # The file was started as a script.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from dcmil_jax.errors import InputError
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.slides.discovery import find_slides
from experiments.benchmarks import results
from experiments.benchmarks.inputs import BenchmarkInputs
from experiments.benchmarks.stages import STAGES
from experiments.benchmarks.timing import Job, JobRunner
from experiments.benchmarks.workloads import SIZES


def run_benchmark(
    stage_names: Sequence[str],
    output_directory: Path,
    sizes_name: str | None = None,
    slides: Path | None = None,
    torch_compile: bool | None = None,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Returns the table and the run's metadata. The output files are rewritten after each row."""
    if not stage_names or set(stage_names) - STAGES.keys():
        raise InputError(
            f"--stages takes some of {','.join(STAGES)}, not {','.join(stage_names)!r}."
        )
    if slides:
        find_slides(slides)  # Validates the path before any slow work.
    output_directory.mkdir(parents=True, exist_ok=True)
    start_time = time.perf_counter()

    def log_progress(message: str) -> None:
        print(f"[{time.perf_counter() - start_time:3.0f} s] {message}", file=sys.stderr)

    with tempfile.TemporaryDirectory(prefix="dcmil-benchmark-") as scratch_directory:
        runner = JobRunner(Path(scratch_directory))
        device = runner.run_job(Job("timing:describe_device"))
        if "failed" in device:
            raise InputError(f"JAX does not start ({device['failed']}).")
        is_cpu, core_count = device["platform"] == "cpu", get_thread_count(None)
        machines = {"cpu": f"{core_count} CPU cores", "gpu": results.GPU_MACHINE}
        machine = machines.get(device["platform"]) or str(device["kind"])
        sizes_name = sizes_name or ("small" if is_cpu else "large")
        inputs = BenchmarkInputs(
            sizes=SIZES[sizes_name],
            directory=Path(scratch_directory),
            runner=runner,
            is_cpu=is_cpu,
            should_compile=not is_cpu if torch_compile is None else torch_compile,
            user_slides=slides.resolve() if slides else None,
        )
        log_progress(f"Writing the inputs. Device: {device['kind']}")
        rows = [row for name in dict.fromkeys(stage_names) for row in STAGES[name](inputs)]
        tuned_jobs = list({job for row in rows if (job := row.baseline_jobs.get("tuned"))})
        if inputs.should_compile and len(tuned_jobs) > 1 and core_count >= 4:
            log_progress("Compiling the tuned baseline")
            runner.fill_inductor_cache(tuned_jobs, core_count // 2)
        compile_text = ", compiled" if inputs.should_compile else ""
        metadata = results.describe_environment(device["kind"]) | {
            "sizes": f"{sizes_name}, with instances of {inputs.sizes.instance_size} tiles",
            "tuned": ("float32" if is_cpu else "bfloat16") + compile_text,
        }
        records = []
        for row_number, row in enumerate(rows, 1):
            log_progress(f"{row_number}/{len(rows)} {row.stage}")
            records += list(results.measure_row(row, runner.run_job, machine))
            metadata["duration"] = f"{time.perf_counter() - start_time:.0f} s"
            # The targets of other machines have no entry point, and come last.
            table = pd.DataFrame(records, columns=results.COLUMNS).sort_values(
                "through", key=pd.isna, kind="stable", ignore_index=True
            )
            results.write_results(output_directory, table, metadata)
    return table, metadata


def define_flags() -> None:
    default_stages = [name for name in STAGES if name != "scaling"]
    flags.DEFINE_list("stages", default_stages, f"Groups of rows, from {', '.join(STAGES)}.")
    flags.DEFINE_string("out", "out/benchmark", "Directory for benchmark.csv and benchmark.md.")
    flags.DEFINE_enum(
        "sizes",
        None,
        list(SIZES),
        "Default: large on an accelerator, small on CPU. tiny only tests that the rows run.",
    )
    flags.DEFINE_string(
        "slides", None, "A slide or directory to tile in place of generated slides."
    )
    flags.DEFINE_bool("torch_compile", None, "Compile the tuned baseline. Default: on a GPU.")


def main(arguments: Sequence[str]) -> int:
    if arguments[1:]:
        raise app.UsageError(f"Unexpected argument {arguments[1]}. Did you mean --stages?")
    values = flags.FLAGS
    slides = Path(values.slides).expanduser() if values.slides else None
    try:
        table, metadata = run_benchmark(
            values.stages, Path(values.out).expanduser(), values.sizes, slides, values.torch_compile
        )
    except InputError as error:
        raise app.UsageError(str(error)) from error
    print(results.format_markdown(table, metadata))
    return int((table["result"] == results.FAILED).any())


if __name__ == "__main__":
    define_flags()
    app.run(main)
