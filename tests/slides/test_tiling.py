import dataclasses
import json
import os
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dcmil_jax.config import SlideConfig, TileConfig
from dcmil_jax.errors import InputError, SlideError
from dcmil_jax.runtime import distributed
from dcmil_jax.slides import tile_extraction
from dcmil_jax.slides.discovery import find_slides
from dcmil_jax.slides.synthetic import write_slide
from dcmil_jax.slides.tiling import (
    compute_content_key,
    compute_source_key,
    create_tile_spec,
    stream_slides,
    tile_slides,
)
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import open_store
from tests.slides.fixtures import (
    BACKGROUND,
    FORMAT_1_STORE,
    PURPLE,
    SPEC,
    TISSUE_CORNERS,
    corrupt_chunks,
    decode_jpeg,
    draw_slide,
    draw_tissue,
    read_tiles,
    write_aperio_slide,
)

VALID_ID = "é 1.2"


@pytest.fixture
def slide_directory(tmp_path):
    """Three slides, in sorted order: without tissue, without an mpp, and valid."""
    directory = tmp_path / "slides"
    write_slide(directory / "blank.svs", np.full((300, 300, 3), BACKGROUND, np.uint8), 0.5)
    write_slide(directory / "no_mpp.svs", draw_slide(), None)
    write_slide(directory / f"{VALID_ID}.svs", draw_slide(), 0.5)
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_tiling(slide_directory, output_directory):
    """A function that tiles `slide_directory` and returns the table indexed by slide id."""

    def run_tiling(spec=SPEC, **slide_options):
        paths, slide_config = find_slides(slide_directory), SlideConfig(**slide_options)
        return tile_slides(paths, output_directory, spec, slide_config, 2).set_index("slide_id")

    return run_tiling


