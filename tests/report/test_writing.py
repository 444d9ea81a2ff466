import dataclasses
import json
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dcmil_jax.evaluation.estimates import Estimate, ValueRange
from dcmil_jax.evaluation.metrics import METRICS, Metric
from dcmil_jax.report import writing
from dcmil_jax.report.inputs import FIGURE_NAMES
from tests.evaluation.fixtures import create_fold_predictions, create_patients
from tests.report.fixtures import create_report_inputs, create_training_history

PATIENTS = create_patients()
FOLD_PREDICTIONS = create_fold_predictions(PATIENTS, PATIENTS["signal"])
HTML_MARKUP = "<b>x</b>"
INVALID_MATHTEXT = "$x^{$"


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    """A report with every optional section, and with markup in the user's text."""
    directory = tmp_path_factory.mktemp("report")
    stages = PATIENTS["stage"].replace({"I": "<b>y<b>", "II": INVALID_MATHTEXT})
    tile_counts = np.array([0, 5000, *range(100, 118)])
    slide_table = pd.DataFrame(
        {
            "slide_id": [f"s.{tile_count}" for tile_count in tile_counts],
            "status": np.where(tile_counts, "ok", "failed"),
            "tiles": tile_counts,
            "reason": HTML_MARKUP,
        }
    )
    for slide_id in slide_table["slide_id"]:
        Image.new("RGB", (40, 30)).save(directory / f"{slide_id}.jpg")
    Image.new("RGBA", (40, 30)).save(directory / "heatmap.png")
    inputs = create_report_inputs(
        PATIENTS.assign(stage=stages, competing=~PATIENTS["event"] & (PATIENTS.index % 2 == 0)),
        FOLD_PREDICTIONS,
        covariates=("age", "stage"),
        subgroups=("stage",),
    )
    inputs = dataclasses.replace(
        inputs,
        excluded=pd.DataFrame(
            {"patient_id": [HTML_MARKUP, "=1+1"], "slide_id": "", "reason": "no slide"}
        ),
        training_history=create_training_history(),
        slide_table=slide_table,
        qc_directory=directory,
        heatmaps=[(f'"{HTML_MARKUP}', directory / "heatmap.png")],
        encoder_description=HTML_MARKUP,
    )
    return writing.write_report(inputs, directory)


def test_metrics_have_the_documented_keys(full_report):
    metrics = full_report.metrics
    for summary in (metrics["c_index"], metrics["auc"]):
        assert len(summary["folds"]) == 3
        assert summary["mean"] == pytest.approx(np.mean(summary["folds"]))
        assert summary["std"] > 0
        assert 0.5 < summary["low"] < summary["mean"] < summary["high"]
    assert metrics["logrank"]["conditional_p"] < metrics["logrank_p"] < 0.05
    assert metrics["brier"]["mean"] < metrics["brier_without_model"]["mean"]
    assert f"{metrics['c_index']['mean']:.3f}" in full_report.summary
    assert "optimistic" not in full_report.summary + full_report.path.read_text()


def test_appended_metric_appears_in_json_tables_and_page(write_page, tmp_path, request):
    def compute_event_fraction(rows, horizon_days):
        has_event = (rows["event"] & (rows["time_days"] <= horizon_days)).to_numpy()
        return Estimate(has_event.mean(), (has_event - has_event.mean()) / len(rows))

    METRICS.append(
        Metric(
            key="event_fraction",
            label="Event fraction at {horizon}",
            compute=compute_event_fraction,
            description="the fraction of events within {horizon}",
            value_range=ValueRange(0.0, 1.0, null_value=None),
        )
    )
    request.addfinalizer(METRICS.pop)
    report, html = write_page(create_report_inputs(PATIENTS, FOLD_PREDICTIONS))

    expected = (PATIENTS["event"] & (PATIENTS["time_days"] <= 1095)).mean()
    summary = json.loads((tmp_path / "metrics.json").read_text())["event_fraction"]
    assert summary["low"] < summary["mean"] == pytest.approx(expected)
    estimates = report.tables["metrics"].set_index("statistic")["estimate"]
    assert estimates["Event fraction at 3 years"] == summary["mean"]
    assert list(report.tables["folds"]["event_fraction"]) == summary["folds"]
    assert f"<td>Event fraction at 3 years</td>\n<td>{expected:.3f}</td>" in html
    assert "the fraction of events within 3 years" in html.partition("<h2>Methods</h2>")[2]


def test_every_figure_is_saved_as_png_and_pdf(full_report):
    file_names = {path.name for path in (full_report.path.parent / "figures").iterdir()}
    assert file_names == {name + suffix for name in FIGURE_NAMES for suffix in (".png", ".pdf")}


