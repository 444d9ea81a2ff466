import cv2
import numpy as np
import pytest

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.tiles.spec import SlideTiles, Tile
from dcmil_jax.tiles.streaming import SlideFailure, map_tiles

SIZE_PX = 8


def create_slide(slide_id, gray_levels, error=None):
    """Returns uniform tiles whose x is their gray level. `error` is raised after the last one."""

    def generate_tiles():
        for level in gray_levels:
            _, jpeg = cv2.imencode(".jpg", np.full((SIZE_PX, SIZE_PX, 3), level, np.uint8))
            yield Tile(level, 0, (jpeg.tobytes(),))
        if error:
            raise error

    return SlideTiles(slide_id=slide_id, tile_side_level0=8.0, tiles=generate_tiles())


def get_gray_levels(pixels, segments):
    return {"level": np.asarray(pixels[0])[:, 0, 0, 0]}


def map_slides(slides, step=get_gray_levels, feed="threads"):
    return list(map_tiles(step, slides, [SIZE_PX], RuntimeConfig(encode_batch_size=4, feed=feed)))


def test_batches_span_slides_and_outputs_are_regrouped_by_slide():
    levels_by_slide = {"a": range(3), "b": range(10, 15), "c": range(20, 22)}
    batch_segments = []

    def spy_on_step(pixels, segments):
        assert pixels[0].shape == (4, SIZE_PX, SIZE_PX, 3)
        batch_segments.append([(slide_id, list(indices)) for slide_id, indices in segments])
        return get_gray_levels(pixels, segments)

    results = map_slides([create_slide(*item) for item in levels_by_slide.items()], spy_on_step)
    assert batch_segments == [
        [("a", [0, 1, 2]), ("b", [0])],
        [("b", [1, 2, 3, 4])],
        [("c", [0, 1])],
    ]
    for result, (slide_id, levels) in zip(results, levels_by_slide.items(), strict=True):
        assert result.slide_id == slide_id
        assert result.values["level"].tolist() == result.coordinates[:, 0].tolist() == list(levels)


@pytest.mark.parametrize("feed", ["threads", "tfdata"])
def test_failed_slides_yield_failures_in_order_and_no_partial_outputs(feed):
    if feed == "tfdata":
        pytest.importorskip("tensorflow")
    slides = [
        create_slide("unreadable", [], SlideError("cannot open")),
        create_slide("first", [1, 2]),
        create_slide("truncated", range(10, 17), SlideError("corrupt tile")),
        create_slide("second", [20, 21, 22]),
        create_slide("empty", []),
    ]
    unreadable, first, truncated, second, empty = map_slides(slides, feed=feed)
    assert unreadable == SlideFailure("unreadable", "cannot open")
    assert truncated == SlideFailure("truncated", "corrupt tile")
    assert empty == SlideFailure("empty", "The slide has no tiles.")
    assert first.values["level"].tolist() == [1, 2]
    assert second.values["level"].tolist() == [20, 21, 22]


def test_failure_is_yielded_when_no_slide_has_tiles():
    assert map_slides([]) == []
    assert map_slides([create_slide("a", [], SlideError("no tissue"))]) == [("a", "no tissue")]


def test_other_exceptions_propagate():
    with pytest.raises(OSError, match="disk"):
        map_slides([create_slide("a", range(5), OSError("disk"))])
