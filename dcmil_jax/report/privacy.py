"""Keeps ids and paths out of report.html, which people share.

The page lists no row of a patient or a slide and quotes no error message. It names a value from
the clinical table only if `MIN_LEVEL_SIZE` patients share it and it is neither an id nor a path.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from dcmil_jax.clinical.categories import MIN_LEVEL_SIZE
from dcmil_jax.clinical.filters import parse_clause
from dcmil_jax.report.inputs import ReportInputs

OTHER_REASON = "another reason"
# Reasons may quote an id, a value or a path, so the page shows the first category that matches.
_PATTERNS_BY_CATEGORY = {
    "no patient id": r"^row \d+ has no patient id",
    **{
        prefix: f"^{re.escape(prefix)}"
        for prefix in (
            "unknown status",
            "alive, but with a time of death",
            "no time",
            "time of 0 or less",
            "no slide",
            "no usable slide",
            "no file of this slide",
            "not in the clinical table",
            "not in the tile store",
            "not in --splits",
            "no stratum",
            "the model of --start_from was trained on this patient",
            "no site, which --group_by_site needs",
            "normal tissue",
            "frozen section",
            "the model was trained on this patient",
            "no fold of the model tests this patient",
        )
    },
    "not the primary tumour": r"\(--all_slide_types keeps it\)",
    "no usable annotation in --regions": r"^--regions",
    "too little tissue": r"less tissue|enough tissue|has no tiles|stained tiles are blurred",
    "unreadable file": r"cannot be (read|opened|reopened)|truncated|corrupt",
    "missing or unsuitable resolution": r"--slide_mpp",
    "unsupported kind of image": r"not supported|greyscale|RGB",
    "features unlike the training features": r"the training features",
    "duplicate file": r"duplicate|identical|same content",
}
# A file's extension is in one letter case, unlike the end of St.Mary.
_PATH = re.compile(
    r"(^|[\s=:(\"'])(~|\.{1,2})?/\w|\\\w|\w\.([a-z][a-z\d]{1,10}|[A-Z][A-Z\d]{1,10})$"
)
# A shorter id, such as 2 or IV, equals an ordinary level by coincidence.
_MIN_DISTINCTIVE_ID_LENGTH = 4
_MIN_RECORD_NUMBER = 100_000
_MAX_FILTER_VALUE_COUNT = 4


def categorize_reason(reason: str) -> str:
    """Returns a constant text for an exclusion reason. No part of `reason` is copied."""
    for category, pattern in _PATTERNS_BY_CATEGORY.items():
        if re.search(pattern, reason):
            return category
    return OTHER_REASON


def redact_inputs(inputs: ReportInputs) -> ReportInputs:
    """Returns `inputs` without ids or paths in `columns`, --where and --merge_levels."""
    id_columns = [inputs.patients["patient_id"], inputs.excluded["patient_id"]]
    id_columns.append(inputs.excluded["slide_id"])
    if inputs.slide_table is not None:
        id_columns.append(inputs.slide_table["slide_id"])
    ids = _select_distinctive_ids(pd.concat(id_columns).dropna())

    def redact_filters(clauses: Sequence[str]) -> tuple[str, ...]:
        return tuple(_redact_filter(clause, ids, len(inputs.patients)) for clause in clauses)

    def redact_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: redact_filters(value) if name in ("where", "merge_levels") else value
            for name, value in flags.items()
        }

    filters = redact_filters(inputs.cohort_config.where)
    return dataclasses.replace(
        inputs,
        columns=redact_columns(inputs.columns, ids),
        cohort_config=dataclasses.replace(inputs.cohort_config, where=filters),
        config=inputs.config | {"settings": redact_flags(inputs.config["settings"])},
        training_flags=redact_flags(inputs.training_flags),
    )


def redact_columns(columns: pd.DataFrame, ids: Iterable[str]) -> pd.DataFrame:
    """Returns `columns` without the values that are paths, or that contain one of `ids`."""
    distinctive_ids = _select_distinctive_ids(ids)
    redacted = {name: _redact_column(column, distinctive_ids) for name, column in columns.items()}
    return pd.DataFrame(redacted, index=columns.index)


def _select_distinctive_ids(ids: Iterable[str]) -> set[str]:
    return {name.casefold() for name in ids if len(name) >= _MIN_DISTINCTIVE_ID_LENGTH}


def _redact_column(column: pd.Series, ids: Collection[str]) -> pd.Series:
    """Replaces each identifying value with a numbered level, so that equal values stay equal."""
    values = column.dropna().unique()
    if not pd.api.types.is_numeric_dtype(column):
        values = [value for value in values if _is_identifying(str(value), ids)]
    elif not _is_numeric_id(column.dropna()):
        return column
    levels_by_value = {value: f"(withheld {index})" for index, value in enumerate(values, start=1)}
    return column.astype(object).map(lambda value: levels_by_value.get(value, value))


def _is_numeric_id(numbers: pd.Series) -> bool:
    """Whether `numbers` mostly equal the patient ids in its index, or are record numbers.

    A quantile of such a column is an id.
    """
    numbers = numbers.astype(float)
    id_digits = numbers.index.astype(str).str.replace(r"\D", "", regex=True)
    is_patient_id = numbers == pd.to_numeric(id_digits, errors="coerce").to_numpy(float)
    is_record_number = (numbers % 1 == 0) & (numbers >= _MIN_RECORD_NUMBER)
    return bool(is_patient_id.mean() > 0.5 or (numbers.is_unique and is_record_number.mean() > 0.5))


def _redact_filter(text: str, ids: Collection[str], patient_count: int) -> str:
    """Keeps the operands of a --where clause only if they cannot identify a patient."""
    clause = parse_clause(text)
    if clause.operator == "=":  # Few values among many patients do not select by id.
        max_value_count = min(_MAX_FILTER_VALUE_COUNT, patient_count // MIN_LEVEL_SIZE)
        is_public = len(clause.operands) <= max_value_count and not any(
            _is_identifying(operand, ids) for operand in clause.operands
        )
    else:  # These operands may name patients outside the cohort, whom `ids` does not list.
        is_public = clause.operator != "!=" and len(clause.operands[0]) < _MIN_DISTINCTIVE_ID_LENGTH
    return text if is_public else clause.redact_operands("(see config.json)")


def _is_identifying(text: str, ids: Collection[str]) -> bool:
    """Whether `text` is a path or a file name, or has one of the casefolded `ids` as a word."""
    words = [text.casefold(), *re.findall(r"[\w-]+", text.casefold())]
    return bool(_PATH.search(text)) or any(word in ids for word in words)
