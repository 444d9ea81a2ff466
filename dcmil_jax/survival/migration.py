"""Converts the survival weights of model format 1 (release 0.1.0)."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dcmil_jax.survival.ensemble import Ensemble
from dcmil_jax.survival.interface import ModelState

_AUXILIARY_COLUMN_COUNTS = {"patchgcn": 8, "deepattnmisl": 1, "deepgraphsurv": 1}
"""Format 1 appended auxiliary inputs to the features, so `mean` and `std` have extra entries."""
_WSISA_KERNEL_SIZES = (7, 5, 3)


def convert_format1_weights(model_name: str, weights: Mapping[str, Any]) -> Ensemble:
    """Returns the ensemble that gives the same risks as one fold's format 1 `weights`."""
    if model_name == "ridge":
        return Ensemble([dict(weights)], np.ones(1))
    feature_dim = len(weights["mean"]) - _AUXILIARY_COLUMN_COUNTS.get(model_name, 0)
    shared_state: dict[str, Any] = {name: weights[name][:feature_dim] for name in ("mean", "std")}
    if model_name == "wsisa":
        networks = weights["front"]["networks"]
        shared_state["preprocessor"] = {
            "cluster_map": weights["front"]["nearest"],
            "networks": {index: _convert_tile_network(networks[index]) for index in networks},
        }
    elif "front" in weights:
        shared_state["preprocessor"] = weights["front"]
    states = [
        {"variables": _get_variables(weights, ensemble_index), **shared_state}
        for ensemble_index in range(len(weights["share"]))
    ]
    return Ensemble(states, np.asarray(weights["share"], float))


def _get_variables(weights: Mapping[str, Any], ensemble_index: int) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf[ensemble_index]), weights["variables"])


def _convert_tile_network(weights: Mapping[str, Any]) -> ModelState:
    """Converts a WSISA tile network, whose convolutions were dense layers on flattened windows."""
    params = _get_variables(weights, 0)["params"]
    if "Dense_4" in params:
        convolutions = {
            f"Conv_{index}": {
                "kernel": params[f"Dense_{index}"]["kernel"].reshape(size, size, -1, 32),
                "bias": params[f"Dense_{index}"]["bias"],
            }
            for index, size in enumerate(_WSISA_KERNEL_SIZES)
        }
        params = convolutions | {"Dense_0": params["Dense_3"], "Dense_1": params["Dense_4"]}
    return {"variables": {"params": params}, "mean": weights["mean"], "std": weights["std"]}
