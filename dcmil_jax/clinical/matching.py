"""Matches slides and feature files to patients."""

import collections
import dataclasses
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import pandas as pd

from dcmil_jax.clinical import barcodes
from dcmil_jax.clinical.cohort import Cohort, create_exclusions, summarize_exclusions
from dcmil_jax.clinical.values import mask_missing_values
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

_DIRECTORY_OR_EXTENSION = re.compile(
    r"^.*[/\\]|\.((ome\.)?tiff?|svs|qptiff|ndpi|mrxs|scn|vm[su]|bif|svslide|dcm|czi|png|jpe?g"
    r"|arrow|h5|hdf5|pt|np[yz]|safetensors)$",
    re.IGNORECASE,
)
_OUTSIDE_FILTER = "outside --where"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlideMatching:
    patients: pd.DataFrame
    """The cohort's patients who have a usable slide, in the order of `slides_by_patient`."""
    slides_by_patient: dict[str, list[str]]
    excluded: pd.DataFrame
    """The cohort's exclusions, followed by the patients and slides that matching excluded."""
    filtered_slide_count: int = 0
    """The number of slides outside --where, which `excluded` does not list."""


class _Assignment(NamedTuple):
    patient_id: str
    exclusion_reason: str = ""


def match_slides(
    slide_ids: Sequence[str],
    cohort: Cohort | None,
    config: CohortConfig,
    failures: Mapping[str, str] = MappingProxyType({}),
) -> SlideMatching:
    """Assigns each slide to a patient. `failures` maps unusable slides to exclusion reasons.

    The table's slide_id column determines the patient. Without that column or without `cohort`,
    the patient id is the slide id, or the patient prefix of its TCGA barcode.
    """
    slide_ids = sorted(slide_ids)
    if cohort:
        assignments, excluded_rows = _assign_to_cohort(slide_ids, cohort)
    else:
        assignments = {name: _Assignment(barcodes.parse_patient_id(name)) for name in slide_ids}
        excluded_rows = []
    filtered_ids = {name for name, (_, reason) in assignments.items() if reason == _OUTSIDE_FILTER}
    slide_ids = [slide_id for slide_id in slide_ids if slide_id not in filtered_ids]
    if filtered_ids and not slide_ids:
        raise InputError(
            f"All {len(filtered_ids)} slides are outside --where={','.join(config.where)}."
        )
    type_reasons = {} if config.all_slide_types else _exclude_by_slide_type(slide_ids)

    slides_by_patient = collections.defaultdict(list)
    for slide_id in slide_ids:
        patient_id, reason = assignments.get(slide_id, ("", "not in the clinical table"))
        reason = reason or type_reasons.get(slide_id, "")
        if reason or slide_id in failures:
            excluded_rows.append((patient_id, slide_id, reason or failures[slide_id]))
        else:
            slides_by_patient[patient_id].append(slide_id)
    excluded = create_exclusions(sorted(excluded_rows))
    if not slides_by_patient:
        raise InputError(
            f"None of the {len(slide_ids)} slides can be used ({summarize_exclusions(excluded)})."
        )

    patients = pd.DataFrame({"patient_id": sorted(slides_by_patient)})
    if cohort:
        has_slide = cohort.patients["patient_id"].isin(list(slides_by_patient))
        patients = cohort.patients[has_slide].reset_index(drop=True)
        matched_ids = {assignment.patient_id for assignment in assignments.values()}
        excluded_patients = create_exclusions(
            (patient_id, "", "no usable slide" if patient_id in matched_ids else "no slide")
            for patient_id in cohort.patients["patient_id"][~has_slide]
        )
        excluded = pd.concat([cohort.excluded, excluded_patients, excluded], ignore_index=True)
    return SlideMatching(
        patients=patients,
        slides_by_patient=dict(sorted(slides_by_patient.items())),
        excluded=excluded,
        filtered_slide_count=len(filtered_ids),
    )


def resolve_split_ids(split_ids: pd.Series, cohort: Cohort) -> pd.Series:
    """Returns the patient of each id of a split file, which lists either patients or slides.

    The ids are slides if more of them are in the table's slide_id column than in its id column.
    An id that is in neither is returned unchanged.
    """
    patient_ids = {*cohort.patients["patient_id"], *_get_patient_reasons(cohort)}

    def map_ids(patients_by_name: Mapping[str, str]) -> pd.Series:
        stems = split_ids.str.replace(_DIRECTORY_OR_EXTENSION, "", regex=True)
        # pandas writes integer ids as 12.0 in the columns that it pads to equal length.
        integers = split_ids.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
        exact, *fallbacks = (
            ids.map(patients_by_name).astype(object) for ids in (split_ids, stems, integers)
        )
        return functools.reduce(pd.Series.fillna, fallbacks, exact)

    as_patients = map_ids({patient_id: patient_id for patient_id in patient_ids})
    as_slides = map_ids(
        {name: slide.patient_id for name, slide in _parse_slide_column(cohort).items()}
    )
    if as_slides.count() > as_patients.count():
        return as_slides.fillna(as_patients).fillna(split_ids)
    if as_slides.count() == as_patients.count() and not as_slides.equals(as_patients):
        logger.warning("The ids of --splits match slides too. They are read as patient ids.")
    return as_patients.fillna(as_slides).fillna(split_ids)


def _get_patient_reasons(cohort: Cohort) -> dict[str, str]:
    """Returns why each of the table's patients who is not in `cohort.patients` is omitted."""
    excluded = cohort.excluded[cohort.excluded["patient_id"] != ""]
    reasons = excluded.set_index("patient_id")["reason"].to_dict()
    return reasons | dict.fromkeys(cohort.filtered_patient_ids, _OUTSIDE_FILTER)


