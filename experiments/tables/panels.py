"""Each row's Kaplan-Meier and ROC panels, as in a study's report."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
import pandas as pd
from matplotlib.backends.backend_pdf import PdfPages
from PIL import Image

from dcmil_jax import config
from dcmil_jax.clinical.cohort import Cohort, create_exclusions
from dcmil_jax.report.figures import plot_kaplan_meier, plot_roc
from dcmil_jax.report.inputs import ReportInputs
from dcmil_jax.report.results import Evaluation, evaluate_study
from dcmil_jax.report.style import STYLE
from dcmil_jax.runtime import files
from experiments.tables.rows import RowResult

_MAX_COLUMN_COUNT = 4
_DPI = 150


def write_panels(
    directory: Path,
    results_by_label: Mapping[str, RowResult],
    cohort: Cohort,
    cohort_config: config.CohortConfig,
) -> None:
    """Writes each kind of panel as a PDF with a page a row, and as a PNG with a grid of all."""
    evaluations = {
        label: _evaluate_row(result, cohort, cohort_config)
        for label, result in results_by_label.items()
    }
    for stem, plot_figure in {"kaplan_meier": plot_kaplan_meier, "roc": plot_roc}.items():
        pdf_buffer, images = io.BytesIO(), []
        with mpl.rc_context(STYLE), PdfPages(pdf_buffer, metadata={"CreationDate": None}) as pdf:
            for label, evaluation in evaluations.items():
                if figure := plot_figure(evaluation):
                    figure.suptitle(label + " (optimistic)" * evaluation.inputs.is_optimistic)
                    figure.savefig(png_buffer := io.BytesIO(), format="png", dpi=_DPI)
                    figure.set_layout_engine(None)
                    pdf.savefig(figure)
                    images.append(Image.open(png_buffer))
        if images:
            with files.write_file_atomically(directory / f"{stem}.pdf") as temporary_path:
                temporary_path.write_bytes(pdf_buffer.getvalue())
            with files.write_file_atomically(directory / f"{stem}.png") as temporary_path:
                _create_image_grid(images).save(temporary_path, format="png")


def _evaluate_row(
    result: RowResult, cohort: Cohort, cohort_config: config.CohortConfig
) -> Evaluation:
    empty_table = pd.DataFrame()
    inputs = ReportInputs(
        is_external=False,
        endpoint=cohort.endpoint,
        outcome_columns=cohort.outcome_columns,
        cohort_config=cohort_config,
        split_config=config.SplitConfig(protocol=result.flags["protocol"]),
        report_config=config.ReportConfig(),
        config={"settings": {}},
        patients=result.patients.assign(site=None),
        columns=empty_table,
        excluded=create_exclusions(),
        fold_predictions=result.fold_predictions,
        calibrators=result.calibrators,
        predictions=empty_table,
        training_history=empty_table,
        slide_table=None,
        qc_directory=None,
        heatmaps=(),
        encoder_description=None,
        is_encoder_trained=False,
        training_flags=result.flags,
    )
    return evaluate_study(inputs)


def _create_image_grid(images: Sequence[Image.Image]) -> Image.Image:
    width, height = images[0].size
    column_count = min(len(images), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(images) / column_count)
    grid = Image.new("RGB", (width * column_count, height * row_count), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        grid.paste(image, (width * column, height * row))
    return grid
