import numpy as np
import pytest

from dcmil_jax.survival import reduction


def test_sample_is_invariant_to_instance_order():
    bag = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float16)
    sample = reduction.sample_instances(bag, 500)
    assert len(np.unique(sample, axis=0)) == 500
    np.testing.assert_array_equal(reduction.sample_instances(bag[::-1], 500), sample)


@pytest.mark.parametrize("instance_count", [5, 200])
def test_first_principal_axis_has_largest_variance(instance_count):
    instances = np.random.default_rng(0).normal(size=(instance_count, 8))
    instances[:, 2] *= 99
    axes = reduction.compute_principal_axes(instances, 6, seed=0)
    assert axes.shape == (8, 6)
    assert np.abs(axes[:, 0]).argmax() == 2
