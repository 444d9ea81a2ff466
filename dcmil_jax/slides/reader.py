"""Reads any region of a slide at any scale. Coordinates are level-0 pixels, and arrays are RGB."""

import collections
import contextlib
import itertools
import math
import threading
from pathlib import Path
from typing import Self

import numpy as np
import openslide

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import CorruptPixelsError, SlideError
from dcmil_jax.runtime.threads import map_in_threads
from dcmil_jax.slides import slide_files
from dcmil_jax.slides.flat_images import JPEG_SIGNATURE, PNG_SIGNATURE, open_jpeg, open_png
from dcmil_jax.slides.openslide_pyramid import OpenSlidePyramid
from dcmil_jax.slides.pixels import resize_image
from dcmil_jax.slides.pyramid import Pyramid
from dcmil_jax.slides.resolution import MppOverrides, resolve_mpp
from dcmil_jax.slides.tiff_pyramid import is_openslide_tiff, open_tiff_pyramid

MAX_LEVEL0_PIXELS = 250 * 10**9
# A source may be this much coarser than requested: 0.2525 um/px is halved to read 0.5 um/px.
_DOWNSAMPLE_TOLERANCE = 1.06
# Magenta is classified as tissue, so that corrupt tiles are attempted, dropped and counted.
_CORRUPT_PIXEL_COLOR = (255, 0, 255)
# A thumbnail is read in blocks, with these limits on a block's side after and before reduction.
_MAX_DECODED_BLOCK_PX, _MAX_SOURCE_BLOCK_PX = 2048, 16384
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

type _Overlap = tuple[int, slice, slice]
"""Along one axis: a chunk's index, the slice of the region and the slice of the chunk."""


class RegionReader:
    """Reads regions at one scale, on any number of threads.

    With `use_fallback`, a corrupt chunk is read from a finer level; without it, it raises
    `CorruptPixelsError`. Only the `level_count` finest levels are used (default: all).
    """

    def __init__(
        self,
        pyramid: Pyramid,
        downsample: float,
        *,
        use_fallback: bool,
        level_count: int | None = None,
    ) -> None:
        max_downsample = downsample * _DOWNSAMPLE_TOLERANCE
        levels = pyramid.levels[:level_count]
        usable_levels = [level for level in levels if level.downsample <= max_downsample]
        self.level = usable_levels[-1] if usable_levels else levels[0]
        max_reduction = 2 ** max(0, math.floor(math.log2(max_downsample / self.level.downsample)))
        self._reduction = math.gcd(max_reduction, *self.level.chunk_size)
        self.downsample = self.level.downsample * self._reduction
        self._chunk_width = self.level.chunk_size[0] // self._reduction
        self._chunk_height = self.level.chunk_size[1] // self._reduction
        self._pyramid = pyramid
        self._use_fallback = use_fallback
        self._chunk_cache: dict[tuple[int, int], np.ndarray] = {}
        self._pending_read_counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._cache_lock = threading.Lock()

    def reserve_tiles(self, corners: np.ndarray, side_level0: float) -> None:
        """Keeps each decoded chunk until all tiles with these (x, y) `corners` have read it."""
        for x, y in corners.tolist():
            rows, columns = self._locate_region(x, y, (side_level0, side_level0))
            self._pending_read_counts.update(
                (column, row) for row, _, _ in rows for column, _, _ in columns
            )

    def read_region(
        self, x: float, y: float, extent_level0: tuple[float, float], size_px: tuple[int, int]
    ) -> np.ndarray:
        """Returns the region with top-left corner (x, y), resized to `size_px` (width, height)."""
        rows, columns = self._locate_region(x, y, extent_level0)
        rgb = np.empty((rows[-1][1].stop, columns[-1][1].stop, 3), np.uint8)
        for (row, region_y, chunk_y), (column, region_x, chunk_x) in itertools.product(
            rows, columns
        ):
            rgb[region_y, region_x] = self._get_chunk(column, row)[chunk_y, chunk_x]
        return resize_image(rgb, *size_px)

    def read_tile(self, x: float, y: float, side_level0: float, size_px: int) -> np.ndarray:
        """Returns the square with top-left corner (x, y), resized to `size_px`."""
        return self.read_region(x, y, (side_level0, side_level0), (size_px, size_px))

    def _locate_region(
        self, x: float, y: float, extent_level0: tuple[float, float]
    ) -> tuple[list[_Overlap], list[_Overlap]]:
        """Returns the region's overlaps with the rows of chunks, and with their columns."""
        width, height = (max(1, round(side / self.downsample)) for side in extent_level0)
        return (
            _compute_overlaps(round(y / self.downsample), height, self._chunk_height),
            _compute_overlaps(round(x / self.downsample), width, self._chunk_width),
        )

    def _get_chunk(self, column: int, row: int) -> np.ndarray:
        key = column, row
        if (chunk := self._chunk_cache.get(key)) is None:
            chunk = self._read_chunk(column, row)  # Two threads may both decode it.
        with self._cache_lock:
            if remaining_count := self._pending_read_counts.pop(key, 1) - 1:
                self._pending_read_counts[key], self._chunk_cache[key] = remaining_count, chunk
            else:
                self._chunk_cache.pop(key, None)
        return chunk

    def _read_chunk(self, column: int, row: int) -> np.ndarray:
        try:
            return self._pyramid.read_chunk(self.level, column, row, self._reduction)
        except CorruptPixelsError:
            if not self._use_fallback:
                raise
        size_px = self._chunk_width, self._chunk_height
        if self.level.index == 0:
            return np.full((*size_px[::-1], 3), _CORRUPT_PIXEL_COLOR, np.uint8)
        finer_reader = RegionReader(
            self._pyramid, self.downsample, use_fallback=True, level_count=self.level.index
        )
        width, height = (side * self.level.downsample for side in self.level.chunk_size)
        return finer_reader.read_region(column * width, row * height, (width, height), size_px)


