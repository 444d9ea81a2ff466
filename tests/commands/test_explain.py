"""`dcmil explain`. tests/report/test_heatmaps.py tests the content of the figures."""

import dataclasses
import json

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dcmil_jax
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.pipeline.explained_patients import (
    HELD_OUT,
    NEVER_HELD_OUT,
    NEW_PATIENT,
    assign_folds,
)
from dcmil_jax.pipeline.saved_model import save_model
from dcmil_jax.pipeline.study import StudyInputs
from dcmil_jax.pipeline.study_heatmaps import score_extreme_slides
from dcmil_jax.pipeline.tile_sources import TileRequirement, open_store_source
from dcmil_jax.pipeline.trained_model import TrainedModel
from dcmil_jax.report.heatmaps import slide_figures
from dcmil_jax.runtime import files
from dcmil_jax.tiles.spec import UNKNOWN_HISTOGRAM
from experiments import lesion_auc
from tests.commands.explain_fixtures import (
    BLUE,
    FEATURE_DIM,
    INSTANCE_SIZE,
    MARKER_XY,
    TILE_SPEC,
    create_study_model,
    create_survival_model,
    save_study_model,
    write_marker_slide,
)

# A batch size that does not divide the 15 tiles of a slide, so that batches mix slides.
RUNTIME_FLAGS = {"feed": "threads", "encode_batch_size": 8}
NEW_SLIDE_ID = r"$\nocommand$ <b>x.1"
TILE_XY = 32 * np.mgrid[3:8, 2:5].reshape(2, -1).T
"""The tissue tiles at 20x. The last is the marker."""
INSTANCE_MEANS = np.linspace(0.1, 1.5, len(TILE_XY))


@pytest.fixture(scope="module", autouse=True)
def skip_rendering():
    """Replaces each figure's files with an empty PNG. Rendering would dominate the run time."""

    def save_empty_file(figure, directory, name):
        directory.mkdir(exist_ok=True)
        (directory / f"{name}.png").touch()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(slide_figures, "save_figure", save_empty_file)
        yield


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_study_model(create_study_model(), directory)
    return directory


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    for slide_id in ("a20", "a40", "=1+1", NEW_SLIDE_ID):
        write_marker_slide(directory / f"{slide_id}.svs", scale=2 if slide_id == "a40" else 1)
    (directory / "corrupt.svs").write_bytes(b"not a slide")
    return directory


