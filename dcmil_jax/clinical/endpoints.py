"""Determines which endpoint to read from a table, and which one the chosen columns hold."""

import logging
import re

from dcmil_jax.clinical import sources
from dcmil_jax.clinical.sources import Source
from dcmil_jax.clinical.tables import Table
from dcmil_jax.clinical.values import split_words
from dcmil_jax.config import CohortConfig

logger = logging.getLogger(__name__)


def detect_source(table: Table, endpoint: str) -> Source | None:
    """Returns the first public export whose columns for `endpoint` are all in `table`."""
    for source in sources.SOURCES:
        if endpoint in source.endpoints:
            names = [source.id_column, *source.required_columns, *source.endpoints[endpoint]]
            if all(table.find_columns([name]) for name in names):
                return source
    return None


def select_endpoint(table: Table, config: CohortConfig) -> str:
    """Returns the endpoint whose column names to search. Those of OS include neutral names."""
    if config.endpoint:
        return config.endpoint
    explicit_columns = [name for name in (config.event_column, config.time_column) if name]
    for column in explicit_columns:
        endpoint = _parse_endpoint(column)
        if endpoint in sources.ENDPOINTS:
            return endpoint
        if endpoint and len(explicit_columns) == 1:
            raise table.create_error(
                f"{column!r} is a column of {endpoint}, and would be paired with one of another "
                "endpoint. Set both --time_column and --event_column."
            )
    available_endpoints = [
        endpoint
        for endpoint in sources.ENDPOINTS
        if detect_source(table, endpoint) or table.find_columns(sources.EVENT_COLUMNS[endpoint])
    ]
    has_os_times = table.find_columns(sources.TIME_COLUMNS["OS"])
    if explicit_columns or has_os_times or available_endpoints[:1] in ([], ["OS"]):
        return "OS"
    if len(available_endpoints) > 1:
        raise table.create_error(
            f"it has columns of {' and '.join(available_endpoints)}, and none of overall "
            "survival. Choose one with --endpoint."
        )
    return available_endpoints[0]


def ends_at_death(time_column: str, config: CohortConfig) -> bool:
    """Whether no flag or column name indicates an event that precedes death, as a relapse does."""
    endpoints = {config.endpoint, *map(_parse_endpoint, (time_column, config.event_column or ""))}
    return endpoints <= {None, "OS", "DSS"}


def identify_endpoint(
    table: Table,
    event_column: str,
    time_column: str,
    config: CohortConfig,
    source_endpoint: str | None,
) -> str | None:
    """Returns OS, DSS or PFI if `config.endpoint` or the columns determine it, and else None.

    `source_endpoint` is the endpoint of `event_column` in a recognized export. A column that
    contradicts `config.endpoint` raises InputError.
    """
    event_endpoint = source_endpoint or _parse_endpoint(event_column)
    time_endpoint = _parse_endpoint(time_column)
    # With --event_value, a vital status may distinguish causes of death.
    is_any_death = event_column in table.find_columns(sources.VITAL_STATUS_COLUMNS)
    if config.endpoint == "DSS":  # The user may count only the deaths of the disease as `dead`.
        is_any_death = event_column in table.find_columns(["vital status"])
    if is_any_death and not config.event_value:
        event_endpoint = "OS"
    if time_endpoint == "OS" and (config.endpoint or event_endpoint) == "DSS":
        time_endpoint = None  # Both end at death or at the last contact.

    if config.endpoint:
        for column, endpoint in ((event_column, event_endpoint), (time_column, time_endpoint)):
            is_progression = (config.endpoint, endpoint) == ("PFI", "recurrence")
            if endpoint not in (None, config.endpoint) and not is_progression:
                raise table.create_error(
                    f"--endpoint={config.endpoint} contradicts {column!r}, which is a column of "
                    f"{endpoint}. Remove --endpoint, or set --event_column and --time_column to "
                    f"the columns of {config.endpoint}."
                )
        return config.endpoint
    if event_endpoint and time_endpoint and event_endpoint != time_endpoint:
        logger.warning(
            "%r is a column of %s, and %r of %s. Check --event_column and --time_column.",
            *(event_column, event_endpoint, time_column, time_endpoint),
        )
        return None
    endpoint = event_endpoint or time_endpoint
    is_neutral_status = event_column in table.find_columns(sources.EVENT_COLUMNS["OS"])
    if endpoint == "OS" and not event_endpoint and (config.event_value or not is_neutral_status):
        return None  # The events may be the deaths of one cause.
    return endpoint if endpoint in sources.ENDPOINTS else None


def _parse_endpoint(column: str) -> str | None:
    """Returns the key of `sources.ENDPOINT_PATTERNS` that the column's name indicates."""
    words = split_words(column)
    matches = (
        name for name, pattern in sources.ENDPOINT_PATTERNS.items() if re.search(pattern, words)
    )
    return next(matches, None)
