"""The loss terms of both curriculums, as pure functions that support `jax.jit` and `jax.grad`.

A loss raises ValueError for an argument of the wrong shape or dtype. Where it takes `where`,
entries with `where` false are padding: they affect neither the value nor the gradient, even if
they are NaN.

Three patients have equal risks. The first event has a risk set of three patients and the second
one of two, so the loss is (log 3 + log 2) / 3:

>>> import jax
>>> import jax.numpy as jnp
>>> from dcmil_jax import losses
>>> time = jnp.array([100.0, 200.0, 300.0])
>>> event = jnp.array([True, True, False])
>>> loss, gradient = jax.jit(jax.value_and_grad(losses.cox_loss))(jnp.zeros(3), time, event)
>>> print(f"{loss:.4f}")
0.5973
>>> print(gradient.round(2))
[-0.22 -0.06  0.28]
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, Real

_TIE_METHODS = ("efron", "breslow")
_DTYPE_KINDS = {
    "floating-point": ("real floating",),
    "real": ("real floating", "integral"),
    "integer": ("integral",),
    "boolean": ("bool",),
}


def cox_loss(
    log_risk: Float[Array | np.ndarray, " patient"],
    time: Real[Array | np.ndarray, " patient"],
    event: Bool[Array | np.ndarray, " patient"],
    *,
    where: Bool[Array | np.ndarray, " patient"] | None = None,
    ties: str = "efron",
    strata: Int[Array | np.ndarray, " patient"] | None = None,
) -> Float[Array, ""]:
    """Returns the negative Cox partial log-likelihood divided by the number of patients.

    With Breslow's method, each patient i with an event adds
    `log(sum(exp(log_risk[j]) for j with time[j] >= time[i])) - log_risk[i]`. With Efron's, the
    k-th of d tied events (k from 0) weights those d patients by 1 - k / d in that sum. The loss is
    0 if there is no event.

    Args:
        log_risk: The log relative hazard. Higher risk means an earlier event.
        time: The time of the event or of censoring, in any unit.
        event: True for an observed event, false for censoring.
        where: False for padding. None includes all patients.
        ties: "efron" or "breslow".
        strata: Risk sets hold only patients with the same value. None is one stratum.
    """
    if ties not in _TIE_METHODS:
        raise ValueError(f"`ties` is {ties!r}; expected one of {_TIE_METHODS}.")
    log_risk = _validate_array("log_risk", log_risk, "floating-point", ("patient",))
    time = _validate_array("time", time, "real", log_risk.shape)
    event = _validate_array("event", event, "boolean", log_risk.shape)
    patient_mask = _resolve_mask(where, len(log_risk))

    log_risk = jnp.where(patient_mask, log_risk, 0)
    has_event = event & patient_mask
    # Row i holds each patient's weight in the risk set of patient i's event. Without an event, the
    # row holds only patient i, which makes its term zero.
    at_risk = patient_mask & (time >= time[:, None])
    if strata is not None:
        strata = _validate_array("strata", strata, "integer", log_risk.shape)
        at_risk &= strata == strata[:, None]
    weights = jnp.where(has_event[:, None], at_risk, jnp.eye(len(time))).astype(log_risk.dtype)
    if ties == "efron":
        is_tied = has_event[:, None] & has_event & at_risk & (time == time[:, None])
        removed_fraction = jnp.tril(is_tied, -1).sum(1) / jnp.maximum(is_tied.sum(1), 1)
        weights -= removed_fraction[:, None] * is_tied
    terms = jax.nn.logsumexp(log_risk - log_risk[:, None] + jnp.log(weights), axis=1)
    return terms.sum() / jnp.maximum(patient_mask.sum(), 1)


def discrete_time_loss(
    logits: Float[Array | np.ndarray, "patient bin"],
    time_bin: Int[Array | np.ndarray, " patient"],
    event: Bool[Array | np.ndarray, " patient"],
    *,
    where: Bool[Array | np.ndarray, " patient"] | None = None,
) -> Float[Array, ""]:
    """Returns the mean negative log-likelihood of discrete-time hazards; 0 without patients.

    Args:
        logits: The log odds of an event in each time bin, given no event in an earlier bin.
        time_bin: The 0-based bin of the event or of censoring.
        event: True for an observed event. A censored patient survives the whole of `time_bin`.
        where: False for padding. None includes all patients.
    """
    logits = _validate_array("logits", logits, "floating-point", ("patient", "bin"))
    patient_count, bin_count = logits.shape
    time_bin = _validate_array("time_bin", time_bin, "integer", (patient_count,))
    event = _validate_array("event", event, "boolean", (patient_count,))
    patient_mask = _resolve_mask(where, patient_count)

    bin_indices = jnp.arange(bin_count)
    at_risk = patient_mask[:, None] & (bin_indices <= time_bin[:, None])
    has_event = event[:, None] & (bin_indices == time_bin[:, None])
    terms = optax.sigmoid_binary_cross_entropy(jnp.where(at_risk, logits, 0), has_event)
    return jnp.sum(terms * at_risk) / jnp.maximum(patient_mask.sum(), 1)


def info_nce_loss(
    logits: Float[Array | np.ndarray, "patient patient"],
    *,
    where: Bool[Array | np.ndarray, " patient"] | None = None,
) -> Float[Array, ""]:
    """Returns the mean over i of `logsumexp(logits[i]) - logits[i, i]` (eq. 20).

    Patients with `where` false are excluded as rows and as columns. The loss is 0 without patients.
    """
    logits = _validate_array("logits", logits, "floating-point", ("patient", "patient"))
    patient_count = len(logits)
    logits = _validate_array("logits", logits, "floating-point", (patient_count, patient_count))
    patient_mask = _resolve_mask(where, patient_count)

    padding_logits = jnp.where(jnp.eye(patient_count, dtype=bool), 0, -jnp.inf)
    logits = jnp.where(patient_mask[:, None] & patient_mask, logits, padding_logits)
    terms = jax.nn.logsumexp(logits, axis=1) - jnp.diagonal(logits)
    return terms.sum() / jnp.maximum(patient_mask.sum(), 1)


def risk_label_loss(
    logits: Float[Array | np.ndarray, "instance 2"],
    label: Int[Array | np.ndarray, " instance"],
    weight: Float[Array | np.ndarray, " instance"],
) -> Float[Array, ""]:
    """Returns the mean of `weight` times the cross-entropy of `label` (eq. 11); 1 is high risk."""
    logits = _validate_array("logits", logits, "floating-point", ("instance", 2))
    label = _validate_array("label", label, "integer", (len(logits),))
    weight = _validate_array("weight", weight, "real", (len(logits),))
    return jnp.mean(weight * optax.softmax_cross_entropy_with_integer_labels(logits, label))


def anchor_loss(parameters: Any, anchor: Any) -> Float[Array, ""]:
    """Returns the Euclidean distance between two pytrees (eq. 9), with gradient 0 at distance 0."""

    def compute_squared_distance(parameter: jax.Array, anchor_leaf: jax.Array) -> jax.Array:
        anchor_leaf = _validate_array("anchor", anchor_leaf, "real", jnp.shape(parameter))
        return jnp.sum((parameter - anchor_leaf) ** 2)

    leaf_distances = jax.tree.leaves(jax.tree.map(compute_squared_distance, parameters, anchor))
    squared_distance = sum(leaf_distances, jnp.zeros(()))
    is_positive = squared_distance > 0
    return jnp.where(is_positive, jnp.sqrt(jnp.where(is_positive, squared_distance, 1)), 0)


def sparsity_loss(matrices: Any) -> Float[Array, ""]:
    """Returns the L1 norm of a pytree: the sum of all absolute values (eq. 14)."""
    return sum((jnp.abs(matrix).sum() for matrix in jax.tree.leaves(matrices)), jnp.zeros(()))


def _validate_array(name: str, value: Any, kind: str, shape: tuple[int | str, ...]) -> jax.Array:
    """Returns `value` as a JAX array. A string in `shape` names an axis of any length."""
    array = jnp.asarray(value)
    if array.ndim != len(shape) or any(
        isinstance(expected, int) and actual != expected
        for actual, expected in zip(array.shape, shape, strict=True)
    ):
        expected_shape = str(shape).replace("'", "")
        raise ValueError(f"`{name}` has shape {array.shape}; expected {expected_shape}.")
    if not jnp.isdtype(array.dtype, _DTYPE_KINDS[kind]):
        raise ValueError(f"`{name}` has dtype {array.dtype}; expected {kind} values.")
    return array


def _resolve_mask(where: Any, patient_count: int) -> jax.Array:
    if where is None:
        return jnp.ones(patient_count, bool)
    return _validate_array("where", where, "boolean", (patient_count,))
