"""Writes viewer.html, an offline page of all explained slides, and its files in `viewer/`.

The page embeds only the slide table. A browser lets a `file://` page run a local script but not
fetch a local file, so each slide's images and scores are a script that is loaded on selection.
The page names slides and patients: it is never part of report.html or of a model directory.
"""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_hex
from PIL import Image

from dcmil_jax.report.heatmaps import slide_figures
from dcmil_jax.report.heatmaps.canvas import Canvas
from dcmil_jax.report.heatmaps.slide_figures import ColorScale, Heatmap
from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.runtime import files
from dcmil_jax.slides.pixels import create_data_url, encode_jpeg

if TYPE_CHECKING:
    from dcmil_jax.slides.reader import Slide

PAGE_NAME = "viewer.html"
SCRIPT_PATH_TEMPLATE, PREVIEW_PATH_TEMPLATE = "viewer/{}.js", "viewer/{}.jpg"
_PAGE_COLUMNS = ["slide_id", "patient_id", "folds", "basis", "risk", "risk_group", "model_id"]
_EXTREME_TILE_COUNT = 6
_MAX_TILE_PX = 512
_PREVIEW_PX = 112
_JPEG_QUALITY = 80
_LEGEND_COLOR_COUNT = 11


def write_page(directory: Path, slide_table: pd.DataFrame) -> None:
    """`slide_table` is the content of slides.csv. Any column but slide_id may be absent."""
    cells = slide_table.reindex(columns=_PAGE_COLUMNS).astype(object).fillna("").astype(str)
    cells["risk"] = pd.to_numeric(cells["risk"], errors="coerce")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dcmil_jax.report.heatmaps"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    # Unlike `to_dict`, `to_json` converts NaN to null.
    slides = json.loads(cells.to_json(orient="records"))
    html = environment.get_template(PAGE_NAME).render(slides=slides)
    _write_file(directory / PAGE_NAME, html.encode())


def read_extreme_tiles(slide: "Slide", scores: TileScores) -> dict[int, np.ndarray]:
    """Returns the RGB images of the highest- and lowest-risk tiles, by tile index."""
    size_px = min(_MAX_TILE_PX, max(1, round(scores.side)))
    x, y = scores.xy.T
    return {
        tile_index: slide.read_tile(x[tile_index], y[tile_index], scores.side, size_px)
        for tile_indices in _select_extreme_tiles(scores.risk).values()
        for tile_index in tile_indices
    }


def write_slide_files(
    directory: Path,
    heatmap: Heatmap,
    tile_images: Mapping[int, np.ndarray],
    risk_scale: ColorScale,
    magnification_names: Sequence[str],
) -> None:
    """Writes one slide's script, and its preview in the slide list.

    `tile_images` is the result of `read_extreme_tiles`, or empty if there is no slide file.
    """
    scores, canvas = heatmap.scores, heatmap.canvas
    layers = [(risk_scale.label, scores.risk, risk_scale.color_map)]
    for name, maps in zip(magnification_names, scores.saliency, strict=True):
        layers.append((f"Saliency at {name}", maps, slide_figures.SALIENCY_COLOR_MAP))
    if (fractions := heatmap.soft_bag_fractions) is not None:
        selected_fractions = np.where(fractions > 0, fractions, np.nan)
        layers.append(("Soft bag share", selected_fractions, slide_figures.SOFT_BAG_COLOR_MAP))
    grid = Canvas.from_tile_grid(scores.xy, scores.side)
    x, y = scores.xy.T.astype(float).round(2).tolist()
    content = {
        "slide_id": scores.slide_id,
        "bounds": _get_bounds(canvas),
        "um_per_unit": canvas.um_per_unit,
        "unit": "\N{MICRO SIGN}m" if scores.unit == "um" else "px",
        "thumbnail": _create_jpeg_url(canvas.rgb) if tile_images else None,
        "layer_bounds": _get_bounds(grid),
        "layers": [_create_layer(grid, scores, *layer) for layer in layers],
        "tile_side": float(scores.side),
        "tiles": {"x": x, "y": y, "risk": scores.risk.astype(float).round(3).tolist()},
        "extreme_tiles": _select_extreme_tiles(scores.risk),
        "tile_images": {index: _create_jpeg_url(rgb) for index, rgb in tile_images.items()},
    }
    script = f"showSlideContent({json.dumps(content, separators=(',', ':'))});\n"
    _write_file(directory / SCRIPT_PATH_TEMPLATE.format(scores.slide_id), script.encode())
    preview = canvas.resize_image(_PREVIEW_PX).render_overlay(
        scores.xy, scores.side, scores.risk, risk_scale.color_map
    )
    preview_path = directory / PREVIEW_PATH_TEMPLATE.format(scores.slide_id)
    _write_file(preview_path, encode_jpeg(preview, _JPEG_QUALITY))


def _select_extreme_tiles(risks: np.ndarray) -> dict[str, list[int]]:
    """Returns two disjoint lists of tile indices, each starting with its most extreme tile."""
    upper_half, lower_half = np.array_split(np.argsort(-risks, kind="stable"), 2)
    return {
        "highest": upper_half[:_EXTREME_TILE_COUNT].tolist(),
        "lowest": lower_half[::-1][:_EXTREME_TILE_COUNT].tolist(),
    }


def _create_layer(
    grid: Canvas, scores: TileScores, label: str, values: np.ndarray, color_map: ScalarMappable
) -> dict[str, Any]:
    """Returns a heatmap, which is transparent where `values` is NaN or absent, and its legend."""
    rgba = color_map.to_rgba(grid.rasterize_values(scores.xy, scores.side, values), bytes=True)
    buffer = io.BytesIO()
    Image.fromarray(rgba).save(buffer, "PNG", compress_level=3)
    limits = color_map.get_clim()
    colors = color_map.to_rgba(np.linspace(*limits, _LEGEND_COLOR_COUNT))
    return {
        "label": label,
        "image": create_data_url(buffer.getvalue(), "png"),
        "limits": limits,
        "colors": list(map(to_hex, colors)),
    }


def _get_bounds(canvas: Canvas) -> dict[str, float]:
    (x, y), (width, height) = canvas.origin.tolist(), canvas.extent.tolist()
    return {"x": x, "y": y, "width": width, "height": height}


def _create_jpeg_url(rgb: np.ndarray) -> str:
    return create_data_url(encode_jpeg(rgb, _JPEG_QUALITY), "jpeg")


def _write_file(path: Path, content: bytes) -> None:
    with files.write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
