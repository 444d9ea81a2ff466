"""Selects the slide among a TIFF file's images, and reads its resolution and channel order."""

import math
from xml.etree import ElementTree

import tifffile

from dcmil_jax.errors import SlideError

_MICROMETRES_BY_UNIT = {
    **dict.fromkeys(("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "\\u00b5m"), 1.0),
    **dict.fromkeys(("um", "micron", "microns", "micrometer"), 1.0),
    **{"nm": 1e-3, "mm": 1e3, "millimeter": 1e3, "cm": 1e4, "centimeter": 1e4, "m": 1e6},
    **{"in": 25400.0, "inch": 25400.0},
}
# OME's `Color` is a signed 32-bit RGBA value. These are its upper 24 bits.
_NAMES_BY_COLOR = {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}
# The largest possible pyramid level has a quarter of the pixels of level 0.
_MIN_SCENE_AREA_FRACTION = 0.3


def select_series(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    """Returns the largest image. Raises `SlideError` if another is a scan of a further region.

    Labels, overviews and pyramid levels are much smaller, and have another pixel size.
    """

    def count_pixels(series: tifffile.TiffPageSeries) -> int:
        return series.keyframe.imagewidth * series.keyframe.imagelength

    largest_series = max(tiff.series, key=count_pixels)
    mpp = _read_ome_mpp(tiff, largest_series)[0]
    scene_count = sum(
        count_pixels(series) > _MIN_SCENE_AREA_FRACTION * count_pixels(largest_series)
        or _read_ome_mpp(tiff, series)[0] == mpp
        for series in tiff.series
    )
    if scene_count > 1:
        raise SlideError(
            f"The file holds {scene_count} scanned regions. Export each as a file of its own."
        )
    return largest_series


def read_mpp(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[float, float]:
    """Returns micrometres per pixel in x and y, from the OME-XML or else the tags, or NaN."""
    mpp_x, mpp_y = _read_ome_mpp(tiff, series)
    if not math.isnan(mpp_x):
        return mpp_x, mpp_y
    page = series.keyframe
    unit = getattr(page.resolutionunit, "name", "")
    if tiff.is_imagej and tiff.imagej_metadata:
        unit = tiff.imagej_metadata.get("unit", unit)
    micrometres = _MICROMETRES_BY_UNIT.get(str(unit).lower(), math.nan)

    def convert_tag(name: str) -> float:
        pixel_count, unit_count = page.tags.valueof(name, (0, 0))
        return micrometres * unit_count / pixel_count if pixel_count else math.nan

    return convert_tag("XResolution"), convert_tag("YResolution")


def read_channel_order(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[int]:
    """Returns the page indices of red, green and blue: by channel name, by color, or as stored."""
    channels = _find_ome_pixels(tiff, series).findall("{*}Channel")
    for labels in (
        [channel.get("Name", "").lower() for channel in channels],
        [_NAMES_BY_COLOR.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF) for channel in channels],
    ):
        if set(labels) == set(_NAMES_BY_COLOR.values()):
            return [labels.index(name) for name in _NAMES_BY_COLOR.values()]
    return [0, 1, 2]


def _read_ome_mpp(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> tuple[float, float]:
    pixels = _find_ome_pixels(tiff, series)
    mpp_x, mpp_y = (
        float(pixels.get(f"PhysicalSize{axis}", "nan"))
        * _MICROMETRES_BY_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), math.nan)
        for axis in "XY"
    )
    return mpp_x, mpp_y


def _find_ome_pixels(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries
) -> ElementTree.Element:
    """Returns the OME-XML `Pixels` element with the size of `series`, or an empty element."""
    size = str(series.keyframe.imagewidth), str(series.keyframe.imagelength)
    if tiff.ome_metadata:
        for pixels in ElementTree.fromstring(tiff.ome_metadata).iterfind(".//{*}Pixels"):
            if (pixels.get("SizeX"), pixels.get("SizeY")) == size:
                return pixels
    return ElementTree.Element("Pixels")
