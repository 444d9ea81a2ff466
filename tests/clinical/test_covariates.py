import re

import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig


@pytest.fixture
def parse_column(parse_cohort):
    def parse_cells(name, cells):
        rows = "".join(f"\nP{index};5;1;{cell}" for index, cell in enumerate(cells))
        column = parse_cohort(f"id;days;event;{name}{rows}", [name]).columns[name]
        return column.astype(object).where(column.notna(), None).tolist()

    return parse_cells


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("age", ["61 years", "1 year", "70years", ""], [61, 1, 70, None]),
        ("size", ["2,5 cm", "3 cm"], [2.5, 3]),
        ("ki67", ["5%", "40 %"], [5, 40]),
        ("bmi", ["21.5 kg/m2", "30 kg/m2"], [21.5, 30]),
        ("age", ["<65", ">=65", "<65"], ["<65", ">=65", "<65"]),
        ("age", ["40-49", "50-59", "60+"], ["40-49", "50-59", "60+"]),
        ("t_stage", ["1", "2a", "2b", "3"], ["1", "2a", "2b", "3"]),
        ("grade", ["I", "II", "III"], ["I", "II", "III"]),
        ("stage", ["IIIA", "IIIB"], ["IIIA", "IIIB"]),
        (
            "stage",
            ["Stage IA1", "IS", "stage iiic", "Stage 2B", "Stage X", "I/II NOS", "[Discrepancy]"],
            ["Stage I", "Stage I", "Stage III", "Stage II", None, None, None],
        ),
    ],
)
def test_measurements_become_numbers_and_categories_stay_text(parse_column, name, cells, expected):
    assert parse_column(name, cells) == expected


@pytest.mark.parametrize(
    ("cells", "invalid_cell"),
    [
        (["61", "70", ">89"], ">89"),
        (["61", "70", "90+"], "90+"),
        (["2 cm", "3 cm", "4 mm"], "4 mm"),
        (["61", "70", "55", *["not done"] * 5], "not done"),
    ],
)
def test_text_among_measurements_is_rejected_by_value(parse_column, cells, invalid_cell):
    with pytest.raises(InputError, match=re.escape(f"(first: {invalid_cell!r} in row")):
        parse_column("x", cells)


def test_sex_comes_from_the_gdc_column_that_is_filled_in(parse_cohort):
    header = "id,days,event,demographic.gender,demographic.sex_at_birth"
    for cells in ("'--,female", "female,'--"):
        assert parse_cohort(f"{header}\nA,5,1,{cells}", ["sex"]).columns.sex.tolist() == ["female"]


def test_real_cdr_stages_have_four_levels(shared):
    columns = read_cohort(shared / "data/clinical/tcga_cdr.xlsx", CohortConfig(), ["stage"]).columns
    assert set(columns.stage.dropna()) == {f"Stage {name}" for name in ("I", "II", "III", "IV")}
