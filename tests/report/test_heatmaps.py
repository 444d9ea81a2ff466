"""Heatmap figures and files, from given scores of a slide with one blue marker tile."""

import dataclasses
import errno
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from PIL import Image

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import InputError
from dcmil_jax.report.heatmaps import exports, gallery, slide_figures
from dcmil_jax.report.heatmaps.canvas import Canvas
from dcmil_jax.report.heatmaps.slide_figures import ColorScale
from dcmil_jax.report.heatmaps.tile_scores import TileScores, downsample_saliency
from dcmil_jax.report.heatmaps.writer import HeatmapSlide, write_study_heatmaps
from dcmil_jax.slides.pixels import encode_jpeg
from dcmil_jax.slides.reader import open_slide
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec
from tests.report.heatmap_fixtures import (
    BLUE,
    PINK,
    TILE_XY,
    compute_bounding_box,
    create_saliency,
    create_scores,
    find_blue_pixels,
    write_marker_slide,
    write_outputs,
)

MATHTEXT_ID = r"$\nocommand$ <b>x.1"
SCALE_BY_SLIDE_ID = {"=1+1": 1, MATHTEXT_ID: 2}
"""The number of level-0 pixels per 20x pixel."""


def read_geojson_features(path):
    return json.loads(path.read_text())["features"]


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_rgb(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"), int)


@pytest.fixture(scope="module")
def slide_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    return {
        slide_id: write_marker_slide(directory / f"{slide_id}.svs", scale)
        for slide_id, scale in SCALE_BY_SLIDE_ID.items()
    }


@pytest.fixture(scope="module")
def explanation(slide_paths, tmp_path_factory):
    """The output directory and the gallery for both slides."""
    directory = tmp_path_factory.mktemp("explain")
    slide_scores = [
        create_scores(slide_id, scale, saliency=create_saliency())
        for slide_id, scale in SCALE_BY_SLIDE_ID.items()
    ]
    soft_bag_fractions = np.r_[0.5, np.zeros(len(TILE_XY) - 1)]
    gallery_figure, notes = write_outputs(directory, slide_scores, slide_paths, soft_bag_fractions)
    assert notes == []
    return directory, gallery_figure


@pytest.fixture
def stored_slide(tmp_path):
    colors = [PINK] * (len(TILE_XY) - 1) + [BLUE]
    tiles = (
        Tile(x, y, (encode_jpeg(np.full((32, 32, 3), color, np.uint8), 90),))
        for (x, y), color in zip(TILE_XY.tolist(), colors, strict=True)
    )
    slide = SlideTiles(slide_id="a", tile_side_level0=32, tiles=tiles)
    spec = TileSpec(tile_px=32, magnifications=1)
    store.write_slide(tmp_path / "a.arrow", slide, spec, source_key="", metadata={})
    return store.open_stored_slide(tmp_path / "a.arrow")


@pytest.mark.parametrize(("slide_id", "scale"), SCALE_BY_SLIDE_ID.items())
def test_geojson_polygon_with_the_highest_risk_is_the_marker(explanation, slide_id, scale):
    directory, _ = explanation
    features = read_geojson_features(directory / "qupath" / f"{slide_id}.geojson")
    marker = max(features, key=lambda feature: feature["properties"]["measurements"]["risk"])
    ring = scale * np.array([[224, 128], [256, 128], [256, 160], [224, 160], [224, 128]])
    assert marker["geometry"] == {"type": "Polygon", "coordinates": [ring.tolist()]}
    assert marker["properties"]["objectType"] == "tile"
    assert len(features) == len(TILE_XY)


def test_geojson_classes_are_the_thirds_of_the_color_scale(tmp_path):
    risks = np.r_[-9, -1.1, -0.9, 0.9, 1.1, np.full(10, 9)]
    scores, path = dataclasses.replace(create_scores("a"), risk=risks), tmp_path / "a.geojson"
    color_map = ScalarMappable(Normalize(-3, 3), ListedColormap(["#00f", "#0f0", "#f00"]))
    exports.write_geojson(path, exports.create_tile_table(scores, None, ()), (0, 0), color_map)
    low = {"name": "Low tile risk", "color": [0, 0, 255]}
    intermediate = {"name": "Intermediate tile risk", "color": [0, 255, 0]}
    high = {"name": "High tile risk", "color": [255, 0, 0]}
    classes = [feature["properties"]["classification"] for feature in read_geojson_features(path)]
    assert classes[:6] == [low, low, intermediate, intermediate, high, high]


@pytest.mark.parametrize(("side", "tile_count"), [(32, 3), (223.7, 300), (256, 5000)])
def test_tile_grid_canvas_is_bounded_and_ends_at_the_last_tile(side, tile_count):
    xy = np.c_[7 + side * np.arange(tile_count), np.full(tile_count, 11)]
    canvas = Canvas.from_tile_grid(xy, side)
    assert canvas.origin.tolist() == [7, 11] and canvas.extent[0] == pytest.approx(
        side * tile_count
    )
    assert canvas.rgb.shape[1] <= 1024
    assert not np.isnan(canvas.rasterize_values(xy, side, np.ones(tile_count))).any()


@pytest.mark.parametrize("slide_id", SCALE_BY_SLIDE_ID)
def test_risk_overlay_is_aligned_with_the_slide_image(explanation, slide_id):
    directory, _ = explanation
    colorbar_height_px, panel_offset_px = 115, 692
    rgb = read_rgb(directory / "risk" / f"{slide_id}.png")[:-colorbar_height_px]
    overlay, slide_image = rgb[:, :panel_offset_px], rgb[:, panel_offset_px:]
    is_dark_red = (overlay[..., 0] - overlay[..., 1] > 100) & (overlay[..., 1] < 45)
    marker_box = compute_bounding_box(find_blue_pixels(slide_image))
    np.testing.assert_allclose(compute_bounding_box(is_dark_red), marker_box, atol=6)
    assert marker_box[2] > 680 and marker_box[2] - marker_box[0] > 70


def test_tile_table_has_the_documented_columns(explanation):
    directory, _ = explanation
    assert (directory / "tiles" / "=1+1.csv").read_text().splitlines()[:2] == [
        "slide_id,x,y,side,unit,risk,in_soft_bag,soft_bag_share,saliency_20x",
        "'=1+1,96,64,32,level0_px,-0.2,1,0.5,0.25",
    ]


def test_slide_ids_are_not_evaluated_as_formulas_or_mathtext(explanation):
    directory, gallery_figure = explanation
    slides_text = (directory / "slides.csv").read_text()
    assert slides_text.startswith(
        "slide_id,patient_id,tiles,risk,risk_group,model_id,color_scale_min,color_scale_max\n'=1+1,"
    )
    for subdirectory in ("risk", "saliency"):
        assert (directory / subdirectory / f"{MATHTEXT_ID}.pdf").read_bytes().startswith(b"%PDF")
    assert MATHTEXT_ID in [text.get_text() for text in gallery_figure.texts]


def test_micrometre_coordinates_need_the_slide_for_geojson(slide_paths, tmp_path):
    slide_scores = [create_scores(MATHTEXT_ID, scale=0.5, unit="um")]
    write_outputs(tmp_path, slide_scores, slide_paths)
    geojson_path = tmp_path / "qupath" / f"{MATHTEXT_ID}.geojson"
    (ring,) = read_geojson_features(geojson_path)[-1]["geometry"]["coordinates"]
    assert (ring[0], ring[2]) == ([448, 256], [512, 320])

    # The second call removes the slide's stale GeoJSON, but not the user's file or the gallery.
    geojson_path.with_name("annotations.geojson").write_text("{}")
    gallery_figure, [(slide_id, reason)] = write_outputs(tmp_path, slide_scores, None)
    assert slide_id == MATHTEXT_ID and reason.startswith("No GeoJSON")
    assert [path.name for path in geojson_path.parent.iterdir()] == ["annotations.geojson"]
    assert gallery_figure is None and (tmp_path / "gallery.png").exists()


def test_missing_or_mismatched_slide_is_reported_and_not_overlaid(slide_paths, tmp_path):
    slide_scores = [create_scores("=1+1", scale=2), create_scores("missing")]
    gallery_figure, notes = write_outputs(tmp_path, slide_scores, slide_paths)
    assert "14 of 15 tiles lie outside" in dict(notes)["=1+1"]
    assert "--slides has no file of this name" in dict(notes)["missing"]
    assert gallery_figure is None and (tmp_path / "risk" / "missing.png").exists()


def test_saliency_cells_keep_their_position_within_a_tile():
    canvas = Canvas(np.zeros((4, 8, 3), np.uint8), np.array([10, 20]), np.array([8, 4]), 1)
    raster = canvas.rasterize_values(np.array([[14, 20]]), 4, np.array([[[1.0, 2], [3, 4]]]))
    assert np.isnan(raster[:, :4]).all()
    assert raster[::2, 4::2].tolist() == [[1, 2], [3, 4]]


def test_scanner_bounds_crop_the_canvas_and_offset_the_geojson(slide_paths, tmp_path):
    with open_slide(slide_paths["=1+1"], SlideConfig()) as slide:
        slide.bounds = (96, 64, 160, 96)
        canvas, qupath_origin = Canvas.from_slide(slide), slide.qupath_origin
    marker_box = compute_bounding_box(find_blue_pixels(canvas.rgb, tolerance=40))
    np.testing.assert_allclose(marker_box, canvas.compute_pixel_boxes(TILE_XY, 32)[-1], atol=10)
    np.testing.assert_allclose(canvas.origin, (96, 64), atol=1)

    scores, path = create_scores("a"), tmp_path / "a.geojson"
    tile_table = exports.create_tile_table(scores, None, ())
    color_map = ColorScale.from_scores([scores]).color_map
    exports.write_geojson(path, tile_table, qupath_origin, color_map)
    assert read_geojson_features(path)[-1]["geometry"]["coordinates"][0][0] == [128, 64]


def test_study_gallery_starts_with_the_extreme_tile_of_each_risk_group(stored_slide, tmp_path):
    scores = create_scores("a", saliency=create_saliency())
    slides = [
        HeatmapSlide(stored_slide, scores, "high", is_high_risk=True),
        HeatmapSlide(stored_slide, dataclasses.replace(scores, risk=-scores.risk), "low", False),
    ]
    directory = tmp_path / "heatmaps"
    figures = write_study_heatmaps(directory, slides)
    assert [path.name for _, path in figures if path.exists()] == ["maps.png", "gallery.png"]
    is_blue = find_blue_pixels(read_rgb(directory / "gallery.png"))
    assert all(row[:, :350].mean() > 0.3 for row in np.array_split(is_blue, 2))
    assert not is_blue[:, 360:].any()

    assert write_study_heatmaps(directory, []) == []
    assert not list(directory.iterdir())


def test_slide_with_unknown_coordinates_has_no_study_map(stored_slide, tmp_path):
    metadata = {"coordinates": store.COORDINATE_LABELS["unknown"]}
    stored_slide = dataclasses.replace(stored_slide, metadata=metadata)
    figures = write_study_heatmaps(
        tmp_path, [HeatmapSlide(stored_slide, create_scores("a"), "", True)]
    )
    assert [path.name for _, path in figures] == ["gallery.png"]


def test_writer_imports_without_openslide():
    script = "import sys; sys.modules['openslide'] = None; import dcmil_jax.report.heatmaps.writer"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_extreme_patients_without_risk_groups_are_split_at_the_median():
    table = pd.DataFrame({"patient_id": list("abcdef"), "risk": range(6), "risk_group": ""})
    patients = gallery.select_extreme_patients(table)
    assert patients["patient_id"].tolist() == ["f", "e", "b", "a"]
    assert patients["is_high_risk"].tolist() == [True, True, False, False]


def test_title_omits_an_unknown_risk():
    assert gallery.format_title("a", np.nan, "", "fold 0") == "a: fold 0"
    assert gallery.format_title("a", 1.234, "high", "fold 0") == "a: high risk (1.23); fold 0"


def test_tile_scores_round_trip_through_a_file(tmp_path):
    expected = create_scores("a", saliency=(*create_saliency(), np.ones((len(TILE_XY), 4, 4))))
    expected.save(tmp_path / "a.npz")
    np.testing.assert_equal(vars(TileScores.load(tmp_path / "a.npz")), vars(expected))


def test_downsample_saliency_averages_blocks_only_for_large_slides():
    maps = np.broadcast_to(np.arange(4, dtype=np.float16), (2**17, 4, 4))
    assert downsample_saliency(maps)[0].tolist() == [[0.5, 2.5], [0.5, 2.5]]
    np.testing.assert_array_equal(downsample_saliency(maps[:3]), maps[:3])


@pytest.mark.parametrize(
    "values", [np.array([1.0, 4]), np.array([1.0, 4]).repeat(4).reshape(2, 2, 2)]
)
@pytest.mark.parametrize("tile_indices", [[0, 1], [1, 0]])
def test_overlapping_tiles_show_their_mean_in_any_row_order(values, tile_indices):
    canvas = Canvas(np.zeros((4, 8, 3), np.uint8), np.zeros(2), np.array([8, 4]), 1)
    xy = np.array([[-1, 0], [1, 0]])
    raster = canvas.rasterize_values(xy[tile_indices], 4, values[tile_indices])
    np.testing.assert_array_equal(raster, [[1, 2.5, 2.5, 4, 4, np.nan, np.nan, np.nan]] * 4)


@pytest.mark.filterwarnings("error")
def test_slide_names_without_a_font_give_one_message_and_no_warning(tmp_path, caplog):
    slide_ids = ["a\u0378", "b\u0379"]  # Unassigned code points, which no font has.
    write_outputs(tmp_path, [create_scores(slide_id) for slide_id in slide_ids], None)
    (message,) = caplog.messages
    assert message.startswith("No installed font has 2 of the characters")
    row = gallery.GalleryRow(slide_ids[0], [], np.zeros(0), 1.0)
    assert slide_figures.draw_gallery_figure([row]).texts[0].get_text() == "a<U+0378>"


def test_extreme_patients_have_a_risk_and_a_group():
    table = pd.DataFrame(
        {
            "patient_id": list("abcd"),
            "risk": [np.nan, -9, 0, 1],
            "risk_group": ["", "", "low", "high"],
        }
    )
    assert gallery.select_extreme_patients(table)["patient_id"].tolist() == ["d", "c"]


@pytest.fixture
def first_files(tmp_path, monkeypatch):
    """The files of a first explanation, of slides 007 and -1. Figures are saved as empty files."""
    monkeypatch.setattr(slide_figures.Figure, "savefig", lambda _, path, **options: path.touch())
    slide_scores = [create_scores(name, saliency=create_saliency()) for name in ("007", "-1")]
    write_outputs(tmp_path, slide_scores, None, model_id="first")
    return read_files(tmp_path)


def test_second_explanation_replaces_only_its_own_slides(first_files, tmp_path):
    write_outputs(tmp_path, [create_scores("007", 2), create_scores("c")], None, model_id="second")
    actual_files = read_files(tmp_path)
    assert all(actual_files[name] == first_files[name] for name in first_files if "-1" in name)
    assert actual_files["tiles/007.csv"] != first_files["tiles/007.csv"]
    assert "saliency/007.png" not in actual_files
    assert not list(tmp_path.glob(".*"))

    header, _, retained_row = first_files["slides.csv"].splitlines()
    assert actual_files["slides.csv"].splitlines()[:2] == [header, retained_row]
    table = pd.read_csv(tmp_path / "slides.csv")
    assert table["slide_id"].tolist() == ["'-1", "007", "c"]
    assert table["model_id"].tolist() == ["first", "second", "second"]
    assert table["color_scale_min"].tolist() == pytest.approx([-0.664, -1.064, -1.064])


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_failed_explanation_changes_no_file(first_files, tmp_path, monkeypatch, error):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(slide_figures, "save_figure", raise_error)
    with pytest.raises(type(error)):
        write_outputs(tmp_path, [create_scores("007", 2)], None)
    assert read_files(tmp_path) == first_files


def test_next_explanation_completes_an_interrupted_move(first_files, tmp_path, monkeypatch):
    replace_path = Path.replace

    def interrupt_at_table(path, destination):
        if destination == tmp_path / "slides.csv":
            raise KeyboardInterrupt
        return replace_path(path, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_at_table)
        write_outputs(tmp_path, [create_scores("007", 2)], None, model_id="second")
    write_outputs(tmp_path, [create_scores("c")], None, model_id="third")
    assert pd.read_csv(tmp_path / "slides.csv")["model_id"].tolist() == ["first", "second", "third"]


def test_rows_without_the_model_columns_are_retained(first_files, tmp_path):
    (tmp_path / "slides.csv").write_text("slide_id,tiles,risk\nold,15,-0.5\n")
    write_outputs(tmp_path, [create_scores("c")], None)
    assert (tmp_path / "slides.csv").read_text().splitlines()[1] == "old,,15,-0.5,,,,"


def test_unparsable_slide_table_is_not_overwritten(tmp_path):
    (tmp_path / "slides.csv").write_text("notes\n")
    with pytest.raises(InputError, match="slide_id column"):
        write_outputs(tmp_path, [create_scores("c")], None)
    assert read_files(tmp_path) == {"slides.csv": b"notes\n"}
