import re

import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.filters import parse_clause

TABLE = """id,days,event,age,stage,type,center,age_group,age>60
TCGA-A6-000A,5,1,9 years,Stage IA,COAD,North,<65,no
TCGA-A6-000B,5,1,65 years,Stage IIB,READ,South,>=65,yes
TCGA-AA-000C,5,1,100 years,Stage IIIC,coad,South,>=65,yes
TCGA-07-000D,5,1,64.5 years,Stage IV,LIHC,,<65,yes
TCGA-07-000E,5,1,NA,Stage X,[Not Available],North,,
"""


@pytest.fixture
def select_patients(parse_cohort):
    def select(where, table=TABLE, **flags):
        patients = parse_cohort(table, where=tuple(where.split(",")), **flags).patients
        return "".join(sorted(patients.patient_id.str[-1]))

    return select


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("type!=COAD", "BD"),
        ("type != read | LIHC", "AC"),
        ("age<65", "AD"),
        ("age<=65", "ABD"),
        ("age>65", "C"),
        ("age>=10,age<100", "BD"),
        ("stage!=IV", "ABC"),
        ("stage!=IIB", "ACD"),
        ("stage<=II", "AB"),
        ("stage>2", "CD"),
        ("stage>=Stage III", "CD"),
        ("stage=Stage X", "E"),
        ("hospital=a6|07", "ABDE"),
        ("site!=A6", "CDE"),
        ("age_group=<65", "AD"),
        ("age_group!=>=65", "AD"),
        ("age>60=no", "A"),
    ],
)
def test_clause_selects_matching_rows_and_no_missing_value(select_patients, where, expected):
    assert select_patients(where) == expected


def test_hospital_is_site_column_unless_the_table_has_that_name(select_patients):
    assert select_patients("hospital!=North", site_column="center") == "BC"
    assert select_patients("site=READ", TABLE.replace("type", "Site"), site_column="center") == "B"


def test_stages_compare_if_all_are_substages_of_one_stage(select_patients):
    assert select_patients("stage>II", "id,days,event,stage\nA,5,1,IIIA\nB,5,1,IIIB") == "AB"


def test_missing_values_and_unmatched_operands_are_logged(select_patients, caplog):
    assert select_patients("stage<IV,type!=COAF") == "ABC"
    assert caplog.messages == [
        "--where=stage<IV also drops 1 rows in which stage is missing.",
        "--where: no type is 'coaf'.",
    ]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("age>", "is not of the form"),
        (">=5", "is not of the form"),
        ("age>old", "> takes one number"),
        ("age>=5|6", ">= takes one number"),
        ("stage>=IIB", "Select substages with ="),
        ("type<COAD", "needs numbers or cancer stages"),
        ("age>200", "no row matches --where=age>200"),
        ("type!=COAD|READ|LIHC", "no row matches --where=type!="),
        ("hospital=A6", "Set --site_column"),
    ],
)
def test_invalid_clause_raises_input_error(select_patients, where, message):
    with pytest.raises(InputError, match=re.escape(message)):
        select_patients(where, TABLE.replace("TCGA-", ""))


@pytest.mark.parametrize("operator", ["=", "!=", "<", "<=", ">", ">="])
def test_redaction_removes_the_operands_of_each_operator(operator):
    assert parse_clause(f"record {operator} 4711").redact_operands("?") == f"record{operator}?"
