import dataclasses

import numpy as np

from dcmil_jax.bags import dataset
from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.sampling import sample_bags, select_instances


def create_indexed_bags(lengths):
    """Each instance's features and coordinates are the index of its bag and its own index."""
    arrays = [np.c_[np.full(n, i), np.arange(n)].astype("f2") for i, n in enumerate(lengths)]
    return BagDataset.from_arrays(arrays, coordinates=arrays), arrays


def test_contiguous_lesion_keeps_its_fraction():
    indices = select_instances(10_000, 1024)
    assert len(indices) == 1024 and (np.diff(indices) > 0).all() and indices[-1] < 10_000
    assert {np.sum((indices >= i) & (indices < i + 100)) for i in range(9900)} <= {9, 10, 11, 12}


def test_sample_is_not_aliased_with_tile_grid():
    assert len(set(select_instances(10_240, 1024) % 10)) == 10


def test_sample_keeps_features_coordinates_and_auxiliary_inputs_aligned(tmp_path):
    bags, arrays = create_indexed_bags([50, 3, 9])
    sample = sample_bags(bags.add_auxiliary_inputs(copies=arrays), 8, tmp_path)
    assert sample.lengths.tolist() == [8, 3, 8] and not list(tmp_path.iterdir())
    for index, bag in enumerate(sample):
        np.testing.assert_array_equal(bag, arrays[index][select_instances(len(arrays[index]), 8)])
        np.testing.assert_array_equal(bag, sample.auxiliary_inputs["copies"][index])
        np.testing.assert_array_equal(bag, *sample.read_coordinates(index).values())


def test_sample_splits_coordinates_by_slide(tmp_path):
    bags, (array,) = create_indexed_bags([40])
    bags = dataclasses.replace(bags, read_coordinates=lambda _: {"a": array[:10], "b": array[10:]})
    sample = sample_bags(bags, 8, tmp_path)
    first, second = sample.read_coordinates(0).values()
    assert len(first) == 2
    np.testing.assert_array_equal(np.vstack([first, second]), sample.read_bag(0))


def test_partitions_hold_every_bag_once_within_the_limit(monkeypatch):
    monkeypatch.setattr(dataset, "_PARTITION_BYTES", 40)
    bags, arrays = create_indexed_bags([6, 6, 30, 2, 2])
    partitions = list(bags.read_partitions("Test"))
    assert [indices.tolist() for indices, _ in partitions] == [[0, 1], [2], [3, 4]]
    actual = [bag for _, partition in partitions for bag in partition]
    np.testing.assert_array_equal(np.vstack(actual), np.vstack(arrays))
