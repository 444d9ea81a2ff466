"""Adds slides to `explain/`, its slides.csv and viewer.html, and keeps other slides' results."""

import contextlib
import decimal
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from dcmil_jax.errors import InputError
from dcmil_jax.report.heatmaps import viewer
from dcmil_jax.runtime import files, staging

_TABLE_NAME = "slides.csv"
_SLIDE_PATH_TEMPLATES = (
    *("saliency/{}.png", "saliency/{}.pdf", "risk/{}.png", "risk/{}.pdf"),
    *("tiles/{}.csv", "qupath/{}.geojson"),
    *(viewer.SCRIPT_PATH_TEMPLATE, viewer.PREVIEW_PATH_TEMPLATE),
)
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[+-]?\d+)?")


@contextlib.contextmanager
def stage_explanation(directory: Path, new_rows: pd.DataFrame) -> Iterator[Path]:
    """Yields a directory for the files of the slides in `new_rows`, laid out as `directory` is.

    If the block does not raise, they replace all earlier files of those slides, and `new_rows`
    replace their rows in slides.csv and viewer.html.
    """
    staging.complete_commit(directory)
    previous_rows = _read_previous_rows(directory / _TABLE_NAME)
    is_replaced = previous_rows["slide_id"].isin(list(new_rows["slide_id"]))
    table = pd.concat([new_rows[:0], previous_rows[~is_replaced], new_rows.astype(object)])
    replaced_names = [
        template.format(slide_id)
        for slide_id in previous_rows.loc[is_replaced, "slide_id"]
        for template in _SLIDE_PATH_TEMPLATES
    ]
    with staging.stage_files(directory, replaced_names) as staging_directory:
        files.write_csv(staging_directory / _TABLE_NAME, table.astype(object).fillna(""))
        viewer.write_page(staging_directory, table)
        yield staging_directory


def _read_previous_rows(path: Path) -> pd.DataFrame:
    """Returns an existing slides.csv, with cells that `files.write_csv` writes back unchanged."""
    if not path.exists():
        return pd.DataFrame(columns=["slide_id"])
    try:
        table = files.read_csv(path)
        id_columns = table[["slide_id", *table.filter(["patient_id", "model_id"])]]
    except (KeyError, ValueError) as error:
        raise InputError(
            f"Cannot parse {path}: {error}. Expected a table with a slide_id column. Restore or "
            "remove the file, or change --out."
        ) from error
    # As text, a negative number would be escaped as a formula.
    table = table.map(
        lambda cell: decimal.Decimal(cell) if _NEGATIVE_NUMBER.fullmatch(str(cell)) else cell
    )
    return table.assign(**id_columns)
