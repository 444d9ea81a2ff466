import gzip
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical import table_files, tables
from dcmil_jax.clinical.tables import read_table

TABLE = pd.DataFrame({"a": ["01", "x"], "b": ["2", "3"]})


def read_with_peak_bytes(path):
    tracemalloc.start()
    try:
        return read_table(path, ["a", "b"]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", [".gz", ".zip", ".bz2", ".xz"])
def test_compressed_table_is_read_unless_truncated(tmp_path, suffix):
    path = tmp_path / f"t.csv{suffix}"
    TABLE.to_csv(path, index=False)
    assert read_table(path, ["a", "b"]).to_dict("list") == TABLE.to_dict("list")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="Cannot read"):
        read_table(path, ["a", "b"])


def test_zip_archive_must_contain_one_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name in ("t.csv", "__MACOSX/._t.csv", "other.csv"):
            archive.writestr(name, "a,b\n1,2\n")
    with pytest.raises(InputError, match="contains 2 files"):
        read_table(tmp_path / "t.zip", ["a", "b"])


def test_size_limit_applies_to_the_uncompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_UNCOMPRESSED_BYTES", 10**6)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 10**6))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2 * 10**6)
    for name in ("t.csv.gz", "t.xlsx"):
        with pytest.raises(InputError, match="exceeds 1 MB when uncompressed"):
            read_table(tmp_path / name, ["a", "b"])


@pytest.mark.parametrize("limit_name", ["_MAX_ROW_COUNT", "_MAX_CELL_COUNT"])
def test_too_many_rows_or_cells_are_rejected(tmp_path, monkeypatch, limit_name):
    monkeypatch.setattr(tables, limit_name, 10)
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 20)
    with pytest.raises(InputError, match=r"exceeds .* rows or .* cells"):
        read_table(tmp_path / "t.csv", ["a", "b"])


def test_memory_of_a_wide_table_is_close_to_its_size(tmp_path):
    text = "a,b" + ",gene" * 200 + "\n" + ("1,2" + ",0.25" * 200 + "\n") * 2000
    (tmp_path / "t.csv").write_text(text)
    table, peak_bytes = read_with_peak_bytes(tmp_path / "t.csv")
    assert len(table) == 2000
    assert peak_bytes < 2 * len(text)


def test_stray_workbook_cell_does_not_allocate_the_cells_before_it(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["a", "b"])
    workbook.active.append([7.0, "#DIV/0!"])
    workbook.active["XFD50000"] = " "
    workbook.save(tmp_path / "t.xlsx")
    table, peak_bytes = read_with_peak_bytes(tmp_path / "t.xlsx")
    assert table.to_numpy().tolist() == [["7", ""]]
    assert peak_bytes < 10**7
