"""Legacy files have PyTorch's format from before release 1.6, which 2.16 cannot load safely."""

import sys

import numpy as np
import pytest

from dcmil_jax import InputError
from dcmil_jax.runtime import torch_files
from dcmil_jax.runtime.torch_files import load_torch_file

torch = pytest.importorskip("torch")


def save_legacy_file(content, directory):
    path = directory / "legacy.pt"
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_legacy_file_loads_the_same_values_as_a_zip_file(tmp_path):
    matrix = torch.arange(24.0).reshape(4, 6) / 7
    content = torch.nn.BatchNorm1d(3).state_dict()
    for dtype in ("bool", "uint8", "int8", "int16", "int32", "int64", "half", "bfloat16", "double"):
        content[dtype] = matrix.to(getattr(torch, dtype))
    content |= {
        "matrix": matrix,
        "view": matrix.T[1::2, 1:],
        "broadcast": matrix[0].expand(2, 6),
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(matrix),
        "array": np.asfortranarray(matrix.numpy()),
        "scalar": np.float32(0.5),
    }
    torch.save(content, tmp_path / "zip.pt")
    expected = load_torch_file(tmp_path / "zip.pt")
    actual = load_torch_file(save_legacy_file(content, tmp_path))
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def test_legacy_file_with_a_function_call_is_rejected_without_running_it(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return (tmp_path / "created").mkdir, ()

    with pytest.raises(InputError, match="could run code"):
        load_torch_file(save_legacy_file(DirectoryCreator(), tmp_path))
    assert not (tmp_path / "created").exists()


def test_legacy_file_with_an_object_array_is_rejected(tmp_path):
    with pytest.raises(InputError, match="could run code"):
        load_torch_file(save_legacy_file(np.array([None]), tmp_path))


def test_truncated_legacy_file_raises_input_error_at_every_length(tmp_path):
    path = save_legacy_file({"features": torch.ones(2, 3)}, tmp_path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=r"legacy\.pt"):
            load_torch_file(path)


def test_legacy_tensor_that_exceeds_its_storage_is_rejected(tmp_path):
    path = save_legacy_file(torch.ones(2, 3), tmp_path)
    # Changes the pickled shape from (2, 3) to (9, 3).
    path.write_bytes(path.read_bytes().replace(b"K\x02K\x03\x86", b"K\x09K\x03\x86"))
    with pytest.raises(InputError, match="exceeds storage"):
        load_torch_file(path)


def test_missing_torch_error_names_the_install_command(tmp_path, monkeypatch):
    torch_files._import_torch.cache_clear()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install torch"):
        load_torch_file(tmp_path / "features.pt")
