import pandas as pd
import pytest

from dcmil_jax import InputError
from dcmil_jax.clinical.cohort import read_cohort, write_cohort
from dcmil_jax.config import CohortConfig
from tests.clinical.conftest import get_outcomes

HEADER = "patient_id,time_days,event"
GDC_TABLE = """\
cases.submitter_id,demographic.vital_status,demographic.days_to_death,\
diagnoses.days_to_last_follow_up,diagnoses.diagnosis_is_primary_disease,\
diagnoses.ajcc_pathologic_stage
A,Dead,365,10,true,Stage IIA
B,Alive,'--,'--,false,Stage IV
B,Alive,'--,730.0,true,Stage I
B,Alive,'--,100,false,'--
C,Not Reported,'--,5,true,'--
"""


@pytest.mark.parametrize(
    ("file_name", "total_count", "usable_count", "death_count"),
    [
        ("gdc_current_coad.tsv", 458, 434, 95),
        ("gdc_older_lihc.tsv", 83, 82, 50),
        ("gdc_oldest_lihc.tsv", 404, 398, 146),
        ("cbioportal_lihc.txt", 377, 371, 132),
        ("cbioportal_export_coadread.tsv", 594, 568, 116),
        ("xena_coad.csv", 458, 441, 98),
        ("tcga_cdr.xlsx", 11160, 10986, 3573),
        ("survpath_blca.csv", 359, 359, 156),
    ],
)
def test_real_exports_are_read_without_flags(
    shared, file_name, total_count, usable_count, death_count
):
    cohort = read_cohort(shared / "data/clinical" / file_name, CohortConfig())
    assert (len(cohort.patients), cohort.patients.event.sum()) == (usable_count, death_count)
    assert len(cohort.excluded) == total_count - usable_count
    assert cohort.endpoint == "OS"


@pytest.mark.parametrize(("endpoint", "event_count"), [(None, 156), ("DSS", 113)])
def test_real_mmp_tables_are_read_without_column_flags(shared, endpoint, event_count):
    paths = sorted((shared / "data/clinical/mmp_blca_splits").glob("*k=0/*.csv"))
    cohort = read_cohort(pd.concat(map(pd.read_csv, paths)), CohortConfig(endpoint=endpoint))
    assert (len(cohort.patients), cohort.patients.event.sum()) == (359, event_count)


@pytest.mark.parametrize(
    "text",
    [
        GDC_TABLE,
        "uuid\tbcr_patient_barcode\tpatient_id\tvital_status\tlast_contact_days_to\tdeath_days_to\n"
        "uuid\tbcr_patient_barcode\tpatient_id\tvital_status\tdays_to_last_followup\tdays_to_death\n"
        "CDE_ID:\tCDE_ID:1\tCDE_ID:\tCDE_ID:5\tCDE_ID:6\tCDE_ID:7\n"
        "u\tA\t1\tDead\t[Completed]\t365\nv\tB\t2\tAlive\t730\t[Not Applicable]",
        "case_id,submitter_id,vital_status,days_to_death,days_to_last_follow_up\n"
        "u,A,dead,365,--\nv,B,alive,--,730",
        "id,status,days_to_death,days_to_last_contact\nA,1,365,\nB,0,,730",
        "#Patient ID\tOverall Survival Status\tOverall Survival (Months)\n#STRING\tSTRING\tNUMBER\n"
        "PATIENT_ID\tOS_STATUS\tOS_MONTHS\nA\t1:DECEASED\t12\nB\t0:LIVING\t24\nC\t[Unknown]\t",
        "sample,_PATIENT,OS,OS.time\nA-01,A,1,365\nA-11,A,1,365\nB-01,B,0,730",
        "bcr_patient_barcode,vital_status,OS,OS.time\nA,Dead,1,365\nB,Alive,0,730",
        "case_id,survival_months,censorship\nA,12,0\nB,24,1",
        "patient,followUpYears,died\nA,1,Yes\nB,2,no",
        "patient,days,status,event\nA,365,TRUE,TRUE\nB,730,false,false",
        "patient,days,censor\nA,365,Dead.\nB,730,ALIVE",
        "id,dead,diagnosis_date,last_contact\nA,1,13/01/2021,13/01/2022\nB,0,1/2/2021,1/2/2023",
        "id,dead,diagnosis_date,last_contact\nA,1,1/13/21,1/13/22\nB,0,2/1/21,2/1/23",
        "id,dead,date of diagnosis,last contact,death date\n"
        "A,1,2 Jan 2021,,2 Jan 2022\nB,0,1-Feb-2021,1-Feb-2023,",
    ],
)
def test_each_column_layout_gives_the_same_outcomes(parse_cohort, text):
    assert get_outcomes(parse_cohort(text)) == {"A": (365, True), "B": (730, False)}


