import numpy as np
import pyarrow as pa
import pytest

from dcmil_jax.errors import InputError
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec
from tests.slides.fixtures import FORMAT_1_STORE

SPEC = TileSpec(tile_px=64)
TILES = [
    Tile(
        index, 2**33 + index, tuple(f"{name}-{index}".encode() * (1 + index % 7) for name in "abc")
    )
    for index in range(600)
]


def write_tiles(path, tiles=TILES, spec=SPEC):
    slide = SlideTiles(slide_id=path.stem, tile_side_level0=64.5, tiles=iter(tiles))
    store.write_slide(path, slide, spec, source_key="abc", metadata={"mpp": 0.499})
    return path


@pytest.mark.parametrize("tile_count", [0, 1, 600])
def test_tiles_and_metadata_round_trip(tmp_path, tile_count):
    spec = TileSpec(tile_px=64, histogram=(tuple(range(256)),) * 3)
    slide = store.open_stored_slide(write_tiles(tmp_path / "a.b.arrow", TILES[:tile_count], spec))
    assert (slide.slide_id, slide.spec, slide.source_key) == ("a.b", spec, "abc")
    assert (slide.tile_side_level0, slide.metadata) == (64.5, {"mpp": 0.499})
    assert list(slide.stream_tiles().tiles) == TILES[:tile_count]


@pytest.mark.parametrize("tile_count", [0, 70])
def test_final_metadata_and_content_key_round_trip(tmp_path, tile_count):
    tiles = SlideTiles(slide_id="a", tile_side_level0=64, tiles=iter(TILES[:tile_count]))
    store.write_slide(
        tmp_path / "a.arrow",
        tiles,
        SPEC,
        source_key="",
        content_key="def",
        metadata={"mpp": 0.5},
        compute_final_metadata=lambda: {"count": 3},
    )
    slide = store.open_stored_slide(tmp_path / "a.arrow")
    assert (slide.content_key, slide.metadata) == ("def", {"mpp": 0.5, "count": 3})
    assert list(slide.stream_tiles().tiles) == TILES[:tile_count]
    assert slide.stream_tiles().mpp == 0.5


def test_format_1_store_yields_every_tile():
    for slide in store.open_store(FORMAT_1_STORE):
        assert (slide.spec.tissue_mask_version, slide.spec.uses_regions) == (1, None)
        assert slide.content_key is None
        expected_rows = pa.ipc.open_file(slide.path).read_all().to_pylist()
        actual_rows = [[tile.x, tile.y, *tile.images] for tile in slide.stream_tiles().tiles]
        assert actual_rows == [list(row.values()) for row in expected_rows]


def test_random_access_by_tile_and_magnification(tmp_path):
    slide = store.open_stored_slide(write_tiles(tmp_path / "a.arrow"))
    tile_indices = np.array([599, 3, 300, 3])
    images = [TILES[index].images for index in tile_indices]
    assert slide.read_jpegs(1, tile_indices) == [jpegs[1] for jpegs in images]
    assert next(slide.stream_tiles([1]).tiles).images == TILES[0].images[1:2]
    finest_slide = slide.select_finest_magnifications(1)
    assert finest_slide.read_jpegs(0, tile_indices) == [jpegs[2] for jpegs in images]
    assert finest_slide.spec.names == ("20x",)


def test_store_file_is_standard_arrow_ipc(tmp_path):
    table = pa.ipc.open_file(write_tiles(tmp_path / "a.arrow")).read_all()
    assert table.column_names == ["x", "y", "5x", "10x", "20x"]
    assert table["20x"][5].as_py() == TILES[5].images[2]


def test_interrupted_write_preserves_previous_file(tmp_path):
    def generate_tiles_then_interrupt():
        yield from TILES[:300]
        raise KeyboardInterrupt

    path = write_tiles(tmp_path / "a.arrow", TILES[:2])
    with pytest.raises(KeyboardInterrupt):
        write_tiles(path, generate_tiles_then_interrupt())
    assert list(tmp_path.iterdir()) == [path]
    assert len(store.open_stored_slide(path)) == 2


@pytest.mark.parametrize("end_offset", [0, 100, -20])
def test_truncated_file_error_names_the_file(tmp_path, end_offset):
    path = write_tiles(tmp_path / "a.arrow")
    path.write_bytes(path.read_bytes()[:end_offset])
    with pytest.raises(InputError, match=r"a\.arrow is corrupt"):
        store.open_stored_slide(path)


def test_newer_format_version_raises(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", store.FORMAT_VERSION + 1)
        path = write_tiles(tmp_path / "a.arrow")
    with pytest.raises(InputError, match="Upgrade"):
        store.open_stored_slide(path)


def test_open_store_sorts_by_id_and_accepts_parent_directory(tmp_path):
    for name in ("a-1", "a", "._a"):
        write_tiles(tmp_path / f"tiles/{name}.arrow")
    for path in (tmp_path, tmp_path / "tiles"):
        assert [slide.slide_id for slide in store.open_store(path)] == ["a", "a-1"]


def test_empty_store_or_mixed_specs_raise(tmp_path):
    with pytest.raises(InputError, match="contains no"):
        store.open_store(tmp_path)
    write_tiles(tmp_path / "a.arrow")
    write_tiles(tmp_path / "b.arrow", spec=TileSpec(tile_px=128))
    with pytest.raises(InputError, match=r"1 of 2 files.*b\.arrow"):
        store.open_store(tmp_path)
