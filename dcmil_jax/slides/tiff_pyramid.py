"""Reads, with tifffile, the TIFF files that OpenSlide rejects or misreads.

These are OME-TIFF, pyramids in SubIFDs, colors in separate pages, strips and newer codecs.
"""

import contextlib
import dataclasses
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from dcmil_jax.errors import CorruptPixelsError, SlideError
from dcmil_jax.slides.flat_images import MAX_FLAT_PIXELS, FlatPyramid, RegionCropper
from dcmil_jax.slides.pyramid import (
    GRAYSCALE_REASON,
    TRUNCATED_REASON,
    Level,
    Pyramid,
    composite_over_white,
    compute_downsample,
)
from dcmil_jax.slides.tiff_decoding import has_intact_jpeg_scan
from dcmil_jax.slides.tiff_metadata import read_channel_order, read_mpp, select_series

# What tifffile and its codecs raise for a malformed file, whose sizes may be arbitrary.
TIFF_ERRORS = (
    *(ValueError, RuntimeError, LookupError, TypeError, ArithmeticError),
    *(MemoryError, struct.error, ElementTree.ParseError),
)
# A page with larger chunks is decoded whole, and so is subject to the limit of flat images.
_MAX_CHUNK_SIDE_PX = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class _ColorImage:
    """One level: an RGB or RGBA page, or a page each for red, green and blue."""

    pages: list[tifffile.TiffPage]

    @property
    def size(self) -> tuple[int, int]:
        return self.pages[0].imagewidth, self.pages[0].imagelength

    @property
    def chunk_size(self) -> tuple[int, int]:
        page = self.pages[0]
        if page.is_tiled:
            return page.tilewidth, page.tilelength
        return page.imagewidth, page.rowsperstrip

    @property
    def is_tiled(self) -> bool:
        return self.pages[0].is_tiled and max(self.chunk_size) <= _MAX_CHUNK_SIDE_PX

    def decode_chunk(self, descriptor: int, column: int, row: int) -> np.ndarray:
        """Returns RGB. A chunk that the file omits is white."""
        width, height = self.chunk_size
        column_count, row_count = math.ceil(self.size[0] / width), math.ceil(self.size[1] / height)
        planes = []
        for page in self.pages:
            plane_count, *_, sample_count = page.shaped
            for plane_index in range(plane_count):
                index = (plane_index * row_count + row) * column_count + column
                plane = np.full((height, width, sample_count), 255, np.uint8)
                if (samples := _decode_segment(page, descriptor, index)) is not None:
                    plane[: samples.shape[0], : samples.shape[1]] = samples
                planes.append(plane)
        return _convert_to_rgb(planes)

    def decode_planes(self) -> list[np.ndarray]:
        """Returns whole (height, width, sample) arrays."""
        return [
            plane[0]
            for page in self.pages
            for plane in page.asarray(maxworkers=1, buffersize=2**24).reshape(page.shaped)
        ]


class TiffPyramid(Pyramid):
    def __init__(self, path: Path, images: list[_ColorImage], properties: dict[str, str]) -> None:
        self.properties = properties
        self.levels = [
            Level(
                index, image.size, compute_downsample(images[0].size, image.size), image.chunk_size
            )
            for index, image in enumerate(images)
        ]
        self._images = images
        self._file = path.open("rb", buffering=0)

    def close(self) -> None:
        self._file.close()

    def _decode_chunk(self, level: Level, column: int, row: int, reduction: int) -> np.ndarray:
        try:
            return self._images[level.index].decode_chunk(self._file.fileno(), column, row)
        except TIFF_ERRORS as error:
            raise CorruptPixelsError(
                f"Level {level.index} is corrupt at chunk {column=}, {row=} ({error})."
            ) from error


def is_openslide_tiff(path: Path) -> bool:
    """Returns whether the first page holds all colors in compressed tiles, with no OME-XML.

    OpenSlide does not see SubIFDs, and fails on uncompressed tiles of some sizes.
    """
    with _open_tiff(path) as tiff:
        page = tiff.pages.first
        return (
            page.is_tiled
            and (page.samplesperpixel >= 3 or page.photometric == tifffile.PHOTOMETRIC.PALETTE)
            and page.dtype in (np.uint8, np.uint16)
            and page.compression != tifffile.COMPRESSION.NONE
            and not (page.is_ome or page.subifds)
        )


