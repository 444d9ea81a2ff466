"""Creates the encoder and the survival model that a name, a class or an object stands for."""

import inspect
from collections.abc import Mapping
from typing import Any

from dcmil_jax import registry
from dcmil_jax.encoders.interface import Encoder, EncoderOptions, EncoderProfile, EncoderState
from dcmil_jax.errors import InputError
from dcmil_jax.survival.interface import SurvivalModel
from dcmil_jax.tiles.spec import TileSpec

_ENCODER_MEMBERS = ("tile_spec", "fingerprint", "encode_batch", "get_description")
_SURVIVAL_MODEL_MEMBERS = ("default_hyperparameters", "fit_runs", "predict_risks")


def create_encoder(
    component: Any,
    tile_spec: TileSpec,
    precision: str,
    state: EncoderState | None = None,
    name: str | None = None,
) -> Encoder:
    """Calls the class that `component` names with `EncoderOptions`. An object is returned as is.

    `name` replaces `component` as `EncoderOptions.name`.
    """
    name = name or (component if isinstance(component, str) else "")
    component = _import_encoder(component)
    if _is_factory(component):
        options = EncoderOptions(name=name, tile_spec=tile_spec, precision=precision, state=state)
        component = component(options)
    return _validate_members(component, _ENCODER_MEMBERS, "tile_features")


def get_encoder_profile(component: Any) -> EncoderProfile | None:
    """Returns None unless `component` names a class that provides a profile."""
    if not isinstance(component, str):
        return None
    get_profile = getattr(_import_encoder(component), "get_profile", None)
    return get_profile(component) if get_profile else None


def _import_encoder(component: Any) -> Any:
    if not isinstance(component, str):
        return component
    key = registry.get_encoder_key(component)
    return registry.import_component(key, registry.ENCODERS, "tile_features")


def create_survival_model(component: Any, architecture: Mapping[str, Any]) -> SurvivalModel:
    """Calls the class that `component` names with those values of `architecture` that its
    signature accepts. An object is returned as is.
    """
    if isinstance(component, str):
        component = registry.import_component(component, registry.SURVIVAL_MODELS, "model")
    if _is_factory(component):
        parameters = inspect.signature(component).parameters
        component = component(**{k: v for k, v in architecture.items() if k in parameters})
    return _validate_members(component, _SURVIVAL_MODEL_MEMBERS, "model")


def get_architecture(model: SurvivalModel) -> dict[str, Any]:
    return dict(getattr(model, "architecture", {}))


def _is_factory(component: Any) -> bool:
    return inspect.isclass(component) or inspect.isfunction(component)


def _validate_members(component: Any, member_names: tuple[str, ...], flag: str) -> Any:
    if missing_names := [name for name in member_names if not hasattr(component, name)]:
        raise InputError(
            f"--{flag}: {type(component).__name__} lacks {', '.join(missing_names)}. "
            "docs/extending.md describes the interface."
        )
    return component
