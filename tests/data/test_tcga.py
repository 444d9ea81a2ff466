import hashlib
import shlex
from unittest import mock

import pandas as pd
import pytest

from data import tcga
from dcmil_jax.clinical.cohort import read_cohort
from dcmil_jax.config import CohortConfig
from dcmil_jax.errors import InputError


def create_content(index):
    return f"slide {index:04}".encode()


def create_slide_record(index, project="TCGA-COAD", strategy="Diagnostic Slide"):
    return {
        "file_id": f"id-{index:04}",
        "file_name": f"TCGA-AA-{index:04}-01Z-00-DX1.ABC.svs",
        "md5sum": hashlib.md5(create_content(index)).hexdigest(),
        "file_size": len(create_content(index)),
        "state": "released",
        "cases.project.project_id": project,
        "data_type": "Slide Image",
        "experimental_strategy": strategy,
    }


def create_case_record(index, status="Alive", days_to_death=None, **records):
    return {
        "case_id": f"case-{index}",
        "submitter_id": f"TCGA-AA-{index:04}",
        "project.project_id": "TCGA-COAD",
        "demographic": {"vital_status": status, "days_to_death": days_to_death, "age_at_index": 60},
        **records,
    }


@pytest.fixture(autouse=True)
def default_records(gdc_server):
    gdc_server.records["/files"] = [create_slide_record(index) for index in range(4)]
    gdc_server.records["/cases"] = [
        create_case_record(index, "Dead", 100 + index) for index in range(4)
    ]


def prepare_project(output_directory, project="COAD"):
    return tcga.prepare_project(project, output_directory, tcga.API_URL)


def write_download(output_directory, index, data=None):
    record = create_slide_record(index)
    path = output_directory / "slides" / record["file_id"] / record["file_name"]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data or create_content(index))
    return path


def test_manifest_contains_every_page_of_the_projects_diagnostic_slides(gdc_server, tmp_path):
    unrelated_records = [
        create_slide_record(900, project="TCGA-LIHC"),
        create_slide_record(901, strategy="Tissue Slide"),
    ]
    gdc_server.records["/files"] = [
        *unrelated_records,
        *map(create_slide_record, reversed(range(333))),
    ]
    prepare_project(tmp_path, "tcga-coad")
    manifest = pd.read_csv(tmp_path / "manifest.txt", sep="\t")
    assert list(manifest) == ["id", "filename", "md5", "size", "state"]
    assert list(manifest["id"]) == [f"id-{index:04}" for index in range(333)]
    offsets = [query["from"] for path, query in gdc_server.queries if path == "/files"]
    assert offsets == [0, 150, 300]


def test_clinical_table_has_latest_follow_up_and_primary_stage(gdc_server, tmp_path):
    prior_diagnosis = {"diagnosis_is_primary_disease": False, "ajcc_pathologic_stage": "Stage I"}
    primary_diagnosis = {"diagnosis_is_primary_disease": True, "ajcc_pathologic_stage": "Stage III"}
    visits = [{"days_to_follow_up": day} for day in (30, None, 900, 400)]
    gdc_server.records["/cases"] = [
        create_case_record(
            0, diagnoses=[prior_diagnosis, primary_diagnosis | {"days_to_last_follow_up": 500}]
        ),
        create_case_record(
            1, diagnoses=[prior_diagnosis | {"days_to_last_follow_up": None}], follow_ups=visits
        ),
        create_case_record(2, diagnoses=[{"days_to_last_follow_up": 1200.0}], follow_ups=visits),
        create_case_record(3, "Dead", 950, follow_ups=visits),
        create_case_record(4),
        create_case_record(5, "Not Reported", follow_ups=visits),
        create_case_record(6, demographic=None),
    ]
    prepare_project(tmp_path)
    cohort = read_cohort(tmp_path / "clinical.csv", CohortConfig(), ["stage"])
    assert list(cohort.patients["time_days"]) == [500, 900, 1200, 950]
    assert list(cohort.patients["event"]) == [False, False, False, True]
    assert list(cohort.excluded["reason"]) == ["no time", "unknown status", "unknown status"]
    assert cohort.columns["stage"].dropna().to_dict() == {"TCGA-AA-0000": "Stage III"}


def test_printed_command_is_shell_quoted(tmp_path, capsys):
    output_directory = tmp_path / "Ann's $HOME; slides"
    tcga.main(["tcga.py", "--project=COAD", f"--out={output_directory}"])
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    remaining_path = output_directory / "remaining.txt"
    slide_directory = output_directory / "slides"
    assert command[:2] == ["gdc-client", "download"]
    assert command[2:] == ["-m", str(remaining_path), "-d", str(slide_directory)]
    assert remaining_path.read_text() == (output_directory / "manifest.txt").read_text()
    assert slide_directory.is_dir()


