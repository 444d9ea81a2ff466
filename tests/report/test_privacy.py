"""The page and the text of its figures hold no id or path, whatever the inputs hold."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from dcmil_jax.report.privacy import OTHER_REASON, categorize_reason, redact_inputs
from tests.evaluation.fixtures import create_fold_predictions, create_patients
from tests.report.fixtures import create_report_inputs

PATIENTS = create_patients()
FOLD_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])


def collect_text(report, html):
    labels = [label for figure in report.figures.values() for label in figure.findobj(Text)]
    return "\n".join([html, *(label.get_text() for label in labels)])


def test_exclusions_and_failed_slides_are_only_counted(write_page, tmp_path):
    reason = "The slide cannot be opened (/mnt/SECRET/a.svs)."
    excluded = pd.DataFrame(
        [
            ("SECRET-1", "SECRET-1a", reason),
            ("SECRET-1", "SECRET-1b", reason.replace("a.svs", "b.svs")),
            ("SECRET-2", "", "an unforeseen message about SECRET-3"),
            ("", "", "row 7 has no patient id"),
            ("", "", "row 9 has no patient id"),
        ],
        columns=["patient_id", "slide_id", "reason"],
    )
    slide_table = pd.DataFrame(
        [("SECRET-1a", "failed", 0, reason), ("SECRET-4", "ok", 9, "")],
        columns=["slide_id", "status", "tiles", "reason"],
    )
    inputs = create_report_inputs(PATIENTS, FOLD_PREDICTIONS)
    inputs = dataclasses.replace(
        inputs,
        excluded=excluded,
        slide_table=slide_table,
        qc_directory=tmp_path / "SECRET",
        split_config=dataclasses.replace(inputs.split_config, splits=Path("SECRET.csv")),
    )
    report, html = write_page(inputs)
    assert "SECRET" not in collect_text(report, html)
    assert report.tables["exclusions"].to_numpy().tolist() == [
        ["no patient id", 2, 0],
        ["unreadable file", 1, 2],
        [OTHER_REASON, 1, 0],
    ]
    assert report.tables["tiling_failures"].to_numpy().tolist() == [["unreadable file", 1]]
    assert all(name in html for name in ("excluded.csv", "slides.csv", "qc/"))


def test_identifying_covariates_and_subgroups_are_not_shown(write_page):
    columns = {
        "own_id": PATIENTS["patient_id"],
        "surname": [f"SECRET{index}" for index in PATIENTS.index],
        "record_number": 765_000 + PATIENTS.index,
        "batch": np.resize(["/mnt/SECRET/a", r"D:\SECRET", "SECRET.svs"], len(PATIENTS)),
        "note": ["SECRET"] * 2 + ["like p00007"] * 9 + ["unremarkable"] * 109,
    }
    inputs = create_report_inputs(
        PATIENTS.assign(**columns),
        FOLD_PREDICTIONS,
        covariates=("batch", "note"),
        subgroups=tuple(columns),
    )
    report, html = write_page(inputs)
    text = collect_text(report, html)
    assert not any(identifier in text for identifier in ("SECRET", "p000", "p001", "7650"))
    assert "note: unremarkable" in html
    assert len(report.metrics["subgroups"]["batch"]["groups"]) == 3


def test_numeric_patient_id_is_withheld_and_ordinary_values_are_not():
    patients = PATIENTS.assign(
        patient_id=PATIENTS.index.astype(str),
        number=PATIENTS.index,
        age_days=20_000 + 7 * PATIENTS.index,
        grade=np.resize(["1", "2", "I/II NOS", "n.a."], len(PATIENTS)),
    )
    fold_predictions = create_fold_predictions(patients, patients["signal"])
    names = ("age", "age_days", "grade", "number")
    columns = redact_inputs(
        create_report_inputs(patients, fold_predictions, subgroups=names)
    ).columns
    assert columns["number"].str.startswith("(withheld").all()
    for name in names[:-1]:
        assert columns[name].tolist() == patients[name].tolist()


def test_where_shows_shared_values_and_no_ids(write_page):
    surnames = "|".join(f"SECRET{index}" for index in range(5))
    filters = ("type=COAD", "stage=I|II", f"surname={surnames}", "id=p00003|x", "file=/SECRET/a")
    filters += ("age>=65", "stage<III", "surname!=SECRET", "record<7654321", "record>=7654321")
    fold_predictions = create_fold_predictions(PATIENTS, PATIENTS["signal"], is_external=True)
    inputs = create_report_inputs(PATIENTS, fold_predictions, is_external=True, where=filters)
    _, html = write_page(inputs)
    assert "SECRET" not in html and "p00003" not in html and "7654321" not in html
    assert "age&gt;=65, stage&lt;III, surname!=(see config.json), record&lt;(see config" in html
    assert "restricted to type=COAD, stage=I|II, surname=(see config.json)" in html


@pytest.mark.parametrize(
    ("reason", "expected_category"),
    [
        ("no time", "no time"),
        ("frozen section (--all_slide_types keeps it)", "frozen section"),
        ("--regions: /data/regions has no a.geojson.", "no usable annotation in --regions"),
        ("No tile has enough tissue (--min_tissue).", "too little tissue"),
    ],
)
def test_reasons_map_to_constant_categories(reason, expected_category):
    assert categorize_reason(reason) == expected_category
