"""Reads a clinical table into patients with outcomes and risk labels."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dcmil_jax.clinical import barcodes, covariates, filters, sources
from dcmil_jax.clinical.benchmarks import open_benchmark_table
from dcmil_jax.clinical.categories import format_categories
from dcmil_jax.clinical.column_mapping import (
    ColumnMapping,
    TimeColumn,
    TimeColumns,
    list_header_names,
    map_columns,
    map_id_column,
)
from dcmil_jax.clinical.competing_deaths import find_competing_deaths
from dcmil_jax.clinical.outcomes import read_outcomes
from dcmil_jax.clinical.statuses import describe_event_coding
from dcmil_jax.clinical.tables import Table, open_table
from dcmil_jax.clinical.values import aggregate_by_patient, mask_missing_values
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError
from dcmil_jax.runtime.files import write_csv

_EXCLUSION_COLUMNS = ["patient_id", "slide_id", "reason"]
_MAX_SUMMARY_REASONS = 8


@dataclasses.dataclass(frozen=True)
class Cohort:
    patients: pd.DataFrame
    """patient_id, time_days, event, label (1, 0 or NA) and site, sorted by patient_id.

    There is also a boolean `competing`, if the table records a death from another cause. With
    `--strata` there is a text `stratum`, which is "" where the cell is empty.
    """
    columns: pd.DataFrame
    """The requested `extra_columns`, indexed by patient_id."""
    excluded: pd.DataFrame
    """patient_id, slide_id and reason. Patients outside --where are not listed."""
    summary: str
    slides: pd.DataFrame | None = None
    """patient_id, slide_id and is_selected (by --where). None without a slide_id column."""
    endpoint: str | None = None
    """OS, DSS or PFI. None unless --endpoint or the columns determine it."""
    outcome_columns: tuple[str, ...] = ()
    """The table's names of the status column and then of the time or date columns."""
    filtered_patient_ids: tuple[str, ...] = ()
    """The patients outside --where."""

    @property
    def has_outcomes(self) -> bool:
        """If false, each patient's time is NaN."""
        return bool(self.outcome_columns)


def read_cohort(
    source: Path | pd.DataFrame,
    config: CohortConfig,
    extra_columns: Sequence[str] = (),
    *,
    categorical_columns: Collection[str] = (),
    optional_columns: Collection[str] = (),
    requires_outcomes: bool = True,
) -> Cohort:
    """Reads a table, a benchmark's directory, or a data frame, which is read as its CSV is.

    Of `extra_columns`, the `categorical_columns` are text, and the `optional_columns` are omitted
    if the table lacks them.
    """
    table = open_clinical_table(source, config)
    has_outcomes = requires_outcomes or _has_outcome_cells(table, config)
    mapping = map_columns(table, config) if has_outcomes else _map_id_columns(table, config)
    try:
        return _build_cohort(
            table, mapping, config, extra_columns, categorical_columns, optional_columns
        )
    except InputError as error:
        raise table.create_error(str(error).removeprefix(f"{table.name}: ")) from None


def open_clinical_table(source: Path | pd.DataFrame, config: CohortConfig) -> Table:
    if isinstance(source, Path) and source.is_dir():
        return open_benchmark_table(source, list_header_names(config))
    return open_table(source, list_header_names(config))


def write_cohort(output_directory: Path, patients: pd.DataFrame, excluded: pd.DataFrame) -> None:
    """Writes `cohort.csv` and `excluded.csv`."""
    outcomes = patients.filter(["patient_id", "time_days", "event", "label", "stratum"])
    write_csv(output_directory / "cohort.csv", outcomes.astype({"event": int}))
    write_csv(output_directory / "excluded.csv", excluded[_EXCLUSION_COLUMNS])


def create_exclusions(rows: Iterable[tuple[str, str, str]] = ()) -> pd.DataFrame:
    """Returns a table of patient_id, slide_id and reason. An id that does not apply is ""."""
    return pd.DataFrame(list(rows), columns=_EXCLUSION_COLUMNS, dtype=str)


