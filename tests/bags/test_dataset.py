import h5py
import numpy as np
import pytest

from dcmil_jax.bags.dataset import BagDataset, concatenate_datasets, create_fold_bags
from dcmil_jax.bags.feature_files import open_feature_file
from dcmil_jax.config import RuntimeConfig

ARRAYS = [np.full((index + 1, 2), float(index)) for index in range(4)]


def test_nested_views_index_root_dataset():
    bags = BagDataset.from_arrays(ARRAYS, coordinates=ARRAYS)
    view = bags.select([3, 2, 0]).select([1, 2])
    assert view.root is bags
    assert (len(view), view.lengths.tolist(), view.feature_dim) == (2, [3, 1], 2)
    assert [(bag[0, 0], bag.dtype) for bag in view] == [(2, np.float32), (0, np.float32)]
    assert list(view.read_coordinates(0)) == ["arrays[2]"]


def test_concatenation_keeps_bag_order_and_auxiliary_inputs():
    bags = BagDataset.from_arrays(ARRAYS).add_auxiliary_inputs(copies=ARRAYS)
    concatenated = concatenate_datasets([bags.select([3]), bags.select([0, 1])])
    assert [bag[0, 0] for bag in concatenated] == [3, 0, 1]
    assert [array[0, 0] for array in concatenated.auxiliary_inputs["copies"]] == [3, 0, 1]


@pytest.mark.parametrize("shape", [(3,), (0, 2), (3, 5)])
def test_invalid_bag_shape_is_rejected(shape):
    with pytest.raises(ValueError, match=r"arrays\[1\] has shape"):
        BagDataset.from_arrays([np.ones((2, 2)), np.ones(shape)])


def test_mismatched_coordinates_are_rejected():
    with pytest.raises(ValueError, match="`coordinates`"):
        BagDataset.from_arrays(ARRAYS, coordinates=ARRAYS[::-1])


def test_folds_share_bags_with_equal_paths(tmp_path):
    for name, array in zip("abcd", ARRAYS, strict=True):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["features"] = array
    features = {
        fold: {
            f"s{index}": open_feature_file(tmp_path / f"{name}.h5")
            for index, name in enumerate(names)
        }
        for fold, names in enumerate(["abc", "abc", "abd"])
    }
    bags, indices = create_fold_bags(features, {"p0": ["s0", "s1"], "p1": ["s2"]}, RuntimeConfig())
    assert [indices[fold].tolist() for fold in range(3)] == [[0, 1], [0, 1], [0, 2]]
    assert [bag[:, 0].tolist() for bag in bags] == [[0, 1, 1], [2] * 3, [3] * 4]
