import numpy as np
from scipy.spatial.distance import pdist

from dcmil_jax.survival.deep_graph_surv import compute_edge_threshold


def test_edges_connect_closest_thirty_percent_of_pairs():
    nodes = np.random.default_rng(0).normal(size=(21, 4))
    assert np.sum(pdist(nodes, "sqeuclidean") < compute_edge_threshold(nodes)) == 63
