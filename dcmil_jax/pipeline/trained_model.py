"""A trained model in memory: each fold's encoder and survival ensemble."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dcmil_jax import registry
from dcmil_jax.bags.dataset import BagDataset, create_fold_bags
from dcmil_jax.bags.feature_files import Provenance
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.interface import Encoder, EncoderState, StatefulEncoder
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline import components
from dcmil_jax.pipeline.feature_extraction import FoldEncoder
from dcmil_jax.pipeline.feature_sets import FeaturesByFold, FeatureSet
from dcmil_jax.pipeline.input_guards import InputGuards, count_tiles
from dcmil_jax.pipeline.study_patients import StudyPatients
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.runtime.threads import get_thread_count
from dcmil_jax.survival.ensemble import Ensemble, predict_run_risks
from dcmil_jax.survival.interface import SurvivalModel
from dcmil_jax.tiles.spec import TileSpec

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedEncoders:
    name: str
    """A key of `registry.ENCODERS`, or an import string."""
    tile_spec: TileSpec
    states: dict[int | None, EncoderState]
    """By fold. A frozen encoder is shared by all folds, under the key None."""
    description: str | None = None
    """The encoder's sentence for reports. If None, the registered class provides it."""

    @classmethod
    def from_encoders(cls, encoders: Mapping[int | None, Encoder], tile_spec: TileSpec) -> Self:
        """`tile_spec` describes the tiles that the study encoded."""
        first_encoder = next(iter(encoders.values()))
        name = registry.get_component_name(first_encoder, registry.ENCODERS)
        return cls(
            name=name,
            tile_spec=tile_spec,
            states={
                fold: encoder.export_state()
                if isinstance(encoder, StatefulEncoder)
                else EncoderState(fingerprint=encoder.fingerprint)
                for fold, encoder in encoders.items()
            },
            description=first_encoder.get_description(),
        )

    @property
    def is_frozen(self) -> bool:
        return None in self.states

    def get_description(self) -> str:
        state = next(iter(self.states.values()))
        return (
            self.description
            or components.create_encoder(
                _select_component(self.name, None, registry.ENCODERS, "tile_features"),
                self.tile_spec,
                "float32",
                state,
            ).get_description()
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedSurvivalModel:
    name: str
    """A key of `registry.SURVIVAL_MODELS`, or an import string."""
    architecture: dict[str, Any]
    feature_dim: int
    ensembles: dict[int, Ensemble]
    calibrators: dict[int, RiskCalibrator]
    """Empty for an imported checkpoint."""
    encoder_ids: dict[int, str]
    """The `FeatureSet.encoder_id` that each fold takes. Empty if the features had none."""
    swept_architectures: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """By fold: the architecture that `--sweep` chose, where it is not `architecture`."""
    covariate_models: CovariateModels | None = None
    """The clinical and combined models of a study with `--covariates` and validation patients."""

    @property
    def is_imported(self) -> bool:
        return not self.calibrators

    @property
    def stratum_names(self) -> set[str]:
        """Empty unless the study had `--strata`."""
        return {name for calibrator in self.calibrators.values() for name in calibrator.strata}

    def standardize_risks(self, fold: int, risks: np.ndarray) -> np.ndarray:
        return self.calibrators[fold].standardize_risks(risks) if self.calibrators else risks


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TrainedModel:
    """What `dcmil_jax.load_model` returns."""

    encoders: TrainedEncoders | None
    survival: TrainedSurvivalModel | None
    study_patients: StudyPatients = dataclasses.field(default_factory=StudyPatients)
    guards: InputGuards = dataclasses.field(default_factory=InputGuards)
    training_flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The flags of the study, for reports. They do not affect predictions."""
    checkpoint_name: str = ""
    """Identifies the weights of a loaded model."""
    requested_model: Any = None
    """The user's `--model`. A class outside the registry is loaded only through this."""
    requested_encoder: Any = None
    """Likewise, the user's `--tile_features`. For a ViT, the location of its weights."""

    def predict_risks(
        self, bags: Sequence[ArrayLike] | Mapping[int, Sequence[ArrayLike]]
    ) -> np.ndarray:
        """Returns the risk of each bag, as `dcmil predict` does. Higher means an earlier event.

        A bag is one patient's features, of shape (instance, feature). If each fold has its own
        encoder, pass a mapping from the fold's index to the bags under that encoder.
        """
        survival = self.get_trained_survival_model()
        if not isinstance(bags, Mapping):
            if len(set(survival.encoder_ids.values())) > 1:
                raise InputError(
                    "Each fold of this model takes the features of its own encoder. Pass "
                    f"{{fold: bags}}, for some of the folds {list(survival.ensembles)}."
                )
            datasets = dict.fromkeys(
                survival.ensembles, self._create_dataset(bags, self._get_profiled_fold())
            )
        elif bags and bags.keys() <= survival.ensembles.keys():
            datasets = {
                fold: self._create_dataset(fold_bags, fold) for fold, fold_bags in bags.items()
            }
        else:
            raise InputError(f"`bags` has the folds {list(bags)}, not {list(survival.ensembles)}.")
        return np.mean([self.predict_fold_risks(*item) for item in datasets.items()], axis=0)

    def _create_dataset(self, bags: Sequence[ArrayLike], fold: int) -> BagDataset:
        profile = self.guards.profile if fold == self._get_profiled_fold() else None
        arrays = [np.asarray(bag, np.float32) for bag in bags]
        feature_dim = self.get_trained_survival_model().feature_dim
        if not arrays:
            raise InputError("`bags` is empty. Pass one array for each patient.")
        for index, bag in enumerate(arrays):
            if bag.shape[1:] != (feature_dim,) or not len(bag) or not np.isfinite(bag).all():
                raise InputError(
                    f"Bag {index} has shape {bag.shape}. Expected finite values of shape "
                    f"(instance, {feature_dim}), with at least one instance."
                )
            if profile and (reason := profile.diagnose_features(bag)):
                raise InputError(f"Bag {index} does not match the model: it has {reason}.")
        return BagDataset.from_arrays(arrays)

    def get_trained_survival_model(self) -> TrainedSurvivalModel:
        if self.survival is None:
            raise InputError(
                "The model in --model_dir has only an encoder. Use it with `dcmil encode`, or "
                "import it again together with --survival."
            )
        return self.survival

    @functools.cached_property
    def survival_models(self) -> dict[int, SurvivalModel]:
        """By fold."""
        survival, known_models = self.get_trained_survival_model(), registry.SURVIVAL_MODELS
        name = survival.name
        component = _select_component(name, self.requested_model, known_models, "model")
        model = components.create_survival_model(component, survival.architecture)
        if name not in known_models and type(model).__name__ != name.partition(":")[2]:
            raise InputError(f"--model is a {type(model).__name__}, and the model needs {name}.")
        return dict.fromkeys(survival.ensembles, model) | {
            fold: components.create_survival_model(type(model), architecture)
            for fold, architecture in survival.swept_architectures.items()
        }

    def restore_encoders(self, precision: str) -> dict[int | None, FoldEncoder]:
        """Returns the encoders under the keys of `TrainedEncoders.states`."""
        if (trained_encoders := self.encoders) is None:
            raise InputError(
                "The model in --model_dir has no encoder: it takes --features, not slides or tiles."
            )
        name, request, location = trained_encoders.name, self.requested_encoder, None
        if name == registry.VIT_ENCODER and isinstance(request, str | os.PathLike):
            location, request = os.fspath(request), None  # It locates the recorded weights.
        component = _select_component(name, request, registry.ENCODERS, "tile_features")
        folds, fold_encoders = {fold.index: fold for fold in self.study_patients.folds}, {}
        for index, state in trained_encoders.states.items():
            encoder = components.create_encoder(
                component, trained_encoders.tile_spec, precision, state, location
            )
            if (
                encoder.fingerprint != state.fingerprint
                or encoder.tile_spec.sizes_px != trained_encoders.tile_spec.sizes_px
            ):
                raise InputError(
                    f"--tile_features has the fingerprint {encoder.fingerprint!r}, and the model "
                    f"needs {state.fingerprint!r} with {trained_encoders.tile_spec}."
                )
            provenance = Provenance(state.fingerprint)
            if index is not None:
                fold = folds.get(index)
                provenance = Provenance(state.fingerprint, "known" if fold else "unknown", fold)
            fold_encoders[index] = FoldEncoder(encoder, provenance)
        return fold_encoders

    def match_feature_sets(self, feature_sets: Sequence[FeatureSet]) -> FeaturesByFold:
        """Returns the files that each fold takes. Another encoder's raise an `InputError`."""
        survival = self.get_trained_survival_model()
        first_file = next(iter(feature_sets[0].files.values()))
        if first_file.feature_dim != survival.feature_dim:
            raise InputError(
                f"--features: the files have {first_file.feature_dim} columns, and the model takes "
                f"{survival.feature_dim} (first: {first_file.path}). Pass features from the "
                "encoder that the model was trained with."
            )
        # An imported checkpoint also takes the authors' files, which record no encoder.
        is_unverifiable = survival.is_imported and not (
            survival.encoder_ids and feature_sets[0].provenance.encoder_fingerprint
        )
        features: FeaturesByFold
        is_fold_specific = feature_sets[0].provenance.outcome_exposure != "none"
        if is_unverifiable and is_fold_specific and len(survival.ensembles) > 1:
            files_by_fold = {item.fold_index: item.files for item in feature_sets}
            features = {k: files_by_fold[k] for k in survival.ensembles if k in files_by_fold}
        elif is_unverifiable or not survival.encoder_ids:
            if len(feature_sets) > 1:
                raise InputError(
                    "--features holds several folds' features. Pass one fold's directory."
                )
            return dict.fromkeys(survival.ensembles, feature_sets[0].files)
        else:
            files_by_encoder = {item.encoder_id: item.files for item in feature_sets}
            features = {
                fold: files_by_encoder[encoder_id]
                for fold, encoder_id in survival.encoder_ids.items()
                if encoder_id in files_by_encoder
            }
        if not features:
            raise InputError(
                f"--features: {first_file.path.parent} was not written by the encoders that this "
                "model was trained with. Pass the directory that `dcmil encode` writes with them"
                + (", or the one with the authors' inst_fold_K." if survival.is_imported else ".")
            )
        if len(features) < (fold_count := len(survival.ensembles)):
            logger.warning(
                "Only %d of the model's %d folds have features.", len(features), fold_count
            )
        return features

    def find_mismatched_slides(
        self, features: FeaturesByFold, runtime: RuntimeConfig
    ) -> dict[str, str]:
        """Applies `InputGuards.find_mismatched_slides` to the result of `match_feature_sets`."""
        files = features.get(self._get_profiled_fold(), {})
        return self.guards.find_mismatched_slides(files, get_thread_count(runtime.threads))

    def _get_profiled_fold(self) -> int:
        """Returns the fold whose features `guards` describes, if the folds' features differ."""
        return next(iter(self.get_trained_survival_model().ensembles))

    def apply_size_guard(
        self,
        predictions: pd.DataFrame,
        features: FeaturesByFold,
        slides_by_patient: Mapping[str, Sequence[str]],
    ) -> tuple[pd.DataFrame, list[str]]:
        """Adds `tiles`, and clears the risk group and the survival probability of the patients
        with too few. Also returns those patients.
        """
        files = {id_: file for fold_files in features.values() for id_, file in fold_files.items()}
        tile_counts = {
            patient_id: count_tiles(files[slide_id] for slide_id in slide_ids)
            for patient_id, slide_ids in slides_by_patient.items()
        }
        undersized_ids = self.guards.find_undersized_patients(tile_counts)
        table = predictions.assign(tiles=predictions["patient_id"].map(tile_counts))
        is_undersized = table["patient_id"].isin(undersized_ids)
        table.loc[is_undersized, "risk_group"] = ""
        table.loc[is_undersized, "survival_probability"] = np.nan
        return table, undersized_ids

    @translate_oom_error("--cache_gb")
    def predict_fold_risks(self, fold: int, bags: BagDataset) -> np.ndarray:
        """Returns one fold's risks, standardized if the fold has a calibrator."""
        survival = self.get_trained_survival_model()
        risks = survival.ensembles[fold].predict_risks(self.survival_models[fold], bags)
        return survival.standardize_risks(fold, risks)

    @translate_oom_error("--cache_gb")
    def predict_patients(
        self,
        features: FeaturesByFold,
        slides_by_patient: Mapping[str, Sequence[str]],
        runtime: RuntimeConfig,
    ) -> pd.DataFrame:
        """Returns patient_id,fold,role,risk for each patient under each fold of `features`."""
        bags, bag_indices = create_fold_bags(features, slides_by_patient, runtime)
        survival, tables = self.get_trained_survival_model(), []
        run_risks = predict_run_risks(self.survival_models, survival.ensembles, bags, bag_indices)
        for fold in features:
            risks = survival.ensembles[fold].weights @ run_risks[fold]
            risks = survival.standardize_risks(fold, risks)
            columns = {"patient_id": list(slides_by_patient), "fold": fold, "role": "test"}
            tables.append(pd.DataFrame(columns | {"risk": risks}))
        return pd.concat(tables, ignore_index=True)


def _select_component(
    saved_name: str, requested_component: Any, registered_components: Mapping[str, str], flag: str
) -> Any:
    """Returns `saved_name` if it is registered, else the user's component. It imports nothing."""
    if saved_name in registered_components:
        if (
            isinstance(requested_component, str)
            and registered_components.get(requested_component) != registered_components[saved_name]
        ):
            logger.warning("No effect, because the model sets it: --%s.", flag)
        return saved_name
    if requested_component is None or (
        isinstance(requested_component, str) and requested_component in registered_components
    ):
        raise InputError(
            f"The model uses {saved_name!r}, which is not part of dcmil-jax. If you trust that "
            f"code, name it with --{flag}, or pass the object as `{flag}`."
        )
    return requested_component
