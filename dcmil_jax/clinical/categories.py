"""Categorical covariates: their levels as text, `--merge_levels`, and another table's spellings."""

import logging
from collections.abc import Iterable, Sequence

import pandas as pd

from dcmil_jax.clinical.covariates import get_synonyms
from dcmil_jax.clinical.tables import format_values
from dcmil_jax.clinical.values import normalize_text
from dcmil_jax.errors import InputError

logger = logging.getLogger(__name__)

MIN_LEVEL_SIZE = 3
"""A level with fewer patients cannot be estimated, and may identify a patient."""


def is_continuous(column: pd.Series) -> bool:
    """Returns whether `column` is numeric with more than two values; else it is categorical."""
    return pd.api.types.is_numeric_dtype(column) and column.nunique() > 2


def format_categories(column: pd.Series) -> pd.Series:
    """Returns the values as text. Missing values stay missing."""
    is_numeric = pd.api.types.is_numeric_dtype(column)
    format_value = "{:.10g}".format if is_numeric else str
    return column.astype(object).map(format_value, na_action="ignore").astype(object)


def match_levels(column: pd.Series, levels: Iterable[str]) -> pd.Series:
    """Replaces each value with the one of `levels` that names it, and keeps the other values.

    Letter case is ignored, IIA matches Stage II, and a merged level I|II matches I and II.
    """
    levels_by_name = {
        normalize_text(name): level for level in levels for name in (*level.split("|"), level)
    }

    def find_level(name: str) -> str | None:
        # A substage takes precedence over its stage.
        names = sorted(get_synonyms(name), key=lambda text: -len(text.removeprefix("stage ")))
        return next(filter(None, map(levels_by_name.get, names)), None)

    def match_value(value: str) -> str:
        matches = set(filter(None, map(find_level, value.split("|"))))
        return find_level(value) or (matches.pop() if len(matches) == 1 else value)

    texts = format_categories(column)
    return texts.map({value: match_value(value) for value in texts.dropna().unique()}).astype(
        object
    )


def merge_levels(columns: pd.DataFrame, clauses: Sequence[str]) -> pd.DataFrame:
    """Applies each `--merge_levels` clause column=a|b. The merged level is named a|b."""
    columns = columns.copy()
    merged_names: set[tuple[str, str]] = set()
    for clause in clauses:
        name, _, choices = map(str.strip, clause.partition("="))
        members = [member.strip() for member in choices.split("|")]
        if name not in columns or len(members) < 2 or not all(members):
            raise InputError(
                f"--merge_levels={clause} is not of the form column=a|b, with a column of "
                "--covariates or --subgroups. Quote the flag, since the shell interprets |."
            )
        member_names = {(name, normalize_text(member)) for member in members}
        if member_names & merged_names:
            raise InputError(f"--merge_levels={clause} repeats a level of an earlier clause.")
        merged_names |= member_names
        level = "|".join(members)
        columns[name] = match_levels(columns[name], [level])
        if level not in (levels := set(columns[name].dropna())):
            logger.warning(
                "--merge_levels=%s matches no patient. The values are %s.",
                clause,
                format_values(sorted(levels)),
            )
    return columns
