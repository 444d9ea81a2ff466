"""The one cross-validation loop, for every survival model: trains, scores and calibrates."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dcmil_jax.clinical.cohort import add_strata, get_strata
from dcmil_jax.clinical.splits import ROLES, Fold
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.pipeline.components import get_architecture
from dcmil_jax.pipeline.fold_results import FoldResult
from dcmil_jax.pipeline.fold_training import Candidate, FoldTrainer
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.pipeline.trained_model import TrainedSurvivalModel
from dcmil_jax.runtime.history import create_history_table
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.survival.ensemble import Ensemble, average_held_out_risks, predict_run_risks
from dcmil_jax.survival.interface import FitResult


class CrossValidationResult(NamedTuple):
    survival: TrainedSurvivalModel
    fold_predictions: pd.DataFrame
    """patient_id,fold,role,risk, with each risk standardized by its fold's calibrator."""
    training_history: pd.DataFrame
    """The content of curves.csv."""
    sweep_table: pd.DataFrame | None
    """The content of sweep.csv, if there is a sweep."""
    held_out_risks: pd.DataFrame
    """patient_id,fold,rotation,risk: the standardized risks that the calibrators were fitted to."""


class CrossValidator:
    """One set of folds and bags, read once for any number of survival models."""

    def __init__(self, inputs: StudyInputs, runtime: RuntimeConfig, cache_directory: Path) -> None:
        self._inputs, self._splits = inputs, inputs.splits
        self._trainer = FoldTrainer(inputs, runtime, cache_directory)

    def cross_validate(self, studies: Sequence[Sequence[Candidate]]) -> list[CrossValidationResult]:
        """Returns one result for each study, in which each fold chooses among the candidates."""
        return list(map(self._evaluate_folds, studies, self._trainer.train_folds(studies)))

    @translate_oom_error("--cache_gb")
    def _evaluate_folds(
        self, candidates: Sequence[Candidate], fold_results: Mapping[int, FoldResult]
    ) -> CrossValidationResult:
        folds, trainer = self._splits.folds, self._trainer
        chosen = {fold.index: candidates[fold_results[fold.index].chosen_index] for fold in folds}
        models = {index: candidate.model for index, candidate in chosen.items()}
        ensembles = {index: Ensemble.from_results(fold_results[index].runs) for index in chosen}
        run_risks = predict_run_risks(models, ensembles, trainer.bags, trainer.bag_indices)
        calibrators, predictions, held_out_tables = {}, [], []
        histories = [self._inputs.encoder_history]
        for fold in folds:
            candidate = chosen[fold.index]
            results = self._replace_sampled_risks(
                fold, candidate, fold_results[fold.index].runs, run_risks[fold.index]
            )
            ensembles[fold.index] = Ensemble.from_results(results)
            risks = ensembles[fold.index].weights @ run_risks[fold.index]
            calibrator, risks, held_out_rows = self._calibrate_risks(
                fold, candidate, results, risks
            )
            calibrators[fold.index] = calibrator
            held_out_tables.append(held_out_rows[["patient_id", "fold", "rotation", "risk"]])
            for role in ROLES:
                patient_ids = getattr(fold, role)
                role_risks = risks[self._splits.get_patient_indices(patient_ids)]
                columns = {"patient_id": patient_ids, "fold": fold.index, "role": role}
                predictions += [pd.DataFrame(columns | {"risk": role_risks})] if patient_ids else []
            histories += [_label_history(fold, *indexed) for indexed in enumerate(results)]
        architecture = get_architecture(candidates[0].model)
        survival = TrainedSurvivalModel(
            name=candidates[0].model_name,
            architecture=architecture,
            swept_architectures={
                fold: get_architecture(model)
                for fold, model in models.items()
                if get_architecture(model) != architecture
            },
            feature_dim=trainer.bags.feature_dim,
            ensembles=ensembles,
            calibrators=calibrators,
            encoder_ids={
                fold: feature_set.encoder_id
                for fold, feature_set in self._inputs.feature_sets.items()
                if feature_set.encoder_id
            },
        )
        return CrossValidationResult(
            survival,
            add_strata(pd.concat(predictions, ignore_index=True), self._splits.patients),
            pd.concat(histories, ignore_index=True),
            _create_sweep_table(candidates, fold_results) if candidates[0].swept_values else None,
            pd.concat(held_out_tables, ignore_index=True),
        )

    def _replace_sampled_risks(
        self, fold: Fold, candidate: Candidate, results: Sequence[FitResult], run_risks: np.ndarray
    ) -> list[FitResult]:
        """Takes the held-out risks of sampled bags from the (run, patient) `run_risks`.

        The ensemble's weights and the calibrator need the scale of the risks of whole bags.
        """
        held_out_indices = [
            indices
            for indices in self._get_rotation_indices(fold, candidate)
            for _ in range(candidate.runs_per_rotation)
        ]
        return [
            result._replace(held_out_risks=risks[indices]) if result.is_sampled else result
            for result, risks, indices in zip(results, run_risks, held_out_indices, strict=True)
        ]

    def _get_rotation_indices(self, fold: Fold, candidate: Candidate) -> list[np.ndarray]:
        """Returns the indices of each rotation's validation patients."""
        columns = pd.Index(self._trainer.bag_indices[fold.index])
        splits = self._trainer.create_splits(fold, candidate.hyperparameters.rotations)
        return [columns.get_indexer(validation.bag_indices) for _, validation in splits]

    def _calibrate_risks(
        self, fold: Fold, candidate: Candidate, results: Sequence[FitResult], risks: np.ndarray
    ) -> tuple[RiskCalibrator, np.ndarray, pd.DataFrame]:
        """Returns the fold's calibrator, the ensemble's `risks` as standardized by it, and the
        held-out rows that its slope and baseline hazard were fitted to.
        """
        rotation_indices = self._get_rotation_indices(fold, candidate)
        # The other rotations train on a rotation's validation patients, so the ensemble's risks
        # for them are overfitted. Use that rotation's held-out risks, shifted to the same mean
        # in each stratum.
        tables = []
        for rotation, (indices, runs) in enumerate(
            zip(
                rotation_indices,
                itertools.batched(results, candidate.runs_per_rotation),
                strict=True,
            )
        ):
            held_out_risks = average_held_out_risks(runs)
            patients = self._splits.patients.iloc[indices]
            shifts = pd.Series(risks[indices] - held_out_risks).groupby(get_strata(patients))
            held_out_risks += shifts.transform("mean").to_numpy()
            tables.append(patients.assign(fold=fold.index, rotation=rotation, risk=held_out_risks))
        if not fold.validation:
            strata = tables[0].get("stratum")
            calibrator = RiskCalibrator.fit_scale(risks[rotation_indices[0]], strata)
            return calibrator, calibrator.standardize_risks(risks), tables[0][:0]
        risks[rotation_indices[0]] = tables[0]["risk"]
        calibrator = RiskCalibrator.fit_scale(tables[0]["risk"])
        if self._inputs.feature_sets[fold.index].provenance.outcome_exposure != "none":
            tables = tables[:1]  # The encoder was trained on the other rotations' patients.
        elif candidate.swept_values:
            tables = tables[1:] or tables  # Rotation 0's patients chose the setting.
        rows = pd.concat(tables)
        rows = rows.assign(risk=calibrator.standardize_risks(rows["risk"]))
        return calibrator.fit_survival(rows), calibrator.standardize_risks(risks), rows


def _create_sweep_table(
    candidates: Sequence[Candidate], fold_results: Mapping[int, FoldResult]
) -> pd.DataFrame:
    """Returns one row for each setting and fold. No test patient contributes to it."""
    return pd.DataFrame(
        {
            **candidate.swept_values,
            "fold": fold,
            "validation_c_index": result.validation_c_indices[index],
            "chosen": index == result.chosen_index,
        }
        for index, candidate in enumerate(candidates)
        for fold, result in sorted(fold_results.items())
    )


def _label_history(fold: Fold, ensemble_index: int, result: FitResult) -> pd.DataFrame:
    history = (
        create_history_table(np.zeros((0, 3)), 0) if result.history is None else result.history
    )
    labels = {"stage": "survival", "fold": fold.index, "member": ensemble_index}
    return history.assign(**labels)[[*labels, *history.columns]]
