"""Reads `--splits`: a table of patient_id,fold,role, `splits_K.csv` files, or a benchmark's."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from dcmil_jax.clinical import barcodes, benchmarks, sources
from dcmil_jax.clinical.tables import Table, normalize_name, open_table, read_table
from dcmil_jax.clinical.values import mask_missing_values, parse_numbers, raise_on_invalid_cells
from dcmil_jax.errors import InputError

_ROLES_BY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_COLUMNS = ["patient_id", "fold", "role"]
# A row of Patho-Bench's table holds up to three role names, so its header must match more.
_HEADER_NAMES = (*_COLUMNS, *_ROLES_BY_NAME, "case_id", "fold_0", "fold_1", "fold_2")
_FOLD_FILE_NAME = re.compile(r"splits_(\d+)\.(?:csv|xlsx)", re.IGNORECASE)
_MAX_FOLD_INDEX = 10**6


def read_splits(path: Path) -> pd.DataFrame:
    """Returns the distinct rows of patient_id, fold and role in a file or a directory."""
    if not path.is_dir():
        tables = [_read_split_file(path)]
    elif paths := [file for file in sorted(path.iterdir()) if _FOLD_FILE_NAME.fullmatch(file.name)]:
        tables = list(map(_read_split_file, paths))
    elif role_tables := benchmarks.find_role_tables(path):
        tables = [_read_role_tables(*item) for item in role_tables.items()]
    elif table_path := benchmarks.find_single_table(path):
        tables = [_read_split_file(table_path)]
    else:
        raise InputError(
            f"--splits: {path} contains no data_K.xlsx or splits_K.csv files, no "
            "NAME_k=K/train.csv and no k=all.tsv."
        )
    return pd.concat(tables, ignore_index=True).drop_duplicates()


def parse_role(name: str) -> str | None:
    """Returns train, validation or test for any spelling of one, and otherwise None."""
    return _ROLES_BY_NAME.get(normalize_name(name))


def create_fold_table(fold_index: int, ids_by_role: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """Returns one fold's distinct rows of patient_id, fold and role. Empty ids are skipped."""
    rows = [
        (barcodes.parse_patient_id(patient_id), fold_index, role)
        for role, patient_ids in ids_by_role.items()
        for patient_id in patient_ids
        if patient_id
    ]
    return pd.DataFrame(rows, columns=_COLUMNS).drop_duplicates()


def _read_split_file(path: Path) -> pd.DataFrame:
    table = open_table(path, _HEADER_NAMES)
    if not table.find_columns(["role"]) and (fold_columns := benchmarks.find_fold_columns(table)):
        return pd.concat(_parse_fold_column(table, *item) for item in fold_columns.items())
    if table.find_columns(_COLUMNS) or not table.find_columns(["train"]):
        return _read_long_format(path)
    name_match = _FOLD_FILE_NAME.fullmatch(path.name)
    ids_by_name = {column: table.get_cells(column) for column in table.find_columns(_ROLES_BY_NAME)}
    return _create_published_fold(int(name_match[1]) if name_match else 0, ids_by_name)


def _get_patient_ids(table: Table) -> pd.Series:
    return table.get_cells(table.resolve_column("case_id", aliases=sources.ID_COLUMNS))


def _read_role_tables(fold_index: int, paths: Mapping[str, Path]) -> pd.DataFrame:
    ids_by_name = {
        name: _get_patient_ids(open_table(path, sources.ID_COLUMNS)) for name, path in paths.items()
    }
    return _create_published_fold(fold_index, ids_by_name)


def _parse_fold_column(table: Table, fold_index: int, column: str) -> pd.DataFrame:
    """A patient with an empty cell is not in the fold."""
    cells, patient_ids = mask_missing_values(table.get_cells(column)), _get_patient_ids(table)
    roles = cells.map(parse_role, na_action="ignore")
    if cells.isna().all():
        raise table.create_error(f"the column {column!r} is empty. Fill it in, or remove it.")
    try:
        raise_on_invalid_cells(
            cells, cells.notna() & roles.isna(), "are not roles", "Expected train, val or test."
        )
    except InputError as error:
        raise table.create_error(str(error)) from None
    return _create_published_fold(fold_index, dict(list(patient_ids.groupby(roles))))


def _create_published_fold(fold_index: int, ids_by_name: Mapping[str, pd.Series]) -> pd.DataFrame:
    """`ids_by_name` has the ids under any spelling of each role."""
    ids_by_role = {_ROLES_BY_NAME[normalize_name(name)]: ids for name, ids in ids_by_name.items()}
    if "validation" in ids_by_role:
        # SurvPath's test patients are in `val`, and some of its files repeat them in `test`.
        validation_ids = set(ids_by_role["validation"]) - {""}
        test_ids = set(ids_by_role.get("test", ())) - {""}
        if not test_ids or test_ids == validation_ids:
            ids_by_role["test"] = ids_by_role.pop("validation")
    return create_fold_table(fold_index, ids_by_role)


def _read_long_format(path: Path) -> pd.DataFrame:
    """Reads a table with the columns patient_id, fold and role."""
    rows = read_table(path, _COLUMNS)
    rows = rows[(rows["fold"] != "") | (rows["role"] != "")]
    patient_ids, roles = rows["patient_id"], rows["role"].map(parse_role)
    try:
        fold_indices = parse_numbers(rows["fold"])
        is_valid_index = fold_indices.between(0, _MAX_FOLD_INDEX) & (fold_indices % 1 == 0)
        raise_on_invalid_cells(patient_ids, patient_ids == "", "are empty", "Fill them in.")
        raise_on_invalid_cells(
            rows["fold"], ~is_valid_index, "are not fold indices", "Expected integers from 0."
        )
        raise_on_invalid_cells(
            rows["role"], roles.isna(), "are not roles", "Expected train, validation or test."
        )
    except InputError as error:
        raise InputError(f"--splits: {path}: {error}") from None
    return rows.assign(
        patient_id=patient_ids.map(barcodes.parse_patient_id),
        fold=fold_indices.astype(int),
        role=roles,
    )
