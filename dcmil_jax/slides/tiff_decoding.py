"""Decodes a TIFF's JPEG and JPEG 2000 chunks directly, several times faster than OpenSlide.

A chunk is what TIFF calls a tile. In this package, "tile" means a field of view for the encoder.
"""

import dataclasses
import math
import os
import struct
from typing import BinaryIO

import cv2
import imagecodecs
import numpy as np
import tifffile

from dcmil_jax.errors import SlideError
from dcmil_jax.slides.pyramid import TRUNCATED_REASON

# Values of the TIFF Compression tag.
_JPEG, _JPEG2000_YCBCR, _JPEG2000_RGB = 7, 33003, 33005
_MAX_REDUCTION = 8
_START_OF_IMAGE, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_HUFFMAN_TABLE = b"\xff\xc4"
# Aperio's RGB chunks omit this segment, without which libjpeg assumes YCbCr.
_ADOBE_RGB_SEGMENT = b"\xff\xee" + struct.pack(">H5sHHHB", 14, b"Adobe", 100, 0, 0, 0)
_RESTART_MARKER_CODES = bytes(range(0xD0, 0xD8))
_ZERO_RUN = bytes(32)
# A JPEG 2000 codestream starts with the SOC and SIZ markers. In the SIZ segment, the second
# component's horizontal and vertical subsampling factors are at this offset (ISO 15444-1, A.5.1).
_JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"
_CHROMA_SUBSAMPLING_OFFSET = 46


@dataclasses.dataclass(frozen=True, eq=False)
class TiffLevel:
    """The byte ranges and the codec of one pyramid level's chunks."""

    chunk_size: tuple[int, int]
    compression: int
    jpeg_header: bytes
    byte_ranges: np.ndarray
    """(row, column, 2): offset and length in the file."""

    @property
    def decoding_cost(self) -> float:
        """The time to decode a pixel, relative to JPEG."""
        return 1 if self.compression == _JPEG else 7

    def decode_chunk(
        self, file: BinaryIO, column: int, row: int, reduction: int
    ) -> np.ndarray | None:
        """Returns one chunk as RGB, downsampled by `reduction` (a power of two) or at most by 8.

        Returns None if the chunk is missing, unsupported or possibly corrupt. The caller then
        falls back to OpenSlide.
        """
        offset, length = self.byte_ranges[row, column].tolist()
        data = os.pread(file.fileno(), length, offset)
        if not data.endswith(_END_OF_IMAGE):  # JPEG 2000 ends with the same two bytes.
            return None
        reduction = min(reduction, _MAX_REDUCTION)
        if self.compression == _JPEG:
            rgb = _decode_jpeg(self.jpeg_header, data, reduction)
        else:
            rgb = _decode_jpeg2000(data, reduction, is_ycbcr=self.compression == _JPEG2000_YCBCR)
        width, height = self.chunk_size
        expected_shape = height // reduction, width // reduction
        return rgb if rgb is not None and rgb.shape[:2] == expected_shape else None


def read_tiff_levels(file: BinaryIO) -> dict[tuple[int, int], TiffLevel]:
    """Returns the directly decodable levels by (width, height).

    Raises `SlideError` if the file is truncated.
    """
    levels: dict[tuple[int, int], TiffLevel] = {}
    try:
        with tifffile.TiffFile(file) as tiff:
            for page in (page.aspage() for page in tiff.pages):
                byte_ranges = np.array([page.dataoffsets, page.databytecounts], np.int64).T
                if byte_ranges.sum(axis=1).max(initial=0) > tiff.filehandle.size:
                    raise SlideError(TRUNCATED_REASON)
                if _is_supported(page):
                    size = page.imagewidth, page.imagelength
                    levels.setdefault(size, _create_tiff_level(page, byte_ranges))
    except ValueError:  # OpenSlide reads every level of a file that tifffile cannot parse.
        return {}
    return levels


def _is_supported(page: tifffile.TiffPage) -> bool:
    return (
        page.is_tiled
        and page.compression in (_JPEG, _JPEG2000_YCBCR, _JPEG2000_RGB)
        and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, 1)
    )


