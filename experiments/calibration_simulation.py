"""Measures the default model's survival probabilities against a known truth.

    python -m experiments.calibration_simulation [--cohorts=100] [--seed=1]

Every cohort has the same 400 patients' features, and new outcomes, folds and weights. Without
signal, each patient's true probability is 0.7. With signal, the model is also applied to other
patients with twice the hazard, recalibrated on one draw of their outcomes, and scored on another.
A cohort takes about 10 seconds on one core, and there are `--cohorts` of each kind.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags, logging

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.commands.sweep import create_candidates
from dcmil_jax.evaluation.calibrator import RiskCalibrator, compute_patient_predictions
from dcmil_jax.evaluation.probabilities import (
    estimate_calibration_slope,
    estimate_observed_to_expected,
)
from dcmil_jax.pipeline.cross_validation import CrossValidationResult, CrossValidator
from dcmil_jax.pipeline.trained_model import TrainedModel
from experiments.simulated_outcomes import HORIZON_DAYS, compute_true_survival, simulate_outcomes

_PATIENT_COUNT, _INSTANCE_COUNT, _FEATURE_DIM, _FACTOR_COUNT = 400, 4, 32, 8
_PATIENT_IDS = [f"p{index:03}" for index in range(_PATIENT_COUNT)]
_SIGNAL_EFFECT = 0.7
"""The log hazard ratio per standard deviation of the first latent factor."""
_SHIFT_HAZARD_RATIO = 2.0


def run_simulations(cohort_count: int, seed: int, directory: Path) -> pd.DataFrame:
    """Returns one row of measurements for each pair of cohorts, without and with signal."""
    rng = np.random.default_rng(seed)
    (signal, new_signal), (bags, new_bags) = _simulate_features(rng)
    (directory / "features").mkdir()
    for patient_id, bag in zip(_PATIENT_IDS, bags, strict=True):
        np.save(directory / "features" / f"{patient_id}.npy", bag)
    records = []
    for cohort_index in range(cohort_count):
        noise_rows, _ = _run_study(0 * signal, rng, directory)
        errors = noise_rows["survival_probability"] - compute_true_survival(0 * signal)
        signal_rows, result = _run_study(_SIGNAL_EFFECT * signal, rng, directory)
        shifted_log_hazards = _SIGNAL_EFFECT * new_signal + np.log(_SHIFT_HAZARD_RATIO)
        record = {
            "noise: largest error of the middle 90%": errors.quantile([0.05, 0.95]).abs().max(),
            "signal: calibration slope": estimate_calibration_slope(
                signal_rows, HORIZON_DAYS, variance_inflation=1.0
            ).mean,
            **_measure_recalibration(result, new_bags, shifted_log_hazards, rng),
        }
        print(cohort_index, *(f"{value or np.nan:.3f}" for value in record.values()), flush=True)
        records.append(record)
    return pd.DataFrame(records, dtype=float)


def _simulate_features(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (cohort, patient) signal and the bags of two cohorts."""
    factors = rng.normal(size=(2, _PATIENT_COUNT, _FACTOR_COUNT))
    means = factors @ rng.normal(0, _FACTOR_COUNT**-0.5, (_FACTOR_COUNT, _FEATURE_DIM))
    means += rng.normal(0, 0.5, means.shape)
    noise = rng.normal(size=(2, _PATIENT_COUNT, _INSTANCE_COUNT, _FEATURE_DIM))
    return factors[..., 0], (means[:, :, None] + noise).astype(np.float32)


def _simulate_patients(log_hazards: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    return simulate_outcomes(log_hazards, rng).drop(columns="label").assign(patient_id=_PATIENT_IDS)


def _run_study(
    log_hazards: np.ndarray, rng: np.random.Generator, directory: Path
) -> tuple[pd.DataFrame, CrossValidationResult]:
    """Returns each patient's outcome, fold and survival_probability, and the study's result."""
    patients = _simulate_patients(log_hazards, rng)
    with tempfile.TemporaryDirectory(dir=directory) as output_directory:
        paths = {"features": directory / "features", "out": output_directory}
        settings = create_settings(
            "run", {"clinical": patients, "seed": int(rng.integers(2**31)), **paths}
        )
        inputs = prepare_study(settings, read_clinical(settings))
        validator = CrossValidator(inputs, settings.runtime, settings.paths.out)
        (result,) = validator.cross_validate([create_candidates(settings)])
    test_rows = result.fold_predictions.query("role == 'test'")
    predictions = compute_patient_predictions(test_rows, result.survival.calibrators, HORIZON_DAYS)
    return predictions.merge(patients).merge(test_rows[["patient_id", "fold"]]), result


def _measure_recalibration(
    result: CrossValidationResult,
    bags: np.ndarray,
    log_hazards: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, float | None]:
    model = TrainedModel(encoders=None, survival=result.survival)
    dataset, calibrators = BagDataset.from_arrays(list(bags)), result.survival.calibrators
    fitting_patients, test_patients = (_simulate_patients(log_hazards, rng) for _ in range(2))
    rows_by_fold = {
        fold: fitting_patients.assign(
            fold=fold, role="test", risk=model.predict_fold_risks(fold, dataset)
        )
        for fold in calibrators
    }

    def compute_ratio(fold_calibrators: Mapping[int, RiskCalibrator]) -> float | None:
        rows = pd.concat(rows_by_fold.values(), ignore_index=True)
        predictions = compute_patient_predictions(rows, fold_calibrators, HORIZON_DAYS)
        return estimate_observed_to_expected(predictions.merge(test_patients), HORIZON_DAYS).mean

    refitted = {fold: calibrators[fold].fit_survival(rows) for fold, rows in rows_by_fold.items()}
    return {
        "shifted: observed over expected": compute_ratio(calibrators),
        "recalibrated: observed over expected": compute_ratio(refitted),
    }


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        results = run_simulations(flags.FLAGS.cohorts, flags.FLAGS.seed, Path(directory))
    print(results.describe().T[["count", "min", "50%", "max"]].round(3).to_string())


if __name__ == "__main__":
    flags.DEFINE_integer("cohorts", 100, "Cohorts without signal, and with it.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Seed of the features and the outcomes.", lower_bound=0)
    app.run(main)
