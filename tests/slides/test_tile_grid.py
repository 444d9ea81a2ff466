"""Tile selection: the tissue mask, the grid and `--regions`."""

import json

import cv2
import numpy as np
import openslide
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.slides import tile_grid
from dcmil_jax.slides.reader import open_slide
from dcmil_jax.slides.synthetic import write_slide
from dcmil_jax.slides.tissue import estimate_background_color, segment_tissue
from dcmil_jax.tiles.spec import TileSpec
from tests.slides.fixtures import (
    PURPLE,
    TISSUE_CORNERS,
    decode_jpeg,
    draw_slide,
    draw_tissue,
    read_tiles,
    write_generic_tiff,
)


@pytest.fixture
def slide_path(tmp_path):
    return tmp_path / "a.svs"


@pytest.mark.parametrize(
    "drawing_options",
    [
        {},
        {"color": PURPLE},
        {"color": (238, 218, 232), "amplitude": 10, "feature_px": 4},
        {"background": (0, 0, 0)},
        {"background": (0, 0, 0), "color": (75, 40, 100), "amplitude": 20, "feature_px": 4},
        {"background": (226, 212, 228)},
    ],
    ids=["pink", "purple", "pale", "black_background", "dark_on_black", "tinted_background"],
)
def test_tissue_is_selected_and_background_is_not(slide_path, drawing_options):
    write_slide(slide_path, draw_slide(**drawing_options), 0.5)
    assert set(read_tiles(slide_path)) == TISSUE_CORNERS


def test_pale_tissue_beside_dark_tissue_is_selected(slide_path):
    pale_tissue = draw_tissue(256, 256, (238, 205, 225), amplitude=12, feature_px=4)
    write_slide(slide_path, np.hstack([draw_tissue(256, 256, PURPLE), pale_tissue]), 0.5)
    assert len(read_tiles(slide_path)) == 8 * 4


def test_blank_slide_has_no_tissue(slide_path):
    noise = np.random.default_rng(0).integers(235, 250, (400, 400, 3), np.uint8)
    write_slide(slide_path, noise, 0.5)
    with pytest.raises(SlideError, match="enough tissue"):
        read_tiles(slide_path)


def test_transparent_pixels_are_white_background(tmp_path):
    alpha = np.zeros((448, 640, 1), np.uint8)
    alpha[128:320, 192:480] = 255
    write_generic_tiff(tmp_path / "a.tiff", np.dstack([draw_tissue(640, 448), alpha]))
    tiles = read_tiles(tmp_path / "a.tiff")
    assert set(tiles) == TISSUE_CORNERS
    assert decode_jpeg(tiles[448, 128][-1])[:, 40:].min() > 245


@pytest.mark.parametrize("ink_color", [(40, 150, 110), (40, 90, 190), (200, 30, 45), (35, 30, 35)])
def test_tiles_that_are_mostly_ink_are_excluded(slide_path, ink_color):
    rgb = draw_slide(color=PURPLE)
    rgb[:, 260:304] = rgb[:, 400:412] = ink_color
    write_slide(slide_path, rgb, 0.5)
    assert set(read_tiles(slide_path)) == {(x, y) for x, y in TISSUE_CORNERS if x != 256}


@pytest.mark.parametrize("name", ["pen_green", "pen_red"])
def test_ink_is_separated_from_tissue_in_real_thumbnails(shared, name):
    directory = shared / "data/thumbnails"
    rgb = cv2.imread(str(directory / f"{name}.png"), cv2.IMREAD_COLOR_RGB)
    expected_ink_mask = cv2.imread(str(directory / f"{name}_mask.png"), cv2.IMREAD_GRAYSCALE) > 0
    masks = segment_tissue(rgb, estimate_background_color(rgb))
    tissue_mask, ink_mask = (mask > 0 for mask in masks)
    assert tissue_mask[expected_ink_mask].mean() < 0.15
    assert ink_mask[~expected_ink_mask].mean() < 0.01
    assert tissue_mask.mean() > 0.1


