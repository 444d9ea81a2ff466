"""Determines which columns of a clinical table hold the patient id, the status and the time."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Iterable

from dcmil_jax.clinical import endpoints, sources
from dcmil_jax.clinical.sources import Source
from dcmil_jax.clinical.tables import ROW_NAMES_COLUMN, Table, format_values
from dcmil_jax.clinical.values import DATE_PATTERN, split_words
from dcmil_jax.config import CohortConfig

SAMPLED_ROW_COUNT = 100
"""How many rows are inspected to find the columns of dates."""

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TimeColumn:
    name: str
    unit: str | None = None
    """None for a column of dates."""
    days_per_unit: float = 1.0

    def __str__(self) -> str:
        unit_length = f" of {self.days_per_unit:.4g} days" if self.days_per_unit != 1 else ""
        return f"{self.name} in {self.unit}{unit_length}" if self.unit else self.name


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimeColumns:
    """The columns of the survival time."""

    follow_up: TimeColumn
    death: TimeColumn | None = None
    start_date: str | None = None
    is_last_contact: bool = False
    """Whether `follow_up` is the last contact, so that a patient's rows may be several visits."""
    may_omit_death: bool = False
    """Whether a death may be later than `follow_up`. If not, `death` must agree with it."""

    @property
    def column_names(self) -> tuple[str, ...]:
        names = (self.start_date, self.follow_up.name, self.death.name if self.death else None)
        return tuple(filter(None, names))

    def __str__(self) -> str:
        text = f"{self.death} if dead, else {self.follow_up}" if self.death else str(self.follow_up)
        return f"{text}, since {self.start_date}" if self.start_date else text


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    """The table's column name for each field."""

    source: Source | None
    """The public export that the table was recognized as, if any."""
    endpoint: str | None
    """None unless --endpoint or the columns determine it."""
    patient_id: str
    event: str
    time: TimeColumns
    slide_id: str | None


def list_header_names(config: CohortConfig) -> list[str]:
    """Returns the column names that distinguish the header row from titles and comments."""
    flags = (config.id_column, config.time_column, config.event_column, config.start_column)
    names = [*filter(None, flags), *sources.ID_COLUMNS, *sources.FALLBACK_ID_COLUMNS]
    names.append(sources.SLIDE_ID_COLUMN)
    for endpoint in [config.endpoint] if config.endpoint else sources.ENDPOINTS:
        names += [*sources.TIME_COLUMNS[endpoint], *sources.EVENT_COLUMNS[endpoint]]
        for source in sources.SOURCES:
            names += source.endpoints.get(endpoint, ())
    return names


def map_columns(table: Table, config: CohortConfig) -> ColumnMapping:
    """Uses the columns that `config` sets, and finds the others by name."""
    endpoint = endpoints.select_endpoint(table, config)
    source = endpoints.detect_source(table, endpoint)
    patient_id = map_id_column(table, source, config)
    time = _map_time_columns(table, source, endpoint, config)
    event_names = source.endpoints[endpoint][:1] if source else sources.EVENT_COLUMNS[endpoint]
    description = "statuses" if endpoint == "OS" else f"{endpoint} statuses"
    event = _select_column(table, event_names, description, "event_column", config.event_column)
    is_source_status = bool(source and event in table.find_columns(event_names))
    return ColumnMapping(
        source=source,
        endpoint=endpoints.identify_endpoint(
            table, event, time.follow_up.name, config, endpoint if is_source_status else None
        ),
        patient_id=patient_id,
        time=time,
        event=event,
        slide_id=_find_unique_column(
            table, [sources.SLIDE_ID_COLUMN], "slide ids", "Rename all but one."
        ),
    )


def _find_unique_column(
    table: Table, names: Iterable[str], description: str, hint: str
) -> str | None:
    """Returns the only column with one of `names`. Columns with equal cells count as one."""
    columns = table.find_columns(names)
    if not columns:
        return None
    if any(not table.get_cells(name).equals(table.get_cells(columns[0])) for name in columns[1:]):
        raise table.create_error(f"the {description} could be in {format_values(columns)}. {hint}")
    return columns[0]