def get_store_signatures(output_directory):
    paths = (output_directory / "tiles").iterdir()
    return {path.stem: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def collect_stream(slides):
    """Returns (tile side, tiles) by slide id, or the `SlideError` of a failed slide."""
    results = {}
    for slide in slides:
        try:
            results[slide.slide_id] = slide.tile_side_level0, list(slide.tiles)
        except SlideError as error:
            results[slide.slide_id] = error
    return results


def test_tile_slides_writes_store_qc_images_and_table(run_tiling, output_directory):
    run_tiling()
    table = pd.read_csv(output_directory / "slides.csv")
    assert list(table) == ["slide_id", "status", "mpp", "tiles", "reason"]
    assert list(table["status"]) == ["no_tissue", "failed", "ok"]
    assert {path.stem for path in output_directory.glob("qc/*.jpg")} == {"blank", VALID_ID}
    (stored_slide,) = open_store(output_directory)
    assert set(map(tuple, stored_slide.coordinates.tolist())) == TISSUE_CORNERS
    assert stored_slide.coordinate_system == "level0_px"


def test_streamed_tiles_equal_stored_tiles_for_any_thread_count(
    slide_directory, output_directory, monkeypatch
):
    monkeypatch.setattr(tile_extraction, "_BLOCK_SIDE_PX", 192)
    write_slide(slide_directory / "large.svs", draw_tissue(1500, 1100, feature_px=14), 0.2525)
    paths = find_slides(slide_directory)
    tile_slides(paths, output_directory, SPEC, SlideConfig(), thread_count=1)
    stored = collect_stream(slide.stream_tiles() for slide in open_store(output_directory))
    streamed = collect_stream(stream_slides(paths, SPEC, SlideConfig(), thread_count=5))
    assert [len(tiles) for _, tiles in stored.values()] == [11 * 8, 15]
    assert {slide_id: streamed[slide_id] for slide_id in stored} == stored


@pytest.mark.parametrize("thread_count", [1, 4])
def test_stream_yields_every_slide_and_failed_slides_raise(slide_directory, thread_count):
    write_slide(slide_directory / "corrupt.svs", draw_tissue(768, 512), 0.5, chunk_px=128)
    corrupt_chunks(slide_directory / "corrupt.svs", range(12, 24))
    paths = find_slides(slide_directory)
    results = collect_stream(stream_slides(paths, SPEC, SlideConfig(), thread_count))
    assert list(results) == list(paths)
    assert "enough tissue" in str(results["blank"])
    assert "48 of 96 tiles are corrupt" in str(results["corrupt"])
    assert "no resolution" in str(results["no_mpp"])
    assert len(results[VALID_ID][1]) == 15


def test_reading_skipped_slide_after_stream_advanced_raises(slide_directory):
    paths = find_slides(slide_directory)
    slides = stream_slides(paths, SPEC, SlideConfig(slide_mpp="0.5"), 2)
    _, skipped_slide, current_slide = next(slides), next(slides), next(slides)
    assert len(list(current_slide.tiles)) == 15
    with pytest.raises(RuntimeError, match="after the stream had advanced"):
        list(skipped_slide.tiles)


def test_only_new_or_changed_slides_are_tiled_again(run_tiling, slide_directory, output_directory):
    initial_table = run_tiling()
    initial_signatures = get_store_signatures(output_directory)
    pd.testing.assert_frame_equal(run_tiling(), initial_table)

    run_tiling(slide_mpp="0.5")
    previous_signatures = get_store_signatures(output_directory)
    assert previous_signatures.items() > initial_signatures.items()

    assert run_tiling(slide_mpp="0.25")["mpp"]["no_mpp"] == 0.25
    signatures = get_store_signatures(output_directory)
    assert signatures["no_mpp"] != previous_signatures["no_mpp"]
    assert signatures.items() > initial_signatures.items()

    write_slide(slide_directory / f"{VALID_ID}.svs", draw_tissue(128, 128), 0.5)
    assert run_tiling()["tiles"][VALID_ID] == 4
    assert run_tiling(TileSpec(tile_px=128))["tiles"][VALID_ID] == 1


def test_slide_that_fails_to_open_keeps_its_store_file(run_tiling, output_directory):
    run_tiling(slide_mpp="0.25")
    signatures = get_store_signatures(output_directory)
    assert run_tiling()["status"]["no_mpp"] == "failed"
    assert run_tiling(slide_mpp="0.25")["status"]["no_mpp"] == "ok"
    assert get_store_signatures(output_directory) == signatures


def test_changed_regions_or_corrupt_store_file_invalidate_cache(
    run_tiling, slide_directory, output_directory
):
    for right, expected_count in [(256, 3), (320, 6)]:
        polygon = {"type": "Polygon", "coordinates": [[[0, 0], [right, 0], [right, 448], [0, 448]]]}
        (slide_directory / f"{VALID_ID}.geojson").write_text(json.dumps(polygon))
        assert run_tiling(regions=slide_directory)["tiles"][VALID_ID] == expected_count
    (output_directory / f"tiles/{VALID_ID}.arrow").write_bytes(b"ARROW1")
    assert run_tiling(regions=slide_directory)["tiles"][VALID_ID] == 6


@pytest.mark.parametrize("mode", ["all_zeros", "partial_zeros", "partial_noise"])
def test_corrupt_tiles_are_dropped_and_counted(run_tiling, slide_directory, mode):
    path = slide_directory / "corrupt.svs"
    write_slide(path, draw_tissue(768, 512), 0.5, chunk_px=128, quality=98)
    expected_tiles = read_tiles(path)
    corrupt_chunks(path, [7], mode=mode)
    for corner in [(128, 128), (128, 192), (192, 128), (192, 192)]:
        del expected_tiles[corner]
    assert read_tiles(path, thread_count=3) == expected_tiles
    for _ in ("uncached", "cached"):
        assert list(run_tiling().loc["corrupt"]) == ["ok", 0.5, 92, "Corrupt tiles dropped: 4."]


@pytest.mark.parametrize("codec", ["rgb_jpeg", "rgb_jpeg2000"])
def test_corrupt_tiles_are_counted_in_single_level_slide(run_tiling, slide_directory, codec):
    write_aperio_slide(slide_directory / "corrupt.svs", draw_tissue(384, 256), 0.5, codec)
    corrupt_chunks(slide_directory / "corrupt.svs", [1])
    assert list(run_tiling().loc["corrupt"]) == ["ok", 0.5, 20, "Corrupt tiles dropped: 4."]


def test_corrupt_coarse_level_does_not_change_tiles(tmp_path):
    path = tmp_path / "a.svs"
    write_slide(path, np.tile(draw_slide(), (1, 2, 1)), 0.5, chunk_px=128)
    expected_tiles = read_tiles(path)
    corrupt_chunks(path, [0], page_index=1)
    assert read_tiles(path) == expected_tiles


def test_failure_during_extraction_keeps_previous_store_file(
    run_tiling, slide_directory, output_directory
):
    path = slide_directory / "corrupt.svs"
    write_slide(path, draw_tissue(768, 512), 0.5, chunk_px=128)
    assert run_tiling()["status"]["corrupt"] == "ok"
    signatures, slide_bytes = get_store_signatures(output_directory), path.read_bytes()
    corrupt_chunks(path, range(12, 24))
    assert run_tiling()["status"]["corrupt"] == "failed"
    assert get_store_signatures(output_directory) == signatures
    path.write_bytes(slide_bytes)
    assert run_tiling()["status"]["corrupt"] == "ok"
    assert get_store_signatures(output_directory) == signatures


def test_interrupted_tiling_keeps_previous_files(run_tiling, output_directory, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    run_tiling()
    paths = [output_directory / f"tiles/{VALID_ID}.arrow", output_directory / f"qc/{VALID_ID}.jpg"]
    expected_contents = [path.read_bytes() for path in paths]
    monkeypatch.setattr(tile_extraction, "has_cellular_detail", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_tiling(TileSpec(tile_px=128))
    assert [path.read_bytes() for path in paths] == expected_contents


def test_fresh_copy_of_slides_is_not_tiled_again(
    run_tiling, slide_directory, output_directory, tmp_path
):
    run_tiling()
    signatures = get_store_signatures(output_directory)
    copy = shutil.copytree(slide_directory, tmp_path / "copy", copy_function=shutil.copyfile)
    tile_slides(find_slides(copy), output_directory, SPEC, SlideConfig(), 1)
    assert get_store_signatures(output_directory) == signatures
    tile_slides(find_slides(copy), tmp_path / "other", SPEC, SlideConfig(), 1)
    assert (
        open_store(tmp_path / "other")[0].fingerprint == open_store(output_directory)[0].fingerprint
    )


def test_stored_keys_equal_computed_keys(run_tiling, slide_directory, output_directory):
    shutil.copy(slide_directory / f"{VALID_ID}.svs", slide_directory / "copy.svs")
    run_tiling()
    paths = find_slides(slide_directory)
    copy, original = open_store(output_directory)
    assert copy.content_key == original.content_key == compute_content_key(paths["copy"])
    assert copy.source_key == compute_source_key("copy", paths["copy"], SlideConfig())
    keys = {
        compute_source_key("no_mpp", paths["no_mpp"], SlideConfig(slide_mpp=mpp))
        for mpp in (None, "0.25", "0.5")
    }
    keys.add(compute_source_key("missing", slide_directory / "missing.svs", SlideConfig()))
    assert len(keys) == 4


def write_regions(slide_directory):
    polygon = {"type": "Polygon", "coordinates": [[[0, 0], [256, 0], [256, 448], [0, 448]]]}
    (slide_directory / f"{VALID_ID}.geojson").write_text(json.dumps(polygon))


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_whole_slides_do_not_overwrite_store_of_regions(
    run_tiling, slide_directory, output_directory
):
    write_regions(slide_directory)
    run_tiling(regions=slide_directory)
    assert open_store(output_directory)[0].spec.uses_regions is True
    expected_contents = read_directory(output_directory)
    with pytest.raises(InputError, match="Pass --regions again"):
        run_tiling()
    assert read_directory(output_directory) == expected_contents


@pytest.mark.parametrize("config_name", ["config.json", "tile_config.json"])
def test_config_decides_whether_format_1_store_has_regions(
    run_tiling, output_directory, config_name
):
    shutil.copytree(FORMAT_1_STORE, output_directory / "tiles")
    config_path = output_directory / config_name
    config_path.write_text(json.dumps({"command": "tile", "settings": {"regions": "regions"}}))
    with pytest.raises(InputError, match="Pass --regions again"):
        run_tiling()
    config_path.write_text(json.dumps({"command": "tile", "settings": {"regions": None}}))
    assert run_tiling()["status"][VALID_ID] == "ok"


def test_spec_records_current_mask_and_regions(run_tiling, output_directory, tmp_path):
    assert create_tile_spec(TileConfig(), SlideConfig()) == TileSpec()
    assert create_tile_spec(TileConfig(), SlideConfig(regions=tmp_path)).uses_regions is True
    run_tiling(dataclasses.replace(SPEC, tissue_mask_version=1, uses_regions=None))
    assert open_store(output_directory)[0].spec == SPEC


def test_blurred_tiles_are_dropped_and_reported(run_tiling, slide_directory):
    rgb = draw_tissue(256, 256)
    blurred_rgb = cv2.GaussianBlur(rgb, None, 12)
    write_slide(slide_directory / "blurred.svs", blurred_rgb, 0.5)
    write_slide(slide_directory / "half.svs", np.hstack([rgb, blurred_rgb]), 0.5)
    for _ in ("uncached", "cached"):
        table = run_tiling()
        assert table["status"]["blurred"] == "no_tissue"
        assert "16 stained tiles are blurred" in table["reason"]["blurred"]
        assert table["tiles"]["half"] == 16
        assert table["reason"]["half"] == "Tiles dropped as blurred, pen or glass: 16 of 32."


def test_stream_writes_same_qc_images_and_reports_mpp(
    run_tiling, slide_directory, output_directory, tmp_path
):
    run_tiling()
    paths, mpp_by_slide = find_slides(slide_directory), {}
    for slide in stream_slides(paths, SPEC, SlideConfig(), 2, qc_directory=tmp_path / "qc"):
        collect_stream([slide])
        mpp_by_slide[slide.slide_id] = slide.mpp
    assert mpp_by_slide == {"blank": 0.5, "no_mpp": None, VALID_ID: 0.5}
    assert sorted(read_directory(tmp_path / "qc").values()) == sorted(
        read_directory(output_directory / "qc").values()
    )


def test_undecodable_file_names_stop_nothing(slide_directory, tmp_path):
    shutil.copy(slide_directory / f"{VALID_ID}.svs", slide_directory / os.fsdecode(b"\xe9.svs"))
    (slide_directory / os.fsdecode(b"\xe8.mrxs")).touch()
    output_directory = tmp_path / os.fsdecode(b"\xe7")
    tile_slides(find_slides(slide_directory), output_directory, SPEC, SlideConfig(), 1)
    table = pd.read_csv(output_directory / "slides.csv", index_col="slide_id")
    assert table["tiles"]["%E9"] == 15
    assert "%E8/" in table["reason"]["%E8"]
    assert [slide.slide_id for slide in open_store(output_directory)] == ["%E9", VALID_ID]


@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.5, 0.9, 0.995])
def test_truncated_slide_fails_and_others_complete(run_tiling, slide_directory, size_fraction):
    path = slide_directory / "truncated.svs"
    write_slide(path, draw_tissue(768, 512), 0.5)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    table = run_tiling()
    assert list(table["status"][["truncated", VALID_ID]]) == ["failed", "ok"]
    assert "is truncated" in table["reason"]["truncated"]


def test_every_magnification_matches_reference_histogram(slide_directory, tmp_path):
    reference_rgb = draw_tissue(200, 200, PURPLE, amplitude=20)
    Image.fromarray(reference_rgb).save(tmp_path / "reference.png")
    spec = create_tile_spec(
        TileConfig(tile_px=64, jpeg_quality=100),
        SlideConfig(reference_image=tmp_path / "reference.png"),
    )
    assert spec.histogram[1] == tuple(np.bincount(reference_rgb[..., 1].ravel(), minlength=256))
    quantiles = [0.1, 0.5, 0.9]
    for jpeg in read_tiles(slide_directory / f"{VALID_ID}.svs", spec)[256, 192]:
        actual = np.quantile(decode_jpeg(jpeg), quantiles, (0, 1))
        np.testing.assert_allclose(actual, np.quantile(reference_rgb, quantiles, (0, 1)), atol=3)


def test_stain_normalization_removes_stain_strength_differences(tmp_path):
    dark_rgb = draw_tissue(384, 384, (120, 60, 115), amplitude=30, feature_px=5)
    pale_rgb = np.round(255 * (dark_rgb / 255) ** np.array([0.9, 0.75, 0.6])).astype(np.uint8)
    pale_rgb[:32, :32] = 20  # An outlier in one tile of 36.
    write_slide(tmp_path / "dark.svs", dark_rgb, 0.5)
    write_slide(tmp_path / "pale.svs", pale_rgb, 0.5)

    def compute_color_distance(spec):
        dark_color, pale_color = (
            decode_jpeg(read_tiles(tmp_path / name, spec)[192, 192][-1]).mean((0, 1))
            for name in ("dark.svs", "pale.svs")
        )
        return np.abs(dark_color - pale_color).max()

    normalized_spec = dataclasses.replace(SPEC, normalise_stain=True)
    assert compute_color_distance(normalized_spec) < compute_color_distance(SPEC) / 5


def test_unreadable_reference_image_error_names_the_file(tmp_path):
    (tmp_path / "reference.png").write_text("not an image")
    with pytest.raises(InputError, match=r"--reference_image: .*reference\.png"):
        create_tile_spec(TileConfig(), SlideConfig(reference_image=tmp_path / "reference.png"))


def test_process_tiles_its_shard_and_returns_all_rows(run_tiling, output_directory, monkeypatch):
    remote_rows = [["no_mpp", "failed", None, 0, "Failed in process 1."]]
    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    monkeypatch.setattr(
        distributed, "all_gather_json", lambda rows: [json.loads(json.dumps(rows)), remote_rows]
    )
    assert list(run_tiling(slide_mpp="0.5")["status"]) == ["no_tissue", "failed", "ok"]
    assert set(get_store_signatures(output_directory)) == {VALID_ID}


def test_rows_of_other_slide_ids_are_retained(run_tiling, slide_directory, output_directory):
    run_tiling()
    paths = {"no_mpp": slide_directory / "no_mpp.svs"}
    table = tile_slides(paths, output_directory, SPEC, SlideConfig(), 1, other_slide_ids={VALID_ID})
    assert list(table["slide_id"]) == ["no_mpp"]
    assert list(pd.read_csv(output_directory / "slides.csv")["slide_id"]) == ["no_mpp", VALID_ID]


def test_real_slides_are_tiled_or_fail_with_a_reason(shared, output_directory):
    paths = find_slides(shared / "data/slides")
    table = tile_slides(paths, output_directory, TileSpec(), SlideConfig(), 2).set_index("slide_id")
    assert 3 <= table["tiles"]["1065626"] <= 10
    assert 7 <= table["tiles"]["cmu-1-small-region"] <= 12
    assert "too coarse" in table["reason"]["camelyon-overview"]
    assert "--slide_mpp" in table["reason"]["boxes"]
    assert "--slide_mpp" in table["reason"]["tcga-cr-7395-01a-01-ts1"]
