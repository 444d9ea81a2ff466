import numpy as np
import pytest

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.loader import BagLoader
from dcmil_jax.config import RuntimeConfig


def load_all_chunks(bags, bag_indices):
    loader = BagLoader(bags)
    return list(loader.load_chunks(bag_indices, loader.compute_padded_length(bag_indices)))


def test_one_large_bag_does_not_pad_other_steps():
    bags = BagDataset.from_arrays([np.ones((length, 1)) for length in [200_000, *[10] * 79]])
    first_chunk, *other_chunks = load_all_chunks(bags, np.arange(80).reshape(1, 5, 16))
    assert first_chunk.padded_length >= 200_150
    assert max(chunk.padded_length for chunk in other_chunks) <= 2048


def test_views_share_resident_buffer():
    bags = BagDataset.from_arrays([np.ones((2, 1))] * 3)
    (first,), (second,) = (
        load_all_chunks(bags.select([index]), np.zeros((1, 1, 1), int)) for index in (0, 2)
    )
    assert first.packed.feature_buffer is second.packed.feature_buffer


@pytest.mark.parametrize("cache_gb", [None, 0])
def test_ranges_locate_features_and_auxiliary_inputs(cache_gb):
    arrays = [np.full((index + 1, 1), index) for index in range(5)]
    bags = BagDataset.from_arrays(arrays, RuntimeConfig(cache_gb=cache_gb))
    bags = bags.add_auxiliary_inputs(labels=[-array[:, 0] for array in arrays]).select([4, 2, 1])
    bag_indices = np.array([[[2, 0, 2, -1], [-1] * 4]])
    packed = load_all_chunks(bags, bag_indices)[0].packed
    assert packed.lengths[0, 0].tolist() == [2, 5, 2, 0]
    offsets = packed.offsets[0, 0, :3]
    assert np.asarray(packed.feature_buffer)[offsets, 0].tolist() == [1, 4, 1]
    assert np.asarray(packed.auxiliary_buffers["labels"])[offsets].tolist() == [-1, -4, -1]
