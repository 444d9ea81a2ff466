"""The selection of patients and tiles that exemplify high and low risk."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from dcmil_jax.report.heatmaps.tile_scores import TileScores

TILES_PER_ROW = 6
_PATIENTS_PER_GROUP = 2
_EXTREME_TILE_FRACTION = 0.1


class GalleryRow(NamedTuple):
    """The example tiles of one patient."""

    title: str
    images: list[np.ndarray]
    risks: np.ndarray
    tile_side_um: float


def select_extreme_patients(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of the two highest high-risk and the two lowest low-risk patients.

    `table` needs `patient_id`, `risk` and `risk_group`; the result also has `is_high_risk`. A
    patient without a risk or a group is omitted. If nobody has a group, as under a model without a
    cutoff, the patients are split at the median risk.
    """
    table = table[np.isfinite(table["risk"])]
    if (has_group := table["risk_group"] != "").any():
        table = table[has_group]
    ranked = table.sort_values(["risk", "patient_id"], ascending=[False, True])
    is_high_risk = np.where(
        ranked["risk_group"] == "",
        ranked["risk"] > ranked["risk"].median(),
        ranked["risk_group"] == "high",
    )
    ranked = ranked.assign(is_high_risk=is_high_risk)
    highest_risks = ranked[is_high_risk].head(_PATIENTS_PER_GROUP)
    lowest_risks = ranked[~is_high_risk].tail(_PATIENTS_PER_GROUP)
    return pd.concat([highest_risks, lowest_risks])


def format_title(slide_id: str, risk: float, risk_group: str, folds_text: str) -> str:
    """Returns a slide's figure title. `risk` is the patient's, and is omitted if it is NaN."""
    if np.isnan(risk):
        return f"{slide_id}: {folds_text}"
    label = f"{risk_group} risk" if risk_group else "patient's risk"
    return f"{slide_id}: {label} ({format_risk(risk)}); {folds_text}"


def format_risk(risk: float) -> str:
    return f"{risk:.2f}".replace("-", "\N{MINUS SIGN}")


def create_gallery_row(
    title: str,
    scores: TileScores,
    is_high_risk: bool,
    tile_side_um: float,
    read_tile: Callable[[int], np.ndarray],
) -> GalleryRow:
    """Reads tiles at evenly spaced ranks of the slide's highest or lowest risk decile.

    `read_tile` returns the RGB image at a tile index.
    """
    ranking = np.argsort(-scores.risk if is_high_risk else scores.risk, kind="stable")
    candidates = ranking[: max(TILES_PER_ROW, round(_EXTREME_TILE_FRACTION * len(ranking)))]
    ranks = np.linspace(0, len(candidates) - 1, min(TILES_PER_ROW, len(candidates)))
    tile_indices = candidates[ranks.round().astype(int)]
    images = [read_tile(tile_index) for tile_index in tile_indices]
    return GalleryRow(title, images, scores.risk[tile_indices], tile_side_um)
