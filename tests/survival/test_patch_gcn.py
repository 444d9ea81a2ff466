import h5py
import numpy as np
import pytest

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.feature_files import open_feature_file
from dcmil_jax.errors import InputError
from dcmil_jax.survival import patch_gcn
from tests.survival.fixtures import OUTCOMES, create_bags, create_runs


def open_slide_features(path, instance_count, has_coordinates=True):
    with h5py.File(path, "w") as file:
        file["features"] = np.ones((instance_count, 6), np.float32)
        if has_coordinates:
            file["coords"] = 256 * np.arange(2 * instance_count).reshape(-1, 2)
    return open_feature_file(path)


def test_time_bins_hold_equal_event_counts():
    counts = np.bincount(patch_gcn.compute_time_bins(OUTCOMES)["time_bins"][OUTCOMES.event])
    assert len(counts) == 4
    assert np.ptp(counts) <= 1


def test_grid_tile_has_its_eight_adjacent_tiles_as_neighbors():
    offsets = patch_gcn.compute_neighbor_offsets(np.stack(np.divmod(np.arange(25), 5), 1))
    assert sorted(offsets[12]) == [-6, -5, -4, -1, 1, 4, 5, 6]


def test_small_slide_is_fully_connected_even_with_equal_coordinates():
    offsets = patch_gcn.compute_neighbor_offsets(np.zeros((3, 2)))
    assert [sorted(row[row != 0]) for row in offsets] == [[1, 2], [-1, 1], [-2, -1]]


def test_edges_stay_within_each_slide(tmp_path):
    slides = [open_slide_features(tmp_path / name, 2) for name in ("a.h5", "b.h5")]
    bags = patch_gcn.PatchGCNModel().prepare_bags(BagDataset.from_slides([slides]))
    (offsets,) = bags.auxiliary_inputs["neighbor_offsets"]
    assert [row[row != 0].tolist() for row in offsets] == [[1], [-1], [1], [-1]]


def test_file_without_coordinates_is_named(tmp_path):
    slides = [
        open_slide_features(tmp_path / "a.h5", 2),
        open_slide_features(tmp_path / "b.h5", 2, False),
    ]
    with pytest.raises(InputError, match=r"1 of 2 feature files have no coordinates.*b\.h5"):
        patch_gcn.PatchGCNModel().prepare_bags(BagDataset.from_slides([slides]))


def test_arrays_without_coordinates_are_rejected():
    with pytest.raises(InputError, match="Pass `coordinates`"):
        patch_gcn.PatchGCNModel().prepare_bags(create_bags(coordinates=None))


def test_sub_bags_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"whole graph\. Drop --sub_bag_size"):
        patch_gcn.PatchGCNModel().fit_runs(create_bags(), create_runs(1, sub_bag_size=8), tmp_path)
