"""A tile store and model directories of each released format, which must always open.

Each directory holds what `dcmil run` wrote for generated input, and the risks that `dcmil predict`
then gave. To keep them small, the large matrices in `survival_models` were binarized and saved
again by that release. Never rewrite a sample: add a directory with each new format version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import registry
from dcmil_jax.pipeline import saved_model
from dcmil_jax.pipeline.tile_sources import TileRequirement, open_store_source
from dcmil_jax.tiles import store

SAMPLES = sorted(Path(__file__).parent.glob("v[0-9]*"))
FORMAT1 = SAMPLES[0]
for_each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def assert_predictions_match(actual, expected_path):
    expected = pd.read_csv(expected_path)
    for column in ("patient_id", "risk_group"):
        assert list(actual[column]) == list(expected[column])
    for column in ("risk", "survival_probability"):
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-4)


def predict_stored_tiles(model_directory, output_directory, **flags):
    flags = {"tiles": FORMAT1 / "tiles", "feed": "threads", "out": output_directory} | flags
    return dcmil_jax.predict(model_dir=model_directory, **flags)


def test_current_formats_have_a_sample():
    assert SAMPLES[-1].name == f"v{max(store.FORMAT_VERSION, saved_model.FORMAT_VERSION)}"


@for_each_sample
def test_stored_model_reproduces_its_risks_and_fills_a_report(sample, tmp_path):
    result = predict_stored_tiles(
        sample / "model",
        tmp_path,
        tiles=sample / "tiles",
        clinical=sample / "clinical.csv",
        new_patients=True,
    )
    assert_predictions_match(result.predictions, sample / "predictions.csv")
    assert "pooled by attention into instances of 4 tiles" in result.report.read_text(
        encoding="utf-8"
    )


def test_format1_model_flags_its_training_patients(tmp_path):
    actual = predict_stored_tiles(FORMAT1 / "model", tmp_path).predictions
    expected = pd.read_csv(FORMAT1 / "predictions.csv")
    assert list(actual["seen_in_training"]) == list(expected["seen_in_training"])


def test_format1_model_loses_its_ids_when_saved_again(tmp_path):
    dcmil_jax.save_model(dcmil_jax.load_model(FORMAT1 / "model"), tmp_path / "model")
    text = (tmp_path / "model" / "model.json").read_text()
    assert "DEMO-" not in text and "clinical.csv" not in text
    actual = predict_stored_tiles(tmp_path / "model", tmp_path / "out").predictions
    assert_predictions_match(actual, FORMAT1 / "predictions.csv")
    assert actual["seen_in_training"].isna().all()


def test_format1_store_has_content_keys_and_takes_regions_from_its_config(tmp_path):
    tiles = shutil.copytree(FORMAT1 / "tiles", tmp_path / "tiles")
    shutil.copy(tiles / "DEMO-001.arrow", tiles / "DEMO-002.arrow")
    slide_ids = [path.stem for path in sorted(tiles.iterdir())]
    table = pd.DataFrame({"slide_id": slide_ids, "status": "ok", "mpp": 0.5, "tiles": 1})
    table.assign(reason="").to_csv(tmp_path / "slides.csv", index=False)
    for regions in ("regions", None):
        config = {"command": "tile", "settings": {"regions": regions}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        source = open_store_source(tmp_path, TileRequirement({}, ""), tmp_path, 1)
        assert source.spec.uses_regions is bool(regions)
    first_key, second_key, third_key = map(source.get_content_key, slide_ids)
    assert first_key == second_key != third_key


def test_removing_the_patient_ids_does_not_change_the_risks(tmp_path):
    path = shutil.copytree(FORMAT1 / "model", tmp_path / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"folds": [], "slides_of": {}}))
    result = predict_stored_tiles(path.parent, tmp_path / "out")
    assert_predictions_match(result.predictions, FORMAT1 / "predictions.csv")


def test_format1_frozen_encoder_reproduces_its_risks(tmp_path):
    result = predict_stored_tiles(FORMAT1 / "pixels", tmp_path)
    assert_predictions_match(result.predictions, FORMAT1 / "pixels" / "predictions.csv")


@pytest.mark.parametrize("name", registry.SURVIVAL_MODELS)
def test_format1_survival_model_reproduces_its_risks_after_saving_again(name, tmp_path):
    sample = FORMAT1 / "survival_models" / name
    saved_model.save_model(dcmil_jax.load_model(sample), tmp_path / "model")
    result = dcmil_jax.predict(
        model_dir=tmp_path, features=sample.with_name("features"), out=tmp_path / "out"
    )
    assert_predictions_match(result.predictions, sample / "predictions.csv")


def test_format2_model_with_strata_and_covariates_reproduces_its_predictions(tmp_path):
    sample = FORMAT1.with_name("v2") / "combined"
    inputs = {"features": sample / "features", "clinical": sample / "clinical.csv"}
    actual = dcmil_jax.predict(model_dir=sample / "model", **inputs, out=tmp_path).predictions
    assert_predictions_match(actual, sample / "predictions.csv")
    expected = pd.read_csv(sample / "predictions.csv")
    for column in ("combined_risk", "combined_survival_probability"):
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-4, equal_nan=False)
