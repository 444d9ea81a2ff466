import csv
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax import InputError
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.clinical.tables import read_table
from dcmil_jax.clinical.values import parse_numbers
from dcmil_jax.config import CohortConfig
from dcmil_jax.runtime import files

PLAIN_CSV = "patient_id,time_days,event\n007,12.5,1\nNA,2000,0\n"
hypothesis_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)
cell_strategy = st.text("ab1 ,;\t\"'=-#é", min_size=1, max_size=6).map(str.strip).filter(bool)


@pytest.mark.parametrize(
    "text",
    [
        "patient_id;time_days;event\r\n007;12,5;1\r\nNA;2.000;0\r\n",
        "\ufeff" + PLAIN_CSV,
        "Outcomes, by patient; 2024\n\n" + PLAIN_CSV,
        " Patient ID \t TIME (days)\tEvent\t\n\n 007 \t12.5\t1.0\t\n\t\t\t\nNA\t2 000\t0\t\n",
        "# " + PLAIN_CSV,
        PLAIN_CSV.replace("NA,", "patient_id,time_days,event\nNA,"),
        PLAIN_CSV + "Total,2012.5,1\n",
        PLAIN_CSV.replace("2000", '"2,000"'),
        # R's write.csv and write.table, with row numbers and with ids as the row names.
        '"","patient_id","time_days","event"\n"1","007",12.5,1\n"2","NA",2000,0\n',
        '"","time_days","event"\n"007",12.5,1\n"NA",2000,0\n',
        '"patient_id" "time_days" "event"\n"1" "007" 12.5 1\n"2" "NA" 2000 0\n',
        '"time_days","event"\n"007",12.5,1\n"NA",2000,0\n',
        "patient_id\ttime_days\tevent\n1\t007\t12.5\t1\n5\tNA\t2000\t0\n",
    ],
)
def test_formatting_variants_give_the_same_patients(parse_cohort, text):
    patients = parse_cohort(text).patients
    assert patients.iloc[:, :3].to_numpy().tolist() == [["007", 12.5, True], ["NA", 2000, False]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows below"),
        (b"a,c\n1,2\n", "no column for b"),
        (b"a,b\n1,2\n3,4,5\n", r"more cells .* row 3"),
        (b'a,b\n1,"2\n3,4\n', "unclosed quote"),
        (b'a,b,c\n1,2,"x\n3,4,y\n5,6,z"\n', "quote in row 2"),
        (b"a,b,b\n1,2,3\n", "2 columns are named 'b'"),
        ("a,b\né,1\n".encode("cp1252"), "'a' is not UTF-8 text .* row 2"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (b"a,b\n1,12,5\n2,13,5\n", "more cells"),
    ],
)
def test_malformed_table_error_names_the_file_and_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read_table(tmp_path / "t.csv", ["a", "b"])


@pytest.mark.parametrize(
    "text",
    ["patient_id\tdays\tevent\nA\t500\t1\t0\nB\t600\t1\t1", ",days,event\n0,5,1\n1,6,0"],
)
def test_row_numbers_and_shifted_columns_are_not_taken_as_ids(parse_cohort, text):
    with pytest.raises(InputError, match="--id_column"):
        parse_cohort(text)


def test_undecodable_bytes_in_an_unused_column_are_ignored(tmp_path):
    (tmp_path / "t.csv").write_bytes("a;café;b\n1;crème;2\n".encode("cp1252"))
    assert read_table(tmp_path / "t.csv", ["a", "b"]).to_numpy().tolist() == [["1", "2"]]


def test_workbook_is_read_from_the_only_sheet_with_expected_columns(tmp_path):
    path = tmp_path / "t.xlsx"
    table = pd.DataFrame(
        [
            [7, datetime(2020, 1, 2), datetime(2020, 2, 1), True],
            ["NA", datetime(2020, 1, 2), "2020-01-12", False],
        ],
        columns=["patient", "Diagnosis date", "Last contact", "dead"],
    )
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"Notes": ["patient"]}).to_excel(workbook, sheet_name="notes")
        table.to_excel(workbook, sheet_name="data", startrow=2, startcol=1, index=False)
    patients = read_cohort(path, CohortConfig()).patients
    assert patients.iloc[:, :3].to_numpy().tolist() == [["7", 30, True], ["NA", 10, False]]
    with pd.ExcelWriter(path, mode="a") as workbook:
        table.to_excel(workbook, sheet_name="more")
    with pytest.raises(InputError, match="'data', 'more'"):
        read_cohort(path, CohortConfig())


def test_text_file_with_xlsx_suffix_is_rejected(tmp_path):
    (tmp_path / "t.xlsx").write_text(PLAIN_CSV)
    with pytest.raises(InputError, match="not an Excel workbook"):
        read_table(tmp_path / "t.xlsx", ["patient_id"])


@pytest.mark.parametrize(
    ("texts", "separator", "expected"),
    [
        (["0,252", "1", "", "inf"], None, [0.252, 1, np.nan, np.nan]),
        (["1.234", "5"], ",", [1.234, 5]),
        (["1,234", "5,678"], ";", [1.234, 5.678]),
        (["1.234,5", "\N{MINUS SIGN}3"], ";", [1234.5, -3]),
    ],
)
def test_decimal_mark_is_inferred_from_the_whole_column(texts, separator, expected):
    np.testing.assert_array_equal(parse_numbers(pd.Series(texts), separator), expected)


@pytest.mark.parametrize(("text", "separator"), [("1,234", ","), ("1.234", ";")])
def test_ambiguous_thousands_separator_is_rejected(text, separator):
    with pytest.raises(InputError, match="thousands"):
        parse_numbers(pd.Series(["5", text]), separator)


@hypothesis_settings
@given(st.lists(st.tuples(cell_strategy, cell_strategy), min_size=1, max_size=4))
def test_text_round_trips_through_write_csv(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    files.write_csv(path, pd.DataFrame(rows, columns=["left", "right"]))
    assert list(map(tuple, read_table(path, ["left", "right"]).to_numpy())) == rows


@hypothesis_settings
@given(
    st.lists(st.integers(1, 10**6), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(["patient_id", "time_days", "event"]),
)
def test_times_do_not_depend_on_the_csv_dialect(
    tmp_path_factory, hundredths, separator, decimal_mark, quoting, columns
):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    times = [f"{value / 100:.2f}".replace(".", decimal_mark) for value in hundredths]
    table = pd.DataFrame({"patient_id": range(len(hundredths)), "time_days": times, "event": 1})
    table[columns].to_csv(path, sep=separator, quoting=quoting, index=False)
    assert read_cohort(path, CohortConfig()).patients.time_days.tolist() == [
        value / 100 for value in hundredths
    ]


@hypothesis_settings
@given(st.text('A01,;"\n\r\t -.', max_size=30))
def test_arbitrary_rows_give_valid_patients_or_input_error(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text("patient_id,time_days,event\n" + rows + "\nZ,5,1\n")
    try:
        patients = read_cohort(path, CohortConfig()).patients
    except InputError as error:
        assert "t.csv" in str(error)
    else:
        assert patients.patient_id.is_unique and (patients.time_days > 0).all()
