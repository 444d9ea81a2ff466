"""Encodes stored slides on another thread, while later slides are still being tiled."""

import contextlib
import dataclasses
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.pipeline.feature_extraction import (
    EncodedSlide,
    FeatureCache,
    FoldEncoder,
    encode_slides,
)
from dcmil_jax.pipeline.tile_sources import StoreSource
from dcmil_jax.tiles.spec import SlideTiles, Tile
from dcmil_jax.tiles.store import StoredSlide


@contextlib.contextmanager
def encode_in_background(
    encoder: FoldEncoder, slide_ids: Collection[str], directory: Path, runtime: RuntimeConfig
) -> Iterator[Callable[[StoredSlide], None]]:
    """Yields a function that queues a slide, if in `slide_ids`, for the cache in `directory`.

    The end of the block completes the slides in progress, and leaves the rest of the queue to
    `extract_features`. An exception in the block abandons them. An encoding error is raised when
    the next slide is queued, or at the end.
    """
    slides: dict[str, StoredSlide] = {}
    source = StoreSource(path=directory, slide_ids=[], slides=slides)
    cache = FeatureCache(source, [encoder], [directory], runtime)
    pending_ids: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    is_closed, is_cancelled = threading.Event(), threading.Event()

    def read_tiles(tiles: Iterator[Tile]) -> Iterator[Tile]:
        for tile in tiles:
            if is_cancelled.is_set():
                raise SlideError("Encoding was cancelled.")
            yield tile

    def stream_slides() -> Iterator[SlideTiles]:
        while (slide_id := pending_ids.get()) and not is_closed.is_set():
            if slide_id in slide_ids and not cache.has_slide(slide_id):
                slide = slides[slide_id].stream_tiles()
                yield dataclasses.replace(slide, tiles=read_tiles(slide.tiles))

    def encode_queue() -> None:
        # Closing the iterator waits for its reader, which may be blocked on the queue. This name
        # defers that until after an error has reached `future`.
        encoded_slides = encode_slides([encoder.encoder], stream_slides(), runtime)
        for slide in encoded_slides:
            if isinstance(slide, EncodedSlide):
                cache.write_slide(slide)

    def queue_slide(slide: StoredSlide) -> None:
        if future.done():
            future.result()
        count = encoder.encoder.tile_spec.magnifications
        slides[slide.slide_id] = slide.select_finest_magnifications(count)
        pending_ids.put(slide.slide_id)

    def close_queue() -> None:
        is_closed.set()
        pending_ids.put(None)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(encode_queue)
        try:
            yield queue_slide
            close_queue()
            future.result()
        finally:
            is_cancelled.set()
            close_queue()
