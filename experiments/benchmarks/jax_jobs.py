"""Jobs that time dcmil-jax on the device: both curriculums, encoding and prediction."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import dcmil_jax
from dcmil_jax import config
from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.feature_files import find_feature_files, open_feature_files
from dcmil_jax.bags.loader import BagLoader, BatchChunk
from dcmil_jax.encoders.branch_training import BranchTrainer, FoldSlides, LabeledSlides, train_epoch
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer
from dcmil_jax.encoders.output_cache import OutputCache, get_output_shapes
from dcmil_jax.encoders.tile_loader import TileLoader
from dcmil_jax.models.branch import CAM_STRIDE, Branch, BranchOutputs
from dcmil_jax.pipeline.saved_model import load_model, save_model
from dcmil_jax.runtime.hardware import get_precision
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.survival.interface import LabeledBags, TrainingRun
from dcmil_jax.survival.network_model import DCMILModel
from dcmil_jax.tiles.decoding import decode_batches, select_decoder
from dcmil_jax.tiles.store import StoredSlide, open_store
from experiments import seeded_weights
from experiments.benchmarks import workloads
from experiments.benchmarks.timing import Measurements, measure_marginal_rate, measure_repeated_rate
from experiments.benchmarks.workloads import Sizes

_DEVICE_LOADER_NAME = "on the device"
_UNLIMITED_CACHE_GB = 1e6
_WARMUP_EPOCH_COUNT = 2
_DEFAULT_RUNTIME = config.RuntimeConfig()


def _add_jax_statistics(job: Callable[..., Measurements]) -> Callable[..., Measurements]:
    """Adds `compile_s` (tracing, lowering and compiling) and `device_gb` to a job's results."""

    @functools.wraps(job)
    def run_job(*arguments: Any) -> Measurements:
        spans = []

        def record_span(event: str, start_time: float, end_time: float, **_: Any) -> None:
            if event.startswith("/jax/core/compile/"):
                spans.append((start_time, end_time))

        jax.monitoring.register_event_time_span_listener(record_span)
        measurements = job(*arguments)
        compile_seconds = latest_end_time = 0.0
        for start_time, end_time in sorted(spans):  # Spans may be nested.
            compile_seconds += max(0, end_time - max(start_time, latest_end_time))
            latest_end_time = max(latest_end_time, end_time)
        peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        device_gb = peak_bytes / 1e9 if peak_bytes else None
        return measurements | {"compile_s": compile_seconds, "device_gb": device_gb}

    return run_job


