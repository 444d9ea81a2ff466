"""Extracts tiles from many slides. The order and the bytes do not depend on the thread count.

One thread pool opens the next slides and computes their tile grids. Another extracts blocks of
tiles, from one slide or from several, so that large and small slides both use every core.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import imagecodecs
import numpy as np

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import CorruptPixelsError, SlideError
from dcmil_jax.runtime import files
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.slides import pixels
from dcmil_jax.slides.content_keys import compute_content_key
from dcmil_jax.slides.reader import RegionReader, Slide
from dcmil_jax.slides.regions import Regions, read_regions
from dcmil_jax.slides.resolution import MppOverrides
from dcmil_jax.slides.tile_grid import TileGrid, compute_tile_grid
from dcmil_jax.slides.tissue import has_cellular_detail
from dcmil_jax.tiles.spec import Tile, TileSpec

logger = logging.getLogger(__name__)

# A slide fails if its corrupt tiles exceed both limits. One corrupt chunk stays within the count.
_MAX_CORRUPT_FRACTION, _MAX_CORRUPT_COUNT = 0.1, 25
# A block is one thread's task. The chunks on its boundary stay cached for the adjacent blocks.
_BLOCK_SIDE_PX = 4096

# The constants of `normalise_stain` are part of the tile format: changing them would change the
# input of saved models.
_TARGET_OPTICAL_DENSITY = np.array([0.95, 1.9, 1.05])
_MAX_STAIN_GAIN = 2.5
_MAX_STAIN_SAMPLE_TILES, _STAIN_SAMPLE_DOWNSAMPLE = 64, 4
_WITHIN_TILE_QUANTILE, _ACROSS_TILES_QUANTILE = 0.99, 0.8


class NoTissueError(SlideError):
    """The slide is readable, and has no tile of tissue in focus."""


class _BlockResult(NamedTuple):
    tiles: list[Tile]
    featureless_cells: list[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class ExtractionJob:
    """The state of one slide's extraction."""

    slide_id: str
    slide: Slide | None = None
    content_key: str | None = None
    source_key: str = ""
    """The cache key of all inputs, other than the spec, that determine the tiles."""
    grid: TileGrid | None = None
    """None if the slide is cached, or if `error` is set."""
    reader: RegionReader | None = None
    """Set with `grid`, and shared by all blocks."""
    featureless_cells: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The cells dropped for lack of cellular detail. Complete once the tiles are exhausted."""
    stain_lookup_table: np.ndarray | None = None
    error: SlideError | None = None
    """The cause, if the slide failed before any tile was extracted."""
    is_cancelled: bool = False
    """Set when the consumer advances to the next slide. Remaining blocks are then skipped."""

    def close(self) -> None:
        if self.slide:
            self.slide.close()
        self.slide = self.grid = self.reader = self.error = None
        self.featureless_cells = []
        self.is_cancelled = True

    def open_inputs(
        self, path: Path, mpp_overrides: MppOverrides, regions_path: Path | None
    ) -> tuple[Slide, Regions | None]:
        """Opens the slide and its regions, and sets both keys, even if it raises `SlideError`."""
        self.content_key = compute_content_key(path)
        self.source_key = files.compute_cache_key(self.content_key)
        self.slide = Slide(self.slide_id, path, mpp_overrides)
        regions = read_regions(regions_path, self.slide_id, path) if regions_path else None
        self.source_key = files.compute_cache_key(self.content_key, self.slide.mpp, regions)
        return self.slide, regions


def extract_tiles(
    paths: Mapping[str, Path],
    spec: TileSpec,
    slide_config: SlideConfig,
    thread_count: int,
    is_cached: Callable[[ExtractionJob], bool] = lambda job: False,
) -> Generator[tuple[ExtractionJob, Iterator[Tile]], None, None]:
    """Yields each slide's job and its tiles, which raise `SlideError` if the slide fails.

    The error is a `NoTissueError` if no tile is left. Job and tiles are valid until the next slide
    is requested. A job for which `is_cached` is true has no tiles.
    """
    mpp_overrides = MppOverrides.from_flag(slide_config.slide_mpp)
    core_semaphore = threading.Semaphore(thread_count)  # Limits both pools together.
    jobs = [ExtractionJob(slide_id) for slide_id in paths]

    def prepare_job(job: ExtractionJob) -> ExtractionJob:
        path = paths[job.slide_id]
        try:
            with core_semaphore:
                slide, regions = job.open_inputs(path, mpp_overrides, slide_config.regions)
                if is_cached(job):
                    return job
                grid = compute_tile_grid(slide, spec, regions, max(1, thread_count // len(jobs)))
                if spec.normalise_stain:
                    job.stain_lookup_table = _fit_stain_lookup_table(slide, grid, spec.tile_px)
                side_level0 = grid.tile_side_level0
                reader = RegionReader(slide.pyramid, side_level0 / spec.tile_px, use_fallback=False)
                reader.reserve_tiles(grid.cells * side_level0, side_level0)
                job.grid, job.reader = grid, reader
        except SlideError as error:
            job.error = error
        return job

    def process_block(
        block: tuple[ExtractionJob, np.ndarray],
    ) -> tuple[ExtractionJob, _BlockResult | SlideError]:
        job, cells = block
        try:
            with core_semaphore:
                return job, job.error or _extract_block(job, cells, spec)
        except SlideError as error:
            return job, error

    # The stack unwinds in reverse order: both pools stop before any slide is closed.
    with contextlib.ExitStack() as stack:
        for job in jobs:
            stack.callback(job.close)
        preparation_thread_count = max(1, thread_count // 2)
        prepared_jobs = map_in_threads(
            prepare_job, jobs, preparation_thread_count, buffer_size=preparation_thread_count
        )
        stack.callback(cast(Generator, prepared_jobs).close)
        blocks = ((job, cells) for job in prepared_jobs for cells in _split_into_blocks(job, spec))
        results = map_in_threads(process_block, blocks, thread_count)
        stack.callback(cast(Generator, results).close)
        for job, job_results in itertools.groupby(results, key=operator.itemgetter(0)):
            block_results = (result for _, result in job_results)
            yield job, _validate_tiles(job, block_results, spec)
            job.is_cancelled = True
            collections.deque(block_results, maxlen=0)  # Waits for the blocks that are running.
            job.close()


def _split_into_blocks(job: ExtractionJob, spec: TileSpec) -> list[np.ndarray]:
    """Groups the grid's cells into square blocks. A job without cells has one empty block."""
    if job.grid is None:
        return [np.empty((0, 2), int)]
    cells = job.grid.cells
    block_columns, block_rows = (cells // max(1, _BLOCK_SIDE_PX // spec.tile_px)).T
    block_indices = block_rows * (block_columns.max(initial=0) + 1) + block_columns
    sort_indices = np.argsort(block_indices, kind="stable")
    return np.split(cells[sort_indices], np.flatnonzero(np.diff(block_indices[sort_indices])) + 1)


def _extract_block(job: ExtractionJob, cells: np.ndarray, spec: TileSpec) -> _BlockResult:
    """Returns the tiles of `cells`, without those that are corrupt or featureless."""
    result = _BlockResult([], [])
    if job.is_cancelled or job.reader is None or job.grid is None:
        return result
    reader, side_level0, sizes_px = job.reader, job.grid.tile_side_level0, spec.sizes_px
    reference_histogram = np.array(spec.histogram) if spec.histogram else None
    for column, row in cells.tolist():
        x, y = column * side_level0, row * side_level0
        try:
            rgb = reader.read_tile(x, y, side_level0, spec.tile_px)
        except CorruptPixelsError:
            continue
        views = _create_views(rgb, sizes_px)
        # `--min_tissue=0` requests every tile, glass included.
        if spec.min_tissue and not has_cellular_detail(views, spec.mpp, job.grid.background_color):
            result.featureless_cells.append((column, row))
            continue
        if job.stain_lookup_table is not None:
            views = _create_views(cv2.LUT(rgb, job.stain_lookup_table), sizes_px)
        if reference_histogram is not None:
            views = [pixels.match_histogram(view, reference_histogram) for view in views]
        # The bytes of `pixels.encode_jpeg`, without its conversion to BGR and its copy.
        jpegs = tuple(
            bytes(imagecodecs.jpeg8_encode(view, spec.jpeg_quality)) for view in reversed(views)
        )
        result.tiles.append(Tile(round(x), round(y), jpegs))
    return result


def _create_views(rgb: np.ndarray, sizes_px: Sequence[int]) -> list[np.ndarray]:
    """Returns the tile at each magnification, finest first."""
    views = [rgb]
    for size_px in reversed(sizes_px[:-1]):
        views.append(pixels.resize_image(views[-1], size_px, size_px))
    return views


def _validate_tiles(
    job: ExtractionJob, block_results: Iterator[_BlockResult | SlideError], spec: TileSpec
) -> Iterator[Tile]:
    """Yields the tiles, and raises instead of ending normally if too many are missing."""
    tile_count = 0
    for result in block_results:
        if isinstance(result, SlideError):
            raise result
        tile_count += len(result.tiles)
        job.featureless_cells += result.featureless_cells
        yield from result.tiles
    if job.is_cancelled:
        raise RuntimeError(f"The tiles of {job.slide_id} were read after the stream had advanced.")
    if job.grid is None:
        return
    expected_count = len(job.grid.cells) - len(job.featureless_cells)
    if corrupt_count := expected_count - tile_count:
        max_corrupt_count = max(_MAX_CORRUPT_COUNT, _MAX_CORRUPT_FRACTION * expected_count)
        if tile_count == 0 or corrupt_count > max_corrupt_count:
            raise SlideError(
                f"{corrupt_count} of {expected_count} tiles are corrupt. "
                "Copy or download the slide again."
            )
        logger.warning(
            "%s: dropped %d of %d tiles as corrupt.", job.slide_id, corrupt_count, expected_count
        )
    if tile_count == 0 and job.featureless_cells:
        raise NoTissueError(
            f"All {len(job.featureless_cells)} stained tiles are blurred, or show only pen or "
            "glass. If the slide has tissue, scan it again in focus."
        )
    if tile_count == 0:
        detail = " Only tiles mostly within --regions count." if spec.uses_regions else ""
        raise NoTissueError(f"No tile has enough tissue (--min_tissue).{detail}")


def _fit_stain_lookup_table(slide: Slide, grid: TileGrid, tile_px: int) -> np.ndarray:
    """Returns the `cv2.LUT` table that scales the slide's dense stain to the target density.

    A quantile is taken within each sampled tile and then across tiles, so that a few tiles with
    ink or tissue folds do not determine the result.
    """
    side_level0, size_px = grid.tile_side_level0, tile_px // _STAIN_SAMPLE_DOWNSAMPLE
    reader = RegionReader(slide.pyramid, side_level0 / size_px, use_fallback=False)
    stride = max(1, math.ceil(len(grid.cells) / _MAX_STAIN_SAMPLE_TILES))
    dark_colors = []
    for x, y in (grid.cells[::stride] * side_level0).tolist():
        with contextlib.suppress(CorruptPixelsError):  # `_validate_tiles` reports corrupt tiles.
            rgb = reader.read_tile(x, y, side_level0, size_px)
            dark_colors.append(np.quantile(rgb, 1 - _WITHIN_TILE_QUANTILE, axis=(0, 1)))
    gains = np.ones(3)
    if dark_colors:
        optical_densities = -np.log(np.clip(dark_colors, 1, 254) / 255)
        slide_density = np.quantile(optical_densities, _ACROSS_TILES_QUANTILE, axis=0)
        gains = _TARGET_OPTICAL_DENSITY / slide_density
    return pixels.create_stain_lookup_table(gains.clip(1 / _MAX_STAIN_GAIN, _MAX_STAIN_GAIN))
