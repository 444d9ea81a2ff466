import re

import jax
import numpy as np
import pytest

from dcmil_jax.bags.packing import PackedBags
from dcmil_jax.survival.inference import stack_trees
from dcmil_jax.survival.network_model import DCMILModel
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import apply_network
from tests.survival.fixtures import FEATURES, create_bags


def create_state(model):
    variables = jax.jit(model.network.init)(jax.random.key(0), FEATURES[1], None)
    return {"variables": variables, "mean": np.zeros(6, "f4"), "std": np.ones(6, "f4")}


@pytest.fixture(scope="module")
def state():
    return create_state(DCMILModel())


@pytest.mark.parametrize("cache_gb", [None, 0])
def test_soft_bag_holds_highest_scoring_instances_of_each_bag(state, cache_gb):
    model, indices = DCMILModel(), np.arange(20)[::-1]
    prediction = model.predict_risks(state, create_bags(cache_gb=cache_gb).select(indices))
    expected = jax.jit(model.network.apply)(state["variables"], FEATURES[1], None)
    np.testing.assert_allclose(prediction.instance_scores[-2], expected.instance_scores, atol=1e-5)
    np.testing.assert_allclose(prediction.risks[-2], expected.risk.item(), atol=1e-5)
    for position, scores in enumerate(prediction.instance_scores):
        assert len(scores) == len(FEATURES[indices[position]])
        np.testing.assert_array_equal(
            prediction.selected_instances[position], (-scores).argsort()[:3]
        )


def test_bag_with_nan_gets_nan_risk_and_changes_no_other_risk(state):
    features = [bag.copy() for bag in FEATURES]
    features[3][0, 0] = np.nan
    expected = DCMILModel().predict_risks(state, create_bags().select(range(20))).risks
    expected[3] = np.nan
    actual = DCMILModel().predict_risks(state, create_bags(features).select(range(20))).risks
    np.testing.assert_array_equal(actual, expected)


def test_model_without_soft_bag_selects_no_instances():
    model = DCMILModel(soft_bag=False)
    prediction = model.predict_risks(create_state(model), create_bags())
    assert prediction.instance_scores is None and prediction.selected_instances is None


@pytest.mark.parametrize("is_cpu", [False, True])
def test_scoring_uses_highest_precision_products(state, is_cpu):
    model = (stack_trees([state["variables"]]), FeatureStandardizer.from_state(state))
    packed = PackedBags(FEATURES[1], {}, np.zeros((1, 1), int), np.full((1, 1), 8))
    lowered = apply_network.lower(
        DCMILModel().network, *model, packed, 64, is_cpu, ("selected_instances",)
    )
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", lowered.as_text())
    assert products and all("HIGHEST" in product for product in products)
