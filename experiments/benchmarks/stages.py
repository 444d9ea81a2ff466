"""The benchmark's rows, in the groups that `--stages` names."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from experiments.benchmarks.inputs import DEFAULT_SLIDE_FORMAT, BenchmarkInputs
from experiments.benchmarks.results import ANY_MACHINE, GPU_MACHINE, TWO_CORE_MACHINE, Row, Target
from experiments.benchmarks.timing import Job
from experiments.benchmarks.workloads import FEATURE_DIM, FOLD_COUNT, SEED_COUNT

_SLIDE_MODULES = ("openslide",)
_SMALL_GRID = (2, 1)
_BRANCH_ENTRY_POINT = "branch_training.train_epoch"
_SURVIVAL_ENTRY_POINT = "DCMILModel.fit_runs"
_SEQUENTIAL_NOTE = "PyTorch runs the models sequentially, at its rate for one"
_MIN_TRAINING_SPEEDUPS = {"published": (10, 10, 8), "tuned": (1.2, 1.4, 1.5)}
_MIN_TILING_SPEEDUPS = {
    "20x JPEG": 5,
    "40x JPEG": 9,
    "40x JPEG, odd sides": 9,
    "40x JPEG 2000": 2.3,
}
_SCALING_TOLERANCE = 1.1
_SCALING_WIDTH = 4
"""An encoder width at which the store, and not the network, determines the memory."""
_RAGGED_CACHE_GB = 1.0
_VIT_TILE_PX = 256
"""UNI's tiles, which both sides resize to 224 px."""


def _create_baseline_jobs(
    inputs: BenchmarkInputs, workload_name: str, modes: list[str], *arguments: Any
) -> dict[str, Job]:
    jobs = {}
    for mode in modes:
        settings = inputs.sizes, inputs.is_cpu, inputs.should_compile and mode == "tuned"
        job_arguments = workload_name, mode, *settings, *arguments
        jobs[mode] = Job("pytorch_jobs:measure_baseline", job_arguments, ("torch",))
    return jobs


def create_training_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    sizes, jpeg_directory = inputs.sizes, inputs.prepare_jpeg_files()
    for branch_index, size_px in enumerate(sizes.tile_spec.sizes_px):
        step_count = sizes.steps_per_epoch[branch_index]
        tile_count = sizes.count_batch_tiles(branch_index)
        store = inputs.prepare_store(step_count, tile_count)
        for mode, source in (("published", "from a store"), ("tuned", "on the device")):
            arguments = sizes, store, branch_index, mode == "tuned"
            min_speedup = _MIN_TRAINING_SPEEDUPS[mode][branch_index]
            yield Row(
                stage=f"Train branch {branch_index + 1}, {source}",
                input_description=f"{step_count} x {tile_count} tiles of {size_px} px",
                entry_point=_BRANCH_ENTRY_POINT,
                unit="tiles/s",
                job=Job("jax_jobs:measure_branch_training", arguments),
                baseline_jobs=_create_baseline_jobs(
                    inputs, "training", [mode], jpeg_directory, branch_index
                ),
                targets_by_machine={GPU_MACHINE: Target(min_speedup, mode)},
            )


