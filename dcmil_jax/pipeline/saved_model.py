"""The model directory: `model.json` and one Orbax checkpoint, all that prediction needs."""

import json
import os
from pathlib import Path
from typing import Any

from dcmil_jax import registry
from dcmil_jax.bags.feature_profile import FeatureProfile
from dcmil_jax.clinical.barcodes import parse_site
from dcmil_jax.clinical.filters import parse_clause
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.config import CohortConfig
from dcmil_jax.encoders.interface import Encoder, EncoderState
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.evaluation.covariate_models import CovariateModels
from dcmil_jax.pipeline.input_guards import InputGuards
from dcmil_jax.pipeline.redaction import redact_flags
from dcmil_jax.pipeline.study_patients import StudyPatients, StudyRole
from dcmil_jax.pipeline.trained_model import TrainedEncoders, TrainedModel, TrainedSurvivalModel
from dcmil_jax.runtime import checkpoints, distributed, files
from dcmil_jax.survival.ensemble import Ensemble
from dcmil_jax.survival.interface import SurvivalModel
from dcmil_jax.survival.migration import convert_format1_weights
from dcmil_jax.tiles.spec import TileSpec

FORMAT_VERSION = 2
METADATA_FILE = "model.json"
PATIENTS_FILE = "model_patients.json"
CHECKPOINT_PATTERN = "weights-" + "[0-9a-f]" * 16
_ALL_FOLDS = "all"
"""The key of a frozen encoder, where other encoders have their fold's index."""


def save_model(model: TrainedModel, directory: str | os.PathLike[str]) -> str:
    """Writes a model directory that can be published, and returns the name of its checkpoint.

    It holds no id, input path, day of an event or patient's covariate. `model.json` names its
    checkpoint and is replaced last, so that `directory` is always one model.
    """
    directory = Path(directory).expanduser()
    metadata: dict[str, Any] = {"encoder": None, "survival": None}
    arrays: dict[str, Any] = {}
    if encoders := model.encoders:
        states = {_format_key(fold): state for fold, state in encoders.states.items()}
        arrays["encoder"] = {key: state.arrays for key, state in states.items()}
        metadata["encoder"] = {
            "name": encoders.name,
            "description": encoders.description,
            "tile_spec": encoders.tile_spec,
            "states": {
                key: {"fingerprint": state.fingerprint, "architecture": dict(state.architecture)}
                for key, state in states.items()
            },
        }
    if survival := model.survival:
        arrays["survival"] = {
            str(fold): {"states": list(ensemble.states), "weights": ensemble.weights}
            for fold, ensemble in survival.ensembles.items()
        }
        keys = ("name", "architecture", "swept_architectures", "feature_dim", "encoder_ids")
        metadata["survival"] = {key: getattr(survival, key) for key in keys}
        horizon_years = model.training_flags.get("horizon_years", CohortConfig.horizon_years)
        horizon_days = CohortConfig(horizon_years=horizon_years).horizon_days
        metadata["survival"]["calibrators"] = _resample_calibrators(
            survival.calibrators, horizon_days
        )
        if covariate_models := survival.covariate_models:
            calibrators = {
                name: _resample_calibrators(items, horizon_days)
                for name, items in covariate_models.calibrators.items()
            }
            metadata["survival"]["covariate_models"] = CovariateModels(
                covariate_models.models, calibrators
            )
    if model.guards.profile:
        arrays["feature_profile"] = model.guards.profile.to_arrays()
    name = distributed.all_gather_json(f"weights-{checkpoints.hash_pytree(arrays)}")[0]
    if not distributed.all_gather_json((directory / name).exists())[0]:
        checkpoints.save_pytree(directory / name, arrays)
    if distributed.is_primary_process():
        header = {"format_version": FORMAT_VERSION, "weights": name}
        study_patients, guards = model.study_patients, model.guards
        flags = redact_flags(model.training_flags)
        for flag in flags.keys() & {"where", "merge_levels"}:  # Their values may be patient ids.
            flags[flag] = [parse_clause(text).redact_operands("(withheld)") for text in flags[flag]]
        study = {
            "settings": flags,
            "feature_origin": dict(guards.origin),
            "min_tile_count": guards.min_tile_count,
            "may_include_tcga": study_patients.may_include_tcga,
            "roles_by_content": dict(study_patients.roles_by_content),
        }
        files.write_json(directory / METADATA_FILE, header | metadata | study)
        for stale_path in set(directory.glob(CHECKPOINT_PATTERN)) - {directory / name}:
            checkpoints.remove_checkpoint(stale_path)
    return name


