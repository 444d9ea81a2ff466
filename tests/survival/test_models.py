"""The `SurvivalModel` contract, for every model in the registry."""

import dataclasses
import sys
import types

import jax
import numpy as np
import pytest
from sksurv.metrics import concordance_index_censored

from dcmil_jax import registry
from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.config import SurvivalTrainingConfig
from dcmil_jax.runtime.checkpoints import load_pytree, save_pytree
from dcmil_jax.survival.ensemble import Ensemble
from dcmil_jax.survival.interface import SurvivalModel
from dcmil_jax.survival.network_model import ABMILModel, DCMILModel
from dcmil_jax.survival.ridge import RidgeModel
from tests.survival.fixtures import COORDINATES, FEATURES, OUTCOMES, TEST, create_bags, create_runs


@pytest.fixture(scope="module", params=registry.SURVIVAL_MODELS)
def fitted(request, tmp_path_factory):
    model = registry.import_component(request.param, registry.SURVIVAL_MODELS, "model")()
    bags, runs, directory = create_bags(), create_runs(2), tmp_path_factory.mktemp(request.param)
    results = model.fit_runs(bags, runs, directory)
    ensemble = Ensemble.from_results(results)
    risks = ensemble.predict_risks(model, bags.select(TEST))
    return types.SimpleNamespace(
        model=model, bags=bags, runs=runs, results=results, ensemble=ensemble, risks=risks
    )


def assert_risks_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * expected.std())


def test_defaults_are_flags(fitted):
    assert isinstance(fitted.model, SurvivalModel)
    training_flags = {field.name for field in dataclasses.fields(SurvivalTrainingConfig)}
    flags = training_flags | {"tile_features", "magnifications"}
    assert set(fitted.model.default_hyperparameters) <= flags
    assert set(fitted.model.ignored_flags) <= training_flags


def test_model_recovers_signal_in_test_patients(fitted):
    c_index = concordance_index_censored(OUTCOMES.event[TEST], OUTCOMES.time[TEST], fitted.risks)[0]
    assert c_index > 0.75


def test_held_out_risks_are_predictions_for_validation_patients(fitted):
    result, bag_indices = fitted.results[1], fitted.runs[1].validation.bag_indices
    # The test patients pad the selection to the shapes that are already compiled.
    bags = fitted.bags.select([*bag_indices, *TEST[len(bag_indices) :]])
    prediction = fitted.ensemble.predict_each(fitted.model, bags)[1]
    assert_risks_close(prediction.risks[: len(bag_indices)], result.held_out_risks)


def test_risk_is_invariant_to_instance_order(fitted):
    rng = np.random.default_rng(1)
    permutations = [rng.permutation(len(bag)) for bag in FEATURES]
    features = [bag[indices] for bag, indices in zip(FEATURES, permutations, strict=True)]
    coordinates = [xy[indices] for xy, indices in zip(COORDINATES, permutations, strict=True)]
    bags = create_bags(features, coordinates).select(TEST)
    assert_risks_close(fitted.ensemble.predict_risks(fitted.model, bags), fitted.risks)


def test_risk_is_independent_of_padding_and_other_bags(fitted):
    indices = np.array([7, 30, 2])
    actual = fitted.ensemble.predict_risks(fitted.model, fitted.bags.select(TEST[indices]))
    np.testing.assert_allclose(actual, fitted.risks[indices], atol=1e-3 * fitted.risks.std())


def remove_clipping_bounds(tree):
    """Returns the state as model format 1 has it."""
    if not isinstance(tree, dict):
        return tree
    names = tree.keys() - {"max_deviation", "minimum", "maximum"}
    return {name: remove_clipping_bounds(tree[name]) for name in names}


@pytest.mark.parametrize("is_format1", [False, True])
def test_extreme_row_changes_no_other_risk(fitted, is_format1):
    ensemble = fitted.ensemble
    if is_format1:
        ensemble = Ensemble(list(map(remove_clipping_bounds, ensemble.states)), ensemble.weights)
    features = [bag.copy() for bag in FEATURES]
    features[TEST[0]][0] = np.finfo(np.float32).max
    expected = ensemble.predict_risks(fitted.model, fitted.bags.select(TEST))
    actual = ensemble.predict_risks(fitted.model, create_bags(features).select(TEST))
    np.testing.assert_array_equal(actual[1:], expected[1:])


def test_nearly_constant_column_leaves_risk_within_ten_standard_deviations(fitted, tmp_path):
    features = [bag.copy() for bag in FEATURES]
    for index, bag in enumerate(features):
        bag[:, -1] = 0.5 if index == TEST[0] else 0
        bag[0, -1] += 1e-3 * (index % 5 == 0)
    bags = create_bags(features)
    ensemble = Ensemble.from_results(fitted.model.fit_runs(bags, fitted.runs, tmp_path))
    risks = ensemble.predict_risks(fitted.model, bags.select(TEST))
    assert abs(risks[0] - risks[1:].mean()) < 10 * risks[1:].std()


def test_state_is_independent_of_test_patients(fitted, tmp_path):
    features = [9 - 5 * bag if index in TEST else bag for index, bag in enumerate(FEATURES)]
    results = fitted.model.fit_runs(create_bags(features), fitted.runs, tmp_path)
    states = [result.state for result in results]
    jax.tree.map(np.testing.assert_array_equal, states, fitted.ensemble.states)


def test_saved_states_give_equal_risks(fitted, tmp_path):
    save_pytree(tmp_path / "states", fitted.ensemble.states)
    ensemble = Ensemble(load_pytree(tmp_path / "states"), fitted.ensemble.weights)
    actual = ensemble.predict_risks(fitted.model, fitted.bags.select(TEST))
    np.testing.assert_array_equal(actual, fitted.risks)


def test_ensemble_reads_each_bag_once(fitted):
    read_indices = []

    def read_bag(index):
        read_indices.append(index)
        return FEATURES[index]

    bags = dataclasses.replace(create_bags(), read_bag=read_bag).select(TEST)
    fitted.ensemble.predict_risks(fitted.model, bags)
    # DeepAttnMISL reads a bag once more, to cluster it.
    expected_count = 2 if type(fitted.model).__name__ == "DeepAttnMISLModel" else 1
    assert np.bincount(read_indices).max() == expected_count


def test_chunks_of_single_instance_bags_compile_once(fitted, count_compilations):
    chunks = np.random.default_rng(0).normal(size=(2, 64, 1, 6))
    fitted.ensemble.predict_risks(fitted.model, BagDataset.from_arrays(chunks[0]))
    compilation_count = count_compilations()
    risks = fitted.ensemble.predict_risks(fitted.model, BagDataset.from_arrays(chunks[1]))
    assert count_compilations() == compilation_count
    assert np.isfinite(risks).all()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (DCMILModel(), ()),
        (DCMILModel(contrast=False), ("contrast_weight",)),
        (DCMILModel(soft_bag=False), ("sparsity_weight",)),
        (ABMILModel(), ("contrast_weight", "sparsity_weight")),
    ],
)
def test_weight_of_an_absent_loss_term_is_an_ignored_flag(model, expected):
    assert model.ignored_flags == expected


def test_ridge_fits_without_scikit_survival(tmp_path, monkeypatch):
    for name in ("sksurv", "sksurv.linear_model", "sksurv.util"):
        monkeypatch.setitem(sys.modules, name, None)
    (result,) = RidgeModel().fit_runs(create_bags(), create_runs(1), tmp_path)
    assert result.held_out_risks.std() > 0
