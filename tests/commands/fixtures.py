"""Small cohorts, and flags under which few programs are compiled."""

import json
import re

import numpy as np
import pandas as pd

FEATURE_FLAGS = {"folds": 3, "epochs": 12, "rotations": 2, "learning_rate": 3e-3}
SLIDE_FLAGS = {
    "tile_px": 64,
    "width": 2,
    "instance_size": 4,
    "folds": 2,
    "encoder_epochs": 2,
    "encoder_batch_size": 8,
    "epochs": 2,
    "rotations": 1,
    "feed": "threads",
}


def write_feature_cohort(directory, patient_count=96, seed=0):
    """Writes bags in which the first feature of every instance rises with the hazard."""
    rng = np.random.default_rng(seed)
    (directory / "features").mkdir(parents=True)
    log_hazards = rng.normal(size=patient_count)
    event_days = rng.exponential(1000 / np.exp(2 * log_hazards))
    censoring_days = rng.uniform(500, 4000, patient_count)
    patient_ids = [f"p{index:03d}" for index in range(patient_count)]
    for patient_id, log_hazard in zip(patient_ids, log_hazards, strict=True):
        bag = rng.normal(size=(4, 6)) + 2 * log_hazard * np.eye(6)[0]
        np.save(directory / "features" / f"{patient_id}.npy", bag)
    table = {
        "patient_id": patient_ids,
        "time_days": np.ceil(np.minimum(event_days, censoring_days)),
        "event": 1 * (event_days < censoring_days),
    }
    pd.DataFrame(table).to_csv(directory / "clinical.csv", index=False)
    return {"clinical": directory / "clinical.csv", "features": directory / "features"}


def permute_outcomes(clinical_path, patient_ids):
    """Returns the table in which each of `patient_ids` has the outcome of the previous one."""
    table = pd.read_csv(clinical_path)
    outcomes = table.drop_duplicates("patient_id").set_index("patient_id").loc[list(patient_ids)]
    for column in ("time_days", "event"):
        rolled = pd.Series(np.roll(outcomes[column], 1), outcomes.index)
        table[column] = table["patient_id"].map(rolled).fillna(table[column]).astype(int)
    return table


def assert_publishable(study, private_texts):
    """Checks model/, its checkpoint included, and report.html for ids, paths and exact days."""
    paths = [path for path in (study.out / "model").rglob("*") if path.is_file()]
    for path in [*paths, study.report]:
        content = re.sub(rb"base64,[\w+/=]+", b"", path.read_bytes())
        for text in [*private_texts, str(study.out)]:
            assert text.encode() not in content, (path, text)
    metadata = json.loads((study.out / "model" / "model.json").read_bytes())
    for calibrator in metadata["survival"]["calibrators"].values():
        steps = np.array([*calibrator["grid_days"], calibrator["follow_up_days"]]) / (1095 / 36)
        np.testing.assert_allclose(steps, steps.round(), atol=1e-6)


def read_fold_risks(directory):
    table = pd.read_csv(directory / "fold_predictions.csv")
    return table.set_index(["patient_id", "fold"])["risk"]
