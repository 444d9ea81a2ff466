"""Combines the status and time columns into one outcome per patient, and validates them.

A table may have several rows per patient. Throughout, `patient_ids` maps row numbers to patient
ids, and selects the rows to parse.
"""

import logging
import re

import numpy as np
import pandas as pd

from dcmil_jax.clinical import sources, values
from dcmil_jax.clinical.column_mapping import (
    SAMPLED_ROW_COUNT,
    ColumnMapping,
    TimeColumn,
    TimeColumns,
)
from dcmil_jax.clinical.statuses import parse_events
from dcmil_jax.clinical.tables import Table
from dcmil_jax.clinical.values import aggregate_by_patient
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

_MAX_YEARS = 60
_PLACEHOLDER_TIME = 9999
# Exclusions are too few to show a bias below this count, and random below this difference.
_MIN_BIASING_COUNT = 3
_MIN_BIASING_DIFFERENCE = 0.1
_DEATH_TIME_NAME = r"\b(date|dt|time|days|weeks|months|years)\b"

logger = logging.getLogger(__name__)


def read_outcomes(
    table: Table, mapping: ColumnMapping, patient_ids: pd.Series, config: CohortConfig
) -> pd.DataFrame:
    """Returns `time_days`, `event` and the exclusion `reason` (or ""), indexed by patient id."""
    columns = mapping.time
    row_events = parse_events(table.get_cells(mapping.event)[patient_ids.index], config.event_value)
    if columns.may_omit_death and not columns.death and not config.death_column:
        _validate_no_death_column(table, mapping, row_events)
    row_times, row_death_times = _read_days(table, columns, patient_ids)
    death_time = aggregate_by_patient(row_death_times, patient_ids)
    if columns.is_last_contact:
        row_events, row_times = _merge_visits(
            mapping, row_events, row_times, death_time, patient_ids
        )
    event = aggregate_by_patient(row_events, patient_ids)
    time = aggregate_by_patient(row_times, patient_ids)

    is_contradictory: pd.Series | bool = False
    if columns.death:
        # A death from another cause is censored in disease-specific survival.
        is_dead = (event == 1) | (death_time.notna() & (mapping.endpoint == "DSS"))
        if columns.may_omit_death or config.death_column:
            is_contradictory = ~is_dead & death_time.notna()
        time = time.mask(is_dead, _select_death_times(columns, time[is_dead], death_time, config))
    masks_by_reason = {
        "unknown status": event.isna(),
        "alive, but with a time of death": is_contradictory,
        "no time": time.isna(),
        "time of 0 or less": time <= 0,
    }
    reasons = pd.Series(
        np.select(list(masks_by_reason.values()), list(masks_by_reason), ""), index=event.index
    )
    _validate_exclusions(mapping, event, reasons)
    return pd.DataFrame({"time_days": time, "event": event == 1, "reason": reasons})


def _read_days(
    table: Table, columns: TimeColumns, patient_ids: pd.Series
) -> tuple[pd.Series, pd.Series]:
    """Returns each row's follow-up time and time to death in days, with NaN if there is none."""
    cells = {name: table.get_cells(name)[patient_ids.index] for name in columns.column_names}
    end_columns = [column for column in (columns.follow_up, columns.death) if column]
    days = {}
    if columns.start_date:
        names = [column.name for column in end_columns if not column.unit]
        start_dates, *end_dates = values.parse_dates(
            [cells[name] for name in (columns.start_date, *names)]
        )
        start_dates = aggregate_by_patient(start_dates.rename(columns.start_date), patient_ids)
        for name, dates in zip(names, end_dates, strict=True):
            days[name] = dates - patient_ids.map(start_dates)
    for column in end_columns:
        if column.unit:
            days[column.name] = _parse_durations(cells[column.name], column, table.separator)
        values.raise_on_invalid_cells(
            cells[column.name],
            days[column.name] > _MAX_YEARS * sources.DAYS_PER_UNIT["years"],
            f"give a follow-up of more than {_MAX_YEARS} years",
            "Correct or clear those cells"
            + (f", or set --time_unit if they are not {column.unit}." if column.unit else "."),
        )
    follow_up, *death_times = (days[column.name].rename(column.name) for column in end_columns)
    return follow_up, death_times[0] if death_times else follow_up * np.nan


def _parse_durations(cells: pd.Series, column: TimeColumn, separator: str | None) -> pd.Series:
    durations = values.parse_numbers(cells, separator)
    values.raise_on_invalid_cells(
        cells,
        durations.isna() & values.mask_missing_values(cells).notna() & (cells != "None"),
        "are not numbers",
        "Correct or clear those cells, or set --time_column to another column.",
    )
    is_placeholder = durations == _PLACEHOLDER_TIME
    if durations[~is_placeholder].max() < 0.8 * _PLACEHOLDER_TIME:
        problem = "look like a code for a missing time"
        values.raise_on_invalid_cells(cells, is_placeholder, problem, "Clear those cells.")
    if column.unit == "days":
        return durations
    # Rounding makes 36 months exactly 1,095 days, which is the default horizon.
    return (durations * column.days_per_unit).round(6)


