"""Reads and parses covariates and hospitals.

A table may have several rows per patient. Throughout, `patient_ids` maps row numbers to patient
ids, and selects the rows to parse.
"""

import re

import pandas as pd

from dcmil_jax.clinical import barcodes, sources, values
from dcmil_jax.clinical.column_mapping import ColumnMapping
from dcmil_jax.clinical.tables import Table, normalize_name

_CANCER_STAGE = re.compile(r"(?:stage )?((iv|i{1,3}|[0-4])(?:[abcs]\d?|is)?)")
_UNKNOWN_STAGE = r"(?:stage )?(?:x|i+/i[iv]*(?: nos)?)"
_STAGE_NAME = r"stag(e|ing)|ajcc|figo|uicc"
_STAGE_NUMERALS = ("0", "i", "ii", "iii", "iv")
STAGE_NUMBERS = {
    text: number
    for number, numeral in enumerate(_STAGE_NUMERALS)
    for text in (numeral, str(number))
}
_QUANTITY = re.compile(
    r"(?P<bound>[<>≤≥=~]*) ?(?P<number>[+-]?[\d.,]*\d) ?(?P<unit>\+|(?:[^\W\d]|%)\D*[23]?)?"
)
_ORDINAL_CODES = range(6)


def read_covariate(
    table: Table, mapping: ColumnMapping, patient_ids: pd.Series, name: str, flag_prefix: str
) -> pd.Series:
    """Returns the text of column `name`, with one spelling for values that differ only in case.

    A missing cell takes the value of the patient's other rows. So does a GDC row of a non-primary
    diagnosis, which describes another cancer. `flag_prefix` precedes `name` in error messages.
    """
    aliases = sources.COVARIATE_ALIASES.get(normalize_name(name), ())

    def is_alias_empty(alias: str) -> bool:
        columns = table.find_columns([alias])
        return not any(
            values.mask_missing_values(table.get_cells(column)).count() for column in columns
        )

    # GDC exports keep the columns that a project does not fill in.
    column = table.resolve_column(name, flag_prefix, sorted(aliases, key=is_alias_empty))
    cells = values.mask_missing_values(table.get_cells(column)[patient_ids.index])
    if mapping.source and mapping.source.primary_diagnosis_column:
        for indicator_column in table.find_columns([mapping.source.primary_diagnosis_column]):
            is_primary = table.get_cells(indicator_column)[patient_ids.index].str.lower() == "true"
            has_primary = is_primary.groupby(patient_ids).transform("any")
            cells = cells.where(is_primary | ~has_primary)
    spellings = sorted(cells.dropna().unique(), reverse=True)
    canonical_spellings = {values.normalize_text(spelling): spelling for spelling in spellings}
    cells = cells.map(
        lambda cell: canonical_spellings[values.normalize_text(cell)], na_action="ignore"
    ).astype(object)
    return cells.where(cells.notna(), cells.groupby(patient_ids).transform("first")).rename(column)


def read_sites(
    table: Table, mapping: ColumnMapping, patient_ids: pd.Series, site_column: str | None
) -> pd.Series:
    """Returns each row's hospital: its `site_column`, or else the site in its TCGA barcode."""
    if site_column:
        return read_covariate(table, mapping, patient_ids, site_column, "--site_column=")
    return patient_ids.map(barcodes.parse_site).rename("hospital")


def parse_covariate(cells: pd.Series, separator: str | None) -> pd.Series:
    """Returns floats for a column of measurements, and text for a column of categories.

    Cancer stages lose their substages. A column that mixes measurements with other text raises
    InputError, because each distinct number would become a category.
    """
    numbers = values.parse_numbers(cells, separator).rename(cells.name)
    if numbers.count() == cells.count():
        return numbers
    if parse_stage_numbers(cells) is not None:
        return group_stages(cells)

    texts = _normalize_cells(cells)
    quantities = texts.str.extract(f"^{_QUANTITY.pattern}$").fillna("")
    is_quantity = (quantities["number"] != "") | numbers[texts.index].notna()
    if max(is_quantity.mean(), texts[is_quantity].nunique() / texts.nunique()) <= 0.5:
        return cells
    magnitudes = values.parse_numbers(quantities["number"].rename(cells.name), separator)
    is_bounded = (quantities["bound"] != "") | (quantities["unit"] == "+")
    units = quantities["unit"].str.removesuffix("s")
    is_measurement = magnitudes.notna() & ~is_bounded & (units == units[is_quantity].mode()[0])
    if is_measurement.all():
        return magnitudes.reindex(cells.index).rename(cells.name)
    has_only_ranges = is_bounded[is_quantity].all()  # As in <65 and >=65.
    # Codes such as 1, 2a, 2b and 3+ are small, and no two of them share a unit such as cm.
    has_unit = quantities["unit"].str.len() > 1
    has_shared_unit = (magnitudes[has_unit].groupby(units).nunique() > 1).any()
    has_only_codes = magnitudes.dropna().isin(_ORDINAL_CODES).all() and not has_shared_unit
    if not (has_only_ranges or has_only_codes):
        values.raise_on_invalid_cells(
            cells,
            ~is_measurement.reindex(cells.index, fill_value=True),
            "are not numbers in the unit of the others",
            "Replace each with a number, or clear the cell if the value is not known.",
        )
    return cells


def get_synonyms(cell: str) -> set[str]:
    """Returns the normalized names of `cell`. IIA, II and Stage II all name Stage IIA."""
    text = values.normalize_text(cell)
    match = _CANCER_STAGE.fullmatch(text)
    stages = match.groups() if match and not text[0].isdigit() else ()
    return {text, *stages, *(f"stage {stage}" for stage in stages)}


def parse_stage_numbers(cells: pd.Series) -> pd.Series | None:
    """Returns 0 to 4, with NaN for any other text, or None unless `cells` are cancer stages."""
    texts = _normalize_cells(cells)
    has_stage_name = re.search(_STAGE_NAME, str(cells.name), re.IGNORECASE)
    if not (has_stage_name or texts.str.startswith("stage ").any()):
        return None
    numbers = texts.str.extract(f"^{_CANCER_STAGE.pattern}$")[1].map(STAGE_NUMBERS).dropna()
    # Digits alone may be a T or N category, as in a column named t_stage.
    if 2 * len(numbers) <= len(texts) or texts[numbers.index].str.match(r"\d").all():
        return None
    return numbers.astype(float).reindex(cells.index)


def group_stages(cells: pd.Series) -> pd.Series:
    """Returns Stage 0 to Stage IV, with NaN for Stage X. Other columns are returned unchanged.

    Substages have too few events for a Cox model. They are kept if all are of one stage.
    """
    if (numbers := parse_stage_numbers(cells)) is None:
        return cells
    is_unknown = _normalize_cells(cells).str.fullmatch(_UNKNOWN_STAGE).astype(bool)
    if numbers.nunique() > 1:
        names = numbers.map(dict(enumerate(_STAGE_NUMERALS)))
        cells = cells.mask(numbers.notna(), "Stage " + names.str.upper())
    return cells.mask(is_unknown.reindex(cells.index, fill_value=False))


def _normalize_cells(cells: pd.Series) -> pd.Series:
    """Returns the normalized text of the cells that are not missing."""
    return cells.dropna().map(values.normalize_text).astype(object)