def write_patient_ids(
    study_patients: StudyPatients, checkpoint_name: str, study_directory: Path
) -> None:
    """Writes the private file that `load_model` reads if it is beside the model directory."""
    record = {
        "weights": checkpoint_name,
        "folds": list(study_patients.folds),
        "slides_by_patient": dict(study_patients.slides_by_patient),
        "inherited_ids": study_patients.inherited_ids,
        "lacks_inherited_ids": study_patients.lacks_inherited_ids,
    }
    files.write_json(study_directory / PATIENTS_FILE, record)


def get_encoder_name(directory: Path) -> str | None:
    """Returns the name of the encoder of the model in `directory`, or None if there is none."""
    path = directory / METADATA_FILE
    if not (encoder := path.exists() and json.loads(path.read_bytes())["encoder"]):
        return None
    return encoder.get("name") or encoder.get("network") or registry.CURRICULUM_ENCODER


def _find_model_directory(path: Path) -> Path:
    """`path` is a model directory, or the output directory that holds one."""
    return path / "model" if (path / "model" / METADATA_FILE).exists() else path


def validate_separate_output(model_path: Path, output_directory: Path, flag: str) -> None:
    """Raises an `InputError` if a model in `output_directory` would replace its own input."""
    directory = _find_model_directory(model_path)
    if directory.resolve() == (output_directory / "model").resolve():
        raise InputError(f"{flag} would replace {directory}. Change --out.")


def load_model(
    model_dir: str | os.PathLike[str],
    *,
    model: str | SurvivalModel | None = None,
    tile_features: str | Encoder | None = None,
) -> TrainedModel:
    """Loads a model directory, or the output directory that holds one.

    A model that was trained with a survival model or an encoder from outside dcmil-jax needs it
    again as `model` or `tile_features`: loading imports no module that a file names. For a ViT,
    `tile_features` is the directory of its weights, unless they come from the Hugging Face hub.
    """
    path = Path(model_dir).expanduser()
    directory = _find_model_directory(path)
    if not (directory / METADATA_FILE).is_file():
        raise InputError(
            f"--model_dir: {path} has no {METADATA_FILE}. Name the model/ directory of a finished "
            "`dcmil run`, or the output of `dcmil import_reference`."
        )
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        if (version := metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{directory} has model format {version}, and this dcmil-jax reads up to "
                f"{FORMAT_VERSION}. Upgrade dcmil-jax."
            )
        arrays = checkpoints.load_pytree(directory / metadata["weights"])
        if version == 1:
            metadata, arrays = _migrate_format1(metadata, arrays)
        encoder, survival = metadata["encoder"], metadata["survival"]
        profile = arrays.get("feature_profile")
        return TrainedModel(
            encoders=_parse_encoders(encoder, arrays["encoder"]) if encoder else None,
            survival=_parse_survival(survival, arrays["survival"]) if survival else None,
            study_patients=_parse_study_patients(metadata, directory),
            guards=InputGuards(
                origin=metadata["feature_origin"],
                profile=FeatureProfile.from_arrays(profile) if profile else None,
                min_tile_count=metadata["min_tile_count"],
            ),
            training_flags=metadata["settings"],
            checkpoint_name=metadata["weights"],
            requested_model=model,
            requested_encoder=tile_features,
        )
    except (KeyError, TypeError, ValueError, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"--model_dir: {directory} is damaged or incomplete ({cause}). Copy all its files."
        ) from error


def _resample_calibrators(
    calibrators: dict[int, RiskCalibrator], horizon_days: float
) -> dict[int, RiskCalibrator]:
    return {fold: item.resample_to_grid(horizon_days) for fold, item in calibrators.items()}


def _format_key(fold: int | None) -> str:
    return _ALL_FOLDS if fold is None else str(fold)


def _parse_fold_keys(values: dict[str, Any]) -> dict[Any, Any]:
    if _ALL_FOLDS in values:
        return {None: values[_ALL_FOLDS]}
    return {int(key): values[key] for key in sorted(values, key=int)}


