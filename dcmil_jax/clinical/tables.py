"""Reads a user's table (CSV, TSV, Excel or a data frame) as cells of stripped text."""

import collections
import csv
import dataclasses
import difflib
import functools
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dcmil_jax.clinical import table_files
from dcmil_jax.errors import InputError
from dcmil_jax.runtime.files import unescape_formula

ROW_NAMES_COLUMN = "row names"
"""The name given to an unnamed first column, in which R and pandas write their row labels."""

_MAX_ROW_COUNT = 500_000
_MAX_CELL_COUNT = 100_000_000
_MAX_HEADER_ROWS = 100
_SEPARATORS = ",\t;|"
_CELL_DELIMITER = "\0"
_TOTAL_ROW_LABELS = ("total", "totals", "grand total")
_R_SPACE_SEPARATED_HEADER = re.compile(r'"[^"]+"( "[^"]+")+\s*')
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"
_ENCODING_HINT = "Save the file as 'CSV UTF-8' or as .xlsx."

logger = logging.getLogger(__name__)


def normalize_name(name: str) -> str:
    """Returns a column name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def format_values(values: Iterable[object], max_count: int = 12) -> str:
    """Returns the first `max_count` values, quoted and comma-separated, for an error message."""
    quoted_values = [repr(str(value)) for value in values]
    omitted_count = len(quoted_values) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_values[:max_count]) + suffix


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    """The path, or "data frame". It prefixes error messages."""
    header: list[str]
    rows: Mapping[int, str]
    """Each row's cells joined by NUL, by 1-based row number, without trailing empty cells.

    One string a row takes about the file's size in memory, and one a cell over ten times that.
    """
    separator: str | None
    """None for a workbook."""
    is_header_shifted: bool = False
    """Whether the file's header lacks a cell for the first column, as from R's `write.table`."""

    @functools.cached_property
    def _keys_by_column(self) -> dict[str, str]:
        return {column: normalize_name(column) for column in self.header if column}

    @property
    def column_names(self) -> list[str]:
        return list(self._keys_by_column)

    def find_columns(self, names: Iterable[str]) -> list[str]:
        """Returns the columns that match one of `names` after `normalize_name`."""
        keys = set(map(normalize_name, names))
        return [column for column, key in self._keys_by_column.items() if key in keys]

    def resolve_column(self, name: str, flag_prefix: str = "", aliases: Sequence[str] = ()) -> str:
        """Returns the only column that `name` refers to, or raises InputError.

        Tries the exact name, the normalized name, the name after a GDC prefix such as
        `demographic.`, and then each of `aliases`. `flag_prefix` precedes `name` in messages.
        """
        columns = self.column_names
        if name in columns:
            return name
        prefixed_columns = [
            column
            for column in columns
            if normalize_name(column.partition(".")[2]) == normalize_name(name)
        ]
        alias_matches = [self.find_columns([alias]) for alias in aliases]
        for matches in [self.find_columns([name]), prefixed_columns, *alias_matches]:
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise self.create_error(
                    f"{flag_prefix}{name} could be {format_values(matches)}. Use the exact name."
                )
        if similar_columns := difflib.get_close_matches(name, columns, n=3):
            hint = f"Did you mean {format_values(similar_columns)}?"
        else:
            hint = f"Its columns are {format_values(columns)}."
        if any(_UNDECODABLE in column for column in columns):
            hint += f" The header is not UTF-8 text. {_ENCODING_HINT}"
        raise self.create_error(f"there is no column for {flag_prefix}{name}. {hint}")

    def get_cells(self, column: str) -> pd.Series:
        """Returns the text of `column` by row number. Columns of one name must have equal cells."""
        indices = [index for index, name in enumerate(self.header) if name == column]
        texts, *duplicates = ([_get_cell(row, i) for row in self.rows.values()] for i in indices)
        if any(duplicate != texts for duplicate in duplicates):
            raise self.create_error(
                f"{len(indices)} columns are named {column!r}. Rename all but one."
            )
        for row_number, text in zip(self.rows, texts, strict=True):
            if _UNDECODABLE in text:
                raise self.create_error(
                    f"the column {column!r} is not UTF-8 text (first: {text!r} in row "
                    f"{row_number}). {_ENCODING_HINT}"
                )
        texts = list(map(unescape_formula, texts))
        return pd.Series(texts, index=list(self.rows), name=column, dtype=object)

    def count_matches(
        self, pattern: re.Pattern[str], row_numbers: Iterable[int]
    ) -> collections.Counter[str]:
        """Returns, for each column, in how many of the rows its cell starts with `pattern`."""
        return collections.Counter(
            column
            for row_number in row_numbers
            for column, cell in zip(self.header, _split_row(self.rows[row_number]), strict=False)
            if column and pattern.match(cell)
        )

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")


def read_table(path: Path, columns: Sequence[str], sheet_name: str | None = None) -> pd.DataFrame:
    """Returns `columns` as text, indexed by the file's row numbers. An empty cell is ""."""
    table = open_table(path, columns, sheet_name)
    return pd.DataFrame({name: table.get_cells(table.resolve_column(name)) for name in columns})


