"""The metrics that are computed fold by fold.

Each entry of `METRICS` becomes a key of metrics.json, a row of the report's table of metrics, a
column of its table of folds, and a phrase in its Methods. Statistics that pool the folds or need
a calibrator are plain functions in the other modules.
"""

import dataclasses
import functools
from collections.abc import Callable

import pandas as pd

from dcmil_jax.evaluation.concordance import compute_auc, compute_harrell_c, compute_uno_c
from dcmil_jax.evaluation.estimates import CONCORDANCE_RANGE, Estimate, Summary, ValueRange
from dcmil_jax.evaluation.folds import ScoredFolds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metric:
    """A statistic of one fold's test patients. In its texts, {horizon} becomes "3 years"."""

    key: str
    """The key in metrics.json."""
    label: str
    """The name in the report's tables."""
    compute: Callable[[pd.DataFrame, float], Estimate]
    """Takes the test rows (risk, time_days, event, censoring_weight) and the horizon in days.

    It raises NotEstimableError if the metric is undefined for those rows.
    """
    description: str | None = None
    """The noun phrase in the report's Methods. Default: `label`."""
    value_range: ValueRange = CONCORDANCE_RANGE
    """Bounds the interval, and gives the null value of the test."""

    def summarize_folds(self, folds: ScoredFolds, horizon_days: float) -> Summary:
        """Returns the mean over `folds`, with its corrected interval."""
        return folds.summarize_statistic(
            lambda fold: self.compute(fold.test, horizon_days), self.value_range
        )

    def format_label(self, horizon_text: str) -> str:
        return self.label.replace("{horizon}", horizon_text)

    def format_description(self, horizon_text: str) -> str:
        return (self.description or self.label).replace("{horizon}", horizon_text)


METRICS = [
    Metric(key="c_index", label="Harrell's C", compute=lambda rows, _: compute_harrell_c(rows)),
    Metric(
        key="auc",
        label="AUC at {horizon}, censoring-weighted",
        compute=compute_auc,
        description="the cumulative/dynamic AUC at {horizon}",
    ),
    Metric(
        key="auc_known_labels",
        label="AUC at {horizon}, patients of known label",
        compute=functools.partial(compute_auc, is_weighted=False),
        description="the AUC among patients whose status at {horizon} was known",
    ),
    Metric(
        key="uno_c",
        label="Uno's C, up to {horizon}",
        compute=compute_uno_c,
        description="Uno's C up to {horizon}",
    ),
]