def _parse_study_patients(metadata: dict[str, Any], directory: Path) -> StudyPatients:
    """Takes the ids from format 1's metadata, or from this model's `PATIENTS_FILE`."""
    ids, path = metadata, directory.resolve().with_name(PATIENTS_FILE)
    if (
        path.is_file()
        and (record := json.loads(path.read_bytes()))["weights"] == metadata["weights"]
    ):
        ids = record
    return StudyPatients(
        folds=list(map(Fold.from_json, ids.get("folds", ()))),
        slides_by_patient=ids.get("slides_by_patient", {}),
        inherited_ids=ids.get("inherited_ids", ()),
        lacks_inherited_ids=ids.get("lacks_inherited_ids", False),
        roles_by_content={k: StudyRole(*role) for k, role in metadata["roles_by_content"].items()},
        may_include_tcga=metadata["may_include_tcga"],
    )


def _parse_encoders(metadata: dict[str, Any], arrays: dict[str, Any]) -> TrainedEncoders:
    states = {
        key: EncoderState(**state, arrays=arrays[key]) for key, state in metadata["states"].items()
    }
    return TrainedEncoders(
        name=metadata["name"],
        tile_spec=TileSpec.from_json(metadata["tile_spec"]),
        states=_parse_fold_keys(states),
        description=metadata["description"],
    )


def _parse_survival(metadata: dict[str, Any], arrays: dict[str, Any]) -> TrainedSurvivalModel:
    calibrators = {k: RiskCalibrator.from_json(v) for k, v in metadata["calibrators"].items()}
    covariate_models = metadata.get("covariate_models")
    return TrainedSurvivalModel(
        name=metadata["name"],
        architecture=metadata["architecture"],
        feature_dim=metadata["feature_dim"],
        ensembles=_parse_fold_keys({key: Ensemble(**fields) for key, fields in arrays.items()}),
        calibrators=_parse_fold_keys(calibrators),
        encoder_ids=_parse_fold_keys(metadata["encoder_ids"]),
        swept_architectures=_parse_fold_keys(metadata.get("swept_architectures", {})),
        covariate_models=CovariateModels.from_json(covariate_models) if covariate_models else None,
    )


def _migrate_format1(metadata: dict[str, Any], arrays: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the metadata and the arrays of format 1 in the structure of format 2."""
    slides_by_patient, flags, arrays = metadata["slides_of"], metadata["settings"], dict(arrays)
    metadata = metadata | {
        "slides_by_patient": slides_by_patient,
        "roles_by_content": {},
        "may_include_tcga": not slides_by_patient or any(map(parse_site, slides_by_patient)),
        "feature_origin": {},
        "min_tile_count": 0,
    }
    if flags.get("endpoint") == "OS" and (flags["time_column"] or flags["event_column"]):
        metadata["settings"] = flags | {"endpoint": None}  # OS was the default, whatever they held.
    if encoder := metadata["encoder"]:
        if network := encoder.get("network"):
            is_registered = flags.get("tile_features") == network
            name = (
                network if is_registered or network == "pixels" else registry.WEIGHTS_FILE_ENCODER
            )
            architecture, fingerprints = {"network": network}, {_ALL_FOLDS: encoder["id"]}
            arrays["encoder"] = {_ALL_FOLDS: arrays["extractor"]}
        else:
            name, fingerprints = registry.CURRICULUM_ENCODER, encoder["ids"]
            keys = ("width", "instance_size", "saliency_guidance")
            architecture = {key: encoder["config"][key] for key in keys}
            architecture["grouping_seed"] = encoder["seed"]
        metadata["encoder"] = {
            "name": name,
            "description": None,
            "tile_spec": encoder["spec"] | {"uses_regions": True if flags.get("regions") else None},
            "states": {
                key: {"fingerprint": fingerprint, "architecture": architecture}
                for key, fingerprint in fingerprints.items()
            },
        }
    if survival := metadata["survival"]:
        architecture = dict(survival["config"])
        name = architecture.pop("model")
        # Only imported checkpoints have no calibrator, and only they use the double softmax.
        architecture["double_softmax"] = not survival["scales"]
        metadata["survival"] = {
            "name": name,
            "architecture": architecture if name == "dcmil" else {},
            "feature_dim": survival["feature_width"],
            "calibrators": survival["scales"],
            "encoder_ids": survival["feature_ids"],
        }
        arrays["survival"] = {
            key: vars(convert_format1_weights(name, weights))
            for key, weights in arrays["survival"].items()
        }
    return metadata, arrays
