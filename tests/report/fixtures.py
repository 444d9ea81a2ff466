"""Report inputs for synthetic studies, which need no training."""

import dataclasses

import numpy as np
import pandas as pd

from dcmil_jax import config
from dcmil_jax.evaluation.calibrator import compute_patient_predictions
from dcmil_jax.report.inputs import ReportInputs
from tests.evaluation.fixtures import fit_calibrator

ENCODER_DESCRIPTION = "Tiles were encoded by a test encoder."
_TRAINING_CONFIG_CLASSES = (
    config.CohortConfig,
    config.SplitConfig,
    config.TileConfig,
    config.EncoderConfig,
    config.EncoderTrainingConfig,
    config.SurvivalConfig,
    config.SurvivalTrainingConfig,
    config.ReportConfig,
)


def create_report_inputs(
    patients, fold_predictions, *, is_external=False, is_imported=False, **explicit_flags
):
    """Fits calibrators to the raw risks of `fold_predictions`, unless the model `is_imported`."""
    flags = {"model": "dcmil", "tile_features": None}
    for config_class in _TRAINING_CONFIG_CLASSES:
        flags |= dataclasses.asdict(config_class())
    flags |= explicit_flags
    cohort_config = _create_config(config.CohortConfig, flags)

    fold_predictions, calibrators = fold_predictions.reset_index(drop=True), {}
    if not is_imported:
        for fold_index, rows in fold_predictions.merge(patients, how="left").groupby("fold"):
            held_out_rows = rows if is_external else rows[rows["role"] == "validation"]
            calibrator = fit_calibrator(
                held_out_rows["risk"], held_out_rows["time_days"], held_out_rows["event"]
            )
            fold_predictions.loc[rows.index, "risk"] = calibrator.standardize_risks(rows["risk"])
            calibrators[fold_index] = calibrator

    column_names = list(dict.fromkeys(flags["covariates"] + flags["subgroups"]))
    return ReportInputs(
        is_external=is_external,
        cohort_config=cohort_config,
        split_config=_create_config(config.SplitConfig, flags),
        report_config=_create_config(config.ReportConfig, flags),
        config={"command": "run", "settings": flags, "versions": {"dcmil-jax": "0.1.0"}},
        endpoint=flags["endpoint"],
        outcome_columns=("Status_X", "Time_X"),
        patients=patients.filter(["patient_id", "time_days", "event", "site", "competing"]),
        columns=patients.set_index("patient_id")[column_names],
        excluded=pd.DataFrame(columns=["patient_id", "slide_id", "reason"]),
        fold_predictions=fold_predictions,
        calibrators=calibrators,
        predictions=compute_patient_predictions(
            fold_predictions, calibrators, cohort_config.horizon_days
        ),
        training_history=pd.DataFrame(),
        slide_table=None,
        qc_directory=None,
        heatmaps=(),
        encoder_description=None if is_imported else ENCODER_DESCRIPTION,
        is_encoder_trained=not is_imported and flags["tile_features"] is None,
        training_flags={} if is_imported else flags,
    )


def create_training_history():
    """Returns the columns of curves.csv. The survival stage has no validation loss."""
    history = pd.MultiIndex.from_product(
        [("branch 1", "survival"), range(3), range(2), range(1, 9)],
        names=["stage", "fold", "member", "epoch"],
    ).to_frame(index=False)
    loss = 1 / history["epoch"] + np.random.default_rng(0).uniform(0, 0.1, len(history))
    return history.assign(
        train_loss=loss,
        validation_loss=(loss + 0.2).where(history["stage"] != "survival"),
        validation_score=0.8 - loss / 4,
        selected=history["epoch"] == 6,
    )


def _create_config(config_class, flags):
    return config_class(
        **{field.name: flags[field.name] for field in dataclasses.fields(config_class)}
    )
