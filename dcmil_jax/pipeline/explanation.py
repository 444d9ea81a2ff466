"""Scores each tile for `dcmil explain`.

The scores are stored on disk, so memory use depends on the largest slide, not on the slide count.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.config import CohortConfig, RuntimeConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.evaluation.calibrator import compute_patient_predictions
from dcmil_jax.pipeline import instance_scores
from dcmil_jax.pipeline.explained_patients import (
    ExplainedPatient,
    assign_folds,
    exclude_slides,
    get_slide_ids,
    group_by_folds,
)
from dcmil_jax.pipeline.feature_extraction import (
    EncodedSlide,
    ExtractedFeatures,
    FoldEncoder,
    Source,
    collect_content_keys,
    extract_features,
    get_cache_directory,
    raise_if_all_failed,
)
from dcmil_jax.pipeline.feature_sets import FeaturesByFold, FeatureSet, FeatureSource
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.heatmaps.gallery import format_title
from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.runtime.progress import create_progress_bar

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredSlides:
    patients: list[ExplainedPatient]
    """Only with the slides that have scores."""
    features: FeaturesByFold
    exclusions: list[tuple[str, str, str]]
    """The rows of excluded.csv: patient id, slide id and reason."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlideExplainer:
    model: TrainedModel
    runtime: RuntimeConfig
    scratch_directory: Path
    """An existing directory for each slide's scores and features."""

    def score_slides(
        self,
        source: Source,
        encoders: Mapping[int | None, FoldEncoder],
        cohort_config: CohortConfig,
        are_new_patients: bool,
    ) -> ScoredSlides:
        """Groups the slides into patients, and scores each tile under its patient's folds."""
        matching = match_slides(source.slide_ids, None, cohort_config)
        slide_ids = [slide_id for ids in matching.slides_by_patient.values() for slide_id in ids]

        def create_patients(
            folds: Iterable[int], sets: Sequence[FeatureSet]
        ) -> list[ExplainedPatient]:
            content_keys = collect_content_keys(source, sets, slide_ids, self.runtime)
            return assign_folds(
                self.model.study_patients,
                matching.slides_by_patient,
                folds,
                content_keys,
                are_new_patients,
            )

        if encoder_folds := [fold for fold in encoders if fold is not None]:
            patients = create_patients(encoder_folds, [])
            features, failures = self._encode_by_folds(source, encoders, patients)
        else:  # Feature files or a frozen encoder: the features determine the available folds.
            feature_sets, failures = self._extract_features(source, slide_ids, encoders.values())
            raise_if_all_failed(slide_ids, failures)
            features = self.model.match_feature_sets(feature_sets)
            failures |= self.model.find_mismatched_slides(features, self.runtime)
            patients = create_patients(features.keys(), feature_sets)
        failures |= self._score_instances(source, exclude_slides(patients, failures), features)
        raise_if_all_failed(get_slide_ids(patients), failures)

        exclusions = list(matching.excluded.itertuples(index=False, name=None))
        exclusions += [
            (patient.patient_id, slide_id, failures[slide_id])
            for patient in patients
            for slide_id in patient.slide_ids
            if slide_id in failures
        ]
        patients = exclude_slides(patients, failures)
        if not are_new_patients:
            _log_incomplete_patients(patients, self.model.study_patients.slides_by_patient)
        return ScoredSlides(patients=patients, features=features, exclusions=exclusions)

    def load_scores(self, slide_id: str) -> TileScores:
        """Returns the scores that `score_slides` stored."""
        return TileScores.load(self._get_scores_path(slide_id))

    def compute_soft_bag_fractions(
        self, patient: ExplainedPatient, features: FeaturesByFold
    ) -> dict[str, np.ndarray]:
        """Returns, by slide id, the fraction of runs whose soft bag holds each tile's instance.

        The result is empty if the model has no soft bag.
        """
        if self.model.survival is None:
            return {}
        files_by_fold = {
            fold: [features[fold][slide_id] for slide_id in patient.slide_ids]
            for fold in patient.folds
        }
        slide_fractions = instance_scores.compute_selection_fractions(
            self.model, files_by_fold, self.runtime
        )
        if slide_fractions is None:
            return {}
        return {
            slide_id: fractions[self.load_scores(slide_id).instance_indices]
            for slide_id, fractions in zip(patient.slide_ids, slide_fractions, strict=True)
        }

    def create_slide_table(self, slides: ScoredSlides) -> pd.DataFrame:
        """Returns the content of explain/slides.csv, and each slide's figure `title`."""
        predictions = self._predict_patients(slides).set_index("patient_id")
        rows = []
        for patient in slides.patients:
            risk, risk_group = predictions.loc[patient.patient_id, ["risk", "risk_group"]]
            rows += [
                {
                    "slide_id": slide_id,
                    "patient_id": patient.patient_id,
                    "folds": ", ".join(map(str, patient.folds)),
                    "basis": patient.basis,
                    "tiles": len(self.load_scores(slide_id).risk),
                    "risk": risk,
                    "risk_group": risk_group,
                    "title": format_title(slide_id, risk, risk_group, patient.format_folds()),
                }
                for slide_id in patient.slide_ids
            ]
        return pd.DataFrame(rows)

    def _get_scores_path(self, slide_id: str) -> Path:
        return self.scratch_directory / f"{slide_id}.npz"

    def _extract_features(
        self, source: Source, slide_ids: Sequence[str], encoders: Iterable[FoldEncoder]
    ) -> ExtractedFeatures:
        """Also stores the encoders' scores of each slide, unless `source` is feature files."""

        def save_scores(slide: EncodedSlide) -> None:
            instance_scores.create_tile_scores(slide).save(self._get_scores_path(slide.slide_id))

        get_directory = functools.partial(get_cache_directory, self.scratch_directory)
        return extract_features(
            source, slide_ids, list(encoders), get_directory, self.runtime, on_slide=save_scores
        )

    def _encode_by_folds(
        self,
        source: Source,
        encoders: Mapping[int | None, FoldEncoder],
        patients: Sequence[ExplainedPatient],
    ) -> tuple[FeaturesByFold, dict[str, str]]:
        """Applies only each patient's folds. Also returns the reason for each failed slide."""
        features: FeaturesByFold = collections.defaultdict(dict)
        failures: dict[str, str] = {}
        for folds, group in group_by_folds(patients).items():
            group_encoders = [encoders[fold] for fold in folds]
            extracted = self._extract_features(source, get_slide_ids(group), group_encoders)
            failures |= extracted.failures
            for fold, feature_set in zip(folds, extracted.feature_sets, strict=True):
                features[fold] = {**features[fold], **feature_set.files}
        return dict(features), failures

    def _score_instances(
        self, source: Source, patients: Sequence[ExplainedPatient], features: FeaturesByFold
    ) -> dict[str, str]:
        """Calls `_fill_tile_risks` for each slide, and returns the reason for each failure."""
        failures = {}
        folds_by_slide = {
            slide_id: patient.folds for patient in patients for slide_id in patient.slide_ids
        }
        with create_progress_bar("Scoring tiles", len(folds_by_slide), "slide") as progress_bar:
            for slide_id, folds in folds_by_slide.items():
                try:
                    self._fill_tile_risks(source, slide_id, folds, features)
                except SlideError as error:
                    failures[slide_id] = str(error)
                progress_bar.update()
        return failures

    def _fill_tile_risks(
        self, source: Source, slide_id: str, folds: Sequence[int], features: FeaturesByFold
    ) -> None:
        """Stores the survival model's risk of each tile, unless the encoders have scored it."""
        if missing_folds := set(folds) - features.keys():
            raise SlideError(
                f"--features lacks fold {min(missing_folds)}, which held this patient out."
            )
        files_by_fold = {fold: features[fold][slide_id] for fold in folds}
        if isinstance(source, FeatureSource):
            scores = instance_scores.read_tile_geometry(list(files_by_fold.values()))
        else:
            scores = self.load_scores(slide_id)
        if np.isnan(scores.risk).all():
            risks = instance_scores.predict_instance_risks(self.model, files_by_fold, self.runtime)
            scores = dataclasses.replace(scores, risk=risks[scores.instance_indices])
            scores.save(self._get_scores_path(slide_id))

    def _predict_patients(self, slides: ScoredSlides) -> pd.DataFrame:
        """Returns patient_id, risk and risk_group. Without a survival model, the risk is NaN."""
        if self.model.survival is None:
            patient_ids = [patient.patient_id for patient in slides.patients]
            return pd.DataFrame({"patient_id": patient_ids, "risk": np.nan, "risk_group": ""})
        fold_predictions = pd.concat(
            self.model.predict_patients(
                {fold: slides.features[fold] for fold in folds},
                {patient.patient_id: patient.slide_ids for patient in group},
                self.runtime,
            )
            for folds, group in group_by_folds(slides.patients).items()
        )
        calibrators = self.model.survival.calibrators
        table = compute_patient_predictions(fold_predictions, calibrators, horizon_days=0)
        slides_by_patient = {patient.patient_id: patient.slide_ids for patient in slides.patients}
        return self.model.apply_size_guard(table, slides.features, slides_by_patient)[0]


def _log_incomplete_patients(
    patients: Sequence[ExplainedPatient], study_slides_by_patient: Mapping[str, Sequence[str]]
) -> None:
    incomplete_ids = [
        patient.patient_id
        for patient in patients
        if set(study_slides_by_patient.get(patient.patient_id, ())) - set(patient.slide_ids)
    ]
    if incomplete_ids:
        logger.warning(
            "%d of %d patients had additional slides in the study (first: %s). Their risk and "
            "soft bag are computed from the slides of this input only.",
            len(incomplete_ids),
            len(patients),
            incomplete_ids[0],
        )
