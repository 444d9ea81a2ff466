"""Resizing, histogram matching and JPEG encoding of RGB arrays."""

import base64
import math

import cv2
import numpy as np

# Cubic interpolation aliases visibly above this downsampling factor.
_MAX_CUBIC_DOWNSAMPLE = 1.15


def resize_image(rgb: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resizes by area averaging. Returns `rgb` itself if it already has that size.

    OpenCV's area averaging is ten times faster for a factor of 2 than for other factors, so the
    image is interpolated to a power-of-two multiple of the size and then halved repeatedly.
    """
    if rgb.shape[:2] == (height, width):
        return rgb
    downsample = max(rgb.shape[1] / width, rgb.shape[0] / height)
    halving_count = max(0, math.ceil(math.log2(downsample / _MAX_CUBIC_DOWNSAMPLE)))
    intermediate_size = width << halving_count, height << halving_count
    if (rgb.shape[1], rgb.shape[0]) != intermediate_size:
        rgb = cv2.resize(rgb, intermediate_size, interpolation=cv2.INTER_CUBIC)
    for _ in range(halving_count):
        rgb = cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return rgb


def compute_histogram(rgb: np.ndarray) -> np.ndarray:
    """Returns (3, 256): the pixel count of each value in each channel."""
    counts = [cv2.calcHist([rgb], [channel], None, [256], [0, 256]) for channel in range(3)]
    return np.reshape(counts, (3, 256)).astype(np.int64)


def match_histogram(rgb: np.ndarray, reference_histogram: np.ndarray) -> np.ndarray:
    """Maps each value to the reference's value at the same quantile, per channel."""
    lookup_tables = []
    for counts, reference_counts in zip(compute_histogram(rgb), reference_histogram, strict=True):
        values = np.flatnonzero(reference_counts)
        quantiles = reference_counts.cumsum()[values] / reference_counts.sum()
        lookup_tables.append(np.interp(counts.cumsum() / counts.sum(), quantiles, values))
    return cv2.LUT(rgb, np.stack(lookup_tables, axis=-1)[None].round().astype(np.uint8))


def create_stain_lookup_table(gains: np.ndarray) -> np.ndarray:
    """Returns a `cv2.LUT` table that multiplies each channel's optical density by `gains` (3,)."""
    transmittance = np.arange(256)[None, :, None] / 255
    return np.round(255 * transmittance**gains).astype(np.uint8)


def encode_jpeg(rgb: np.ndarray, quality: int) -> bytes:
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def create_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
