"""Aalen-Johansen cumulative incidence. `rows` has time_days, and boolean event and competing."""

import numpy as np
import pandas as pd
from sksurv.nonparametric import cumulative_incidence_competing_risks

from dcmil_jax.evaluation.estimates import Summary
from dcmil_jax.evaluation.survival_curves import estimate_survival, fit_kaplan_meier

CAUSES = ("event", "competing")


def fit_cumulative_incidence(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns days,event,competing from day 0: the probability of each cause by that day."""
    if not _has_both_causes(rows):
        curve = fit_kaplan_meier(_merge_causes(rows))
        incidences = {cause: (1 - curve["survival"]) * rows[cause].any() for cause in CAUSES}
        return curve[["days"]].assign(**incidences)
    days, (_, event, competing) = cumulative_incidence_competing_risks(
        _encode_causes(rows), rows["time_days"].to_numpy()
    )
    columns = {"days": days, "event": event, "competing": competing}
    return pd.DataFrame({name: np.r_[0, values] for name, values in columns.items()})


def estimate_cumulative_incidence(rows: pd.DataFrame, horizon_days: float) -> dict[str, Summary]:
    """Returns the probability of each of `CAUSES` by `horizon_days`, with a log-log interval."""
    survival = estimate_survival(_merge_causes(rows), horizon_days)
    if np.isnan(survival.survival):
        return dict.fromkeys(CAUSES, Summary(reason=f"follow-up ends before day {horizon_days:g}"))
    # scikit-survival's variance takes memory quadratic in the number of distinct times.
    is_within_horizon = rows["time_days"] <= horizon_days
    rows = rows.assign(
        time_days=np.ceil(rows["time_days"].clip(upper=horizon_days)),
        **{cause: rows[cause] & is_within_horizon for cause in CAUSES},
    )
    if not _has_both_causes(rows):
        value, high, low = (1 - np.array(survival)).tolist()
        summaries = {
            True: Summary(mean=value, low=low, high=high),
            False: Summary(mean=0.0, reason="no interval, since no patient had it"),
        }
        return {cause: summaries[bool(rows[cause].any())] for cause in CAUSES}
    with np.errstate(divide="ignore", invalid="ignore"):
        _, incidences, limits = cumulative_incidence_competing_risks(
            _encode_causes(rows),
            rows["time_days"].to_numpy(),
            conf_type="log-log",
            # The former is R's. It is undefined if no patient remains at risk.
            var_type="Dinse_Approx" if survival.survival else "Aalen",
        )
    return {
        cause: Summary(mean=float(value), low=float(low), high=float(high))
        if np.isfinite([low, high]).all()
        else Summary(mean=float(value), reason="no interval, since no patient remains at risk")
        for cause, value, (low, high) in zip(
            CAUSES, incidences[1:, -1], limits[1:, :, -1], strict=True
        )
    }


def _has_both_causes(rows: pd.DataFrame) -> bool:
    return all(rows[cause].any() for cause in CAUSES)


def _merge_causes(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(event=rows["event"] | rows["competing"])


def _encode_causes(rows: pd.DataFrame) -> np.ndarray:
    return rows["event"].to_numpy(int) + 2 * rows["competing"].to_numpy(int)
