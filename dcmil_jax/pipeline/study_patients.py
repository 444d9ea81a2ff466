"""The patients of a model's study: by id beside the model, and by file content within it."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Self

import pandas as pd

from dcmil_jax.clinical import barcodes
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.runtime import files

ContentKeys = Mapping[str, Collection[str]]
"""For each slide id, hashes of the content of its slide file and of its feature files."""
TrainingOverlap = Literal["none", "unknown", "likely", "known"]


class StudyRole(NamedTuple):
    is_training: bool
    """Whether the patient's outcome was used to fit any fold."""
    test_folds: Sequence[int]


_INHERITED_ROLE = StudyRole(is_training=True, test_folds=())


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyPatients:
    folds: Sequence[Fold] = ()
    """Private, like `slides_by_patient`. Empty if the study's own files are not available."""
    slides_by_patient: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    inherited_ids: Sequence[str] = ()
    """Private: the known training patients of the model of `--start_from`."""
    lacks_inherited_ids: bool = False
    """Whether that model may have had others."""
    roles_by_content: Mapping[str, StudyRole] = dataclasses.field(default_factory=dict)
    """Published with the model. A content key reveals nothing to someone without the file."""
    may_include_tcga: bool = True
    """Published. The authors' checkpoints, whose patients are unknown, were trained on TCGA."""

    @classmethod
    def from_study(
        cls,
        folds: Sequence[Fold],
        slides_by_patient: Mapping[str, Sequence[str]],
        content_keys: ContentKeys,
    ) -> Self:
        roles = _get_roles_by_patient(folds)
        roles_by_content = {
            key: roles[patient_id]
            for patient_id, slide_ids in slides_by_patient.items()
            for slide_id in slide_ids
            for key in content_keys.get(slide_id, ())
        }
        return cls(
            folds=folds,
            slides_by_patient=slides_by_patient,
            # Sorted by key, so that the order links no files to each other or to an id.
            roles_by_content=dict(sorted(roles_by_content.items())),
            may_include_tcga=any(map(_has_barcode, slides_by_patient.items())),
        )

    @property
    def has_all_ids(self) -> bool:
        return bool(self.folds) and not self.lacks_inherited_ids

    def inherit_patients(self, source: "StudyPatients") -> Self:
        """Adds the training patients of a model that this one started from."""
        inherited_roles = {
            key: _INHERITED_ROLE
            for key, role in source.roles_by_content.items()
            if role.is_training
        }
        ids = [id_ for id_, role in source._get_roles_by_id().items() if role.is_training]
        return dataclasses.replace(
            self,
            inherited_ids=sorted(ids),
            lacks_inherited_ids=not source.has_all_ids,
            roles_by_content=dict(sorted({**inherited_roles, **self.roles_by_content}.items())),
            may_include_tcga=self.may_include_tcga or source.may_include_tcga,
        )

    def _get_roles_by_id(self) -> dict[str, StudyRole]:
        inherited_roles = dict.fromkeys(self.inherited_ids, _INHERITED_ROLE)
        return inherited_roles | _get_roles_by_patient(self.folds)

    def get_patients_by_slide(self) -> dict[str, str]:
        return {
            slide_id: patient_id
            for patient_id, slide_ids in self.slides_by_patient.items()
            for slide_id in slide_ids
        }

    def find_roles(
        self,
        slides_by_patient: Mapping[str, Sequence[str]],
        content_keys: ContentKeys,
        should_match_ids: bool,
    ) -> dict[str, StudyRole]:
        """Returns the role of each patient who is recognized by a file's content or by an id."""
        roles_by_id = self._get_roles_by_id() if should_match_ids else {}
        patients_by_slide, roles = self.get_patients_by_slide(), {}
        for patient_id, slide_ids in slides_by_patient.items():
            keys = (key for slide_id in slide_ids for key in content_keys.get(slide_id, ()))
            # Imported splits may list slides in place of patients.
            study_ids = [patient_id, *(patients_by_slide.get(id_, id_) for id_ in slide_ids)]
            candidates = [*map(self.roles_by_content.get, keys), *map(roles_by_id.get, study_ids)]
            if matches := [role for role in candidates if role]:
                test_folds = set(matches[0].test_folds).intersection(
                    *(m.test_folds for m in matches)
                )
                roles[patient_id] = StudyRole(
                    any(m.is_training for m in matches), sorted(test_folds)
                )
        return roles

    def flag_training_patients(
        self,
        slides_by_patient: Mapping[str, Sequence[str]],
        content_keys: ContentKeys,
        are_new_patients: bool,
    ) -> pd.Series:
        """Returns `seen_in_training` by patient id: true, false, or NA if it cannot be known.

        Without ids, an unrecognized file may still be another slide of a training patient.
        """
        roles = self.find_roles(slides_by_patient, content_keys, not are_new_patients)
        default = False if self.has_all_ids or are_new_patients else pd.NA
        values = [roles[id_].is_training if id_ in roles else default for id_ in slides_by_patient]
        return pd.Series(values, index=list(slides_by_patient), dtype="boolean")

    def classify_overlap(
        self, is_training: pd.Series, slides_by_patient: Mapping[str, Sequence[str]]
    ) -> TrainingOverlap:
        """Summarizes the result of `flag_training_patients`."""
        if is_training.any():
            return "known"
        unknown_ids = is_training.index[is_training.isna()]
        if self.may_include_tcga and any(
            _has_barcode((patient_id, slides_by_patient[patient_id])) for patient_id in unknown_ids
        ):
            return "likely"
        return "unknown" if len(unknown_ids) else "none"


def hash_content_keys(content_keys: ContentKeys) -> str:
    return files.compute_cache_key({id_: sorted(keys) for id_, keys in content_keys.items()})


def _get_roles_by_patient(folds: Sequence[Fold]) -> dict[str, StudyRole]:
    training_ids = {patient_id for fold in folds for patient_id in fold.train + fold.validation}
    test_folds: dict[str, list[int]] = {patient_id: [] for patient_id in training_ids}
    for fold in folds:
        for patient_id in fold.test:
            test_folds.setdefault(patient_id, []).append(fold.index)
    return {id_: StudyRole(id_ in training_ids, indices) for id_, indices in test_folds.items()}


def _has_barcode(patient: tuple[str, Sequence[str]]) -> bool:
    patient_id, slide_ids = patient
    return any(map(barcodes.parse_site, [patient_id, *slide_ids]))
