"""Synthetic patients and fold predictions, which need no training."""

import numpy as np
import pandas as pd
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from dcmil_jax.evaluation.calibrator import RiskCalibrator

HORIZON_DAYS = 1095.0


def create_patients(patient_count=120, seed=0):
    """Returns a cohort in which `signal`, `age` and `stage` each raise the hazard."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=patient_count)
    age = rng.normal(60, 10, patient_count).round()
    stage_indices = rng.integers(3, size=patient_count)
    log_hazard = signal + (age - 60) / 30 + 0.4 * (stage_indices - 1)
    event_days = rng.exponential(1500 * np.exp(-log_hazard))
    censoring_days = rng.uniform(200, 4000, patient_count)
    return pd.DataFrame(
        {
            "patient_id": [f"p{index:05}" for index in range(patient_count)],
            "time_days": np.ceil(np.minimum(event_days, censoring_days)),
            "event": event_days <= censoring_days,
            "site": rng.choice(list("ABCD"), patient_count),
            "signal": signal,
            "age": age,
            "stage": np.array(["I", "II", "III"])[stage_indices],
        }
    )


def create_fold_predictions(patients, risks, fold_count=3, repeat_count=1, is_external=False):
    """Returns patient_id,fold,role,risk, with the same `risks` in every fold."""
    tables = []
    for fold_index in range(fold_count * repeat_count):
        permutation = np.random.default_rng(fold_index // fold_count).permutation(len(patients))
        is_test = is_external | (permutation % fold_count == fold_index % fold_count)
        is_validation = permutation // fold_count % 4 == 0
        roles = np.select([is_test, is_validation], ["test", "validation"], "train")
        tables.append(patients[["patient_id"]].assign(fold=fold_index, role=roles, risk=risks))
    return pd.concat(tables, ignore_index=True)


def fit_calibrator(raw_risks, time_days, event):
    """Fits the scale, the slope and the baseline hazard to one set of patients."""
    calibrator = RiskCalibrator.fit_scale(raw_risks)
    rows = pd.DataFrame({"time_days": np.asarray(time_days), "event": np.asarray(event)})
    return calibrator.fit_survival(rows.assign(risk=calibrator.standardize_risks(raw_risks)))


def convert_outcomes(rows):
    """Returns the outcomes as scikit-survival's structured array."""
    return Surv.from_dataframe("event", "time_days", rows)


def fit_efron_cox(rows, design_matrix):
    """Returns scikit-survival's coefficients, and the log partial likelihood by its definition."""
    design_matrix = np.asarray(design_matrix, float)
    model = CoxPHSurvivalAnalysis(ties="efron").fit(design_matrix, convert_outcomes(rows))
    hazard = np.exp(design_matrix @ model.coef_)
    time_days, event = rows["time_days"], rows["event"]
    log_likelihood = np.log(hazard[event]).sum()
    for day in set(time_days[event]):
        tied_hazard = hazard[event & (time_days == day)]
        corrections = np.arange(len(tied_hazard)) * tied_hazard.mean()
        log_likelihood -= np.log(hazard[time_days >= day].sum() - corrections).sum()
    return model.coef_, log_likelihood
