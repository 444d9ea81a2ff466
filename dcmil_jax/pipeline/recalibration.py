"""Refits a model's survival probabilities to another cohort. Its risks and groups do not change."""

import dataclasses
import logging

import pandas as pd

from dcmil_jax.clinical.tables import format_values
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline.prediction import PatientPredictions
from dcmil_jax.pipeline.study_patients import StudyRole
from dcmil_jax.pipeline.trained_model import TrainedModel

logger = logging.getLogger(__name__)

_MIN_EVENT_COUNT = 10


def validate_recalibration(model: TrainedModel, patients: pd.DataFrame) -> None:
    """Raises an `InputError` if `model` cannot be recalibrated on the outcomes of `patients`."""
    if model.get_trained_survival_model().is_imported:
        raise InputError(
            "--recalibrate needs a model of `dcmil run`. An imported checkpoint has no risk scale."
        )
    if model.get_trained_survival_model().stratum_names and "stratum" not in patients:
        raise InputError("--recalibrate needs the column of this model's --strata in --clinical.")
    if (event_count := patients["event"].sum()) < _MIN_EVENT_COUNT:
        raise InputError(
            f"--recalibrate needs {_MIN_EVENT_COUNT} events among usable patients that the model "
            f"was not trained on, and --clinical has {event_count}."
        )


def _select_strata(patients: pd.DataFrame) -> pd.Index:
    """Returns the strata that have enough events for a baseline hazard of their own."""
    event_counts = patients.groupby("stratum")["event"].sum().drop("", errors="ignore")
    has_events = event_counts >= _MIN_EVENT_COUNT
    if not has_events.any():
        raise InputError(f"--recalibrate needs {_MIN_EVENT_COUNT} events within one stratum.")
    if not has_events.all():
        logger.warning(
            "Not recalibrated, with fewer than %d events: the strata %s.",
            *(_MIN_EVENT_COUNT, format_values(has_events.index[~has_events])),
        )
    return has_events.index[has_events]


def recalibrate_model(model: TrainedModel, predictions: PatientPredictions) -> TrainedModel:
    """Refits each calibrator to the patients who count in a validation.

    Their files become training files of the result, so that no later validation counts them.
    """
    survival, matching = model.get_trained_survival_model(), predictions.matching
    excluded_ids = list(predictions.validation_exclusions)
    patients = matching.patients[~matching.patients["patient_id"].isin(excluded_ids)]
    validate_recalibration(model, patients)
    rows = predictions.fold_predictions.merge(patients[["patient_id", "time_days", "event"]])
    if survival.stratum_names:
        rows = rows[rows["stratum"].isin(_select_strata(patients))]
    else:
        rows = rows.drop(columns="stratum", errors="ignore")
    if missing_folds := sorted(survival.calibrators.keys() - set(rows["fold"])):
        raise InputError(f"--recalibrate needs --features for the folds {missing_folds} too.")

    def refit_calibrators(
        calibrators: dict[int, RiskCalibrator], risk_column: str
    ) -> dict[int, RiskCalibrator]:
        model_rows = rows.assign(risk=rows[risk_column])
        return {
            fold: calibrator.fit_survival(model_rows[model_rows["fold"] == fold])
            for fold, calibrator in calibrators.items()
        }

    if covariate_models := survival.covariate_models:
        covariate_models = CovariateModels(
            covariate_models.models,
            {
                name: refit_calibrators(calibrators, f"{name}_risk")
                for name, calibrators in covariate_models.calibrators.items()
            },
        )
    new_roles = {
        key: StudyRole(is_training=True, test_folds=[])
        for patient_id in patients["patient_id"]
        for slide_id in matching.slides_by_patient[patient_id]
        for key in predictions.content_keys.get(slide_id, ())
    }
    roles_by_content = dict(sorted({**model.study_patients.roles_by_content, **new_roles}.items()))
    return dataclasses.replace(
        model,
        survival=dataclasses.replace(
            survival,
            calibrators=refit_calibrators(survival.calibrators, "risk"),
            covariate_models=covariate_models,
        ),
        study_patients=dataclasses.replace(model.study_patients, roles_by_content=roles_by_content),
        training_flags=model.training_flags | {"recalibration_patients": len(patients)},
    )
