"""Invalid input is rejected, published files are anonymous, and previous results are kept."""

import errno
import logging
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.commands.inactive_flags import warn_of_inactive_flags
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.report import writing
from tests.commands.fixtures import assert_publishable

PATIENT_IDS = [f"TCGA-AB-{index:04d}" for index in range(40)]
STUDY_FLAGS = {"model": "ridge", "folds": 2, "rotations": 1}


def draw_bags(seed):
    return np.random.default_rng(seed).normal(np.arange(32) / 4, 1, (len(PATIENT_IDS), 24, 32))


def write_bags(directory, bags, patient_ids=PATIENT_IDS, extractor="first"):
    directory.mkdir(exist_ok=True)
    for patient_id, bag in zip(patient_ids, bags, strict=False):
        with h5py.File(directory / f"{patient_id}.h5", "w") as file:
            file["features"] = bag.astype(np.float32)
            file["features"].attrs["encoder"] = extractor
    return directory


def create_clinical_table(patient_ids=PATIENT_IDS):
    rng, count = np.random.default_rng(0), len(patient_ids)
    table = pd.DataFrame({"bcr_patient_barcode": patient_ids})
    for endpoint, event_count in (("OS", 15), ("PFI", 25)):
        table[endpoint] = (np.arange(count) < event_count).astype(int)
        table[f"{endpoint}.time"] = rng.integers(100, 2500, count)
    return table


@pytest.fixture(scope="module")
def study_flags(tmp_path_factory):
    directory = tmp_path_factory.mktemp("private_inputs")
    create_clinical_table().to_csv(directory / "clinical.csv", index=False)
    features = write_bags(directory / "features", draw_bags(0))
    flags = {"clinical": directory / "clinical.csv", "features": features, "endpoint": "PFI"}
    return flags | STUDY_FLAGS


@pytest.fixture(scope="module")
def study(study_flags, tmp_path_factory):
    where = f"bcr_patient_barcode={'|'.join(PATIENT_IDS)},bcr_patient_barcode!=TCGA-AB-ZZZZ"
    return dcmil_jax.run(**study_flags, where=where, out=tmp_path_factory.mktemp("study"))


@pytest.fixture
def published_model(study, tmp_path):
    return shutil.copytree(study.out / "model", tmp_path / "published")


