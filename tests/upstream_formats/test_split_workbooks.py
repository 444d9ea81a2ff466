import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dcmil_jax import InputError
from dcmil_jax.upstream_formats.split_workbooks import is_upstream_splits, read_any_splits


def write_workbook(path, **ids_by_sheet):
    with pd.ExcelWriter(path) as workbook:
        for sheet_name, patient_ids in ids_by_sheet.items():
            rows = [(patient_id, "'--", -1, 2) for patient_id in patient_ids]
            pd.DataFrame(rows).to_excel(workbook, sheet_name=sheet_name)
    return path


def read_rows(path):
    return read_any_splits(path)[["patient_id", "fold", "role"]].to_numpy().tolist()


def test_directory_of_workbooks_gives_one_fold_per_file(tmp_path):
    slide_ids = ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-01Z-00-DX2"]
    write_workbook(tmp_path / "data_0.xlsx", train=slide_ids, test=["007"])
    write_workbook(tmp_path / "data_3.xlsx", train=["007"], test=["TCGA-AA-0001"])
    assert is_upstream_splits(tmp_path)
    assert read_rows(tmp_path) == [
        ["TCGA-AA-0001", 0, "train"],
        ["007", 0, "test"],
        ["007", 3, "train"],
        ["TCGA-AA-0001", 3, "test"],
    ]


@pytest.mark.parametrize(
    ("file_name", "fold_index", "is_upstream"), [("data_2.xlsx", 2, True), ("copy.xlsx", 0, False)]
)
def test_workbook_name_determines_the_fold_index(tmp_path, file_name, fold_index, is_upstream):
    path = write_workbook(tmp_path / file_name, train=["A"], test=["B"])
    assert is_upstream_splits(path) == is_upstream
    assert read_rows(path) == [["A", fold_index, "train"], ["B", fold_index, "test"]]


def test_other_split_formats_are_read_by_the_clinical_reader(tmp_path):
    (tmp_path / "splits_1.csv").write_text("train,val\nA,B\n")
    expected = [["A", 1, "train"], ["B", 1, "test"]]
    table = pd.DataFrame(expected, columns=["patient_id", "fold", "role"])
    table.to_excel(tmp_path / "folds.xlsx", index=False)
    for path in (tmp_path, tmp_path / "splits_1.csv", tmp_path / "folds.xlsx"):
        assert not is_upstream_splits(path)
        assert read_rows(path) == expected


def test_empty_directory_error_names_both_file_patterns(tmp_path):
    with pytest.raises(InputError, match=r"no data_K\.xlsx or splits_K\.csv"):
        read_any_splits(tmp_path)


def test_module_does_not_import_jax():
    code = "import sys, dcmil_jax.upstream_formats.split_workbooks; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
