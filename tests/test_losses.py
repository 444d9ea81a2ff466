import doctest
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.duration.hazard_regression import PHReg

from dcmil_jax import losses

PADDED_LENGTH = 12
differentiate_cox_loss = jax.jit(jax.value_and_grad(losses.cox_loss), static_argnames="ties")

VALID_ARGUMENTS = {
    "cox_loss": {"log_risk": np.zeros(3), "time": np.arange(3), "event": np.ones(3, bool)},
    "discrete_time_loss": {
        "logits": np.zeros((3, 4)),
        "time_bin": np.arange(3),
        "event": np.ones(3, bool),
    },
    "info_nce_loss": {"logits": np.zeros((3, 3))},
    "risk_label_loss": {"logits": np.zeros((3, 2)), "label": np.ones(3, int), "weight": np.ones(3)},
    "anchor_loss": {"parameters": [np.zeros(3)], "anchor": [np.zeros(3)]},
}


def compute_summed_cox_loss(risk, time, event, ties="efron"):
    """Returns the loss and gradient summed over patients, who are padded with NaN to one length."""
    patient_count = len(risk)
    padding = (0, PADDED_LENGTH - patient_count)
    risk = np.pad(np.float32(risk), padding, constant_values=np.nan)
    time = np.pad(np.float32(time), padding, constant_values=np.nan)
    event = np.pad(np.array(event, bool), padding, constant_values=True)
    patient_mask = np.arange(PADDED_LENGTH) < patient_count
    loss, gradient = differentiate_cox_loss(risk, time, event, where=patient_mask, ties=ties)
    return float(loss) * patient_count, np.asarray(gradient) * patient_count


def test_module_docstring_example_runs():
    failure_count, example_count = doctest.testmod(losses)
    assert example_count > 0 and failure_count == 0


@pytest.mark.parametrize(("ties", "expected"), [("efron", 2.10130), ("breslow", 2.49313)])
@pytest.mark.parametrize("permutation", [[0, 1, 2, 3], [3, 1, 2, 0], [2, 3, 1, 0]])
def test_tied_events_share_one_risk_set(ties, expected, permutation):
    risk, time, event = np.array([[1, 0, -1, 0.5], [5, 5, 5, 9], [1, 1, 0, 1]])[:, permutation]
    loss, _ = compute_summed_cox_loss(risk, time, event, ties)
    assert loss == pytest.approx(expected, abs=1e-5)


cohorts_with_events = st.lists(
    st.tuples(st.floats(-4, 4, width=32), st.integers(1, 4), st.booleans()),
    min_size=2,
    max_size=PADDED_LENGTH,
).filter(lambda patients: any(event for _, _, event in patients))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(cohorts_with_events, st.sampled_from(["efron", "breslow"]))
def test_cox_loss_and_gradient_equal_statsmodels(patients, ties):
    risk, time, event = np.array(patients, float).T
    reference_model = PHReg(time, np.eye(len(risk)), status=event, ties=ties)
    loss, gradient = compute_summed_cox_loss(risk, time, event, ties)
    assert loss == pytest.approx(-reference_model.loglike(risk), abs=1e-4)
    np.testing.assert_allclose(gradient[: len(risk)], -reference_model.score(risk), atol=1e-4)
    assert not gradient[len(risk) :].any()


def test_cox_loss_and_gradient_are_zero_without_events():
    loss, gradient = compute_summed_cox_loss([1.0, 2.0], [3, 4], [False, False])
    assert loss == 0
    assert not gradient.any()


def test_cox_loss_is_finite_for_extreme_risks():
    loss, gradient = compute_summed_cox_loss([-1e4, 1e4, 0], [1, 2, 2], [True, True, True])
    assert loss == pytest.approx(3e4, rel=1e-3)
    assert np.isfinite(gradient).all()


def test_discrete_time_loss_treats_the_censoring_bin_as_survived():
    logits = np.float32([[0, np.log(3), 9], [0, np.log(3), 9], [np.nan] * 3])
    time_bin, event = np.array([1, 1, 2]), np.array([True, False, True])
    loss = jax.jit(losses.discrete_time_loss)(logits, time_bin, event, where=np.arange(3) < 2)
    # The hazards of the first two bins are 1/2 and 3/4.
    assert loss == pytest.approx(-(np.log(1 / 2 * 3 / 4) + np.log(1 / 2 * 1 / 4)) / 2)


def test_info_nce_loss_excludes_padding_from_rows_and_columns():
    differentiate_loss = jax.jit(jax.value_and_grad(losses.info_nce_loss))
    logits = np.float32([[np.log(3), 0, np.nan], [0, 0, np.nan], [np.nan] * 3])
    loss, gradient = differentiate_loss(logits, where=np.arange(3) < 2)
    assert loss == pytest.approx((np.log(4 / 3) + np.log(2)) / 2)
    assert np.isfinite(gradient).all()
    assert differentiate_loss(logits, where=np.zeros(3, bool))[0] == 0


def test_risk_label_loss_weights_each_instance():
    logits = np.float32([[0, np.log(3)], [0, np.log(3)]])
    loss = jax.jit(losses.risk_label_loss)(logits, np.array([1, 0]), np.float32([2, 1]))
    assert loss == pytest.approx(-(2 * np.log(3 / 4) + np.log(1 / 4)) / 2)


def test_anchor_loss_is_one_norm_with_zero_gradient_at_the_anchor():
    anchor = {"a": jnp.zeros(1), "b": jnp.ones(1)}
    assert losses.anchor_loss({"a": jnp.full(1, 3.0), "b": jnp.full(1, 5.0)}, anchor) == 5
    assert jax.tree.leaves(jax.jit(jax.grad(losses.anchor_loss))(anchor, anchor)) == [0, 0]


@pytest.mark.parametrize(
    ("loss_name", "argument_name", "value", "message"),
    [
        ("cox_loss", "ties", "Efron", "is 'Efron'; expected one of"),
        ("cox_loss", "log_risk", np.zeros((3, 1)), r"has shape \(3, 1\); expected \(patient,\)"),
        ("cox_loss", "log_risk", np.arange(3), "has dtype int32; expected floating-point"),
        ("cox_loss", "time", np.ones(1), r"has shape \(1,\); expected \(3,\)"),
        ("cox_loss", "time", np.ones(3, bool), "has dtype bool; expected real"),
        ("cox_loss", "event", np.array([1, 2, 2]), "has dtype int32; expected boolean"),
        ("cox_loss", "event", np.ones(4, bool), "has shape"),
        ("cox_loss", "where", np.ones(3), "has dtype float32; expected boolean"),
        ("discrete_time_loss", "logits", np.zeros(3), "has shape"),
        ("discrete_time_loss", "time_bin", np.ones(3), "has dtype float32; expected integer"),
        ("discrete_time_loss", "event", np.ones(3), "has dtype float32; expected boolean"),
        ("info_nce_loss", "logits", np.zeros((3, 1)), r"has shape \(3, 1\); expected \(3, 3\)"),
        ("info_nce_loss", "where", np.ones(1, bool), "has shape"),
        ("risk_label_loss", "weight", np.ones((3, 1)), "has shape"),
        ("anchor_loss", "anchor", [np.zeros((3, 1))], "has shape"),
    ],
)
def test_invalid_argument_raises_value_error(loss_name, argument_name, value, message):
    # `run_path` bypasses pytest's jaxtyping import hook, which users do not have.
    loss_function = runpy.run_path(losses.__file__)[loss_name]
    with pytest.raises(ValueError, match=f"`{argument_name}` {message}"):
        loss_function(**VALID_ARGUMENTS[loss_name] | {argument_name: value})
