import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.tile_loader import BatchRequest, TileLoader
from dcmil_jax.tiles.sampling import sample_training_batches
from dcmil_jax.tiles.spec import TileSpec
from dcmil_jax.tiles.store import StoredSlide
from tests.encoders.fixtures import write_random_slides


def create_request(slides, fold_index):
    """Each of five folds trains on three fifths of the slides."""
    slides = [slide for index, slide in enumerate(slides) if (index + fold_index) % 5 < 3]
    indices = sample_training_batches(
        {slide.slide_id: len(slide) for slide in slides},
        instance_size=2,
        batch_size=8,
        seed=[0],
        fold_index=fold_index,
    )
    return BatchRequest(slides, indices, np.zeros(len(slides), int), np.ones(len(slides)), None)


def test_folds_share_decoded_tiles_and_get_the_pixels_of_the_cache(tmp_path, monkeypatch):
    slides = write_random_slides(tmp_path, TileSpec(tile_px=16, magnifications=1), [80] * 10)
    requests = [create_request(slides, fold_index) for fold_index in range(5)]
    cached_loader = TileLoader(slides, 0, RuntimeConfig(feed="threads"))
    expected = [[batch for _, batch in cached_loader.load_batches([item])] for item in requests]
    read_counts, read_jpegs = [], StoredSlide.read_jpegs

    def count_and_read(slide, magnification_index, tile_indices):
        read_counts.append(len(tile_indices))
        return read_jpegs(slide, magnification_index, tile_indices)

    monkeypatch.setattr(StoredSlide, "read_jpegs", count_and_read)
    loader = TileLoader(slides, 0, RuntimeConfig(feed="threads", cache_gb=0))
    for fold_index, batch in loader.load_batches(requests):
        np.testing.assert_array_equal(batch.pixels, expected[fold_index].pop(0).pixels)
    assert not any(expected)
    assert 800 <= sum(read_counts) < 880  # The folds use 2,400 tiles.
