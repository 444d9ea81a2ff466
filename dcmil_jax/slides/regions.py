"""Reads and rasterizes annotations that QuPath exported as GeoJSON."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dcmil_jax.errors import SlideError
from dcmil_jax.slides.slide_files import get_slide_names

type Polygon = list[np.ndarray]
"""The exterior ring and then the holes, each (point, 2) in QuPath's pixel coordinates."""

_IGNORED_OBJECT_TYPES = ("detection", "cell", "tile")
_SUBPIXEL_BITS = 4
_MAX_COORDINATE = 1e6  # Keeps fixed-point coordinates within int32.


@dataclasses.dataclass(frozen=True, eq=False)
class Regions:
    """The area to tile: the union of `included`, less the union of `excluded`."""

    included: list[Polygon]
    excluded: list[Polygon]


def read_regions(regions_path: Path, slide_id: str, slide_path: Path) -> Regions:
    """Returns a slide's regions. `regions_path` is its GeoJSON file or that file's directory."""
    file_names = [
        name + suffix
        for suffix in (".geojson", ".json")
        for name in get_slide_names(slide_id, slide_path)
    ]
    if regions_path.is_file():
        paths = [regions_path] if regions_path.name in file_names else []
    else:
        paths = [regions_path / name for name in file_names if (regions_path / name).is_file()]
    if not paths:
        raise SlideError(
            f"--regions: {regions_path} has no {file_names[0]}. Export it from QuPath."
        )
    if len(paths) > 1:
        raise SlideError(f"--regions: both {paths[0]} and {paths[1]} exist. Remove one.")
    regions = Regions([], [])
    try:
        for polygon, is_excluded in _parse_polygons(json.loads(paths[0].read_bytes())):
            (regions.excluded if is_excluded else regions.included).append(polygon)
    except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
        raise SlideError(
            f"--regions: {paths[0]} cannot be read as GeoJSON ({error}). Export it again."
        ) from error
    if not regions.included:
        detail = ", other than Ignore* areas. Annotate the area to tile" * bool(regions.excluded)
        raise SlideError(f"--regions: {paths[0]} has no annotation that encloses an area{detail}.")
    return regions


def _parse_polygons(node: Any, is_excluded: bool = False) -> Iterator[tuple[Polygon, bool]]:
    """Yields each polygon, and whether its class removes its area."""
    if isinstance(node, list):
        for child in node:
            yield from _parse_polygons(child, is_excluded)
        return
    match node["type"]:
        case "FeatureCollection":
            yield from _parse_polygons(node["features"])
        case "GeometryCollection":
            yield from _parse_polygons(node["geometries"], is_excluded)
        case "Feature":
            properties = node.get("properties") or {}
            if properties.get("objectType") not in _IGNORED_OBJECT_TYPES:
                is_excluded = _is_ignored_class(properties.get("classification") or "")
                yield from _parse_polygons(node["geometry"] or [], is_excluded)
        case "Polygon" | "MultiPolygon":
            polygons = [node["coordinates"]] if node["type"] == "Polygon" else node["coordinates"]
            for rings in filter(None, polygons):
                yield [np.asarray_chkfinite(ring, float)[:, [0, 1]] for ring in rings], is_excluded


def _is_ignored_class(classification: Any) -> bool:
    """QuPath ignores classes that end in `*`. Of these, `Region*` marks regions of interest."""
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name") or ""
    names = classification.split(":") if isinstance(classification, str) else classification
    names = [name.strip().casefold() for name in names]
    return any(name == "ignore" or (name.endswith("*") and name != "region*") for name in names)


def rasterize_regions(
    regions: Regions,
    qupath_origin: tuple[int, int],
    downsample: float,
    shape: tuple[int, ...],
) -> np.ndarray:
    """Returns a mask (0 or 255) of `regions`, at `downsample` from level 0."""

    def convert_to_fixed_point(ring: np.ndarray) -> np.ndarray:
        points = (ring + qupath_origin) / downsample - 0.5  # OpenCV's integers are pixel centers.
        points = points.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        return (points * 2**_SUBPIXEL_BITS).round().astype(np.int32)

    mask = np.zeros(shape, np.uint8)
    for polygons, value in ((regions.included, 255), (regions.excluded, 0)):
        for polygon in polygons:
            rings = [convert_to_fixed_point(ring) for ring in polygon]
            cv2.fillPoly(mask, rings, value, shift=_SUBPIXEL_BITS)
    return mask
