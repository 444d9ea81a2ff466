"""`dcmil import_reference`: converts the authors' PyTorch checkpoints to a model directory."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from dcmil_jax import registry
from dcmil_jax.clinical.splits import Fold, parse_split_table
from dcmil_jax.commands.session import open_session, write_config
from dcmil_jax.commands.settings import Settings, define_command
from dcmil_jax.encoders.curriculum import create_encoder_state
from dcmil_jax.encoders.interface import EncoderState
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import saved_model
from dcmil_jax.pipeline.study_patients import StudyPatients
from dcmil_jax.pipeline.trained_model import TrainedEncoders, TrainedModel, TrainedSurvivalModel
from dcmil_jax.survival.ensemble import Ensemble
from dcmil_jax.survival.network_model import DCMILModel
from dcmil_jax.upstream_formats import torch_checkpoints
from dcmil_jax.upstream_formats.split_workbooks import read_any_splits
from dcmil_jax.upstream_formats.tile_directories import UPSTREAM_TILE_SPEC


@define_command
def import_reference(settings: Settings) -> Path:
    """Converts `encoder`, `survival` or both, and returns the model directory.

    That is `out`. With `splits`, it is `out/model`, and the patients' ids are beside it.
    """
    paths, splits_path = settings.paths, settings.split.splits
    if not (paths.encoder or paths.survival):
        raise InputError("`import_reference` needs --encoder, --survival or both.")
    directory = paths.out / "model" if splits_path else paths.out
    names = ("model", saved_model.PATIENTS_FILE) if splits_path else (saved_model.METADATA_FILE,)
    with open_session(settings, ("config.json", *names)):
        _validate_layout(paths.out, has_splits=bool(splits_path))
        encoder_paths, survival_paths = (
            torch_checkpoints.find_checkpoints(path, flag, bool(splits_path)) if path else {}
            for flag, path in (("encoder", paths.encoder), ("survival", paths.survival))
        )
        if encoder_paths and survival_paths and encoder_paths.keys() != survival_paths.keys():
            raise InputError(
                f"--encoder has the folds {list(encoder_paths)}, and --survival "
                f"{list(survival_paths)}. Give both checkpoints of each fold."
            )
        folds = _read_folds(splits_path, encoder_paths or survival_paths) if splits_path else []
        encoders = _import_encoders(encoder_paths) if encoder_paths else None
        model = TrainedModel(
            encoders=encoders,
            survival=_import_survival_model(survival_paths, encoders) if survival_paths else None,
            study_patients=StudyPatients(folds=folds),
        )
        checkpoint_name = saved_model.save_model(model, directory)
        if folds:
            saved_model.write_patient_ids(model.study_patients, checkpoint_name, paths.out)
        write_config(settings, is_public=not folds)
    return directory


def _validate_layout(directory: Path, has_splits: bool) -> None:
    """Raises an `InputError` if `directory` has a model where the other layout puts it."""
    other_path = directory / ("" if has_splits else "model") / saved_model.METADATA_FILE
    if other_path.exists():
        raise InputError(f"{other_path.parent} holds another model. Change --out.")


def _read_folds(path: Path, fold_indices: Collection[int]) -> list[Fold]:
    folds = parse_split_table(read_any_splits(path), f"--splits={path}")
    if missing_indices := sorted(set(fold_indices) - {fold.index for fold in folds}):
        raise InputError(
            f"--splits: {path} has the folds {[fold.index for fold in folds]}, and not the "
            f"checkpoints' fold {missing_indices[0]}."
        )
    return [fold for fold in folds if fold.index in fold_indices]


def _import_encoders(paths: Mapping[int, Path]) -> TrainedEncoders:
    states: dict[int | None, EncoderState] = {
        fold: create_encoder_state(
            torch_checkpoints.load_encoder_checkpoint(path),
            instance_size=torch_checkpoints.UPSTREAM_INSTANCE_SIZE,
            saliency_guidance=True,
            mask_pixels=True,
            grouping_seed=0,
        )
        for fold, path in paths.items()
    }
    return TrainedEncoders(
        name=registry.CURRICULUM_ENCODER, tile_spec=UPSTREAM_TILE_SPEC, states=states
    )


def _import_survival_model(
    paths: Mapping[int, Path], encoders: TrainedEncoders | None
) -> TrainedSurvivalModel:
    ensembles, shapes = {}, set()
    for fold, path in paths.items():
        variables = torch_checkpoints.load_survival_checkpoint(path)
        params = variables["params"]
        feature_dim = len(params["embed"]["kernel"])
        if encoders:
            encoder_dim = len(encoders.states[fold].arrays[-1]["params"]["classifier"]["kernel"])
            if encoder_dim != feature_dim:
                raise InputError(
                    f"--survival: {path} takes {feature_dim} features, and --encoder gives "
                    f"{encoder_dim}."
                )
        value_dim = params["attention"]["value"]["kernel"].shape[1]
        shapes.add((feature_dim, len(params["bag"]["kernel"]) // value_dim))
        if len(shapes) > 1:
            raise InputError(
                f"--survival: {path} has another feature count or soft-bag size than the folds "
                "before it. Import the checkpoints of one study."
            )
        state = {
            "variables": variables,
            "mean": np.zeros(feature_dim, np.float32),
            "std": np.ones(feature_dim, np.float32),
        }
        ensembles[fold] = Ensemble([state], np.ones(1))
    feature_dim, soft_bag_size = shapes.pop()
    model = DCMILModel(soft_bag_size=soft_bag_size, mean_path=False, double_softmax=True)
    return TrainedSurvivalModel(
        name="dcmil",
        architecture=dict(model.architecture),
        feature_dim=feature_dim,
        ensembles=ensembles,
        calibrators={},
        encoder_ids={fold: encoders.states[fold].fingerprint for fold in paths} if encoders else {},
    )
