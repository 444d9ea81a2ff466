"""`dcmil run`: the cross-validated study."""

import dataclasses
import functools
import logging
from typing import Any

import pandas as pd

from dcmil_jax import registry
from dcmil_jax.clinical.categories import is_continuous
from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.clinical.splits import create_split_table
from dcmil_jax.commands import provenance, study_outputs
from dcmil_jax.commands.command_inputs import get_conversion_outputs, read_clinical
from dcmil_jax.commands.output_directory import STORE_OUTPUTS, lock_shared_work, stage_outputs
from dcmil_jax.commands.planning import StudyPlanner
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings
from dcmil_jax.commands.study_outputs import FoldJobResult, StudyResult
from dcmil_jax.commands.study_plan import StudyPlan, define_study_command
from dcmil_jax.commands.sweep import create_candidates, parse_sweep
from dcmil_jax.encoders.curriculum_training import CurriculumTrainer
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import compute_patient_predictions
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline import saved_model
from dcmil_jax.pipeline.branch_scores import score_branches
from dcmil_jax.pipeline.cohort_splits import CohortSplitter
from dcmil_jax.pipeline.cross_validation import CrossValidationResult, CrossValidator
from dcmil_jax.pipeline.fold_training import FoldTrainer
from dcmil_jax.pipeline.model_covariates import add_combined_predictions, create_patient_curves
from dcmil_jax.pipeline.redaction import redact_flags
from dcmil_jax.pipeline.study import FrozenEncoderRequest, StudyInputs, StudyPreparer
from dcmil_jax.pipeline.study_heatmaps import score_extreme_slides
from dcmil_jax.pipeline.study_patients import StudyPatients
from dcmil_jax.pipeline.trained_model import TrainedEncoders, TrainedModel
from dcmil_jax.report.heatmaps.writer import write_study_heatmaps
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.report.privacy import redact_columns
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.progress import track_stages
from dcmil_jax.runtime.source_hash import hash_component_source
from dcmil_jax.runtime.tensorboard_log import log_training_history, open_tensorboard_log

logger = logging.getLogger(__name__)

STUDY_OUTPUTS = (
    *study_outputs.RESULT_OUTPUTS,
    "splits.csv",
    "curves.csv",
    "sweep.csv",
    "model",
    "heatmaps",
    "tensorboard",
    saved_model.PATIENTS_FILE,
)
_STUDY_PATTERNS = (
    *study_outputs.RESULT_PATTERNS,
    "sweep.csv",
    *(f"heatmaps/{name}.p[nd][gf]" for name in ("maps", "gallery")),
    f"model/{saved_model.CHECKPOINT_PATTERN}",
)


@define_study_command
def run(settings: Settings) -> StudyResult | FoldJobResult | StudyPlan:
    """Trains and tests on `clinical` with `slides`, `tiles` or `features`, and writes to `out`.

    A second call resumes, and reuses whatever work the changed arguments leave valid. With
    `dry_run`, it writes nothing and returns a `StudyPlan`. With `fold`, it trains that fold and
    returns a `FoldJobResult`.
    """
    with open_session(settings, get_study_outputs(settings)):
        return run_study(settings)


def get_study_outputs(settings: Settings) -> tuple[str, ...]:
    store_outputs = STORE_OUTPUTS if settings.paths.slides else get_conversion_outputs(settings)
    return (*STUDY_OUTPUTS, *store_outputs)


def run_study(settings: Settings) -> StudyResult | FoldJobResult | StudyPlan:
    candidates = create_candidates(settings)
    _validate_replaced_model(settings)
    cohort = read_clinical(settings)
    logger.info("%s", cohort.summary)
    provenance.warn_of_changed_inputs(settings, provenance.hash_small_inputs(settings))
    planner = StudyPlanner(settings, cohort, _create_encoding(settings))
    if settings.paths.dry_run:
        return planner.create_plan()
    directory = settings.paths.out
    with track_stages(planner.list_stages()), open_tensorboard_log(directory / "tensorboard"):
        inputs = prepare_study(settings, cohort)
        provenance.warn_of_changed_inputs(settings, _get_checksums(settings, inputs))
        if (fold_index := settings.experiment.fold) is not None:
            trainer = FoldTrainer(inputs, settings.runtime, directory / "work")
            trainer.save_folds(candidates, *trainer.train_folds([candidates]))
            return FoldJobResult(directory, fold_index)
        validator = CrossValidator(inputs, settings.runtime, directory / "work")
        (result,) = validator.cross_validate([candidates])
        log_training_history(result.training_history)
    return write_study(settings, cohort, inputs, result)