def create_encoding_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    sizes, jpeg_directory = inputs.sizes, inputs.prepare_jpeg_files()
    small_count, single_model_count, all_folds_count = sizes.encode_tile_counts
    small_store = inputs.prepare_store(1, small_count)
    cases = [(1, single_model_count, 6), (FOLD_COUNT, all_folds_count, 18)]
    for fold_count, tile_count, min_speedup in cases:
        stage = f"Encode with {fold_count} folds" if fold_count > 1 else "Encode with one model"
        unit, note = ("tiles x folds/s", _SEQUENTIAL_NOTE) if fold_count > 1 else ("tiles/s", "")
        model = inputs.prepare_model(fold_count)
        large_store = inputs.prepare_store(tile_count // small_count, small_count)
        yield Row(
            stage=f"{stage}, from a store",
            input_description=f"{tile_count:,} tiles minus {small_count}",
            entry_point="dcmil_jax.encode",
            unit=unit,
            job=Job("jax_jobs:measure_store_encoding", (sizes, model, small_store, large_store)),
            baseline_jobs=_create_baseline_jobs(inputs, "encoding", ["published"], jpeg_directory),
            targets_by_machine={GPU_MACHINE: Target(min_speedup, "published")},
            note=note,
        )
        yield Row(
            stage=f"{stage}, on the device",
            input_description=f"batches of {sizes.device_batch_size} tiles",
            entry_point="CurriculumEncoder.encode_batch",
            unit=unit,
            job=Job("jax_jobs:measure_device_encoding", (sizes, model, small_store)),
            baseline_jobs=_create_baseline_jobs(inputs, "encoding", ["tuned"], jpeg_directory),
            targets_by_machine={GPU_MACHINE: Target(1.8, "tuned")},
            note=note,
        )


def create_vit_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    sizes = dataclasses.replace(inputs.sizes, tile_px=_VIT_TILE_PX)
    inputs = dataclasses.replace(inputs, sizes=sizes, directory=inputs.directory / "vit")
    small_count, large_count = sizes.vit_tile_counts
    vit_directory = sizes.vit.write_directory(inputs.directory / "weights")
    stores = (inputs.prepare_store(count, small_count) for count in (1, large_count // small_count))
    jpeg_directory = inputs.prepare_jpeg_files() / sizes.tile_spec.names[-1]
    baseline_arguments = sizes, inputs.is_cpu, vit_directory, jpeg_directory
    yield Row(
        stage=f"Encode with a ViT of {sizes.vit.depth} x {sizes.vit.width}, from a store",
        input_description=f"{large_count:,} tiles of {_VIT_TILE_PX} px minus {small_count}",
        entry_point="dcmil_jax.encode",
        unit="tiles/s",
        job=Job("jax_jobs:measure_vit_encoding", (sizes, vit_directory, *stores)),
        baseline_jobs={
            "other": Job("timm_jobs:measure_vit_encoding", baseline_arguments, ("timm", "torch"))
        },
        targets_by_machine={GPU_MACHINE: Target(2, "other"), ANY_MACHINE: Target(1, "other")},
        note="other is timm as TRIDENT calls it: eager, batches of 64, float16 autocast on a GPU",
    )


def create_survival_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    train_count, validation_count = patient_counts = inputs.sizes.patient_counts
    (small_size, small_epochs), (large_size, large_epochs) = inputs.sizes.bag_sizes_and_epochs
    gpu_targets = {GPU_MACHINE: Target(150, "published")}
    cases = [
        (small_size, small_epochs, 1, 1, gpu_targets | {TWO_CORE_MACHINE: Target(3, "published")}),
        (large_size, large_epochs, 1, 1, gpu_targets),
        (small_size, max(2, small_epochs // 10), FOLD_COUNT, SEED_COUNT, {}),
    ]
    for bag_size, epoch_count, fold_count, seed_count, targets in cases:
        runs_text = f"{fold_count} folds x {seed_count} seeds" if fold_count > 1 else "one run"
        arguments = patient_counts, bag_size, epoch_count, fold_count, seed_count
        yield Row(
            stage=f"Curriculum II, {bag_size:,} instances, {runs_text}",
            input_description=f"{train_count} + {validation_count} bags of {FEATURE_DIM} features",
            entry_point=_SURVIVAL_ENTRY_POINT,
            unit="bags x runs/s" if fold_count > 1 else "bags/s",
            job=Job("jax_jobs:measure_survival_training", arguments),
            baseline_jobs=_create_baseline_jobs(
                inputs, "survival", ["published", "tuned"], bag_size
            ),
            targets_by_machine=targets,
            note=_SEQUENTIAL_NOTE if fold_count > 1 else "",
        )


def create_tiling_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    def create_row(name: str, description: str, format_name: str, slides: Path) -> Row:
        arguments = inputs.sizes, inputs.prepare_slide(_SMALL_GRID, format_name), slides
        job, baseline_job = (
            Job(f"host_jobs:{function_name}", arguments, _SLIDE_MODULES, is_single_core=True)
            for function_name in ("measure_tiling", "measure_deepzoom_tiling")
        )
        target = Target(_MIN_TILING_SPEEDUPS[format_name], "published")
        return Row(
            stage=f"Tiling on one core, {name}",
            input_description=f"{description} minus {math.prod(_SMALL_GRID)}",
            entry_point="dcmil_jax.tile",
            unit="tiles/s",
            job=job,
            baseline_jobs={"published": baseline_job},
            targets_by_machine={} if inputs.user_slides else {ANY_MACHINE: target},
        )

    if slides := inputs.user_slides:
        yield create_row("your slides", f"the tiles of {slides.name}", DEFAULT_SLIDE_FORMAT, slides)
        return
    grid = inputs.sizes.tiling_grid
    for name in _MIN_TILING_SPEEDUPS:
        yield create_row(name, f"{math.prod(grid)} tiles", name, inputs.prepare_slide(grid, name))


def create_decoding_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    sizes = inputs.sizes
    for magnification_index, size_px in enumerate(sizes.tile_spec.sizes_px):
        arguments = sizes, inputs.prepare_store(1, sizes.decode_batch_size), magnification_index
        yield Row(
            stage=f"Decode {size_px} px tiles",
            input_description=f"batches of {sizes.decode_batch_size} tiles",
            entry_point="decode_batches",
            unit="tiles/s",
            job=Job("host_jobs:measure_decoding", (*arguments, "tfdata"), ("tensorflow",)),
            baseline_jobs={"other": Job("host_jobs:measure_decoding", (*arguments, "threads"))},
            targets_by_machine={ANY_MACHINE: Target(0.8, "other")},
            note="other is the thread pool",
        )


def create_prediction_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    small_slide, large_slide = (
        (inputs.prepare_slide(grid), math.prod(grid)) for grid in inputs.sizes.predict_grids
    )
    arguments = inputs.sizes, inputs.prepare_model(1), small_slide, large_slide
    tiles_text = f"{large_slide[1]:,} tiles minus {small_slide[1]}"
    yield Row(
        stage="Predict from a slide, one model",
        input_description=f"{tiles_text}, {DEFAULT_SLIDE_FORMAT}",
        entry_point="dcmil_jax.predict",
        unit="tiles/s",
        job=Job("jax_jobs:measure_prediction", arguments, _SLIDE_MODULES),
    )


def create_precision_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    tile_count = 2 * inputs.sizes.device_batch_size
    arguments = inputs.sizes, inputs.prepare_model(1), inputs.prepare_store(1, tile_count)
    yield Row(
        stage="bfloat16 features against float32",
        input_description=f"{tile_count} tiles, seeded weights",
        entry_point="dcmil_jax.encode",
        unit="% of the norm",
        measurement_key="percent",
        job=Job("jax_jobs:measure_precision_error", arguments),
        targets_by_machine={ANY_MACHINE: Target(2, is_upper_bound=True)},
    )


def create_help_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    yield Row(
        stage="dcmil --help",
        input_description="",
        entry_point="python -m dcmil_jax",
        unit="s",
        measurement_key="seconds",
        job=Job("host_jobs:measure_help", (inputs.sizes,)),
        targets_by_machine={ANY_MACHINE: Target(1, is_upper_bound=True)},
    )


def create_scaling_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    """Yields the rows that show how time and memory grow with the input."""
    sizes = inputs.sizes
    column_count, row_count = sizes.tiling_grid
    batch_tile_count, encode_tile_count = sizes.count_batch_tiles(2), sizes.encode_tile_counts[0]
    bag_size, epoch_count = sizes.bag_sizes_and_epochs[0]

    def create_tiling_job(scale: int) -> Job:
        slides = map(inputs.prepare_slide, (_SMALL_GRID, (column_count, row_count * scale)))
        return Job("host_jobs:measure_tiling", (sizes, *slides), _SLIDE_MODULES)

    def create_encoding_job(scale: int) -> Job:
        stores = (inputs.prepare_store(count, encode_tile_count) for count in (1, scale))
        return Job("jax_jobs:measure_store_encoding", (sizes, inputs.prepare_model(1), *stores))

    def create_training_job(scale: int) -> Job:
        step_count = scale * sizes.scaling_tile_count // batch_tile_count
        store = inputs.prepare_store(step_count, batch_tile_count)
        return Job("jax_jobs:measure_branch_training", (sizes, store, 2, False, _SCALING_WIDTH))

    def create_survival_job(patient_scale: int, bag_scale: int) -> Job:
        patient_counts = tuple(patient_scale * count for count in sizes.patient_counts)
        timed_epoch_count = max(2, epoch_count // (patient_scale * bag_scale))
        arguments = patient_counts, bag_scale * bag_size, timed_epoch_count
        return Job("jax_jobs:measure_survival_training", arguments)

    tiling_text, encoding_text = f"{column_count * row_count} tiles", f"{encode_tile_count} tiles"
    training_case = (
        f"{sizes.scaling_tile_count:,} tiles, branch 3, width {_SCALING_WIDTH}, --cache_gb=0",
        _BRANCH_ENTRY_POINT,
        create_training_job,
    )
    survival_case = f"{sum(sizes.patient_counts)} bags of {bag_size}", _SURVIVAL_ENTRY_POINT
    yield from (
        _create_scaling_row("Tiles: tiling", tiling_text, "dcmil_jax.tile", create_tiling_job),
        _create_scaling_row(
            "Tiles: encoding", encoding_text, "dcmil_jax.encode", create_encoding_job
        ),
        _create_scaling_row("Tiles: a training epoch", *training_case),
        _create_scaling_row("Host memory against store size", *training_case, is_memory=True),
        _create_scaling_row(
            "Patients: an epoch", *survival_case, lambda scale: create_survival_job(scale, 1)
        ),
        _create_scaling_row(
            "Bag size: an epoch", *survival_case, lambda scale: create_survival_job(1, scale)
        ),
        *_create_memory_rows(inputs),
    )


def _create_scaling_row(
    stage: str,
    description: str,
    entry_point: str,
    create_job: Callable[[int], Job],
    is_memory: bool = False,
) -> Row:
    """Compares the input at the scales 10 and 1. Time may grow tenfold, and memory not at all."""
    max_ratio = _SCALING_TOLERANCE * (1 if is_memory else 10)
    return Row(
        stage=stage,
        input_description=f"10 x {description}",
        entry_point=entry_point,
        unit="GB" if is_memory else "s",
        measurement_key="host_gb" if is_memory else "seconds",
        job=create_job(10),
        baseline_jobs={"other": create_job(1)},
        targets_by_machine={ANY_MACHINE: Target(max_ratio, "other", is_upper_bound=True)},
        note="other is a tenth of the input",
    )


def _create_memory_rows(inputs: BenchmarkInputs) -> Iterator[Row]:
    width, height = inputs.sizes.huge_slide_size
    tissue_box = width // 6, height // 5, 5 * width // 6, 4 * height // 5
    slide = inputs.prepare_custom_slide("40x JPEG", (width, height), tissue_box)
    yield Row(
        stage="Host memory: tiling a huge slide",
        input_description=f"{width:,} x {height:,} px, 40x JPEG, 40% tissue",
        entry_point="dcmil_jax.tile",
        unit="GB",
        measurement_key="host_gb",
        job=Job("host_jobs:measure_single_tiling", (inputs.sizes, slide), _SLIDE_MODULES),
        targets_by_machine={ANY_MACHINE: Target(2, is_upper_bound=True)},
    )
    bags_text = "{:,} bags up to {:,} x {:,}".format(*inputs.sizes.ragged_bags_shape)
    arguments = inputs.prepare_ragged_bags(), _RAGGED_CACHE_GB
    yield Row(
        stage="Host memory: training on ragged bags",
        input_description=f"{bags_text}, --cache_gb={_RAGGED_CACHE_GB:g}",
        entry_point=_SURVIVAL_ENTRY_POINT,
        unit="GB",
        measurement_key="host_gb",
        job=Job("jax_jobs:measure_ragged_training", arguments),
    )


STAGES = {
    "train": create_training_rows,
    "encode": create_encoding_rows,
    "vit": create_vit_rows,
    "survival": create_survival_rows,
    "tiling": create_tiling_rows,
    "feeds": create_decoding_rows,
    "predict": create_prediction_rows,
    "precision": create_precision_rows,
    "help": create_help_rows,
    "scaling": create_scaling_rows,
}
