"""Checks that a study's files are distinct and sane, and that new input resembles them."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from dcmil_jax.bags.feature_files import FeatureFile, merge_origins, validate_origin
from dcmil_jax.bags.feature_profile import FeatureProfile, compute_min_bag_size
from dcmil_jax.errors import InputError
from dcmil_jax.runtime.threads import map_in_threads

logger = logging.getLogger(__name__)

_MAX_SCALE_GAP = 4.0
"""The ratio between two files of adjacent magnitude that indicates different extractors."""
_MIN_SCALE_FEATURE_DIM = 32
"""With fewer columns, the signal alone can change a file's magnitude that much."""
_MAX_MISMATCHED_FRACTION = 0.5
"""Above this fraction of the slides, the input as a whole comes from another extractor."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputGuards:
    """What a model records of its training input. The defaults accept anything."""

    origin: Mapping[str, str] = dataclasses.field(default_factory=dict)
    profile: FeatureProfile | None = None
    """Only for features that no fingerprint identifies."""
    min_tile_count: int = 0

    @classmethod
    def from_patients(
        cls, patients: Sequence[Sequence[FeatureFile]], should_profile: bool, thread_count: int
    ) -> Self:
        """Raises an `InputError` for a mix of extractors, or for a file with extreme values."""
        files = [file for patient_files in patients for file in patient_files]
        origin = merge_origins(files)
        magnitudes: dict[Path, tuple[float, float]] = {}

        def read_file(file: FeatureFile) -> np.ndarray:
            features = file.read()
            magnitudes[file.path] = _compute_magnitudes(features)
            return features

        profile = None
        if should_profile:
            profile = FeatureProfile.from_patients(patients, thread_count, read_file)
            _validate_magnitudes(files, magnitudes, profile.max_absolute_value)
        min_tile_count = compute_min_bag_size(list(map(count_tiles, patients)))
        return cls(origin=origin, profile=profile, min_tile_count=min_tile_count)

    def find_mismatched_slides(
        self, files: Mapping[str, FeatureFile], thread_count: int
    ) -> dict[str, str]:
        """Returns the reason for each slide that is unlike the training features.

        Raises an `InputError` if that is most slides, or if the files record another origin.
        """
        validate_origin(self.origin, merge_origins(files.values()))
        if (profile := self.profile) is None:
            return {}
        diagnoses = map_in_threads(
            lambda file: profile.diagnose_features(file.read()), files.values(), thread_count
        )
        reasons = {id_: reason for id_, reason in zip(files, diagnoses, strict=True) if reason}
        if not reasons:
            return {}
        slide_id, reason = next(iter(reasons.items()))
        message = (
            f"--features: {len(reasons)} of {len(files)} files do not match the model "
            f"(first: {files[slide_id].path}, with {reason})."
        )
        if len(reasons) > _MAX_MISMATCHED_FRACTION * len(files):
            raise InputError(f"{message} Extract the features as for training.")
        logger.warning("%s They are excluded.", message)
        return reasons

    def find_undersized_patients(self, tile_counts: Mapping[str, int]) -> list[str]:
        """Returns the patients who have far less tissue than any training patient."""
        patient_ids = [id_ for id_, count in tile_counts.items() if count < self.min_tile_count]
        if patient_ids:
            logger.warning(
                "%d of %d patients have fewer than %d tiles, far fewer than any training patient, "
                "so they get no risk group (first: %s).",
                len(patient_ids),
                len(tile_counts),
                self.min_tile_count,
                patient_ids[0],
            )
        return patient_ids


def count_tiles(files: Iterable[FeatureFile]) -> int:
    return sum(file.tile_count for file in files)


def find_duplicate_slides(
    slides_by_patient: Mapping[str, Sequence[str]], content_keys: Mapping[str, str | None]
) -> dict[str, str]:
    """Returns an exclusion reason for each repeated slide of one patient.

    Raises an `InputError` if two patients share a slide, which could be trained and tested on.
    """
    slides_by_key = collections.defaultdict(list)
    for patient_id, slide_ids in slides_by_patient.items():
        for slide_id in slide_ids:
            if key := content_keys[slide_id]:
                slides_by_key[key].append((patient_id, slide_id))
    reasons = {}
    for (first_patient, first_slide), *copies in slides_by_key.values():
        for patient_id, slide_id in copies:
            if patient_id != first_patient:
                raise InputError(
                    f"Slide {first_slide} of patient {first_patient} and slide {slide_id} of "
                    f"patient {patient_id} have identical content, so the same tissue could be "
                    "both trained and tested on. Replace or remove one of the two files."
                )
            reasons[slide_id] = "identical to another slide of this patient"
    return reasons


def _compute_magnitudes(features: np.ndarray) -> tuple[float, float]:
    """Returns the maximum and the mean of the absolute values, which must be finite."""
    values = np.abs(features)
    # Their bit patterns have the same order, and NumPy compares float16 slowly.
    maximum = values.view(f"u{values.itemsize}").max().view(values.dtype)
    return float(maximum), float(values.mean(dtype=np.float64))


def _validate_magnitudes(
    files: Sequence[FeatureFile], magnitudes: Mapping[Path, tuple[float, float]], limit: float
) -> None:
    """Rejects a file with a value above `limit`, and two groups of files at distinct scales."""
    maxima, means = np.array([magnitudes[file.path] for file in files]).T
    if len(extreme_indices := np.flatnonzero(maxima > limit)):
        index = extreme_indices[0]
        raise InputError(
            f"--features: {len(extreme_indices)} of {len(files)} files have extreme values (first: "
            f"{files[index].path}, with {maxima[index]:.3g}, where the other files allow "
            f"{limit:.3g}). Encode those slides again, or remove the files."
        )
    order = np.argsort(means)
    gap_indices = np.flatnonzero(means[order[1:]] > _MAX_SCALE_GAP * means[order[:-1]])
    if len(gap_indices) and files[0].feature_dim >= _MIN_SCALE_FEATURE_DIM:
        small_count = gap_indices[0] + 1
        lower, upper = order[small_count - 1], order[small_count]
        raise InputError(
            f"--features: {small_count} files have a mean absolute value of at most "
            f"{means[lower]:.3g} (such as {files[lower].path}), and the other "
            f"{len(files) - small_count} of at least {means[upper]:.3g} (such as "
            f"{files[upper].path}). Encode all slides with one extractor, or remove one group."
        )