def _compute_overlaps(start: int, length: int, chunk_length: int) -> list[_Overlap]:
    overlaps = []
    for chunk_index in range(start // chunk_length, (start + length - 1) // chunk_length + 1):
        chunk_start = chunk_index * chunk_length
        low, high = max(start, chunk_start), min(start + length, chunk_start + chunk_length)
        interval_slice = slice(low - start, high - start)
        overlaps.append((chunk_index, interval_slice, slice(low - chunk_start, high - chunk_start)))
    return overlaps


class Slide:
    """An open, thread-safe slide. Transparent and out-of-bounds pixels are read as white.

    Attributes:
        dimensions: The width and height of level 0.
        bounds: The scanned region (x, y, width, height), which may be smaller than level 0.
        mpp: Micrometres per level-0 pixel.
    """

    def __init__(self, slide_id: str, path: Path, mpp_overrides: MppOverrides) -> None:
        try:
            self.pyramid = _open_pyramid(path)
        except OSError as error:
            raise SlideError(f"The slide cannot be opened ({error.strerror}).") from error
        properties = self.pyramid.properties
        self.dimensions = width, height = self.pyramid.levels[0].size
        default_bounds = {"x": 0, "y": 0, "width": width, "height": height}
        self.bounds = tuple(
            int(properties.get(f"openslide.bounds-{name}", default))
            for name, default in default_bounds.items()
        )
        try:
            if width * height > MAX_LEVEL0_PIXELS:
                raise SlideError(
                    f"The slide has {width:,} x {height:,} pixels, over the limit of "
                    f"{MAX_LEVEL0_PIXELS:,}."
                )
            self.mpp = resolve_mpp(slide_id, path, properties, mpp_overrides)
        except SlideError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pyramid.close()

    @property
    def qupath_origin(self) -> tuple[int, int]:
        """The level-0 coordinates of QuPath's (0, 0). QuPath crops a slide to its bounds."""
        return self.bounds[0], self.bounds[1]

    def read_tile(self, x: float, y: float, side_level0: float, size_px: int) -> np.ndarray:
        """Returns a square for display. Pixels that are corrupt at every level are magenta."""
        reader = RegionReader(self.pyramid, side_level0 / size_px, use_fallback=True)
        return reader.read_tile(x, y, side_level0, size_px)

    def read_thumbnail(
        self, extent_level0: tuple[float, float], size_px: tuple[int, int], thread_count: int = 1
    ) -> np.ndarray:
        """Returns the region from (0, 0) to `extent_level0`, resized to `size_px` (width, height).

        The region is read in blocks, so memory use does not depend on the slide's size.
        """
        scale_x, scale_y = extent_level0[0] / size_px[0], extent_level0[1] / size_px[1]

        def create_reader() -> RegionReader:
            return RegionReader(self.pyramid, min(scale_x, scale_y), use_fallback=True)

        reader = create_reader()
        block_side_level0 = min(
            _MAX_DECODED_BLOCK_PX * reader.downsample,
            _MAX_SOURCE_BLOCK_PX * reader.level.downsample,
        )
        block_px = math.ceil(block_side_level0 / scale_x)
        thumbnail = np.empty((size_px[1], size_px[0], 3), np.uint8)

        def fill_block(corner: tuple[int, int]) -> None:
            left, top = corner
            block = thumbnail[top : top + block_px, left : left + block_px]
            height, width = block.shape[:2]
            block[:] = create_reader().read_region(
                left * scale_x, top * scale_y, (width * scale_x, height * scale_y), (width, height)
            )

        corners = itertools.product(range(0, size_px[0], block_px), range(0, size_px[1], block_px))
        list(map_in_threads(fill_block, corners, thread_count))
        return thumbnail


def open_slide(path: Path, slide_config: SlideConfig) -> Slide:
    """Returns a context manager. Raises `SlideError` if the slide is unreadable or has no mpp."""
    mpp_overrides = MppOverrides.from_flag(slide_config.slide_mpp)
    return Slide(slide_files.get_slide_id(path), path, mpp_overrides)


def _open_pyramid(path: Path) -> Pyramid:
    """Selects the reader by the file's signature. OpenSlide has precedence for scanner formats."""
    suffix = path.suffix.lower()
    if suffix in slide_files.UNSUPPORTED_SCANNER_SUFFIXES + slide_files.UNSUPPORTED_IMAGE_SUFFIXES:
        raise SlideError(
            f"The format {suffix} is not supported. Export the slide as an RGB OME-TIFF, as "
            "QuPath and Bio-Formats do."
        )
    if path.is_dir():
        dicom_paths = slide_files.list_dicom_files(path)
        path = next(filter(slide_files.read_dicom_series_uid, dicom_paths), path)
        if path.is_dir():
            raise SlideError(
                f"0 of {len(dicom_paths)} DICOM files in the directory can be opened. They are "
                "truncated or corrupt, or are not whole-slide images."
            )
    if suffix == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").is_file():
        raise SlideError(
            f"The directory {path.stem}/ with its Slidedat.ini is missing. An .mrxs file is only "
            "a preview: copy that directory beside it."
        )
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in (None, "generic-tiff"):
        return OpenSlidePyramid(path)
    header = slide_files.read_file_header(path, 4)
    if header.startswith(PNG_SIGNATURE):
        return open_png(path)
    if header.startswith(JPEG_SIGNATURE):
        return open_jpeg(path)
    if header not in _TIFF_SIGNATURES:
        return OpenSlidePyramid(path)
    if is_openslide_tiff(path):
        with contextlib.suppress(SlideError):  # tifffile has more codecs, or finds the cause.
            return OpenSlidePyramid(path)
    return open_tiff_pyramid(path)