@pytest.mark.parametrize("uses_openslide", [False, True])
def test_20x_and_40x_scans_give_equivalent_tiles(tmp_path, uses_openslide):
    rgb_40x = draw_tissue(4099, 387, feature_px=14)
    rgb_20x = cv2.resize(rgb_40x[:386, :4098], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    write_slide(tmp_path / "20.svs", rgb_20x, 0.5, quality=98)
    if uses_openslide:
        write_generic_tiff(tmp_path / "40.svs", rgb_40x, rgb_20x, dpi=25400 / 0.25)
    else:
        write_slide(tmp_path / "40.svs", rgb_40x, 0.25, quality=98)
    tiles_20x, tiles_40x = read_tiles(tmp_path / "20.svs"), read_tiles(tmp_path / "40.svs")
    assert len(tiles_20x) == 32 * 3
    assert [(2 * x, 2 * y) for x, y in tiles_20x] == list(tiles_40x)
    for (x, y), jpegs in tiles_20x.items():
        for jpeg_20x, jpeg_40x in zip(jpegs, tiles_40x[2 * x, 2 * y], strict=True):
            assert cv2.PSNR(decode_jpeg(jpeg_20x), decode_jpeg(jpeg_40x)) > 34


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    mpp=st.floats(0.12, 0.6) | st.sampled_from([0.499, 0.2525, 0.2465]),
    width_in_tiles=st.floats(1.1, 4),
    height_in_tiles=st.floats(1.1, 3),
    magnification_count=st.integers(1, 3),
    downsamples=st.sampled_from([(1,), (1, 2), (1, 4, 16)]),
)
def test_tiles_partition_the_slide_and_match_their_coordinates(
    tmp_path_factory, mpp, width_in_tiles, height_in_tiles, magnification_count, downsamples
):
    side_level0 = 64 * 0.5 / mpp
    width, height = int(width_in_tiles * side_level0), int(height_in_tiles * side_level0)
    rgb = draw_tissue(width, height, feature_px=12)
    rgb = cv2.GaussianBlur(rgb, None, side_level0 / 64)
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    write_slide(path, rgb, mpp, downsamples=downsamples, chunk_px=112)
    spec = TileSpec(tile_px=64, magnifications=magnification_count, min_tissue=0)
    tiles = read_tiles(path, spec)
    grid_shape = tuple(int((length + 0.499) / side_level0) for length in rgb.shape[:2])
    assert list(tiles) == [
        (round(column * side_level0), round(row * side_level0))
        for row, column in np.ndindex(grid_shape)
    ]
    for (x, y), jpegs in tiles.items():
        region = rgb[y : y + round(side_level0), x : x + round(side_level0)]
        for size_px, jpeg in zip(spec.sizes_px, jpegs, strict=True):
            expected = cv2.resize(region, (size_px, size_px), interpolation=cv2.INTER_AREA)
            assert cv2.PSNR(decode_jpeg(jpeg), expected) > 31


@pytest.mark.parametrize("tile_px", [226, 299])
def test_one_magnification_supports_any_tile_size(slide_path, tile_px):
    rgb = draw_tissue(640, 448)
    write_slide(slide_path, rgb, 0.5)
    (jpeg,) = read_tiles(slide_path, TileSpec(tile_px=tile_px, magnifications=1))[tile_px, 0]
    assert cv2.PSNR(decode_jpeg(jpeg), rgb[:tile_px, tile_px : 2 * tile_px].copy()) > 34


def test_slide_coarser_than_requested_mpp_raises(slide_path):
    write_slide(slide_path, draw_slide(), 1.0)
    with pytest.raises(SlideError, match="too coarse"):
        read_tiles(slide_path)


@pytest.mark.parametrize("limit_name", ["MAX_GRID_CELLS", "MAX_TILES"])
def test_tile_count_over_limit_raises(slide_path, monkeypatch, limit_name):
    write_slide(slide_path, draw_slide(), 0.5)
    monkeypatch.setattr(tile_grid, limit_name, 10)
    with pytest.raises(SlideError, match="over the limit of 10"):
        read_tiles(slide_path)


