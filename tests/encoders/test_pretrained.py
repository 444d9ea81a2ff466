import dataclasses

import cv2
import numpy as np
import pytest

from dcmil_jax.encoders.interface import Encoder, EncoderOptions, StatefulEncoder
from dcmil_jax.encoders.pretrained import PixelEncoder, ResNetEncoder
from dcmil_jax.tiles.spec import TileSpec
from tests.encoders import timm_golden
from tests.encoders.fixtures import assert_highest_precision

SPEC = TileSpec(tile_px=48, magnifications=1)


@pytest.fixture(scope="module")
def resnet_encoder(resnet18_path):
    return ResNetEncoder(EncoderOptions(name=resnet18_path, tile_spec=SPEC))


def test_resnet_features_are_concatenated_over_magnifications(resnet_encoder):
    assert isinstance(resnet_encoder, Encoder) and isinstance(resnet_encoder, StatefulEncoder)
    expected = np.load(timm_golden.GOLDEN_PATH)["resnet18/features"]
    actual = resnet_encoder.encode_batch([timm_golden.TILES, timm_golden.TILES[::-1]])
    np.testing.assert_allclose(actual, np.hstack([expected, expected[::-1]]), atol=1e-4)


def test_float32_resnet_uses_highest_precision_products(resnet_encoder):
    assert_highest_precision(resnet_encoder.encode_batch, [timm_golden.TILES])


def test_resnet_state_overrides_the_name_and_the_fingerprint(resnet_encoder):
    state = dataclasses.replace(resnet_encoder.export_state(), fingerprint="saved")
    encoder = ResNetEncoder(EncoderOptions(name="resnet", tile_spec=SPEC, state=state))
    assert (encoder.fingerprint, state.architecture) == ("saved", {"network": "resnet18"})
    assert "ResNet-18 with weights from a file." in resnet_encoder.get_description()
    assert encoder.get_description() == resnet_encoder.get_description()


def test_fingerprint_depends_on_pixel_settings_but_not_on_tile_selection(resnet18_path):
    def get_fingerprint(**spec_fields):
        options = EncoderOptions(name=resnet18_path, tile_spec=TileSpec(**spec_fields))
        return ResNetEncoder(options).fingerprint

    fingerprint = get_fingerprint()
    assert fingerprint == get_fingerprint(min_tissue=0.9)
    assert len({fingerprint, get_fingerprint(mpp=1), get_fingerprint(magnifications=1)}) == 3


@pytest.mark.parametrize("size_px", [64, 512])
def test_pixel_encoder_matches_opencv_area_interpolation(size_px):
    encoder = PixelEncoder(EncoderOptions(name="pixels", tile_spec=TileSpec(tile_px=size_px)))
    assert encoder.tile_spec.sizes_px == (size_px,)
    tiles = np.random.default_rng(0).integers(256, size=(2, size_px, size_px, 3), dtype=np.uint8)
    expected = [
        cv2.resize(tile, (50, 50), interpolation=cv2.INTER_AREA) for tile in np.float32(tiles)
    ]
    actual = np.asarray(encoder.encode_batch([tiles]))
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, np.reshape(expected, (2, 7500)), atol=0.07)
