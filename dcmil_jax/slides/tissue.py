"""The tissue mask: color in a slide's thumbnail, and then cellular detail in each tile.

Masks are 0 or 255. OpenCV's hue is in units of 2 degrees. A change to a rule or a constant here
selects other tiles, and needs a new `tiles.spec.TISSUE_MASK_VERSION`.
"""

import cv2
import numpy as np

from dcmil_jax.slides.pixels import resize_image

# Otsu's method always finds two classes: it would split a blank slide's noise, or separate pale
# from dark tissue. Its threshold is clamped to this range of saturations (of 255).
_MIN_SATURATION_THRESHOLD, _MAX_SATURATION_THRESHOLD = 8, 15
_MIN_BACKGROUND_FRACTION = 0.01
_MIN_STRONG_INK_FRACTION = 0.1
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
# Aged glass and mounting medium absorb blue. H&E absorbs green most, so it is never yellow.
_YELLOW_HSV_RANGE = (14, 0, 150), (34, 90, 255)
# Fat is too pale for the saturation threshold, but its green is this far below its red and blue.
_MIN_PALE_CHROMA = 3
# Shadows and dried mounting medium are grey: much darker in green than they are pink.
_MAX_PALE_DEPTH_PER_CHROMA = 3

# Detail is measured in the green channel at this scale, where a nucleus is about 4 pixels wide.
_DETAIL_MPP = 2.0
_MIN_DETAIL_SIDE_PX = 8
_MIN_STAIN_DEPTH = 20
# A pixel has detail if its Laplacian exceeds this offset plus this fraction of its stain depth.
_DETAIL_OFFSET, _DETAIL_PER_STAIN_DEPTH = 5.0, 0.08
_MIN_DETAIL_FRACTION = 0.25
# The membranes of fat cover more of a tile than this, and a speck of dust on glass less.
_MIN_STAINED_FRACTION = 0.02


