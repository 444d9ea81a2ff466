"""Applies a trained model to new input: features, guards, risks and overlap with its study."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dcmil_jax.clinical.cohort import Cohort, add_strata
from dcmil_jax.clinical.matching import SlideMatching, match_slides
from dcmil_jax.config import CohortConfig, RuntimeConfig
from dcmil_jax.evaluation.calibrator import compute_patient_predictions
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline.cohort_splits import select_matched_slides
from dcmil_jax.pipeline.feature_extraction import (
    FoldEncoder,
    Source,
    collect_content_keys,
    extract_features,
    get_cache_directory,
    raise_if_all_failed,
)
from dcmil_jax.pipeline.feature_sets import FeaturesByFold
from dcmil_jax.pipeline.model_covariates import add_combined_predictions, create_patient_curves
from dcmil_jax.pipeline.study_patients import ContentKeys, TrainingOverlap
from dcmil_jax.pipeline.trained_model import TrainedModel

logger = logging.getLogger(__name__)

_TRAINING_REASON = "the model was trained on this patient"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatientPredictions:
    table: pd.DataFrame
    """The content of predictions.csv, without outcomes."""
    fold_predictions: pd.DataFrame
    survival_curves: pd.DataFrame
    """The content of survival.csv."""
    matching: SlideMatching
    training_overlap: TrainingOverlap
    is_cross_validated: bool
    """Whether most patients are in the model's folds, and scored by those that test them."""
    content_keys: ContentKeys
    validation_exclusions: dict[str, str]
    """The reason for each scored patient who must not count in a validation."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictor:
    model: TrainedModel
    cohort_config: CohortConfig
    runtime: RuntimeConfig
    cache_directory: Path
    are_new_patients: bool
    covariate_models: CovariateModels | None = None
    """The model's, if the cohort has their covariates."""

    def predict_source(
        self, source: Source, encoders: Sequence[FoldEncoder], cohort: Cohort | None
    ) -> PatientPredictions:
        model = self.model
        _ = model.survival_models  # Fails before any encoding if the model cannot be created.
        slide_ids = select_matched_slides(source.slide_ids, cohort, self.cohort_config)
        get_directory = functools.partial(get_cache_directory, self.cache_directory)
        sets, failures = extract_features(source, slide_ids, encoders, get_directory, self.runtime)
        raise_if_all_failed(slide_ids, failures)
        features = model.match_feature_sets(sets)
        failures |= model.find_mismatched_slides(features, self.runtime)
        matching = match_slides(source.slide_ids, cohort, self.cohort_config, failures)
        slides_by_patient = matching.slides_by_patient
        fold_predictions = model.predict_patients(features, slides_by_patient, self.runtime)
        usable_ids = [slide_id for slide_id in slide_ids if slide_id not in failures]
        content_keys = collect_content_keys(source, sets, usable_ids, self.runtime)
        test_folds = self._find_test_folds(features, slides_by_patient)
        fold_predictions = _assign_held_out_roles(fold_predictions, test_folds)
        fold_predictions = add_strata(fold_predictions, matching.patients)
        calibrators = model.get_trained_survival_model().calibrators
        horizon_days = self.cohort_config.horizon_days
        table = compute_patient_predictions(fold_predictions, calibrators, horizon_days)
        table, undersized_ids = model.apply_size_guard(table, features, slides_by_patient)
        if cohort and self.covariate_models:
            table, fold_predictions = add_combined_predictions(
                table, fold_predictions, self.covariate_models, cohort.columns, horizon_days
            )
        is_training = self._flag_training_patients(
            features, slides_by_patient, content_keys, list(test_folds)
        )
        table["seen_in_training"] = table["patient_id"].map(is_training).astype("boolean")
        is_held_out = table["patient_id"].isin(list(test_folds))
        if test_folds:
            first_folds = {patient_id: min(folds) for patient_id, folds in test_folds.items()}
            table.insert(3, "fold", table["patient_id"].map(first_folds).astype("Int64"))
        # One fold's risks and the folds' mean share no scale, so only the majority is evaluated.
        is_cross_validated = bool(is_held_out.mean() > 0.5)
        minority_reason = (
            "no fold of the model tests this patient" if is_cross_validated else _TRAINING_REASON
        )
        exclusions = {
            "the risk is not finite": table["patient_id"][~np.isfinite(table["risk"])],
            "far less tissue than any training patient": undersized_ids,
            _TRAINING_REASON: is_training.index[is_training.fillna(False)],
        }
        minority_ids = table["patient_id"][is_held_out != is_cross_validated]
        return PatientPredictions(
            table=table,
            fold_predictions=fold_predictions,
            survival_curves=create_patient_curves(
                table, fold_predictions, calibrators, self.covariate_models, horizon_days
            ),
            matching=matching,
            training_overlap=model.study_patients.classify_overlap(is_training, slides_by_patient),
            is_cross_validated=is_cross_validated,
            content_keys=content_keys,
            validation_exclusions=dict.fromkeys(minority_ids, minority_reason)
            | {
                patient_id: reason
                for reason, patient_ids in exclusions.items()
                for patient_id in patient_ids
            },
        )

    def _find_test_folds(
        self, features: FeaturesByFold, slides_by_patient: Mapping[str, Sequence[str]]
    ) -> dict[str, list[int]]:
        """Returns, for several imported folds, those that held out each of their patients.

        A study's own model needs none: its predictions.csv has those risks.
        """
        if not self.model.get_trained_survival_model().is_imported or len(features) < 2:
            return {}
        roles = self.model.study_patients.find_roles(
            slides_by_patient, {}, not self.are_new_patients
        )
        return {
            patient_id: folds
            for patient_id, role in roles.items()
            if (folds := [fold for fold in role.test_folds if fold in features])
        }

    def _flag_training_patients(
        self,
        features: FeaturesByFold,
        slides_by_patient: Mapping[str, Sequence[str]],
        content_keys: ContentKeys,
        held_out_ids: Sequence[str],
    ) -> pd.Series:
        """Also flags the patients whose outcomes shaped the encoder of the feature files."""
        is_training = self.model.study_patients.flag_training_patients(
            slides_by_patient, content_keys, self.are_new_patients
        )
        for fold_files in features.values():
            fold = next(iter(fold_files.values())).provenance.fold
            if fold and not self.are_new_patients:
                is_training[is_training.index.isin(fold.train + fold.validation)] = True
        is_training[is_training.index.isin(held_out_ids)] = False
        if is_training.any():
            logger.warning(
                "The model was trained on %d of these %d patients (first: %s), so their risks are "
                "overfitted.%s",
                is_training.sum(),
                len(is_training),
                is_training.fillna(False).idxmax(),
                ""
                if self.are_new_patients
                else " If they are other people with the same ids, pass --new_patients.",
            )
        return is_training


def _assign_held_out_roles(
    fold_predictions: pd.DataFrame, test_folds: Mapping[str, Sequence[int]]
) -> pd.DataFrame:
    """A patient of `test_folds` becomes a training patient of all other folds."""
    roles = [
        "test" if fold in test_folds.get(patient_id, [fold]) else "train"
        for patient_id, fold in fold_predictions[["patient_id", "fold"]].itertuples(index=False)
    ]
    return fold_predictions.assign(role=roles)
