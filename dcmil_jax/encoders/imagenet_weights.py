"""Loads a ResNet's weights from the Hugging Face hub or from a file."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from dcmil_jax.errors import InputError
from dcmil_jax.models.resnet import BLOCK_COUNTS, ResNet
from dcmil_jax.models.torch_conversion import convert_resnet_state
from dcmil_jax.runtime import hub
from dcmil_jax.runtime.files import hash_file
from dcmil_jax.runtime.torch_files import load_torch_file

logger = logging.getLogger(__name__)


class HubFile(NamedTuple):
    revision: str
    """A commit of the variant's repository."""
    sha256: str


HUB_FILES = {
    "resnet18": HubFile(
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet34": HubFile(
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    "resnet50": HubFile(
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}
_HUB_FILE_NAME = "model.safetensors"
_COMMON_TENSOR_NAME = "layer1.0.conv1.weight"
"""Every variant has this tensor. The text before it is the prefix of the network's tensors."""
_BACKBONE_TENSOR_NAME = re.compile(r"(conv1|bn1|layer\d)\..*(?<!num_batches_tracked)")


def load_resnet_weights(source: str) -> tuple[str, dict[str, Any]]:
    """Returns the variant and the variables. `source` is a key of `BLOCK_COUNTS` or a file path."""
    try:
        path = _fetch_weights(source) if source in BLOCK_COUNTS else Path(source).expanduser()
        return _load_weights_file(path)
    except InputError as error:
        raise InputError(f"--tile_features: {error}") from error


def get_hub_repository(variant: str) -> str:
    return f"timm/{variant}.a1_in1k"


def _fetch_weights(variant: str) -> Path:
    """Returns the verified file in the hub's local cache. Uses the network only if it has none."""
    repository, (revision, expected_hash) = get_hub_repository(variant), HUB_FILES[variant]
    path = hub.find_cached_file(repository, _HUB_FILE_NAME, revision) or _download_weights(variant)
    if hash_file(path) == expected_hash:
        return path
    logger.warning("%s is damaged: its SHA-256 is not %s.", path, expected_hash)
    path = _download_weights(variant, force_download=True)
    if (actual_hash := hash_file(path)) != expected_hash:
        raise _create_download_error(variant, f"SHA-256 is {actual_hash}, not {expected_hash}")
    return path


def _download_weights(variant: str, force_download: bool = False) -> Path:
    repository, revision = get_hub_repository(variant), HUB_FILES[variant].revision
    logger.info("Downloading %s from the Hugging Face hub.", repository)
    try:
        return hub.download_file(repository, _HUB_FILE_NAME, revision, force_download)
    except hub.DownloadError as error:
        raise _create_download_error(variant, str(error)) from error


def _create_download_error(variant: str, cause: str) -> InputError:
    return InputError(
        f"the weights of {variant} could not be downloaded ({cause}). Download "
        f"https://huggingface.co/{get_hub_repository(variant)}/resolve/"
        f"{HUB_FILES[variant].revision}/{_HUB_FILE_NAME} on another machine, and pass its path."
    )


def _load_weights_file(path: Path) -> tuple[str, dict[str, Any]]:
    if not path.is_file():
        raise InputError(
            f"there is no file {path}. Pass a weights file, a ViT's directory or OWNER/NAME, or "
            f"one of {', '.join(BLOCK_COUNTS)}."
        )
    state_dict = _select_backbone_tensors(_flatten_tensors(_read_checkpoint(path)), path)
    variant = _detect_variant(state_dict)
    network = ResNet(variant)
    shape_error = _create_mismatch_error(path, f"its tensors have other shapes than {variant}'s")
    try:
        variables = convert_resnet_state(state_dict, network)
    except KeyError as error:
        raise _create_mismatch_error(path, f"it lacks {error.args[0]}") from None
    except ValueError:
        raise shape_error from None
    if (extra_count := len(state_dict) - len(jax.tree.leaves(variables))) > 0:
        raise _create_mismatch_error(path, f"it has {extra_count} more tensors than {variant}")
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    expected_variables = jax.eval_shape(network.init, jax.random.key(0), pixels)
    if jax.tree.map(np.shape, expected_variables) != jax.tree.map(np.shape, variables):
        raise shape_error
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables)):
        raise InputError(f"{path} has NaN or infinite weights. Pass another file.")
    return variant, variables


def _read_checkpoint(path: Path) -> Any:
    if path.suffix.lower() != ".safetensors":
        return load_torch_file(path)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} cannot be read ({error}). Download or copy it again.") from None


def _flatten_tensors(checkpoint: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns the arrays of nested mappings by dotted name. Other values are ignored."""
    if not isinstance(checkpoint, Mapping):
        return {prefix.removesuffix("."): checkpoint} if isinstance(checkpoint, np.ndarray) else {}
    tensors: dict[str, np.ndarray] = {}
    for key, value in checkpoint.items():
        tensors |= _flatten_tensors(value, f"{prefix}{key}.")
    return tensors


def _select_backbone_tensors(tensors: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Drops the classifier, and removes a prefix such as `state_dict.module.` from the names."""
    prefixes = [
        name.removesuffix(_COMMON_TENSOR_NAME)
        for name in tensors
        if name.endswith(_COMMON_TENSOR_NAME)
    ]
    if not prefixes:
        raise _create_mismatch_error(path, f"it lacks {_COMMON_TENSOR_NAME}")
    if len(prefixes) > 1:
        raise InputError(
            f"{path} holds {len(prefixes)} networks ({', '.join(prefixes)}). "
            "Save the state dict of one."
        )
    (prefix,) = prefixes
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and _BACKBONE_TENSOR_NAME.fullmatch(name.removeprefix(prefix))
    }


def _detect_variant(state_dict: Mapping[str, np.ndarray]) -> str:
    if "layer1.0.conv3.weight" in state_dict:
        return "resnet50"
    return "resnet34" if "layer1.2.conv1.weight" in state_dict else "resnet18"


def _create_mismatch_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a ResNet-18, 34 or 50 as timm and torchvision save them: {reason}. "
        "For a ViT, pass the file's directory. For another network, pass an encoder class as "
        "--tile_features=package.module:Name, or its features as --features."
    )