def open_table(
    source: Path | pd.DataFrame, header_names: Iterable[str], sheet_name: str | None = None
) -> Table:
    """Reads a table, with the sheet, separator and header row that best match `header_names`."""
    header_keys = set(map(normalize_name, header_names))
    if isinstance(source, pd.DataFrame):
        if source.empty:
            raise InputError(f"data frame is empty (shape {source.shape}).")
        text = source.to_csv(index=any(name is not None for name in source.index.names))
        rows = table_files.parse_lines(io.StringIO(text, newline=None), ",", "data frame")
        return _build_table("data frame", rows, ",", header_keys)

    table_files.validate_file(source)
    if table_files.is_workbook(source):
        with table_files.open_sheets(source) as sheets:
            sheet = sheets[sheet_name or _select_sheet(sheets, source, header_keys)]
            rows = table_files.stream_sheet_rows(source, sheet)
            return _build_table(str(source), rows, None, header_keys)

    lines = table_files.stream_lines(source)
    first_lines = list(itertools.islice(lines, _MAX_HEADER_ROWS))
    separator = _select_separator(first_lines, header_keys)
    rows = table_files.parse_lines(itertools.chain(first_lines, lines), separator, str(source))
    # In a comma-separated file, unquoted decimal commas also add one cell to every row.
    may_omit_first_name = separator != "," or all(line[0] == '"' for line in first_lines[:2])
    return _build_table(str(source), rows, separator, header_keys, may_omit_first_name)


def concatenate_tables(name: str, tables: Sequence[Table]) -> Table:
    """Returns the distinct rows of `tables`, numbered from 1. They must have the same columns."""
    first_table = tables[0]
    rows: dict[str, None] = {}
    header = [column for column in first_table.header if column != ROW_NAMES_COLUMN]
    for table in tables:
        if missing_columns := set(header) ^ (set(table.header) - {ROW_NAMES_COLUMN}):
            raise table.create_error(
                f"it differs from {first_table.name} in the columns "
                f"{format_values(sorted(missing_columns))}. Give all tables the same columns."
            )
        indices = [table.header.index(column) for column in header]
        for row in table.rows.values():
            cells = _split_row(row) + [""] * len(table.header)
            rows[_CELL_DELIMITER.join(cells[index] for index in indices)] = None
    return Table(name, header, dict(enumerate(rows, start=1)), first_table.separator)


def list_sheet_names(path: Path) -> list[str]:
    """Returns the visible sheets of a workbook, or an empty list for a text file."""
    if not table_files.is_workbook(path):
        return []
    with table_files.open_sheets(path) as sheets:
        return list(sheets)


def _split_row(row: str) -> list[str]:
    return row.split(_CELL_DELIMITER)


def _get_cell(row: str, index: int) -> str:
    cells = row.split(_CELL_DELIMITER, index + 1)
    return cells[index] if index < len(cells) else ""


def _join_rows(name: str, rows: Iterable[list[str]]) -> tuple[dict[int, str], dict[int, int]]:
    """Returns the non-blank rows as `Table.rows`, and their cell counts with empty cells."""
    joined_rows, cell_counts, total_cell_count = {}, {}, 0
    for row_number, cells in enumerate(rows, start=1):
        if row := _CELL_DELIMITER.join(map(str.strip, cells)).rstrip(_CELL_DELIMITER):
            joined_rows[row_number], cell_counts[row_number] = row, len(cells)
        total_cell_count += len(cells)
        if len(joined_rows) > _MAX_ROW_COUNT or total_cell_count > _MAX_CELL_COUNT:
            raise InputError(
                f"{name} exceeds {_MAX_ROW_COUNT:,} rows or {_MAX_CELL_COUNT:,} cells at row "
                f"{row_number:,}. Remove unused columns and rows."
            )
    if not joined_rows:
        raise InputError(f"{name} is empty.")
    return joined_rows, cell_counts


