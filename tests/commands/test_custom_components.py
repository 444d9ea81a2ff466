import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.encoders.interface import EncoderOptions
from dcmil_jax.slides.synthetic import write_demo_cohort
from dcmil_jax.tiles.spec import TileSpec
from tests.commands.custom_components import CentroidModel, ColorEncoder
from tests.commands.fixtures import read_fold_risks

IMPORT_STRINGS = {
    "model": "tests.commands.custom_components:CentroidModel",
    "tile_features": "tests.commands.custom_components:ColorEncoder",
}
TILE_SPEC = TileSpec(tile_px=50, magnifications=1)


def create_objects():
    encoder = ColorEncoder(EncoderOptions(name="", tile_spec=TILE_SPEC))
    return {"model": CentroidModel(), "tile_features": encoder}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    write_demo_cohort(directory, patient_count=40, seed=2, size=(256, 200))
    clinical = pd.read_csv(directory / "clinical.csv")
    return {"clinical": clinical, "slides": directory / "slides", "feed": "threads"}


@pytest.fixture(scope="module")
def study(inputs, tmp_path_factory):
    return dcmil_jax.run(
        **inputs, **create_objects(), folds=2, out=tmp_path_factory.mktemp("study")
    )


def test_study_with_custom_objects_learns_and_reports_them(study):
    assert study.metrics["c_index"]["mean"] > 0.65
    page = study.report.read_text(encoding="utf-8")
    assert "reduced to six color statistics" in page and "CentroidModel" in page
    flags = json.loads((study.out / "config.json").read_bytes())["settings"]
    assert flags.items() >= (IMPORT_STRINGS | {"rotations": 2, "tile_px": 50}).items()


def test_import_strings_give_the_same_study_as_objects(study, inputs, tmp_path, without_report):
    flags = {"clinical": inputs["clinical"], "tiles": study.out, "feed": "threads", "folds": 2}
    result = dcmil_jax.run(**flags, **IMPORT_STRINGS, out=tmp_path)
    pd.testing.assert_frame_equal(result.predictions, study.predictions)


@pytest.mark.parametrize("components", [IMPORT_STRINGS, create_objects()])
def test_saved_model_reproduces_the_risks(study, inputs, tmp_path, components):
    dcmil_jax.predict(**inputs, **components, model_dir=study.out, out=tmp_path)
    expected = study.predictions.set_index(["patient_id", "fold"])["risk"]
    np.testing.assert_allclose(read_fold_risks(tmp_path)[expected.index], expected, atol=1e-4)


def test_explain_scores_each_tile_with_the_custom_components(study, inputs, tmp_path):
    slide_path = inputs["slides"] / "DEMO-001.svs"
    result = dcmil_jax.explain(
        model_dir=study.out, slides=slide_path, feed="threads", out=tmp_path, **IMPORT_STRINGS
    )
    # The model is linear in a bag's mean, so the patient's risk is the mean of the tiles' risks.
    tile_risks = result.tiles("DEMO-001")["risk"]
    assert tile_risks.std() > 0.1
    assert tile_risks.mean() == pytest.approx(study.predictions["risk"][0], abs=1e-3)
    assert (result.directory / "risk" / "DEMO-001.png").exists()


@pytest.mark.parametrize(("section", "flag"), [("survival", "model"), ("encoder", "tile_features")])
def test_loading_never_imports_a_module_that_only_the_file_names(
    study, inputs, tmp_path, monkeypatch, section, flag
):
    path = shutil.copytree(study.out / "model", tmp_path / "model") / "model.json"
    metadata = json.loads(path.read_bytes())
    metadata[section]["name"] = "untrusted_module:Name"
    path.write_text(json.dumps(metadata))
    (tmp_path / "untrusted_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    flags = inputs | IMPORT_STRINGS | {flag: None}
    with pytest.raises(InputError, match=f"name it with --{flag}"):
        dcmil_jax.predict(**flags, model_dir=path.parent, out=tmp_path / "out")
    assert "untrusted_module" not in sys.modules


def test_encoder_with_another_fingerprint_is_rejected(study, inputs, tmp_path):
    components = create_objects()
    components["tile_features"].fingerprint = "color-statistics-2"
    with pytest.raises(InputError, match="needs 'color-statistics-1'"):
        dcmil_jax.predict(**inputs, **components, model_dir=study.out, out=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "dcmill"}, "one of dcmil, "),
        ({"model": "absent_module:Name"}, "cannot import absent_module:Name"),
        ({"model": object()}, "lacks default_hyperparameters, fit_runs, predict_risks"),
        ({"tile_features": object()}, "lacks tile_spec"),
        ({"tile_px": 64}, "Drop --tile_px"),
    ],
)
def test_invalid_components_are_rejected_before_tiling(inputs, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        dcmil_jax.run(**inputs, **create_objects() | flags, folds=2, out=tmp_path)
    assert not (tmp_path / "tiles").exists()
