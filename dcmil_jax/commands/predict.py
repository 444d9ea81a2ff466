"""`dcmil predict`: new patients' risks, and with outcomes a validation."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from dcmil_jax.clinical.categories import match_levels
from dcmil_jax.clinical.cohort import Cohort, create_exclusions, open_clinical_table
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.commands import command_inputs, study_outputs
from dcmil_jax.commands.output_directory import stage_outputs
from dcmil_jax.commands.provenance import create_config
from dcmil_jax.commands.session import open_session
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.commands.study_outputs import StudyResult
from dcmil_jax.config import SplitConfig
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline import saved_model
from dcmil_jax.pipeline.model_covariates import match_covariates
from dcmil_jax.pipeline.prediction import PatientPredictions, Predictor
from dcmil_jax.pipeline.recalibration import recalibrate_model, validate_recalibration
from dcmil_jax.pipeline.redaction import REDACTED_PATH, redact_flags
from dcmil_jax.pipeline.study_patients import hash_content_keys
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.runtime import distributed, files

logger = logging.getLogger(__name__)

_OUTCOME_FLAGS = (
    "time_column",
    "event_column",
    "time_unit",
    "event_value",
    "start_column",
    "death_column",
)


@define_command
def predict(settings: Settings) -> StudyResult:
    """Scores `slides`, `tiles` or `features` with the mean of the folds of `model_dir`.

    With `clinical`, it applies the model's covariates and, if the table has outcomes, evaluates
    the model on the patients that it was not trained on. `recalibrate` then also writes a model
    whose probabilities are refitted to them.
    The authors' folds, imported with their splits, each score the patients that they held out.
    """
    directory, should_recalibrate = settings.paths.out, settings.prediction.recalibrate
    output_names = (*study_outputs.RESULT_OUTPUTS, *command_inputs.get_conversion_outputs(settings))
    output_names += ("qc",) if settings.paths.slides else ()
    patterns = study_outputs.RESULT_PATTERNS
    if should_recalibrate:
        if settings.paths.clinical is None:
            raise InputError("--recalibrate needs --clinical, with the patients' outcomes.")
        assert settings.paths.model_dir
        saved_model.validate_separate_output(settings.paths.model_dir, directory, "--recalibrate")
        output_names += ("model", saved_model.PATIENTS_FILE)
        patterns += (f"model/{saved_model.CHECKPOINT_PATTERN}", saved_model.PATIENTS_FILE)
    with open_session(settings, output_names):
        model = command_inputs.load_model(settings)
        if "horizon_years" not in settings.explicit_flags and model.training_flags:
            settings = _replace_cohort_flags(
                settings, horizon_years=model.training_flags["horizon_years"]
            )
        settings = _adopt_model_strata(settings, model)
        cohort = None if settings.paths.clinical is None else _read_outcomes(settings, model)
        cohort = _match_model_strata(model, cohort)
        cohort, covariate_models = _match_model_covariates(settings, model, cohort)
        if cohort and should_recalibrate:
            validate_recalibration(model, cohort.patients)
        predictor = Predictor(
            model=model,
            cohort_config=settings.cohort,
            runtime=settings.runtime,
            cache_directory=directory / "work",
            are_new_patients=settings.prediction.new_patients,
            covariate_models=covariate_models,
        )
        source, encoders = command_inputs.open_source(
            model, settings, qc_directory=directory / "qc"
        )
        predictions = predictor.predict_source(source, list(encoders.values()), cohort)
        result = StudyResult(
            out=directory, predictions=predictions.table, excluded=predictions.matching.excluded
        )
        recalibrated_model = recalibrate_model(model, predictions) if should_recalibrate else None
        with stage_outputs(directory, patterns) as staging_directory:
            if recalibrated_model:
                _write_model(recalibrated_model, staging_directory)
            if distributed.is_primary_process():
                result = _write_outputs(staging_directory, settings, predictor, cohort, predictions)
        return dataclasses.replace(
            result, recalibrated_model=directory / "model" if recalibrated_model else None
        )


def _write_model(model: TrainedModel, directory: Path) -> None:
    checkpoint_name = saved_model.save_model(model, directory / "model")
    if distributed.is_primary_process() and model.study_patients.folds:
        saved_model.write_patient_ids(model.study_patients, checkpoint_name, directory)


def _adopt_model_strata(settings: Settings, model: TrainedModel) -> Settings:
    """Sets `--strata` to the model's column, unless it is given or `--clinical` lacks that."""
    name, clinical = model.training_flags.get("strata"), settings.paths.clinical
    if not name or settings.cohort.strata or clinical is None:
        return settings
    stratified_settings = _replace_cohort_flags(settings, strata=name)
    with contextlib.suppress(InputError):
        open_clinical_table(clinical, settings.cohort).resolve_column(name)
        return stratified_settings
    return settings


