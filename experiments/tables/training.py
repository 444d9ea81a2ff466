"""Trains rows through the pipeline, whose caches hold the tiles, encoders and features."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.model_flags import SURVIVAL_FLAGS, uses_curriculum1
from dcmil_jax.commands.provenance import hash_small_inputs
from dcmil_jax.commands.run import create_study_config, prepare_study, write_study
from dcmil_jax.commands.settings import Settings, create_settings
from dcmil_jax.commands.sweep import create_candidates
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.cohort_splits import CohortSplitter, select_matched_slides
from dcmil_jax.pipeline.cross_validation import CrossValidator
from dcmil_jax.pipeline.feature_sets import open_feature_source
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.pipeline.tile_sources import StoreSource, TileRequirement, open_store_source
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.source_hash import hash_source
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.tiles import store
from experiments.tables import rows
from experiments.tables.rows import Row, RowOptions, RowResult

logger = logging.getLogger("dcmil_jax.experiments")

_MAX_MAGNIFICATION_COUNT = 4
_TRAINING_SOURCE_PATHS = ("losses.py", "models", "bags", "encoders", "survival", "pipeline")


class TrainedRows(NamedTuple):
    results: dict[str, RowResult]
    """By row name: the rows that were trained now, and those that were finished earlier."""
    skip_reasons: dict[str, str]
    """By row name: why the input cannot give the row."""


class _RowJob(NamedTuple):
    name: str
    settings: Settings
    key: str


def train_rows(
    table_rows: Sequence[Row],
    flags: Mapping[str, Any],
    options: RowOptions,
    directory: Path,
    should_write_reports: bool = False,
) -> TrainedRows:
    """Trains the unfinished rows of `options.rows`, and writes `directory/rows/NAME/`.

    Call it within a session of `flags`. With `should_write_reports`, each row of `options.rows`
    also gets the outputs of `dcmil run`, in `directory/reports/NAME/`.
    """
    selected_names = [row.name for row in rows.select_rows(table_rows, options.rows)]
    settings = create_settings("run", flags)
    cohort = read_clinical(settings)
    jobs, skip_reasons = _create_jobs(table_rows, flags, options, cohort)
    cached_directories = rows.find_cached_rows(settings.paths.out)
    results = {
        job.name: RowResult.from_directory(cached_directories[job.key])
        for job in jobs
        if job.key in cached_directories
    }
    distributed.wait_for_processes()
    if distributed.is_primary_process():
        for name, result in results.items():
            result.write_files(directory / "rows" / name)
    pending_jobs = [
        job
        for job in jobs
        if job.name in selected_names and (should_write_reports or job.name not in results)
    ]
    reports_directory = directory / "reports" if should_write_reports else None
    for shared_jobs in _group_jobs(pending_jobs, _compute_features_key):
        inputs = prepare_study(_replace_slides_with_store(shared_jobs[0].settings), cohort)
        for job in shared_jobs:
            if job.settings.components.model == "patchgcn" and not _has_coordinates(inputs):
                skip_reasons[job.name] = "the tiles' coordinates are unknown"
        applicable_jobs = [job for job in shared_jobs if job.name not in skip_reasons]
        for name, result in _run_jobs(applicable_jobs, cohort, inputs, reports_directory):
            results[name] = result
            if distributed.is_primary_process():
                result.write_files(directory / "rows" / name)
    return TrainedRows(results, skip_reasons)


def _create_jobs(
    table_rows: Sequence[Row], flags: Mapping[str, Any], options: RowOptions, cohort: Cohort
) -> tuple[list[_RowJob], dict[str, str]]:
    """Returns a job for each row that the input can give, and the reason for each other row."""
    settings = rows.create_row_settings(rows.FULL_MODEL, flags, options)
    create_candidates(settings)  # Validates --sweep before any slow work.
    skip_reasons = {
        row.name: reason for row in table_rows if (reason := rows.get_skip_reason(row, settings))
    }
    applicable_rows = [row for row in table_rows if row.name not in skip_reasons]
    tiles, max_count = None, _MAX_MAGNIFICATION_COUNT
    if settings.paths.slides:
        max_count = _get_max_magnification_count(settings)
        selected_counts = [
            rows.create_row_settings(row, flags, options).tile.magnifications
            for row in applicable_rows
            if row.name in options.rows or not options.rows
        ]
        min_count = min(max(selected_counts, default=1), max_count)
        tiles = _tile_slides(settings, cohort, min_count, max_count)
        # Explicit, since an encoder's own default must not apply to the shared store.
        flags = {**flags, "magnifications": settings.tile.magnifications}
    elif settings.paths.tiles:
        tiles = _open_store(settings)
        max_count = tiles.spec.magnifications
        if "magnifications" in settings.explicit_flags:
            fields = {"magnifications": settings.tile.magnifications}
            TileRequirement(fields).resolve_spec(tiles.spec, tiles.path)
        else:
            flags = {**flags, "magnifications": max_count}
    input_key, jobs = _compute_input_key(settings, cohort, tiles), []
    splits_checksum = hash_small_inputs(settings).get("splits")
    for row in applicable_rows:
        row_settings = rows.create_row_settings(row, flags, options)
        if (count := row_settings.tile.magnifications) <= max_count:
            model_flags = rows.get_model_flags(row_settings) | {"splits": splits_checksum}
            encoder_hashes = _hash_files(model_flags.get("tile_features"))
            key = files.compute_cache_key(input_key, model_flags, encoder_hashes)
            jobs.append(_RowJob(row.name, row_settings, key))
        elif settings.paths.slides:
            skip_reasons[row.name] = _format_tile_px_rule(count)
        else:
            skip_reasons[row.name] = f"it needs {count} magnifications, and --tiles has {max_count}"
    return jobs, skip_reasons


def _get_tile_px_divisor(magnification_count: int) -> int:
    """Curriculum I needs the coarsest tiles to have a multiple of 16 pixels."""
    return 16 * 2 ** (magnification_count - 1)


def _format_tile_px_rule(magnification_count: int) -> str:
    divisor = _get_tile_px_divisor(magnification_count)
    return f"{magnification_count} magnifications need a --tile_px that {divisor} divides"


def _get_max_magnification_count(settings: Settings) -> int:
    """Returns the most magnifications that `--tile_px` allows, and at least the full model's."""
    tile_px, count = settings.tile.tile_px, settings.tile.magnifications
    if uses_curriculum1(settings.get_flags()) and tile_px % _get_tile_px_divisor(count):
        raise InputError(f"{_format_tile_px_rule(count)}, not {tile_px}.")
    while count < _MAX_MAGNIFICATION_COUNT and tile_px % _get_tile_px_divisor(count + 1) == 0:
        count += 1
    return count


