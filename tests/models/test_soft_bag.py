import doctest
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import traverse_util
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax import models
from dcmil_jax.config import SurvivalConfig
from dcmil_jax.models import DCMIL, Outcomes
from dcmil_jax.models.contrast import TwoTierContrast
from dcmil_jax.models.soft_bag import select_top_instances

NETWORK = DCMIL()
BAG_SIZES = [1, 2, 3, 9, 7, 5, 0]
FEATURES = np.random.default_rng(0).normal(size=(sum(BAG_SIZES), 6)).astype(np.float32)
BAG_MASK = np.repeat(np.eye(len(BAG_SIZES), dtype=bool), BAG_SIZES, axis=1)
OUTCOMES = Outcomes(
    time=np.float32([4, 1, 6, 2, 5, 3, 1]),
    event=np.array([1, 1, 0, 1, 0, 0, 1], bool),
    label=np.array([1, 1, 0, 1, 0, -1, 1]),
)

apply_network = jax.jit(NETWORK.apply)
select_top_three = jax.jit(functools.partial(select_top_instances, count=3))


@pytest.fixture(scope="module")
def variables():
    # The RBG generator compiles faster than the default one.
    return jax.jit(NETWORK.init)(jax.random.key(0, impl="unsafe_rbg"), FEATURES, BAG_MASK)


@jax.jit
def differentiate_loss_terms(variables, features, bag_mask, outcomes):
    """Returns the loss terms, the gradient of each term, and the updated batch statistics."""

    def compute_terms(params):
        terms, updated_variables = NETWORK.apply(
            variables | {"params": params},
            features,
            bag_mask,
            outcomes,
            method="compute_loss_terms",
            mutable="batch_stats",
        )
        return terms, (terms, updated_variables)

    gradients, (terms, statistics) = jax.jacrev(compute_terms, has_aux=True)(variables["params"])
    return terms, gradients, statistics


def get_layers_with_gradient(gradient):
    return {
        path.removesuffix("/kernel")
        for path, value in traverse_util.flatten_dict(gradient, sep="/").items()
        if path.endswith("kernel") and np.abs(value).max() > 1e-7
    }


def test_package_docstring_example_runs():
    failure_count, example_count = doctest.testmod(models)
    assert example_count > 0 and failure_count == 0


def test_default_network_equals_the_default_config():
    for name in ("soft_bag_size", "soft_bag", "self_attention", "contrast", "mean_path"):
        assert getattr(NETWORK, name) == getattr(SurvivalConfig(), name)
    assert not NETWORK.double_softmax


def test_plain_init_creates_every_parameter(variables):
    init = functools.partial(NETWORK.init, method="compute_loss_terms")
    expected = jax.eval_shape(init, jax.random.key(0), FEATURES, BAG_MASK, OUTCOMES)
    assert jax.tree.map(np.shape, variables) == jax.tree.map(lambda leaf: leaf.shape, expected)
    assert {"contrast_head", "mean_risk"} <= variables["params"].keys()


def test_prediction_needs_no_contrast_head(variables):
    params = {name: value for name, value in variables["params"].items() if name != "contrast_head"}
    actual = apply_network(variables | {"params": params}, FEATURES, BAG_MASK)
    np.testing.assert_array_equal(actual.risk, apply_network(variables, FEATURES, BAG_MASK).risk)


def test_each_loss_term_has_gradients_for_its_layers(variables):
    _, gradients, _ = differentiate_loss_terms(variables, FEATURES, BAG_MASK, OUTCOMES)
    attention_layers = {"attention/query", "attention/key", "attention/value"}
    bag_layers = attention_layers | {"embed", "score_hidden", "score_out", "bag"}
    contrast_layers = {"contrast_head/w_l", "contrast_head/v_l"} | {
        f"contrast_head/{tier}/{layer}"
        for tier in ("peers", "discarded")
        for layer in ("embed", "score/hidden", "score/out")
    }
    assert get_layers_with_gradient(gradients["cox"]) == bag_layers | {"risk", "mean_risk"}
    assert get_layers_with_gradient(gradients["contrast"]) == bag_layers | contrast_layers
    assert get_layers_with_gradient(gradients["sparsity"]) == attention_layers


