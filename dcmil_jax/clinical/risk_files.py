"""Reads another tool's test risks: a table of patient_id,fold,risk."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dcmil_jax.clinical import barcodes, sources
from dcmil_jax.clinical.split_files import parse_role
from dcmil_jax.clinical.tables import open_table
from dcmil_jax.clinical.values import parse_numbers, raise_on_invalid_cells
from dcmil_jax.errors import InputError

_COLUMNS = ("patient_id", "fold", "risk")
_OPTIONAL_COLUMNS = ("role", "seed")


def read_risk_file(path: Path, patient_ids: Sequence[str]) -> list[pd.DataFrame]:
    """Returns patient_id,fold,role,risk for each seed, with all of `patient_ids` in each fold.

    A patient whom a fold does not test has the role `train` and the risk 0. The file may label its
    folds in any way. With a `role` column, only its test rows are read, and a `seed` column
    separates several risks of one patient in one fold.
    """
    table = open_table(path, (*_COLUMNS, *sources.ID_COLUMNS))
    names = (*_COLUMNS, *(name for name in _OPTIONAL_COLUMNS if table.find_columns([name])))
    aliases = {"patient_id": sources.ID_COLUMNS}
    cells = pd.DataFrame(
        {
            name: table.get_cells(table.resolve_column(name, aliases=aliases.get(name, ())))
            for name in names
        }
    )
    try:
        rows = _parse_test_rows(cells, set(patient_ids), table.separator)
    except InputError as error:
        raise table.create_error(str(error)) from None
    return [_add_training_rows(seed_rows, patient_ids) for _, seed_rows in rows.groupby("seed")]


def _parse_test_rows(
    cells: pd.DataFrame, cohort_ids: set[str], separator: str | None
) -> pd.DataFrame:
    """Returns patient_id,fold,risk,seed, or raises an `InputError` that names the first bad row."""
    cells = cells[(cells["fold"] != "") | (cells["risk"] != "")]
    if "role" in cells:
        cells = cells[cells["role"].map(parse_role) == "test"]
    if cells.empty:
        raise InputError("no row has a test risk.")
    id_cells = cells["patient_id"]
    rows = cells.assign(
        patient_id=id_cells.where(
            id_cells.isin(cohort_ids), id_cells.map(barcodes.parse_patient_id)
        ),
        risk=parse_numbers(cells["risk"], separator),
    )
    if "seed" not in rows or not rows.duplicated(["patient_id", "fold"]).any():
        rows = rows.assign(seed="")
    raise_on_invalid_cells(cells["fold"], cells["fold"] == "", "are empty", "Fill them in.")
    raise_on_invalid_cells(
        cells["risk"], rows["risk"].isna(), "are not finite numbers", "Give each patient a risk."
    )
    raise_on_invalid_cells(
        id_cells,
        ~rows["patient_id"].isin(cohort_ids),
        "are not patients of the study",
        f"Use the ids of its cohort.csv, such as {min(cohort_ids)!r}, and delete other rows.",
    )
    raise_on_invalid_cells(
        id_cells,
        rows.duplicated(["patient_id", "fold", "seed"]),
        "repeat a patient within a fold",
        "Give one risk for each test patient, or add a column named seed.",
    )
    return rows


def _add_training_rows(test_rows: pd.DataFrame, patient_ids: Sequence[str]) -> pd.DataFrame:
    """Without these rows, a single split would be taken for an external cohort."""
    risks = test_rows.pivot(index="patient_id", columns="fold", values="risk").reindex(patient_ids)
    risks.columns = range(risks.shape[1])
    rows = risks.reset_index().melt("patient_id", var_name="fold", value_name="risk")
    roles = rows["risk"].notna().map({True: "test", False: "train"})
    return rows.assign(role=roles, risk=rows["risk"].fillna(0.0))
