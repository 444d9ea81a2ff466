"""Censored exponential event times with a known survival probability."""

import numpy as np
import pandas as pd

from dcmil_jax.clinical.cohort import compute_risk_labels

HORIZON_DAYS = 1095.0
_BASELINE_SURVIVAL = 0.7
"""The probability of no event by `HORIZON_DAYS`, at a log hazard of 0."""
_CENSORING_RANGE_DAYS = (200, 2800)


def compute_true_survival(log_hazards: np.ndarray) -> np.ndarray:
    """Returns each patient's probability of no event by `HORIZON_DAYS`."""
    return _BASELINE_SURVIVAL ** np.exp(log_hazards)


def simulate_outcomes(log_hazards: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Returns time_days,event,label. At a log hazard of 0, 37% of patients have an event."""
    event_days = rng.exponential(-HORIZON_DAYS / np.log(compute_true_survival(log_hazards)))
    censoring_days = rng.uniform(*_CENSORING_RANGE_DAYS, len(log_hazards))
    time_days = pd.Series(np.ceil(np.minimum(event_days, censoring_days)))
    event = pd.Series(event_days <= censoring_days)
    label = compute_risk_labels(time_days, event, HORIZON_DAYS)
    return pd.DataFrame({"time_days": time_days, "event": event, "label": label})