def summarize_exclusions(excluded: pd.DataFrame) -> str:
    """Returns the most frequent reasons with their counts, as in "no time: 3; no slide: 1"."""
    counts = excluded["reason"].value_counts().head(_MAX_SUMMARY_REASONS)
    return "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def get_strata(rows: pd.DataFrame, groups: ArrayLike | None = None) -> np.ndarray:
    """Returns each row's index among the values of `stratum`; all 0 without that column.

    `groups` has one value a row, and divides the strata further.
    """
    indices = np.zeros(len(rows), int)
    for values in (rows.get("stratum"), groups):
        if values is not None:
            codes = np.unique(np.asarray(values), return_inverse=True)[1]
            indices = np.unique(indices * len(rows) + codes, return_inverse=True)[1]
    return indices


def add_strata(rows: pd.DataFrame, patients: pd.DataFrame) -> pd.DataFrame:
    """Returns `rows` with each patient's `stratum`, if `patients` has that column."""
    return rows.merge(patients.filter(["patient_id", "stratum"]), on="patient_id", how="left")


def compute_risk_labels(time_days: pd.Series, event: pd.Series, horizon_days: float) -> pd.Series:
    """Eq. 4: 1 for an event at or before the horizon, 0 for follow-up beyond it, else NA."""
    is_within_horizon = time_days <= horizon_days
    return is_within_horizon.astype("Int64").mask(is_within_horizon & ~event)


def _has_outcome_cells(table: Table, config: CohortConfig) -> bool:
    """Whether some column that has the name of a status or of a time is not empty."""
    id_names = (*sources.ID_COLUMNS, *sources.FALLBACK_ID_COLUMNS, sources.SLIDE_ID_COLUMN)
    names = set(list_header_names(config)) - {*id_names, config.id_column}
    columns = table.find_columns(names)
    return any(mask_missing_values(table.get_cells(column)).count() for column in columns)


def _map_id_columns(table: Table, config: CohortConfig) -> ColumnMapping:
    """Returns the mapping of a table without outcomes, in which their column names are empty."""
    return ColumnMapping(
        source=None,
        endpoint=None,
        patient_id=map_id_column(table, None, config),
        event="",
        time=TimeColumns(follow_up=TimeColumn("")),
        slide_id=next(iter(table.find_columns([sources.SLIDE_ID_COLUMN])), None),
    )


def _parse_cells(cells: pd.Series, separator: str | None, is_categorical: bool) -> pd.Series:
    if not is_categorical:
        return covariates.parse_covariate(cells, separator)
    try:
        return format_categories(covariates.parse_covariate(cells, separator))
    except InputError:  # Categories may mix numbers with other text.
        return cells


