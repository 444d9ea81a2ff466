"""Caches trained branches' outputs on disk, as inputs for the next branch's training."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.curriculum import Variables, apply_branch
from dcmil_jax.errors import InputError
from dcmil_jax.models.branch import CAM_STRIDE, Branch, BranchOutputs
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.mesh import DeviceMesh
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.tiles.store import StoredSlide, read_byte_ranges
from dcmil_jax.tiles.streaming import Segment, SlideFailure, map_tiles

StoredSegments = list[tuple[StoredSlide, np.ndarray]]
"""The tiles of one batch in order, as pairs of a slide and tile indices."""


class OutputCache:
    """A trained branch's `BranchOutputs` on disk: a file of fixed-size records for each slide.

    It replaces a forward pass through all previous branches in each training step, and takes no
    host memory. `size_px` is the side of the tiles that `branch` takes.
    """

    def __init__(self, directory: Path, branch: Branch, size_px: int) -> None:
        self.directory = directory
        shapes = get_output_shapes(branch.branch_index + 1, branch.width, size_px // CAM_STRIDE)
        self._record_dtype = np.dtype(
            [(name, "<f4", shape) for name, shape in shapes._asdict().items()]
        )

    def has_slide(self, slide: StoredSlide) -> bool:
        return self._get_path(slide).exists()

    def write_outputs(self, slide: StoredSlide, outputs: BranchOutputs) -> None:
        records = np.empty(len(slide), self._record_dtype)
        for name, values in outputs._asdict().items():
            records[name] = values
        with files.write_file_atomically(self._get_path(slide)) as temporary_path:
            records.tofile(temporary_path)

    def read_outputs(self, segments: StoredSegments) -> BranchOutputs:
        record_bytes = self._record_dtype.itemsize
        chunks: list[bytes] = []
        for slide, tile_indices in segments:
            ranges = [(index * record_bytes, record_bytes) for index in tile_indices.tolist()]
            chunks += read_byte_ranges(self._get_path(slide), ranges)
        records = np.frombuffer(b"".join(chunks), self._record_dtype)
        return BranchOutputs._make(records[name].copy() for name in BranchOutputs._fields)

    def _get_path(self, slide: StoredSlide) -> Path:
        return self.directory / slide.fingerprint


def get_output_shapes(branch_count: int, width: int, cam_side: int) -> Any:
    """Returns a `BranchOutputs` of one tile's shapes after `branch_count` branches."""
    shapes: Any = (branch_count, 4 * width), (branch_count,), (cam_side, cam_side)
    return BranchOutputs(*shapes)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CacheRequest:
    """A request to store in `cache` the outputs of one fold's `variables` on its slides."""

    variables: Variables
    slides_by_fingerprint: Mapping[str, StoredSlide]
    cache: OutputCache
    previous_cache: OutputCache | None
    """The previous branch's outputs on the same slides."""


def fill_output_caches(
    branch: Branch, requests: Sequence[CacheRequest], runtime: RuntimeConfig
) -> None:
    """Writes the outputs that are not cached yet. One process decodes each slide, once."""
    slides_by_fingerprint: dict[str, StoredSlide] = {}
    for request in requests:
        slides_by_fingerprint |= request.slides_by_fingerprint
    slides_by_requests = collections.defaultdict(list)
    for slide in distributed.get_process_shard(list(slides_by_fingerprint.values())):
        slide_requests = tuple(
            request
            for request in requests
            if slide.fingerprint in request.slides_by_fingerprint
            and not request.cache.has_slide(slide)
        )
        if slide_requests:
            slides_by_requests[slide_requests].append(slide)
    mesh = DeviceMesh.create_local_mesh()
    device_variables = {request: mesh.replicate_tree(request.variables) for request in requests}
    tile_count = sum(len(slide) for slides in slides_by_requests.values() for slide in slides)
    description = f"Encoding with branch {branch.branch_index + 1}"
    with create_progress_bar(description, tile_count, "tile") as progress_bar:
        for slide_requests, slides in slides_by_requests.items():
            variables = {request: device_variables[request] for request in slide_requests}
            for slide, request_outputs in _encode_slides(branch, variables, slides, runtime):
                for request, outputs in zip(slide_requests, request_outputs, strict=True):
                    request.cache.write_outputs(slide, outputs)
                progress_bar.update(len(slide))
    distributed.wait_for_processes()


def _encode_slides(
    branch: Branch,
    variables_by_request: Mapping[CacheRequest, Variables],
    slides: Sequence[StoredSlide],
    runtime: RuntimeConfig,
) -> Iterator[tuple[StoredSlide, list[BranchOutputs]]]:
    """Yields each slide, and the outputs of `branch` for each request."""
    mesh = DeviceMesh.create_local_mesh()
    slides_by_id = {slide.slide_id: slide for slide in slides}

    def encode_batch(pixels: Sequence[jax.Array], segments: list[Segment]) -> list[BranchOutputs]:
        stored_segments = [(slides_by_id[slide_id], indices) for slide_id, indices in segments]
        padding_count = len(pixels[0]) - sum(len(indices) for _, indices in segments)
        stored_segments.append((slides[0], np.zeros(padding_count, int)))
        request_outputs = []
        for request, variables in variables_by_request.items():
            previous_outputs = None
            if request.previous_cache:
                host_outputs = request.previous_cache.read_outputs(stored_segments)
                previous_outputs = mesh.shard_batch(host_outputs)
            request_outputs.append(apply_branch(branch, variables, pixels[0], previous_outputs))
        return request_outputs

    streams = (slide.stream_tiles([branch.branch_index]) for slide in slides)
    sizes_px = [slides[0].spec.sizes_px[branch.branch_index]]
    for result in map_tiles(encode_batch, streams, sizes_px, runtime):
        slide = slides_by_id[result.slide_id]
        if isinstance(result, SlideFailure):
            raise InputError(f"Cannot train on {slide.path}: {result.reason} Tile it again.")
        yield slide, result.values
