import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.models.attention import (
    MaskedBatchNorm,
    compute_bag_softmax,
    compute_masked_softmax,
    sum_bags,
)

BAG_MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
"""Bags of 2, 1 and 0 instances. The last instance is padding."""
SCORES = np.float32([0, np.log(3), -300, np.nan])


def test_bag_softmax_normalizes_within_each_bag():
    weights = jax.jit(compute_bag_softmax)(SCORES, BAG_MASK)
    np.testing.assert_allclose(weights, [0.25, 0.75, 1, 0], atol=1e-6)
    sums = jax.jit(sum_bags)(np.float32([[4], [8], [5], [9]]), weights, BAG_MASK)
    np.testing.assert_allclose(sums, [[7], [5], [0]], atol=1e-5)


def test_masked_softmax_of_an_empty_set_has_zero_weights_and_gradient():
    def sum_squared_weights(scores):
        return jnp.sum(compute_masked_softmax(scores, jnp.zeros(4, bool)) ** 2)

    value, gradient = jax.jit(jax.value_and_grad(sum_squared_weights))(SCORES)
    assert value == 0
    assert not gradient.any()


@jax.jit
def train_batch_norm(x, instance_mask):
    variables = MaskedBatchNorm().init(jax.random.key(0), x, instance_mask, False)
    return MaskedBatchNorm().apply(variables, x, instance_mask, True, mutable="batch_stats")


def test_batch_norm_statistics_exclude_padding():
    y, variables = train_batch_norm(np.float32([[1], [5], [100]]), np.array([True, True, False]))
    np.testing.assert_allclose(y[:2, 0], [-1, 1], atol=1e-4)
    # The batch has mean 3 and variance 4, and the running values start at 0 and 1.
    np.testing.assert_allclose(variables["batch_stats"]["mean"], [0.3], rtol=1e-5)
    np.testing.assert_allclose(variables["batch_stats"]["var"], [1.3], rtol=1e-5)


def test_batch_norm_of_only_padding_is_finite():
    results = train_batch_norm(np.float32([[1], [5], [100]]), np.zeros(3, bool))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