def segment_tissue(rgb: np.ndarray, background_color: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a thumbnail's tissue mask and ink mask. A black background counts as ink."""
    white_balance = np.arange(256)[None, :, None] * 255 / background_color
    balanced_rgb = cv2.LUT(rgb, np.minimum(white_balance, 255).round().astype(np.uint8))
    hsv = cv2.cvtColor(balanced_rgb, cv2.COLOR_RGB2HSV)
    ink_mask = _segment_ink(hsv)
    # The edge of an ink stroke fades into colors that would be classified as stain.
    dilated_ink_mask = cv2.dilate(ink_mask, _KERNEL_3X3)
    saturation: np.ndarray = cv2.subtract(cv2.extractChannel(hsv, 1), dilated_ink_mask)
    # Yellowed glass is a wide area, and specks of pigment are not.
    yellow_mask = _mask_range(hsv, *_YELLOW_HSV_RANGE)
    saturation[cv2.morphologyEx(yellow_mask, cv2.MORPH_OPEN, _KERNEL_3X3, iterations=2) > 0] = 0
    otsu_threshold, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    threshold = min(max(otsu_threshold, _MIN_SATURATION_THRESHOLD), _MAX_SATURATION_THRESHOLD)
    _, stain_mask = cv2.threshold(saturation, threshold, 255, cv2.THRESH_BINARY)
    stain_mask = cv2.morphologyEx(stain_mask, cv2.MORPH_CLOSE, _KERNEL_3X3)
    pale_mask = _segment_pale_tissue(balanced_rgb, cv2.bitwise_or(stain_mask, dilated_ink_mask))
    return (stain_mask | pale_mask) & ~ink_mask, ink_mask


def has_cellular_detail(views: list[np.ndarray], mpp: float, background_color: np.ndarray) -> bool:
    """Returns whether a quarter of a tile's stained pixels vary at the scale of nuclei.

    Tissue in focus does, however pale it is. Blurred tissue, tinted glass and pen, which lies above
    the focal plane, do not. A tile too small to measure passes. `views` holds the RGB tile at
    `mpp`, and then any smaller copies, which save resizing it.
    """
    side_px = round(len(views[0]) * min(1, mpp / _DETAIL_MPP))
    if side_px < _MIN_DETAIL_SIDE_PX:
        return True
    rgb = next(view for view in reversed(views) if len(view) >= side_px)
    green = resize_image(cv2.extractChannel(rgb, 1), side_px, side_px)
    stain_depths = background_color[1] - np.arange(256)  # By green value.
    thresholds = _DETAIL_OFFSET + _DETAIL_PER_STAIN_DEPTH * stain_depths
    # No 8-bit Laplacian exceeds 255, so that value marks unstained pixels.
    lookup_table = np.where(stain_depths > _MIN_STAIN_DEPTH, thresholds, 255).astype(np.uint8)
    pixel_thresholds = cv2.LUT(green, lookup_table)
    laplacian = cv2.convertScaleAbs(cv2.Laplacian(green, cv2.CV_16S))
    detail_count = int(np.count_nonzero(laplacian > pixel_thresholds))
    stained_count = int(np.count_nonzero(pixel_thresholds < 255))
    min_stained_count = _MIN_STAINED_FRACTION * green.size
    return detail_count > _MIN_DETAIL_FRACTION * max(stained_count, min_stained_count)


def is_grayscale(rgb: np.ndarray) -> bool:
    """Returns whether a thumbnail has no color, although over 1% of it is mid-grey."""
    red, green, blue = cv2.split(rgb)
    max_chroma = max(cv2.absdiff(red, green).max(), cv2.absdiff(blue, green).max())
    return bool(max_chroma <= 1 and np.mean((green > 30) & (green < 200)) > 0.01)


def estimate_background_color(rgb: np.ndarray) -> np.ndarray:
    """Returns the median of bright, uniform, grey or yellow pixels, or white if they are few."""
    stride = max(1, max(rgb.shape) // 256)
    sample = np.ascontiguousarray(rgb[::stride, ::stride])
    gradient = cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, _KERNEL_3X3)
    hsv = cv2.cvtColor(sample, cv2.COLOR_RGB2HSV)
    uniform_mask = _mask_range(gradient, (0, 0, 0), (6, 6, 6))
    bright_mask = _mask_range(hsv, (0, 0, 170), (180, 25, 255))
    bright_mask |= _mask_range(hsv, *_YELLOW_HSV_RANGE)
    unscanned_mask = _mask_range(sample, (255, 255, 255), (255, 255, 255))
    is_background = (uniform_mask & bright_mask & ~unscanned_mask) > 0
    if is_background.mean() <= _MIN_BACKGROUND_FRACTION:
        return np.full(3, 255)
    return np.median(sample[is_background], axis=0)


def _segment_pale_tissue(balanced_rgb: np.ndarray, excluded_mask: np.ndarray) -> np.ndarray:
    """Masks faintly pink areas, without the thin halo that JPEG leaves around `excluded_mask`."""
    red, green, blue = cv2.split(balanced_rgb)
    chroma = cv2.subtract(cv2.min(red, blue), green) & ~excluded_mask
    min_chroma = np.maximum((255 - green) // _MAX_PALE_DEPTH_PER_CHROMA, _MIN_PALE_CHROMA)
    pale_mask = cv2.compare(chroma, min_chroma, cv2.CMP_GE)
    pale_mask = cv2.morphologyEx(pale_mask, cv2.MORPH_CLOSE, _KERNEL_3X3)
    return cv2.morphologyEx(pale_mask, cv2.MORPH_OPEN, _KERNEL_3X3)


def _segment_ink(hsv: np.ndarray) -> np.ndarray:
    """Masks colors that H&E does not produce."""
    green = _mask_range(hsv, (35, 20, 0), (97, 255, 255))
    blue = _mask_range(hsv, (98, 90, 0), (122, 255, 255))
    black_background = _mask_range(hsv, (0, 0, 0), (180, 255, 15))
    strong_black = _mask_range(hsv, (0, 0, 16), (180, 255, 60))
    strong_black |= _mask_range(hsv, (0, 0, 16), (180, 60, 100))
    black = _apply_hysteresis(strong_black, _mask_range(hsv, (0, 0, 16), (180, 255, 115)))
    red = _apply_hysteresis(_mask_red(hsv, 173, 150), _mask_red(hsv, 170, 45))
    return green | blue | black_background | black | red


def _mask_red(hsv: np.ndarray, min_hue: int, min_saturation: int) -> np.ndarray:
    """Masks hues from `min_hue` to 5, wrapping around at 180."""
    high_hues = _mask_range(hsv, (min_hue, min_saturation, 0), (180, 255, 255))
    return high_hues | _mask_range(hsv, (0, min_saturation, 0), (5, 255, 255))


def _apply_hysteresis(strong_mask: np.ndarray, weak_mask: np.ndarray) -> np.ndarray:
    """Adds to `strong_mask` each component of `weak_mask` of which it covers over a tenth.

    Faint ink has the colors of tissue, and is recognized only by the strong ink that it touches.
    """
    if not strong_mask.any():
        return strong_mask
    component_count, labels, stats, _ = cv2.connectedComponentsWithStats(weak_mask)
    strong_areas = np.bincount(labels[strong_mask > 0].astype(int), minlength=component_count)
    is_ink = strong_areas > _MIN_STRONG_INK_FRACTION * stats[:, cv2.CC_STAT_AREA]
    return strong_mask | (weak_mask & (np.uint8(255) * is_ink)[np.asarray(labels, np.int32)])


def _mask_range(image: np.ndarray, low: tuple[int, ...], high: tuple[int, ...]) -> np.ndarray:
    return cv2.inRange(image, np.array(low), np.array(high))
