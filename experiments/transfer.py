"""Measures what `--start_from` adds to the C-index, in small cohorts and at full size.

    dcmil run --clinical=other/clinical.csv --features=other/features --strata=cancer --out=source
    python -m experiments.transfer --source=source --cohorts=bags/

A draw is a study of `--patients` of one cohort, whose model is scored on the cohort's other
patients. The full size is a cross-validation of the whole cohort. Each is trained with and without
the source, on the same folds and seeds, as the source's kind of model.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags, logging

import dcmil_jax
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.commands.sweep import create_candidates
from dcmil_jax.evaluation.concordance import compute_harrell_c
from dcmil_jax.evaluation.headline import headline
from dcmil_jax.pipeline.cross_validation import CrossValidationResult, CrossValidator
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.pipeline.trained_model import TrainedModel
from experiments.tables.cohorts import COHORTS_HELP, find_cohorts


def measure_cohort(
    paths: Mapping[str, Path], source: Path, draw_count: int, patient_count: int, seed: int
) -> pd.DataFrame:
    """Returns size,without,started: the C-indices at full size, and those of each draw."""
    model_name = dcmil_jax.load_model(source).get_trained_survival_model().name
    study_flags = {**paths, "model": model_name, "start_from": source}
    splits_path = paths["clinical"].with_name("splits.csv")
    inputs, results = _train_pair(
        study_flags | {"seed": seed, "splits": splits_path if splits_path.exists() else None}
    )
    patients = inputs.splits.patients[["patient_id", "time_days", "event"]]
    records = [("full", *(headline(item.fold_predictions, patients).mean for item in results))]
    files = next(iter(inputs.feature_sets.values())).files
    bags = [
        np.concatenate([files[slide_id].read() for slide_id in slide_ids])
        for slide_ids in inputs.splits.slides_by_patient.values()
    ]
    rng = np.random.default_rng(seed)
    for _ in range(draw_count):
        is_drawn = _draw_patients(patients["event"].to_numpy(), patient_count, rng)
        draw_flags = {"clinical": patients[is_drawn], "seed": int(rng.integers(2**31))}
        _, results = _train_pair(study_flags | draw_flags)
        models = (TrainedModel(encoders=None, survival=item.survival) for item in results)
        tables = (patients.assign(risk=model.predict_risks(bags))[~is_drawn] for model in models)
        records.append((str(patient_count), *(compute_harrell_c(rows).value for rows in tables)))
    return pd.DataFrame(records, columns=["size", "without", "started"])


def _draw_patients(event: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns a mask of `count` patients, who have the cohort's fraction of events."""
    sorted_indices = np.lexsort((rng.random(len(event)), event))
    positions = ((np.arange(count) + rng.random()) * len(event) / count).astype(int)
    return np.isin(np.arange(len(event)), sorted_indices[positions])


def _train_pair(study_flags: Mapping[str, Any]) -> tuple[StudyInputs, list[CrossValidationResult]]:
    """Returns the results without the source and with it."""
    with tempfile.TemporaryDirectory() as directory:
        settings = create_settings("run", {**study_flags, "out": directory})
        plain_settings = create_settings("run", {**study_flags, "start_from": None})
        inputs = prepare_study(settings, read_clinical(settings))
        validator = CrossValidator(inputs, settings.runtime, Path(directory))
        # The second study reuses the checkpoints of the first one's runs.
        studies = map(create_candidates, (plain_settings, settings))
        return inputs, [validator.cross_validate([candidates])[0] for candidates in studies]


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    values = flags.FLAGS
    tables = {}
    for name, paths in find_cohorts(list(map(Path, values.cohorts))).items():
        arguments = Path(values.source), values.draws, values.patients, values.seed
        tables[name] = measure_cohort(paths, *arguments)
    rows = pd.concat(tables, names=["cohort"]).eval("gain = started - without")
    groups = rows.groupby(["size", "cohort"])
    means = groups.mean().assign(gain_standard_error=groups["gain"].sem())
    print(means.round(3).to_string(na_rep=""), "\n\nMean of the cohorts")
    print(means[rows.columns[1:]].groupby("size").mean().round(4).to_string())


if __name__ == "__main__":
    flags.DEFINE_string("source", None, "The study to start from.", required=True)
    flags.DEFINE_list("cohorts", None, COHORTS_HELP, required=True)
    flags.DEFINE_integer("draws", 20, "Draws from each cohort.", lower_bound=0)
    flags.DEFINE_integer("patients", 60, "Patients in a draw.", lower_bound=20)
    flags.DEFINE_integer("seed", 0, "Seed of the draws and the folds.", lower_bound=0)
    app.run(main)
