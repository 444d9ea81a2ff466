"""Applies a function to slides' tiles in batches of one shape, and regroups outputs by slide."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.runtime.hardware import is_cpu_backend
from dcmil_jax.runtime.memory import translate_oom_error
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.runtime.threads import prefetch_iterator
from dcmil_jax.tiles.decoding import decode_batches
from dcmil_jax.tiles.spec import SlideTiles

_CPU_BATCH_PIXEL_COUNT = 2**20
_ACCELERATOR_BATCH_PIXEL_COUNT = 2**25
_MAX_DEVICE_BATCH_SIZE = 1024


class SlideOutputs(NamedTuple):
    slide_id: str
    tile_side_level0: float
    coordinates: np.ndarray
    """(tile, 2): x and y."""
    values: Any
    """A tree of NumPy arrays with a leading tile axis."""
    mpp: float | None
    """Micrometres per level-0 pixel, if known."""


class SlideFailure(NamedTuple):
    slide_id: str
    reason: str


class Segment(NamedTuple):
    """Consecutive tiles of a batch that belong to one slide."""

    slide_id: str
    tile_indices: np.ndarray


def get_batch_size(size_px: int, runtime: RuntimeConfig) -> int:
    """Returns the number of tiles in a batch, over all devices of this process."""
    pixel_count = _CPU_BATCH_PIXEL_COUNT if is_cpu_backend() else _ACCELERATOR_BATCH_PIXEL_COUNT
    default_size = min(max(pixel_count // size_px**2, 1), _MAX_DEVICE_BATCH_SIZE)
    return (runtime.encode_batch_size or default_size) * jax.local_device_count()


def map_tiles(
    step: Callable[[Sequence[jax.Array], list[Segment]], Any],
    slides: Iterable[SlideTiles],
    sizes_px: Sequence[int],
    runtime: RuntimeConfig,
) -> Iterator[SlideOutputs | SlideFailure]:
    """Yields exactly one result a slide, in the order of `slides`.

    `step(pixels, segments)` takes one array a magnification, and returns a tree of arrays with a
    leading tile axis. A batch may span slides, and the last is padded with its last tile.
    A slide that raises `SlideError` or has no tiles yields a `SlideFailure`.
    """
    mesh = DeviceMesh.create_local_mesh()
    batch_size = get_batch_size(max(sizes_px), runtime)
    # The reader thread appends to both queues before it passes on the corresponding tiles.
    pending_slides: collections.deque[_PendingSlide] = collections.deque()
    pending_batches: collections.deque[list[_PendingSegment]] = collections.deque()

    def read_tiles() -> Iterator[_PendingTile]:
        for slide in map(_PendingSlide, slides):
            pending_slides.append(slide)
            yield from slide.read_tiles()

    def read_batches() -> Iterator[list[tuple[bytes, ...]]]:
        for tiles in itertools.batched(read_tiles(), batch_size):
            pending_batches.append(_group_by_slide(tiles))
            padded_tiles = tiles + tiles[-1:] * (batch_size - len(tiles))
            yield list(zip(*(tile.jpegs for tile in padded_tiles), strict=True))

    def dispatch_steps() -> Iterator[tuple[list[_PendingSegment], Any]]:
        host_batches = decode_batches(read_batches(), sizes_px, runtime)
        for pixels in prefetch_iterator(map(mesh.shard_batch, host_batches)):
            pending_segments = pending_batches.popleft()
            segments = [
                Segment(slide.source.slide_id, tile_indices)
                for slide, tile_indices in pending_segments
            ]
            yield pending_segments, step(pixels, segments)

    with translate_oom_error("--encode_batch_size"):
        for pending_segments, device_outputs in prefetch_iterator(dispatch_steps()):
            batch_outputs, offset = jax.device_get(device_outputs), 0
            for slide, tile_indices in pending_segments:
                slide.append_outputs(batch_outputs, offset, len(tile_indices))
                offset += len(tile_indices)
            while pending_slides and pending_slides[0].is_complete():
                yield pending_slides.popleft().create_result()
    while pending_slides:
        yield pending_slides.popleft().create_result()


class _PendingTile(NamedTuple):
    slide: "_PendingSlide"
    tile_index: int
    jpegs: tuple[bytes, ...]


@dataclasses.dataclass(eq=False)
class _PendingSlide:
    """A slide whose result has not been yielded yet."""

    source: SlideTiles
    coordinates: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    output_chunks: list[Any] = dataclasses.field(default_factory=list)
    output_count: int = 0
    failure_reason: str | None = None
    is_exhausted: bool = False

    def read_tiles(self) -> Iterator[_PendingTile]:
        try:
            for tile_index, tile in enumerate(self.source.tiles):
                self.coordinates.append((tile.x, tile.y))
                yield _PendingTile(self, tile_index, tile.images)
            if not self.coordinates:
                self.failure_reason = "The slide has no tiles."
        except SlideError as error:
            self.failure_reason = str(error)
        self.is_exhausted = True

    def append_outputs(self, batch_outputs: Any, offset: int, tile_count: int) -> None:
        get_chunk = operator.itemgetter(slice(offset, offset + tile_count))
        self.output_chunks.append(jax.tree.map(get_chunk, batch_outputs))
        self.output_count += tile_count

    def is_complete(self) -> bool:
        return self.is_exhausted and self.output_count == len(self.coordinates)

    def create_result(self) -> SlideOutputs | SlideFailure:
        if self.failure_reason is not None:
            return SlideFailure(self.source.slide_id, self.failure_reason)
        values = jax.tree.map(lambda *chunks: np.concatenate(chunks), *self.output_chunks)
        source, coordinates = self.source, np.array(self.coordinates)
        return SlideOutputs(
            source.slide_id, source.tile_side_level0, coordinates, values, source.mpp
        )


_PendingSegment = tuple[_PendingSlide, np.ndarray]


def _group_by_slide(tiles: Sequence[_PendingTile]) -> list[_PendingSegment]:
    return [
        (slide, np.array([tile.tile_index for tile in slide_tiles]))
        for slide, slide_tiles in itertools.groupby(tiles, operator.attrgetter("slide"))
    ]
