"""The DC-MIL authors' PyTorch checkpoints, converted to Flax variables."""

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dcmil_jax.errors import InputError
from dcmil_jax.models.torch_conversion import StateDict, StateDictConverter
from dcmil_jax.runtime.torch_files import load_torch_file

UPSTREAM_INSTANCE_SIZE = 20
"""The number of tiles per instance in the authors' code."""

_BRANCH_NAMES = ("first_branch", "second_branch", "third_branch")
_CHECKPOINT_NAMES = {"encoder": "c1_fold_K_model_3", "survival": "c2_fold_K"}


def find_checkpoints(path: Path, flag: str, has_splits: bool) -> dict[int, Path]:
    """Returns the checkpoints of `--flag` by fold. A single file without splits is fold 0."""
    if not has_splits:
        if path.is_dir():
            raise InputError(
                f"--{flag}: a directory of checkpoints needs --splits, the directory of the "
                "data_K.xlsx files that they were trained under."
            )
        return {0: path}
    name = _CHECKPOINT_NAMES[flag]
    pattern = re.compile(name.replace("K", r"(\d+)") + r"\.(?:pth|pt|npz)", re.IGNORECASE)
    paths: dict[int, Path] = {}
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        match = pattern.fullmatch(file.name)
        if match and (other_file := paths.setdefault(int(match[1]), file)) != file:
            raise InputError(f"--{flag}: {path} has both {other_file.name} and {file.name}.")
    if not paths:
        raise InputError(f"--{flag}: with --splits, {path} must be or contain {name}.pth.")
    return dict(sorted(paths.items()))


def load_encoder_checkpoint(path: Path) -> list[dict[str, Any]]:
    """Returns the variables of each `Branch`, coarsest magnification first."""
    return _load_checkpoint(path, "encoder", _convert_encoder_state)


def load_survival_checkpoint(path: Path) -> dict[str, Any]:
    """Returns variables for `DCMIL(mean_path=False, double_softmax=True)`.

    They have no contrast head, so they can predict but not compute the contrast term.
    """
    return _load_checkpoint(path, "survival", _convert_survival_state)


def _load_checkpoint[Variables](
    path: Path, flag: str, convert_state: Callable[[StateDict], Variables]
) -> Variables:
    """Reads a PyTorch file or a .npz file of its tensors. Error messages name `--flag`."""
    try:
        content = dict(np.load(path)) if path.suffix.lower() == ".npz" else load_torch_file(path)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"--{flag}: {path} is not a .npz file of arrays.") from error
    state_dict = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(state_dict, Mapping):
        raise InputError(f"--{flag}: {path} holds no state dict. Save `model.state_dict()`.")
    # `torch.nn.DataParallel` adds this prefix to every name.
    state_dict = {str(name).removeprefix("module."): value for name, value in state_dict.items()}
    try:
        variables = convert_state(state_dict)
    except KeyError as error:
        raise InputError(
            f"--{flag}: {path} has no tensor {error}, so it is not the authors' {flag} checkpoint."
        ) from error
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables)):
        raise InputError(f"--{flag}: {path} holds NaN or infinite weights.")
    return variables


def _convert_encoder_state(state_dict: StateDict) -> list[dict[str, Any]]:
    branch_variables = []
    for branch_index, branch_name in enumerate(_BRANCH_NAMES):
        converter = StateDictConverter(state_dict, prefix=f"{branch_name}.")
        converter.add_conv_norm("b1.conv1", "b1.bn1", "stem/conv1")
        for index in (1, 2, 3):
            converter.add_stage(f"b1.layer{index}", f"stage{index}", convolutions_per_block=2)
        for index in range(2, branch_index + 2):
            converter.add_stage(f"b{index}.layer", f"module{index}", convolutions_per_block=3)
        converter.add_dense("attention.0", "score/hidden")
        converter.add_dense("attention.2", "score/out")
        converter.add_dense("fc.0", "classifier")
        branch_variables.append(converter.get_variables())
    return branch_variables


def _convert_survival_state(state_dict: StateDict) -> dict[str, Any]:
    converter = StateDictConverter(state_dict)
    converter.add_dense("linear.0", "embed")
    converter.add_batch_norm("linear.1", "embed_norm")
    converter.add_dense("attention.0", "score_hidden")
    converter.add_batch_norm("attention.1", "score_norm")
    converter.add_dense("attention.3", "score_out")
    for index, name in enumerate(("query", "key", "value")):
        converter.add_dense(f"Wa.{index}", f"attention/{name}", use_bias=False)
    converter.add_dense("linear_z.0", "bag")
    converter.add_dense("fc.0", "risk")
    return converter.get_variables()
