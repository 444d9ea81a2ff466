"""The time, disk and memory of each stage of a study: counts of work, divided by measured rates.

The constants convert work into the units of `Speed`. They were fitted to runs on one CPU core, and
the accelerator's traffic to XLA's plan for an H100.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from dcmil_jax.commands.settings import Settings
from dcmil_jax.commands.study_plan import format_bytes
from dcmil_jax.commands.sweep import count_grid_points, parse_sweep
from dcmil_jax.config import TileConfig
from dcmil_jax.encoders.curriculum_training import MAX_INTERLEAVED_FOLD_COUNT, CurriculumTrainer
from dcmil_jax.models.branch import CAM_STRIDE
from dcmil_jax.models.soft_bag import EMBEDDING_DIM
from dcmil_jax.pipeline.frozen_encoders import EncoderCost
from dcmil_jax.pipeline.input_sizes import InputSizes
from dcmil_jax.runtime.device_speed import Speed
from dcmil_jax.runtime.hardware import get_encoder_dtype, is_cpu_backend
from dcmil_jax.runtime.memory import get_cache_bytes
from dcmil_jax.runtime.remaining_time import Stage
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.survival.large_bags import SamplingPlan

# Costs on the host, in `Speed.python_items`.
_SLIDE_COST, _TILE_COST, _FILE_COST, _PATIENT_COST = 2.5e5, 1e3, 1e4, 3e3
_BRANCH_STEP_COST, _SURVIVAL_STEP_COST, _SURVIVAL_RUN_COST = 8e4, 1e4, 1e6
_BRANCH_COMPILATION_COST, _ENCODER_COMPILATION_COST, _SURVIVAL_COMPILATION_COST = 1.5e8, 5e7, 1e8
_REPORT_COST, _HEATMAPS_COST = 5e7, 6e7
# The cost of decoding a pixel, and of producing a stored pixel, in `Speed.jpeg_pixels`.
_DECODING_COST, _STORING_COST = 0.5, 0.9
_JPEG_BYTES_PER_PIXEL = 0.35
_FEATURE_BYTE_COST = 110
"""Hashing, checking and sampling one byte of a feature file, in `Speed.memory_bytes`."""
# A forward pass costs as much as moving this many values for each pixel and stem channel. The
# pixels themselves count as `_PIXEL_CHANNEL_COUNT` channels.
_CPU_TRAFFIC, _ACCELERATOR_TRAFFIC, _PIXEL_CHANNEL_COUNT = 11, 2.4, 20
_ACTIVATIONS_PER_CHANNEL = 2
"""The values that a training step holds for each pixel and stem channel."""
_TILING_THREAD_BYTES, _ENCODING_WORKSPACE_BYTES, _SURVIVAL_WORKSPACE_BYTES = 5e7, 5e8, 6e8
_REPORT_BYTES = 1e7


@dataclasses.dataclass(frozen=True)
class _Features:
    """The feature files that Curriculum II reads."""

    instance_size: int
    """The rows of `InputSizes.row_counts` in one instance."""
    dim: int
    itemsize: int
    set_count: int

    def count_bytes(self, instance_count: float) -> float:
        return float(instance_count) * self.dim * self.itemsize * self.set_count


def count_branch_flops(width: int, branch_index: int) -> float:
    """Returns the operations of a branch's forward pass for each pixel of its tiles."""
    stem, stages, modules = 36.75 * width, 6.25 * width**2, 0.406 * branch_index * width**2
    return 2 * (stem + stages + modules)


