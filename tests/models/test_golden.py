"""The networks, with converted weights, against the outputs of the authors' PyTorch code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dcmil_jax.models import DCMIL, Branch, pool_instances
from dcmil_jax.upstream_formats import torch_checkpoints
from experiments import seeded_weights
from tests.reference.golden import (
    BAG_SIZES,
    GOLDEN,
    SEED,
    TILE_SIZES,
    compute_relative_error,
    load_state_dict,
)


@pytest.fixture(scope="module")
def branch_variables(tmp_path_factory):
    path = tmp_path_factory.mktemp("golden") / "encoder.npz"
    np.savez(path, **load_state_dict("encoder"))
    return torch_checkpoints.load_encoder_checkpoint(path)


@functools.partial(jax.jit, static_argnames="dtype")
def apply_branches(branch_variables, pixels, dtype):
    """Returns each branch's outputs, and the features and logits of all tiles as one instance."""
    results, outputs = [], None
    for branch_index, variables in enumerate(branch_variables):
        branch = Branch(branch_index, mask_pixels=True, dtype=dtype)
        outputs = branch.apply(variables, pixels[branch_index], outputs)
        tile_mask = jnp.ones((1, len(outputs.cam)), bool)
        features = pool_instances(
            outputs.pooled_features[None], outputs.attention_scores[None], tile_mask
        )
        logits = branch.apply(variables, features, method="classify_instances")
        results.append((outputs, features[0], logits[0]))
    return results


def encode_golden_tiles(branch_variables, dtype):
    pixels = [seeded_weights.draw_tiles(size, SEED) for size in TILE_SIZES]
    return jax.device_get(apply_branches(branch_variables, pixels, dtype))


def test_each_branch_matches_the_golden_outputs(branch_variables):
    results = encode_golden_tiles(branch_variables, jnp.float32)
    for suffix, (outputs, _, logits) in enumerate(results, start=1):
        scores = outputs.attention_scores[:, -1]
        assert compute_relative_error(outputs.cam, f"encoder/cam{suffix}") < 1e-3
        assert compute_relative_error(scores, f"encoder/tile_scores{suffix}") < 1e-4
        assert compute_relative_error(logits, f"encoder/logits{suffix}") < 1e-4
    _, features, _ = results[-1]
    assert compute_relative_error(features, "encoder/z") < 1e-4


def test_bfloat16_features_are_within_two_percent(branch_variables):
    _, features, _ = encode_golden_tiles(branch_variables, jnp.bfloat16)[-1]
    assert 1e-4 < compute_relative_error(features, "encoder/z") < 0.02


def test_risks_bag_embeddings_and_selected_instances_match_the_golden_outputs(tmp_path):
    np.savez(tmp_path / "survival.npz", **load_state_dict("survival"))
    variables = torch_checkpoints.load_survival_checkpoint(tmp_path / "survival.npz")
    features = np.concatenate([seeded_weights.draw_bag(size, SEED) for size in BAG_SIZES])
    bag_mask = np.repeat(np.eye(len(BAG_SIZES), dtype=bool), BAG_SIZES, axis=1)
    network = DCMIL(mean_path=False, double_softmax=True)
    outputs = jax.device_get(jax.jit(network.apply)(variables, features, bag_mask))
    for index, size in enumerate(BAG_SIZES):
        assert compute_relative_error(outputs.risk[index], f"survival/risk{size}") < 1e-4
        assert compute_relative_error(outputs.bag_embedding[index], f"survival/bag{size}") < 1e-4
        indices_in_bag = outputs.selected_instances[index] - bag_mask[index].argmax()
        np.testing.assert_array_equal(indices_in_bag, GOLDEN[f"survival/selected{size}"])


@pytest.mark.parametrize("network", ["encoder", "survival"])
def test_seeded_state_dict_converts_to_the_golden_shapes(network, tmp_path):
    load_checkpoint = getattr(torch_checkpoints, f"load_{network}_checkpoint")
    np.savez(tmp_path / "seeded.npz", **seeded_weights.create_state_dict(network))
    np.savez(tmp_path / "golden.npz", **load_state_dict(network))
    actual = jax.tree.map(np.shape, load_checkpoint(tmp_path / "seeded.npz"))
    assert actual == jax.tree.map(np.shape, load_checkpoint(tmp_path / "golden.npz"))