def _validate_replaced_model(settings: Settings) -> None:
    """Raises an `InputError` if the run would delete the encoders of the existing model."""
    directory = settings.paths.out / "model"
    if source_path := settings.experiment.start_from:
        saved_model.validate_separate_output(source_path, settings.paths.out, "--start_from")
    name = saved_model.get_encoder_name(directory)
    is_frozen = settings.components.tile_features is not None
    if (name and settings.paths.features) or (name == registry.CURRICULUM_ENCODER and is_frozen):
        raise InputError(
            f"A study that trains no encoder would replace {directory}, which holds trained "
            f"encoders. Change --out; with --tiles={settings.paths.out}, its tiles are reused."
        )


def prepare_study(settings: Settings, cohort: Cohort) -> StudyInputs:
    """Returns each fold's features, after any tiling, training and encoding that they need."""
    paths = settings.paths
    preparer = StudyPreparer(
        splitter=CohortSplitter(cohort, settings.cohort, settings.split),
        runtime=settings.runtime,
        output_directory=paths.out,
        encoding=_create_encoding(settings),
        source_model=settings.source_model,
    )
    if (fold_index := settings.experiment.fold) is not None:
        lock = functools.partial(lock_shared_work, paths.out)
        preparer = dataclasses.replace(preparer, fold_index=fold_index, lock_shared_work=lock)
    if paths.features:
        return preparer.prepare_features(paths.features, settings.explicit_flags)
    required_settings = settings.get_required_tile_settings()
    if paths.tiles:
        return preparer.prepare_store(paths.tiles, required_settings)
    assert paths.slides
    return preparer.prepare_slides(paths.slides, settings.tile, settings.slide, required_settings)


def _create_encoding(settings: Settings) -> CurriculumTrainer | FrozenEncoderRequest:
    if (component := settings.components.tile_features) is not None:
        return FrozenEncoderRequest(component, settings.max_frozen_magnifications)
    return CurriculumTrainer(
        config=settings.encoder,
        training=settings.encoder_training,
        runtime=settings.runtime,
        seed=settings.weight_seed,
    )


def write_study(
    settings: Settings, cohort: Cohort, inputs: StudyInputs, result: CrossValidationResult
) -> StudyResult:
    """Replaces the model, the tables, the heatmaps and the report, once all are complete."""
    splits, directory = inputs.splits, settings.paths.out
    calibrators, horizon_days = result.survival.calibrators, settings.cohort.horizon_days
    fold_predictions, covariate_models = result.fold_predictions, None
    predictions = _create_predictions(result, splits.patients, horizon_days)
    if covariates := _select_model_covariates(settings, inputs):
        # The model saves the names of levels, but of a number only its rounded mean and SD.
        covariate_table = cohort.columns[covariates].copy()
        names = [name for name in covariates if not is_continuous(covariate_table[name])]
        ids = [*splits.patients["patient_id"], *splits.slide_ids]
        covariate_table[names] = redact_columns(covariate_table[names], ids)
        covariate_models = CovariateModels.fit(
            fold_predictions, result.held_out_risks, splits.patients, covariate_table
        )
        predictions, fold_predictions = add_combined_predictions(
            predictions, fold_predictions, covariate_models, covariate_table, horizon_days
        )
    study_patients = StudyPatients.from_study(
        splits.folds, splits.slides_by_patient, inputs.content_keys
    )
    if source := settings.source_model:
        study_patients = study_patients.inherit_patients(source.model.study_patients)
    model = TrainedModel(
        encoders=TrainedEncoders.from_encoders(inputs.encoders, inputs.tiles.spec)
        if inputs.tiles
        else None,
        survival=dataclasses.replace(result.survival, covariate_models=covariate_models),
        study_patients=study_patients,
        guards=inputs.guards,
        training_flags=get_effective_flags(settings, inputs) | {"endpoint": cohort.endpoint},
    )
    with stage_outputs(directory, _STUDY_PATTERNS) as staging_directory:
        checkpoint_name = saved_model.save_model(model, staging_directory / "model")
        if not distributed.is_primary_process():
            return StudyResult(out=directory, predictions=predictions, excluded=splits.excluded)
        saved_model.write_patient_ids(model.study_patients, checkpoint_name, staging_directory)
        files.write_csv(staging_directory / "splits.csv", create_split_table(splits.folds))
        files.write_csv(staging_directory / "curves.csv", result.training_history)
        if result.sweep_table is not None:
            files.write_csv(staging_directory / "sweep.csv", result.sweep_table)
        config = create_study_config(settings, inputs)
        files.write_json(staging_directory / "config.json", config)
        public_flags = redact_flags(config["settings"])
        heatmap_slides = score_extreme_slides(model, inputs, predictions, settings.runtime)
        report_inputs = ReportInputs(
            is_external=False,
            has_unknown_source_patients=bool(source and not source.has_known_patients),
            endpoint=cohort.endpoint,
            outcome_columns=cohort.outcome_columns,
            cohort_config=settings.cohort,
            split_config=splits.config,
            report_config=settings.report,
            config=config | {"settings": public_flags},
            patients=splits.patients,
            columns=cohort.columns,
            excluded=splits.excluded,
            filtered_patient_count=len(cohort.filtered_patient_ids),
            fold_predictions=fold_predictions,
            branch_predictions=score_branches(inputs),
            calibrators=calibrators,
            covariate_models=covariate_models,
            predictions=predictions,
            training_history=result.training_history,
            sweep_table=result.sweep_table,
            slide_table=inputs.tiles.slide_table if inputs.tiles else None,
            qc_directory=inputs.tiles.qc_directory if inputs.tiles else None,
            heatmaps=write_study_heatmaps(staging_directory / "heatmaps", heatmap_slides),
            encoder_description=model.encoders.get_description() if model.encoders else None,
            is_encoder_trained=bool(model.encoders and not model.encoders.is_frozen),
            training_flags=public_flags,
        )
        curves = create_patient_curves(
            predictions, fold_predictions, calibrators, covariate_models, horizon_days
        )
        return study_outputs.write_results(report_inputs, curves, staging_directory, directory)


