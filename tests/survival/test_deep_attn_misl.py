import numpy as np
import pytest

from dcmil_jax.survival.deep_attn_misl import assign_clusters


@pytest.mark.parametrize(("type_count", "noise_std"), [(1, 0), (3, 0), (10, 0.01)])
def test_each_tile_type_gets_one_cluster(type_count, noise_std):
    tile_types = np.arange(3000) % type_count
    bag = np.random.default_rng(0).normal(9 * np.eye(10)[tile_types], noise_std)
    clusters = assign_clusters(bag.astype(np.float32))
    assert len(set(clusters)) == len(set(zip(clusters, tile_types, strict=True))) == type_count
