"""The patients of a study, their slides and their folds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd

from dcmil_jax.clinical.cohort import Cohort
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.clinical.splits import Fold, create_folds, restrict_folds
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.config import CohortConfig, SplitConfig
from dcmil_jax.errors import InputError
from dcmil_jax.upstream_formats.split_workbooks import read_any_splits


@dataclasses.dataclass(frozen=True, kw_only=True)
class CohortSplits:
    patients: pd.DataFrame
    """patient_id,time_days,event,label,site, in the order of `slides_by_patient`."""
    slides_by_patient: dict[str, list[str]]
    folds: list[Fold]
    excluded: pd.DataFrame
    filtered_slide_count: int
    """The slides of patients outside `--where`."""
    config: SplitConfig
    """Describes `folds`, also where they were adopted from the features."""

    @property
    def slide_ids(self) -> list[str]:
        return [slide_id for slide_ids in self.slides_by_patient.values() for slide_id in slide_ids]

    def select_fold(self, fold_index: int | None) -> Self:
        """Returns these splits with only the fold of `--fold`, or with all folds for None."""
        if fold_index is None:
            return self
        if not (folds := [fold for fold in self.folds if fold.index == fold_index]):
            indices = format_values(fold.index for fold in self.folds)
            raise InputError(f"--fold={fold_index} is not one of the study's folds: {indices}.")
        return dataclasses.replace(self, folds=folds)

    def get_patient_indices(self, patient_ids: Sequence[str]) -> np.ndarray:
        return pd.Index(self.patients["patient_id"]).get_indexer(list(patient_ids))

    def get_risk_labels(self, patient_ids: Sequence[str]) -> np.ndarray:
        """Returns 1 for an event within the horizon, 0 for follow-up beyond it, and else -1."""
        labels = self.patients["label"].fillna(-1).to_numpy(np.int32)
        return labels[self.get_patient_indices(patient_ids)]


def split_patients(
    patients: pd.DataFrame, config: SplitConfig, cohort: Cohort | None = None
) -> tuple[list[Fold], pd.DataFrame]:
    """Draws the folds or reads `config.splits`. Also returns the excluded patients."""
    split_table = read_any_splits(config.splits) if config.splits else None
    return create_folds(patients, config, split_table, cohort)


@dataclasses.dataclass(frozen=True)
class CohortSplitter:
    cohort: Cohort
    cohort_config: CohortConfig
    split_config: SplitConfig

    def create_splits(
        self,
        slide_ids: Sequence[str],
        failures: Mapping[str, str],
        required_folds: Sequence[Fold] | None = None,
    ) -> CohortSplits:
        """Matches slides to patients, and splits those unless there are `required_folds`."""
        matching = match_slides(slide_ids, self.cohort, self.cohort_config, failures)
        if required_folds is None:
            folds, excluded = split_patients(matching.patients, self.split_config, self.cohort)
        else:
            folds, excluded = restrict_folds(required_folds, matching.patients)
        patients = matching.patients[~matching.patients["patient_id"].isin(excluded["patient_id"])]
        return CohortSplits(
            patients=patients.reset_index(drop=True),
            slides_by_patient={
                patient_id: matching.slides_by_patient[patient_id]
                for patient_id in patients["patient_id"]
            },
            folds=folds,
            excluded=pd.concat([matching.excluded, excluded], ignore_index=True),
            filtered_slide_count=matching.filtered_slide_count,
            config=self.split_config,
        )


def select_matched_slides(
    slide_ids: Sequence[str], cohort: Cohort | None, config: CohortConfig
) -> list[str]:
    """Returns those of `slide_ids` that belong to a patient and are of an accepted type."""
    slides_by_patient = match_slides(slide_ids, cohort, config).slides_by_patient
    return [
        slide_id for patient_slides in slides_by_patient.values() for slide_id in patient_slides
    ]