def _select_column(
    table: Table, names: Iterable[str], description: str, flag_name: str, flag_value: str | None
) -> str:
    """Returns the column that `flag_value` names or, without one, the column among `names`."""
    if flag_value:
        return table.resolve_column(flag_value, f"--{flag_name}=")
    column = _find_unique_column(table, names, description, f"Choose one with --{flag_name}.")
    if column is None:
        raise table.create_error(
            f"no column of {description} was found among {format_values(table.column_names)}. "
            f"Set --{flag_name}."
        )
    return column


def map_id_column(table: Table, source: Source | None, config: CohortConfig) -> str:
    names: Iterable[str] = [source.id_column] if source else sources.ID_COLUMNS
    if not table.find_columns(names):
        names = sources.FALLBACK_ID_COLUMNS
    # R and pandas number the rows by default, and those numbers are not patient ids.
    has_row_labels = (
        ROW_NAMES_COLUMN in table.column_names
        and not table.get_cells(ROW_NAMES_COLUMN).str.isdigit().all()
    )
    if has_row_labels and not config.id_column and not table.find_columns(names):
        return ROW_NAMES_COLUMN
    column = _select_column(table, names, "patient ids", "id_column", config.id_column)
    if table.is_header_shifted and has_row_labels and not config.id_column:
        ids_and_labels = zip(
            table.get_cells(column), table.get_cells(ROW_NAMES_COLUMN), strict=True
        )
        if not all(label.startswith(patient_id) for patient_id, label in ids_and_labels):
            raise table.create_error(
                "the rows have one more cell than the header has names. Name every column or, if "
                f"the first holds R's row names, confirm that with --id_column={column}."
            )
    return column


def _map_time_columns(
    table: Table, source: Source | None, endpoint: str, config: CohortConfig
) -> TimeColumns:
    date_columns = list(
        table.count_matches(DATE_PATTERN, itertools.islice(table.rows, SAMPLED_ROW_COUNT))
    )
    column = _map_follow_up_column(table, source, endpoint, date_columns, config)
    is_date = bool(
        config.start_column
        or column in date_columns
        or (column in table.find_columns(sources.CONTACT_DATE_COLUMNS) and not config.time_unit)
    )
    start_date = None
    if is_date:
        description = f"start dates for the dates in {column!r}"
        start_date = _select_column(
            table, sources.START_DATE_COLUMNS, description, "start_column", config.start_column
        )
        if config.time_unit not in (None, "days"):
            logger.warning("--time_unit is not applied to the dates in %r.", column)
    follow_up = TimeColumn(column) if is_date else _map_duration(table, column, source, config)

    words = split_words(column)
    is_contact_time = column in table.find_columns(sources.CONTACT_TIME_COLUMNS) or bool(
        source and source.death_time_column and _is_source_time(table, column, source)
    )
    may_omit_death = is_date or is_contact_time or bool(re.search(sources.FOLLOW_UP_PATTERN, words))
    if re.search(sources.SURVIVAL_TIME_PATTERN, words) and not is_contact_time:
        may_omit_death = False
    time = TimeColumns(
        follow_up=follow_up,
        start_date=start_date,
        is_last_contact=is_date or is_contact_time,
        may_omit_death=may_omit_death and endpoints.ends_at_death(column, config),
    )
    return dataclasses.replace(time, death=_map_death_column(table, source, time, config))


