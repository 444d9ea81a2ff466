"""The model of `--start_from`: its states, and which studies may start from it."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import saved_model
from dcmil_jax.pipeline.feature_sets import FeatureSet
from dcmil_jax.pipeline.study_patients import ContentKeys
from dcmil_jax.pipeline.trained_model import TrainedModel, TrainedSurvivalModel
from dcmil_jax.survival.interface import ModelState

logger = logging.getLogger(__name__)

_EXCLUSION_REASON = "the model of --start_from was trained on this patient"


@dataclasses.dataclass(frozen=True, eq=False)
class SourceModel:
    model: TrainedModel
    are_new_patients: bool
    """Whether the study's patients are other people, even where the ids are the same."""

    @classmethod
    def from_directory(cls, path: Path, are_new_patients: bool) -> Self:
        try:
            source = cls(saved_model.load_model(path), are_new_patients)
            survival = source.survival
        except InputError as error:
            raise InputError(str(error).replace("--model_dir", "--start_from")) from None
        has_trained_encoders = source.model.encoders and not source.model.encoders.is_frozen
        has_fold_features = len(set(survival.encoder_ids.values())) > 1
        if survival.is_imported or has_trained_encoders or has_fold_features:
            raise InputError(
                f"--start_from: {path} takes the features of each fold's own trained encoder, or "
                "is imported. Name a study of --features or of a frozen --tile_features."
            )
        return source

    @property
    def survival(self) -> TrainedSurvivalModel:
        return self.model.get_trained_survival_model()

    @property
    def checksum(self) -> str:
        return self.model.checkpoint_name

    @property
    def has_known_patients(self) -> bool:
        """Whether every training patient of the source who is in the study can be recognized."""
        return self.are_new_patients or self.model.study_patients.has_all_ids

    def get_state(self, fold_index: int, state_index: int) -> ModelState:
        """Both indices wrap around, so any study can use all of the source's states."""
        ensembles = list(self.survival.ensembles.values())
        states = ensembles[fold_index % len(ensembles)].states
        return states[state_index % len(states)]

    def validate_architecture(self, name: str, architecture: Mapping[str, Any]) -> None:
        """Raises an `InputError` unless every fold of the source is this survival model."""
        if name != self.survival.name:
            raise InputError(f"--start_from needs --model={self.survival.name}, not {name}.")
        for fold in self.survival.ensembles:
            expected = self.survival.swept_architectures.get(fold, self.survival.architecture)
            for key, value in architecture.items():
                if expected.get(key, value) != value:
                    raise InputError(
                        f"--start_from has {key}={expected[key]} in fold {fold}, and this study "
                        f"{key}={value}. Both need one architecture."
                    )

    def validate_feature_dim(self, feature_dim: int) -> None:
        if feature_dim != (expected := self.survival.feature_dim):
            raise InputError(f"--start_from takes {expected} features, not {feature_dim}.")

    def validate_encoder(self, fingerprint: str) -> None:
        """Rejects a frozen encoder before it is applied, if the source records another."""
        if set(self.survival.encoder_ids.values()) - {fingerprint}:
            raise InputError("--start_from was trained on another --tile_features. Pass that one.")

    def find_mismatched_slides(
        self, sets: Sequence[FeatureSet], runtime: RuntimeConfig
    ) -> dict[str, str]:
        """Applies the guards of `predict`. Another encoder's features raise an `InputError`."""
        try:
            return self.model.find_mismatched_slides(self.model.match_feature_sets(sets), runtime)
        except InputError as error:
            raise InputError(f"--start_from: the features do not fit it. {error}") from None

    def find_seen_slides(
        self, slides_by_patient: Mapping[str, Sequence[str]], content_keys: ContentKeys
    ) -> dict[str, str]:
        """Returns an exclusion reason for each slide of the source's training patients."""
        patients = self.model.study_patients
        is_training = patients.flag_training_patients(
            slides_by_patient, content_keys, self.are_new_patients
        )
        if not self.has_known_patients:
            logger.warning(
                "--start_from, or a model that it started from, has no %s. Such patients are "
                "recognized only by the content of their files, so check that none is in this "
                "study.",
                saved_model.PATIENTS_FILE,
            )
        seen_ids = is_training.index[is_training.fillna(False)]
        hint = (
            ""
            if self.are_new_patients
            else " For other people with the same ids, pass --new_patients."
        )
        if len(seen_ids) == len(is_training):
            raise InputError(
                f"The model of --start_from was trained on all {len(seen_ids)} patients, so none "
                f"can be held out.{hint}"
            )
        if len(seen_ids):
            logger.warning(
                "Excluding %d patients that --start_from was trained on (first: %s).%s",
                *(len(seen_ids), seen_ids[0], hint),
            )
        return {slide: _EXCLUSION_REASON for id_ in seen_ids for slide in slides_by_patient[id_]}
