import jax
import numpy as np
import pytest

from dcmil_jax.encoders import interface
from dcmil_jax.encoders.curriculum import CurriculumEncoder, create_encoder_state
from dcmil_jax.encoders.curriculum_training import refit_classifier
from dcmil_jax.tiles.spec import TileSpec
from tests.encoders.fixtures import WIDTH, are_trees_equal, assert_highest_precision, create_steps

SPEC = TileSpec(tile_px=32, magnifications=2)
ARCHITECTURE = {
    "instance_size": 2,
    "saliency_guidance": True,
    "mask_pixels": False,
    "grouping_seed": 0,
}
PIXELS = [
    np.random.default_rng(0).integers(256, size=(5, size_px, size_px, 3), dtype=np.uint8)
    for size_px in SPEC.sizes_px
]


@pytest.fixture(scope="module")
def encoder():
    branch_variables = []
    for branch_index in range(2):
        steps = create_steps(branch_index, hierarchical_transfer=False)
        state, _ = steps.initialize_state(np.uint32(5), None, 0.0, 0.0)
        branch_variables.append(jax.device_get(state.trainable_variables))
    state = create_encoder_state(branch_variables, **ARCHITECTURE)
    return CurriculumEncoder(interface.EncoderOptions(name="none", tile_spec=SPEC, state=state))


def test_encoder_implements_all_protocols(encoder):
    assert isinstance(encoder, interface.Encoder)
    assert isinstance(encoder, interface.PoolingEncoder)
    assert isinstance(encoder, interface.ExplainableEncoder)
    assert isinstance(encoder, interface.StatefulEncoder)
    assert encoder.export_state().architecture == ARCHITECTURE | {"width": WIDTH}


def test_instances_are_attention_weighted_means_of_their_tiles(encoder):
    outputs = jax.device_get(encoder.encode_batch(PIXELS))
    features, instance_indices = encoder.pool_instances(outputs, np.arange(10).reshape(5, 2))
    assert features.shape == (3, encoder.feature_dim)
    assert np.bincount(instance_indices).tolist() == [2, 2, 1]
    for instance_index, actual in enumerate(features):
        tile_mask = instance_indices == instance_index
        weights = np.exp(outputs.attention_scores[tile_mask])[..., None]
        expected = (weights * outputs.pooled_features[tile_mask]).sum(0) / weights.sum(0)
        np.testing.assert_allclose(actual, expected.ravel(), atol=1e-6)


def test_explanation_has_the_encoded_outputs_tile_logits_and_one_cam_a_branch(encoder):
    outputs, logits, cams = jax.device_get(encoder.explain_batch(PIXELS))
    assert are_trees_equal(outputs, encoder.encode_batch(PIXELS))
    assert [cam.shape for cam in cams] == [(5, 1, 1), (5, 2, 2)]
    classifier = encoder.export_state().arrays[-1]["params"]["classifier"]
    expected = outputs.pooled_features.reshape(5, -1) @ classifier["kernel"] + classifier["bias"]
    np.testing.assert_allclose(logits, expected[:, 1] - expected[:, 0], atol=1e-6)


def test_float32_encoder_uses_highest_precision_products(encoder):
    assert_highest_precision(encoder.encode_batch, PIXELS)
    assert_highest_precision(encoder.explain_batch, PIXELS)


def test_fingerprint_depends_on_the_weights_and_the_architecture(encoder):
    first_branch, last_branch = encoder.export_state().arrays
    scaled_branch = jax.tree.map(lambda leaf: 2 * leaf, first_branch)
    states = [
        create_encoder_state([first_branch, last_branch], **ARCHITECTURE | overrides)
        for overrides in (
            {"instance_size": 3},
            {"saliency_guidance": False},
            {"mask_pixels": True},
            {"grouping_seed": 1},
        )
    ]
    states.append(create_encoder_state([scaled_branch, last_branch], **ARCHITECTURE))
    assert len({encoder.fingerprint, *(state.fingerprint for state in states)}) == 6


def test_refitted_classifier_balances_classes_and_keeps_the_fingerprint(encoder):
    labels = np.array([0] * 9 + [1] * 3)
    rng = np.random.default_rng(0)
    bags = np.full((len(labels), 500, encoder.feature_dim), 7.0)
    bags[..., 0] = rng.normal(50 + 20 * labels[:, None], 10, bags.shape[:2])
    bags[..., 1] = rng.normal(7, 1, bags.shape[:2])
    refitted_encoder = refit_classifier(encoder, iter(bags), labels)
    branch_variables = refitted_encoder.export_state().arrays

    features = np.full((3, encoder.feature_dim), 7.0)
    features[:, :2] = [[60, 7], [60, 9], [80, 7]]
    classifier = branch_variables[-1]["params"]["classifier"]
    logits = features @ classifier["kernel"] + classifier["bias"]
    *midpoint_log_odds, high_risk_log_odds = logits[:, 1] - logits[:, 0]
    assert midpoint_log_odds == pytest.approx([0, 0], abs=0.03)
    assert high_risk_log_odds > 0.3

    assert refitted_encoder.fingerprint == encoder.fingerprint
    assert create_encoder_state(branch_variables, **ARCHITECTURE).fingerprint == encoder.fingerprint
    assert are_trees_equal(refitted_encoder.encode_batch(PIXELS), encoder.encode_batch(PIXELS))