@pytest.fixture(scope="module")
def slide_result(model_directory, slide_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("output")
    return dcmil_jax.explain(
        model_dir=model_directory, slides=slide_directory, out=output_directory, **RUNTIME_FLAGS
    )


@pytest.fixture
def feature_flags(model_directory, tmp_path):
    return {
        "model_dir": model_directory,
        "features": tmp_path / "features",
        "out": tmp_path / "out",
    }


def write_feature_file(path, xy=TILE_XY, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.outer(INSTANCE_MEANS, np.ones(FEATURE_DIM)).astype(np.float32)
        file.attrs.update(attributes)
        if xy is not None:
            file["coords"] = xy


def get_marker_risk(result, slide_id):
    return result.tiles(slide_id).set_index(["x", "y"])["risk"][MARKER_XY]


def read_geojson_features(result, slide_id):
    return json.loads((result.directory / "qupath" / f"{slide_id}.geojson").read_text())["features"]


@pytest.mark.parametrize(("slide_id", "scale"), [("a20", 1), ("a40", 2)])
def test_highest_risk_polygon_is_the_marker_in_level0_pixels(slide_result, slide_id, scale):
    features = read_geojson_features(slide_result, slide_id)
    feature = max(features, key=lambda feature: feature["properties"]["measurements"]["risk"])
    corners = np.array([[224, 128], [256, 128], [256, 160], [224, 160], [224, 128]])
    assert feature["geometry"]["coordinates"] == [(scale * corners).tolist()]
    assert len(features) == 15


def test_study_patients_use_their_test_fold_and_new_patients_use_all_folds(slide_result):
    table = slide_result.slides.set_index("slide_id")
    rows = table.loc[["a20", "=1+1", NEW_SLIDE_ID], ["patient_id", "folds", "basis"]]
    assert rows.to_numpy().tolist() == [
        ["a", "0", HELD_OUT],
        ["b", "1", HELD_OUT],
        [NEW_SLIDE_ID, "0, 1", NEW_PATIENT],
    ]
    fold_risks = [get_marker_risk(slide_result, slide_id) for slide_id in ("a20", "=1+1")]
    assert fold_risks[0] > 0.1
    assert fold_risks[1] < -0.05
    new_patient_risk = get_marker_risk(slide_result, NEW_SLIDE_ID)
    assert new_patient_risk == pytest.approx(np.mean(fold_risks), abs=1e-4)
    assert "held out, by fold 0: 2" in str(slide_result)


def test_assign_folds_labels_training_only_patients_unless_they_are_declared_new():
    model, slides_by_patient = create_study_model(), {"c": ["c"], "a20": ["a20"]}
    patients = assign_folds(model.study_patients, slides_by_patient, (0, 1), {})
    assert [patient.basis for patient in patients] == [HELD_OUT, NEVER_HELD_OUT]
    patients = assign_folds(
        model.study_patients, slides_by_patient, (0, 1), {}, are_new_patients=True
    )
    assert {(patient.basis, patient.folds) for patient in patients} == {(NEW_PATIENT, (0, 1))}


def test_soft_bag_is_selected_across_all_slides_of_a_patient(slide_result):
    tiles = pd.concat([slide_result.tiles("a20"), slide_result.tiles("a40")])
    selected_tiles = tiles[tiles["in_soft_bag"] == 1]
    assert selected_tiles["slide_id"].nunique() == 1
    assert len(selected_tiles) <= INSTANCE_SIZE
    assert selected_tiles["risk"].max() == tiles["risk"].max()


def test_output_directory_has_each_file_and_no_scratch_data(slide_result):
    directory = slide_result.directory
    expected_names = {"slides.csv", "gallery.png", "risk", "saliency", "tiles", "qupath"}
    expected_names |= {"viewer.html", "viewer"}
    assert {path.name for path in directory.iterdir()} == expected_names
    assert str(slide_result).endswith(str(directory / "viewer.html"))
    header, *rows = (directory / "slides.csv").read_text().splitlines()
    assert header.startswith("slide_id,patient_id,folds,basis,tiles,risk,risk_group,model_id,")
    assert any(row.startswith("'=1+1,") for row in rows)
    assert any(text.get_text().startswith(NEW_SLIDE_ID) for text in slide_result.gallery.texts)


def test_corrupt_slide_is_listed_in_excluded_csv(slide_result):
    excluded = files.read_csv(slide_result.directory.parent / "excluded.csv")
    assert excluded["slide_id"].tolist() == ["corrupt"]


def test_input_of_only_corrupt_slides_is_rejected(model_directory, slide_directory, tmp_path):
    slide_path = slide_directory / "corrupt.svs"
    with pytest.raises(dcmil_jax.InputError, match=r"0 of 1 slides.*First, corrupt"):
        dcmil_jax.explain(
            model_dir=model_directory, slides=slide_path, out=tmp_path, **RUNTIME_FLAGS
        )


def test_lesion_auc_labels_tiles_that_are_mostly_within_lesions(slide_result, tmp_path):
    lesions = [("a20", 224, 128, 32), ("a20", 96, 64, 20), ("a40", 448, 256, 64)]
    path = tmp_path / "lesions.csv"
    files.write_csv(path, pd.DataFrame(lesions, columns=["slide_id", "x", "y", "size"]))
    tiles = lesion_auc.read_labeled_tiles(slide_result.directory.parent, path)
    summary = lesion_auc.format_summary(tiles)
    assert summary.startswith("AUC 1.000 over 60 tiles (2 lesions) of 4 slides.")


def test_model_with_only_an_encoder_gives_risk_and_saliency(slide_directory, tmp_path):
    encoders = create_study_model().encoders
    tile_spec = dataclasses.replace(TILE_SPEC, histogram=UNKNOWN_HISTOGRAM)
    encoders = dataclasses.replace(encoders, tile_spec=tile_spec, states={0: encoders.states[0]})
    save_model(TrainedModel(encoders=encoders, survival=None), tmp_path / "model")
    Image.new("RGB", (8, 8), BLUE).save(tmp_path / "reference.png")
    result = dcmil_jax.explain(
        model_dir=tmp_path / "model",
        slides=slide_directory / "a20.svs",
        reference_image=tmp_path / "reference.png",
        out=tmp_path / "out",
        **RUNTIME_FLAGS,
    )
    assert {path.parent.name for path in result.directory.rglob("*.png")} == {"risk", "saliency"}
    assert list(result.tiles("a20"))[5:] == ["risk", "saliency_10x", "saliency_20x"]


def test_study_heatmaps_from_the_store_equal_the_scores_of_explain(
    slide_result, slide_directory, tmp_path
):
    dcmil_jax.tile(slides=slide_directory, out=tmp_path, tile_px=32, magnifications=2)
    model, runtime = create_study_model(), RuntimeConfig(**RUNTIME_FLAGS)
    inputs = StudyInputs(
        splits=None,
        feature_sets={},
        guards=None,
        content_keys={},
        encoders={
            fold: encoder for fold, (encoder, _) in model.restore_encoders("float32").items()
        },
        tiles=open_store_source(
            tmp_path, TileRequirement.from_encoder_spec(TILE_SPEC), tmp_path, 1
        ),
    )
    predictions = pd.DataFrame(
        {"patient_id": ["a", "b"], "risk": [1, -1], "risk_group": ["high", "low"]}
    )
    heatmap_slides = score_extreme_slides(model, inputs, predictions, runtime)
    assert [slide.is_high_risk for slide in heatmap_slides] == [True, False]
    for slide, slide_id in zip(heatmap_slides, ("a20", "=1+1"), strict=True):
        expected_risks = slide_result.tiles(slide_id)["risk"]
        np.testing.assert_allclose(slide.scores.risk, expected_risks, atol=1e-4)
    inputs_without_tiles = dataclasses.replace(inputs, tiles=None)
    assert score_extreme_slides(model, inputs_without_tiles, predictions, runtime) == []


def test_instance_is_scored_as_a_single_instance_bag_in_the_test_fold(feature_flags, caplog):
    write_feature_file(feature_flags["features"] / "=1+1.h5")
    write_feature_file(feature_flags["features"] / "no_coordinates.h5", xy=None)
    result = dcmil_jax.explain(**feature_flags)
    tiles = result.tiles("=1+1")
    np.testing.assert_allclose(tiles["risk"], INSTANCE_MEANS / 2, atol=1e-4)  # Fold 1 has std 2.
    assert set(tiles["side"]) == {32}
    assert tiles["soft_bag_share"].tolist() == [0] * 14 + [1]
    assert result.excluded["slide_id"].tolist() == ["no_coordinates"]
    assert "no tile coordinates" in result.excluded["reason"][0]
    assert "additional slides" not in caplog.text


def test_micrometre_coordinates_are_converted_and_a_rerun_keeps_user_files(
    feature_flags, slide_directory, caplog
):
    write_feature_file(feature_flags["features"] / "a40.h5", TILE_XY / 2, tile_size_um=16)
    result = dcmil_jax.explain(**feature_flags, slides=slide_directory)
    (ring,) = read_geojson_features(result, "a40")[-1]["geometry"]["coordinates"]
    assert (ring[0], ring[2]) == ([448, 256], [512, 320])
    assert result.gallery
    assert result.excluded["reason"].tolist() == ["no feature file of this name"] * 4
    assert "1 of 1 patients had additional slides in the study (first: a)" in caplog.text

    (result.directory / "qupath" / "user.geojson").write_text("{}")
    result = dcmil_jax.explain(**feature_flags)
    assert [path.name for path in result.directory.glob("qupath/*")] == ["user.geojson"]
    assert set(result.tiles("a40")["unit"]) == {"um"}
    assert result.excluded["reason"][0].startswith("No GeoJSON")


def test_tiles_outside_the_slide_are_reported(feature_flags, slide_directory):
    write_feature_file(feature_flags["features"] / "a20.h5", 2 * TILE_XY)
    result = dcmil_jax.explain(**feature_flags, slides=slide_directory / "a20.svs")
    assert "14 of 15 tiles lie outside" in result.excluded["reason"][0]


def test_patient_is_excluded_if_the_features_lack_their_test_fold(feature_flags, tmp_path):
    model = create_study_model()
    survival = dataclasses.replace(model.survival, encoder_ids={0: "fold 0", 1: "fold 1"})
    save_study_model(dataclasses.replace(model, encoders=None, survival=survival), tmp_path)
    for slide_id in ("a20", "=1+1"):
        write_feature_file(feature_flags["features"] / "fold_0" / f"{slide_id}.h5")
    result = dcmil_jax.explain(**feature_flags | {"model_dir": tmp_path / "model"})
    assert result.slides["slide_id"].tolist() == ["a20"]
    assert result.excluded.to_numpy().tolist() == [
        ["b", "=1+1", "--features lacks fold 1, which held this patient out."]
    ]


def test_model_without_a_soft_bag_writes_no_soft_bag_columns(feature_flags, tmp_path):
    model = TrainedModel(encoders=None, survival=create_survival_model(soft_bag=False))
    save_model(model, tmp_path / "model")
    write_feature_file(feature_flags["features"] / "a20.h5")
    result = dcmil_jax.explain(**feature_flags | {"model_dir": tmp_path / "model"})
    assert list(result.tiles("a20"))[5:] == ["risk"]


def test_features_without_coordinates_are_rejected(feature_flags):
    write_feature_file(feature_flags["features"] / "a20.h5", xy=None)
    with pytest.raises(dcmil_jax.InputError, match=r"0 of 1 slides.*a20.*`coords`"):
        dcmil_jax.explain(**feature_flags)


def test_slides_or_features_are_required(model_directory, tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="--slides, --features or both"):
        dcmil_jax.explain(model_dir=model_directory, out=tmp_path)
