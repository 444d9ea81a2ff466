"""Parses cells of text as numbers and dates. Each series is indexed by row number."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dcmil_jax.clinical import sources
from dcmil_jax.errors import InputError

DATE_PATTERN = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d|(19|20)\d\d[01]\d[0-3]\d$"
    r"|\d\d?[- ][a-z]{3,9}[- ]\d\d|[a-z]{3,9} \d\d?,? \d{4}",
    re.IGNORECASE,
)
"""Matches the start of a cell that resembles a date."""

_GROUPED_NUMBER = r"[+-]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:{decimal}\d+)?"
_PLAIN_NUMBER = r"[+-]?(?:[0-9]+{decimal}?[0-9]*|{decimal}[0-9]+)(?:[eE][+-]?[0-9]+)?"
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y"),
    *("%d-%b-%Y", "%d-%B-%Y", "%d-%b-%y", "%b-%d-%Y", "%B-%d-%Y"),
)
# A spreadsheet may export a date as a serial number, which counts days since this date.
_SPREADSHEET_EPOCH = pd.Timestamp("1899-12-30")


def mask_missing_values(cells: pd.Series) -> pd.Series:
    """Replaces missing-value markers, such as `N/A` and `[Not Available]`, with NaN."""
    is_marker = cells.str.lower().str.strip("[]").isin(sources.MISSING_VALUES)
    return cells.mask(is_marker | (cells == sources.BIOTAB_MISSING_VALUE))


def split_words(name: str) -> str:
    """Returns a column name as lower-case words: `followUp_days` gives `follow up days`."""
    return (
        re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", name).lower().strip()
    )


def normalize_text(cell: str) -> str:
    """Normalizes case, whitespace and Unicode form, and removes a final period or `.0`."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    return re.sub(r"(?<=\d)[.,]0+$|\.$", "", text)


def raise_on_invalid_cells(
    cells: pd.Series, is_invalid: pd.Series, problem: str, hint: str
) -> None:
    """Raises an InputError that names the column and the first row where `is_invalid` is true."""
    if is_invalid.any():
        invalid_cells = cells[is_invalid]
        raise InputError(
            f"{len(invalid_cells)} of {len(cells)} values of {cells.name!r} {problem} "
            f"(first: {invalid_cells.iloc[0]!r} in row {invalid_cells.index[0]}). {hint}"
        )


def parse_numbers(cells: pd.Series, separator: str | None = None) -> pd.Series:
    """Returns floats, with NaN for a cell that is not a number.

    Uses the decimal mark, point or comma, that parses more cells. If both parse equally many, as
    with `1,234`, the file's field `separator` may decide; otherwise InputError is raised.
    """
    text = cells.fillna("").astype(str).str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    point_values = _parse_with_marks(text, decimal_mark=".", thousands_mark=",")
    comma_values = _parse_with_marks(text, decimal_mark=",", thousands_mark=".")
    if point_values.count() != comma_values.count():
        return point_values if point_values.count() > comma_values.count() else comma_values

    is_ambiguous = point_values.fillna(np.inf) != comma_values.fillna(np.inf)
    has_comma = text[is_ambiguous].str.contains(",", regex=False).any()
    has_point = text[is_ambiguous].str.contains(".", regex=False).any()
    # A mark that every number contains is more likely a decimal mark than a thousands separator.
    is_always_marked = is_ambiguous.sum() == point_values.count()
    if not has_comma and (separator in (None, ",") or is_always_marked):
        return point_values
    if not has_point and separator == ";" and is_always_marked:
        return comma_values
    raise_on_invalid_cells(
        cells,
        is_ambiguous,
        "could have a decimal mark or a thousands separator",
        "Write the column with decimal points and no thousands separators.",
    )
    return point_values


def _parse_with_marks(text: pd.Series, *, decimal_mark: str, thousands_mark: str) -> pd.Series:
    thousands_pattern = f"[{thousands_mark} '\u2019]"
    number_pattern = f"(?:{_PLAIN_NUMBER}|{_GROUPED_NUMBER})".format(
        decimal=f"[{decimal_mark}]", thousands=thousands_pattern
    )
    literals = text[text.str.fullmatch(number_pattern)]
    literals = literals.str.replace(thousands_pattern, "", regex=True)
    numbers = literals.str.replace(decimal_mark, ".").astype(object).astype(float)
    return numbers.where(np.isfinite(numbers)).reindex(text.index)


def parse_dates(columns: Sequence[pd.Series]) -> list[pd.Series]:
    """Returns each column's dates as days since an epoch. One format must parse all columns."""
    date_cells = [mask_missing_values(column).dropna() for column in columns]
    all_cells = pd.concat(date_cells, keys=range(len(columns)))
    text = all_cells.astype(object).str.replace(r"[T ]\d{1,2}:\d\d.*$", "", regex=True)
    text = text.str.replace(r"[\s,./-]+", "-", regex=True)
    is_serial_number = text.str.fullmatch(r"[1-5]\d{4}").astype(bool)
    candidates = [text.where(is_serial_number).astype(float)]
    for date_format in _DATE_FORMATS:
        dates = pd.to_datetime(text, format=date_format, errors="coerce")
        dates = dates.where(dates.dt.year.between(1900, 2100))
        candidates.append((dates - _SPREADSHEET_EPOCH).dt.days)
    best, second_best = sorted(candidates, key=lambda days: -days.count())[:2]

    def select_column(stacked: pd.Series, column_index: int) -> pd.Series:
        selected = stacked[stacked.index.get_level_values(0) == column_index]
        return selected.droplevel(0).reindex(columns[column_index].index)

    hint = "Write the dates as YYYY-MM-DD, or set --time_column to a column of durations."
    parsed_columns = []
    for column_index, column in enumerate(columns):
        days = select_column(best, column_index)
        is_unparsed = mask_missing_values(column).notna() & days.isna()
        raise_on_invalid_cells(column, is_unparsed, "are not dates in one format", hint)
        if second_best.count() == len(all_cells):
            is_ambiguous = days.notna() & (days != select_column(second_best, column_index))
            problem = "are ambiguous: the day or the month could come first"
            raise_on_invalid_cells(column, is_ambiguous, problem, hint)
        parsed_columns.append(days.astype(float))
    return parsed_columns


def aggregate_by_patient(cells: pd.Series, patient_ids: pd.Series) -> pd.Series:
    """Returns each patient's only non-missing value. Conflicting rows raise InputError."""
    groups = cells[patient_ids.index].groupby(patient_ids)
    value_counts = groups.nunique()
    conflicting_ids = value_counts.index[value_counts > 1]
    if len(conflicting_ids):
        row_numbers = groups.get_group(conflicting_ids[0]).dropna().drop_duplicates().index
        raise InputError(
            f"{len(conflicting_ids)} of {len(value_counts)} patients have conflicting values of "
            f"{cells.name!r} (first: {conflicting_ids[0]}, in rows "
            f"{', '.join(map(str, row_numbers))}). Keep one value per patient."
        )
    return groups.first()
