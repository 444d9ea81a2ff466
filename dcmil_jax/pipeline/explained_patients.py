"""The patient of each slide, and the folds that explain that patient."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence

from dcmil_jax.pipeline.study_patients import ContentKeys, StudyPatients

HELD_OUT, NEW_PATIENT, NEVER_HELD_OUT = "held out", "new patient", "never held out"


@dataclasses.dataclass(frozen=True)
class ExplainedPatient:
    patient_id: str
    slide_ids: tuple[str, ...]
    folds: tuple[int, ...]
    basis: str
    """The reason for `folds`: `HELD_OUT`, `NEW_PATIENT` or `NEVER_HELD_OUT`."""

    def format_folds(self) -> str:
        noun = "fold" if len(self.folds) == 1 else "folds"
        return f"{self.basis}, {noun} {', '.join(map(str, self.folds))}"


def assign_folds(
    study_patients: StudyPatients,
    slides_by_patient: Mapping[str, Sequence[str]],
    available_folds: Iterable[int],
    content_keys: ContentKeys,
    are_new_patients: bool = False,
) -> list[ExplainedPatient]:
    """Assigns each patient the folds that tested them or, if none did, `available_folds`.

    A slide of the model's study belongs to the patient that the study records, regardless of
    `slides_by_patient`. With `are_new_patients`, only content identifies the study's patients.
    """
    study_patient_by_slide = {} if are_new_patients else study_patients.get_patients_by_slide()
    regrouped_slides = collections.defaultdict(list)
    for patient_id, slide_ids in slides_by_patient.items():
        for slide_id in slide_ids:
            regrouped_slides[study_patient_by_slide.get(slide_id, patient_id)].append(slide_id)

    roles = study_patients.find_roles(regrouped_slides, content_keys, not are_new_patients)
    default_folds, patients = tuple(available_folds), []
    for patient_id, slide_ids in sorted(regrouped_slides.items()):
        role = roles.get(patient_id)
        if role and role.test_folds:
            folds, basis = tuple(role.test_folds), HELD_OUT
        else:
            folds, basis = default_folds, NEVER_HELD_OUT if role else NEW_PATIENT
        patients.append(ExplainedPatient(patient_id, tuple(slide_ids), folds, basis))
    return patients


def get_slide_ids(patients: Iterable[ExplainedPatient]) -> list[str]:
    return [slide_id for patient in patients for slide_id in patient.slide_ids]


def exclude_slides(
    patients: Iterable[ExplainedPatient], excluded_ids: Container[str]
) -> list[ExplainedPatient]:
    """Removes the slides in `excluded_ids`, and the patients who then have no slide."""
    remaining_patients = []
    for patient in patients:
        slide_ids = [slide_id for slide_id in patient.slide_ids if slide_id not in excluded_ids]
        if slide_ids:
            remaining_patients.append(dataclasses.replace(patient, slide_ids=tuple(slide_ids)))
    return remaining_patients


def group_by_folds(
    patients: Iterable[ExplainedPatient],
) -> dict[tuple[int, ...], list[ExplainedPatient]]:
    patients_by_folds = collections.defaultdict(list)
    for patient in patients:
        patients_by_folds[patient.folds].append(patient)
    return patients_by_folds