def _build_table(
    name: str,
    file_rows: Iterable[list[str]],
    separator: str | None,
    header_keys: Collection[str],
    may_omit_first_name: bool = False,
) -> Table:
    rows, cell_counts = _join_rows(name, file_rows)
    header_numbers = _find_header_rows(rows, header_keys)
    header = list(map(unescape_formula, _split_row(rows[header_numbers[0]])))
    header_rows = {
        rows[row_number] for row_number in header_numbers
    }  # Concatenated exports repeat them.
    body = {
        row_number: row
        for row_number, row in rows.items()
        if row_number > header_numbers[-1] and row not in header_rows
    }
    if body:
        last_number = max(body)
        label = next(filter(None, _split_row(body[last_number])))
        if label.lower().rstrip(":") in _TOTAL_ROW_LABELS:
            logger.warning("%s: skipping row %d, which is a row of totals.", name, last_number)
            del body[last_number]
    if not body:
        raise InputError(f"{name} has no rows below its header.")

    long_rows = [
        row_number for row_number, row in body.items() if row.count(_CELL_DELIMITER) >= len(header)
    ]
    row_names = {_get_cell(row, 0) for row in body.values()} - {""}
    has_row_names = len(row_names) == len(body)
    is_header_shifted = (
        may_omit_first_name
        and has_row_names
        and bool(long_rows)
        and cell_counts[header_numbers[0]] == len(header)
        and all(cell_counts[row_number] == len(header) + 1 for row_number in body)
    )
    if is_header_shifted:
        header.insert(0, "")
    elif separator and long_rows:
        raise InputError(
            f"{name}: {len(long_rows)} rows have more cells than the header has names "
            f"(first: row {long_rows[0]}). Name every column, and quote values that "
            f"contain {separator!r}."
        )
    if has_row_names and not header[0]:
        header[0] = ROW_NAMES_COLUMN
    return Table(name, header, body, separator, is_header_shifted)


def _find_header_rows(rows: Mapping[int, str], header_keys: Collection[str]) -> list[int]:
    """Returns the row numbers of the header. The first has the column names."""
    row_numbers = list(itertools.islice(rows, _MAX_HEADER_ROWS))
    # GDC's Biotab files start with names, alternative names and data element ids.
    if len(row_numbers) > 2 and rows[row_numbers[2]].startswith("CDE_ID:"):
        return row_numbers[:3]
    _, header_index = _find_header(
        (_split_row(rows[row_number]) for row_number in row_numbers), header_keys
    )
    return [row_numbers[header_index]]


class _HeaderScore(NamedTuple):
    """How likely a row is the header. Scores compare lexicographically."""

    capped_match_count: int = -1
    """At most 2, so that a header with two known names outranks a comment with more."""
    is_not_comment: bool = False
    match_count: int = 0
    has_several_cells: bool = False


def _find_header(
    rows: Iterable[Sequence[str]], header_keys: Collection[str]
) -> tuple[_HeaderScore, int]:
    """Returns the highest score among `rows`, and the index of the first row that has it."""
    best_score, best_index = _HeaderScore(), 0
    for row_index, row in enumerate(rows):
        match_count = len(set(map(normalize_name, row)).intersection(header_keys))
        score = _HeaderScore(
            capped_match_count=min(match_count, 2),
            is_not_comment=not (row and row[0].startswith("#")),
            match_count=match_count,
            has_several_cells=sum(map(bool, row)) > 1,
        )
        if score > best_score:
            best_score, best_index = score, row_index
    return best_score, best_index


def _select_separator(first_lines: Sequence[str], header_keys: Collection[str]) -> str:
    if first_lines and _R_SPACE_SEPARATED_HEADER.fullmatch(first_lines[0]):
        return " "

    def score_separator(separator: str) -> tuple[_HeaderScore, int]:
        rows = csv.reader(first_lines, delimiter=separator, skipinitialspace=True)
        try:
            score, header_index = _find_header(rows, header_keys)
        except csv.Error:  # Under a wrong separator, a long line exceeds the field size limit.
            return _HeaderScore(), 0
        return score, -header_index

    return max(_SEPARATORS, key=score_separator)


def _select_sheet(sheets: Mapping[str, Any], path: Path, header_keys: Collection[str]) -> str:
    """Returns the sheet whose header best matches `header_keys`. A tie raises InputError."""
    scores = {}
    for name, sheet in sheets.items():
        first_rows = itertools.islice(table_files.stream_sheet_rows(path, sheet), _MAX_HEADER_ROWS)
        score, _ = _find_header(first_rows, header_keys)
        scores[name] = score._replace(has_several_cells=False)  # Too weak to break a tie.
    best_score = max(scores.values())
    best_names = [name for name, score in scores.items() if score == best_score]
    if len(best_names) > 1 and best_score.match_count:
        raise InputError(
            f"{path}: the sheets {format_values(best_names)} all have the expected columns. "
            "Save the intended sheet as a separate file."
        )
    return best_names[0]