def test_page_embeds_every_image(full_report):
    html = full_report.path.read_text()
    image_count = len(FIGURE_NAMES) + 1  # One heatmap, and no thumbnail.
    assert re.findall(r'(?:src|href)="(.{5})', html) == ["data:"] * image_count
    assert "Not for clinical use" in html


def test_user_text_is_not_parsed_as_html_or_mathtext(full_report):
    html = full_report.path.read_text()
    assert "<b>" not in html
    assert "<td>stage: &lt;b&gt;y&lt;b&gt;</td>" in html
    labels = full_report.figures["concordance"].axes[0].get_yticklabels()
    (label,) = [label for label in labels if INVALID_MATHTEXT in label.get_text()]
    assert not label.get_parse_math()


def test_numbers_at_risk_at_time_zero_sum_to_the_patient_count(full_report):
    cells = full_report.figures["kaplan_meier"].axes[1].texts
    assert sum(int(cell.get_text()) for cell in cells if cell.get_position()[0] == 0) == 120


def test_area_under_the_plotted_roc_curve_equals_the_reported_auc(full_report):
    false_positive_rates, sensitivities = full_report.figures["roc"].axes[0].lines[1].get_data()
    area = np.trapezoid(sensitivities, false_positive_rates)
    assert area == pytest.approx(full_report.metrics["auc"]["mean"], abs=0.003)


def test_horizon_beyond_follow_up_is_not_estimable_and_deletes_stale_figures(write_page, tmp_path):
    figure_directory = tmp_path / "figures"
    figure_directory.mkdir()
    for file_name in ("roc.png", "roc.pdf", "unrelated.png"):
        (figure_directory / file_name).touch()
    inputs = create_report_inputs(PATIENTS.assign(site=pd.NA), FOLD_PREDICTIONS, horizon_years=99)
    report, _ = write_page(inputs)
    for key in ("auc", "brier", "integrated_brier"):
        assert report.metrics[key]["mean"] is None
        assert "followed beyond" in report.metrics[key]["reason"]
    assert "not estimable: nobody is followed beyond day 36135" in report.summary
    assert report.metrics["sites"] is None
    assert "roc" not in report.figures
    assert [path.name for path in figure_directory.iterdir()] == ["unrelated.png"]


def test_constant_risks_give_an_empty_high_risk_group(write_page):
    inputs = create_report_inputs(PATIENTS, FOLD_PREDICTIONS.assign(risk=0.1), covariates=("age",))
    report, html = write_page(inputs)
    assert report.metrics["c_index"]["mean"] == 0.5
    assert report.metrics["logrank_p"] is None
    assert "not estimable: the high-risk group is empty" in html


def test_reversed_risks_give_a_c_index_and_auc_of_zero(write_page):
    patients = PATIENTS.assign(time_days=np.arange(1.0, 121) * 20, event=True)
    fold_predictions = create_fold_predictions(patients, patients["time_days"])
    report, _ = write_page(create_report_inputs(patients, fold_predictions, covariates=("age",)))
    assert report.metrics["c_index"]["mean"] == report.metrics["auc"]["mean"] == 0


def test_paper_protocol_is_labeled_optimistic_in_every_output(write_page):
    validation_rows = FOLD_PREDICTIONS.query("role == 'test'").assign(role="validation")
    fold_predictions = pd.concat([FOLD_PREDICTIONS.replace("validation", "train"), validation_rows])
    inputs = create_report_inputs(PATIENTS, fold_predictions, protocol="paper", covariates=("age",))
    report, html = write_page(inputs)
    assert all("optimistic" in text for text in (report.metrics["warning"], html, report.summary))
    assert all("Optimistic" in figure.get_suptitle() for figure in report.figures.values())
    assert "outside the test fold" in report.metrics["covariates"]["gain"]["reason"]
    assert report.metrics["covariates"]["c_index_alone"]["mean"] > 0.5


@pytest.mark.parametrize(("is_imported", "model_count"), [(False, 3), (True, 1)])
def test_external_validation_is_conditional_on_the_model(write_page, is_imported, model_count):
    patients = PATIENTS.assign(site=PATIENTS["site"].astype(object).replace("A", pd.NA))
    inputs = create_report_inputs(
        patients,
        create_fold_predictions(patients, patients["signal"], model_count, is_external=True),
        is_external=True,
        is_imported=is_imported,
        covariates=("age",),
    )
    inputs.predictions["seen_in_training"] = inputs.predictions.index < 2
    report, html = write_page(inputs)
    assert report.metrics["variance_inflation"] == 1
    assert "trained on 2 of the scored" in html
    assert report.metrics["covariates"]["gain"]["mean"] > 0.05
    assert report.metrics["sites"]["count"] == 3
    assert (report.metrics["brier"]["mean"] is None) == is_imported
    assert ("calibration" not in report.tables) == is_imported
    assert ("imported checkpoint gives raw risks" in html) == is_imported


