"""Studies with `--tile_features`: an encoder that is not trained, in place of Curriculum I."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants as hub_constants
from safetensors.numpy import save_file

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.bags.feature_files import Provenance, open_feature_file, write_features
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.pipeline.saved_model import save_model
from dcmil_jax.pipeline.trained_model import TrainedEncoders
from dcmil_jax.slides.synthetic import write_demo_cohort
from dcmil_jax.tiles.store import open_store
from tests.encoders.timm_golden import create_state_dict

RUNTIME_FLAGS = {"feed": "threads", "encode_batch_size": 48}
SLIDE_ID = "DEMO-001"


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    """A cohort, its `study/` and its `encoded/` features. The weights file has since been moved."""
    directory = tmp_path_factory.mktemp("frozen_encoder")
    write_demo_cohort(directory, patient_count=24, seed=0, size=(96, 64))
    weights_path = directory / "original.safetensors"
    save_file(create_state_dict("resnet18"), weights_path)
    study = dcmil_jax.run(
        clinical=directory / "clinical.csv",
        slides=directory / "slides",
        tile_features=weights_path,
        model="ridge",
        tile_px=32,
        magnifications=2,
        folds=2,
        rotations=1,
        out=directory / "study",
        **RUNTIME_FLAGS,
    )
    weights_path.rename(directory / "moved.safetensors")
    dcmil_jax.encode(
        model_dir=study.out, tiles=study.out, out=directory / "encoded", **RUNTIME_FLAGS
    )
    return directory


@pytest.fixture
def encoded_file(base_directory):
    return open_feature_file(base_directory / "encoded" / "features" / f"{SLIDE_ID}.h5")


def prepare_inputs(base_directory, **flags):
    flags = {"clinical": base_directory / "clinical.csv", "folds": 2, **RUNTIME_FLAGS, **flags}
    settings = create_settings("run", flags)
    return prepare_study(settings, read_clinical(settings))


def test_instance_is_one_tile_at_all_magnifications_with_coordinates(base_directory, encoded_file):
    stored_slide, coordinates = (
        open_store(base_directory / "study")[0],
        encoded_file.read_coordinates(),
    )
    assert (encoded_file.instance_count, encoded_file.feature_dim) == (len(stored_slide), 2 * 512)
    np.testing.assert_array_equal(coordinates.xy, stored_slide.coordinates)
    assert (coordinates.unit, coordinates.tile_side) == ("level0_px", 32)


@pytest.mark.parametrize(
    ("flag", "input_path"),
    [("slides", "slides"), ("tiles", "study/tiles"), ("features", "encoded/features")],
)
def test_copied_model_directory_reproduces_the_study_risks(
    base_directory, tmp_path, flag, input_path
):
    shutil.copytree(base_directory / "study" / "model", tmp_path / "model")
    flags = {flag: base_directory / input_path, **RUNTIME_FLAGS}
    result = dcmil_jax.predict(model_dir=tmp_path / "model", out=tmp_path / "out", **flags)
    risks = pd.read_csv(result.out / "fold_predictions.csv").merge(
        pd.read_csv(base_directory / "study" / "fold_predictions.csv"),
        on=["patient_id", "fold"],
        suffixes=("", "_study"),
    )
    # Without --clinical, `predict` treats each slide as a patient.
    slide_counts = pd.read_csv(base_directory / "clinical.csv")["patient_id"].value_counts()
    risks = risks[risks["patient_id"].map(slide_counts) == 1]
    assert len(risks) >= 40
    assert risks["risk"].std() > 0.1
    np.testing.assert_allclose(risks["risk"], risks["risk_study"], atol=2e-3)


def test_saved_model_stores_the_encoder_once_for_all_folds(base_directory):
    model_size = sum(
        path.stat().st_size for path in (base_directory / "study" / "model").rglob("*")
    )
    assert 0.8 < model_size / (base_directory / "moved.safetensors").stat().st_size < 1.3


def test_report_describes_the_frozen_encoder(base_directory):
    report = (base_directory / "study" / "report.html").read_text()
    assert "ResNet-18 with weights from a file, concatenated over the magnifications" in report
    assert "That network was not trained further." in report


def test_other_splits_reuse_the_features_and_need_no_risk_labels(base_directory):
    def get_cache_mtimes():
        return {
            path: path.stat().st_mtime_ns for path in (base_directory / "study").glob("work/*/*.h5")
        }

    initial_mtimes = get_cache_mtimes()
    flags = {
        "tiles": base_directory / "study",
        "out": base_directory / "study",
        "horizon_years": 100,
        "seed": 5,
    }
    inputs = prepare_inputs(
        base_directory, tile_features=base_directory / "moved.safetensors", folds=3, **flags
    )
    assert inputs.feature_sets[0] is inputs.feature_sets[2]
    assert initial_mtimes
    assert get_cache_mtimes() == initial_mtimes
    with pytest.raises(InputError, match="needs both risk labels"):
        prepare_inputs(base_directory, tile_features="none", **flags)


def test_encoded_features_accept_any_splits_and_keep_their_encoder_id(base_directory, encoded_file):
    inputs = prepare_inputs(base_directory, features=base_directory / "encoded", folds=3, seed=7)
    encoder_ids = [feature_set.encoder_id for feature_set in inputs.feature_sets.values()]
    assert encoder_ids == [encoded_file.provenance.encoder_fingerprint] * 3
    assert encoder_ids[0]
    with pytest.raises(InputError, match="--tile_features needs --slides or --tiles"):
        prepare_inputs(base_directory, features=base_directory / "encoded", tile_features="pixels")


def test_predict_rejects_the_features_of_another_encoder(base_directory, encoded_file, tmp_path):
    write_features(tmp_path / "a.h5", encoded_file.read(), Provenance("other"), "source")
    with pytest.raises(InputError, match="not written by the encoders"):
        dcmil_jax.predict(
            model_dir=base_directory / "study", features=tmp_path / "a.h5", out=tmp_path / "out"
        )


@pytest.mark.parametrize(
    ("flags", "feature_dim"),
    [
        ({"magnifications": 1}, 512),
        ({"model": "abmil"}, 512),
        ({"model": "abmil", "magnifications": 2}, 1024),
    ],
)
def test_comparison_method_defaults_to_the_finest_magnification(
    base_directory, encoded_file, flags, feature_dim
):
    flags = {"tiles": base_directory / "study", "out": base_directory / "study", **flags}
    inputs = prepare_inputs(
        base_directory, tile_features=base_directory / "moved.safetensors", **flags
    )
    features = inputs.feature_sets[0].files[SLIDE_ID].read()
    np.testing.assert_allclose(features, encoded_file.read()[:, -feature_dim:], atol=1e-4)


def test_pixel_encoder_uses_the_finest_tiles_and_round_trips_through_a_saved_model(
    base_directory, tmp_path
):
    inputs = prepare_inputs(
        base_directory, tiles=base_directory / "study", tile_features="pixels", out=tmp_path
    )
    study_file = inputs.feature_sets[0].files[SLIDE_ID]
    assert (study_file.feature_dim, study_file.dtype) == (7500, np.float16)
    assert inputs.tiles.spec.magnifications == 1
    encoders = TrainedEncoders.from_encoders(inputs.encoders, inputs.tiles.spec)
    model = dataclasses.replace(dcmil_jax.load_model(base_directory / "study"), encoders=encoders)
    save_model(model, tmp_path / "model")
    (slide_path,) = (base_directory / "slides").glob(f"{SLIDE_ID}.*")
    result = dcmil_jax.encode(
        model_dir=tmp_path, slides=slide_path, out=tmp_path / "encoded", **RUNTIME_FLAGS
    )
    features = open_feature_file(result.files[None][SLIDE_ID]).read()
    np.testing.assert_array_equal(features, study_file.read())


def test_explain_draws_tile_risks_without_saliency(base_directory, tmp_path):
    (slide_path,) = (base_directory / "slides").glob(f"{SLIDE_ID}.*")
    result = dcmil_jax.explain(
        model_dir=base_directory / "study", slides=slide_path, out=tmp_path, **RUNTIME_FLAGS
    )
    tile_risks = result.tiles(SLIDE_ID)["risk"]
    assert len(tile_risks) == len(open_store(base_directory / "study")[0])
    # The ridge model is linear in the mean of a bag, apart from its clipping of extreme tiles.
    assert tile_risks.mean() == pytest.approx(result.slides["risk"].item(), rel=0.1)
    assert (result.directory / "risk" / f"{SLIDE_ID}.png").exists()
    assert not (result.directory / "saliency").exists()


def test_failed_download_is_reported_before_tiling(base_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"--tile_features: .*/model\.safetensors"):
        prepare_inputs(
            base_directory, slides=base_directory / "slides", tile_features="resnet34", out=tmp_path
        )
    assert not (tmp_path / "tiles").exists()
