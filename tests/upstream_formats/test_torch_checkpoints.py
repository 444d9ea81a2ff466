"""Checkpoint files and their validation. tests/models/test_golden.py checks the values."""

import jax
import numpy as np
import pytest

from dcmil_jax.errors import InputError
from dcmil_jax.upstream_formats.torch_checkpoints import (
    load_encoder_checkpoint,
    load_survival_checkpoint,
)
from experiments import seeded_weights

STATE_DICT = seeded_weights.create_state_dict("survival")


@pytest.fixture
def npz_path(tmp_path):
    np.savez(tmp_path / "survival.npz", **STATE_DICT)
    return tmp_path / "survival.npz"


@pytest.mark.parametrize("is_data_parallel_checkpoint", [False, True])
def test_pth_file_loads_like_the_npz_file(npz_path, is_data_parallel_checkpoint):
    torch = pytest.importorskip("torch")
    content = {name: torch.tensor(value) for name, value in STATE_DICT.items()}
    if is_data_parallel_checkpoint:
        state_dict = {f"module.{name}": tensor for name, tensor in content.items()}
        content = {"epoch": 3, "state_dict": state_dict}
    torch.save(content, npz_path.with_suffix(".pth"))
    actual = load_survival_checkpoint(npz_path.with_suffix(".pth"))
    jax.tree.map(np.testing.assert_array_equal, actual, load_survival_checkpoint(npz_path))


def test_pth_file_without_a_state_dict_is_rejected(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.zeros(3), tmp_path / "tensor.pth")
    with pytest.raises(InputError, match=r"--survival: .*tensor\.pth holds no state dict"):
        load_survival_checkpoint(tmp_path / "tensor.pth")


def test_checkpoint_of_the_other_network_is_rejected(npz_path):
    with pytest.raises(InputError, match=r"--encoder: .*survival\.npz has no tensor"):
        load_encoder_checkpoint(npz_path)


def test_non_finite_weights_are_rejected(npz_path):
    np.savez(npz_path, **STATE_DICT | {"fc.0.bias": np.float32([np.nan])})
    with pytest.raises(InputError, match="NaN or infinite weights"):
        load_survival_checkpoint(npz_path)


@pytest.mark.parametrize("content", [b"", b"not an archive", b"PK\x03\x04 truncated"])
def test_corrupt_npz_file_is_rejected(npz_path, content):
    npz_path.write_bytes(content)
    with pytest.raises(InputError, match=r"is not a \.npz file of arrays"):
        load_survival_checkpoint(npz_path)