def read_results(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    paths = (path.relative_to(directory) for path in paths)
    return {
        path: (directory / path).read_bytes()
        for path in paths
        if not path.parts[0].startswith((".", "work"))
    }


def test_model_and_report_hold_no_id_path_or_event_day(study):
    assert_publishable(study, ["TCGA-AB", "private_inputs"])


def test_published_model_matches_training_files_by_content_and_leaves_others_unknown(
    published_model, tmp_path
):
    features = write_bags(tmp_path / "new", [draw_bags(0)[3], draw_bags(1)[0]], ["copy", "other"])
    flags = {"model_dir": published_model, "features": features, "out": tmp_path / "out"}
    dcmil_jax.predict(**flags)
    table = pd.read_csv(tmp_path / "out" / "predictions.csv", dtype=str, keep_default_na=False)
    assert table["seen_in_training"].tolist() == ["True", ""]
    result = dcmil_jax.predict(**flags, new_patients=True)
    assert result.predictions["seen_in_training"].tolist() == [True, False]


def test_unrecognized_tcga_patients_are_not_an_external_validation(published_model, tmp_path):
    result = dcmil_jax.predict(
        model_dir=published_model,
        features=write_bags(tmp_path / "new", draw_bags(1)),
        clinical=create_clinical_table(),
        out=tmp_path / "out",
    )
    assert "External validation" not in result.report.read_text(encoding="utf-8")
    # The table has both endpoints, and the model's is used.
    assert (result.metrics["endpoint"], result.predictions["event"].sum()) == ("PFI", 25)


def test_table_without_the_endpoint_of_the_model_is_rejected(study, study_flags, tmp_path):
    clinical = create_clinical_table().drop(columns=["PFI", "PFI.time"])
    flags = {"model_dir": study.out, "features": study_flags["features"], "out": tmp_path}
    with pytest.raises(InputError, match=r"trained on PFI.*--endpoint=OS"):
        dcmil_jax.predict(**flags, clinical=clinical)
    assert (
        dcmil_jax.predict(**flags, clinical=clinical, endpoint="OS").predictions["event"].sum()
        == 15
    )


def test_endpoint_without_a_standard_name_is_read_from_the_same_columns(
    study_flags, tmp_path, without_report, caplog
):
    clinical = create_clinical_table().rename(
        columns={"PFI": "relapse", "PFI.time": "relapse_days"}
    )
    inputs = {"features": study_flags["features"], "clinical": clinical}
    columns = {"time_column": "relapse_days", "event_column": "relapse"}
    dcmil_jax.run(**inputs, **columns, **STUDY_FLAGS, out=tmp_path / "study")
    result = dcmil_jax.predict(**inputs, model_dir=tmp_path / "study", out=tmp_path / "out")
    assert result.predictions["event"].sum() == 25
    assert "No effect" not in caplog.text


@pytest.mark.parametrize(
    ("bags", "extractor", "message"),
    [
        (draw_bags(1), "second", "extractor second.*extractor first"),
        (draw_bags(1) / 100, "first", "another scale"),
        (draw_bags(1)[..., ::-1], "first", "another extractor or column order"),
    ],
    ids=["extractor", "scale", "columns"],
)
def test_predict_rejects_mismatched_features(study, tmp_path, bags, extractor, message):
    features = write_bags(tmp_path / "new", bags, extractor=extractor)
    with pytest.raises(InputError, match=message):
        dcmil_jax.predict(model_dir=study.out, features=features, out=tmp_path / "out")
    assert not (tmp_path / "out" / "predictions.csv").exists()


def test_one_extreme_or_tiny_file_changes_no_other_patient(study, tmp_path):
    bags = list(draw_bags(1))
    flags = {"model_dir": study.out, "features": write_bags(tmp_path / "new", bags)}
    expected = dcmil_jax.predict(**flags, out=tmp_path / "out").predictions
    bags[0][0], bags[1] = 3e38, bags[1][:1]
    write_bags(tmp_path / "new", bags)
    result = dcmil_jax.predict(**flags, out=tmp_path / "out")
    assert PATIENT_IDS[0] in set(result.excluded["slide_id"])
    assert result.predictions.loc[0, ["tiles", "risk_group"]].tolist() == [1, ""]
    np.testing.assert_allclose(result.predictions["risk"][1:], expected["risk"][2:], atol=1e-6)


@pytest.mark.parametrize(
    ("bag", "extractor", "message"),
    [
        (draw_bags(0)[1], "first", f"{PATIENT_IDS[0]}.*{PATIENT_IDS[1]}.*identical content"),
        (draw_bags(1)[0], "second", "second in 1.*first in 39"),
        (draw_bags(1)[0] * 1e30, "first", f"extreme values.*{PATIENT_IDS[0]}"),
        (draw_bags(1)[0] / 20, "first", f"1 files have a mean absolute value.*{PATIENT_IDS[0]}"),
    ],
    ids=["duplicate", "extractor", "extreme", "scale"],
)
def test_run_rejects_one_invalid_file(study_flags, tmp_path, bag, extractor, message):
    features = shutil.copytree(study_flags["features"], tmp_path / "features")
    write_bags(features, [bag], extractor=extractor)
    with pytest.raises(InputError, match=message):
        dcmil_jax.run(**study_flags | {"features": features}, out=tmp_path / "out")


def test_copy_of_a_slide_within_one_patient_is_excluded(study_flags, tmp_path, without_report):
    features = shutil.copytree(study_flags["features"], tmp_path / "features")
    shutil.copy(features / f"{PATIENT_IDS[0]}.h5", features / f"{PATIENT_IDS[0]}-01Z-00-DX1.h5")
    result = dcmil_jax.run(**study_flags | {"features": features}, out=tmp_path / "out")
    assert result.excluded["reason"].tolist() == ["identical to another slide of this patient"]


@pytest.mark.parametrize("name", ["splits.csv", "predictions.csv"])
def test_edited_table_is_not_replaced(study, study_flags, tmp_path, name):
    directory = shutil.copytree(study.out, tmp_path / "study")
    edited_text = (directory / name).read_text() + "edited\n"
    (directory / name).write_text(edited_text)
    with pytest.raises(InputError, match=f"{name} was edited"):
        dcmil_jax.run(**study_flags, out=directory)
    assert (directory / name).read_text() == edited_text


def test_failed_final_write_keeps_every_previous_result(study, study_flags, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = shutil.copytree(study.out, tmp_path / "study")
    monkeypatch.setattr(writing, "write_report", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        dcmil_jax.run(**study_flags, seed=1, out=directory)
    assert read_results(directory) == read_results(study.out)


def test_interrupted_commit_is_completed_by_the_next_command(
    study, study_flags, tmp_path, monkeypatch, without_report
):
    directory, replace = shutil.copytree(study.out, tmp_path / "study"), Path.replace
    (directory / "figures" / "notes.txt").write_text("the user's file")

    def replace_or_interrupt(path, target):
        if ".committed" in path.parts and path.name == "predictions.csv":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        dcmil_jax.run(**study_flags, seed=1, out=directory)
    with pytest.raises(InputError, match="a result of `dcmil run`"):
        dcmil_jax.cohort(clinical=study_flags["clinical"], out=directory)
    expected = dcmil_jax.run(**study_flags, seed=1, out=tmp_path / "uninterrupted").out
    for name in ("predictions.csv", "splits.csv", "model/model.json"):
        assert (directory / name).read_bytes() == (expected / name).read_bytes()
    assert [path.name for path in (directory / "figures").iterdir()] == ["notes.txt"]
    assert len(list((directory / "model").glob("weights-*"))) == 1


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("run", {"features": ".", "width": 8}, "--features: --width"),
        ("run", {"slides": ".", "model": "abmil", "width": 8}, "--width"),
        ("run", {"features": ".", "model": "ridge", "epochs": 3}, "this --model: --epochs"),
        ("run", {"slides": ".", "contrast": False, "contrast_weight": 1}, "--contrast_weight"),
        ("predict", {"features": ".", "covariates": "age"}, "without --clinical: --covariates"),
        ("run", {"slides": ".", "width": 8, "covariates": "age"}, None),
    ],
)
def test_flag_without_effect_is_named(caplog, command, flags, expected):
    required_flag = "clinical" if command == "run" else "model_dir"
    with caplog.at_level(logging.WARNING, "dcmil_jax"):
        warn_of_inactive_flags(create_settings(command, flags | {required_flag: "."}))
    assert expected in caplog.text if expected else not caplog.text
