import functools

import cv2
import numpy as np
import openslide
import pytest

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.slides import reader, tiff_decoding
from dcmil_jax.slides.reader import open_slide
from dcmil_jax.slides.synthetic import write_slide
from tests.slides import fixtures
from tests.slides.fixtures import (
    CODECS,
    corrupt_chunks,
    draw_slide,
    write_aperio_slide,
)

# Smooth, so that codecs that downsample differently still agree.
draw_tissue = functools.partial(fixtures.draw_tissue, feature_px=12)


def read_with_openslide(path, x, y, side_level0, size_px):
    with openslide.OpenSlide(path) as slide:
        rgb = np.array(slide.read_region((x, y), 0, (side_level0, side_level0)).convert("RGB"))
    return cv2.resize(rgb, (size_px, size_px), interpolation=cv2.INTER_AREA)


def is_decoded_directly(slide):
    return all(slide.pyramid.get_direct_decoder(level) for level in slide.pyramid.levels)


@pytest.mark.parametrize("codec", ["ycbcr_jpeg", *CODECS])
def test_direct_decoding_matches_openslide(tmp_path, codec):
    path = tmp_path / "a.svs"
    if codec in CODECS:
        write_aperio_slide(path, draw_tissue(500, 400), 0.25, codec)
    else:
        write_slide(path, draw_tissue(501, 403), 0.25)
    with open_slide(path, SlideConfig()) as slide:
        assert is_decoded_directly(slide)
        full_size, half_size = (
            slide.read_tile(101, 61, 256, 256),
            slide.read_tile(100, 60, 256, 128),
        )
    max_error = cv2.absdiff(full_size, read_with_openslide(path, 101, 61, 256, 256)).max()
    assert max_error <= (1 if codec == "ycbcr_jpeg2000" else 0)
    assert cv2.PSNR(half_size, read_with_openslide(path, 100, 60, 256, 128)) > 43


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("codec", CODECS)
def test_codec_decodes_at_reduced_size(tmp_path, codec, reduction):
    path = tmp_path / "a.svs"
    write_aperio_slide(path, draw_tissue(128, 128), 0.25, codec)
    with path.open("rb") as file:
        (level,) = tiff_decoding.read_tiff_levels(file).values()
        actual = level.decode_chunk(file, 0, 0, reduction)
    assert cv2.PSNR(actual, read_with_openslide(path, 0, 0, 128, 128 // reduction)) > 30


def test_direct_decoder_is_disabled_if_it_differs_from_openslide(tmp_path, monkeypatch):
    path = tmp_path / "a.svs"
    write_aperio_slide(path, draw_tissue(300, 300), 0.5, "rgb_jpeg")
    monkeypatch.setattr(tiff_decoding, "_ADOBE_RGB_SEGMENT", b"")
    with open_slide(path, SlideConfig()) as slide:
        assert not is_decoded_directly(slide)
        actual = slide.read_tile(9, 9, 200, 200)
    np.testing.assert_array_equal(actual, read_with_openslide(path, 9, 9, 200, 200))


@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("cmu-1-small-region", 900, 900),
        ("tcga-cr-7395-01a-01-ts1", 900, 900),
        ("1065626", 4800, 6200),
    ],
    ids=["jpeg", "rgb_jpeg2000", "subsampled_ycbcr_jpeg2000"],
)
def test_real_slides_are_decoded_directly(shared, name, x, y):
    path = shared / f"data/slides/{name}.svs"
    with open_slide(path, SlideConfig(slide_mpp="0.5")) as slide:
        assert is_decoded_directly(slide)
        for size_px, min_psnr in [(512, 50), (256, 30)]:
            expected = read_with_openslide(path, x, y, 512, size_px)
            assert cv2.PSNR(slide.read_tile(x, y, 512, size_px), expected) > min_psnr


@pytest.mark.parametrize("downsamples", [(1,), (1, 4)])
def test_thumbnail_covers_level_0(tmp_path, downsamples):
    rgb = np.full((1000, 5000, 3), 240, np.uint8)
    rgb[-100:, -100:] = 20
    write_slide(tmp_path / "a.svs", rgb, 0.5, downsamples=downsamples)
    with open_slide(tmp_path / "a.svs", SlideConfig()) as slide:
        assert slide.dimensions == (5000, 1000)
        for size_px in [(250, 50), (2500, 500)]:
            expected = cv2.resize(rgb, size_px, interpolation=cv2.INTER_AREA)
            assert cv2.PSNR(slide.read_thumbnail(slide.dimensions, size_px), expected) > 40


def test_out_of_bounds_pixels_are_white(tmp_path):
    write_aperio_slide(tmp_path / "a.svs", draw_tissue(100, 100), 0.5, "rgb_jpeg")
    with open_slide(tmp_path / "a.svs", SlideConfig()) as slide:
        is_white = (slide.read_tile(-50, -50, 200, 200) == 255).all(axis=2)
    assert not is_white[50:150, 50:150].any()
    assert is_white.sum() == 200**2 - 100**2


def test_read_tile_falls_back_to_finer_level_for_corrupt_chunk(tmp_path):
    path = tmp_path / "a.svs"
    write_slide(path, draw_tissue(1024, 512), 0.5, chunk_px=128)
    corrupt_chunks(path, [0], page_index=1)
    with open_slide(path, SlideConfig()) as slide:
        actual = slide.read_tile(0, 0, 512, 128)
    assert cv2.PSNR(actual, read_with_openslide(path, 0, 0, 512, 128)) > 35


def test_slide_over_size_limit_raises(tmp_path, monkeypatch):
    write_slide(tmp_path / "a.svs", draw_slide(), 0.5)
    monkeypatch.setattr(reader, "MAX_LEVEL0_PIXELS", 1000)
    with pytest.raises(SlideError, match="640 x 448 pixels, over the limit"):
        open_slide(tmp_path / "a.svs", SlideConfig())