def test_contrast_head_receives_the_instances_outside_the_soft_bag(variables):
    @jax.jit
    def get_discarded_mask_and_scores(variables):
        recorded_values = []

        def record_arguments(method, args, kwargs, context):
            if isinstance(context.module, TwoTierContrast) and context.method_name == "__call__":
                recorded_values.extend([args[4], args[3]])
            return method(*args, **kwargs)

        with nn.intercept_methods(record_arguments):
            NETWORK.apply(
                variables, FEATURES, BAG_MASK, OUTCOMES, method="compute_loss_terms", mutable=True
            )
        return recorded_values

    discarded_mask, scores = jax.device_get(get_discarded_mask_and_scores(variables))
    for instance_mask, actual in zip(BAG_MASK, discarded_mask, strict=True):
        ranking = sorted(np.flatnonzero(instance_mask), key=lambda index: -scores[index])
        assert set(np.flatnonzero(actual)) == set(ranking[3:])


def test_padding_affects_no_loss_gradient_or_statistic(variables):
    padding_indices = [4, 4, len(FEATURES)]
    features = np.insert(FEATURES, padding_indices, np.nan, axis=0)
    # This batch has three padding instances, and lacks the empty last bag.
    bag_mask = np.insert(BAG_MASK, padding_indices, False, axis=1)[:-1]
    outcomes = jax.tree.map(lambda values: values[:-1], OUTCOMES)
    actual = differentiate_loss_terms(variables, features, bag_mask, outcomes)
    expected = differentiate_loss_terms(variables, FEATURES, BAG_MASK, OUTCOMES)
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False)
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("label", [1, -1])
def test_batch_with_one_label_and_no_event_is_finite(variables, label):
    outcomes = OUTCOMES._replace(
        event=np.zeros_like(OUTCOMES.event), label=np.full_like(OUTCOMES.label, label)
    )
    results = differentiate_loss_terms(variables, FEATURES, BAG_MASK, outcomes)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    assert (results[0]["contrast"] == 0) == (label == -1)


def test_risk_is_independent_of_other_bags_and_instance_order(variables):
    expected = apply_network(variables, FEATURES, BAG_MASK)
    permutation = np.random.default_rng(1).permutation(len(FEATURES))
    for bag_index, bag_size in enumerate(BAG_SIZES[:-1]):
        single_bag_mask = BAG_MASK & (np.arange(len(BAG_SIZES)) == bag_index)[:, None]
        actual = apply_network(variables, FEATURES[permutation], single_bag_mask[:, permutation])
        assert abs(actual.risk[bag_index] - expected.risk[bag_index]) < 1e-5
        assert (expected.selected_instances[bag_index] >= 0).sum() == min(bag_size, 3)


def test_features_without_bag_mask_form_one_bag(variables):
    actual = apply_network(variables, FEATURES[BAG_MASK[1]])  # It is smaller than the soft bag.
    expected = apply_network(variables, FEATURES, BAG_MASK)
    np.testing.assert_allclose(actual.risk, expected.risk[1:2], atol=1e-5)
    assert sorted(actual.selected_instances[0].tolist()) == [-1, 0, 1]


@pytest.mark.parametrize(
    ("ablated_field", "expected_terms", "summary_dim"),
    [
        ("soft_bag", {"cox", "contrast"}, 128),
        ("self_attention", {"cox", "contrast"}, 3 * 128),
        ("contrast", {"cox", "sparsity"}, 3 * 32),
    ],
)
def test_each_ablation_removes_its_component(ablated_field, expected_terms, summary_dim):
    network = DCMIL(**{ablated_field: False})
    shapes = jax.eval_shape(network.init, jax.random.key(0), FEATURES, BAG_MASK)
    compute_terms = functools.partial(network.apply, method="compute_loss_terms", mutable=True)
    terms, _ = jax.eval_shape(compute_terms, shapes, FEATURES, BAG_MASK, OUTCOMES)
    assert set(terms) == expected_terms
    assert shapes["params"]["bag"]["kernel"].shape == (summary_dim, 128)
    assert ("contrast_head" in shapes["params"]) == network.contrast


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-1, 2)), min_size=8, max_size=8))
def test_select_top_instances_equals_a_stable_sort_of_each_bag(instances):
    scores, bag_indices = np.array(instances).T
    bag_mask = bag_indices == np.arange(3)[:, None]
    selected_instances = select_top_three(scores.astype(np.float32), bag_mask)
    for instance_mask, actual in zip(bag_mask, selected_instances.tolist(), strict=True):
        ranking = sorted(np.flatnonzero(instance_mask), key=lambda index: -scores[index])
        assert actual == [*ranking, -1, -1, -1][:3]