def _merge_visits(
    mapping: ColumnMapping,
    events: pd.Series,
    times: pd.Series,
    death_time: pd.Series,
    patient_ids: pd.Series,
) -> tuple[pd.Series, pd.Series]:
    """Masks the statuses and times of the visits that a later visit or a death supersedes.

    A visit alive after the death stays, so that the patient's rows conflict.
    """
    if not mapping.time.death:
        death_time = aggregate_by_patient(times.where(events == 1), patient_ids)
    has_event = (events == 1).groupby(patient_ids).transform("any")
    is_before_death = (events == 0) & has_event & (times <= patient_ids.map(death_time))
    latest_times = times.groupby(patient_ids).transform("max")
    is_superseded = is_before_death | (times < latest_times)
    if is_superseded.any() and not mapping.source:
        merged_ids = patient_ids[is_superseded].unique()
        logger.warning(
            "%d patients have rows of several visits (first: %s). The latest of each is used.",
            len(merged_ids),
            merged_ids[0],
        )
    if not mapping.time.death:
        latest_times = patient_ids.map(death_time).fillna(latest_times)
    return events.mask(is_before_death), latest_times.rename(times.name)


def _select_death_times(
    columns: TimeColumns, follow_up: pd.Series, death_time: pd.Series, config: CohortConfig
) -> pd.Series:
    """Returns the times of the dead patients, by whom `follow_up` is indexed."""
    assert columns.death
    death_time = death_time[follow_up.index]
    if columns.is_last_contact and (columns.may_omit_death or config.death_column):
        return death_time
    # Either column may be rounded to its unit, and months have 30 to 30.44 days.
    tolerance = max(columns.follow_up.days_per_unit, columns.death.days_per_unit) + 0.02 * follow_up
    is_different = (death_time - follow_up).abs() > tolerance
    if not is_different.any():
        if columns.may_omit_death or config.death_column:
            return death_time.fillna(follow_up)
        return follow_up.fillna(death_time)
    if columns.may_omit_death or config.death_column:
        return death_time
    raise InputError(
        f"{columns.follow_up.name!r} and {columns.death.name!r} differ for {is_different.sum()} of "
        f"{len(follow_up)} dead patients (first: {is_different.idxmax()}). Set "
        f"--death_column={columns.death.name} to use it for the dead, or --death_column=none."
    )


def _validate_no_death_column(table: Table, mapping: ColumnMapping, events: pd.Series) -> None:
    """Raises InputError if an unused column appears to hold the dates or times of death."""
    dead_rows, living_rows = (events.index[events == event][:SAMPLED_ROW_COUNT] for event in (1, 0))
    dead_date_counts = table.count_matches(values.DATE_PATTERN, dead_rows)
    living_date_counts = table.count_matches(values.DATE_PATTERN, living_rows)
    for column in table.count_matches(re.compile(r".*\d"), dead_rows):
        words = values.split_words(column)
        if column in (mapping.event, *mapping.time.column_names) or re.search(r"\bage\b", words):
            continue
        has_death_name = re.search(sources.DEATH_PATTERN, words) and (
            dead_date_counts[column] or re.search(_DEATH_TIME_NAME, words)
        )
        has_dates_of_dead_only = (
            dead_date_counts[column] > len(dead_rows) / 2
            and living_date_counts[column] < len(living_rows) / 20
        )
        if has_death_name or has_dates_of_dead_only:
            raise InputError(
                f"{column!r} may hold the dates or times of death, which can be later than "
                f"{mapping.time.follow_up.name!r}. Set --death_column={column} to use it, or "
                f"--death_column=none if {mapping.time.follow_up.name!r} ends at death."
            )


def _validate_exclusions(mapping: ColumnMapping, event: pd.Series, reasons: pd.Series) -> None:
    """Raises InputError if the exclusions depend on the outcome so much that they bias it."""
    is_excluded = reasons != ""
    unknown_count = event.isna().sum()
    if (event == 1).any() and not (event == 0).any() and unknown_count:
        message = (
            f"every known value of {mapping.event!r} is an event, and {unknown_count} of "
            f"{len(event)} patients have none (first: {event.isna().idxmax()}). If those are "
            "censored, enter that status; otherwise remove their rows."
        )
        if unknown_count >= _MIN_BIASING_COUNT:
            raise InputError(message)
        logger.warning("%s", message)
    for status, group_name in ((0, "censored patients"), (1, "patients with an event")):
        group, others = is_excluded[event == status], is_excluded[event == 1 - status]
        difference = group.mean() - others.mean()
        if group.sum() < _MIN_BIASING_COUNT or not difference > _MIN_BIASING_DIFFERENCE:
            continue
        first_id = group.idxmax()
        message = (
            f"{group.sum()} of {len(group)} {group_name} have no usable time, against "
            f"{others.sum()} of the other {len(others)} (first: {first_id}, {reasons[first_id]}). "
            f"Excluding them biases every estimate. The times were read from {mapping.time}. "
            "Fill them in, or set --time_column and --death_column to the columns that have them."
        )
        if group.mean() > 0.5:
            raise InputError(message)
        logger.warning("%s", message)