def test_second_call_reports_corrupt_downloads_without_api_requests(gdc_server, tmp_path, capsys):
    prepare_project(tmp_path)
    gdc_server.queries.clear()
    write_download(tmp_path, 0)
    truncated_path = write_download(tmp_path, 1, b"sli")
    corrupt_path = write_download(tmp_path, 2, create_content(9))
    with pytest.raises(SystemExit, match="1"):
        tcga.main(["tcga.py", "--project=COAD", f"--out={tmp_path}"])
    stdout = capsys.readouterr().out
    assert "1 of 4 slides" in stdout
    assert f"{truncated_path}: 3 bytes, expected 10" in stdout
    assert f"{corrupt_path}: MD5 checksum mismatch" in stdout
    remaining = pd.read_csv(tmp_path / "remaining.txt", sep="\t")
    assert list(remaining["id"]) == ["id-0001", "id-0002", "id-0003"]
    assert not gdc_server.queries and corrupt_path.exists()


def test_verified_file_is_rehashed_only_after_modification(tmp_path, monkeypatch):
    prepare_project(tmp_path)
    for index in range(4):
        write_download(tmp_path, index)
    assert "dcmil run" in str(prepare_project(tmp_path))
    file_digest = mock.Mock(wraps=hashlib.file_digest)
    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    changed_path = write_download(tmp_path, 2, create_content(9))
    assert list(prepare_project(tmp_path).remaining_files["id"]) == ["id-0002"]
    assert [call.args[0].name for call in file_digest.call_args_list] == [str(changed_path)]


def test_transient_errors_are_retried_with_backoff(gdc_server, tmp_path):
    gdc_server.response_overrides = [503, 429, "disconnect", "truncate"]
    assert len(prepare_project(tmp_path).manifest) == 4
    assert gdc_server.retry_delays == [1, 7, 4, 8]


@pytest.mark.parametrize(
    ("overrides", "message", "query_count"),
    [
        ([None, *[500] * 9], "failed 6 times", 7),
        ([400], "returned .*400", 1),
        ([{"message": "moved"}], "is not in GDC format", 1),
        ([{"data": {"hits": [], "pagination": {"total": 4}}}], "reported 4 .* returned 0", 1),
        (
            [{"data": {"hits": [create_slide_record(1)] * 2, "pagination": {"total": 2}}}],
            "returned 1 distinct",
            1,
        ),
    ],
)
def test_permanent_error_is_reported_and_writes_no_files(
    gdc_server, tmp_path, overrides, message, query_count
):
    gdc_server.response_overrides = list(overrides)
    with pytest.raises(InputError, match=message):
        prepare_project(tmp_path)
    assert len(gdc_server.queries) == query_count and not list(tmp_path.iterdir())


def test_unknown_project_and_foreign_output_directory_are_rejected(tmp_path):
    with pytest.raises(SystemExit, match=r"TCGA-CAOD.*--project"):
        tcga.main(["tcga.py", "--project=CAOD", f"--out={tmp_path}"])
    prepare_project(tmp_path / "a")
    with pytest.raises(InputError, match="contains TCGA-COAD, not TCGA-LIHC"):
        prepare_project(tmp_path / "a", "LIHC")
    (tmp_path / "clinical.csv").write_text("user data")
    with pytest.raises(InputError, match="not written by this command"):
        prepare_project(tmp_path)


def test_real_records_give_the_same_cohort_as_the_gdc_export(gdc_server, shared, tmp_path):
    export_path = shared / "data/clinical/gdc_current_coad.tsv"
    table = pd.read_csv(export_path, sep="\t", na_values="'--", low_memory=False)

    def extract_records(rows, prefix):
        fields = rows.filter(regex=rf"^{prefix}\.").rename(
            columns=lambda name: name.partition(".")[2]
        )
        return fields.astype(object).where(fields.notna(), None).to_dict("records")

    gdc_server.records["/cases"] = [
        create_case_record(
            index,
            submitter_id=patient_id,
            demographic=extract_records(rows[:1], "demographic")[0],
            diagnoses=extract_records(rows, "diagnoses"),
        )
        for index, (patient_id, rows) in enumerate(
            table.filter(regex="submitter_id|days_to|vital|is_primary|ajcc_path").groupby(
                "cases.submitter_id"
            )
        )
    ]
    prepare_project(tmp_path)
    actual, expected = (
        read_cohort(path, CohortConfig(), ["stage"])
        for path in (tmp_path / "clinical.csv", export_path)
    )
    assert (len(actual.patients), actual.patients["event"].sum()) == (434, 95)
    pd.testing.assert_frame_equal(actual.patients, expected.patients)
    pd.testing.assert_frame_equal(actual.columns, expected.columns)