def test_endpoint_selects_its_status_and_time_columns(parse_cohort):
    text = (
        "case_id,survival_months,survival_months_dss,survival_months_pfi,"
        "censorship,censorship_dss,censorship_pfi\nA,3,3,1,0,1,0"
    )
    actual = [get_outcomes(parse_cohort(text, endpoint=name))["A"] for name in ("OS", "DSS", "PFI")]
    assert actual == [(90, True), (90, False), (30, True)]
    with pytest.raises(InputError, match="no column of PFI"):
        parse_cohort(GDC_TABLE, endpoint="PFI")


@pytest.mark.parametrize(
    ("text", "flag", "value"),
    [
        (f"{HEADER}\nA,365,2\nB,730,1", "event_value", ("2",)),
        ("id,days,censor\nA,365,0\nB,730,1", "event_value", ("0",)),
        ("id,time,event\nA,1,1\nB,2,0", "time_unit", "years"),
        (f"{HEADER},os_months\nA,365,1,3\nB,730,0,4", "time_column", "Time Days"),
        (f"{HEADER},status\nA,365,1,0\nB,730,0,0", "event_column", "event"),
        (f"{HEADER},case_id\nA,365,1,x\nB,730,0,y", "id_column", "patient_id"),
        ("who,days,event\nA,365,1\nB,730,0", "id_column", "who"),
    ],
)
def test_ambiguous_table_error_names_the_flag_that_resolves_it(parse_cohort, text, flag, value):
    with pytest.raises(InputError, match=rf"clinical\.csv.*--{flag}"):
        parse_cohort(text)
    assert get_outcomes(parse_cohort(text, **{flag: value})) == {
        "A": (365, True),
        "B": (730, False),
    }


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (f"{HEADER}\nA,5,1\nB,6,0\nB,7,0", {}, r"'time_days' \(first: B, in rows 3, 4"),
        (f"{HEADER}\nA,5,1\nA,5,0", {}, r"'event' \(first: A"),
        (f"{HEADER},age\nA,5,1,50\nA,5,1,51", {"extra_columns": ["age"]}, r"'age' \(first: A"),
        (f"{HEADER},pfs_days\nA,5,1,3", {"time_column": "pfs_days"}, "Set --event_column"),
        (f"{HEADER},dfs_days\nA,5,1,3", {"time_column": "dfs_days"}, "both --time_column and"),
        (f"{HEADER}\nA,>60,1", {}, "'>60' in row 2"),
        (f"{HEADER}\nA,0,1", {}, "no patient has a usable outcome"),
        (f"{HEADER}\nA,,", {}, "no patient has a usable outcome"),
        (f"{HEADER}\nA,5,1", {"event_value": ("2",)}, "--event_value=2 is not in"),
        (f"{HEADER},stage\nA,5,1,I", {"extra_columns": ["stag"]}, "Did you mean 'stage'"),
        (f"{HEADER},type\nA,5,1,x", {"where": ("type=y",)}, "The values are 'x'"),
        (f"{HEADER},type\nA,5,1,x", {"where": ("type",)}, "not of the form"),
        ("id,dead,dx_date,last_contact\nA,1,01/02/2020,03/04/2021", {}, "day or the month"),
        ("id,dead,dx_date,last_contact\nA,1,2020-01-02,13/04/2021", {}, "one format"),
        ("id,dead,dx_date,last_contact\nA,1,,", {}, "no time"),
    ],
)
def test_invalid_table_error_names_the_cause_and_location(parse_cohort, text, flags, message):
    with pytest.raises(InputError, match=message):
        parse_cohort(text, **flags)


def test_every_unusable_row_is_excluded_with_a_reason(parse_cohort):
    cohort = parse_cohort(f"{HEADER}\nA,5,1\nB,,1\nC,0,0\nD,-3,1\nE,9,unknown\n,9,1")
    assert cohort.excluded[["patient_id", "reason"]].to_numpy().tolist() == [
        ["B", "no time"],
        ["C", "time of 0 or less"],
        ["D", "time of 0 or less"],
        ["E", "unknown status"],
        ["", "row 7 has no patient id"],
    ]


def test_status_that_conflicts_with_death_time_is_excluded(parse_cohort):
    cohort = parse_cohort("id,status,days_to_death,days_to_last_contact\nA,0,,9\nB,1,,9\nC,0,5,9")
    assert cohort.excluded.reason.tolist() == ["no time", "alive, but with a time of death"]


def test_event_at_the_horizon_is_labeled_high_risk(parse_cohort):
    text = "id,months,event\nA,36,1\nB,36,0\nC,36.1,1\nD,36.1,0"
    assert parse_cohort(text).patients.label.tolist() == [1, pd.NA, 0, 0]
    assert parse_cohort(text, horizon_years=5).patients.label.tolist() == [1, pd.NA, 1, pd.NA]


