"""A slide's tile scores as a table, and as GeoJSON for QuPath."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable

from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.runtime import files

_LOCATION_COLUMNS = ["slide_id", "x", "y", "side", "unit"]
_SCORE_DECIMALS = 5
_CLASS_NAMES = ("Low tile risk", "Intermediate tile risk", "High tile risk")


def create_tile_table(
    scores: TileScores, soft_bag_fractions: np.ndarray | None, magnification_names: Sequence[str]
) -> pd.DataFrame:
    """Returns the content of `tiles/SLIDE.csv`: one row per tile."""

    def round_scores(values: np.ndarray) -> np.ndarray:
        return values.astype(float).round(_SCORE_DECIMALS)

    x, y = scores.xy.T.round(2)
    table = pd.DataFrame(
        {"slide_id": scores.slide_id, "x": x, "y": y, "side": round(scores.side, 2)}
    )
    table["unit"] = scores.unit
    table["risk"] = round_scores(scores.risk)
    if soft_bag_fractions is not None:
        table["in_soft_bag"] = (soft_bag_fractions > 0).astype(int)
        table["soft_bag_share"] = round_scores(soft_bag_fractions)
    for name, maps in zip(magnification_names, scores.saliency, strict=True):
        table[f"saliency_{name}"] = round_scores(maps.mean((1, 2), dtype=np.float32))
    return table


def write_geojson(
    path: Path, tile_table: pd.DataFrame, qupath_origin: tuple[int, int], color_map: ScalarMappable
) -> None:
    """Writes QuPath tile objects, classified and colored by risk, with the scores as measurements.

    `qupath_origin` is the level-0 point that QuPath shows at (0, 0).
    """
    top_left = tile_table[["x", "y"]].to_numpy() - qupath_origin
    boxes = np.hstack([top_left, top_left + tile_table[["side"]].to_numpy()]).round().astype(int)
    colors = color_map.to_rgba(tile_table["risk"].to_numpy(), bytes=True)[:, :3]
    # Unlike `to_dict`, `to_json` converts NaN to null.
    measurements = json.loads(tile_table.drop(columns=_LOCATION_COLUMNS).to_json(orient="records"))
    classes = _classify_risks(tile_table["risk"].to_numpy(), color_map)
    features = []
    for (left, top, right, bottom), classification, color, values in zip(
        boxes.tolist(), classes, colors.tolist(), measurements, strict=True
    ):
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        features.append(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {
                    "objectType": "tile",
                    "classification": classification,
                    "color": color,
                    "measurements": values,
                },
            }
        )
    text = json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":"))
    with files.write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def _classify_risks(risks: np.ndarray, color_map: ScalarMappable) -> list[dict[str, Any]]:
    """Returns each risk's QuPath class: its third of the color scale, with that third's color."""
    edges = np.linspace(*color_map.get_clim(), len(_CLASS_NAMES) + 1)
    colors = color_map.to_rgba((edges[:-1] + edges[1:]) / 2, bytes=True)[:, :3].tolist()
    classes = [
        {"name": name, "color": color} for name, color in zip(_CLASS_NAMES, colors, strict=True)
    ]
    return [classes[class_index] for class_index in np.digitize(risks, edges[1:-1])]
