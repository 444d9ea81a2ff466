"""Checks a new table's covariates against a saved model, and adds its combined predictions."""

import logging

import pandas as pd

from dcmil_jax.clinical.categories import match_levels
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import RiskCalibrator, create_survival_table
from dcmil_jax.evaluation.covariate_models import CovariateModels

logger = logging.getLogger(__name__)

_MAX_MEDIAN_Z_SCORE = 10
_MIN_UNKNOWN_LEVEL_COUNT = 2


def match_covariates(columns: pd.DataFrame, models: CovariateModels) -> pd.DataFrame:
    """Returns `columns` with the models' levels. Another unit or coding raises an `InputError`."""
    columns = columns.copy()
    for name, (center, scale, _) in models.numeric_effects.items():
        if not pd.api.types.is_numeric_dtype(values := columns[name].dropna()):
            raise InputError(
                f"--clinical: the model takes {name} as a number, and the table has the "
                f"categories {format_values(sorted(values.unique()))}."
            )
        if len(values) and abs(values.median() - center) > _MAX_MEDIAN_Z_SCORE * scale:
            raise InputError(
                f"--clinical: {name} has a median of {values.median():g}, and the model's training "
                f"patients a mean of {center:g} (SD {scale:g}). Convert it to their unit."
            )
    for name, levels in models.levels_by_covariate.items():
        columns[name] = match_levels(columns[name], levels)
        table_levels = set(columns[name].dropna())
        if not (levels and (unknown_levels := sorted(table_levels - levels))):
            continue
        message = (
            f"{name} has the levels {format_values(unknown_levels)}, which the model does not "
            f"know. It knows {format_values(sorted(levels))}. To map a level, pass "
            f"--merge_levels='{name}=KNOWN|{unknown_levels[0]}'."
        )
        if table_levels.isdisjoint(levels) and len(table_levels) >= _MIN_UNKNOWN_LEVEL_COUNT:
            raise InputError(f"--clinical: {message} To treat all as missing, clear the cells.")
        logger.warning("%s", message)
    return columns


def add_combined_predictions(
    predictions: pd.DataFrame,
    fold_predictions: pd.DataFrame,
    models: CovariateModels,
    covariates: pd.DataFrame,
    horizon_days: float,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns predictions.csv and fold_predictions.csv with the columns of `models`."""
    fold_predictions = models.add_risks(fold_predictions, covariates)
    columns = models.predict_patients(fold_predictions, covariates, horizon_days)
    predictions = predictions.merge(columns, on="patient_id", how="left")
    # The risk group is empty for a patient with too little tissue.
    predictions.loc[predictions["risk_group"] == "", "combined_survival_probability"] = None
    if imputed_count := (predictions["imputed_covariates"] != "").sum():
        logger.warning(
            "%d of %d patients have a missing covariate or an unknown level, which counts as the "
            "training patients' mean. See imputed_covariates in predictions.csv.",
            imputed_count,
            len(predictions),
        )
    return predictions, fold_predictions


def create_patient_curves(
    predictions: pd.DataFrame,
    fold_predictions: pd.DataFrame,
    calibrators: dict[int, RiskCalibrator],
    models: CovariateModels | None,
    horizon_days: float,
) -> pd.DataFrame:
    """Returns survival.csv: the combined model's curves if there are `models`, else the image's."""
    patient_ids = predictions.loc[predictions["risk_group"] != "", "patient_id"]
    rows = fold_predictions[fold_predictions["patient_id"].isin(patient_ids)]
    if models:
        rows, calibrators = rows.assign(risk=rows["combined_risk"]), models.calibrators["combined"]
    return create_survival_table(rows, calibrators, horizon_days)
