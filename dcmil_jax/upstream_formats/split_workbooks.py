"""The DC-MIL authors' splits: one `data_K.xlsx` per fold, with the sheets `train` and `test`."""

import re
from pathlib import Path

import pandas as pd

from dcmil_jax.clinical import split_files
from dcmil_jax.clinical.tables import list_sheet_names, read_table

_WORKBOOK_NAME = re.compile(r"data_(\d+)\.xlsx", re.IGNORECASE)
# The sheets have pandas' default column names, and the first column holds the patient ids.
_ID_COLUMN = "0"
_HEADER_NAMES = (_ID_COLUMN, "1")


def is_upstream_splits(path: Path) -> bool:
    """Whether `path` is a `data_K.xlsx` file, or a directory that contains one."""
    return bool(_find_workbooks(path))


def read_any_splits(path: Path) -> pd.DataFrame:
    """Reads any format of `--splits` as distinct rows of patient_id, fold and role."""
    if not path.is_dir():
        return _read_file(path)
    if workbook_paths := _find_workbooks(path):
        return pd.concat(map(_read_file, workbook_paths), ignore_index=True).drop_duplicates()
    return split_files.read_splits(path)


def _find_workbooks(path: Path) -> list[Path]:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    return [candidate for candidate in candidates if _WORKBOOK_NAME.fullmatch(candidate.name)]


def _read_file(path: Path) -> pd.DataFrame:
    """Converts a workbook with `train` and `test` sheets. It is fold 0 unless named data_K.xlsx."""
    sheets_by_role = {
        role: sheet_name
        for sheet_name in list_sheet_names(path)
        if (role := split_files.parse_role(sheet_name))
    }
    if not {"train", "test"} <= sheets_by_role.keys():
        return split_files.read_splits(path)
    ids_by_role = {
        role: read_table(path, _HEADER_NAMES, sheet_name)[_ID_COLUMN]
        for role, sheet_name in sheets_by_role.items()
    }
    name_match = _WORKBOOK_NAME.fullmatch(path.name)
    return split_files.create_fold_table(int(name_match[1]) if name_match else 0, ids_by_role)