def _build_cohort(
    table: Table,
    mapping: ColumnMapping,
    config: CohortConfig,
    extra_columns: Sequence[str],
    categorical_columns: Collection[str],
    optional_columns: Collection[str],
) -> Cohort:
    all_ids = table.get_cells(mapping.patient_id).map(barcodes.parse_patient_id)
    patient_ids = all_ids[all_ids != ""].rename("patient_id")  # Indexed by row number.
    if patient_ids.empty:
        raise InputError(f"the column {mapping.patient_id!r} is empty. Set --id_column.")

    is_selected_row = filters.apply_filters(table, mapping, patient_ids, config)
    has_selected_row = patient_ids.isin(patient_ids[is_selected_row])
    filtered_patient_ids = tuple(sorted(patient_ids[~has_selected_row].unique()))

    selected_ids = patient_ids[has_selected_row]
    if mapping.event:
        outcomes = read_outcomes(table, mapping, selected_ids, config)
    else:
        index = pd.Index(sorted(selected_ids.unique()), name="patient_id")
        outcomes = pd.DataFrame({"time_days": float("nan"), "event": False, "reason": ""}, index)
    reasons = outcomes.pop("reason")
    excluded = create_exclusions(
        [(patient_id, "", reason) for patient_id, reason in sorted(reasons.items()) if reason]
        + [("", "", f"row {row} has no patient id") for row in all_ids.index[all_ids == ""]]
    )
    outcomes = outcomes[reasons == ""]
    if outcomes.empty:
        raise InputError(
            f"no patient has a usable outcome ({summarize_exclusions(excluded)}). "
            f"The status was read from {mapping.event} and the time from {mapping.time}."
        )

    included_ids = patient_ids[is_selected_row & patient_ids.isin(outcomes.index)]
    is_competing = find_competing_deaths(table, mapping, selected_ids, config, outcomes)
    if is_competing.any():
        outcomes = outcomes.assign(competing=is_competing)

    sites = covariates.read_sites(table, mapping, patient_ids, config.site_column)
    patients = outcomes.assign(
        label=compute_risk_labels(outcomes["time_days"], outcomes["event"], config.horizon_days),
        site=aggregate_by_patient(sites, included_ids).astype(object),
    ).reset_index()
    if config.strata:
        cells = covariates.read_covariate(table, mapping, patient_ids, config.strata, "--strata=")
        cells = _parse_cells(cells[included_ids.index], table.separator, is_categorical=True)
        strata = aggregate_by_patient(cells, included_ids).astype(object).fillna("")
        patients["stratum"] = patients["patient_id"].map(strata)
    columns = pd.DataFrame(index=outcomes.index)
    for name in extra_columns:
        try:
            cells = covariates.read_covariate(table, mapping, patient_ids, name, "")
        except InputError:
            if name in optional_columns:
                continue
            raise
        cells = _parse_cells(
            cells[included_ids.index], table.separator, name in categorical_columns
        )
        columns[name] = aggregate_by_patient(cells, included_ids)

    slides = None
    if mapping.slide_id:
        slide_ids = table.get_cells(mapping.slide_id)[patient_ids.index]
        slides = pd.DataFrame(
            {"patient_id": patient_ids, "slide_id": slide_ids, "is_selected": is_selected_row}
        )
    summary = _format_summary(
        table.name, mapping, config, len(reasons) + len(filtered_patient_ids), patients, excluded
    )
    if is_competing.any():
        summary += (
            f"\nCompeting: {is_competing.sum():,} deaths from other causes, which are censored"
        )
    if config.where:
        summary += (
            f"\nFilter:   --where={','.join(config.where)} leaves out "
            f"{len(filtered_patient_ids):,} patients ({(~is_selected_row).sum():,} rows)"
        )
    return Cohort(
        patients=patients,
        columns=columns,
        excluded=excluded,
        summary=summary,
        slides=slides,
        endpoint=mapping.endpoint,
        outcome_columns=(mapping.event, *mapping.time.column_names) if mapping.event else (),
        filtered_patient_ids=filtered_patient_ids,
    )


def _format_summary(
    table_name: str,
    mapping: ColumnMapping,
    config: CohortConfig,
    total_patient_count: int,
    patients: pd.DataFrame,
    excluded: pd.DataFrame,
) -> str:
    event_noun = "deaths" if mapping.endpoint in ("OS", "DSS") else "events"
    labels = patients["label"]
    fields = {
        "Table": table_name + (f" (as from {mapping.source.name})" if mapping.source else ""),
        "Id": mapping.patient_id
        + (f"; slides from {mapping.slide_id}" if mapping.slide_id else ""),
        "Endpoint": mapping.endpoint or "not named by the columns or by --endpoint",
        "Status": describe_event_coding(mapping.event, config),
        "Time": mapping.time,
        "Patients": f"{total_patient_count:,} in the table, {len(patients):,} usable, "
        f"{patients['event'].sum():,} {event_noun}",
        "Labels": f"{(labels == 1).sum():,} high risk, {(labels == 0).sum():,} low risk, "
        f"{labels.isna().sum():,} unknown at {config.horizon_days:,g} days",
        "Sites": patients["site"].nunique() or "not known",
        **({"Strata": patients["stratum"].replace("", None).nunique()} if config.strata else {}),
        "Excluded": f"{len(excluded):,} ({summarize_exclusions(excluded)})" if len(excluded) else 0,
    }
    return "\n".join(f"{name + ':':10}{value}" for name, value in fields.items())