def _select_model_covariates(settings: Settings, inputs: StudyInputs) -> list[str]:
    """Returns the covariates of the combined model, or none if the protocol cannot fit it."""
    covariates, protocol = (
        list(dict.fromkeys(settings.report.covariates)),
        inputs.splits.config.protocol,
    )
    if covariates and protocol != "nested":
        logger.warning(
            "There is no combined model: it needs validation patients outside the test fold, and "
            "--protocol=%s has none.",
            protocol,
        )
        return []
    return covariates


def create_study_config(settings: Settings, inputs: StudyInputs) -> dict[str, Any]:
    """Returns the content of a study's config.json, which `--config` reads."""
    flags, checksums = get_effective_flags(settings, inputs), _get_checksums(settings, inputs)
    return provenance.create_config(settings, flags, checksums)


def _get_checksums(settings: Settings, inputs: StudyInputs) -> dict[str, str]:
    checksums = {settings.paths.get_source_flag(): inputs.compute_checksum()}
    if settings.source_model:
        checksums["start_from"] = settings.source_model.checksum
    flags = settings.get_flags()
    components = {"model": settings.survival_model, "tile_features": inputs.encoders.get(None)}
    for flag, component in components.items():
        if registry.is_import_string(str(flags[flag])):
            checksums[flag] = files.compute_cache_key(flags[flag], hash_component_source(component))
    return checksums


def get_effective_flags(settings: Settings, inputs: StudyInputs) -> dict[str, Any]:
    """Returns the flags, with the settings that the input imposed, and None for swept ones."""
    flags = settings.get_flags() | vars(inputs.splits.config)
    flags |= dict.fromkeys(parse_sweep(settings.experiment.sweep))
    if inputs.tiles:
        spec = inputs.tiles.spec
        flags |= {item.name: getattr(spec, item.name) for item in dataclasses.fields(settings.tile)}
        flags |= {"normalise_stain": True} if spec.normalise_stain else {}
    return flags


def _create_predictions(
    result: CrossValidationResult, patients: pd.DataFrame, horizon_days: float
) -> pd.DataFrame:
    survival, fold_predictions = result.survival, result.fold_predictions
    predictions = compute_patient_predictions(fold_predictions, survival.calibrators, horizon_days)
    first_test_folds = fold_predictions.query("role == 'test'").groupby("patient_id")["fold"].min()
    predictions.insert(3, "fold", predictions["patient_id"].map(first_test_folds))
    return study_outputs.add_outcomes(predictions, patients)