@pytest.mark.parametrize(
    ("fold_predictions", "expected_design", "expected_patient_count"),
    [
        (FOLD_PREDICTIONS.query("fold == 0"), "one split into", 40),
        (FOLD_PREDICTIONS.query("fold < 2"), "2 splits into", 80),
        (
            create_fold_predictions(PATIENTS, PATIENTS["signal"], repeat_count=2),
            "3-fold cross-validation, repeated 2",
            120,
        ),
    ],
)
def test_design_is_inferred_from_the_folds(
    write_page, fold_predictions, expected_design, expected_patient_count
):
    report, html = write_page(create_report_inputs(PATIENTS, fold_predictions))
    assert expected_design in report.summary
    assert report.metrics["patients"] == expected_patient_count
    assert ("in no test fold" in html) == (expected_patient_count < 120)


@pytest.mark.parametrize("seed", range(3))
def test_report_is_written_for_twelve_patients(write_page, seed):
    patients = create_patients(12, seed).assign(all_missing=np.nan)
    inputs = create_report_inputs(
        patients,
        create_fold_predictions(patients, patients["signal"]),
        covariates=("age", "stage"),
        subgroups=("stage", "all_missing"),
    )
    report, html = write_page(inputs)
    assert report.metrics["patients"] == 12
    assert "not estimable: fewer than 5 events" in html


@pytest.mark.parametrize(
    ("endpoint", "expected_text"),
    [(None, "ime to event (columns Status_X and Time_X)"), ("DSS", "isease-specific survival")],
)
def test_endpoint_is_named_only_if_it_is_known(write_page, endpoint, expected_text):
    inputs = create_report_inputs(PATIENTS, FOLD_PREDICTIONS, endpoint="OS")
    report, html = write_page(dataclasses.replace(inputs, endpoint=endpoint))
    axis_label = report.figures["kaplan_meier"].axes[0].get_ylabel().replace("\n", " ")
    for text in (*html.split("<h2>Methods</h2>"), report.summary, axis_label):
        assert expected_text in text
        assert not re.search(r"(?i:overall survival)|\bOS\b", text)
    assert report.metrics["endpoint"] == endpoint


@pytest.mark.parametrize(
    ("overlap", "expected_title", "expected_note"),
    [
        ("none", "External validation", ""),
        ("unknown", "External validation", "cannot be excluded"),
        ("likely", "Evaluation on probable training patients", "probably from the training cohort"),
        ("known", "Evaluation after excluding training patients", "were among the input"),
    ],
)
def test_title_depends_on_the_training_overlap(write_page, overlap, expected_title, expected_note):
    fold_predictions = create_fold_predictions(PATIENTS, PATIENTS["signal"], is_external=True)
    inputs = create_report_inputs(PATIENTS, fold_predictions, is_external=True)
    inputs.predictions["seen_in_training"] = pd.array([pd.NA] * len(PATIENTS), "boolean")
    report, html = write_page(dataclasses.replace(inputs, training_overlap=overlap))
    assert f"<h1>{expected_title}</h1>" in html
    for text in (*html.split("<h2>Methods</h2>"), report.summary):
        assert expected_note in text
        assert ("external validation" in text.lower()) == (overlap in ("none", "unknown"))
    assert ("never from the reported ones" in html) == (overlap in ("none", "known"))


def test_patient_without_a_finite_risk_is_counted_and_in_no_statistic(write_page):
    inputs = create_report_inputs(PATIENTS, FOLD_PREDICTIONS, covariates=("age",))
    rows = inputs.fold_predictions
    rows.loc[rows["patient_id"] == "p00000", "risk"] = np.nan
    rows.loc[(rows["patient_id"] == "p00001") & (rows["role"] == "test"), "risk"] = np.inf
    report, html = write_page(inputs)
    assert "118 patients" in report.summary and "3-fold cross-validation" in report.summary
    assert "who are in no statistic: 2." in html
    assert "in no test fold" not in html


def test_no_gain_is_claimed_over_a_covariate_with_too_many_levels(write_page):
    ages = PATIENTS["age"].astype(str).mask(PATIENTS.index == 0, ">89")
    inputs = create_report_inputs(PATIENTS.assign(age=ages), FOLD_PREDICTIONS, covariates=("age",))
    report, html = write_page(inputs)
    for key in ("gain", "c_index_combined", "hazard_ratio", "likelihood_ratio"):
        assert "age has too many levels" in report.metrics["covariates"][key]["reason"]
    assert "Whether the images add to age cannot be estimated" in html
    assert "could not be adjusted for age" in html