def create_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def create_feature(geometry_type, coordinates, object_type="annotation", classification=None):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    properties = {"objectType": object_type, "classification": classification}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


@pytest.mark.parametrize(
    ("classification", "expected_columns"),
    [
        ({"name": "Ignore*"}, {0}),
        ({"name": "Tumor: Artifact*"}, {0}),
        ({"names": ["Tumor", "Ignore*"]}, {0}),
        ("ignore", {0}),
        ({"name": "Region*"}, {0, 64, 128}),
        ({"name": "Stroma"}, {0, 64, 128}),
    ],
)
def test_ignored_classes_remove_area_and_never_add_any(
    slide_path, classification, expected_columns
):
    write_slide(slide_path, draw_tissue(256, 128), 0.5)
    features = [
        create_feature("Polygon", [create_ring(64, 0, 192, 64)], classification=classification),
        create_feature("Polygon", [create_ring(0, 0, 128, 64)], classification={"name": "Tumor"}),
    ]
    slide_path.with_suffix(".geojson").write_text(json.dumps(features))
    tiles = read_tiles(slide_path, regions=slide_path.parent)
    assert set(tiles) == {(x, 0) for x in expected_columns}


@pytest.mark.parametrize("is_collection", [False, True])
def test_regions_select_their_union_without_holes(slide_path, is_collection):
    write_slide(slide_path, draw_tissue(640, 448), 0.5)
    polygon_with_hole = [create_ring(0, 0, 192, 192), create_ring(64, 64, 128, 128)]
    features = [
        create_feature("MultiPolygon", [polygon_with_hole, [create_ring(512, 384, 700, 500)]]),
        create_feature("Polygon", [create_ring(128, 0, 275, 64)]),
        create_feature("Polygon", [create_ring(320, 256, 448, 384)], "detection"),
        create_feature("Point", [400, 100]),
    ]
    geojson = {"type": "FeatureCollection", "features": features} if is_collection else features
    slide_path.with_suffix(".geojson").write_text(json.dumps(geojson), encoding="utf-8-sig")
    expected = {(x, y) for x in (0, 64, 128) for y in (0, 64, 128)} - {(64, 64)}
    expected |= {(192, 0), (512, 384), (576, 384)}
    assert set(read_tiles(slide_path, regions=slide_path.parent)) == expected


@pytest.mark.parametrize(
    ("geojson", "message"),
    [
        (None, "has no a.geojson"),
        ("{", "cannot be read"),
        ('{"shapes": []}', "cannot be read"),
        ("[]", "no annotation"),
        (
            json.dumps(
                create_feature("Polygon", [create_ring(0, 0, 99, 99)], classification="Ignore*")
            ),
            "other than Ignore",
        ),
        (
            json.dumps(create_feature("Polygon", [create_ring(5000, 0, 6000, 100)])),
            "outside the slide",
        ),
    ],
)
def test_missing_or_invalid_regions_raise(slide_path, geojson, message):
    write_slide(slide_path, draw_slide(), 0.5)
    if geojson:
        slide_path.with_suffix(".geojson").write_text(geojson)
    with pytest.raises(SlideError, match=message):
        read_tiles(slide_path, regions=slide_path.parent)


def test_slide_bounds_limit_tiles_and_offset_regions(slide_path, monkeypatch):
    write_slide(slide_path, draw_tissue(640, 448), 0.5)
    with openslide.OpenSlide(slide_path) as handle:
        properties = dict(handle.properties)
    for name, value in {"x": "192", "y": "128", "width": "320", "height": "192"}.items():
        properties[f"openslide.bounds-{name}"] = value
    monkeypatch.setattr(openslide.OpenSlide, "properties", properties)
    assert set(read_tiles(slide_path)) == TISSUE_CORNERS
    feature = create_feature("Polygon", [create_ring(64, 0, 128, 64)])
    slide_path.with_suffix(".geojson").write_text(json.dumps(feature))
    assert set(read_tiles(slide_path, regions=slide_path.parent)) == {(256, 128)}
    with open_slide(slide_path, SlideConfig()) as slide:
        assert slide.qupath_origin == (192, 128)
