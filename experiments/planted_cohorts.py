"""Synthetic cohorts of large bags, in which only a rare lesion carries the outcome's signal.

An instance is its tissue type's prototype, plus an offset of the patient, plus unit noise. The
lesion is one more type, at random positions in 1 to 3% of a bag's rows, and its instances are
shifted along one direction in proportion to the log hazard. In a bag's mean, the patient's offset
is larger than that shift.
"""

import dataclasses
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

_TISSUE_TYPE_COUNT = 8
_LESION_FRACTION_RANGE = (0.01, 0.03)
_PROTOTYPE_SD = 0.7
_LESION_PROTOTYPE_SD = 1.5
_GRADE_SD = 1.0
"""Each feature's shift in a lesion, for a grade one SD above the mean."""
_PATIENT_OFFSET_SD = 0.2
_LOG_HAZARD_PER_GRADE = 1.5
_NOISE_VALUE_COUNT = 2**26
"""Rows of noise are drawn from a table of this size, because 12 GB of new noise takes minutes."""


@dataclasses.dataclass(frozen=True)
class PlantedCohort:
    patient_count: int
    instance_count_range: tuple[int, int]
    feature_dim: int

    def write(self, directory: Path, seed: int, patient_seed: int = 0) -> None:
        """Writes `clinical.csv`, and one float16 file a patient in `features/`.

        Another `patient_seed` gives other patients with the same tissue types and lesion.
        """
        rng, feature_dim = np.random.default_rng(seed), self.feature_dim
        prototypes = _PROTOTYPE_SD * rng.standard_normal((_TISSUE_TYPE_COUNT, feature_dim))
        lesion_prototype, grade_direction = rng.standard_normal((2, feature_dim))
        rng = np.random.default_rng([seed, 1, patient_seed])
        noise_count = min(
            _NOISE_VALUE_COUNT // feature_dim, self.patient_count * self.instance_count_range[1]
        )
        noise = rng.standard_normal((noise_count, feature_dim), np.float32)
        grades = rng.standard_normal(self.patient_count)
        patient_ids = [f"P{index:04}" for index in range(self.patient_count)]
        (directory / "features").mkdir(parents=True, exist_ok=True)
        for patient_id, grade in zip(patient_ids, grades, strict=True):
            count = rng.integers(*self.instance_count_range, endpoint=True)
            types = rng.choice(len(prototypes), count, p=rng.dirichlet([2] * len(prototypes)))
            lesion_count = round(count * rng.uniform(*_LESION_FRACTION_RANGE))
            types[rng.choice(count, lesion_count, replace=False)] = len(prototypes)
            lesion = _LESION_PROTOTYPE_SD * lesion_prototype + _GRADE_SD * grade * grade_direction
            offset = _PATIENT_OFFSET_SD * rng.standard_normal(feature_dim)
            features = noise[rng.choice(noise_count, count, replace=False)]
            features += (np.vstack([prototypes, lesion]) + offset).astype(np.float32)[types]
            with h5py.File(directory / "features" / f"{patient_id}.h5", "w") as file:
                file["features"] = features.astype(np.float16)
                file["coords"] = 256 * np.stack(np.divmod(np.arange(count), 128), axis=1)
        event_days = rng.exponential(1000 * np.exp(-_LOG_HAZARD_PER_GRADE * grades))
        censoring_days = rng.uniform(500, 5000, self.patient_count)
        columns = {
            "patient_id": patient_ids,
            "time_days": np.ceil(np.minimum(event_days, censoring_days)),
            "event": (event_days <= censoring_days).astype(int),
            "true_log_hazard": _LOG_HAZARD_PER_GRADE * grades,
        }
        pd.DataFrame(columns).to_csv(directory / "clinical.csv", index=False)