def _create_random_cache(slides: Sequence[StoredSlide], branch: Branch) -> OutputCache:
    """Returns random values in place of the outputs of a trained `branch`."""
    size_px, rng = slides[0].spec.sizes_px[branch.branch_index], np.random.default_rng(0)
    cache = OutputCache(Path(tempfile.mkdtemp()), branch, size_px)
    shapes = get_output_shapes(branch.branch_index + 1, branch.width, size_px // CAM_STRIDE)
    for slide in slides:
        arrays: Any = (rng.random((len(slide), *shape), np.float32) for shape in shapes)
        cache.write_outputs(slide, BranchOutputs(*arrays))
    return cache


@_add_jax_statistics
def measure_branch_training(
    sizes: Sizes, store: Path, branch_index: int, is_on_device: bool, width: int = 64
) -> Measurements:
    """Times the second epoch, without validation. The first one compiles and fills the cache."""
    slides = open_store(store)
    runtime = config.RuntimeConfig(cache_gb=_UNLIMITED_CACHE_GB if is_on_device else 0)
    curriculum = CurriculumTrainer(
        config=config.EncoderConfig(
            width=width, instance_size=sizes.instance_size, mask_pixels=True
        ),
        training=config.EncoderTrainingConfig(
            encoder_epochs=(2,), encoder_batch_size=sizes.instances_per_batch, freeze_layers=True
        ),
        runtime=runtime,
        seed=0,
    )
    previous_outputs = None
    if branch_index:
        previous_branch = curriculum.create_steps(branch_index - 1).branch
        previous_outputs = _create_random_cache(slides, previous_branch)
    labeled_slides = LabeledSlides(slides, np.arange(len(slides)) % 2)
    loader = TileLoader(slides, branch_index, runtime)
    trainer = BranchTrainer(
        steps=curriculum.create_steps(branch_index),
        hyperparameters=curriculum.get_hyperparameters(branch_index, slides[0].spec),
        loader=loader,
        slides=FoldSlides(labeled_slides, LabeledSlides(slides[:1], np.zeros(1, int))),
        seed=0,
        fold_index=0,
        checkpoint_directory=Path(tempfile.mkdtemp()),
        previous_outputs=previous_outputs,
    )
    list(train_epoch([trainer], loader))
    trainer.validate_epoch()
    start_time = time.perf_counter()
    list(train_epoch([trainer], loader))
    seconds = time.perf_counter() - start_time
    feed = _DEVICE_LOADER_NAME if is_on_device else select_decoder(runtime)
    return {"rate": sum(map(len, slides)) / seconds, "seconds": seconds, "feed": feed}


def write_models(sizes: Sizes, directory: Path) -> Measurements:
    """Writes models of one fold and of `FOLD_COUNT` folds, each under its fold count."""
    scratch_directory = Path(tempfile.mkdtemp())
    paths: Any = {name: scratch_directory / f"{name}.npz" for name in ("encoder", "survival")}
    for network, path in paths.items():
        state_dict: Any = seeded_weights.create_state_dict(network)
        np.savez(path, **state_dict)
    model = load_model(dcmil_jax.import_reference(**paths, out=scratch_directory / "model"))
    encoders, survival = model.encoders, model.survival
    assert encoders and survival
    for fold_count in (1, workloads.FOLD_COUNT):
        fingerprints = {fold: f"fold {fold}" for fold in range(fold_count)}
        states: Any = {
            fold: dataclasses.replace(encoders.states[0], fingerprint=fingerprint)
            for fold, fingerprint in fingerprints.items()
        }
        ensembles = dict.fromkeys(fingerprints, survival.ensembles[0])
        model = dataclasses.replace(
            model,
            encoders=dataclasses.replace(encoders, tile_spec=sizes.tile_spec, states=states),
            survival=dataclasses.replace(survival, ensembles=ensembles, encoder_ids=fingerprints),
        )
        save_model(model, directory / str(fold_count))
    return {}


def _run_command(command: Callable[..., Any], sizes: Sizes, **flags: Any) -> Any:
    """Uses a new output directory, so that no features are reused."""
    return command(**flags, encode_batch_size=sizes.encode_batch_size, out=tempfile.mkdtemp())


@_add_jax_statistics
def measure_store_encoding(
    sizes: Sizes, model: Path, small_store: Path, large_store: Path
) -> Measurements:
    tile_counts = {store: sum(map(len, open_store(store))) for store in (small_store, large_store)}

    def encode_store(store: Path) -> int:
        result = _run_command(dcmil_jax.encode, sizes, model_dir=model, tiles=store)
        return tile_counts[store] * len(result.files)

    rates = measure_marginal_rate(encode_store, small_store, large_store, sizes.duration_seconds)
    return rates | {"feed": select_decoder(_DEFAULT_RUNTIME)}


@_add_jax_statistics
def measure_vit_encoding(
    sizes: Sizes, vit_directory: Path, small_store: Path, large_store: Path
) -> Measurements:
    tile_counts = dict(zip((small_store, large_store), sizes.vit_tile_counts, strict=True))

    def encode_store(store: Path) -> int:
        dcmil_jax.encode(tile_features=vit_directory, tiles=store, out=tempfile.mkdtemp())
        return tile_counts[store]

    rates = measure_marginal_rate(encode_store, small_store, large_store, sizes.duration_seconds)
    return rates | {"feed": select_decoder(_DEFAULT_RUNTIME)}


@_add_jax_statistics
def measure_device_encoding(sizes: Sizes, model: Path, store: Path) -> Measurements:
    encoders = load_model(model).restore_encoders(get_precision(_DEFAULT_RUNTIME)).values()
    slide = open_store(store)[0]
    tile_indices = np.arange(sizes.device_batch_size) % len(slide)
    jpegs = [slide.read_jpegs(index, tile_indices) for index in range(slide.spec.magnifications)]
    (pixels,) = decode_batches([jpegs], slide.spec.sizes_px, config.RuntimeConfig(feed="threads"))
    device_pixels = DeviceMesh.create_local_mesh().shard_batch(pixels)
    rate = measure_repeated_rate(
        lambda: [encoder.encode_batch(device_pixels) for encoder, _ in encoders],
        len(tile_indices) * len(encoders),
        sizes.duration_seconds,
        jax.block_until_ready,
    )
    return {"rate": rate, "feed": _DEVICE_LOADER_NAME}


@_add_jax_statistics
def measure_prediction(
    sizes: Sizes, model: Path, small_slide: tuple[Path, int], large_slide: tuple[Path, int]
) -> Measurements:
    """Each slide is a path and its tile count."""

    def predict_slide(slide: tuple[Path, int]) -> int:
        path, tile_count = slide
        _run_command(dcmil_jax.predict, sizes, model_dir=model, slides=path)
        return tile_count

    rates = measure_marginal_rate(predict_slide, small_slide, large_slide, sizes.duration_seconds)
    return rates | {"feed": select_decoder(_DEFAULT_RUNTIME)}


@_add_jax_statistics
def measure_precision_error(sizes: Sizes, model: Path, store: Path) -> Measurements:
    """Returns the distance of bfloat16 features from float32 ones, in percent of their norm."""

    def encode_store(precision: str) -> np.ndarray:
        flags = {"model_dir": model, "tiles": store, "precision": precision, "feed": "threads"}
        paths = _run_command(dcmil_jax.encode, sizes, **flags).files[0]
        return np.concatenate([file.read() for file in open_feature_files(paths, 1).values()])

    actual, expected = encode_store("bfloat16"), encode_store("float32")
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return {"percent": 100 * float(relative_error), "feed": "threads"}


def _fit_survival_model(
    bags: BagDataset, train_count: int, epoch_count: int, fold_count: int = 1, seed_count: int = 1
) -> tuple[np.ndarray, str]:
    """Trains as the baseline does, on the first `train_count` bags, and validates on the others.

    Returns the start time of each (stack of runs, epoch), and where the bags were read from.
    """
    outcomes = workloads.generate_outcomes(len(bags))
    train, validation = (
        LabeledBags(indices, dcmil_jax.models.Outcomes(*(values[indices] for values in outcomes)))
        for indices in np.split(np.arange(len(bags)), [train_count])
    )
    hyperparameters = config.SurvivalTrainingConfig(
        epochs=epoch_count,
        optimizer="sgd",
        learning_rate=1e-4,
        batch_size=workloads.PATIENT_BATCH_SIZE,
        sub_bag_size=0,
    )
    runs = [
        TrainingRun(
            train=train,
            validation=validation,
            seed=run_index,
            hyperparameters=hyperparameters,
            group_key=f"fold {run_index // seed_count}",
        )
        for run_index in range(fold_count * seed_count)
    ]
    start_times, load_chunks = [], BagLoader.load_chunks

    def record_epoch_start(
        loader: BagLoader, bag_indices: np.ndarray, *arguments: Any
    ) -> Iterator[BatchChunk]:
        # Bag 0 is a training bag. The trainer has by now read all results of the previous epoch.
        if (bag_indices == 0).any():
            start_times.append(time.perf_counter())
        return load_chunks(loader, bag_indices, *arguments)

    with mock.patch.object(BagLoader, "load_chunks", record_epoch_start):
        DCMILModel(mean_path=False).fit_runs(bags, runs, Path(tempfile.mkdtemp()))
    feed = _DEVICE_LOADER_NAME if BagLoader(bags).is_resident else "from disk"
    return np.reshape(start_times, (-1, epoch_count)), feed


@_add_jax_statistics
def measure_survival_training(
    patient_counts: tuple[int, int],
    bag_size: int,
    epoch_count: int,
    fold_count: int = 1,
    seed_count: int = 1,
) -> Measurements:
    """Times `epoch_count` epochs with their validation, after a warmup. `seconds` is per epoch."""
    bags = BagDataset.from_arrays(list(workloads.generate_bags(sum(patient_counts), bag_size)))
    start_times, feed = _fit_survival_model(
        bags, patient_counts[0], _WARMUP_EPOCH_COUNT + epoch_count + 1, fold_count, seed_count
    )
    seconds = float(np.sum(start_times[:, -1] - start_times[:, _WARMUP_EPOCH_COUNT])) / epoch_count
    rate = patient_counts[0] * fold_count * seed_count / seconds
    return {"rate": rate, "seconds": seconds, "feed": feed}


@_add_jax_statistics
def measure_ragged_training(directory: Path, cache_gb: float) -> Measurements:
    """Trains one epoch on three quarters of the feature files. The time includes startup."""
    start_time = time.perf_counter()
    feature_files = open_feature_files(find_feature_files(directory), get_thread_count(None))
    patients = [[file] for file in feature_files.values()]
    bags = BagDataset.from_slides(patients, config.RuntimeConfig(cache_gb=cache_gb))
    _, feed = _fit_survival_model(bags, 3 * len(bags) // 4, epoch_count=1)
    padded_bytes = bags.nbytes * bags.lengths.max() / bags.lengths.mean()
    note = (
        f"one epoch took {time.perf_counter() - start_time:.0f} s; the bags hold "
        f"{bags.nbytes / 1e9:.2g} GB, or {padded_bytes / 1e9:.2g} GB if padded to the longest"
    )
    return {"feed": feed, "note": note}
