"""The layers that define the comparison networks, against plain arithmetic."""

import jax
import numpy as np
import pytest

from dcmil_jax.models.baselines.graph_networks import Chebyshev, DeepGraphSurv, assign_blocks
from dcmil_jax.models.baselines.instance_networks import WSISATileNetwork, select_top_scores


@pytest.mark.parametrize("output_dim", [2, 5])
def test_chebyshev_layer_equals_polynomial(output_dim):
    rng, layer = np.random.default_rng(0), Chebyshev(output_dim)
    x, laplacian = rng.normal(size=(4, 3)), rng.normal(size=(4, 4))
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x, laplacian)["params"]
    params = {
        name: {"kernel": rng.normal(size=dense["kernel"].shape), "bias": np.zeros(output_dim)}
        for name, dense in shapes.items()
    }
    terms = np.hstack([x, laplacian @ x, 2 * laplacian @ laplacian @ x - x])
    expected = terms @ np.vstack([dense["kernel"] for dense in params.values()])
    actual = jax.jit(layer.apply)({"params": params}, x, laplacian)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_bag_that_does_not_fit_starts_new_block():
    assert assign_blocks(jax.numpy.array([6, 4, 1, 10, 0, 3]), 10).tolist() == [0, 0, 1, 2, 2, 3]


def test_block_size_is_omitted_from_repr():
    assert repr(DeepGraphSurv(block_size=64)) == repr(DeepGraphSurv(block_size=512))


def test_top_scores_are_per_bag_and_small_bag_repeats_its_lowest():
    indices = np.arange(16)
    bag_mask = np.stack([indices < 12, indices // 2 == 6])
    top_scores = jax.jit(select_top_scores)(indices.astype(np.float32), bag_mask)
    assert top_scores.tolist() == [list(range(11, 1, -1)), [13] + [12] * 9]


@pytest.mark.parametrize(("feature_dim", "has_convolutions"), [(7500, True), (192, False)])
def test_wsisa_convolves_only_50_px_images(feature_dim, has_convolutions):
    inputs = np.zeros((1, feature_dim), np.float32), np.ones((1, 1), bool)
    params = jax.eval_shape(WSISATileNetwork().init, jax.random.key(0), *inputs)["params"]
    assert ("Conv_0" in params) == has_convolutions
