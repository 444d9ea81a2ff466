import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from dcmil_jax.encoders.branch_steps import (
    apply_dihedral_augmentation,
    apply_stain_jitter,
    merge_variables,
)
from dcmil_jax.models.branch import MODULE_1_LAYERS, Branch, upsample_bilinear
from tests.encoders.fixtures import WIDTH, are_trees_equal, create_batch, create_steps


@functools.cache
def create_second_branch():
    steps = create_steps(1, hierarchical_transfer=False)
    state, _ = steps.initialize_state(np.uint32(5), None, 0.0, 0.0)
    return jax.tree.map(lambda leaf: np.asarray(leaf) + np.float32(0.01), state.trainable_variables)


def train_third_branch(anchor_weight, step_count):
    """Returns the variables before and after training."""
    steps = create_steps(2)
    state, constants = steps.initialize_state(
        np.uint32(1), create_second_branch(), anchor_weight, 0.0
    )
    initial_variables = jax.tree.map(np.array, state.trainable_variables)
    for step_index in range(step_count):
        batch = create_batch(2, seed=step_index)
        state, loss = steps.train_batch(state, constants, batch, np.float32(0.01))
        assert np.isfinite(loss)
    return (
        merge_variables(constants.frozen_variables, initial_variables),
        merge_variables(constants.frozen_variables, state.trainable_variables),
    )


@pytest.mark.parametrize(
    ("steps", "inherited_layers", "anchored_layers"),
    [
        (create_steps(0), (), ()),
        (create_steps(1, freeze_layers=False), MODULE_1_LAYERS, MODULE_1_LAYERS),
        (create_steps(2, freeze_layers=False), *[(*MODULE_1_LAYERS, "module2")] * 2),
        (create_steps(1), MODULE_1_LAYERS, ("stage3",)),
        (create_steps(1, train_whole_module=True), MODULE_1_LAYERS, MODULE_1_LAYERS),
        (create_steps(2, train_whole_module=True), (*MODULE_1_LAYERS, "module2"), ("module2",)),
        (create_steps(3), (*MODULE_1_LAYERS, "module2", "module3"), ("module3",)),
        (create_steps(2, hierarchical_transfer=False), (), ()),
    ],
)
def test_inherited_and_anchored_layers(steps, inherited_layers, anchored_layers):
    assert (steps.inherited_layers, steps.anchored_layers) == (inherited_layers, anchored_layers)
    new_layers = {*steps.branch.layer_names, "score", "classifier"} - set(inherited_layers)
    assert set(steps.trainable_layers) == new_layers | set(anchored_layers)


def test_training_changes_all_layers_except_the_frozen_ones():
    initial_variables, final_variables = train_third_branch(1e-5, step_count=3)
    for collection, previous_layers in create_second_branch().items():
        initial_layers, final_layers = initial_variables[collection], final_variables[collection]
        for name in (*MODULE_1_LAYERS, "module2"):
            assert are_trees_equal(initial_layers[name], previous_layers[name])
        for name, layer in final_layers.items():
            assert are_trees_equal(layer, initial_layers[name]) == (name in MODULE_1_LAYERS)


def test_anchor_loss_constrains_only_the_anchored_module():
    def compute_distance(anchor_weight, layer_name):
        initial_params, final_params = (
            ravel_pytree(variables["params"][layer_name])[0]
            for variables in train_third_branch(anchor_weight, step_count=20)
        )
        return np.linalg.norm(final_params - initial_params)

    assert compute_distance(100.0, "module2") < 0.3 * compute_distance(0.0, "module2")
    assert compute_distance(100.0, "module3") > 0.6 * compute_distance(0.0, "module3")


@pytest.mark.parametrize("saliency_guidance", [True, False])
def test_previous_cam_affects_outputs_only_with_saliency_guidance(saliency_guidance):
    pixels, previous_outputs, *_ = create_batch(1)
    negated_outputs = previous_outputs._replace(cam=-previous_outputs.cam)
    apply_branch = jax.jit(Branch(1, WIDTH, saliency_guidance, mask_pixels=True).apply)
    is_unchanged = are_trees_equal(
        apply_branch(create_second_branch(), pixels, previous_outputs),
        apply_branch(create_second_branch(), pixels, negated_outputs),
    )
    assert is_unchanged != saliency_guidance


def test_previous_cam_weights_the_feature_map_and_leaves_it_unchanged():
    pixels, previous_outputs, *_ = create_batch(1)
    logits = np.float32([[-50, 50], [-50, 50]])
    previous_outputs = previous_outputs._replace(cam=np.tile(logits, (len(pixels), 1, 1)))
    variables = create_second_branch()
    guided, unguided = (
        jax.jit(Branch(1, WIDTH, guidance).apply)(variables, pixels, previous_outputs)
        for guidance in (True, False)
    )
    np.testing.assert_allclose(guided.cam, unguided.cam, atol=1e-5)
    # The CAM is linear in the feature map, and the columns have the weights 0.5 and 1.5.
    class_weights = variables["params"]["classifier"]["kernel"][-4 * WIDTH :, 1]
    expected = np.mean(guided.cam * np.float32([0.5, 1.5]), axis=(1, 2))
    np.testing.assert_allclose(guided.pooled_features[:, -1] @ class_weights, expected, atol=1e-5)
    assert not np.allclose(guided.pooled_features, unguided.pooled_features, atol=1e-3)


def test_dihedral_transforms_are_distinct_and_commute_with_upsampling():
    cams = jnp.tile(np.arange(4, dtype=np.float32).reshape(1, 2, 2), (8, 1, 1))
    codes = np.arange(8, dtype=np.uint8)
    augmented_cams = apply_dihedral_augmentation(cams, codes)
    assert len({cam.tobytes() for cam in augmented_cams}) == 8
    np.testing.assert_array_equal(augmented_cams[0], cams[0])
    expected = apply_dihedral_augmentation(upsample_bilinear(cams, 6), codes)
    np.testing.assert_allclose(upsample_bilinear(augmented_cams, 6), expected, atol=1e-6)


def test_stain_factor_is_the_exponent_of_the_transmittance():
    pixels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1).repeat(3, axis=3)
    actual = np.asarray(apply_stain_jitter(pixels, np.float32([[1, 2, 0.5]]))).reshape(256, 3)
    np.testing.assert_array_equal(actual[:, 0], np.arange(256))
    assert actual[[51, 255]].tolist() == [[51, 10, 114], [255, 255, 255]]
