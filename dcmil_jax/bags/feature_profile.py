"""Aggregates of the training features, and checks of a new slide against them.

Every check reports only a clear mismatch, so that slides of another hospital or stain pass.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dcmil_jax.bags.feature_files import FeatureFile, map_with_progress
from dcmil_jax.errors import InputError

_MAX_SLIDE_SAMPLE_SIZE = 512
_MAX_COHORT_SAMPLE_SIZE = 8192
_MIN_SLIDE_COUNT = 10
"""With fewer training slides, only the magnitude of the values is checked."""

_EXTREME_VALUE_FACTOR = 30
# Factors by which a slide's magnitude may lie outside `magnitude_range`.
_NORMALIZATION_TOLERANCE = 1.25  # Only one of the slide and the training features is L2-normalized.
_RESCALING_TOLERANCE = 3.0  # The spread between instances changed with the magnitude.
_SHIFT_TOLERANCE = 10.0
_NARROW_TOLERANCE = 30.0  # There are fewer than `_MIN_WIDE_FEATURE_DIM` columns.
_SPREAD_FACTOR = 1.5
_MIN_WIDE_FEATURE_DIM = 32
"""With fewer columns, a stain shift cannot be distinguished from another extractor."""

_MIN_SUBSPACE_FEATURE_DIM = 64
_MAX_COMPONENT_COUNT = 64
_MIN_INSTANCES_PER_COMPONENT = 8
"""Keeps the subspace far too small to span the training instances, which would identify them."""
_MIN_EXCESS_EXPLAINED_FRACTION = 0.25
_EXPLAINED_THRESHOLD_WEIGHT = 0.45
"""Interpolates from the explained fraction of random vectors (0) to that of held-out slides (1)."""

_MIN_TRAINING_MEAN_CORRELATION = 0.7
_MAX_MISMATCH_MEAN_CORRELATION = 0.4
_MIN_SLOPE_Z_SCORE = 3.5


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureProfile:
    """The distribution of the training features. It holds no value of a single patient."""

    max_absolute_value: float
    """A larger value is extreme."""
    magnitude_range: np.ndarray
    """The 5th and 95th percentiles of the slides' magnitudes."""
    spread: float
    """The median of the slides' spreads, or 0 if no slide has two distinct instances."""
    is_l2_normalized: bool
    mean: np.ndarray
    """(feature,)"""
    has_stable_mean: bool
    """Whether the column means of nearly every slide correlate with `mean`."""
    components: np.ndarray
    """(feature, component): an orthonormal basis of the principal subspace."""
    min_explained_fraction: float
    """Of a slide's variance, by `components`. 0 if the subspace does not generalize."""

    @classmethod
    def from_patients(
        cls,
        patients: Sequence[Sequence[FeatureFile]],
        thread_count: int,
        read_file: Callable[[FeatureFile], np.ndarray] = FeatureFile.read,
    ) -> Self:
        """Calls `read_file` once a file, and keeps at most 8,192 instances (or 2 a slide)."""
        indexed_files = [
            (patient_index, file)
            for patient_index, files in enumerate(patients)
            for file in files
            if file.instance_count
        ]
        if not indexed_files:
            raise InputError(f"None of the {len(patients)} patients has an instance to profile.")
        patient_indices, files = zip(*indexed_files, strict=True)
        sample_size = max(2, _MAX_COHORT_SAMPLE_SIZE // len(files))

        def summarize_file(file: FeatureFile) -> tuple[_SlideStatistics, np.ndarray]:
            instances = _sample_instances(read_file(file), _MAX_SLIDE_SAMPLE_SIZE)
            return _compute_statistics(instances), _sample_instances(instances, sample_size)

        summaries = map_with_progress(summarize_file, files, thread_count, "checking")
        slides, samples = zip(*summaries, strict=True)
        max_absolute_value = _EXTREME_VALUE_FACTOR * _compute_percentile(
            [slide.max_absolute_value for slide in slides if slide.max_absolute_value], 90
        )
        # An extreme instance in one training file must not reach the aggregates.
        inliers = [sample[np.abs(sample).max(axis=1) <= max_absolute_value] for sample in samples]
        inliers_by_half: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
        for patient_index, sample in zip(patient_indices, inliers, strict=True):
            if len(sample):
                inliers_by_half[patient_index % 2].append(sample)
        inliers = [*inliers_by_half[0], *inliers_by_half[1]]
        slide_means = [sample.mean(axis=0, dtype=np.float64) for sample in inliers]
        mean = np.mean(slide_means, axis=0)
        mean_correlations = [_compute_correlation(means, mean) for means in slide_means]
        components, min_explained_fraction = _fit_validated_subspace(inliers_by_half, mean)
        magnitudes = [slide.magnitude for slide in slides]
        return cls(
            max_absolute_value=max_absolute_value,
            magnitude_range=np.array([_compute_percentile(magnitudes, q) for q in (5, 95)]),
            spread=_compute_percentile([slide.spread for slide in slides if slide.spread], 50),
            is_l2_normalized=all(slide.is_l2_normalized for slide in slides),
            mean=mean.astype(np.float32),
            has_stable_mean=len(inliers) >= _MIN_SLIDE_COUNT
            and _compute_percentile(mean_correlations, 5) >= _MIN_TRAINING_MEAN_CORRELATION,
            components=components,
            min_explained_fraction=min_explained_fraction,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns one non-empty array a field."""
        return {name: np.asarray(value) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Reverses `to_arrays`."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(cls):
            array = np.asarray(arrays[field.name])
            values[field.name] = array if array.ndim else array.item()
        return cls(**values)

    def diagnose_features(self, features: np.ndarray) -> str | None:
        """Returns why one slide's (instance, feature) array is a clear mismatch, or None."""
        if not len(features):
            return None
        if features.shape[1] != len(self.mean):
            return f"{features.shape[1]} columns, and the training features have {len(self.mean)}"
        # The negated comparison also selects NaN.
        row_maxima = np.abs(features).max(axis=1).astype(np.float64)
        extreme_indices = np.flatnonzero(~(row_maxima <= self.max_absolute_value))
        instances = _sample_instances(features, _MAX_SLIDE_SAMPLE_SIZE)
        if np.isfinite(row_maxima).all() and (reason := self._diagnose_scale(instances)):
            return reason
        if len(extreme_indices):
            return (
                f"extreme values in {len(extreme_indices)} of {len(features)} rows (first: row "
                f"{extreme_indices[0]}, absolute value {row_maxima[extreme_indices[0]]:.3g}; "
                f"the training features allow {self.max_absolute_value:.3g})"
            )
        if self.min_explained_fraction:
            return self._diagnose_covariance(instances)
        return self._diagnose_column_means(instances)

    def _diagnose_scale(self, instances: np.ndarray) -> str | None:
        slide = _compute_statistics(instances)
        if not slide.magnitude and len(self.mean) < _MIN_WIDE_FEATURE_DIM:
            return None  # A stain shift can deactivate all units of a narrow ReLU layer.
        min_magnitude, max_magnitude = self.magnitude_range
        tolerance = self._select_scale_tolerance(slide, len(instances))
        if min_magnitude / tolerance <= slide.magnitude <= max_magnitude * tolerance:
            return None
        cause = ""
        if slide.is_l2_normalized != self.is_l2_normalized:
            subject = "these" if slide.is_l2_normalized else "the training"
            cause = f"; only {subject} features are L2-normalized"
        return (
            f"another scale than the training features (root mean square {slide.magnitude:.3g}, "
            f"expected {min_magnitude:.3g} to {max_magnitude:.3g}{cause})"
        )

    def _select_scale_tolerance(self, slide: "_SlideStatistics", instance_count: int) -> float:
        is_normalization_changed = slide.is_l2_normalized != self.is_l2_normalized
        if is_normalization_changed and instance_count > 1:  # One norm may be 1 by chance.
            return _NORMALIZATION_TOLERANCE
        if len(self.mean) < _MIN_WIDE_FEATURE_DIM:
            return _NARROW_TOLERANCE
        # A stain shift changes the magnitude alone. Rescaling changes the spread too.
        if slide.magnitude > self.magnitude_range[1]:
            is_rescaled = 0 < self.spread * _SPREAD_FACTOR < slide.spread
        else:
            is_rescaled = 0 < slide.spread * _SPREAD_FACTOR < self.spread
        return _RESCALING_TOLERANCE if is_rescaled or is_normalization_changed else _SHIFT_TOLERANCE

    def _diagnose_covariance(self, instances: np.ndarray) -> str | None:
        fraction = max(_compute_explained_fractions(instances, self.mean, self.components))
        if fraction >= self.min_explained_fraction:
            return None
        return (
            "another extractor or column order than the training features (their principal "
            f"components explain {fraction:.0%} of the variance, expected at least "
            f"{self.min_explained_fraction:.0%})"
        )

    def _diagnose_column_means(self, instances: np.ndarray) -> str | None:
        if not self.has_stable_mean or len(self.mean) < _MIN_WIDE_FEATURE_DIM:
            return None
        slide_mean = instances.mean(axis=0, dtype=np.float64)
        correlation = _compute_correlation(slide_mean, self.mean)
        # A shift lowers the correlation too, but the slope of `slide_mean` on `mean` stays near 1.
        std_ratio = slide_mean.std() / self.mean.std(dtype=np.float64)
        slope = correlation * std_ratio
        slope_error = std_ratio * math.sqrt(max(1 - correlation**2, 0) / len(self.mean))
        if (
            correlation > _MAX_MISMATCH_MEAN_CORRELATION
            or 1 - slope < _MIN_SLOPE_Z_SCORE * slope_error
        ):
            return None
        return (
            "another extractor or column order than the training features (the correlation of "
            f"the column means is {correlation:.2f}, expected above "
            f"{_MAX_MISMATCH_MEAN_CORRELATION})"
        )


class _SlideStatistics(NamedTuple):
    max_absolute_value: float
    magnitude: float
    """The median over instances of the root mean square of the non-zero values."""
    spread: float
    """The median over instances of the root mean square deviation from the slide's mean."""
    is_l2_normalized: bool


def compute_min_bag_size(bag_sizes: Sequence[int]) -> int:
    """Returns the smaller of a quarter of the smallest bag and a tenth of the median bag.

    Among bags of hundreds it is at least 2, unless a training bag has a single instance itself.
    """
    min_size, median_size = min(bag_sizes), np.median(bag_sizes)
    lower_bound = min(min_size, 2) if median_size >= 100 else 1
    return max(lower_bound, math.ceil(min(min_size / 4, median_size / 10)))


def _sample_instances(features: np.ndarray, max_count: int) -> np.ndarray:
    """Returns a copy of at most `max_count` evenly spaced instances."""
    return features[np.linspace(0, len(features) - 1, min(len(features), max_count), dtype=int)]


def _compute_statistics(instances: np.ndarray) -> _SlideStatistics:
    instances = instances.astype(np.float64)  # The square of any float32 fits in a float64.
    nonzero_counts = np.count_nonzero(instances, axis=1)
    if not nonzero_counts.any():
        return _SlideStatistics(0, 0, 0, False)
    norms = np.linalg.norm(instances, axis=1)[nonzero_counts > 0]
    deviation_norms = np.linalg.norm(instances - instances.mean(axis=0), axis=1)
    return _SlideStatistics(
        max_absolute_value=np.abs(instances).max(),
        magnitude=np.percentile(
            norms / np.sqrt(nonzero_counts[nonzero_counts > 0]), 50, method="lower"
        ),
        spread=np.median(deviation_norms) / math.sqrt(instances.shape[1]),
        is_l2_normalized=bool(np.abs(norms - 1).max() < 0.01),
    )


def _compute_percentile(values: Sequence[float], percent: float) -> float:
    """Returns 0 for no values. Rounds to 2 digits, so the result is no slide's exact value."""
    return float(f"{np.percentile(values, percent, method='lower'):.2g}") if values else 0.0


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Returns Pearson's correlation, or 0 if a vector is constant."""
    vectors = np.array([first, second], np.float64)
    directions = _normalize_rows(vectors - vectors.mean(axis=1, keepdims=True))
    return float(directions[0] @ directions[1]) if len(directions) == 2 else 0.0


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Returns the non-zero rows of float64 `vectors` as float32 unit vectors."""
    norms = np.linalg.norm(vectors, axis=1)
    return (vectors[norms > 0] / norms[norms > 0, None]).astype(np.float32)


def _compute_explained_fractions(
    instances: np.ndarray, mean: np.ndarray, components: np.ndarray
) -> list[float]:
    """Returns the fractions of variance within `components`, about `mean` and the slide's mean.

    The second is invariant to a shift, and is omitted if all instances are equal.
    """
    instances = instances.astype(np.float64)
    fractions = [
        float(np.square(directions @ components).sum(axis=1).mean())
        for center in (mean, instances.mean(axis=0))
        if len(directions := _normalize_rows(instances - center))
    ]
    return fractions or [1.0]


def _fit_subspace(samples: Sequence[np.ndarray], mean: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` principal directions by subspace iteration, which is linear in the input."""
    directions = np.concatenate([_normalize_rows(sample - mean) for sample in samples])
    basis = np.random.default_rng(0).standard_normal((len(mean), count), np.float32)
    for _ in range(6):
        basis = np.linalg.qr(directions.T @ (directions @ basis)).Q
    return basis


def _fit_validated_subspace(
    samples_by_half: tuple[list[np.ndarray], list[np.ndarray]], mean: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns `components` and `min_explained_fraction`, set by two-fold cross-validation."""
    first_half, second_half = samples_by_half
    feature_dim = len(mean)
    component_count = min(
        feature_dim // 4,
        _MAX_COMPONENT_COUNT,
        sum(map(len, first_half + second_half)) // _MIN_INSTANCES_PER_COMPONENT,
    )
    no_subspace = np.zeros((feature_dim, 1), np.float32), 0.0
    if (
        feature_dim < _MIN_SUBSPACE_FEATURE_DIM
        or 2 * min(map(len, samples_by_half)) < _MIN_SLIDE_COUNT
    ):
        return no_subspace
    held_out_fractions = []
    for train, held_out in ((first_half, second_half), (second_half, first_half)):
        components = _fit_subspace(train, mean, component_count)
        held_out_fractions += [
            min(_compute_explained_fractions(sample, mean, components)) for sample in held_out
        ]
    random_fraction = component_count / feature_dim
    excess_fraction = _compute_percentile(held_out_fractions, 10) - random_fraction
    if excess_fraction < _MIN_EXCESS_EXPLAINED_FRACTION:
        return no_subspace
    return (
        _fit_subspace(first_half + second_half, mean, component_count),
        random_fraction + _EXPLAINED_THRESHOLD_WEIGHT * excess_fraction,
    )
