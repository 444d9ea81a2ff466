"""Loads Curriculum I's batches: pixels, and the cached outputs of the previous branches."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.output_cache import OutputCache, StoredSegments
from dcmil_jax.models.branch import BranchOutputs
from dcmil_jax.runtime import distributed
from dcmil_jax.runtime.memory import get_cache_bytes
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import map_in_threads, prefetch_iterator
from dcmil_jax.tiles.decoding import decode_batches
from dcmil_jax.tiles.sampling import BatchIndices, split_into_groups
from dcmil_jax.tiles.store import StoredSlide

_JPEG_READER_THREAD_COUNT = 4
_BATCH_THREAD_COUNT = 2
_STACKING_THREAD_COUNT = 4
_CHUNK_PIXEL_COUNT = 2**24
_RETAINED_ROUND_COUNT = 2
"""A decoded tile stays in host memory for this many batches of each request."""


class TileBatch(NamedTuple):
    """Arrays with a leading tile axis, on which each instance's tiles are consecutive."""

    pixels: Any
    previous_outputs: BranchOutputs | None
    dihedral_codes: Any
    stain_factors: Any
    tile_mask: Any
    labels: Any
    loss_weights: Any


class BatchRequest(NamedTuple):
    """One fold's batches. `labels` and `loss_weights` have a value for each of `slides`."""

    slides: Sequence[StoredSlide]
    indices: BatchIndices
    labels: np.ndarray
    loss_weights: np.ndarray
    previous_outputs: OutputCache | None


