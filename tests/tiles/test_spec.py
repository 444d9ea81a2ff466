import pytest

from dcmil_jax.errors import InputError
from dcmil_jax.tiles.spec import UNKNOWN_HISTOGRAM, TileSpec


@pytest.mark.parametrize(
    ("tile_px", "expected_sizes"), [(512, (128, 256, 512)), (226, (113, 226)), (299, (299,))]
)
def test_each_magnification_halves_the_tile_size(tile_px, expected_sizes):
    spec = TileSpec(tile_px=tile_px, magnifications=len(expected_sizes))
    assert spec.sizes_px == expected_sizes
    assert spec.names == ("5x", "10x", "20x")[-len(expected_sizes) :]


def test_tile_size_that_does_not_halve_evenly_raises():
    with pytest.raises(InputError, match="multiple of 4 with --magnifications=3, not 226"):
        TileSpec(tile_px=226)


def test_resolve_histogram_replaces_only_unknown_histogram():
    histogram = (tuple(range(256)),) * 3
    unknown_spec = TileSpec(histogram=UNKNOWN_HISTOGRAM)
    assert unknown_spec.resolve_histogram(histogram) == TileSpec(histogram=histogram)
    assert unknown_spec.resolve_histogram(None) == unknown_spec
    assert TileSpec().resolve_histogram(histogram) == TileSpec()