def _match_model_strata(model: TrainedModel, cohort: Cohort | None) -> Cohort | None:
    """Returns `cohort` with the model's spelling of its strata."""
    if not (names := model.get_trained_survival_model().stratum_names):
        return cohort
    known = (
        f"The model's --strata={model.training_flags['strata']} are {format_values(sorted(names))}"
    )
    if cohort is None or "stratum" not in cohort.patients:
        logger.warning("%s. Risk groups and probabilities need that column in --clinical.", known)
        return cohort
    strata = match_levels(cohort.patients["stratum"], names)
    if unknown_count := (~strata.isin(names)).sum():
        logger.warning(
            "%s. %d patients have none of them, and get no risk group or probability. "
            "--recalibrate adds a stratum.",
            *(known, unknown_count),
        )
    return dataclasses.replace(cohort, patients=cohort.patients.assign(stratum=strata))


def _match_model_covariates(
    settings: Settings, model: TrainedModel, cohort: Cohort | None
) -> tuple[Cohort | None, CovariateModels | None]:
    """Returns `cohort` with the model's levels, and its covariate models if they can be applied."""
    if not (models := model.get_trained_survival_model().covariate_models):
        return cohort, None
    names = [name for name in models.covariate_names if not cohort or name not in cohort.columns]
    if cohort and not names:
        return dataclasses.replace(cohort, columns=match_covariates(cohort.columns, models)), models
    message = f"The combined model needs --clinical with the columns {format_values(names)}."
    if cohort and (settings.prediction.recalibrate or not cohort.has_outcomes):
        raise InputError(f"{message} Add them. An empty cell counts as the training mean.")
    logger.warning("%s The results are the image model's.", message)
    return cohort, None


def _replace_cohort_flags(settings: Settings, **flags: Any) -> Settings:
    cohort_config = dataclasses.replace(settings.cohort, **flags)
    return dataclasses.replace(settings, cohort=cohort_config)


def _read_outcomes(settings: Settings, model: TrainedModel) -> Cohort:
    """Reads the endpoint that the model was trained on, unless a flag selects another.

    The table may have no outcomes, unless a flag refers to them.
    """
    models, flags = model.get_trained_survival_model().covariate_models, model.training_flags
    requires_outcomes = settings.prediction.recalibrate or bool(
        settings.explicit_flags & {"endpoint", "competing_value", *_OUTCOME_FLAGS}
    )
    cohort = command_inputs.read_clinical(settings, models, requires_outcomes)
    column_flags = {name: flags[name] for name in _OUTCOME_FLAGS if flags.get(name)}
    if not cohort.has_outcomes and column_flags:
        study_settings = _replace_cohort_flags(settings, **column_flags)
        cohort = command_inputs.read_clinical(study_settings, models, requires_outcomes=False)
    # An endpoint without a standard name is known only by the columns that were selected.
    expected_flags = {"endpoint": flags["endpoint"]} if flags.get("endpoint") else column_flags
    if not expected_flags or cohort.endpoint in (None, flags.get("endpoint")):
        return cohort
    expected = flags.get("endpoint") or ", ".join(map(str, expected_flags.values()))
    if settings.explicit_flags & {"endpoint", *_OUTCOME_FLAGS}:
        logger.warning("The model was trained on %s, not %s.", expected, cohort.endpoint)
        return cohort
    try:
        return command_inputs.read_clinical(
            _replace_cohort_flags(settings, **expected_flags), models
        )
    except InputError as error:
        raise InputError(
            f"The model was trained on {expected}, and --clinical holds {cohort.endpoint} "
            f"({error}). To validate against that endpoint, pass --endpoint={cohort.endpoint}."
        ) from None