def _tile_slides(settings: Settings, cohort: Cohort, min_count: int, max_count: int) -> StoreSource:
    """Writes the one store of all rows in `--out`, with `max_count` magnifications.

    An existing store keeps its magnifications, if it has at least `min_count`.
    """
    from dcmil_jax.slides.discovery import find_slides
    from dcmil_jax.slides.tiling import create_tile_spec, tile_slides

    assert settings.paths.slides
    directory, paths = settings.paths.out, find_slides(settings.paths.slides)
    stored_paths = sorted((directory / "tiles").glob(f"[!.]*{store.SUFFIX}"))
    stored_count = (
        store.open_stored_slide(stored_paths[0]).spec.magnifications if stored_paths else 0
    )
    count = stored_count if min_count <= stored_count <= max_count else max_count
    spec = create_tile_spec(
        dataclasses.replace(settings.tile, magnifications=count), settings.slide
    )
    splitter = CohortSplitter(cohort, settings.cohort, settings.split)
    slide_ids = splitter.create_splits(list(paths), {}).slide_ids
    # The slides of a table's other cohorts stay listed in the store.
    other_ids = {path.stem for path in stored_paths} - paths.keys()
    other_ids -= set(select_matched_slides([*paths, *sorted(other_ids)], cohort, settings.cohort))
    distributed.wait_for_processes()
    tile_slides(
        {slide_id: paths[slide_id] for slide_id in slide_ids},
        directory,
        spec,
        settings.slide,
        get_thread_count(settings.runtime.threads),
        (paths.keys() | other_ids) - set(slide_ids),
    )
    distributed.wait_for_processes()
    return _open_store(_replace_slides_with_store(settings))


