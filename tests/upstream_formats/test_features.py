import numpy as np
import pytest

from dcmil_jax.bags.feature_files import (
    Provenance,
    find_feature_files,
    open_feature_file,
    open_feature_files,
)
from dcmil_jax.upstream_formats.features import convert_feature_file

torch = pytest.importorskip("torch")


def test_conversion_drops_label_columns_and_marks_exposure_unknown(tmp_path):
    features = torch.arange(1540.0).reshape(2, 770)
    features[:, 768:] = torch.nan
    torch.save(features, tmp_path / "a.pt")
    file = convert_feature_file(open_feature_file(tmp_path / "a.pt"))
    assert (file.feature_dim, file.provenance) == (768, Provenance(outcome_exposure="unknown"))
    np.testing.assert_array_equal(file.read(), features[:, :768])
    assert convert_feature_file(file) is file


def test_other_files_are_returned_unchanged(tmp_path):
    torch.save(torch.ones(2, 768), tmp_path / "a.pt")
    torch.save(torch.ones(0, 770), tmp_path / "empty.pt")
    np.save(tmp_path / "b.npy", np.ones((2, 770)))
    for file in map(open_feature_file, tmp_path.iterdir()):
        assert convert_feature_file(file) is file


def test_conversion_runs_before_feature_dims_are_compared(tmp_path):
    for slide_id, shape in {"a": (2, 770), "b": (3, 768), "empty": (0, 770)}.items():
        torch.save(torch.ones(shape), tmp_path / f"{slide_id}.pt")
    files = open_feature_files(find_feature_files(tmp_path), 2, convert_feature_file)
    assert [file.read().shape for file in files.values()] == [(2, 768), (3, 768), (0, 768)]
