"""Reads images that can only be decoded whole: PNG, JPEG and striped TIFF."""

import contextlib
import itertools
import math
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from dcmil_jax.errors import SlideError
from dcmil_jax.slides.pyramid import (
    DEFAULT_CHUNK_SIZE,
    GRAYSCALE_REASON,
    Level,
    Pyramid,
    composite_over_white,
)

MAX_FLAT_PIXELS = 10**9

PNG_SIGNATURE, JPEG_SIGNATURE = b"\x89PNG", b"\xff\xd8\xff"

_JPEG_FRAME_MARKERS = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
_JPEG_END_OF_IMAGE = b"\xff\xd9"
_CHUNK_SHAPE = (*DEFAULT_CHUNK_SIZE[::-1], 3)
# Holds the process to one decoded image at a time, whatever the thread count.
_DECODING_LOCK = threading.Lock()

type RegionCropper = Callable[[int, int, int, int], np.ndarray]
"""Returns the RGB pixels of (left, top, right, bottom), which lies within the image."""


class FlatPyramid(Pyramid):
    """One level. The first read decodes the image into a temporary file of uncompressed chunks."""

    def __init__(
        self, size: tuple[int, int], properties: dict[str, str], decode: Callable[[], RegionCropper]
    ) -> None:
        if min(size) < 1:
            raise SlideError("The image has no pixels. Copy or download it again.")
        if math.prod(size) > MAX_FLAT_PIXELS:
            raise SlideError(
                f"The image has {size[0]:,} x {size[1]:,} pixels and is not tiled, over the limit "
                f"of {MAX_FLAT_PIXELS:,} for such images. Convert it to a tiled TIFF, as with "
                "`vips tiffsave IN OUT.tif --tile --pyramid --bigtiff`."
            )
        self.levels = [Level(0, size, 1, DEFAULT_CHUNK_SIZE)]
        self.properties = properties
        self._decode = decode
        self._chunk_file: BinaryIO | None = None

    def close(self) -> None:
        if self._chunk_file:
            self._chunk_file.close()

    def _decode_chunk(self, level: Level, column: int, row: int, reduction: int) -> np.ndarray:
        if self._chunk_file is None:
            with _DECODING_LOCK:
                self._chunk_file = self._chunk_file or self._write_chunk_file(level)
        chunk_index = row * math.ceil(level.size[0] / level.chunk_size[0]) + column
        length = math.prod(_CHUNK_SHAPE)
        data = os.pread(self._chunk_file.fileno(), length, chunk_index * length)
        return np.frombuffer(data, np.uint8).reshape(_CHUNK_SHAPE).copy()

    def _write_chunk_file(self, level: Level) -> BinaryIO:
        crop_region = self._decode()
        (width, height), (chunk_width, chunk_height) = level.size, level.chunk_size
        corners = itertools.product(range(0, height, chunk_height), range(0, width, chunk_width))
        try:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile())
                for top, left in corners:
                    right, bottom = min(left + chunk_width, width), min(top + chunk_height, height)
                    chunk = np.full(_CHUNK_SHAPE, 255, np.uint8)
                    chunk[: bottom - top, : right - left] = crop_region(left, top, right, bottom)
                    file.write(chunk.data)
                file.flush()
                stack.pop_all()
        except OSError as error:
            raise SlideError(
                f"The decoded image cannot be written to the temporary directory ({error}). "
                f"Set TMPDIR to a directory with {3 * width * height / 1e9:.1f} GB free."
            ) from error
        return file


def open_png(path: Path) -> FlatPyramid:
    """Opens a PNG file. Its dpi is a print setting, so it records no resolution."""
    # `Image.open` rejects 179 million pixels, and its limit is a global. This class has no limit.
    with _open_image_file(path) as file:
        header = PngImagePlugin.PngImageFile(file)
    if Image.getmodebase(header.mode) == "L":
        raise SlideError(GRAYSCALE_REASON)

    def decode_image() -> RegionCropper:
        with _open_image_file(path) as file:
            image = PngImagePlugin.PngImageFile(file)
            image.load()
        return lambda *box: composite_over_white(np.asarray(image.crop(box).convert("RGBA")))

    return FlatPyramid(header.size, {}, decode_image)


def open_jpeg(path: Path) -> FlatPyramid:
    """Opens a JPEG file. Its dpi is a print setting, so it records no resolution."""
    # Pillow cannot read even the header of a JPEG file past its global limit.
    with _open_image_file(path) as file:
        file.seek(2)
        while True:
            marker, length = struct.unpack(">HH", file.read(4))
            if marker in _JPEG_FRAME_MARKERS:
                break
            if marker >> 8 != 0xFF:
                raise ValueError("invalid JPEG marker")
            file.seek(-3 if marker == 0xFFFF else length - 2, os.SEEK_CUR)  # 0xFF may be padding.
        bit_count, height, width, channel_count = struct.unpack(">BHHB", file.read(6))
        frame_offset = file.tell()
    if channel_count == 1:
        raise SlideError(GRAYSCALE_REASON)
    if (channel_count, bit_count) != (3, 8):
        raise SlideError(
            f"The JPEG file has {channel_count} channels of {bit_count} bits. Export the slide as "
            "an 8-bit RGB image."
        )

    def decode_image() -> RegionCropper:
        with _open_image_file(path) as file:
            data = file.read()
            if data.rfind(_JPEG_END_OF_IMAGE) < frame_offset:  # libjpeg would fill in grey.
                raise ValueError("no end marker")
            rgb = imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
        return lambda left, top, right, bottom: rgb[top:bottom, left:right]

    return FlatPyramid((width, height), {}, decode_image)


@contextlib.contextmanager
def _open_image_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise SlideError(
            f"The image is truncated or corrupt ({error}). Copy or download it again."
        ) from error
