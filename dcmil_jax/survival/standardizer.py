"""Standardization of instance features."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.errors import InputError
from dcmil_jax.runtime.threads import map_in_threads

_MOMENT_BATCH_SIZE = 4096
_MIN_RELATIVE_STD = 0.1
"""A feature is nearly constant if its SD is below this fraction of the median feature's."""
_MAX_Z_SCORE = 10
_MAX_RANGE_FACTOR = 2
"""A value may be this many times farther from the mean than any training value."""
_OVERFLOW_Z_SCORE = 1e6
"""No plausible feature reaches this value, and no network overflows float32 below it."""
_MAX_STD = np.sqrt(np.finfo(np.float32).max)


class FeatureStandardizer(NamedTuple):
    """Clips each feature to `mean` ± `max_deviation`, subtracts `mean`, and divides by `std`.

    Clipping bounds the effect of one feature on its own bag's risk. It also prevents overflow,
    which would reach the other bags of a batch as 0 * inf.
    """

    mean: Any
    std: Any
    max_deviation: Any

    @classmethod
    def from_bags(cls, bags: BagDataset) -> Self:
        """Computes the statistics over all instances of the distinct bags in `bags`."""
        root_indices = np.unique(bags.root_indices)
        statistics = bags.memoize_on_root(_compute_statistics)[root_indices]
        means, variances, minima, maxima = statistics.swapaxes(0, 1)
        lengths = bags.root.lengths[root_indices]
        weights = lengths / lengths.sum()
        with np.errstate(invalid="ignore"):  # `from_statistics` rejects the result.
            mean = weights @ means
            std = np.sqrt(weights @ (variances + (means - mean) ** 2))
        standardizer = cls.from_statistics(mean, std, minima.min(0), maxima.max(0))
        return cls(*(array.astype(np.float32) for array in standardizer))

    @classmethod
    def from_statistics(
        cls, mean: np.ndarray, std: np.ndarray, minimum: np.ndarray, maximum: np.ndarray
    ) -> Self:
        """Takes each feature's statistics over the training data.

        A nearly constant feature is amplified at most until its training values span ±1. A
        constant feature becomes 0, whatever its later values.
        """
        if not (is_valid := std < _MAX_STD).all():
            raise InputError(
                f"{np.sum(~is_valid)} of {len(std)} feature columns have training values that "
                f"are NaN or too large to standardize (first: column {is_valid.argmin()}). "
                "Encode the slides with such values again, or move their files out."
            )
        median_std = np.median(std)
        is_constant = std <= 1e-6 * np.maximum(np.abs(mean), median_std)  # Up to rounding error.
        observed_deviation = np.where(is_constant, 0, np.maximum(maximum - mean, mean - minimum))
        min_std = np.minimum(_MIN_RELATIVE_STD * median_std, observed_deviation)
        std = np.where(is_constant, 1, np.maximum(std, min_std))
        max_deviation = np.minimum(_MAX_RANGE_FACTOR * observed_deviation, _MAX_Z_SCORE * std)
        return cls(mean, std, max_deviation)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Reads a model's state. Without `max_deviation`, clips only to prevent overflow."""
        max_deviation = state.get("max_deviation", _OVERFLOW_Z_SCORE * state["std"])
        return cls(state["mean"], state["std"], max_deviation)

    def __call__(self, features: Any) -> Any:
        deviations = (features - self.mean).clip(-self.max_deviation, self.max_deviation)
        return deviations * (1 / self.std)


def _compute_statistics(bags: BagDataset) -> np.ndarray:
    """Returns (bag, 4, feature): each bag's mean, variance, minimum and maximum."""

    @np.errstate(over="ignore", invalid="ignore")  # Only training bags must be finite.
    def compute_bag_statistics(bag_index: int) -> np.ndarray:
        bag = bags.read_bag(bag_index)
        # Subtracting one of the bag's instances keeps the float32 sums accurate.
        origin, sums = bag[0].astype(np.float32), np.zeros((2, bags.feature_dim))
        for start in range(0, len(bag), _MOMENT_BATCH_SIZE):
            shifted = bag[start : start + _MOMENT_BATCH_SIZE] - origin
            sums += shifted.sum(0), np.einsum("if,if->f", shifted, shifted)
        shifted_mean, mean_square = sums / len(bag)
        variance = np.maximum(mean_square - shifted_mean**2, 0)
        return np.stack([origin + shifted_mean, variance, bag.min(0), bag.max(0)])

    indices = range(len(bags))
    return np.stack(list(map_in_threads(compute_bag_statistics, indices, bags.reader_thread_count)))
