"""The layouts of published benchmarks, whose split files also hold the outcomes.

MMP and PANTHER have a directory `NAME_k=K` for each fold, with a table for each role. Patho-Bench
has one table, with a column `fold_K` of roles for each fold.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from dcmil_jax.clinical.tables import Table, concatenate_tables, normalize_name, open_table
from dcmil_jax.errors import InputError

_FOLD_DIRECTORY_NAME = re.compile(r".*(?:\b|_)k=(\d+)", re.IGNORECASE)
_ROLE_TABLE_NAME = re.compile(r"(train|val|test)\.(?:csv|tsv|xlsx)", re.IGNORECASE)
_FOLD_COLUMN_NAME = re.compile(r"fold(\d+)")
_SINGLE_TABLE_NAME = "k=all.tsv"


def find_role_tables(directory: Path) -> dict[int, dict[str, Path]]:
    """Returns each fold's tables by role name. `directory` may also be that of a single fold."""
    directories: dict[int, Path] = {}
    for path in [directory] if _list_role_tables(directory) else sorted(directory.iterdir()):
        match = _FOLD_DIRECTORY_NAME.fullmatch(path.absolute().name)
        if path == directory or (match and path.is_dir()):
            fold_index = int(match[1]) if match else 0
            if (other_path := directories.setdefault(fold_index, path)) != path:
                raise InputError(
                    f"{directory} has two directories of fold {fold_index}: {other_path.name} and "
                    f"{path.name}. Copy the folds of one cohort to a directory of their own."
                )
    tables = {index: _list_role_tables(path) for index, path in directories.items()}
    for index, paths in tables.items():
        if "train" not in paths or len(paths) < 2:
            raise InputError(f"{directories[index]} needs both train.csv and test.csv.")
    return tables


def find_single_table(directory: Path) -> Path | None:
    """Returns Patho-Bench's table: k=all.tsv, or else the directory's only .tsv file."""
    paths = list(directory.glob(_SINGLE_TABLE_NAME)) or list(directory.glob("[!.]*.tsv"))
    return paths[0] if len(paths) == 1 else None


def find_fold_columns(table: Table) -> dict[int, str]:
    """Returns the columns `fold_K` by K."""
    return {
        int(match[1]): column
        for column in table.column_names
        if (match := _FOLD_COLUMN_NAME.fullmatch(normalize_name(column)))
    }


def open_benchmark_table(directory: Path, header_names: Sequence[str]) -> Table:
    """Returns the distinct rows of all of a benchmark's tables."""
    if role_tables := find_role_tables(directory):
        paths = [path for fold_paths in role_tables.values() for path in fold_paths.values()]
        tables = [open_table(path, header_names) for path in paths]
        return concatenate_tables(f"{directory} ({len(paths)} tables as one)", tables)
    if path := find_single_table(directory):
        return open_table(path, header_names)
    raise InputError(
        f"--clinical: {directory} is a directory, and has neither NAME_k=K/train.csv nor "
        f"{_SINGLE_TABLE_NAME}. Name the table itself."
    )


def _list_role_tables(directory: Path) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        match = _ROLE_TABLE_NAME.fullmatch(path.name)
        if match and (other_path := paths.setdefault(match[1].lower(), path)) != path:
            raise InputError(f"{directory} has both {other_path.name} and {path.name}. Keep one.")
    return paths
