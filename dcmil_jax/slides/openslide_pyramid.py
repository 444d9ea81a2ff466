"""Reads the formats of OpenSlide."""

import contextlib
from pathlib import Path

import cv2
import numpy as np
import openslide

from dcmil_jax.errors import CorruptPixelsError, SlideError
from dcmil_jax.slides.pyramid import (
    DEFAULT_CHUNK_SIZE,
    Level,
    Pyramid,
    composite_over_white,
    compute_downsample,
)
from dcmil_jax.slides.tiff_decoding import TiffLevel, read_tiff_levels

# Formats whose chunks form a regular grid from the origin, without overlap.
_DIRECTLY_DECODABLE_VENDORS = ("aperio", "generic-tiff")
# Rounding in a color conversion stays above this PSNR, and a wrong color space is far below it.
_MIN_PSNR_DB = 40
_MAX_COMPARED_CHUNKS = 3


class OpenSlidePyramid(Pyramid):
    """Decodes chunks directly where that reproduces OpenSlide's pixels, and else with OpenSlide."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decoders_by_level: dict[int, TiffLevel | None] = {}
        with contextlib.ExitStack() as stack:
            try:
                self._file = stack.enter_context(path.open("rb", buffering=0))
                handle = stack.enter_context(openslide.OpenSlide(path))
                self.properties = dict(handle.properties)
                is_decodable = self.properties["openslide.vendor"] in _DIRECTLY_DECODABLE_VENDORS
                self._tiff_levels = read_tiff_levels(self._file) if is_decodable else {}
            except (openslide.OpenSlideError, OSError) as error:
                raise SlideError(
                    f"The slide cannot be opened ({error}). The file is truncated or corrupt, or "
                    "is not in the format that its suffix states."
                ) from error
            self._openslide_downsamples = handle.level_downsamples
            self.levels = [self._create_level(handle, index) for index in range(handle.level_count)]
            self._idle_handles = [handle]
            stack.pop_all()

    def close(self) -> None:
        self._file.close()
        while self._idle_handles:
            self._idle_handles.pop().close()

    def _decode_chunk(self, level: Level, column: int, row: int, reduction: int) -> np.ndarray:
        decoder = self.get_direct_decoder(level)
        rgb = decoder.decode_chunk(self._file, column, row, reduction) if decoder else None
        return self._read_with_openslide(level, column, row) if rgb is None else rgb

    def get_decoding_cost(self, level: Level) -> float:
        tiff_level = self._tiff_levels.get(level.size)
        return tiff_level.decoding_cost if tiff_level else super().get_decoding_cost(level)

    def get_direct_decoder(self, level: Level) -> TiffLevel | None:
        """Returns the direct decoder of `level`, if it has one that matches OpenSlide."""
        if level.index not in self._decoders_by_level:
            decoder = self._tiff_levels.get(level.size)
            is_valid = decoder is not None and self._matches_openslide(level, decoder)
            self._decoders_by_level[level.index] = decoder if is_valid else None
        return self._decoders_by_level[level.index]

    def _create_level(self, handle: openslide.OpenSlide, index: int) -> Level:
        size = handle.level_dimensions[index]
        downsample = compute_downsample(handle.dimensions, size)
        if downsample % 1:
            downsample = handle.level_downsamples[index]
        chunk_size = (
            int(self.properties.get(f"openslide.level[{index}].tile-width", 0)),
            int(self.properties.get(f"openslide.level[{index}].tile-height", 0)),
        )
        is_efficient = all(128 <= side <= 1024 and side % 8 == 0 for side in chunk_size)
        if size not in self._tiff_levels and not is_efficient:
            chunk_size = DEFAULT_CHUNK_SIZE
        return Level(index, size, downsample, chunk_size)

    def _matches_openslide(self, level: Level, decoder: TiffLevel) -> bool:
        """Compares the decodable chunk with the most bytes, which shows tissue if any does."""
        width, height = level.chunk_size
        byte_counts = decoder.byte_ranges[..., 1]
        chunk_indices = np.argsort(-byte_counts, axis=None, kind="stable")[:_MAX_COMPARED_CHUNKS]
        for chunk_index in chunk_indices.tolist():
            row, column = divmod(chunk_index, byte_counts.shape[1])
            actual = decoder.decode_chunk(self._file, column, row, 1)
            if actual is None:
                continue
            try:
                expected = self._read_with_openslide(level, column, row)
            except CorruptPixelsError:
                continue
            in_bounds = np.s_[: level.size[1] - row * height, : level.size[0] - column * width]
            actual, expected = actual[in_bounds], expected[in_bounds]
            if self._openslide_downsamples[level.index] % 1 and min(actual.shape[:2]) > 2:
                # OpenSlide resamples such a level at a subpixel offset, which blurs it.
                actual, expected = (
                    cv2.blur(rgb[1:-1, 1:-1], (15, 15)) for rgb in (actual, expected)
                )
            return cv2.PSNR(actual, expected) >= _MIN_PSNR_DB
        return False

    def _read_with_openslide(self, level: Level, column: int, row: int) -> np.ndarray:
        width, height = level.chunk_size
        downsample = self._openslide_downsamples[level.index]
        x, y = round(column * width * downsample), round(row * height * downsample)
        # After one error every call on a handle fails, so threads do not share handles.
        handle = self._acquire_handle()
        try:
            rgba = np.asarray(handle.read_region((x, y), level.index, level.chunk_size))
        except openslide.OpenSlideError as error:
            handle.close()
            raise CorruptPixelsError(f"The slide is corrupt near {x=}, {y=} ({error}).") from error
        self._idle_handles.append(handle)
        return composite_over_white(rgba)

    def _acquire_handle(self) -> openslide.OpenSlide:
        with contextlib.suppress(IndexError):
            return self._idle_handles.pop()
        try:
            return openslide.OpenSlide(self._path)
        except openslide.OpenSlideError as error:
            raise SlideError(f"The slide cannot be reopened ({error}).") from error