@dataclasses.dataclass(frozen=True)
class StageCosts:
    settings: Settings
    sizes: InputSizes
    speed: Speed

    def estimate_tiling(self) -> Stage:
        sizes = self.sizes
        assert sizes.spec
        tile_count, pixel_count = sizes.untiled_count, _count_pixels(sizes.spec)
        # A reused slide is still opened and hashed.
        host_cost = _SLIDE_COST * len(sizes.row_counts) + _TILE_COST * tile_count
        codec_cost = _STORING_COST * pixel_count + _DECODING_COST * sizes.decoding_cost
        core_seconds = tile_count * codec_cost / self.speed.jpeg_pixels
        return Stage(
            name="Converting tiles" if self.settings.paths.tiles else "Tiling",
            work=f"{tile_count:,.0f} new tiles from {len(sizes.row_counts):,} slides",
            seconds=(core_seconds + host_cost / self.speed.python_items) / self._thread_count,
            disk_bytes=tile_count * pixel_count * _JPEG_BYTES_PER_PIXEL,
            memory_bytes=_TILING_THREAD_BYTES * self._thread_count,
        )

    def estimate_curriculum(
        self, trainer: CurriculumTrainer, trained_fold_counts: Sequence[int]
    ) -> Iterator[Stage]:
        """Yields a stage for each branch, including the pass that caches its outputs."""
        assert self.sizes.spec
        folds, config = self.sizes.splits.folds, trainer.config
        train_count, validation_count = (
            np.mean([self._count_labeled_tiles(getattr(fold, role)) for fold in folds])
            for role in ("train", "validation")
        )
        tile_count = self._count_labeled_tiles(list(self.sizes.splits.slides_by_patient))
        for index, size_px in enumerate(self.sizes.spec.sizes_px):
            fold_count = len(folds) - trained_fold_counts[index]
            parameters = trainer.get_hyperparameters(index, self.sizes.spec)
            epoch_count = parameters.epoch_count
            batch_size = parameters.batch_size * config.instance_size
            # The backward pass costs two forward passes through the layers that train.
            trained_fraction = 0.3 if index and trainer.training.freeze_layers else 1
            pass_count = epoch_count * (train_count * (1 + 2 * trained_fraction) + validation_count)
            pass_count += train_count + validation_count
            step_count = epoch_count * math.ceil(train_count / batch_size)
            step_values = batch_size * size_px**2 * config.width * _ACTIVATIONS_PER_CHANNEL
            step_bytes = step_values * self._itemsize * trained_fraction / jax.device_count()
            pixel_bytes = 3 * tile_count * size_px**2
            is_cached = pixel_bytes <= get_cache_bytes(self.settings.runtime, step_bytes)
            seconds = self._add_decoding(
                fold_count * pass_count * size_px**2 * self._time_branch_pixel(index),
                tile_count * size_px**2 * (2 if is_cached else 1 + epoch_count),
            )
            host_cost = _BRANCH_COMPILATION_COST + _BRANCH_STEP_COST * fold_count * step_count
            output_bytes = 4 * ((index + 1) * 4 * config.width + (size_px // CAM_STRIDE) ** 2)
            yield Stage(
                name=f"Curriculum I, branch {index + 1}",
                work=f"{fold_count} folds x {epoch_count} epochs x {train_count:,.0f} tiles",
                seconds=seconds + host_cost / self.speed.python_items if fold_count else 0,
                disk_bytes=fold_count * (train_count + validation_count) * output_bytes,
                memory_bytes=step_bytes + is_cached * pixel_bytes if fold_count else 0,
                bar_count=math.ceil(len(folds) / MAX_INTERLEAVED_FOLD_COUNT),
            )

    def estimate_curriculum_encoding(self) -> Iterator[Stage]:
        """Yields the encoding with each fold's branches, and all later stages."""
        assert self.sizes.spec
        config, sizes_px = self.settings.encoder, self.sizes.spec.sizes_px
        tile_seconds = sum(size**2 * self._time_branch_pixel(i) for i, size in enumerate(sizes_px))
        fold_count, feature_dim = len(self.sizes.splits.folds), 4 * config.width * len(sizes_px)
        features = _Features(config.instance_size, feature_dim, 4, fold_count)
        yield self._estimate_encoding(self.sizes.spec, tile_seconds, 0, features)
        yield from self._estimate_survival(features, _HEATMAPS_COST)

    def estimate_frozen_encoding(self, cost: EncoderCost) -> Iterator[Stage]:
        """Yields the encoding with a frozen encoder, and all later stages."""
        # Such networks reach about half the rate of a matrix product.
        tile_seconds = 2 * cost.flops_per_tile / self.speed.encoder_flops / jax.device_count()
        features = _Features(1, cost.feature_dim, self._itemsize, 1)
        weight_bytes = 8 * cost.parameter_count  # They are copied when they are loaded.
        yield self._estimate_encoding(cost.tile_config, tile_seconds, weight_bytes, features)
        yield from self._estimate_survival(features)

    def estimate_feature_study(self) -> Iterator[Stage]:
        sizes = self.sizes
        return self._estimate_survival(
            _Features(1, sizes.feature_dim, sizes.feature_itemsize, sizes.feature_set_count)
        )

    def _estimate_encoding(
        self, config: TileConfig, tile_seconds: float, weight_bytes: float, features: _Features
    ) -> Stage:
        tile_count = sum(self.sizes.row_counts.values())
        device_seconds = features.set_count * tile_count * tile_seconds
        file_count = features.set_count * len(self.sizes.row_counts)
        host_cost = _ENCODER_COMPILATION_COST + _FILE_COST * file_count
        return Stage(
            name="Encoding",
            work=f"{tile_count:,.0f} tiles x {features.set_count} encoders",
            seconds=self._add_decoding(device_seconds, tile_count * _count_pixels(config))
            + host_cost / self.speed.python_items,
            disk_bytes=features.count_bytes(tile_count / features.instance_size),
            memory_bytes=weight_bytes + _ENCODING_WORKSPACE_BYTES,
        )

    def _estimate_survival(self, features: _Features, figure_cost: float = 0) -> Iterator[Stage]:
        """Yields the stages from the feature files on. Every model is costed as DC-MIL."""
        splits, config, speed = self.sizes.splits, self.settings.survival_training, self.speed
        lengths = np.array(
            [self._count_instances(id_, features.instance_size) for id_ in splits.slides_by_patient]
        )
        file_count, file_bytes = (
            features.set_count * len(splits.slide_ids),
            features.count_bytes(lengths.sum()),
        )
        yield Stage(
            name="Reading features",
            work=f"{file_count:,} files, {format_bytes(file_bytes)}",
            seconds=_FILE_COST * file_count / speed.python_items
            + _FEATURE_BYTE_COST * file_bytes / speed.memory_bytes,
            bar_count=3,
        )

        plan = SamplingPlan.from_config(config)
        sample_lengths = plan.compute_sample_lengths(lengths)
        rotation_count = config.rotations if splits.config.protocol == "nested" else 1
        rejected_count = count_grid_points(parse_sweep(self.settings.experiment.sweep)) - 1
        seed_count = config.ensemble_size * (2 if self.settings.experiment.start_from else 1)
        run_count = len(splits.folds) * (rotation_count + rejected_count) * seed_count
        scored_count = len(splits.folds) * rotation_count * seed_count
        train_count, validation_count = len(splits.folds[0].train), len(splits.folds[0].validation)
        # The embedding dominates. The narrow layers cost as much as 400 more features.
        row_seconds = 2 * EMBEDDING_DIM * (features.dim + 400) / speed.flops
        # A training row costs three forward passes.
        epoch_row_count = 3 * train_count * plan.train.compute_lengths(sample_lengths).mean()
        epoch_row_count += validation_count * plan.validation.compute_lengths(sample_lengths).mean()
        step_count = config.epochs * math.ceil(train_count / config.batch_size)
        # An accelerator trains all runs in one program.
        step_cost = _SURVIVAL_STEP_COST * step_count * (run_count if is_cpu_backend() else 1)
        host_cost = _SURVIVAL_COMPILATION_COST + _SURVIVAL_RUN_COST * run_count + step_cost
        sample_bytes = features.count_bytes(sample_lengths.sum())
        yield Stage(
            name="Curriculum II",
            work=f"{run_count} runs x {config.epochs} epochs x {train_count:,} patients",
            seconds=run_count * config.epochs * epoch_row_count * row_seconds
            + host_cost / speed.python_items,
            disk_bytes=sample_bytes if sample_bytes < file_bytes else 0,
            memory_bytes=min(sample_bytes, get_cache_bytes(self.settings.runtime))
            + _SURVIVAL_WORKSPACE_BYTES,
        )
        if self.settings.experiment.fold is not None:
            return
        yield Stage(
            name="Scoring",
            work=f"{scored_count} runs x {lengths.sum():,} instances",
            seconds=scored_count * lengths.sum() * row_seconds,
            memory_bytes=min(file_bytes, _SURVIVAL_WORKSPACE_BYTES),
        )
        yield Stage(
            name="Report",
            work=f"{len(lengths):,} patients",
            seconds=(_REPORT_COST + figure_cost + _PATIENT_COST * len(lengths))
            / speed.python_items,
            disk_bytes=_REPORT_BYTES,
        )

    def _count_instances(self, patient_id: str, instance_size: int) -> int:
        slide_ids = self.sizes.splits.slides_by_patient[patient_id]
        return sum(math.ceil(self.sizes.row_counts[id_] / instance_size) for id_ in slide_ids)

    def _count_labeled_tiles(self, patient_ids: Sequence[str]) -> int:
        """Counts the tiles that Curriculum I takes, with the padding of each last instance."""
        size, labels = self.settings.encoder.instance_size, self.sizes.splits.get_risk_labels
        pairs = zip(patient_ids, labels(patient_ids), strict=True)
        return size * sum(self._count_instances(id_, size) for id_, label in pairs if label >= 0)

    def _time_branch_pixel(self, branch_index: int) -> float:
        """Returns the seconds of a forward pass for each pixel: arithmetic plus memory traffic."""
        width = self.settings.encoder.width
        traffic = _CPU_TRAFFIC if is_cpu_backend() else _ACCELERATOR_TRAFFIC
        moved_bytes = traffic * (width + _PIXEL_CHANNEL_COUNT) * self._itemsize
        flop_seconds = count_branch_flops(width, branch_index) / self.speed.encoder_flops
        return (flop_seconds + moved_bytes / self.speed.memory_bytes) / jax.device_count()

    def _add_decoding(self, device_seconds: float, pixel_count: float) -> float:
        """Decoding competes with the network on a CPU, and overlaps with it on an accelerator."""
        seconds = _DECODING_COST * pixel_count / self.speed.jpeg_pixels / self._thread_count
        return device_seconds + seconds if is_cpu_backend() else max(device_seconds, seconds)

    @functools.cached_property
    def _thread_count(self) -> int:
        return min(get_thread_count(self.settings.runtime.threads), get_thread_count(None))

    @functools.cached_property
    def _itemsize(self) -> int:
        return np.dtype(get_encoder_dtype(self.settings.runtime)).itemsize


def _count_pixels(config: TileConfig) -> int:
    """Returns the pixels of one tile, over all magnifications."""
    return sum((config.tile_px >> exponent) ** 2 for exponent in range(config.magnifications))
