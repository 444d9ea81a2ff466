import jax
import numpy as np
import pytest
from sksurv.metrics import concordance_index_censored

from dcmil_jax.models import Outcomes
from dcmil_jax.survival.steps import compute_c_index


def test_c_index_equals_scikit_survival_with_ties():
    rng = np.random.default_rng(0)
    risk, time = rng.integers(6, size=(2, 50)).astype("f4")
    event, mask = rng.random((2, 50)) < 0.7
    expected = concordance_index_censored(event[mask], time[mask], risk[mask])[0]
    actual = jax.jit(compute_c_index)(risk, Outcomes(time, event, None), where=mask)
    assert actual == pytest.approx(expected)
