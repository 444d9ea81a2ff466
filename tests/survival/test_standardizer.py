import numpy as np
import pytest

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.errors import InputError
from dcmil_jax.survival.standardizer import FeatureStandardizer


def test_statistics_cover_selected_bags_only_and_constant_feature_has_std_one():
    rng = np.random.default_rng(0)
    arrays = [
        (rng.normal(size=(length, 3)) * [1, 0, 5] + [1e4, 2, length]).astype("f4")
        for length in (5, 5000, 1, 9)
    ]
    mean, std, _ = FeatureStandardizer.from_bags(BagDataset.from_arrays(arrays).select([0, 1, 2]))
    instances = np.concatenate(arrays[:3]).astype(float)
    np.testing.assert_allclose(mean, instances.mean(0), rtol=1e-6)
    np.testing.assert_allclose(std, instances.std(0) + np.array([0, 1, 0]), rtol=1e-3)


def test_z_scores_are_bounded_by_the_training_range_and_by_ten():
    bag = np.tile(np.float32([[1], [-1]]), (200, 7))
    bag[:, :3] = 0
    bag[0, 1:3] = 1e-3, 20  # Columns 0 to 2 are constant, nearly constant and sparse.
    standardizer = FeatureStandardizer.from_bags(BagDataset.from_arrays([bag]))
    actual = standardizer(np.full(7, np.finfo(np.float32).max))
    np.testing.assert_allclose(actual, [0, 2, 10, 2, 2, 2, 2], rtol=1e-5)


def test_state_without_max_deviation_is_clipped_only_against_overflow():
    standardizer = FeatureStandardizer.from_state({"mean": np.zeros(2), "std": np.full(2, 0.5)})
    assert standardizer(np.array([4000, 3e38])).tolist() == [8000, 1e6]


def test_extreme_row_is_rejected_only_in_a_training_bag():
    arrays = np.random.default_rng(0).normal(size=(3, 4, 2))
    arrays[2, 1, 1] = np.finfo(np.float32).max
    bags = BagDataset.from_arrays(arrays)
    assert np.isfinite(FeatureStandardizer.from_bags(bags.select([0, 1]))).all()
    with pytest.raises(InputError, match=r"1 of 2 feature columns .*first: column 1"):
        FeatureStandardizer.from_bags(bags)
