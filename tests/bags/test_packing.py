import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax.bags import packing

deterministic = settings(derandomize=True, deadline=None, max_examples=40)
gather_batch = jax.jit(packing.gather_batch, static_argnums=(1, 2))


def sample_buffer_indices(lengths, min_count, seed=0):
    """Returns the buffer indices that each bag receives. Bag n has offset 100 n."""
    indices = np.arange(400)
    packed = packing.PackedBags(
        indices[:, None], {"indices": indices}, 100 * np.arange(4), np.array(lengths)
    )
    features, bag_mask, auxiliary_inputs = jax.device_get(
        gather_batch(packed, 400, packing.SubBagSize(min_count, 0.25), jax.random.key(seed))
    )
    np.testing.assert_array_equal(auxiliary_inputs["indices"], features[:, 0])
    return [auxiliary_inputs["indices"][instance_mask].tolist() for instance_mask in bag_mask]


@deterministic
@given(st.lists(st.integers(0, 100), min_size=4, max_size=4))
def test_sub_bag_has_distinct_instances_of_its_bag(lengths):
    bags = [list(range(100 * index, 100 * index + length)) for index, length in enumerate(lengths)]
    assert sample_buffer_indices(lengths, 0) == bags
    for sub_bag, bag in zip(sample_buffer_indices(lengths, 8), bags, strict=True):
        assert len(set(sub_bag) & set(bag)) == len(sub_bag) == max(min(8, len(bag)), len(bag) // 4)


def test_sub_bags_cover_every_instance():
    sub_bags = [sample_buffer_indices([27, 0, 0, 0], 8, seed)[0] for seed in range(60)]
    assert set(np.concatenate(sub_bags)) == set(range(27))


@deterministic
@given(st.integers(2, 100), st.integers(2, 20))
def test_batches_hold_each_index_once_and_sizes_differ_by_at_most_one(count, batch_size):
    batches = packing.split_into_batches(np.arange(count), batch_size, step_count=60)
    sizes = np.trim_zeros((batches >= 0).sum(1))
    assert batches.T[batches.T >= 0].tolist() == list(range(count))
    assert len(sizes) == -(-count // batch_size)
    assert np.ptp(sizes) <= 1


def test_buckets_are_few_and_add_little_padding():
    counts = np.arange(1000, 20000, 19)
    buckets = np.array([packing.round_up_to_bucket(count) for count in counts])
    assert len(set(buckets)) < 20
    assert ((counts <= buckets) & (buckets <= 1.25 * counts)).all()
