import collections

import pytest

from dcmil_jax.config import SlideConfig
from dcmil_jax.slides import pixels, tile_extraction
from dcmil_jax.slides.pyramid import Pyramid
from dcmil_jax.slides.synthetic import write_slide
from tests.slides.fixtures import SPEC, draw_slide


@pytest.mark.parametrize("thread_count", [1, 3])
def test_blocks_share_chunks_and_release_them(tmp_path, monkeypatch, thread_count):
    write_slide(tmp_path / "a.svs", draw_slide(), 0.5)
    monkeypatch.setattr(tile_extraction, "_BLOCK_SIDE_PX", SPEC.tile_px)
    read_counts, read_chunk = collections.Counter(), Pyramid.read_chunk

    def spy_on_read_chunk(pyramid, level, column, row, reduction):
        if level.index == 0:
            read_counts[column, row] += 1
        return read_chunk(pyramid, level, column, row, reduction)

    monkeypatch.setattr(Pyramid, "read_chunk", spy_on_read_chunk)
    jobs = tile_extraction.extract_tiles(
        {"a": tmp_path / "a.svs"}, SPEC, SlideConfig(), thread_count
    )
    for job, tile_stream in jobs:
        tiles = list(tile_stream)
        assert len(tiles) > len(read_counts) > 1
        assert max(read_counts.values()) <= thread_count
        assert not job.reader._chunk_cache
        for tile in tiles:
            rgb = job.slide.read_tile(tile.x, tile.y, SPEC.tile_px, SPEC.tile_px)
            assert tile.images[-1] == pixels.encode_jpeg(rgb, SPEC.jpeg_quality)