def _map_follow_up_column(
    table: Table,
    source: Source | None,
    endpoint: str,
    date_columns: list[str],
    config: CohortConfig,
) -> str:
    """Returns the column of survival times or, failing that, of the last contact."""
    if config.time_column:
        return table.resolve_column(config.time_column, "--time_column=")
    candidates = [sources.TIME_COLUMNS[endpoint]]
    if source and source.death_time_column:
        candidates = [source.endpoints[endpoint][1:]]
    elif source:
        candidates[0] += source.endpoints[endpoint][1:]
    elif endpoint == "OS":
        if config.death_column or table.find_columns(sources.DEATH_TIME_COLUMNS):
            candidates.append(sources.CONTACT_TIME_COLUMNS)
        if table.find_columns(sources.START_DATE_COLUMNS):
            candidates.append(sources.CONTACT_DATE_COLUMNS)
    if config.start_column:
        candidates = [sources.CONTACT_DATE_COLUMNS] if endpoint == "OS" else []
    description = "times" if endpoint == "OS" else f"{endpoint} times"
    for names in candidates:
        if column := _find_unique_column(
            table, names, description, "Choose one with --time_column."
        ):
            return column
    hint = "Set --time_column."
    if len(date_columns) > 1:
        hint = (
            f"Set --time_column to a column of durations. To use the dates in "
            f"{format_values(date_columns)}, name the start and the last contact, as in "
            f"--start_column={date_columns[0]} --time_column={date_columns[1]}, and any date of "
            "death with --death_column."
        )
    raise table.create_error(
        f"no column of {description} was found among {format_values(table.column_names)}. {hint}"
    )


def _map_death_column(
    table: Table, source: Source | None, time: TimeColumns, config: CohortConfig
) -> TimeColumn | None:
    if config.death_column:
        if config.death_column.lower() == "none":
            return None
        column = table.resolve_column(config.death_column, "--death_column=")
        first_rows = itertools.islice(table.rows, SAMPLED_ROW_COUNT)
        has_dates = column in table.count_matches(DATE_PATTERN, first_rows)
        if has_dates and not time.start_date:
            raise table.create_error(
                f"--death_column={column} holds dates, and {time.follow_up.name!r} durations. "
                "Set --start_column and --time_column to columns of dates."
            )
        if not has_dates and (unit := _infer_time_unit(column)):
            return TimeColumn(column, unit, sources.DAYS_PER_UNIT[unit])
        return dataclasses.replace(time.follow_up, name=column)

    is_complete_export = source and not source.death_time_column and not time.may_omit_death
    if is_complete_export or not endpoints.ends_at_death(time.follow_up.name, config):
        return None
    hint = "Choose one with --death_column."
    if time.start_date and (
        name := _find_unique_column(table, sources.DEATH_DATE_COLUMNS, "dates of death", hint)
    ):
        return TimeColumn(name) if name != time.follow_up.name else None
    names = [source.death_time_column] if source and source.death_time_column else []
    name = _find_unique_column(table, names or sources.DEATH_TIME_COLUMNS, "times to death", hint)
    if name is None or name == time.follow_up.name:
        return None
    unit = _infer_time_unit(name) or "days"
    return TimeColumn(name, unit, sources.DAYS_PER_UNIT[unit])


def _is_source_time(table: Table, column: str, source: Source) -> bool:
    return column in table.find_columns(time for _, time in source.endpoints.values())


def _map_duration(
    table: Table, column: str, source: Source | None, config: CohortConfig
) -> TimeColumn:
    inferred_unit, days_per_unit = _infer_time_unit(column), sources.DAYS_PER_UNIT
    if source and _is_source_time(table, column, source):
        inferred_unit = source.time_unit
        days_per_unit = days_per_unit | {"months": source.days_per_month}
    unit = config.time_unit or inferred_unit
    if unit is None:
        raise table.create_error(
            f"the name of the time column {column!r} contains no unit. "
            "Set --time_unit to days, weeks, months or years."
        )
    if inferred_unit and inferred_unit != unit:
        logger.warning(
            "%r suggests %s, but is read as --time_unit=%s.", column, inferred_unit, unit
        )
    return TimeColumn(column, unit, days_per_unit[unit])


def _infer_time_unit(column: str) -> str | None:
    """Returns the unit in a name such as `followUpYears`, or None unless there is exactly one."""
    words = re.sub(r"\d+", " ", split_words(column))
    units = [unit for unit, pattern in sources.UNIT_PATTERNS.items() if re.search(pattern, words)]
    return units[0] if len(units) == 1 else None
