"""A slide with one blue marker tile, and scores that mark it."""

import numpy as np
import pandas as pd

from dcmil_jax.config import SlideConfig
from dcmil_jax.report.heatmaps.tile_scores import TileScores
from dcmil_jax.report.heatmaps.writer import write_explanation
from dcmil_jax.slides import synthetic

TILE_XY = 32 * np.mgrid[3:8, 2:5].reshape(2, -1).T
"""The corners of 15 tiles at 20x. The last tile is the marker, at (224, 128)."""
PINK, BLUE = (230, 120, 170), (70, 40, 170)


def write_marker_slide(path, scale=1):
    """Writes a slide with `scale` level-0 pixels per 20x pixel, and returns `path`."""
    rgb = np.full((160, 256, 3), 244, np.uint8)
    rgb[64:, 96:] = PINK
    rgb[128:, 224:] = BLUE
    synthetic.write_slide(path, rgb.repeat(scale, 0).repeat(scale, 1), 0.5 / scale)
    return path


def create_scores(slide_id, scale=1, **fields):
    """Returns scores in which only the marker has a high risk."""
    risk = np.r_[np.full(len(TILE_XY) - 1, -0.2), 1.0]
    return TileScores(
        slide_id=slide_id,
        xy=scale * TILE_XY,
        side=scale * 32,
        risk=risk,
        instance_indices=np.arange(len(risk)),
        **fields,
    )


def create_saliency():
    return (np.full((len(TILE_XY), 2, 2), 0.25, np.float16),)


def write_outputs(
    directory, slide_scores, slide_paths, soft_bag_fractions=None, model_id="", first_risk=0
):
    """Calls `write_explanation` with one patient per slide, in descending order of risk."""
    scores_by_id = {scores.slide_id: scores for scores in slide_scores}
    slide_ids = list(scores_by_id)
    slide_table = pd.DataFrame({"slide_id": slide_ids, "patient_id": slide_ids}).assign(
        tiles=len(TILE_XY),
        risk=first_risk - np.arange(len(slide_ids)),
        risk_group="",
        title=slide_ids,
    )
    return write_explanation(
        directory,
        slide_table,
        scores_by_id.__getitem__,
        lambda slide_id: soft_bag_fractions,
        ("20x",) if slide_scores[0].saliency else (),
        slide_paths,
        SlideConfig(),
        model_id,
    )


def find_blue_pixels(rgb, tolerance=20):
    return np.abs(rgb.astype(int) - BLUE).max(-1) < tolerance


def compute_bounding_box(mask):
    y, x = np.nonzero(mask)
    return np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])