def _write_outputs(
    staging_directory: Path,
    settings: Settings,
    predictor: Predictor,
    cohort: Cohort | None,
    predictions: PatientPredictions,
) -> StudyResult:
    model, table, matching = predictor.model, predictions.table, predictions.matching
    curves = predictions.survival_curves
    checksums = {
        "model_dir": model.checkpoint_name,
        settings.paths.get_source_flag(): hash_content_keys(predictions.content_keys),
    }
    config = create_config(settings, checksums=checksums)
    files.write_json(staging_directory / "config.json", config)
    reasons = predictions.validation_exclusions
    summary = ""
    if cohort and not cohort.has_outcomes:
        summary = (
            "No validation: --clinical has no outcomes. If it has them under other names, set "
            "--time_column and --event_column."
        )
    elif cohort:
        table = study_outputs.add_outcomes(table, matching.patients)
        if len(reasons) == len(table):
            summary = f"No validation: {'; '.join(sorted(set(reasons.values())))}."
    if cohort is None or summary:
        study_outputs.write_predictions(
            staging_directory, table, predictions.fold_predictions, curves
        )
        files.write_csv(staging_directory / "excluded.csv", matching.excluded)
        return StudyResult(
            out=settings.paths.out,
            predictions=table,
            excluded=matching.excluded,
            survival=curves,
            summary=summary,
        )

    def drop_excluded_patients(rows: pd.DataFrame) -> pd.DataFrame:
        return rows[~rows["patient_id"].isin(list(reasons))].reset_index(drop=True)

    exclusions = create_exclusions((patient_id, "", reasons[patient_id]) for patient_id in reasons)
    calibrators, folds = (
        model.get_trained_survival_model().calibrators,
        set(predictions.fold_predictions["fold"]),
    )
    report_config, covariate_models = settings.report, predictor.covariate_models
    if covariate_models and not report_config.covariates:
        covariate_names = tuple(covariate_models.covariate_names)
        report_config = dataclasses.replace(report_config, covariates=covariate_names)
    report_inputs = ReportInputs(
        is_external=not predictions.is_cross_validated,
        training_overlap=predictions.training_overlap,
        endpoint=cohort.endpoint,
        outcome_columns=cohort.outcome_columns,
        cohort_config=settings.cohort,
        split_config=SplitConfig(splits=Path(REDACTED_PATH)),
        report_config=report_config,
        config=config | {"settings": redact_flags(config["settings"])},
        patients=drop_excluded_patients(matching.patients),
        columns=cohort.columns,
        excluded=pd.concat([matching.excluded, exclusions], ignore_index=True),
        filtered_patient_count=len(cohort.filtered_patient_ids),
        fold_predictions=drop_excluded_patients(predictions.fold_predictions),
        calibrators={fold: calibrators[fold] for fold in calibrators if fold in folds},
        covariate_models=covariate_models,
        predictions=table,
        training_history=pd.DataFrame(),
        slide_table=None,
        qc_directory=None,
        heatmaps=[],
        encoder_description=model.encoders.get_description() if model.encoders else None,
        is_encoder_trained=bool(model.encoders and not model.encoders.is_frozen),
        training_flags=redact_flags(model.training_flags),
    )
    return study_outputs.write_results(report_inputs, curves, staging_directory, settings.paths.out)