def _assign_to_cohort(
    slide_ids: Sequence[str], cohort: Cohort
) -> tuple[dict[str, _Assignment], list[tuple[str, str, str]]]:
    """Returns the assignments by slide id, and exclusion rows for listed slides with no file."""
    patient_reasons = _get_patient_reasons(cohort)
    patient_ids = [*cohort.patients["patient_id"], *patient_reasons]
    assignments = {}
    missing_rows = []
    if listed_slides := _parse_slide_column(cohort):
        # A file that is named after a TCGA patient holds all of that patient's slides.
        patient_files = set(filter(barcodes.parse_site, patient_ids)).intersection(slide_ids)
        assignments = {patient_id: _Assignment(patient_id) for patient_id in patient_files}
        listed_names = _match_names(slide_ids, listed_slides)
        assignments |= {slide_id: listed_slides[name] for slide_id, name in listed_names.items()}
        for name in listed_slides.keys() - listed_names.values():
            patient_id, reason = listed_slides[name]
            if not (reason or patient_id in patient_reasons or patient_id in patient_files):
                missing_rows.append((patient_id, name, "no file of this slide"))
    else:
        matched_ids = _match_names(map(barcodes.parse_patient_id, slide_ids), patient_ids)
        for slide_id in slide_ids:
            if matched_id := matched_ids.get(barcodes.parse_patient_id(slide_id)):
                assignments[slide_id] = _Assignment(matched_id)
    if not assignments:
        raise InputError(
            f"None of the {len(slide_ids)} slides belongs to a patient of --clinical. The first "
            f"slide is {next(iter(slide_ids), '')!r}, and the table's first "
            f"{'slide_id' if listed_slides else 'patient id'} is "
            f"{next(iter(listed_slides or patient_ids))!r}. Name the files after the patients, "
            "or list the file names in a slide_id column."
        )
    for slide_id, (patient_id, reason) in assignments.items():
        assignments[slide_id] = _Assignment(
            patient_id, reason or patient_reasons.get(patient_id, "")
        )
    return assignments, missing_rows


def _parse_slide_column(cohort: Cohort) -> dict[str, _Assignment]:
    """Returns the table's slides by stem. One is excluded only if --where rejects all its rows."""
    if cohort.slides is None:
        return {}
    rows = cohort.slides
    # An id such as NA is not a missing value if it is also the patient's id.
    has_slide = mask_missing_values(rows["slide_id"]).notna() | (
        rows["slide_id"] == rows["patient_id"]
    )
    assignments: dict[str, _Assignment] = {}
    for patient_id, cell, is_selected in rows[has_slide].to_numpy():
        reason = "" if is_selected else _OUTSIDE_FILTER
        name = _DIRECTORY_OR_EXTENSION.sub("", cell)
        previous = assignments.get(name, _Assignment(patient_id, reason))
        if previous.patient_id != patient_id:
            raise InputError(
                f"--clinical assigns the slide {name!r} to both {previous.patient_id} and "
                f"{patient_id}. Correct the slide_id column."
            )
        assignments[name] = _Assignment(patient_id, previous.exclusion_reason and reason)
    return assignments


def _match_names(queries: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Maps each query to the equal name, or else to the only name with the same normalized form."""
    exact_names = set(names)
    names_by_normalized_id = collections.defaultdict(set)
    for name in exact_names:
        names_by_normalized_id[_normalize_id(name)].add(name)
        if barcodes.parse_slide_type(name):
            barcode, _, _gdc_file_uuid = name.partition(".")
            names_by_normalized_id[_normalize_id(barcode)].add(name)
    matches = {}
    for query in queries:
        if query in exact_names:
            matches[query] = query
        elif len(candidates := names_by_normalized_id[_normalize_id(query)]) == 1:
            (matches[query],) = candidates
    return matches


def _normalize_id(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _exclude_by_slide_type(slide_ids: Sequence[str]) -> dict[str, str]:
    """Returns reasons for the TCGA slides that are not diagnostic slides of the primary tumor.

    Frozen sections are kept if no slide is diagnostic. A secondary tumor (a recurrence, metastasis
    or new primary) is kept only for a patient without a slide of the primary tumor, and only where
    that is usual: in TCGA's melanoma project, or if it applies to most patients.
    """
    slide_types = {name: barcodes.parse_slide_type(name) for name in slide_ids}
    kinds = {name: "normal tissue" for name in slide_ids if slide_types[name] == "normal"}
    secondary_tumors = {
        name: kind for name in slide_ids if (kind := barcodes.parse_secondary_tumor(name))
    }

    def get_patient_ids(omitted_slides: Mapping[str, str]) -> set[str]:
        return {barcodes.parse_patient_id(name) for name in slide_ids if name not in omitted_slides}

    if 2 * len(get_patient_ids(kinds | secondary_tumors)) >= len(get_patient_ids(kinds)):
        kinds |= {
            name: kind
            for name, kind in secondary_tumors.items()
            if barcodes.parse_site(name) not in barcodes.MELANOMA_SITES
        }
    if any(slide_types[name] == "diagnostic" for name in slide_ids if name not in kinds):
        kinds |= {name: "frozen section" for name in slide_ids if slide_types[name] == "frozen"}
    primary_patient_ids = get_patient_ids(kinds | secondary_tumors)
    kinds |= {
        name: kind
        for name, kind in secondary_tumors.items()
        if barcodes.parse_patient_id(name) in primary_patient_ids
    }
    return {name: f"{kind} (--all_slide_types keeps it)" for name, kind in kinds.items()}
