"""A statistic with its uncertainty, or the reason why it is not estimable."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

Z95 = float(special.ndtri(0.975))
"""The normal quantile of a two-sided 95% interval."""
CROSS_VALIDATION_INFLATION = 2.0
"""The factor on the sampling variance of a statistic of cross-validated risks.

A patient's outcome enters such a statistic twice: as a held-out outcome, and through the risks of
the other folds. Without signal, the two contributions are equal and perfectly correlated.
"""
_TOLERANCE = 1e-9


class NotEstimableError(Exception):
    """The statistic is undefined for these patients. The message is a `reason` in metrics.json."""


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A statistic of one set of patients."""

    value: float
    influence: NDArray
    """Each patient's influence on `value`. For a mean of x, that is (x - mean) / len(x)."""

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference. Both must be of the same patients, in the same order."""
        return Estimate(self.value - other.value, self.influence - other.influence)


@dataclasses.dataclass(frozen=True)
class ValueRange:
    """The bounds of a statistic, and its value under the null hypothesis if it has one."""

    low: float
    high: float
    null_value: float | None


CONCORDANCE_RANGE = ValueRange(0.0, 1.0, null_value=0.5)
DIFFERENCE_RANGE = ValueRange(-1.0, 1.0, null_value=0.0)
BRIER_RANGE = ValueRange(0.0, 1.0, null_value=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """A statistic, its 95% interval and its two-sided p-value. `reason` explains a None.

    The field names are keys of metrics.json.
    """

    mean: float | None = None
    std: float | None = None
    folds: tuple[float | None, ...] = ()
    low: float | None = None
    high: float | None = None
    p: float | None = None
    reason: str | None = None

    @classmethod
    def from_variance(cls, value: float, variance: float, value_range: ValueRange) -> Self:
        """Uses the normal approximation, and clips the interval to `value_range`."""
        standard_error = float(np.sqrt(variance))
        null_value = value_range.null_value
        if standard_error < _TOLERANCE:
            if null_value is not None and abs(value - null_value) < _TOLERANCE:
                return cls(mean=value, low=value, high=value, p=1.0)
            return cls(mean=value, reason="no interval, since it does not vary between patients")
        z_score = None if null_value is None else (value - null_value) / standard_error
        return cls(
            mean=value,
            low=max(value_range.low, value - Z95 * standard_error),
            high=min(value_range.high, value + Z95 * standard_error),
            p=None if z_score is None else compute_two_sided_p(z_score),
        )

    def __str__(self) -> str:
        return format_interval(self.mean, self.low, self.high, self.reason)


def compute_two_sided_p(z_score: float) -> float:
    return float(2 * special.ndtr(-abs(z_score)))


def format_interval(
    value: float | None,
    low: float | None,
    high: float | None,
    reason: str | None,
    decimal_count: int = 3,
) -> str:
    """Returns text such as "0.650 (0.580 to 0.720)", followed by `reason` if there is one."""
    if value is None:
        return f"not estimable: {reason}"
    interval = None if low is None else f"{low:.{decimal_count}f} to {high:.{decimal_count}f}"
    details = "; ".join(filter(None, [interval, reason]))
    return f"{value:.{decimal_count}f} ({details})"


def format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