@dataclasses.dataclass(eq=False)
class TileLoader:
    """Loads one magnification of `slides`. If it fits `--cache_gb`, it is decoded only once."""

    slides: Sequence[StoredSlide]
    magnification_index: int
    runtime: RuntimeConfig
    step_bytes: float = 0
    """The device memory that the pixel cache must leave free for the training step."""

    def __post_init__(self) -> None:
        self.mesh = DeviceMesh.create_global_mesh()
        self._size_px = self.slides[0].spec.sizes_px[self.magnification_index]
        self._max_chunk_size = max(_CHUNK_PIXEL_COUNT // self._size_px**2, 1)
        self._slide_offsets = np.cumsum([0, *map(len, self.slides)])
        self._offsets_by_fingerprint = {
            slide.fingerprint: self._slide_offsets[slide_index]
            for slide_index, slide in enumerate(self.slides)
        }

    def load_batches(self, requests: Sequence[BatchRequest]) -> Iterator[tuple[int, TileBatch]]:
        """Yields the requests' sharded batches by position, each with the index of its request."""
        schedule = sorted(
            (position, request_index, step)
            for request_index, request in enumerate(requests)
            for step, position in enumerate(request.indices.positions.tolist())
        )
        request_offsets = [
            np.array([self._offsets_by_fingerprint[slide.fingerprint] for slide in request.slides])
            for request in requests
        ]
        store_indices = []
        for _, request_index, step in schedule:
            slide_indices, tile_indices, *_ = self._select_local_tiles(
                requests[request_index], step
            )
            store_indices.append(request_offsets[request_index][slide_indices] + tile_indices)

        def load_without_pixels(batch_index: int) -> tuple[jax.Array, TileBatch]:
            _, request_index, step = schedule[batch_index]
            request, indices = requests[request_index], store_indices[batch_index]
            slide_indices, _, tile_mask, dihedral_codes, stain_factors = self._select_local_tiles(
                request, step
            )
            cache = request.previous_outputs
            batch = TileBatch(
                pixels=None,
                previous_outputs=cache.read_outputs(self._get_segments(indices)) if cache else None,
                dihedral_codes=dihedral_codes,
                stain_factors=stain_factors,
                tile_mask=tile_mask,
                labels=request.labels[slide_indices],
                loss_weights=request.loss_weights[slide_indices],
            )
            return self.mesh.shard_batch((indices.astype(np.int32), batch))

        batches = map_in_threads(load_without_pixels, range(len(schedule)), _BATCH_THREAD_COUNT)
        # This generator decodes nothing unless it is advanced.
        streamed_pixels = self._stream_pixels(store_indices, _RETAINED_ROUND_COUNT * len(requests))
        for (_, request_index, _), (indices, batch) in zip(schedule, batches, strict=True):
            if self._pixel_cache is None:
                pixels = next(streamed_pixels)
            else:
                pixels = _gather_tiles(self._pixel_cache, indices, self.mesh)
            yield request_index, batch._replace(pixels=pixels)

    def _select_local_tiles(self, request: BatchRequest, step: int) -> list[np.ndarray]:
        """Returns the per-tile fields of `BatchIndices`, for this process's tiles of a batch."""
        slide_indices, *tile_arrays, _ = (values[step] for values in request.indices)
        batch_size, instance_size = tile_arrays[0].shape
        local_indices = self.mesh.get_local_indices(batch_size * instance_size)
        index_pairs = np.divmod(local_indices, instance_size)
        return [slide_indices[index_pairs[0]], *(values[index_pairs] for values in tile_arrays)]

    def _stream_pixels(
        self, batches: Sequence[np.ndarray], retained_count: int
    ) -> Iterator[jax.Array]:
        """Decodes only those tiles of a batch that none of `retained_count` previous ones had."""
        last_uses = np.full(self._slide_offsets[-1], -retained_count - 1)
        new_indices = []
        for batch_index, indices in enumerate(batches):
            new_indices.append(indices[last_uses[indices] < batch_index - retained_count])
            last_uses[indices] = batch_index
        chunk_size = min(len(batches[0]), self._max_chunk_size)
        chunks, _ = split_into_groups(np.concatenate(new_indices), chunk_size)
        decoded_tiles = itertools.chain.from_iterable(self._decode_chunks(chunks))

        def collect_tiles() -> Iterator[list[np.ndarray]]:
            retained: collections.deque[dict[int, Any]] = collections.deque(maxlen=retained_count)
            for indices, missing_indices in zip(batches, new_indices, strict=True):
                new_tiles = {index: next(decoded_tiles) for index in missing_indices.tolist()}
                available_tiles = collections.ChainMap(new_tiles, *retained)
                retained.appendleft({index: available_tiles[index] for index in indices.tolist()})
                yield [retained[0][index] for index in indices.tolist()]

        pixels = map_in_threads(
            np.stack, collect_tiles(), _STACKING_THREAD_COUNT, _STACKING_THREAD_COUNT
        )
        yield from prefetch_iterator(map(self.mesh.shard_batch, pixels))

    @functools.cached_property
    def _pixel_cache(self) -> jax.Array | None:
        """All tiles, replicated on each device; None if they exceed any process's budget."""
        tile_count, device_count = int(self._slide_offsets[-1]), self.mesh.mesh.size
        budget_bytes = get_cache_bytes(self.runtime, self.step_bytes)
        if not all(distributed.all_gather_json(tile_count * self._size_px**2 * 3 <= budget_bytes)):
            return None
        chunk_size = min(tile_count, self._max_chunk_size)
        chunk_size = math.ceil(chunk_size / device_count) * device_count
        padded_length = max(tile_count, chunk_size)
        # The last chunk overlaps the previous one, so that all chunks have one shape.
        chunk_offsets = np.minimum(np.arange(0, tile_count, chunk_size), padded_length - chunk_size)
        shape = (padded_length, self._size_px, self._size_px, 3)
        cache = jnp.zeros(shape, jnp.uint8, device=self.mesh.replicated_sharding)
        chunk_indices = chunk_offsets[:, None] + self.mesh.get_local_indices(chunk_size)
        host_chunks = self._decode_chunks(chunk_indices % tile_count)
        chunks = prefetch_iterator(map(self.mesh.shard_batch, host_chunks))
        description = f"Decoding {self._size_px} px tiles"
        with create_progress_bar(description, len(chunk_offsets), "batch") as progress_bar:
            for offset, pixels in zip(chunk_offsets.tolist(), chunks, strict=True):
                cache = _insert_tiles(cache, pixels, offset, self.mesh).block_until_ready()
                progress_bar.update()
                # This precedes the first training step, so there is nothing to save.
                distributed.wait_for_processes()
                distributed.raise_if_termination_agreed()
        return cache

    def _decode_chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        def read_jpegs(store_indices: np.ndarray) -> list[list[bytes]]:
            jpegs: list[bytes] = []
            for slide, tile_indices in self._get_segments(store_indices):
                jpegs += slide.read_jpegs(self.magnification_index, tile_indices)
            return [jpegs]

        jpeg_batches = map_in_threads(read_jpegs, chunks, _JPEG_READER_THREAD_COUNT)
        return (pixels for (pixels,) in decode_batches(jpeg_batches, [self._size_px], self.runtime))

    def _get_segments(self, store_indices: np.ndarray) -> StoredSegments:
        """`store_indices` count the tiles of all `slides` consecutively."""
        slide_indices = np.searchsorted(self._slide_offsets, store_indices, "right") - 1
        tile_indices = store_indices - self._slide_offsets[slide_indices]
        boundaries = [0, *(np.flatnonzero(np.diff(slide_indices)) + 1), len(slide_indices)]
        return [
            (self.slides[slide_indices[start]], tile_indices[start:stop])
            for start, stop in itertools.pairwise(boundaries)
        ]


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="cache")
def _insert_tiles(cache: jax.Array, pixels: jax.Array, offset: int, mesh: DeviceMesh) -> jax.Array:
    pixels = jax.lax.with_sharding_constraint(pixels, mesh.replicated_sharding)
    return jax.lax.dynamic_update_slice_in_dim(cache, pixels, offset, axis=0)


@functools.partial(jax.jit, static_argnames="mesh")
def _gather_tiles(cache: jax.Array, indices: jax.Array, mesh: DeviceMesh) -> jax.Array:
    return jax.lax.with_sharding_constraint(cache[indices], mesh.batch_sharding)