def test_extra_columns_are_numeric_or_text_under_the_requested_names(parse_cohort):
    text = f"{HEADER},Age,Gender,x\nA,5,1,61,Male,\nA,5,1,,,\nB,6,0,NA,male,\nC,7,0,7.5,--,"
    columns = parse_cohort(text, ["age", "sex", "x"]).columns
    assert columns.age.fillna(0).to_dict() == {"A": 61, "B": 0, "C": 7.5}
    assert columns.sex.fillna("?").tolist() == ["Male", "Male", "?"]
    assert columns.x.isna().all()


def test_gdc_covariate_comes_from_the_primary_diagnosis(parse_cohort):
    assert parse_cohort(GDC_TABLE, ["stage"]).columns.stage.tolist() == ["Stage II", "Stage I"]


def test_where_keeps_matching_patients_and_only_counts_the_others(parse_cohort):
    text = f"{HEADER},type,stage\nA,5,0,coad,Stage IIA\nB,5,1,COAD,III\nC,5,1,READ,I\nD,5,1,COAD,I"
    cohort = parse_cohort(text, where=("type=COAD", "stage=I|II"))
    assert cohort.patients.patient_id.tolist() == ["A", "D"]
    assert cohort.excluded.empty
    assert cohort.filtered_patient_ids == ("B", "C")
    assert "leaves out 2 patients (2 rows)" in cohort.summary


def test_tcga_samples_merge_into_one_patient_with_the_barcode_site(parse_cohort):
    text = f"{HEADER},clinic\nTCGA-NA-0001-01,5,1,x\nTCGA-NA-0001-11,5,1,x\nother,6,0,"
    patients = parse_cohort(text).patients
    assert patients.patient_id.tolist() == ["TCGA-NA-0001", "other"]
    assert patients.site.fillna("?").tolist() == ["NA", "?"]
    assert parse_cohort(text, site_column="clinic").patients.site.fillna("?").tolist() == ["x", "?"]


def create_typed_frame():
    return pd.DataFrame(
        {
            "patient_id": ["007", "NA", "C", "D", None],
            "diagnosis_date": pd.to_datetime(["2020-01-02"] * 5),
            "last_contact": pd.to_datetime(["2021-01-01", "2020-02-01", None, *["2024-01-02"] * 2]),
            "dead": pd.array([True, False, True, None, False], dtype="boolean"),
            "stage": pd.Categorical(["I", None, "II", "II", "I"]),
            "age": pd.array([61, None, 70, 55, 40], dtype="Int64"),
            "size": [1.234, 2.0, float("nan"), 1e-7, 3.0],
            "notes": ['said "a, b"\nlater', "", None, "x", "y"],
        },
        index=[9, 9, 3, 2, 1],
    )


@pytest.mark.parametrize("index_columns", [[], ["patient_id"], ["patient_id", "stage"]])
def test_data_frame_gives_the_same_cohort_as_its_csv(tmp_path, index_columns):
    frame, extra_columns = create_typed_frame(), ["stage", "age", "size", "notes"]
    frame.to_csv(tmp_path / "clinical.csv", index=False)
    expected = read_cohort(tmp_path / "clinical.csv", CohortConfig(), extra_columns)
    if index_columns:
        frame = frame.set_index(index_columns)
    original_frame = frame.copy()

    actual = read_cohort(frame, CohortConfig(), extra_columns)

    assert get_outcomes(actual) == {"007": (365, True), "NA": (30, False)}
    assert actual.columns["size"].tolist() == [1.234, 2]
    for name in ("patients", "columns", "excluded"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))
    assert actual.summary.splitlines()[1:] == expected.summary.splitlines()[1:]
    pd.testing.assert_frame_equal(frame, original_frame)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame(), "data frame is empty"),
        (create_typed_frame().drop(columns="dead"), "data frame: no column of statuses"),
        (create_typed_frame().assign(dead=2), "data frame: 4 of 4 values of 'dead'"),
    ],
)
def test_invalid_data_frame_raises_input_error(frame, message):
    with pytest.raises(InputError, match=message):
        read_cohort(frame, CohortConfig())


def test_written_cohort_round_trips_ids_that_resemble_formulas(tmp_path):
    patient_ids = ["#4", "<b>x</b>", "=1+1", "1e3", "NA", "-x"]
    frame = pd.DataFrame({"patient_id": patient_ids, "time_days": 0.1 + 0.2, "event": [1, 0] * 3})
    cohort = read_cohort(frame, CohortConfig())
    write_cohort(tmp_path, cohort.patients, cohort.excluded)
    assert (tmp_path / "cohort.csv").read_text().startswith("patient_id,time_days,event,label\n")
    patients = read_cohort(tmp_path / "cohort.csv", CohortConfig()).patients
    assert patients.patient_id.tolist() == sorted(patient_ids)
    pd.testing.assert_frame_equal(patients, cohort.patients, check_exact=True)
    assert "6 usable, 3 events" in cohort.summary
