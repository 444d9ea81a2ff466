import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax.tiles import sampling

deterministic = settings(derandomize=True, deadline=None, max_examples=50)
tile_count_lists = st.lists(st.integers(1, 30), min_size=1, max_size=6)


def create_coordinates(tile_count):
    return np.stack(np.divmod(np.arange(tile_count), 5), axis=1) * 512


@deterministic
@given(st.integers(1, 50), st.integers(1, 8))
def test_group_tiles_uses_each_tile_once_and_ignores_tile_order(tile_count, instance_size):
    coordinates = create_coordinates(tile_count)
    tile_indices, tile_mask = sampling.group_tiles(coordinates, instance_size, seed=3)
    assert sorted(tile_indices[tile_mask]) == list(range(tile_count))
    assert tile_mask[:-1].all()
    reversed_indices, _ = sampling.group_tiles(coordinates[::-1], instance_size, seed=3)
    np.testing.assert_array_equal(coordinates[::-1][reversed_indices], coordinates[tile_indices])


@deterministic
@given(tile_count_lists, st.integers(1, 8), st.integers(2, 5))
def test_epoch_samples_every_tile_without_duplicates_in_an_instance(
    tile_counts, instance_size, batch_size
):
    batches = sampling.sample_training_batches(
        {f"slide{index}": count for index, count in enumerate(tile_counts)},
        instance_size=instance_size,
        batch_size=batch_size,
        seed=[0, 1],
        fold_index=0,
    )
    sampled_tiles = set()
    for index, slide_index in np.ndenumerate(batches.slide_indices):
        tile_indices = batches.tile_indices[index][batches.tile_mask[index]]
        expected_count = min(instance_size, tile_counts[slide_index])
        assert len(set(tile_indices)) == len(tile_indices) == expected_count
        sampled_tiles |= {(slide_index, tile_index) for tile_index in tile_indices}
    assert sampled_tiles == {
        (slide_index, tile_index)
        for slide_index, tile_count in enumerate(tile_counts)
        for tile_index in range(tile_count)
    }


@deterministic
@given(tile_count_lists, st.integers(1, 8), st.integers(2, 5))
def test_validation_batches_count_each_tile_once(tile_counts, instance_size, batch_size):
    batches = sampling.create_validation_batches(
        [create_coordinates(tile_count) for tile_count in tile_counts],
        instance_size=instance_size,
        batch_size=batch_size,
        seed=0,
    )
    actual_counts = np.bincount(batches.slide_indices.ravel(), batches.tile_mask.sum(2).ravel())
    np.testing.assert_array_equal(actual_counts, tile_counts)
    assert not batches.dihedral_codes.any()
    assert (batches.stain_factors == 1).all()


def test_training_instances_are_a_function_of_the_seed():
    def sample_instances(epoch_index):
        batches = sampling.sample_training_batches(
            {"a": 40},
            instance_size=4,
            batch_size=2,
            seed=[7, epoch_index],
            fold_index=0,
            augment=False,
        )
        assert not batches.dihedral_codes.any()
        return {frozenset(tile_indices) for tile_indices in batches.tile_indices.reshape(-1, 4)}

    assert sample_instances(0) == sample_instances(0) != sample_instances(1)
