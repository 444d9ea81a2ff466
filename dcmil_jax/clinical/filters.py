"""Parses `--where` clauses, and selects the rows of a clinical table that meet them.

A row with a missing value meets no clause on that column, as in SQL: `stage!=IV` drops it too.
"""

import logging
import math
import operator
import re
from typing import NamedTuple

import pandas as pd

from dcmil_jax.clinical import covariates, values
from dcmil_jax.clinical.column_mapping import ColumnMapping
from dcmil_jax.clinical.tables import Table, format_values, normalize_name
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SITE_NAMES = ("hospital", "site")

logger = logging.getLogger(__name__)


class Clause(NamedTuple):
    column_name: str
    operator: str
    """One of =, !=, <, <=, > and >=."""
    operands: tuple[str, ...]
    """The alternatives of = and !=, or the one threshold of a comparison."""

    def __str__(self) -> str:
        return f"{self.column_name}{self.operator}{'|'.join(self.operands)}"

    def redact_operands(self, placeholder: str) -> str:
        """Returns the clause's text with `placeholder` as its only operand."""
        return str(self._replace(operands=(placeholder,)))


def parse_clause(text: str) -> Clause:
    """Splits `text` at the operator that ends in its first `=`, or else at its first `<` or `>`.

    So `age_group=<65` selects the category `<65`, and `age>65=yes` reads the column `age>65`.
    """
    name, *rest = map(
        str.strip, re.split("([!<>]?=)" if "=" in text else "([<>])", text, maxsplit=1)
    )
    if not (name and rest and rest[1]):
        raise InputError(
            f"--where={text} is not of the form column=a|b, column!=a|b or column>=number "
            "(also <, <= and >). Quote the flag, since the shell interprets <, > and |."
        )
    return Clause(name, rest[0], tuple(map(str.strip, rest[1].split("|"))))


def apply_filters(
    table: Table, mapping: ColumnMapping, patient_ids: pd.Series, config: CohortConfig
) -> pd.Series:
    """Returns whether each row meets all clauses. `patient_ids` maps row numbers to patient ids."""
    is_selected = pd.Series(True, index=patient_ids.index)
    for clause in map(parse_clause, config.where):
        cells = _read_cells(table, mapping, patient_ids, clause, config.site_column)
        if clause.operator in _COMPARISONS:
            is_match = _compare_cells(cells, clause, table.separator)
        else:
            is_match = _match_cells(cells, clause)
        if not is_match.any():
            raise InputError(
                f"no row matches --where={clause}. "
                f"The values are {format_values(sorted(cells.dropna().unique()))}."
            )
        if clause.operator != "=" and (missing_count := is_match[is_selected].isna().sum()):
            logger.warning(
                "--where=%s also drops %d rows in which %s is missing.",
                clause,
                missing_count,
                clause.column_name,
            )
        is_selected &= is_match.fillna(False).astype(bool)
    if not is_selected.any():
        raise InputError(f"no row matches all of --where={','.join(config.where)}.")
    return is_selected


def _read_cells(
    table: Table,
    mapping: ColumnMapping,
    patient_ids: pd.Series,
    clause: Clause,
    site_column: str | None,
) -> pd.Series:
    """`hospital` and `site` are the study's hospitals, unless `table` has a column of that name."""
    name = clause.column_name
    if normalize_name(name) not in _SITE_NAMES or table.find_columns([name]):
        return covariates.read_covariate(table, mapping, patient_ids, name, "--where=")
    sites = covariates.read_sites(table, mapping, patient_ids, site_column)
    if sites.isna().all():
        raise InputError(
            f"--where={clause} needs hospitals, and no patient has one. Set --site_column to the "
            "column of hospitals."
        )
    return sites


def _match_cells(cells: pd.Series, clause: Clause) -> pd.Series:
    """Evaluates = or !=. The result of != is NA for a missing value."""
    synonyms_by_cell = {cell: covariates.get_synonyms(cell) for cell in cells.dropna().unique()}
    operands = set(map(values.normalize_text, clause.operands))
    is_equal = cells.isin([cell for cell, names in synonyms_by_cell.items() if names & operands])
    unmatched_operands = sorted(operands.difference(*synonyms_by_cell.values()))
    # An = that matches nothing is an error instead.
    if unmatched_operands and (is_equal.any() or clause.operator == "!="):
        logger.warning(
            "--where: no %s is %s.", clause.column_name, format_values(unmatched_operands)
        )
    if clause.operator == "=":
        return is_equal
    return (~is_equal).astype("boolean").mask(covariates.group_stages(cells).isna())


def _compare_cells(cells: pd.Series, clause: Clause, separator: str | None) -> pd.Series:
    """Evaluates a comparison of numbers or of cancer stages. A missing value gives NA."""
    threshold_text = "|".join(clause.operands)
    if (numbers := covariates.parse_stage_numbers(cells)) is not None:
        threshold = covariates.STAGE_NUMBERS.get(
            values.normalize_text(threshold_text).removeprefix("stage "), math.nan
        )
        expected = "one stage from 0 to IV. Select substages with =, as in stage=IIB|III|IV"
    else:
        numbers = covariates.parse_covariate(cells, separator)
        if not pd.api.types.is_numeric_dtype(numbers):
            raise InputError(
                f"--where={clause} needs numbers or cancer stages, and {clause.column_name} has "
                f"the categories {format_values(sorted(cells.dropna().unique()))}. Use = or !=."
            )
        threshold = pd.to_numeric(threshold_text, errors="coerce")
        expected = "one number, without a unit"
    if math.isnan(threshold):
        raise InputError(f"--where={clause}: {clause.operator} takes {expected}.")
    return _COMPARISONS[clause.operator](numbers.astype("Float64"), threshold)