def open_tiff_pyramid(path: Path) -> Pyramid:
    """Opens the largest image of a TIFF file. Raises `SlideError` unless that is one RGB image."""
    with _open_tiff(path) as tiff:
        finest_image, *coarser_images = _read_images(tiff)
        mpp = read_mpp(tiff, select_series(tiff))
    properties = {
        f"openslide.mpp-{axis}": str(value) for axis, value in zip("xy", mpp, strict=True)
    }
    if finest_image.is_tiled:
        images = [finest_image, *(image for image in coarser_images if image.is_tiled)]
        return TiffPyramid(path, images, properties)

    def decode_image() -> RegionCropper:
        with _open_tiff(path) as tiff:
            planes = _read_images(tiff)[0].decode_planes()
        return lambda left, top, right, bottom: _convert_to_rgb(
            [_convert_to_uint8(plane[top:bottom, left:right]) for plane in planes]
        )

    return FlatPyramid(finest_image.size, properties, decode_image)


@contextlib.contextmanager
def _open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    except TIFF_ERRORS as error:
        raise SlideError(
            f"The TIFF file is truncated or corrupt ({error}). Copy or download it again."
        ) from error


def _read_images(tiff: tifffile.TiffFile) -> list[_ColorImage]:
    """Returns the levels, finest first."""
    series = select_series(tiff)
    _validate_pixel_format(series)
    images = []
    for level in series.levels:
        if any(page is None or page.parent is not tiff for page in level):
            raise SlideError(
                "Some of the image's planes are missing from this file. It is truncated, or is "
                "part of a multi-file OME-TIFF: export the slide as one file."
            )
        pages = [page.aspage() for page in level if page is not None]
        for page in pages:
            end_offsets = np.add(page.dataoffsets, page.databytecounts, dtype=np.int64)
            if end_offsets.max() > tiff.filehandle.size:
                raise SlideError(TRUNCATED_REASON)
            page.init_decode()
        if len(pages) > 1:
            pages = [pages[index] for index in read_channel_order(tiff, series)]
        image = _ColorImage(pages)
        is_oversized = pages[0].is_tiled and math.prod(image.chunk_size) > MAX_FLAT_PIXELS
        if min(*image.size, *image.chunk_size) < 1 or is_oversized:
            raise ValueError(f"image size {image.size}, chunk size {image.chunk_size}")
        images.append(image)
    return sorted(images, key=lambda image: image.size, reverse=True)


def _validate_pixel_format(series: tifffile.TiffPageSeries) -> None:
    page = series.keyframe
    remedy = "Export the slide as one 8-bit RGB image."
    sizes = dict(zip(series.axes, series.shape, strict=True))
    channel_count = sizes.pop("C", 1) * sizes.pop("S", 1)
    if (plane_count := math.prod(size for axis, size in sizes.items() if axis not in "XY")) > 1:
        raise SlideError(f"The file is a stack of {plane_count} images. {remedy}")
    is_palette = page.photometric == tifffile.PHOTOMETRIC.PALETTE
    if channel_count == 1 and not is_palette:
        raise SlideError(GRAYSCALE_REASON)
    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    if (page.bitspersample, page.dtype) not in [(8, np.uint8), *[(16, np.uint16)] * is_rgb]:
        raise SlideError(
            f"The samples have type {page.dtype} ({page.bitspersample} bits), whose value for "
            f"white is not defined. {remedy}"
        )
    is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
    decodes_to_rgb = (
        is_rgb
        or page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
        or (page.photometric == tifffile.PHOTOMETRIC.YCBCR and is_jpeg)
    )
    if not decodes_to_rgb or channel_count not in ((3, 4) if is_rgb else (3,)):
        photometric = getattr(page.photometric, "name", page.photometric)
        raise SlideError(
            f"The image has {channel_count} channels of type {photometric}, not red, green and "
            f"blue. {remedy}"
        )
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise SlideError(f"TIFF compression {int(page.compression)} is not supported. {remedy}")


def _decode_segment(page: tifffile.TiffPage, descriptor: int, index: int) -> np.ndarray | None:
    """Returns (height, width, sample), or None if the file omits the segment."""
    if not page.databytecounts[index]:
        return None
    data = os.pread(descriptor, page.databytecounts[index], page.dataoffsets[index])
    if page.compression == tifffile.COMPRESSION.JPEG and not has_intact_jpeg_scan(data):
        raise ValueError("invalid JPEG markers")
    samples, *_ = page.decode(data, index, jpegtables=page.jpegtables)
    return None if samples is None else _convert_to_uint8(samples[0])


def _convert_to_uint8(samples: np.ndarray) -> np.ndarray:
    return samples if samples.dtype == np.uint8 else (samples >> 8).astype(np.uint8)


def _convert_to_rgb(planes: list[np.ndarray]) -> np.ndarray:
    samples = np.concatenate(planes, axis=-1)
    return composite_over_white(samples) if samples.shape[-1] == 4 else samples
