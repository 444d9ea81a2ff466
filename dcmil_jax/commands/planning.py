"""Plans a study from its tables and file headers, and a short measurement of this machine."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterator

import psutil

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.commands.settings import Settings
from dcmil_jax.commands.stage_costs import StageCosts
from dcmil_jax.commands.study_plan import StudyPlan
from dcmil_jax.config import TileConfig
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import study
from dcmil_jax.pipeline.cohort_splits import CohortSplitter
from dcmil_jax.pipeline.frozen_encoders import EncoderCost, FrozenEncoderRequest
from dcmil_jax.pipeline.input_sizes import InputSizes, InputSurvey
from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.device_speed import measure_speed
from dcmil_jax.runtime.hardware import get_precision, is_cpu_backend
from dcmil_jax.runtime.memory import get_usable_device_bytes
from dcmil_jax.runtime.remaining_time import Stage
from dcmil_jax.runtime.threads import get_thread_count

_DRY_RUN_MEASUREMENT_SECONDS, _RUN_MEASUREMENT_SECONDS = 1.5, 0.1
_COMPILER_MEMORY_BYTES = 6e8
_FALLBACK_ENCODER = "resnet50"


@dataclasses.dataclass(frozen=True)
class StudyPlanner:
    settings: Settings
    cohort: Cohort
    encoding: CurriculumTrainer | FrozenEncoderRequest

    def create_plan(self) -> StudyPlan:
        """Raises the `InputError`s that tables and headers show."""
        notes: list[str] = []
        sizes = self._measure_input()
        splits = sizes.splits.select_fold(self.settings.experiment.fold)
        sizes = dataclasses.replace(sizes, splits=splits)
        if source := self.settings.source_model:
            source.validate_feature_dim(sizes.feature_dim or source.survival.feature_dim)
            if seen_slides := source.find_seen_slides(splits.slides_by_patient, {}):
                notes.append(f"--start_from was trained on {len(seen_slides)} of these slides.")
        stages = list(self._estimate_stages(sizes, notes))
        if excluded_count := len(excluded := sizes.splits.excluded):
            notes.append(f"Excluded: {excluded_count}. First: {excluded['reason'].iloc[0]}")
        if self.settings.get_flags()["model"] != "dcmil":
            notes.append("Curriculum II is estimated as for --model=dcmil.")
        directory = self.settings.paths.out.resolve()
        if (directory / "work").exists():
            notes.append("Features and survival models in --out may be reused, which saves time.")
        existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
        host_bytes = psutil.Process().memory_info().rss + _COMPILER_MEMORY_BYTES
        return StudyPlan(
            stages=stages,
            notes=notes,
            base_memory_bytes=host_bytes if is_cpu_backend() else 0,
            available_memory_bytes=get_usable_device_bytes(),
            free_disk_bytes=shutil.disk_usage(existing_directory).free,
        )

    def list_stages(self) -> list[Stage]:
        """Returns the stages for a run's remaining time. The run reports errors and warnings."""
        if distributed.is_primary_process():
            with contextlib.suppress(InputError, OSError), _suppress_logging():
                return self.create_plan().stages
        return []

    def _measure_input(self) -> InputSizes:
        settings, paths = self.settings, self.settings.paths
        survey = InputSurvey(
            splitter=CohortSplitter(self.cohort, settings.cohort, settings.split),
            output_directory=paths.out,
            thread_count=get_thread_count(settings.runtime.threads),
            is_exhaustive=paths.dry_run,
        )
        if paths.features:
            return survey.measure_features(paths.features, settings.explicit_flags)
        if paths.tiles:
            return survey.measure_store(paths.tiles, settings.get_required_tile_settings())
        assert paths.slides
        tile_config = settings.tile
        if isinstance(self.encoding, FrozenEncoderRequest):
            # The store keeps the magnifications that the survival model does not take.
            request = dataclasses.replace(self.encoding, max_magnifications=None)
            cost = request.estimate_cost(tile_config, settings.explicit_flags)
            tile_config = cost.tile_config if cost else tile_config
        return survey.measure_slides(paths.slides, tile_config, settings.slide)

    def _estimate_stages(self, sizes: InputSizes, notes: list[str]) -> Iterator[Stage]:
        settings, paths = self.settings, self.settings.paths
        duration = _DRY_RUN_MEASUREMENT_SECONDS if paths.dry_run else _RUN_MEASUREMENT_SECONDS
        speed = measure_speed(get_precision(settings.runtime), duration)
        costs = StageCosts(settings, sizes, speed)
        if sizes.spec is None:
            yield from costs.estimate_feature_study()
            return
        if paths.slides or sizes.untiled_count:
            yield costs.estimate_tiling()
        if isinstance(self.encoding, FrozenEncoderRequest):
            cost = self._estimate_encoder_cost(self.encoding, sizes.spec, notes)
            yield from costs.estimate_frozen_encoding(cost)
            return
        horizon_years = settings.cohort.horizon_years
        study.validate_curriculum(self.encoding, sizes.spec, sizes.splits, horizon_years)
        trained_counts = [0] * sizes.spec.magnifications
        if sizes.store and paths.dry_run:  # A run skips reused branches as soon as it finds them.
            fold_slides = study.get_fold_slides(sizes.store, sizes.splits)
            trained_counts = self.encoding.count_trained_folds(fold_slides, paths.out / "work")
        yield from costs.estimate_curriculum(self.encoding, trained_counts)
        yield from costs.estimate_curriculum_encoding()

    def _estimate_encoder_cost(
        self, request: FrozenEncoderRequest, tile_config: TileConfig, notes: list[str]
    ) -> EncoderCost:
        arguments = tile_config, self.settings.explicit_flags, bool(self.settings.paths.tiles)
        if cost := request.estimate_cost(*arguments):
            return cost
        notes.append(f"The cost of --tile_features is unknown, and taken as {_FALLBACK_ENCODER}'s.")
        cost = dataclasses.replace(request, component=_FALLBACK_ENCODER).estimate_cost(*arguments)
        assert cost
        return cost


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    logger = logging.getLogger("dcmil_jax")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
