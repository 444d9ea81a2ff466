"""Finds the censored patients whose follow-up ended with a death from another cause."""

import pandas as pd

from dcmil_jax.clinical.column_mapping import ColumnMapping, map_columns
from dcmil_jax.clinical.outcomes import read_outcomes
from dcmil_jax.clinical.tables import Table
from dcmil_jax.clinical.values import normalize_text
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

_TIME_TOLERANCE_DAYS = 31
"""The two endpoints' times may be rounded to months."""


def find_competing_deaths(
    table: Table,
    mapping: ColumnMapping,
    patient_ids: pd.Series,
    config: CohortConfig,
    outcomes: pd.DataFrame,
) -> pd.Series:
    """Returns a mask over `outcomes`, which has time_days and event by patient id.

    It comes from `--competing_value` or, for DSS and PFI, from the table's overall survival.
    `patient_ids` maps row numbers to patient ids.
    """
    if config.competing_value:
        statuses = table.get_cells(mapping.event)[patient_ids.index].map(normalize_text)
        is_competing_row = statuses.isin(list(map(normalize_text, config.competing_value)))
        is_competing = is_competing_row.groupby(patient_ids).any()[outcomes.index]
        if not is_competing.any() or (is_competing & outcomes["event"]).any():
            raise InputError(
                f"--competing_value={','.join(config.competing_value)} must be a status of some "
                f"censored patients in {mapping.event!r}, and of no patient with an event. Name "
                "the events with --event_value."
            )
        return is_competing
    if mapping.endpoint not in ("DSS", "PFI"):
        return pd.Series(False, outcomes.index)
    overall_config = CohortConfig(
        id_column=mapping.patient_id, time_unit=config.time_unit, endpoint="OS"
    )
    try:
        overall = read_outcomes(
            table, map_columns(table, overall_config), patient_ids, overall_config
        ).loc[outcomes.index]
    except InputError:  # The table does not record overall survival.
        return pd.Series(False, outcomes.index)
    ends_follow_up = overall["time_days"] <= outcomes["time_days"] + _TIME_TOLERANCE_DAYS
    return overall["event"] & ends_follow_up & ~outcomes["event"]
