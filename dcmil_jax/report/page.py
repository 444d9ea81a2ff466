"""Renders report.html: a self-contained page with no script and no network access.

The page names no patient, slide or path: see `report.privacy`.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from PIL import Image

from dcmil_jax.clinical.categories import MIN_LEVEL_SIZE
from dcmil_jax.evaluation.calibrator import find_patients_without_risk
from dcmil_jax.evaluation.metrics import METRICS
from dcmil_jax.report import text
from dcmil_jax.report.figures import MAX_PATIENTS_WITH_CENSOR_MARKS
from dcmil_jax.report.findings import create_findings
from dcmil_jax.report.methods import format_methods
from dcmil_jax.report.results import Evaluation
from dcmil_jax.report.tripod import AUTHOR_ITEMS
from dcmil_jax.slides.pixels import create_data_url

_HEATMAP_SIDE_PX = 2000


def render_page(
    evaluation: Evaluation, tables: Mapping[str, pd.DataFrame], figure_pngs: Mapping[str, bytes]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dcmil_jax.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": _format_number,
        "format_p_cell": _format_p_cell,
        "format_cell": _format_cell,
    }
    environment.tests["missing"] = pd.isna
    inputs = evaluation.inputs
    horizon = text.format_horizon(inputs)
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        inputs=inputs,
        metrics=evaluation.metrics,
        tables=tables,
        text=text,
        horizon=horizon,
        methods=format_methods(evaluation),
        metric_labels=[metric.format_label(horizon) for metric in METRICS],
        has_censor_marks=len(evaluation.patients) <= MAX_PATIENTS_WITH_CENSOR_MARKS,
        figures={name: create_data_url(png, "png") for name, png in figure_pngs.items()},
        heatmaps=[(caption, _embed_heatmap(path)) for caption, path in inputs.heatmaps],
        findings=create_findings(evaluation),
        tripod_author_items=AUTHOR_ITEMS,
        unscored_patient_count=len(find_patients_without_risk(inputs.fold_predictions)),
        min_level_size=MIN_LEVEL_SIZE,
    )


def _embed_heatmap(path: Path) -> str:
    """Returns the image as the data URL of a JPEG, downsampled to at most `_HEATMAP_SIDE_PX`."""
    buffer = io.BytesIO()
    with Image.open(path) as image:
        image.thumbnail((_HEATMAP_SIDE_PX, _HEATMAP_SIDE_PX))
        image.convert("RGB").save(buffer, "JPEG", quality=88)
    return create_data_url(buffer.getvalue(), "jpeg")


def _format_number(value: float | None, decimal_count: int = 3) -> str:
    return "" if pd.isna(value) else f"{value:.{decimal_count}f}"


def _format_p_cell(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else _format_number(p_value)


def _format_cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if pd.isna(value):
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)
