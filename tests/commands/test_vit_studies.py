"""A pretrained ViT in `run`, `encode`, `predict` and `explain`."""

import shutil
import threading

import h5py
import numpy as np
import pandas as pd
import pytest

import dcmil_jax
from dcmil_jax import InputError
from dcmil_jax.bags.feature_files import open_feature_file
from dcmil_jax.commands.command_inputs import read_clinical
from dcmil_jax.commands.run import prepare_study
from dcmil_jax.commands.settings import create_settings
from dcmil_jax.config import TileConfig
from dcmil_jax.pipeline.frozen_encoders import FrozenEncoderRequest
from dcmil_jax.slides import tiling
from dcmil_jax.slides.synthetic import write_demo_cohort
from dcmil_jax.tiles.store import open_store
from experiments.seeded_vit import SeededViT
from tests.commands.fixtures import assert_publishable

RUNTIME_FLAGS = {"feed": "threads", "encode_batch_size": 4}
TINY_VIT = SeededViT(width=16, depth=2, head_count=2)
SLIDE_ID = "DEMO-003"
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    """A cohort whose first slide is corrupt, and the `vit/` directory."""
    directory = tmp_path_factory.mktemp("vit_study")
    write_demo_cohort(directory, patient_count=24, seed=0, size=(96, 64))
    min((directory / "slides").iterdir()).write_bytes(b"not a slide")
    TINY_VIT.write_directory(directory / "vit")
    return directory


@pytest.fixture(scope="module")
def study_flags(base_directory):
    paths = {"clinical": base_directory / "clinical.csv", "slides": base_directory / "slides"}
    flags = {"tile_features": base_directory / "vit", "tile_px": 32, "model": "ridge", "folds": 2}
    return paths | flags | RUNTIME_FLAGS | {"rotations": 1}


@pytest.fixture(scope="module")
def study(base_directory, study_flags):
    return dcmil_jax.run(**study_flags, out=base_directory / "study")


@pytest.fixture(scope="module")
def slide_path(base_directory):
    return next((base_directory / "slides").glob(f"{SLIDE_ID}.*"))


def prepare_inputs(**flags):
    settings = create_settings("run", flags)
    return prepare_study(settings, read_clinical(settings))


def test_study_stores_one_magnification_and_publishes_no_weights_or_path(study, base_directory):
    assert open_store(study.out)[0].spec.magnifications == 1
    assert len(study.excluded.query("slide_id != ''")) == 1
    assert_publishable(study, [str(base_directory)])
    assert dcmil_jax.load_model(study.out).encoders.states[None].arrays == {}
    assert "class token of a vision transformer" in study.report.read_text()


def test_rerun_encodes_nothing(study, study_flags):
    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in study.out.glob("work/features-*/*.h5")}

    initial_mtimes = get_mtimes()
    prepare_inputs(**study_flags, out=study.out)
    assert len(initial_mtimes) >= 23
    assert get_mtimes() == initial_mtimes


