"""Streams the rows of a text file, a compressed text file or a workbook, in bounded memory."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from dcmil_jax.errors import InputError

MAX_UNCOMPRESSED_BYTES = 500_000_000
_MAX_LINE_LENGTH = 5_000_000
_CHUNK_BYTES = 1 << 20
_OPENERS_BY_SUFFIX: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVE_ERRORS = (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError)
_WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, ParseError)


def validate_file(path: Path) -> None:
    """Raises InputError unless `path` has a supported format and size."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Expected a CSV, TSV or Excel file.")
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: {path.suffix} is not supported. Save it as .xlsx or CSV.")
    _validate_size(path, path.stat().st_size)
    if path.suffix.lower() in (*_OPENERS_BY_SUFFIX, ".zip"):
        with _open_bytes(path) as file:
            while file.read(_CHUNK_BYTES):
                _validate_size(path, file.tell())


def stream_lines(path: Path) -> Iterator[str]:
    """Yields the lines of UTF-8 text. An undecodable byte becomes U+FFFD."""
    with (
        _open_bytes(path) as file,
        io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as text,
    ):
        while line := text.readline(_MAX_LINE_LENGTH):
            if "\0" in line:
                raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.")
            if len(line) == _MAX_LINE_LENGTH:
                raise InputError(
                    f"{path} has a line of over {_MAX_LINE_LENGTH:,} characters. "
                    "Remove unused columns."
                )
            yield line


def parse_lines(lines: Iterable[str], separator: str, table_name: str) -> Iterator[list[str]]:
    """Yields the cells of each row. An unbalanced quote raises InputError."""
    # The appended line parses as an empty row, unless an unclosed quote consumes it.
    rows = csv.reader(itertools.chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
    row: list[str] = []
    row_number = line_count = 0
    try:
        for row_number, row in enumerate(rows, start=1):
            # Two unbalanced quotes are valid CSV, and merge the rows between them into one cell.
            if rows.line_num > line_count + 1 and any(
                "\n" in cell and cell.count(separator) >= max(len(row) - 1, 2) for cell in row
            ):
                raise InputError(
                    f"{table_name}: a quote in row {row_number} spans other rows. Close it."
                )
            line_count = rows.line_num
            yield row
    except csv.Error as error:
        raise InputError(
            f"Cannot parse {table_name} after row {row_number} ({error}). "
            "Check for an unclosed quote."
        ) from None
    if row:
        raise InputError(f"{table_name} has an unclosed quote in row {row_number}. Close it.")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


@contextlib.contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the visible sheets by name, for `stream_sheet_rows`."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _validate_size(path, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    except _WORKBOOK_ERRORS as error:
        raise InputError(f"{path} is not an Excel workbook ({error}). Save it again.") from None
    with contextlib.closing(workbook):
        yield {
            sheet.title: sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"
        }


def stream_sheet_rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    """Yields the text of each row, up to that row's last cell."""
    from openpyxl.cell.cell import ERROR_CODES

    def format_cell(value: object) -> str:
        if value is None or value in ERROR_CODES:
            return ""
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    # The declared dimensions include stray cells, and would pad every row to their size.
    sheet.reset_dimensions()
    try:
        for row in sheet.iter_rows(values_only=True):
            yield list(map(format_cell, row))
    except _WORKBOOK_ERRORS as error:
        raise InputError(f"{path}: sheet {sheet.title!r} is corrupt ({error}).") from None


def _validate_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"{path} exceeds {MAX_UNCOMPRESSED_BYTES // 10**6} MB when uncompressed. "
            "Remove unused columns and rows."
        )


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path`, and decompresses it if its suffix names a compression format."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        try:
            if suffix == ".zip":
                archive = zipfile.ZipFile(file)
                yield archive.open(_get_only_member(archive, path))
            elif suffix in _OPENERS_BY_SUFFIX:
                yield _OPENERS_BY_SUFFIX[suffix](file)
            else:
                yield file
        except _ARCHIVE_ERRORS as error:
            raise InputError(f"Cannot read {path} ({error}). Save or download it again.") from None


def _get_only_member(archive: zipfile.ZipFile, path: Path) -> str:
    # The Finder adds a __MACOSX directory of metadata to its archives.
    names = [
        name
        for name in archive.namelist()
        if not name.endswith("/") and not name.startswith("__MACOSX/")
    ]
    if len(names) != 1:
        raise InputError(f"{path} contains {len(names)} files. Extract the table, and pass that.")
    return names[0]
