"""Reads a finished study's outcomes, folds and stored slides, for the TFDS builders."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.clinical.matching import match_slides
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import StoredSlide, open_store

logger = logging.getLogger(__name__)


class StudySlides(NamedTuple):
    outcomes: pd.DataFrame
    """time_days,event,label, indexed by patient_id."""
    split_table: pd.DataFrame
    """patient_id,fold,role."""
    slides_by_patient: dict[str, list[StoredSlide]]
    spec: TileSpec


def read_study_slides(study_directory: Path, store_path: Path | None) -> StudySlides:
    """Without `store_path`, reads the tile store in `study_directory`."""
    patients = _read_study_table(study_directory, "cohort.csv", ("time_days", "event", "label"))
    split_table = _read_study_table(study_directory, "splits.csv", ("fold",))
    patient_ids = set(split_table["patient_id"])
    if unknown_ids := patient_ids - set(patients["patient_id"]):
        raise InputError(
            f"{len(unknown_ids)} patients of {study_directory / 'splits.csv'} are not in "
            f"cohort.csv (first: {min(unknown_ids)}). Use the two files of one study."
        )
    stored_slides = open_store(store_path or _find_store(study_directory))
    slides_by_id = {slide.slide_id: slide for slide in stored_slides}
    slide_ids_by_patient = _assign_slides(study_directory, list(slides_by_id), patient_ids)
    slides_by_patient = {
        patient_id: [slides_by_id[slide_id] for slide_id in slide_ids]
        for patient_id, slide_ids in slide_ids_by_patient.items()
    }
    outcomes = patients.set_index("patient_id")
    return StudySlides(outcomes, split_table, slides_by_patient, stored_slides[0].spec)


def _read_study_table(
    study_directory: Path, file_name: str, numeric_columns: Sequence[str]
) -> pd.DataFrame:
    if not (study_directory / file_name).is_file():
        raise InputError(
            f"study: {study_directory} has no {file_name}. "
            "Pass the --out of `dcmil run` or `dcmil cohort`."
        )
    return files.read_csv(study_directory / file_name, numeric_columns)


def _find_store(study_directory: Path) -> Path:
    for directory in (study_directory / "tiles", study_directory / "converted_tiles"):
        if directory.is_dir():
            return directory
    raise InputError(f"study: {study_directory} contains no tile store. Pass one with tiles=.")


def _assign_slides(
    study_directory: Path, stored_slide_ids: Sequence[str], patient_ids: set[str]
) -> dict[str, list[str]]:
    """Returns the slide ids of `patient_ids`, from the saved model or else the clinical table."""
    # A study of format 1 has the ids in its model.
    id_paths = (study_directory / "model_patients.json", study_directory / "model" / "model.json")
    if model_path := next(filter(Path.is_file, id_paths), None):
        metadata = json.loads(model_path.read_text(encoding="utf-8"))
        is_format1 = "slides_of" in metadata
        slides_by_patient = metadata["slides_of" if is_format1 else "slides_by_patient"]
        required_ids = set().union(*slides_by_patient.values())
        if missing_ids := required_ids - set(stored_slide_ids):
            raise InputError(
                f"The tile store lacks {len(missing_ids)} of the {len(required_ids)} slides of "
                f"{study_directory} (first: {min(missing_ids)}). Pass the study's store with "
                "tiles=."
            )
    elif (config_path := study_directory / "config.json").is_file():
        slides_by_patient = _match_with_clinical_table(config_path, stored_slide_ids)
    else:
        raise InputError(
            f"study: {study_directory} has no model_patients.json or config.json to match slides."
        )
    slides_by_patient = {
        patient_id: slide_ids
        for patient_id, slide_ids in slides_by_patient.items()
        if patient_id in patient_ids
    }
    excluded_by_reason = {
        "patients without tiles": patient_ids - slides_by_patient.keys(),
        "slides outside the folds": set(stored_slide_ids).difference(*slides_by_patient.values()),
    }
    for reason, excluded_ids in excluded_by_reason.items():
        if excluded_ids:
            logger.warning(
                "Excluded %d %s (first: %s).", len(excluded_ids), reason, min(excluded_ids)
            )
    return slides_by_patient


def _match_with_clinical_table(config_path: Path, slide_ids: Sequence[str]) -> dict[str, list[str]]:
    """Matches `slide_ids` to patients with the table and the flags that `config_path` records."""
    flags = json.loads(config_path.read_text(encoding="utf-8"))["settings"]
    clinical_path = flags.get("clinical")
    if not clinical_path or not Path(clinical_path).exists():
        raise InputError(
            f"study: the clinical table in {config_path} ({clinical_path}) does not exist. "
            "Restore it, or rerun `dcmil cohort` with a file for --clinical."
        )
    field_names = {field.name for field in dataclasses.fields(CohortConfig)}
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in flags.items()
        if name in field_names
    }
    if values.get("endpoint") == "OS":  # Release 0.1.0 recorded it for any columns.
        values["endpoint"] = None
    config = CohortConfig(**values)
    cohort = read_cohort(Path(clinical_path), config)
    return match_slides(slide_ids, cohort, config).slides_by_patient