def test_predict_needs_the_recorded_weights(study, base_directory, slide_path, tmp_path):
    flags = {"model_dir": study.out, "slides": slide_path, "out": tmp_path / "out", **RUNTIME_FLAGS}
    with pytest.raises(InputError, match=r"Pass that directory, with model\.safetensors"):
        dcmil_jax.predict(**flags)
    with pytest.raises(InputError, match="other weights"):
        dcmil_jax.predict(**flags, tile_features=TINY_VIT.write_directory(tmp_path / "other", 1))
    copy_directory = shutil.copytree(base_directory / "vit", tmp_path / "copy")
    dcmil_jax.predict(**flags, tile_features=copy_directory)
    actual, expected = (
        pd.read_csv(directory / "fold_predictions.csv").query(f"patient_id == '{SLIDE_ID}'")["risk"]
        for directory in (tmp_path / "out", study.out)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_encode_without_a_model_writes_stamp_files_that_the_model_explains(
    study, base_directory, slide_path, tmp_path
):
    flags = {"tile_features": base_directory / "vit", "out": tmp_path, **RUNTIME_FLAGS}
    path = dcmil_jax.encode(slides=slide_path, tile_px=32, **flags).files[None][SLIDE_ID]
    (slide,) = (slide for slide in open_store(study.out) if slide.slide_id == SLIDE_ID)
    (study_path,) = study.out.glob(f"work/features-*/{SLIDE_ID}.h5")
    with h5py.File(path) as file:
        np.testing.assert_allclose(file["feats"], open_feature_file(study_path).read(), atol=1e-5)
        np.testing.assert_allclose(file["coords"], slide.coordinates * slide.metadata["mpp"])
        assert (file.attrs["tile_size_um"], file.attrs["tile_size_px"]) == (16, 32)
    from_features, from_slides = (
        dcmil_jax.explain(model_dir=study.out, slides=slide_path, **flags, **extra).tiles(SLIDE_ID)
        for extra in ({"features": path}, {})
    )
    pd.testing.assert_frame_equal(from_features, from_slides, check_dtype=False, atol=1e-3)


def test_encode_concatenates_magnifications_of_a_store_only_on_request(
    base_directory, slide_path, tmp_path
):
    dcmil_jax.tile(slides=slide_path, tile_px=32, out=tmp_path)
    flags = {"tiles": tmp_path, "out": tmp_path, **RUNTIME_FLAGS}
    with pytest.raises(InputError, match="needs --model_dir, or a frozen encoder"):
        dcmil_jax.encode(**flags)
    features = []
    for count in (None, 2):
        result = dcmil_jax.encode(
            tile_features=base_directory / "vit", magnifications=count, **flags
        )
        features.append(open_feature_file(result.files[None][SLIDE_ID]).read())
    assert [array.shape[1] for array in features] == [16, 32]
    np.testing.assert_array_equal(features[1][:, 16:], features[0])


def test_preset_sets_the_tiles_and_rejects_another_scale_before_any_download(study, tmp_path):
    def get_tiles(name, is_store=False, explicit_flags=(), **fields):
        request = FrozenEncoderRequest(name)
        config = request.estimate_cost(TileConfig(**fields), explicit_flags, is_store).tile_config
        return config.tile_px, config.mpp, config.magnifications

    assert get_tiles("MahmoodLab/UNI") == (256, 0.5, 1)
    assert get_tiles("paige-ai/Virchow2", explicit_flags=["mpp"], mpp=1) == (224, 1, 1)
    with pytest.raises(InputError, match=r"tiled with --tile_px=224 --mpp=1"):
        get_tiles("paige-ai/Virchow2", is_store=True, tile_px=224, mpp=1)
    with pytest.raises(InputError, match="Drop --tile_px and --mpp"):
        get_tiles("MahmoodLab/UNI", explicit_flags=["mpp"], mpp=1)
    with pytest.raises(InputError, match=r"takes --tile_px=256 --mpp=0\.5, .* --tile_px=32"):
        dcmil_jax.encode(tiles=study.out, tile_features="MahmoodLab/UNI", out=tmp_path)


class MeanColorEncoder:
    fingerprint = "mean-color"

    def __init__(self, options):
        self.tile_spec = options.tile_spec

    def encode_batch(self, pixels):
        return np.asarray(pixels[-1]).mean((1, 2))

    def get_description(self):
        return ""


def test_encoding_starts_before_tiling_ends(study_flags, tmp_path, monkeypatch):
    has_encoded, write_table = threading.Event(), tiling._write_slide_table

    class SignalingEncoder(MeanColorEncoder):
        def encode_batch(self, pixels):
            has_encoded.set()
            return super().encode_batch(pixels)

    def write_table_after_encoding(*arguments):
        assert has_encoded.wait(TIMEOUT_SECONDS)
        write_table(*arguments)

    monkeypatch.setattr(tiling, "_write_slide_table", write_table_after_encoding)
    inputs = prepare_inputs(**study_flags | {"tile_features": SignalingEncoder}, out=tmp_path)
    actual = {id_: file.instance_count for id_, file in inputs.feature_sets[0].files.items()}
    assert actual == {slide.slide_id: len(slide) for slide in open_store(tmp_path)}


@pytest.mark.parametrize("failing_stage", ["encoding", "tiling"])
def test_error_in_either_stage_stops_both(study_flags, tmp_path, monkeypatch, failing_stage):
    def raise_error(*_):
        raise ZeroDivisionError

    targets = {
        "encoding": (MeanColorEncoder, "encode_batch"),
        "tiling": (tiling, "_write_slide_table"),
    }
    monkeypatch.setattr(*targets[failing_stage], raise_error)
    with pytest.raises(ZeroDivisionError):
        prepare_inputs(**study_flags | {"tile_features": MeanColorEncoder}, out=tmp_path)
    for path in tmp_path.glob("work/*/*.h5"):
        (slide,) = open_store(tmp_path / "tiles" / f"{path.stem}.arrow")
        assert open_feature_file(path).instance_count == len(slide)
