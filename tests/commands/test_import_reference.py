"""`dcmil import_reference`, then `encode` and `predict`, against the authors' PyTorch outputs."""

import cv2
import h5py
import numpy as np
import pytest

import dcmil_jax
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec
from experiments import seeded_weights
from tests.reference.golden import (
    BAG_SIZES,
    SEED,
    TILE_SIZES,
    compute_relative_error,
    load_state_dict,
)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The values of `--encoder` and `--survival`."""
    directory = tmp_path_factory.mktemp("checkpoints")
    paths = {network: directory / f"{network}.npz" for network in ("encoder", "survival")}
    for network, path in paths.items():
        np.savez(path, **load_state_dict(network))
    return paths


@pytest.fixture(scope="module")
def model_directory(checkpoints, tmp_path_factory):
    return dcmil_jax.import_reference(**checkpoints, out=tmp_path_factory.mktemp("model"))


def write_golden_store(path):
    """Stores the golden tiles as PNG, which `--feed=threads` decodes losslessly."""
    images_by_size = [
        [cv2.imencode(".png", rgb[..., ::-1])[1].tobytes() for rgb in tiles]
        for tiles in (seeded_weights.draw_tiles(size, SEED) for size in TILE_SIZES)
    ]
    images_by_tile = zip(*images_by_size, strict=True)
    tiles = (Tile(512 * index, 0, images) for index, images in enumerate(images_by_tile))
    slide = SlideTiles(slide_id=path.stem, tile_side_level0=512, tiles=tiles)
    spec = TileSpec(histogram=((1,) * 256,) * 3)
    store.write_slide(path, slide, spec, source_key="seeded", metadata={})


def test_encode_writes_the_golden_instance(model_directory, tmp_path):
    write_golden_store(tmp_path / "golden.arrow")
    result = dcmil_jax.encode(
        model_dir=model_directory,
        tiles=tmp_path / "golden.arrow",
        feed="threads",
        encode_batch_size=4,
        out=tmp_path / "out",
    )
    with h5py.File(result.directory / "fold_0" / "golden.h5") as file:
        assert file["features"].shape == (1, 768)
        assert compute_relative_error(file["features"][0], "encoder/z") < 1e-4


@pytest.mark.parametrize("has_encoder", [True, False])
def test_predict_returns_the_uncalibrated_golden_risks(
    checkpoints, model_directory, tmp_path_factory, tmp_path, has_encoder
):
    if not has_encoder:
        model_directory = tmp_path_factory.mktemp("survival_model")
        dcmil_jax.import_reference(survival=checkpoints["survival"], out=model_directory)
    for size in BAG_SIZES:
        np.save(tmp_path / f"{size}.npy", seeded_weights.draw_bag(size, SEED))
    result = dcmil_jax.predict(model_dir=model_directory, features=tmp_path, out=tmp_path / "out")
    assert sorted(result.predictions["patient_id"]) == sorted(map(str, BAG_SIZES))
    for row in result.predictions.itertuples():
        assert compute_relative_error(row.risk, f"survival/risk{row.patient_id}") < 1e-4
        assert row.risk_group == ""


def test_missing_or_swapped_checkpoints_are_rejected(checkpoints, tmp_path):
    with pytest.raises(dcmil_jax.InputError, match="--encoder, --survival or both"):
        dcmil_jax.import_reference(out=tmp_path)
    with pytest.raises(dcmil_jax.InputError, match=r"survival\.npz has no tensor"):
        dcmil_jax.import_reference(encoder=checkpoints["survival"], out=tmp_path)


def test_slides_require_the_reference_image(model_directory, tmp_path):
    (tmp_path / "slide.svs").touch()
    with pytest.raises(dcmil_jax.InputError, match="--reference_image"):
        dcmil_jax.predict(model_dir=model_directory, slides=tmp_path, out=tmp_path / "out")
