from dcmil_jax.survival.wsisa import select_clusters


def test_clusters_above_chance_are_selected():
    assert select_clusters({0: 0.6, 3: 0.5, 4: 0.55}) == [0, 4]


def test_best_cluster_is_selected_when_none_is_above_chance():
    assert select_clusters({0: 0.4, 3: 0.45}) == [3]
