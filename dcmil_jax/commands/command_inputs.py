"""Opens the inputs that several commands share: the clinical table, the model and its source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from dcmil_jax.clinical.categories import merge_levels
from dcmil_jax.clinical.cohort import Cohort, read_cohort
from dcmil_jax.commands.settings import Settings
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline import saved_model, tile_sources
from dcmil_jax.pipeline.feature_extraction import FoldEncoder, Source
from dcmil_jax.pipeline.feature_sets import open_feature_source
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.privacy import redact_columns
from dcmil_jax.runtime.hardware import get_precision
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.upstream_formats.tile_directories import is_upstream_tile_directory


def read_clinical(
    settings: Settings, models: CovariateModels | None = None, requires_outcomes: bool = True
) -> Cohort:
    """Reads `--clinical`. The covariates of `models` are read too, where the table has them."""
    report = settings.report
    requested_names = report.covariates + report.subgroups
    names = list(dict.fromkeys([*requested_names, *(models.covariate_names if models else ())]))
    if unknown_names := [name for name in report.categorical if name not in names]:
        raise InputError(f"--categorical={unknown_names[0]} is not in --covariates or --subgroups.")
    cohort = read_cohort(
        settings.paths.clinical,
        settings.cohort,
        names,
        categorical_columns={*report.categorical, *(models.levels_by_covariate if models else ())},
        optional_columns=set(names) - set(requested_names),
        requires_outcomes=requires_outcomes,
    )
    strata = cohort.patients.filter(["stratum"])  # A model, which may be published, saves them.
    if redact_columns(strata, cohort.patients["patient_id"]).ne(strata).any(axis=None):
        raise InputError("--strata names a column of paths or ids. Give its groups plain names.")
    return dataclasses.replace(cohort, columns=merge_levels(cohort.columns, report.merge_levels))


def load_model(settings: Settings) -> TrainedModel:
    assert settings.paths.model_dir
    return saved_model.load_model(
        settings.paths.model_dir,
        model=settings.components.model if "model" in settings.explicit_flags else None,
        tile_features=settings.components.tile_features,
    )


def open_source(
    model: TrainedModel, settings: Settings, qc_directory: Path | None = None
) -> tuple[Source, Mapping[int | None, FoldEncoder]]:
    """Returns `--features`, `--tiles` or `--slides`, and the model's encoders that it needs."""
    paths, thread_count = settings.paths, get_thread_count(settings.runtime.threads)
    if paths.features:
        return open_feature_source(paths.features), {}
    encoders = model.restore_encoders(get_precision(settings.runtime))
    assert model.encoders
    spec = model.encoders.tile_spec
    if paths.tiles:
        requirement = tile_sources.TileRequirement.from_encoder_spec(spec)
        tiles = tile_sources.open_store_source(paths.tiles, requirement, paths.out, thread_count)
        return tiles, encoders
    assert paths.slides
    slides = tile_sources.open_slide_source(
        paths.slides, spec, settings.slide, thread_count, qc_directory
    )
    return slides, encoders


def get_conversion_outputs(settings: Settings) -> tuple[str, ...]:
    """Returns the names that `open_store_source` will write in `--out`."""
    if settings.paths.tiles and is_upstream_tile_directory(settings.paths.tiles):
        return (tile_sources.CONVERTED_TILES_DIRECTORY,)
    return ()
