"""Atomic writes, CSV and JSON files, and cache keys."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dcmil_jax.errors import InputError

# A spreadsheet evaluates a cell that starts with one of these. A leading apostrophe prevents it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a hidden temporary path, which is renamed to `path` if the block does not raise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Deletes the temporary files that a killed `write_file_atomically` left below `directory`."""
    for path in directory.rglob(f".{'[0-9a-f]' * 32}.partial"):
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON: NaN raises a ValueError."""
    text = json.dumps(value, indent=2, allow_nan=False, default=_convert_to_json)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Writes `table` with text escaped, so that no spreadsheet evaluates it as a formula."""
    escaped_table = table.rename(columns=_escape_formula)
    for name, column in escaped_table.items():
        if not pd.api.types.is_numeric_dtype(column):
            escaped_table[name] = column.astype(object).map(_escape_formula)
    with write_file_atomically(path) as temporary_path:
        escaped_table.to_csv(temporary_path, index=False, lineterminator="\n")


def read_csv(path: Path, numeric_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Reads a table that `write_csv` wrote. Columns other than `numeric_columns` are text."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unescape_formula)
    try:
        return table.assign(**{name: pd.to_numeric(table[name]) for name in numeric_columns})
    except (KeyError, ValueError) as error:
        raise InputError(
            f"Cannot parse {path}: {error}. Expected numbers in {', '.join(numeric_columns)}."
        ) from error


def unescape_formula(text: str) -> str:
    """Reverses the escaping of `write_csv`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def compute_cache_key(*parts: Any) -> str:
    """Returns 16 hex digits that hash dataclasses, arrays, paths and JSON values."""
    text = json.dumps(parts, sort_keys=True, default=_convert_to_json)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of the file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: Path) -> tuple[int, int]:
    """Returns the size and the modification time, which change when a file is replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _convert_to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value)
