import jax
import numpy as np
import pytest

from dcmil_jax import losses
from dcmil_jax.models.contrast import TwoTierContrast

# All embeddings have one feature.
BAG_EMBEDDING = np.float32([1, 2, 4, 3, 1, 1])[:, None]
LABELS = np.array([1, 1, 1, 0, -1, -1])
INSTANCE_EMBEDDINGS = np.float32([4, 8, 2, 5, 100])[:, None]
INSTANCE_SCORES = np.float32([0, np.log(3), 0, 0, 9])
DISCARDED_MASK = np.array([0, 0, 1, 3, -1]) == np.arange(6)[:, None]
INPUTS = (BAG_EMBEDDING, LABELS, INSTANCE_EMBEDDINGS, INSTANCE_SCORES, DISCARDED_MASK)


def create_variables():
    """Returns variables with which both tiers compute a weighted mean, W_l = 2 and V_l = -1.

    In that mean, a value above 3 has weight 3 and a value below 3 has weight 1.
    """
    shapes = jax.eval_shape(TwoTierContrast().init, jax.random.key(0), *INPUTS)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes["params"])
    for tier in (params["peers"], params["discarded"]):
        tier["embed"]["kernel"][0, 0] = 1
        # The score is tanh(100 (value - 3)) log(3) / 2, which saturates at +-log(3) / 2.
        tier["score"]["hidden"]["kernel"][0, 0] = 100
        tier["score"]["hidden"]["bias"][0] = -300
        tier["score"]["out"]["kernel"][0, 0] = np.log(3) / 2
    params["w_l"]["kernel"][0, 0] = 2
    params["v_l"]["kernel"][0, 0] = -1
    return {"params": params}


def test_logits_and_loss_equal_the_manual_calculation():
    # The first tier pools the other bags with the same label. Bag 3 has none, and bags 4 and 5,
    # whose labels are unknown, are not peers.
    peer_summary = np.array([(2 + 3 * 4) / 4, (1 + 3 * 4) / 4, (1 + 2) / 2, 0, 0, 0])
    # The second tier pools the discarded instances. Those of bag 0 have softmax weights 1/4 and
    # 3/4, which scale 4 and 8 to 1 and 6. The instance with embedding 100 is not discarded.
    discarded_summary = np.array([(1 + 3 * 6) / 4, 2, 0, 5, 0, 0])
    context = 2 * peer_summary - discarded_summary
    assert context.tolist() == [2.25, 4.5, 3, -5, 0, 0]

    logits = jax.jit(TwoTierContrast().apply)(create_variables(), *INPUTS)
    np.testing.assert_allclose(logits, np.outer(BAG_EMBEDDING, context), atol=1e-4)

    # For bags 0 and 1 alone, the logits are [[2.25, 4.5], [4.5, 9]].
    expected_loss = (np.log(1 + np.exp(4.5 - 2.25)) + np.log(1 + np.exp(4.5 - 9))) / 2
    loss = jax.jit(losses.info_nce_loss)(logits, where=np.arange(6) < 2)
    assert loss == pytest.approx(expected_loss, abs=1e-4)