def _create_tiff_level(page: tifffile.TiffPage, byte_ranges: np.ndarray) -> TiffLevel:
    row_count = math.ceil(page.imagelength / page.tilelength)
    column_count = math.ceil(page.imagewidth / page.tilewidth)
    color_segment = _ADOBE_RGB_SEGMENT if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
    return TiffLevel(
        chunk_size=(page.tilewidth, page.tilelength),
        compression=page.compression,
        jpeg_header=_START_OF_IMAGE + color_segment + (page.jpegtables or b"")[2:-2],
        byte_ranges=byte_ranges.reshape(row_count, column_count, 2),
    )


def has_intact_jpeg_scan(data: bytes) -> bool:
    """Returns whether the scan ends at a valid marker. libjpeg ignores most corruption."""
    scan_offset = data.find(_START_OF_SCAN) + len(_START_OF_SCAN)
    marker = b"\xff" + _find_marker_codes(data, scan_offset)[:1]
    return marker in (_END_OF_IMAGE, _START_OF_SCAN, _HUFFMAN_TABLE)


def _find_marker_codes(data: bytes, offset: int) -> bytes:
    """Returns the second byte of each marker from `offset` on, except for restart markers.

    Unlike a regular expression, NumPy releases the GIL while it scans.
    """
    values = np.frombuffer(data, np.uint8)[offset:]
    codes = values[1:].take((values[:-1] == 0xFF).nonzero()[0])
    return codes.tobytes().translate(None, b"\0" + _RESTART_MARKER_CODES)


def _decode_jpeg(header: bytes, data: bytes, reduction: int) -> np.ndarray | None:
    # libjpeg decodes corrupt data without an error, so reject a scan that contains an unexpected
    # marker or a run of zeros.
    scan_offset = data.find(_START_OF_SCAN) + len(_START_OF_SCAN)
    is_intact = _find_marker_codes(data, scan_offset) == _END_OF_IMAGE[1:]
    is_intact &= data.find(_ZERO_RUN, scan_offset) < 0
    if not (is_intact and data.startswith(_START_OF_IMAGE)):
        return None
    try:
        return imagecodecs.jpeg8_decode(
            header + data[len(_START_OF_IMAGE) :], outcolorspace="RGB", scale=reduction
        )
    except imagecodecs.Jpeg8Error:
        return None


def _decode_jpeg2000(data: bytes, reduction: int, *, is_ycbcr: bool) -> np.ndarray | None:
    if not data.startswith(_JPEG2000_SIGNATURE):
        return None
    try:
        # Only the TIFF tag identifies the color space: a codestream does not record it.
        image = imagecodecs.jpeg2k_decode(
            data, skipres=reduction.bit_length() - 1, keepcolorspace=True, planar=False
        )
    except (imagecodecs.Jpeg2kError, NotImplementedError):
        return None
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        return None
    if reduction > 1:
        step_x, step_y = data[_CHROMA_SUBSAMPLING_OFFSET : _CHROMA_SUBSAMPLING_OFFSET + 2]
        image = _interpolate_chroma(image, step_x, step_y)
    if is_ycbcr:
        luma, blue_chroma, red_chroma = cv2.split(image)
        image = cv2.cvtColor(cv2.merge([luma, red_chroma, blue_chroma]), cv2.COLOR_YCrCb2RGB)
    return _center_samples(image, reduction) if reduction > 1 else image


def _interpolate_chroma(image: np.ndarray, step_x: int, step_y: int) -> np.ndarray:
    """Replaces imagecodecs' nearest-neighbor chroma upsampling, which is blocky at reduced size."""
    if step_x == step_y == 1:
        return image
    height, width = image.shape[:2]
    luma, *chroma_planes = cv2.split(image)
    chroma_planes = [
        cv2.resize(plane[::step_y, ::step_x], (width, height), interpolation=cv2.INTER_LINEAR)
        for plane in chroma_planes
    ]
    return cv2.merge([luma, *chroma_planes])


def _center_samples(rgb: np.ndarray, reduction: int) -> np.ndarray:
    """Shifts each wavelet sample from the first pixel that it covers to those pixels' center."""
    t = (reduction - 1) / (2 * reduction)
    u = 1 - t
    catmull_rom = (
        np.array([-t * u * u, 2 - 5 * t * t + 3 * t**3, 2 - 5 * u * u + 3 * u**3, -u * t * t]) / 2
    )
    return cv2.sepFilter2D(
        rgb, -1, catmull_rom, catmull_rom, anchor=(1, 1), borderType=cv2.BORDER_REPLICATE
    )