def _replace_slides_with_store(settings: Settings) -> Settings:
    """Returns settings that read the finest magnifications of the store of `_tile_slides`."""
    if not settings.paths.slides:
        return settings
    paths = dataclasses.replace(settings.paths, slides=None, tiles=settings.paths.out)
    return dataclasses.replace(settings, paths=paths)


def _open_store(settings: Settings) -> StoreSource:
    paths, thread_count = settings.paths, get_thread_count(settings.runtime.threads)
    assert paths.tiles
    return open_store_source(paths.tiles, TileRequirement({}), paths.out, thread_count)


def _compute_input_key(settings: Settings, cohort: Cohort, tiles: StoreSource | None) -> str:
    """Hashes the patients, their outcomes, their tiles or feature files, and the code."""
    if tiles:
        # The finest magnification identifies the tiles, however many the store has.
        keys = {
            id_: slide.select_finest_magnifications(1).fingerprint
            for id_, slide in tiles.slides.items()
        }
    else:
        assert settings.paths.features
        source = open_feature_source(settings.paths.features)
        folds = source.paths_by_fold.values()
        keys = {
            slide_id: str([_hash_files(paths.get(slide_id)) for paths in folds])
            for slide_id in source.slide_ids
        }
    matching = match_slides(sorted(keys), cohort, settings.cohort)
    slide_keys = [[keys[id_] for id_ in ids] for ids in matching.slides_by_patient.values()]
    source_hash = hash_source(*_TRAINING_SOURCE_PATHS)
    return files.compute_cache_key(source_hash, matching.patients.to_csv(), slide_keys)


def _hash_files(value: str | Path | None) -> list[str]:
    """Hashes the content of the file, or of each file in the directory, that `value` names."""
    if not value:
        return []
    path = Path(value).expanduser()
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    return [files.hash_file(file) for file in candidates if file.is_file()]


def _group_jobs(
    jobs: Iterable[_RowJob], get_key: Callable[[_RowJob], Hashable]
) -> list[list[_RowJob]]:
    groups = collections.defaultdict(list)
    for job in jobs:
        groups[get_key(job)].append(job)
    return list(groups.values())


def _compute_features_key(job: _RowJob) -> str:
    flags = rows.get_model_flags(job.settings)
    names = flags.keys() - SURVIVAL_FLAGS - {"sweep"}
    return files.compute_cache_key({name: flags[name] for name in names})


def _has_coordinates(inputs: StudyInputs) -> bool:
    feature_files = next(iter(inputs.feature_sets.values())).files
    return all(feature_files[id_].read_coordinates() is not None for id_ in inputs.splits.slide_ids)


def _run_jobs(
    jobs: Sequence[_RowJob], cohort: Cohort, inputs: StudyInputs, reports_directory: Path | None
) -> Iterator[tuple[str, RowResult]]:
    """Cross-validates jobs that share `inputs`. Those of one architecture train together."""
    validator = None
    for model_jobs in _group_jobs(
        jobs, lambda j: (j.settings.components.model, j.settings.survival)
    ):
        logger.info("Training %s.", ", ".join(job.name for job in model_jobs))
        settings, start_time = model_jobs[0].settings, time.time()
        validator = validator or CrossValidator(
            inputs, settings.runtime, settings.paths.out / "work"
        )
        studies = {job.key: create_candidates(job.settings) for job in model_jobs}
        results = validator.cross_validate(list(studies.values()))
        results_by_key = dict(zip(studies, results, strict=True))
        for name, settings, key in model_jobs:
            result = results_by_key[key]
            settings = dataclasses.replace(settings, start_time=start_time)
            row_result = RowResult(
                key=key,
                digest=files.compute_cache_key(result.fold_predictions["risk"].to_numpy()),
                config=create_study_config(settings, inputs),
                calibrators=result.survival.calibrators,
                patients=inputs.splits.patients.filter(
                    ["patient_id", "time_days", "event", "stratum"]
                ),
                fold_predictions=result.fold_predictions,
                sweep_table=result.sweep_table,
            )
            yield name, row_result
            if reports_directory:
                paths = dataclasses.replace(settings.paths, out=reports_directory / name)
                write_study(dataclasses.replace(settings, paths=paths), cohort, inputs, result)
